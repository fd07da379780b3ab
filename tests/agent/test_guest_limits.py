"""The limits that the agent builds from a guest's terms."""

import ipaddress

import msgspec

from vk.agent import guest_limits
from vk.agent.limits import is_counted
from vk.install import guest_quota, guest_ranges, guest_terms
from vk.kube.resources import QUOTAS
from vk.peering.names import Peering
from vk.peering.terms import Terms

MAPPED = {"default": "default-edge", "ci": "builds"}
PEERING = Peering("edge", "0123abcd", MAPPED, remote_namespace="home")


def built(kind, **terms):
    typed = msgspec.convert({"enabled": True, **terms}, Terms)
    return {each: guest_limits.specs(each, PEERING, typed).get(kind) for each in MAPPED.values()}


def policies(**terms):
    return built(guest_limits.NETWORK_POLICIES, **terms)


def lets_out(policy, address, port):
    ip = ipaddress.ip_address(address)
    return any(
        guest_ranges.covers([block["cidr"]], ip)
        and not guest_ranges.covers(block.get("except", ()), ip)
        and port in [each["port"] for each in rule.get("ports", [{"port": port}])]
        for rule in policy["egress"]
        for peer in rule["to"]
        if (block := peer.get("ipBlock"))
    )


def test_a_guests_pods_reach_the_internet_dns_and_an_api_but_nothing_of_the_providers():
    found = {"ranges": ["10.42.0.0/16", "203.0.113.4/32", "2001:db8:1::/64"], "dns": ["10.43.0.10"]}
    allow = guest_terms.parse_allow(["egress=10.9.0.5:443"])
    policy = policies(provider=found, allow=allow, denyEgress=["198.51.100.0/24"])["builds"]
    reached = [
        *(("203.0.113.5", 443), ("2001:db8:2::1", 443), ("10.43.0.10", 53), ("169.254.20.10", 53)),
        *(("192.168.1.1", 6443), ("fd00::1", 6443), ("10.9.0.5", 443)),
    ]
    closed = [
        *(("192.168.1.1", 443), ("172.16.0.1", 80), ("100.64.0.1", 80), ("fd00::1", 443)),
        *(("10.43.0.10", 80), ("10.9.0.5", 22), ("64:ff9b::a00:1", 80)),
    ]
    for address in (
        *("10.42.0.7", "203.0.113.4", "2001:db8:1::7", "198.51.100.7"),
        *("169.254.169.254", "168.63.129.16", "100.100.100.200", "fd00:ec2::254"),
    ):
        closed += [(address, port) for port in (53, 80, 6443)]
    assert [each for each in (*reached, *closed) if lets_out(policy, *each)] == reached


def test_closing_everything_leaves_no_rule_without_a_peer():
    policy = policies(denyEgress=["0.0.0.0/0", "::/0"])["builds"]
    assert all(rule["to"] for rule in policy["egress"])
    assert not lets_out(policy, "203.0.113.5", 6443)


def test_the_policy_holds_every_pod_of_vks_namespaces_and_only_the_guests_in_the_providers():
    made, guests = (
        policies(existingNamespaces=["builds"]),
        {"matchLabels": {"vk/consumer": "0123abcd"}},
    )
    assert (made["default-edge"]["podSelector"], made["builds"]["podSelector"]) == ({}, guests)
    own, gateway, shared = made["builds"]["egress"][0]["to"]
    assert own["namespaceSelector"]["matchLabels"] == PEERING.labels
    assert own["namespaceSelector"]["matchExpressions"][0]["operator"] == "NotIn"
    assert gateway["podSelector"] == {"matchLabels": {"app.kubernetes.io/component": "gateway"}}
    assert shared["namespaceSelector"]["matchExpressions"][0]["values"] == ["builds"]
    assert shared["podSelector"] == guests


def test_a_namespaces_own_limit_wins_over_the_stated_one_and_that_over_the_default():
    terms = {"quota": {"count/pods": "7"}, "namespaceQuota": {"builds": {"count/pods": "9"}}}
    assert built(QUOTAS, **terms) == {
        "builds": {"hard": {**guest_quota.defaults(), "count/pods": "9"}},
        "default-edge": {"hard": {**guest_quota.defaults(), "count/pods": "7"}},
    }


def test_a_container_gets_the_requests_that_the_quota_demands_and_a_limit_on_its_disk():
    def limit(**terms):
        return built(guest_limits.LIMIT_RANGES, **terms)["builds"]

    (found,) = limit(quota={"requests.cpu": "1"}, allow={"ephemeralStorage": "100Gi"})["limits"]
    assert found["defaultRequest"] == {"cpu": "10m", "ephemeral-storage": "0"}
    assert found["max"] == found["default"] == {"ephemeral-storage": "100Gi"}
    assert limit(quota={"limits.ephemeral-storage": "1Gi"}) is None


def test_a_peering_without_an_invitation_has_no_limits():
    assert guest_limits.specs("builds", PEERING, Terms(quota={"cpu": "1"})) == {}


def test_a_quota_is_in_force_once_all_of_its_present_limits_are_counted():
    hard = {"cpu": "1", "count/pods": "5"}

    def counted(**status):
        return is_counted({"spec": {"hard": hard}, "status": status})

    assert counted(hard=hard, used=hard)
    assert not counted() and not counted(hard=hard, used={"cpu": "0"})
    assert not counted(hard=hard | {"cpu": "2"}, used=hard)
