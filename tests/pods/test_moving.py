"""What a ReplicaSet and the provider's autoscaler are told about a pod."""

import json

import pytest

from tests.lab import pod
from vk.copies import marks
from vk.pods import changes, moving, translate
from vk.pods.moving import DELETION_COST, DISPOSABLE_VOLUMES, SAFE_TO_EVICT

OVERFLOWED = {"affinity": {"nodeAffinity": {moving.PREFERRED: [moving.ON_A_REAL_NODE]}}}
SCRATCH = {"volumes": [{"name": "scratch", "emptyDir": {}}]}


def owned(kind, annotations=None, **spec):
    owners = [{"kind": kind, "controller": True}] if kind else []
    return pod("p", metadata={"ownerReferences": owners, "annotations": annotations}, **spec)


@pytest.mark.parametrize(
    ("made", "wanted"),
    [
        (owned("ReplicaSet", **OVERFLOWED), {DELETION_COST: "-1"}),
        (owned("ReplicaSet", {DELETION_COST: "0"}, **OVERFLOWED), {}),
        (owned("ReplicaSet"), {}),
        (owned("Job", **OVERFLOWED), {}),
    ],
)
def test_only_a_replica_sets_overflowed_pod_with_no_cost_gets_one(made, wanted):
    assert moving.deletion_cost(made) == wanted


def test_a_deletion_cost_is_no_change_to_send_to_the_copy():
    with_cost = owned("ReplicaSet", {DELETION_COST: "-1"})
    assert translate.applied(with_cost) == translate.applied(owned("ReplicaSet"))


@pytest.mark.parametrize(
    ("made", "wanted"),
    [
        (owned("ReplicaSet"), "true"),
        (owned("StatefulSet", volumes=[{"name": "v", "persistentVolumeClaim": {}}]), "true"),
        (owned("ReplicaSet", volumes=[{"name": "v", "emptyDir": {"medium": "Memory"}}]), "true"),
        (owned("ReplicaSet", {DISPOSABLE_VOLUMES: "a,scratch"}, **SCRATCH), "true"),
        (owned("ReplicaSet", {SAFE_TO_EVICT: "true"}, **SCRATCH), "true"),
        (owned("ReplicaSet", **SCRATCH), None),
        (owned("ReplicaSet", volumes=[{"name": "v", "hostPath": {"path": "/"}}]), None),
        (owned("DatabaseCluster"), None),
        (owned(None), None),
        (owned("ReplicaSet", {SAFE_TO_EVICT: "false"}), "false"),
        (owned("Job", restartPolicy="Never"), "false"),
        (owned("Job", restartPolicy="OnFailure"), "false"),
    ],
)
def test_a_copy_is_safe_to_evict_only_if_that_loses_no_data_and_repeats_no_work(made, wanted):
    assert translate.annotations(made).get(SAFE_TO_EVICT) == wanted


def test_a_running_copy_of_the_last_release_gets_the_annotation_and_no_change_of_spec():
    made = owned("ReplicaSet")
    # What that release stored, as it gave every copy what it now gives a pod with no controller.
    stored = {marks.APPLIED: json.dumps(translate.applied(owned(None)))}
    copy = {"metadata": {"uid": "1", "annotations": stored}, "spec": made["spec"]}
    assert changes.outdated(made, copy)
    patch = changes.update_patch(made, copy, resized=True)
    assert (patch["metadata"]["annotations"][SAFE_TO_EVICT], patch["spec"]) == ("true", {})
