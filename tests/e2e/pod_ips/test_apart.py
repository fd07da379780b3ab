"""--pod-ips with different pod ranges, two nodes in each cluster, and kube-proxy on nftables.

The nodes are behind EKS's firewall, and the provider takes no connection from the consumer.
"""

from contextlib import ExitStack

import pytest

from tests.e2e.pod_ips import harm, reach
from tests.e2e.pod_ips.scene import Scene
from tests.lab import firewalls

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(nodes=2, ranges="apart", proxy_mode="nftables") as lab, ExitStack() as stack:
        for cluster in (lab.consumer, lab.provider):
            stack.enter_context(firewalls.eks(cluster))
        stack.enter_context(lab.firewall(lab.consumer, lab.provider))
        yield lab


@pytest.fixture(scope="module")
def new_scene(lab):
    return lambda: Scene(lab, dial_from="provider")


class TestReach(reach.Reach, reach.Protocols, reach.Guards):
    def test_each_side_sees_the_others_pods_at_their_own_addresses(self, net):
        assert net.pod_ip("far") == net.far.addresses[0]
        assert net.from_provider("near") == net.pod_ip("near")


class TestChanges(reach.Changes):
    pass


class TestHarm(harm.Killing, harm.Reboot):
    pass


class TestClashes(harm.Clashes):
    pass
