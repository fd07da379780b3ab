"""The policies that `vk doctor` names."""

from tests.lab import pod
from tests.policies.support import policy
from vk.diagnose import policies

WEB = pod("web", namespace="shop", metadata={"labels": {"app": "web"}})
DENY = policy("deny", "shop", ingress=[])
DENY["metadata"]["uid"] = "1"
SOME = policy("some", "shop", ingress=[{"ports": [{"protocol": "TCP", "port": 80}]}])


def test_a_policy_is_named_if_it_leaves_an_offloaded_pod_no_connection():
    (found,) = policies.closed_pods([WEB], [DENY])
    assert found.detail == "the NetworkPolicy shop/deny allows no connection to web"
    assert policies.closed_pods([WEB], [DENY, SOME]) == []
    assert policies.closed_pods([WEB], [policy("deny", "park", ingress=[])]) == []


def test_only_this_peerings_warnings_about_existing_policies_are_shown():
    def event(uid, host):
        return {"involvedObject": {"uid": uid}, "source": {"host": host}, "message": uid + host}

    events = [event("1", "edge"), event("1", "other"), event("2", "edge")]
    assert [each.remedy for each in policies.warned_policies("edge", events, [DENY])] == ["1edge"]


def test_a_broken_hop_is_blamed_on_no_policy_of_vks_and_none_that_another_cancels():
    own = policy("vk-edge", "shop", egress=[])
    own["metadata"]["labels"] = {"vk/peering": "edge"}
    (found,) = policies.limiting("provider", [WEB], [DENY, own])
    assert found.detail == "the provider's NetworkPolicy shop/deny limits web"
    assert policies.limiting("provider", [WEB], [DENY, policy("all", "shop", ingress=[{}])]) == []
