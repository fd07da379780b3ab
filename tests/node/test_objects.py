from dataclasses import replace

import pytest

from tests.lab.manifests import condition
from vk.errors import VkError
from vk.node import address, objects
from vk.node.objects import Condition, DesiredNode

CAPACITY = {
    "capacity": {"cpu": "4"},
    "allocatable": {"cpu": "3"},
    "architecture": "arm64",
    "operatingSystem": "linux",
}
READY = objects.readiness(None, None, True)
FACTS = DesiredNode(None, 10250, "p-1", "v1.31.1", CAPACITY, READY, {}, "v1.33.1+k3s1")
NODE = objects.updated(objects.new_node("edge"), FACTS, "t1")


def test_the_same_facts_leave_nothing_to_write():
    assert objects.updated(NODE, FACTS, "t2") == NODE


def test_the_node_has_its_finalizer_while_it_has_pods_and_is_not_being_deleted():
    def finalizers(has_work, **metadata):
        node = NODE | {"metadata": NODE["metadata"] | metadata}
        new = objects.updated(node, replace(FACTS, has_work=has_work), "t2")
        return new["metadata"].get("finalizers", [])

    held = ["a/b", objects.NODE_FINALIZER]
    assert finalizers(True, finalizers=["a/b"]) == held
    assert finalizers(None, finalizers=held) == held
    assert finalizers(None) == []
    assert finalizers(False, finalizers=held) == ["a/b"]
    assert finalizers(True, finalizers=held, deletionTimestamp="t1") == ["a/b"]


def test_the_node_has_the_providers_architecture_and_the_consumers_version():
    assert NODE["metadata"]["labels"]["kubernetes.io/arch"] == "arm64"
    assert NODE["status"]["nodeInfo"]["kubeletVersion"] == "v1.33.1+k3s1"
    assert NODE["status"]["nodeInfo"]["osImage"] == "vk virtual node (provider v1.31.1)"


def test_only_labels_that_vk_was_given_are_removed_when_no_longer_given():
    labelled = objects.updated(NODE, replace(FACTS, labels={"gpu": "a100", "zone": "a"}), "t2")
    labelled["metadata"]["labels"]["admin"] = "mine"
    after = objects.updated(labelled, replace(FACTS, labels={"zone": "b"}), "t3")
    assert after["metadata"]["labels"] == NODE["metadata"]["labels"] | {
        "admin": "mine",
        "zone": "b",
    }
    del after["metadata"]["labels"]["admin"]
    assert objects.updated(after, FACTS, "t4") == NODE


def test_a_label_that_a_node_may_not_touch_stays_whatever_the_annotation_says():
    node, role = objects.updated(NODE, FACTS, "t2"), "node-role.kubernetes.io/worker"
    node["metadata"]["labels"][role] = ""
    node["metadata"]["annotations"]["vk/node-labels"] = role
    assert role in objects.updated(node, FACTS, "t3")["metadata"]["labels"]


def test_partial_figures_leave_the_other_resources_as_they_were():
    partial = CAPACITY | {"capacity": {"pods": "5"}, "allocatable": {"pods": "5"}, "partial": True}
    node = objects.updated(NODE, replace(FACTS, capacity=partial), "t2")
    assert node["status"]["allocatable"] == {"cpu": "3", "pods": "5"}


def test_a_restart_that_knows_nothing_yet_changes_nothing():
    conditions = objects.readiness(NODE, None, known=False)
    unknown = DesiredNode(None, 10250, None, "", None, conditions, {})
    assert objects.updated(NODE, unknown, "t2") == NODE


def test_a_new_node_is_not_ready_before_the_provider_has_answered():
    assert [c.holds for c in objects.readiness(None, None, known=False)] == [False]


def test_the_transition_time_moves_only_with_the_status():
    def after(node, ready, now):
        return objects.updated(node, replace(FACTS, conditions=[ready]), now)

    down = after(NODE, Condition("Ready", False, "Away", "one"), "t2")
    still_down = after(down, Condition("Ready", False, "Away", "two"), "t3")
    assert condition(still_down)["lastTransitionTime"] == "t2"
    assert condition(still_down)["message"] == "two"


def test_a_node_of_another_provider_or_another_kubelet_is_refused():
    objects.check_ours(NODE, "p-1")
    with pytest.raises(VkError, match="stands for another provider"):
        objects.check_ours(NODE, "p-2")
    with pytest.raises(VkError, match="belongs to another node"):
        objects.check_ours({"metadata": {"name": "edge"}, "spec": {"providerID": "k3s://edge"}})


@pytest.mark.parametrize(
    ("distro", "node_ip", "service_ip", "chosen"),
    [
        ("k3s", None, None, None),
        ("rke2", None, "10.43.0.9", "10.43.0.9"),
        ("k3s", "192.0.2.7", "10.43.0.9", "192.0.2.7"),
        ("kubernetes", None, "10.43.0.9", "127.0.0.1"),
    ],
)
def test_the_address_is_one_that_stays_this_nodes(distro, node_ip, service_ip, chosen):
    assert address.choose(distro, node_ip, service_ip, ["https://127.0.0.1:6443"]) == chosen
