"""Turning the network on and off, and giving its link an address of its own."""

import pytest

from tests.e2e.network.faults import link
from tests.e2e.network.scene import Scene, service
from tests.lab import holds, wait_for
from tests.lab.network import host_port

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1200)]


@pytest.fixture
def net(lab):
    with Scene(lab) as scene:
        yield scene


def test_turning_it_on_and_off_restarts_no_pod(net):
    def container():
        pod = net.provider.get("pod", "far", net.remote_namespace)
        return pod["status"]["containerStatuses"][0]["containerID"]

    net.start_local_pods()
    net.peer()
    net.start_offloaded_pods()
    first = container()
    wait_for(lambda: "--network" in " ".join(net.consumer.events("far", net.namespace)))
    net.near.is_refused("far")

    net.peer(*net.network_flags)
    net.settle()
    assert container() == first

    net.peer()  # These pods are older than the network, so none uses its DNS.
    wait_for(lambda: not (net.slices() or net.gateways("consumer") or net.gateways("provider")))
    net.near.reaches("web", "near")
    net.far.reaches("web", "far", "far-2")
    assert container() == first


def test_a_direct_link_does_not_need_the_api_server(net):
    net.start()
    door = service("door", {"vk/gateway": net.name}, {"port": 8443}, type="NodePort")
    (opened,) = net.provider.apply(door, namespace=net.homes["provider"])["spec"]["ports"]
    address = host_port(net.provider.node.ip, opened["nodePort"])
    net.peer(*net.network_flags, f"--link-address={address}")
    net.settle()
    wait_for(lambda: link(net) == "up")

    with net.lab.cut(net.consumer, net.provider, port=6443):
        holds(lambda: net.far.get("near") == {"near": 1} and net.near.get("far") == {"far": 1}, 10)
