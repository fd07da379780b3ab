"""Which pods are copied, which only stand in, and which are turned away."""

import pytest

from tests.pods.support import NOW, PEERING, mounting, pod
from vk.copies.eligibility import MAX_REFERENCES, check, is_bystander, may_be_copied
from vk.copies.marks import Held
from vk.copies.placeholders import explanation, is_placeholder
from vk.kube.status import condition
from vk.pods import status
from vk.pods.bystanders import MAX_WORKLOADS, MIN_AGE, with_workload

SCHEDULED = {"phase": "Pending", "conditions": [{"type": "PodScheduled", "status": "True"}]}
EVERYTHING = [{"operator": "Exists"}]


def owned(kind="ReplicaSet", uid="o1", **labels):
    return {"ownerReferences": [{"kind": kind, "uid": uid, "controller": True}], "labels": labels}


def affinity(key, operator, *values):
    term = {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    return {"affinity": {"nodeAffinity": required}}


@pytest.mark.parametrize(
    "source",
    [
        {"persistentVolumeClaim": {}},
        {"ephemeral": {}},
        {"csi": {}},
        {"rbd": {"secretRef": {"name": "theirs"}}},
        {"notInventedYet": {}},
        {"projected": {"sources": [{"podCertificate": {}}]}},
    ],
)
def test_volume_that_could_name_something_of_the_providers_is_refused(source):
    with pytest.raises(Held, match='volume "data"'):
        check(mounting({"name": "data", **source}), PEERING)


def test_limit_counts_each_object_once():
    sources = [{"secretRef": {"name": f"s{number}"}} for number in range(MAX_REFERENCES)]
    check(pod(container={"envFrom": sources * 2}), PEERING)
    with pytest.raises(Held, match=str(MAX_REFERENCES)):
        check(pod(container={"envFrom": sources}, imagePullSecrets=[{"name": "more"}]), PEERING)


def test_daemon_set_is_offloaded_only_if_it_asks_for_the_node():
    assert not may_be_copied(pod(owned("DaemonSet")), PEERING)
    assert may_be_copied(pod(owned("DaemonSet"), nodeSelector={"vk/virtual-node": "edge"}), PEERING)


def test_pod_that_an_older_vk_held_becomes_a_placeholder_and_stays_one_without_its_owner():
    held = status.held(pod(), Held("DaemonSetNotOffloaded", "no machine"), NOW)
    original = pod(owned("DaemonSet"), held)
    ours = status.placeholder(original, *explanation(original), NOW)
    assert (ours["phase"], condition({"status": ours}, "Ready")["status"]) == ("Running", "True")
    assert "containerStatuses" not in ours
    assert is_placeholder(pod(status=ours))


@pytest.mark.parametrize(
    ("spec", "bystander"),
    [
        ({}, True),
        ({"nodeSelector": {"kubernetes.io/os": "linux"}}, True),
        ({"tolerations": [{"operator": "Exists", "effect": "NoSchedule"}]}, True),
        (affinity("kubernetes.io/hostname", "In", "edge", "other"), True),
        (affinity("vk/virtual-node", "NotIn", "other"), True),
        (affinity("type", "In", "worker"), True),
        (affinity("vk/virtual-node", "Exists"), False),
        ({"nodeSelector": {"vk/virtual-node": "edge"}}, False),
        ({"nodeSelector": {"type": "virtual-kubelet"}}, False),
        ({"nodeSelector": {"kubernetes.io/hostname": "edge"}}, False),
        ({"tolerations": [*EVERYTHING, {"key": "vk/virtual-node"}]}, False),
        ({"container": {"resources": {"limits": {"nvidia.com/gpu": "1"}}}}, False),
        ({"status": {"phase": "Pending"}}, False),
    ],
)
def test_bystander_is_a_pod_that_nothing_but_a_blanket_toleration_brought(spec, bystander):
    original = pod(**{"status": SCHEDULED, "tolerations": EVERYTHING} | spec)
    assert is_bystander(original, PEERING) is bystander


def test_term_narrows_to_the_labels_that_a_workloads_pods_share():
    first = with_workload([], pod(owned(app="db", index="0")), 0)
    (both,) = with_workload(first, pod(owned(app="db", index="1")), 1)
    assert (both.namespace, both.labels) == ("default", {"app": "db"})
    assert with_workload([both], pod(owned(app="db", index="2")), 2) == [both]


def test_no_term_covers_a_whole_namespace():
    assert with_workload([], pod(owned()), 0) is None
    assert with_workload(with_workload([], pod(owned(a="1")), 0), pod(owned(a="2")), 1) is None


def test_term_makes_room_for_another_only_once_it_is_old():
    workloads = []
    for number in range(MAX_WORKLOADS):
        workloads = with_workload(workloads, pod(owned(uid=str(number), app="a")), number)
    another = pod(owned(uid="another", app="a"))
    assert with_workload(workloads, another, MIN_AGE - 1) is None
    assert with_workload(workloads, another, MIN_AGE)[:-1] == workloads[1:]
