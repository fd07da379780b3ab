"""What the consumer's gateway carries, and what it does not."""

import pytest

from tests.gateway.support import endpoint_slice, examine, listed, pod, policy, service, settings
from vk.gateway.directory import Directory, Port, Target, endpoint_name, pack, unpack
from vk.gateway.namespaces import is_exported
from vk.gateway.policies import isolating

LOCAL = {"slices": [endpoint_slice(listed("near", "10.42.0.7"))]}
BOTH = LOCAL | {"pods": [pod("near", "10.42.0.7"), pod("far")]}


def target(name, port=8080, protocol="TCP"):
    return Target("shop", "web", endpoint_name(f"uid-{name}"), port, protocol)


def offloaded(found):
    return [endpoint for remote in found.remotes for endpoint in remote.service.endpoints]


@pytest.mark.parametrize(
    ("namespace", "name", "exported"),
    [
        ("shop", "any", True),
        ("default", "kubernetes", True),
        ("default", "other", False),
        ("data", "any", True),
        ("ops", "db", True),
        ("ops", "vault", False),
        ("kube-system", "kube-dns", False),
    ],
)
def test_only_offloaded_and_exposed_services_are_exported(namespace, name, exported):
    assert is_exported(settings(expose=("data", "ops/db")), namespace, name) is exported


def test_a_named_port_is_looked_up_in_each_pod():
    found = offloaded(examine(pods=[pod("old", port=8080), pod("new", port=9090)]))
    assert [each.ports for each in found] == [[Port("http", "TCP", n)] for n in (9090, 8080)]


@pytest.mark.parametrize(
    ("given", "publish", "conditions"),
    [
        ({}, False, (True, True, False)),
        ({"ready": False}, False, (False, False, False)),
        ({"ready": False}, True, (True, False, False)),
        ({"metadata": {"deletionTimestamp": "now"}}, False, (False, True, True)),
    ],
)
def test_an_offloaded_pod_has_the_conditions_of_a_local_one(given, publish, conditions):
    services = [service(publishNotReadyAddresses=publish)]
    (found,) = offloaded(examine(services, pods=[pod("far", **given)]))
    assert (found.ready, found.serving, found.terminating) == conditions


@pytest.mark.parametrize(
    "other",
    [
        pod("done", phase="Succeeded"),
        pod("on-the-host", hostNetwork=True),
        pod("elsewhere", nodeName="another-virtual-node"),
        pod("unselected", metadata={"labels": {"app": "db"}}),
    ],
)
def test_other_pods_are_no_endpoints(other):
    assert examine(pods=[other]).remotes == []


def test_the_provider_learns_no_address_and_no_pod_name():
    exported = examine(**BOTH).exported
    (endpoint,) = exported[0].endpoints
    assert (endpoint.addresses, endpoint.target_ref) == ([], None)
    assert unpack(Directory, pack(Directory(services=exported))).services == exported


def test_the_gateways_own_slices_are_not_sent_back():
    own = endpoint_slice(listed("far", "10.42.0.9"), labels=settings().labels)
    assert examine(slices=[own]).exported[0].endpoints == []


def test_a_dual_stack_pod_is_one_endpoint():
    slices = [*LOCAL["slices"], endpoint_slice(listed("near", "fd00::7"), family="IPv6")]
    found = examine(slices=slices).backends["web"].addresses(target("near"))
    assert found == [("10.42.0.7", 8080), ("fd00::7", 8080)]


def test_with_routes_only_endpoints_that_are_no_pods_go_through_the_gateway():
    entries = listed("near", "10.42.0.7"), listed("far", "10.44.0.2"), listed("", "192.0.2.1")
    found = examine(slices=[endpoint_slice(*entries)], pods=BOTH["pods"], routed_pod_network=True)
    assert found.remotes == []
    sent = sorted((each.addresses, len(each.carried)) for each in found.exported[0].endpoints)
    assert sent == [([], 1), (["10.42.0.7"], 0)]


@pytest.mark.parametrize("asked", [target("near", 22), target("near", protocol="UDP")])
def test_a_port_that_the_service_does_not_have_leads_nowhere(asked):
    assert examine(**BOTH).backends["web"].addresses(asked) == []


@pytest.mark.parametrize(("cluster_ip", "stand_ins"), [("10.43.0.5", 1), ("None", 0)])
def test_another_endpoint_stands_in_for_one_that_has_gone_unless_headless(cluster_ip, stand_ins):
    backends = examine([service(clusterIP=cluster_ip)], **BOTH).backends["web"]
    assert backends.addresses(target("gone")) == [("10.42.0.7", 8080)] * stand_ins


def test_an_ingress_policy_stops_both_directions_and_is_reported():
    found = examine(**BOTH, policies=[policy("Ingress")])
    assert found.remotes == found.exported[0].endpoints == []
    assert found.backends["web"].addresses(target("near")) == []
    assert {name for _, name in found.isolated} == {"deny"}


def test_a_hand_made_endpoint_does_not_get_round_a_policy():
    slices = [endpoint_slice(listed("", "10.42.0.7"), listed("", "192.0.2.1"))]
    found = examine(slices=slices, pods=BOTH["pods"], policies=[policy("Ingress")])
    assert found.backends["web"].addresses(target("any")) == [("192.0.2.1", 8080)]


def test_a_service_can_accept_that_policies_are_not_applied():
    services = [service(annotations={"vk/ignore-network-policy": "true"})]
    found = examine(services, **BOTH, policies=[policy("Ingress")])
    assert (len(offloaded(found)), len(found.exported[0].endpoints), found.isolated) == (1, 1, [])


def test_clients_that_an_egress_policy_limits_are_known_by_name_and_address():
    free = pod("free", "10.42.0.8", metadata={"labels": {}})
    policies = [policy("Egress", {"matchLabels": {"app": "web"}})]
    found = examine(pods=[*BOTH["pods"], free], policies=policies)
    assert found.egress == {"near": "deny", "far": "deny", "free": None}
    assert found.egress_by_address == {"10.42.0.7": "deny"}
    assert found.egress_if_unknown == "deny"


@pytest.mark.parametrize(
    ("policies", "limited"),
    [
        ([policy("Egress")], False),
        ([policy("Ingress", {"matchLabels": {"app": "db"}})], False),
        ([policy("Ingress", rules=[{"from": [{"podSelector": {}}]}])], True),
        ([policy("Ingress", rules=[{"ports": [{"port": 80}]}])], True),
        ([policy("Ingress"), policy("Ingress", rules=[{}], name="all")], False),
    ],
)
def test_a_policy_isolates_unless_some_policy_allows_everything(policies, limited):
    assert bool(isolating(policies, pod("far"), "Ingress")) is limited


@pytest.mark.parametrize("packed", ["", "not base64!", "AAAA", pack([1])])
def test_a_damaged_directory_is_a_value_error(packed):
    with pytest.raises(ValueError):
        unpack(Directory, packed)
