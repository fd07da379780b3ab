"""What the consumer's gateway carries, and what it does not."""

import pytest

from tests.gateway.support import (
    Consumer,
    endpoint_slice,
    examine,
    listed,
    moved,
    pod,
    policy,
    service,
    settings,
)
from vk.gateway.directory import Directory, Port, Target, endpoint_name, pack, unpack
from vk.gateway.namespaces import is_exported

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
    exported = Consumer([service()], **BOTH).exported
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
    found = Consumer([service()], [endpoint_slice(*entries)], BOTH["pods"], routed_pod_network=True)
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


def test_an_isolated_pod_is_an_endpoint_as_it_would_be_on_a_real_node():
    found = examine(**BOTH, policies=[policy("Ingress")])
    assert (len(offloaded(found)), len(found.exported[0].endpoints), found.problems) == (1, 1, [])


def test_a_hand_made_endpoint_does_not_get_round_a_policy():
    slices = [endpoint_slice(listed("", "10.42.0.7"), listed("", "192.0.2.1"))]
    found = Consumer([service()], slices, BOTH["pods"], [policy("Ingress")])
    assert found.reaches(target("any")) == ["192.0.2.1"]


def test_a_reference_to_a_pod_needs_no_name():
    nameless = {"addresses": ["10.42.0.7"], "targetRef": {"kind": "Pod"}}
    found = examine(slices=[endpoint_slice(nameless)], pods=BOTH["pods"])
    assert found.backends["web"].addresses(target("any")) == [("10.42.0.7", 8080)]


@pytest.mark.parametrize(
    ("odd", "cause"),
    [
        (endpoint_slice(listed("", "db.example"), family="FQDN"), "lists names"),
        (endpoint_slice(listed("", "10.42.0")), "no IP address"),
        (endpoint_slice({"addresses": []}), "no IP address"),
        (endpoint_slice() | {"ports": [{"name": "http", "protocol": "TCP"}]}, "without a number"),
        (endpoint_slice() | {"ports": [{"protocol": "TCP", "port": 70_000}]}, "without a number"),
    ],
)
def test_what_a_slice_cannot_mean_is_set_aside_with_an_event(odd, cause):
    found = examine(slices=[odd, *LOCAL["slices"]])
    assert [each.addresses for each in found.exported[0].endpoints] == [["10.42.0.7"]]
    (problem,) = found.problems
    assert problem.reason == "EndpointNotCarried" and cause in problem.message


@pytest.mark.parametrize(
    "odd",
    [
        service("odd", ports=[{"port": 80}]),
        service("odd", type="ExternalName", externalName="x" * 64 + ".example"),
    ],
)
def test_a_service_that_cannot_be_handled_costs_its_namespace_no_other(odd):
    found = examine([odd, service()], **BOTH)
    assert [each.name for each in found.exported] == ["web"] and len(offloaded(found)) == 1
    assert [each[:2] for each in found.problems] == [(("shop", "odd"), "ServiceNotCarried")]


@pytest.mark.parametrize("protocol", ["TCP", "SCTP"])
@pytest.mark.parametrize("routed", [False, True])
def test_ports_times_endpoints_are_counted_before_any_is_made(protocol, routed, monkeypatch):
    ports = [{"name": f"p{n}", "protocol": protocol, "port": n} for n in range(1, 3001)]
    wide = endpoint_slice(*(listed(f"p{n}", f"10.1.0.{n}") for n in range(200))) | {"ports": ports}
    pods = [pod(f"far-{n}") for n in range(200)]
    made = []
    monkeypatch.setattr("vk.gateway.endpoints.Endpoint", lambda *given, **_: made.append(given))
    services = [service(ports=ports), service("small", selector={})]
    found = examine(services, [wide], pods, routed_pod_network=routed)
    assert made == found.remotes == [] and [each.name for each in found.exported] == ["small"]
    assert (("shop", "web"), "TooManyEndpoints") in [each[:2] for each in found.problems]


def test_a_service_with_more_records_than_an_answer_holds_is_carried_and_told_so():
    ports = [{"name": f"p{n}", "protocol": "TCP", "port": n} for n in range(1, 3001)]
    found = examine([service(ports=ports)])
    assert len(found.exported) == 1 and [each.reason for each in found.problems] == [
        "TooManyRecords"
    ]


def test_a_tenant_of_default_cannot_add_endpoints_to_the_api():
    def of_api(name, address):
        made = endpoint_slice(
            listed("", address), labels={"kubernetes.io/service-name": "kubernetes"}
        )
        return made | {"metadata": made["metadata"] | {"namespace": "default", "name": name}}

    slices = [of_api("kubernetes", "192.0.2.1"), of_api("extra", "192.0.2.2")]
    (api,) = examine([moved(service("kubernetes"), "default")], slices).exported
    assert [each.addresses for each in api.endpoints] == [["192.0.2.1"]]


@pytest.mark.parametrize("packed", ["", "not base64!", "AAAA", pack([1])])
def test_a_damaged_directory_is_a_value_error(packed):
    with pytest.raises(ValueError):
        unpack(Directory, packed)


@pytest.mark.parametrize("has_sandbox", [False, True])
def test_a_pod_is_published_before_it_is_ready_but_not_before_it_has_an_address(has_sandbox):
    conditions = [{"type": "PodReadyToStartContainers", "status": str(has_sandbox)}]
    pending = pod("far", ready=False, phase="Pending", conditions=conditions)
    (remote,) = examine([service(publishNotReadyAddresses=True)], pods=[pending]).remotes
    assert [each.ready for each in remote.service.endpoints] == [has_sandbox]
