"""The stand-in supervisor routes a CONNECT as k3s does."""

import pytest

from tests.lab.supervisor.routing import Route, Routes


def node(name, ip, port=10250, **metadata):
    addresses = [{"type": "InternalIP", "address": ip}, {"type": "Hostname", "address": name}]
    status = {"addresses": addresses, "daemonEndpoints": {"kubeletEndpoint": {"Port": port}}}
    return {"metadata": {"name": name, **metadata}, "status": status}


@pytest.fixture
def routes():
    routes = Routes("k3s", ["server"])
    routes.observe(node("server", "10.99.1.2"))
    routes.observe(node("agent", "10.99.1.3"))
    return routes


@pytest.mark.parametrize("port", [10250, 10010])
def test_a_nodes_reserved_port_goes_through_its_tunnel_or_nowhere(routes, port):
    assert routes.route("10.99.1.3", port) == Route("127.0.0.1", port, "agent", direct=False)


def test_any_name_is_taken_for_a_node_on_any_port(routes):
    assert routes.route("unheard-of", 81) == Route("127.0.0.1", 81, "unheard-of", direct=False)


@pytest.mark.parametrize(
    "target", [("10.99.1.2", 10250), ("10.99.1.3", 80), ("10.99.1.4", 10250)], ids=str
)
def test_the_servers_own_node_other_ports_and_unknown_addresses_are_direct(routes, target):
    assert routes.route(*target) == Route(*target)


def test_the_egress_label_with_any_value_tunnels_other_ports_with_a_fallback(routes):
    routes.observe(node("agent", "10.99.1.3", labels={"egress.k3s.io/cluster": "false"}))
    assert routes.route("10.99.1.3", 80) == Route("10.99.1.3", 80, "agent", direct=True)


def test_a_node_that_reports_no_port_is_dialled_directly(routes):
    routes.observe(node("agent", "10.99.1.3", port=0))
    assert routes.route("10.99.1.3", 10250).tunnel is None


def test_the_latest_node_to_claim_an_address_wins_it(routes):
    routes.observe(node("newcomer", "10.99.1.2"))
    assert routes.route("10.99.1.2", 10250).tunnel == "newcomer"


def test_deleting_a_node_unmaps_only_its_current_address(routes):
    routes.observe(node("agent", "10.99.1.4"))
    routes.observe(node("agent", "10.99.1.4"), deleted=True)
    assert routes.route("10.99.1.4", 10250).tunnel is None
    assert routes.route("10.99.1.3", 10250).tunnel == "agent"


def test_an_ipv6_cluster_asks_for_the_ipv6_loopback():
    routes = Routes("rke2", ["server"], "::1")
    routes.observe(node("agent", "fd99::1:3"))
    assert routes.route("fd99:0::1:3", 10250) == Route("::1", 10250, "agent", direct=False)
