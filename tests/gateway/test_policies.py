"""How the consumer's gateway applies NetworkPolicies, and the allowances that let it through."""

import random

import pytest

from tests.gateway.support import NODE, Consumer, endpoint_slice, listed, moved, pod, service
from tests.policies import support
from tests.policies.support import LABELS, NAME, Pod, plainly_allows, policy
from vk.gateway.directory import Target, endpoint_name
from vk.gateway.policies import allowances
from vk.link.relay import Refused
from vk.peering.network import GATEWAY_MANAGER, MANAGER_LABEL
from vk.policies.spec import gateway_peer
from vk.reflect.allowances import strays

ISOLATED = "IsolatedByNetworkPolicy"
TO_FAR = f"shop/web/{endpoint_name('uid-far')}/8080/TCP"
TO_NEAR = Target("shop", "web", "any", 8080, "TCP")
GATEWAY = Pod("vk-edge", "gateway", {"vk/gateway": "edge"}, {NAME: "vk-edge"}, "10.42.5.5", 0)
FRIENDS = {"podSelector": {"matchLabels": {"role": "friend"}}}


def friend(name, address=None, **more):
    return pod(name, address, metadata={"labels": {"role": "friend"}}, **more)


def cluster(*policies, pods=(), address="10.42.0.7"):
    usual = [pod("near", "10.42.0.7"), pod("far"), friend("pal", "10.42.0.8"), friend("far-pal")]
    return Consumer([service()], [endpoint_slice(listed("", address))], [*usual, *pods], policies)


def admits(consumer, source):
    try:
        return consumer.access.admit(source, TO_FAR) and True
    except Refused:
        return False


@pytest.mark.parametrize("port", [8080, "web"])
def test_only_the_peers_that_a_policy_names_connect_in_either_direction(port):
    rule = {"from": [FRIENDS], "ports": [{"protocol": "TCP", "port": port}]}
    consumer = cluster(policy("guard", "shop", ingress=[rule]))
    assert [admits(consumer, each) for each in ("10.42.0.8", "10.42.0.7", NODE)] == [
        True,
        False,
        False,
    ]
    assert consumer.reaches(TO_NEAR, "shop/far-pal") == ["10.42.0.7"]
    assert consumer.reaches(TO_NEAR, "shop/far") == ISOLATED


@pytest.mark.parametrize("client", ["shop/pal", "shop/nobody"])
def test_the_provider_cannot_pass_for_a_local_pod_or_make_one_up(client):
    consumer = cluster(policy("guard", "shop", ingress=[{"from": [FRIENDS]}]))
    assert consumer.reaches(TO_NEAR, client) == ISOLATED


def test_a_client_that_was_deleted_a_moment_ago_keeps_its_labels(monkeypatch):
    consumer = cluster(policy("guard", "shop", ingress=[{"from": [FRIENDS]}]))
    consumer.pods.changed(friend("job"), None)
    assert consumer.reaches(TO_NEAR, "shop/job") == ["10.42.0.7"]
    monkeypatch.setattr("vk.gateway.pods.DELETED_SECONDS", 0)
    consumer.pods.changed(friend("job"), None)
    assert consumer.reaches(TO_NEAR, "shop/job") == ISOLATED


def test_a_refusal_is_reported_to_the_service_and_to_the_policy():
    block = {"ipBlock": {"cidr": "10.42.0.0/16"}}
    consumer = cluster(policy("guard", "shop", ingress=[{"from": [block]}]))
    assert admits(consumer, "10.42.0.8") and consumer.reaches(TO_NEAR) == ISOLATED
    to_service, to_policy = consumer.reported
    assert (to_service.service, to_policy.service) == (("shop", "web"), ("shop", "guard"))
    assert "NetworkPolicy guard" in to_service.message
    assert all("An ipBlock cannot allow it" in each.message for each in consumer.reported)


def test_an_egress_block_lets_an_offloaded_pod_reach_a_host():
    to_node = policy("out", "shop", egress=[{"to": [{"ipBlock": {"cidr": f"{NODE}/32"}}]}])
    assert cluster(to_node, address=NODE).reaches(TO_NEAR) == [NODE]
    assert cluster(to_node, address="192.0.2.99").reaches(TO_NEAR) == ISOLATED


@pytest.mark.parametrize("direction", ["ingress", "egress"])
def test_a_client_that_may_be_a_starting_pod_waits_for_its_address_and_the_node_does_not(direction):
    starting = friend("new", "10.42.0.50", ready=False) | {"addresses": []}
    consumer = cluster(policy("guard", "shop", **{direction: []}), pods=[starting])
    assert admits(consumer, "10.42.0.50") is None
    assert admits(consumer, "10.42.0.1") is (direction == "egress")


def test_a_pod_behind_another_peerings_gateway_matches_no_selector_on_labels():
    other = pod("gateway", "10.42.0.90", metadata={"labels": {"vk/gateway": "other"}})
    strangers = {"matchExpressions": [{"key": NAME, "operator": "NotIn", "values": ["vault"]}]}
    for spaces, expected in ((strangers, False), ({}, True)):
        guard = policy("guard", "shop", ingress=[{"from": [{"namespaceSelector": spaces}]}])
        assert admits(cluster(guard, pods=[moved(other, "vk-other")]), "10.42.0.90") is expected


def with_allowances(policies, waived=False):
    gateway, offloaded = gateway_peer("vk-edge", "edge"), [LABELS["shop"], LABELS["park"]]
    return policies + [
        policy(name, namespace, **spec)
        for namespace in LABELS
        for name, spec in allowances(
            namespace,
            support.in_namespace(policies, namespace),
            gateway,
            offloaded,
            served=True,
            waived=waived,
        ).items()
    ]


@pytest.mark.parametrize("waived", [False, True])
def test_allowances_change_nothing_between_local_pods_and_pass_all_that_the_rule_allows(waived):
    for rng in map(random.Random, range(60)):
        policies = support.generate(rng, list(LABELS))
        stored, pods = with_allowances(policies, waived), support.some_pods(rng, list(LABELS), 4)
        for client, server, protocol, port in support.connections(pods):
            allowed = plainly_allows(policies, client, server, protocol, port)
            assert plainly_allows(stored, client, server, protocol, port) == allowed
            if (allowed or waived) and client.namespace != "home":
                assert plainly_allows(stored, GATEWAY, server, protocol, port)
            if (allowed or waived) and server.namespace != "home":
                assert plainly_allows(stored, client, GATEWAY, protocol, 20000)


def test_without_its_strays_a_namespace_isolates_just_the_pods_that_its_own_policies_do():
    def generate(rng):
        found = support.generate(rng, list(LABELS))
        return [each for each in found if each["metadata"]["namespace"] == "shop"]

    for rng in map(random.Random, range(60)):
        before = generate(rng)
        written = with_allowances(before, waived=True)[len(before) :]
        for each in written:
            each["metadata"]["name"] = f"vk-edge-gateway.{each['metadata']['name']}"
            each["metadata"]["labels"] = {MANAGER_LABEL: GATEWAY_MANAGER}
        assert strays(before + written, "edge") == strays(written, "other") == []
        now = before[1:] + generate(rng)[:1]
        stored = [each for each in now + written if each not in strays(now + written, "edge")]
        for connection in support.connections(support.some_pods(rng, ["shop"], 4)):
            assert plainly_allows(stored, *connection) == plainly_allows(now, *connection)


@pytest.mark.parametrize(
    "spec",
    [
        {"ingress": [], "egress": []},
        {"ingress": [{"from": [{"podSelector": {}}]}], "egress": [{"to": [{"podSelector": {}}]}]},
        {"ingress": [{"ports": [{"protocol": "TCP", "port": 80}]}], "egress": [{}]},
    ],
)
def test_a_policy_that_needs_no_allowance_gets_none(spec):
    assert len(with_allowances([policy("own", "home", **spec)])) == 1
