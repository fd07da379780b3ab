"""A provider that takes no connection from the consumer, which has two servers."""

import pytest

from tests.e2e.network import changes, faults, guards, names, protocols, services
from tests.e2e.network.scene import Scene
from tests.lab import wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(servers=2) as lab, lab.firewall(lab.consumer, lab.provider):
        yield lab


@pytest.fixture(scope="module")
def new_scene(lab):
    return lambda: Scene(lab, dial_from="provider")


class TestWhatWorks(services.Reach, names.Names, protocols.Protocols, faults.Health):
    pass


class TestGuards(guards.Strangers, guards.Table, guards.Rotation):
    pass


class TestChanges(changes.Namespaces, changes.Credentials, changes.Healing):
    pass


class TestFaults(faults.Faults):
    @pytest.mark.parametrize("number", [0, 1])
    def test_the_link_and_the_api_need_only_one_of_the_consumers_servers(self, net, number):
        server = net.consumer.servers[number]
        server.kill()
        try:
            wait_for(lambda: all(services.api_user(net.far) for _ in range(8)))
            net.settle()
        finally:
            server.start()


class TestEnding(faults.Ending):
    pass
