"""Which shared claims an upgrade keeps writable."""

import pytest

from tests.volumes.support import bound, claim
from vk.reflect.volumes import migration, objects, rules


def released():
    """A writable volume as the release that had no read-only offers made it, and its claim."""
    _, volume, remote_claim = bound(shared="imagenet")
    del volume["metadata"]["annotations"][objects.ACCESS_BY_LABEL]
    return volume, remote_claim


def test_a_claim_that_is_bound_writable_is_relabelled():
    assert migration.relabels(*released())


def test_a_volume_made_today_relabels_nothing():
    assert not migration.relabels(*bound(shared="imagenet")[1:])


@pytest.mark.parametrize(
    "change",
    [
        lambda volume, _: volume["spec"].update(accessModes=["ReadOnlyMany"]),
        lambda volume, _: volume["status"].update(phase="Released"),
        lambda _, remote: remote["metadata"].update(labels={}),
        lambda _, remote: remote["metadata"]["annotations"].update({migration.RELABELLED: "true"}),
    ],
    ids=["read-only", "released", "not offered", "set back by the admin"],
)
def test_no_other_claim_is_made_writable(change):
    objects_ = released()
    change(*objects_)
    assert not migration.relabels(*objects_)


def test_a_pod_writes_only_if_neither_it_nor_its_claim_says_read_only():
    assert rules.wants_to_write({"persistentVolumeClaim": {}}, claim())
    assert not rules.wants_to_write({"persistentVolumeClaim": {"readOnly": True}}, claim())
    assert not rules.wants_to_write({"ephemeral": {}}, claim(accessModes=["ReadOnlyMany"]))
