import pytest

from vk.errors import VkError
from vk.peering import labels


def test_labels_are_taken_from_repeated_flags_and_from_lists():
    given = ["topology.kubernetes.io/zone=home,gpu=", "plan.upgrade.cattle.io/k3s-agent=disabled"]
    assert labels.parse(given, "--node-label") == {
        "topology.kubernetes.io/zone": "home",
        "gpu": "",
        "plan.upgrade.cattle.io/k3s-agent": "disabled",
    }


@pytest.mark.parametrize(
    "key",
    ["node.kubernetes.io/instance-type", "a.kubelet.kubernetes.io/b", "notk8s.io/a", "k8s.io"],
)
def test_what_a_kubelet_may_set_is_accepted(key):
    assert labels.parse([f"{key}=x"], "--node-label") == {key: "x"}


@pytest.mark.parametrize(
    ("item", "why"),
    [
        ("gpu", "Write KEY=VALUE"),
        ("gpu=a b", "Write KEY=VALUE"),
        ("gpu=" + "a" * 64, "Write KEY=VALUE"),
        ("gpu=a,gpu=b", "two values"),
        ("a..b/gpu=a", "not a DNS name"),
        ("node-role.kubernetes.io/worker=", "does not let a node"),
        ("node-restriction.kubernetes.io/a=b", "does not let a node"),
        ("kubernetes.io/role=agent", "does not let a node"),
        ("sigs.k8s.io/a=b", "does not let a node"),
        ("kubernetes.io/arch=arm64", "--remote-node-selector kubernetes.io/arch="),
        ("kubernetes.io/hostname=other", "vk's own"),
        ("type=gpu", "vk's own"),
        ("vk/anything=x", "vk's own"),
    ],
)
def test_a_label_that_the_node_cannot_have_is_refused_with_the_reason(item, why):
    with pytest.raises(VkError, match=why) as refusal:
        labels.parse([item], "--node-label")
    assert "--node-label" in str(refusal.value)
