"""What is removed with a peering, and what keeps its namespace."""

import pytest

from tests.install.rendering import render
from vk.install import sweep
from vk.kube.resources import CONFIG_MAPS, SECRETS, Resource
from vk.reflect import KINDS, Kind

CLAIMS = Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
INGRESSES = Resource("networking.k8s.io/v1", "Ingress", "ingresses")


class Claims(Kind):
    resources = (CLAIMS,)
    disposable = False


class Ingresses(Kind):
    resources = (INGRESSES,)
    disposable = True


def test_a_new_kind_is_swept_only_if_it_is_disposable():
    swept = sweep.swept([*KINDS, Claims, Ingresses])
    assert INGRESSES in swept
    assert CLAIMS not in swept


def test_what_the_chart_makes_is_removed_even_with_no_release_to_uninstall():
    sides = ("consumer", "provider")
    made = {o["kind"] for side in sides for o in render(side=side, networkPolicy={"enabled": True})}
    swept = {resource.kind for resource in (*sweep.NAMESPACED, *sweep.CLUSTER_WIDE)}
    assert made - swept == {"Deployment", "RuntimeClass"}  # Each has a step of its own.


@pytest.mark.parametrize(
    ("resource", "metadata", "ours", "keeps"),
    [
        (SECRETS, {}, True, False),
        (SECRETS, {}, False, True),
        (SECRETS, {"deletionTimestamp": "2026-01-01T00:00:00Z"}, False, False),
        (CONFIG_MAPS, {"name": "kube-root-ca.crt"}, False, False),
        (CLAIMS, {}, True, True),
        (CLAIMS, {"ownerReferences": [{"kind": "Pod"}]}, False, False),
    ],
)
def test_a_namespace_is_kept_by_others_objects_and_by_copies_that_hold_data(
    resource, metadata, ours, keeps
):
    obj = {"metadata": {"name": "it"} | metadata}
    assert sweep.keeps_namespace(resource, obj, ours=ours, kinds=[*KINDS, Claims]) is keeps
