"""With --routed-pod-network, between clusters that have pod ranges of their own and real routes."""

import pytest

from tests.e2e.network import names, protocols, services
from tests.e2e.network.scene import Scene

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(routed=True) as lab:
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
