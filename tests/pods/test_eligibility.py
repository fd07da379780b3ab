"""Which pods are copied, which only stand in, and which are turned away."""

import pytest

from tests.pods.support import NOW, PEERING, mounting, pod
from vk.copies.eligibility import MAX_REFERENCES, check, is_misscheduled, may_be_copied
from vk.copies.marks import Held
from vk.copies.placeholders import explanation, is_placeholder
from vk.kube.status import condition
from vk.pods import status
from vk.pods.anti_affinity import MAX_IN_NAMESPACE, with_workload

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
    pod_status = status.placeholder(original, *explanation(original), NOW)
    assert (pod_status["phase"], condition({"status": pod_status}, "Ready")["status"]) == (
        "Running",
        "True",
    )
    assert "containerStatuses" not in pod_status
    assert is_placeholder(pod(status=pod_status))


@pytest.mark.parametrize(
    ("spec", "offloaded", "elsewhere"),
    [
        ({}, True, True),
        ({"nodeSelector": {"kubernetes.io/os": "linux"}}, True, True),
        ({"tolerations": [{"operator": "Exists", "effect": "NoSchedule"}]}, True, True),
        (affinity("vk/virtual-node", "NotIn", "other"), True, True),
        ({"nodeSelector": {"kubernetes.io/arch": "arm64"}}, False, True),
        ({"nodeSelector": {"topology.kubernetes.io/zone": "a"}}, False, True),
        (affinity("type", "In", "worker"), False, True),
        ({"container": {"resources": {"limits": {"nvidia.com/gpu": "1"}}}}, False, True),
        (affinity("kubernetes.io/hostname", "In", "edge", "edge2"), False, False),
        (affinity("vk/virtual-node", "Exists"), False, False),
        ({"nodeSelector": {"vk/virtual-node": "edge"}}, False, False),
        ({"nodeSelector": {"type": "virtual-kubelet"}}, False, False),
        ({"nodeSelector": {"gpu": "t4"}}, False, False),
        ({"tolerations": [*EVERYTHING, {"key": "vk/virtual-node"}]}, False, False),
        ({"status": {"phase": "Pending"}}, False, False),
    ],
)
def test_a_pod_that_only_a_blanket_toleration_brought_is_misscheduled(spec, offloaded, elsewhere):
    for namespace, misscheduled in (("default", offloaded), ("other", elsewhere)):
        fields = {"status": SCHEDULED, "tolerations": EVERYTHING} | spec
        original = pod({"namespace": namespace}, **fields)
        assert (
            is_misscheduled(original, PEERING, ["gpu", "topology.kubernetes.io/zone"])
            is misscheduled
        )


def test_term_narrows_to_the_labels_that_a_workloads_pods_share():
    first = with_workload([], pod(owned(app="db", index="0")), 0)
    (both,) = with_workload(first, pod(owned(app="db", index="1")), 1)
    assert (both.namespace, both.labels) == ("default", {"app": "db"})
    assert with_workload([both], pod(owned(app="db", index="2")), 2) == [both]


def test_no_term_covers_a_whole_namespace():
    assert with_workload([], pod(owned()), 0) is None
    assert with_workload(with_workload([], pod(owned(a="1")), 0), pod(owned(a="2")), 1) is None


def test_one_namespace_cannot_use_up_the_terms():
    workloads = []
    for number in range(MAX_IN_NAMESPACE):
        workloads = with_workload(workloads, pod(owned(uid=str(number), app="a")), number)
    another = owned(uid="another", app="a")
    assert with_workload(workloads, pod(another), 0) is None
    assert with_workload(workloads, pod(another | {"namespace": "other"}), 0)[:-1] == workloads
    assert with_workload([], pod(owned(**{f"k{n}": "v" * 63 for n in range(100)})), 0) is None
