"""With --routed-pod-network, between clusters that have pod ranges of their own and real routes."""

import pytest

from tests.e2e.network import names, protocols, services
from tests.e2e.network.scene import Scene
from tests.lab.node import NODE_PODS

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]
PROVIDERS_PODS = "10.42.1.0/24"


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab() as lab:
        here, there = lab.consumer.node, lab.provider.node
        settings = there.folder / "cni/lab.conflist"
        settings.write_text(settings.read_text().replace(NODE_PODS[4], PROVIDERS_PODS))
        there.restart()
        lab.run("ip", "route", "add", PROVIDERS_PODS, "via", there.ip, host=here.name)
        lab.run("ip", "route", "add", NODE_PODS[4], "via", here.ip, host=there.name)
        yield lab


@pytest.fixture(scope="module")
def new_scene(lab):
    return lambda: Scene(lab, "--routed-pod-network")


class TestWhatWorks(services.Reach, names.Names, protocols.Protocols):
    def test_traffic_takes_the_routes_and_not_the_gateways(self, net, client):
        def carried():
            return net.metric("provider", "vk_gateway_connections_total")

        (shell, server), before = net.ends(client), carried()
        addresses = getattr(net, server).addresses
        assert shell.dig(f"{server}.peers") == addresses
        assert shell.get(server, count=10) == shell.get(addresses[0], 8000, 10) == {server: 10}
        assert carried() == before
