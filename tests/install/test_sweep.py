"""What is removed with a peering, and what keeps its namespace."""

from types import SimpleNamespace

import pytest

from tests.install.rendering import render
from vk.agent import contents
from vk.install import sweep
from vk.kube.resources import CONFIG_MAPS, EVENTS, QUOTAS, SECRETS, SERVICE_ACCOUNTS, Resource
from vk.peering.layout import PeeringSide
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


def test_what_the_chart_makes_is_removed_by_its_labels():
    on = {"enabled": True}
    made = render(networkPolicy=on, serviceMonitor=on, prometheusRule=on)
    made += render(side="provider") + render(side="provider", invitation=on, network=True)
    swept = {each.kind for each in (*sweep.NAMESPACED, *sweep.CLUSTER_WIDE, *sweep.OPTIONAL)}
    # Each of these has a step of its own.
    assert {each["kind"] for each in made} - swept == {"Deployment", "RuntimeClass"}


SIDE = PeeringSide(SimpleNamespace(role="provider"), "edge", "consumer-1")
OURS = {"labels": SIDE.labels}


def owned_by(kind, uid="gone"):
    return {"ownerReferences": [{"kind": kind, "uid": uid}]}


@pytest.mark.parametrize(
    ("resource", "metadata", "keeps"),
    [
        (SECRETS, OURS, False),
        (SECRETS, {}, True),
        (SECRETS, {"labels": SIDE.labels | {"vk/consumer": "another"}}, True),
        (SECRETS, {"deletionTimestamp": "2026-01-01T00:00:00Z"}, False),
        (SECRETS, owned_by("Secret", "owner"), False),
        (SECRETS, {"name": "kube-root-ca.crt"}, True),
        (CONFIG_MAPS, {"name": "kube-root-ca.crt"}, False),
        (SERVICE_ACCOUNTS, {"name": "default"}, False),
        (SERVICE_ACCOUNTS, {}, True),
        (EVENTS, {}, False),
        (QUOTAS, {}, True),
        (QUOTAS, owned_by("Tenant"), True),
        (Resource("example.com/v1", "Backup", "backups"), {}, True),
        (CLAIMS, OURS, True),
        (CLAIMS, owned_by("Secret", "owner"), True),
        (CLAIMS, owned_by("Pod"), False),
    ],
)
def test_a_namespace_is_kept_by_others_objects_and_by_copies_that_hold_data(
    resource, metadata, keeps
):
    owner = {"metadata": {"name": "owner", "uid": "owner"} | OURS}
    obj = {"metadata": {"name": "it", "uid": "it"} | metadata}
    kept = contents.must_stay([(SECRETS, owner), (resource, obj)], SIDE.owns, [CLAIMS])
    assert kept == [f"{resource.kind} {obj['metadata']['name']}"] * keeps
