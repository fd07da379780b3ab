"""The slices that lead to remote endpoints, their ports, and who writes them."""

import dataclasses
import json
import random

import pytest

from tests.gateway.support import examine, pod, replica, service
from vk.gateway import directory, ports, replicas, shares, slices
from vk.gateway.directory import Directory, Endpoint, Port, Service, unpack
from vk.gateway.plan import plan
from vk.gateway.ports import PORTS, QUARANTINE, PortTable, allocate
from vk.gateway.writer import is_tenant_error, matches
from vk.kube.errors import ApiError

TWO = [replica("a", "10.42.0.8"), replica("b", "10.42.0.9")]


def objects(remotes, available_replicas=TWO, stand_ins=None):
    table = allocate(PortTable(), slices.targets(remotes), (), 0)
    layout = slices.Layout("edge", "vk-edge", stand_ins or {}, table.ports, available_replicas)
    return list(layout.objects(remotes))


def twenty():
    return examine(pods=[pod(f"far-{number}") for number in range(20)]).remotes


def address_of(each):
    (endpoint,) = each["endpoints"]
    return endpoint["addresses"][0]


def test_each_remote_pod_is_exactly_one_endpoint_with_a_port_of_its_own():
    found = objects(twenty())
    assert {address_of(each) for each in found} == {"10.42.0.8", "10.42.0.9"}
    assert len({each["ports"][0]["port"] for each in found}) == len(found) == 20
    assert {each["ports"][0]["name"] for each in found} == {"http"}


def test_a_new_replica_takes_endpoints_and_moves_no_others():
    before = objects(twenty())
    after = objects(twenty(), [*TWO, replica("c", "10.42.0.10")])
    moved = {address_of(new) for old, new in zip(before, after, strict=True) if old != new}
    assert moved == {"10.42.0.10"}


def test_without_a_link_the_slices_are_empty_and_keep_their_ports():
    assert objects(twenty(), []) == [each | {"endpoints": []} for each in objects(twenty())]


def test_a_dual_stack_service_gets_a_slice_of_each_family():
    remotes = examine([service(ipFamilies=["IPv6", "IPv4"])], pods=[pod("far")]).remotes
    both = dataclasses.replace(replica("a"), addresses=("10.42.0.8", "fd00::8"))
    found = {each["addressType"]: address_of(each) for each in objects(remotes, [both])}
    assert found == {"IPv4": "10.42.0.8", "IPv6": "fd00::8"}


def test_a_headless_member_gets_an_address_that_leads_to_its_declared_ports():
    headless = service(clusterIP="None", ports=[{"protocol": "UDP", "port": 7, "targetPort": 7}])
    member = pod("web-0", ready=False, hostname="web-0", subdomain="web")
    remotes = examine([headless], pods=[member]).remotes
    stand_in, _ = objects(remotes)
    assert {(p["protocol"], p["port"]) for p in stand_in["spec"]["ports"]} == {
        ("UDP", 7),
        ("TCP", 8080),
    }
    stand_in["spec"] |= {"clusterIPs": ["10.43.0.77"], "ipFamilies": ["IPv4"]}
    _, through, listed = objects(remotes, stand_ins={stand_in["metadata"]["name"]: stand_in})
    assert [each["conditions"]["ready"] for each in through["endpoints"]] == [True, True]
    (entry,) = listed["endpoints"]
    assert (entry["addresses"], entry["hostname"]) == (["10.43.0.77"], "web-0")
    assert entry["conditions"]["ready"] is False


def test_a_port_stays_taken_while_a_slice_has_it_and_through_its_quarantine():
    table = allocate(PortTable(), {"old"}, (), 0)
    (port,) = table.ports.values()
    table = allocate(table, (), {("old", port)}, 10 * QUARANTINE)
    table = allocate(table, (), (), 20 * QUARANTINE)
    table = allocate(table, (), (), 21 * QUARANTINE - 1)
    assert table.ports == {"old": port}
    assert allocate(table, {"old"}, (), 22 * QUARANTINE) == PortTable({"old": port}, {}, port)
    assert allocate(table, {"new"}, (), 21 * QUARANTINE).ports == {"new": port + 1}


def test_a_lost_table_gives_out_no_port_that_a_slice_still_has():
    assert allocate(PortTable(), {"new"}, {("shop", PORTS[0])}, 0).ports == {"new": PORTS[1]}


def test_the_search_for_a_port_wraps_around_and_stops_at_the_limit():
    wanted = {str(number) for number in range(len(PORTS) + 5)}
    given = ports.allocate(PortTable(last=PORTS[-2]), wanted, (), 0).ports.values()
    assert list(given) == [PORTS[-1], *PORTS[:-1]]


def test_the_namespace_with_the_most_endpoints_gives_way_to_the_others():
    def sized(namespace, name, count):
        endpoints = [Endpoint(str(n), [Port("", "TCP", 80)]) for n in range(count)]
        return Service(namespace, name, endpoints=endpoints)

    services = [sized("calm", "big", 5), *(sized("busy", str(n), n) for n in range(1, 5))]
    assert shares.excess(services, 15) == set()
    assert shares.excess(services, 10) == {("busy", "4"), ("busy", "3")}


def test_one_namespace_cannot_put_every_port_in_quarantine():
    table = PortTable()
    for pod_name in ("first", "second"):
        table = allocate(table, {f"busy/s/{pod_name}/{n}/TCP" for n in range(6500)}, (), 0)
    assert "calm/s/x/80/TCP" in allocate(table, {"calm/s/x/80/TCP"}, (), 0).ports


def test_greedy_namespaces_leave_ports_to_the_next():
    table = PortTable()
    for name in ("a", "b", "c"):
        table = allocate(table, {f"{name}/s/x/{n}/TCP" for n in range(1, len(PORTS))}, (), 0)
    assert sum(name.startswith("a/") for name in table.ports) > shares.MAX_PORTS
    calm = {f"calm/s/x/{n}/TCP" for n in range(1, 200)}
    assert calm <= allocate(table, calm, (), 0).ports.keys()


def test_forged_slices_neither_take_ports_nor_keep_another_namespaces():
    forged = {("busy", port) for port in PORTS}
    table = allocate(PortTable(), {"calm/s/x/80/TCP"}, forged, 0)
    assert len(table.ports) == 1
    assert allocate(allocate(table, (), forged, 0), (), forged, QUARANTINE).ports == {}


def test_a_released_table_keeps_its_ports_and_ends_its_quarantines():
    stored = PortTable({"shop/a/x/80/TCP": 20000, "shop/b/x/80/TCP": 20001}, {"shop/b/x/80/TCP": 5})
    table = allocate(stored, {"shop/a/x/80/TCP"}, (), 10)
    assert table.ports == stored.ports
    assert allocate(table, {"shop/a/x/80/TCP"}, (), 10 + QUARANTINE).ports == {
        "shop/a/x/80/TCP": 20000
    }


def test_a_service_that_gets_no_port_is_told_so():
    full = PortTable({f"shop/old/x/{port}/TCP": port for port in PORTS[:9500]})
    made = plan(twenty(), slices.Layout("edge", "vk-edge", {}, {}, TWO), full, (), 0)
    assert [each[:2] for each in made.problems] == [(("shop", "web"), "TooManyEndpoints")]


@pytest.mark.parametrize(
    ("status", "message", "in_own_namespace", "tenants"),
    [
        (422, "is invalid", True, True),
        (403, "exceeded quota: slices", False, True),
        (403, "exceeded quota: services", True, False),
        (403, 'User "gateway" cannot patch resource', False, False),
        (500, "etcd is away", False, False),
    ],
)
def test_a_write_that_a_tenant_has_spoilt_is_no_fault_of_the_gateway(
    status, message, in_own_namespace, tenants
):
    error = ApiError(
        "consumer", status, json.dumps({"kind": "Status", "message": message}).encode()
    )
    assert is_tenant_error(error, in_own_namespace=in_own_namespace) is tenants


@pytest.mark.parametrize("compressible", [False, True])
def test_services_that_are_large_to_describe_cost_only_their_own_namespace(
    compressible, monkeypatch
):
    monkeypatch.setattr(directory, "MAX_PACKED", 10_000)
    monkeypatch.setattr(directory, "MAX_UNPACKED", 80_000)
    chance = random.Random(0)

    def wide(name):
        names = ("a" * 60 if compressible else chance.randbytes(30).hex() for _ in range(200))
        return Service("busy", name, [Port(each, "SCTP", 1) for each in names])

    services = [Service("calm", "web"), *map(wide, "abcde")]
    packed, left_out = shares.pack_what_fits(Directory(services=services))
    assert {namespace for namespace, _ in left_out} == {"busy"} and len(packed) <= 10_000
    assert unpack(Directory, packed).services[0].key == ("calm", "web")


def test_a_gateway_takes_a_bounded_number_of_addresses_whatever_it_is_sent():
    endpoints = [Endpoint(str(n), []) for n in range(shares.MAX_ADDRESSES + 1)]
    crowd = Service("busy", "ring", endpoints=endpoints, cluster_ip="None")
    assert shares.too_many([crowd, Service("calm", "web")]) == {crowd.key}
    exposed = [Service("many", str(n)) for n in range(len(endpoints))]
    left_out = shares.too_many([crowd, *exposed], {each.key for each in exposed})
    assert crowd.key in left_out and 1 < len(left_out) < len(exposed)


def test_the_api_does_not_give_way_to_the_other_services_of_default():
    sizes = {("default", "kubernetes"): 3} | {("default", str(n)): 1 for n in range(20)}
    left_out = shares.largest(sizes, 10)
    assert len(left_out) == 13 and ("default", "kubernetes") not in left_out


def test_a_port_that_is_no_port_gets_no_place_in_the_table():
    odd = Endpoint("x", [Port("a", "TCP", 70_000), Port("b", "TCP", -1), Port("c", "TCP", 80)])
    wanted = slices.targets([slices.Remote(Service("shop", "web", endpoints=[odd]), None)])
    assert list(allocate(PortTable(), wanted, (), 0).listeners().values()) == ["shop/web/x/80/TCP"]


@pytest.mark.parametrize("fault", [{"linked": False}, {"draining": True}, {"stale": True}])
def test_the_oldest_replica_leads_unless_another_is_better_off(fault):
    young = replica("a", created="2")
    assert replicas.leader([young, replica("b")]) == "b"
    assert replicas.leader([young, replica("b", **fault)]) == "a"


def test_only_replicas_that_have_a_link_and_stay_carry_traffic():
    stopping = replica("a", draining=True)
    assert replicas.available([stopping, replica("b")]) == [replica("b")]
    assert replicas.available([stopping, replica("b", linked=False)]) == []


@pytest.mark.parametrize(
    ("stored", "wanted", "same"),
    [
        ({"ports": [{"port": 1, "targetPort": 1}]}, {"ports": [{"port": 1, "name": ""}]}, True),
        ({"endpoints": None}, {"endpoints": []}, True),
        ({"clusterIP": "10.43.0.1"}, {"clusterIP": "10.43.0.2"}, True),
        ({"endpoints": [{}, {}]}, {"endpoints": [{}]}, False),
        ({"conditions": {}}, {"conditions": {"ready": False}}, False),
    ],
)
def test_what_the_api_adds_or_leaves_out_is_no_reason_to_write(stored, wanted, same):
    assert matches(stored, wanted) is same
