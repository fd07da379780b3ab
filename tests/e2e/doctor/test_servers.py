"""Faults between vk and three RKE2 servers, whose supervisors have a port of their own."""

import pytest

from tests.e2e.doctor.support import broken_at, healthy, status
from tests.e2e.liqo.stand_in import VirtualNode
from tests.e2e.liqo.support import Hook, assert_streams_work
from tests.lab import Peering, wait_for

PORT = 9345


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(distro="rke2", servers=3) as lab:
        yield lab


@pytest.fixture
def start(lab):
    """Starts a peering that will lack some tunnel."""
    started = []

    def start(*flags, **keywords):
        started.append(peering := Peering(lab, "--node-ip", "10.99.3.250", *flags, **keywords))
        peering.start(wait=False)
        lab.consumer.wait_ready("node", peering.name)
        return peering

    yield start
    for peering in started:
        peering.close()


def connected(lab, name):
    return [tunnel["connected"] for tunnel in status(lab, name)["tunnels"]]


@pytest.mark.soak
def test_blocked_supervisor_port_on_one_server_of_three_is_named(lab, consumer, start):
    blocked = consumer.servers[1]
    with lab.firewall(lab.workstation, blocked, port=PORT):
        name = start().name
        hop = broken_at(lab, name, "tunnel", saying=f"{blocked.ip}:{PORT} (no answer in time)")
        assert "1 of 3 servers" in hop["detail"] and "firewall" in hop["remedy"]
        assert connected(lab, name) == [True, False, True]
    wait_for(lambda: all(connected(lab, name)))
    kubelet = healthy(lab, name)["kubelet"]["detail"]
    assert all(server.ip in kubelet for server in consumer.servers) and "not tried" not in kubelet


@pytest.mark.soak
def test_server_with_no_session_is_found_though_every_reported_tunnel_is_up(lab, consumer, start):
    *given, forgotten = consumer.servers
    name = start(*(f"--supervisor={server.ip}:{PORT}" for server in given)).name
    broken_at(lab, name, "tunnel", saying=f"{forgotten.ip}:6443 answered 502")
    assert status(lab, name)["problems"] == ["it knows 2 of the consumer's 3 servers"]


@pytest.mark.soak
def test_servers_behind_one_address_are_named(lab, consumer, start):
    first, second, third = consumer.servers
    consumer.move_vip(second)
    with (
        lab.cut(lab.workstation, first.host),
        lab.cut(lab.workstation, second.host),
        lab.cut(lab.workstation, third.host),
    ):
        name, context = start(context="consumer-vip").name, ("--context", "consumer-vip")
        hop = broken_at(lab, name, "tunnel", *context, saying="no tunnel to 2 of 3 servers")
        assert first.ip in hop["detail"] and third.ip in hop["detail"]
        assert f"{consumer.vip}:{PORT} leads to one server only" in hop["remedy"]
        table = lab.run("vk", "status", *context).stdout
        assert f"{second.ip}:{PORT}   up, via {consumer.vip}:{PORT}" in table
        assert f"no tunnel to {first.ip}:{PORT}, {third.ip}:{PORT}" in table


@pytest.mark.soak
def test_hook_serves_rke2(lab, consumer):
    with VirtualNode(lab) as node, Hook(lab):
        assert node.sessions() == [1, 1, 1]
        assert_streams_work(consumer, node.run_pod())
