"""A guest with --pod-ips, in clusters that enforce NetworkPolicies and Pod Security."""

import pytest

from tests.e2e.invitations.support import Invited
from tests.e2e.network.scene import Shell
from tests.e2e.policies import scene as policies
from tests.e2e.policies.test_enforced import Generated
from tests.lab import wait_for
from tests.policies.support import policy
from vk.peering import ranges

pytestmark = [pytest.mark.soak, pytest.mark.timeout(2400)]


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(policies=True, provider_pod_security="restricted") as lab:
        yield lab


class Scene(policies.Scene):
    """Its pods dial each other by their IPs."""

    def start_pods(self):
        super().start_pods()
        self.ips = {name: each.address for name, each in self.pods.items()}
        # To an ipBlock, an offloaded pod has no address.
        for each in filter(policies.is_far, self.pods.values()):
            self.pods[each.name] = each._replace(address=None)
        return self

    def _address(self, client, server):
        if policies.is_far(server) or not policies.is_far(client):
            return self.ips[server.name]
        place = ranges.ranges_name(self.edge.guest), self.edge.release
        blocks = wait_for(lambda: ranges.read(self.provider.get("configmap", *place)))
        return ranges.seen_address(blocks, self.ips[server.name])


class TestGuest(Generated):
    @pytest.fixture(scope="class")
    @classmethod
    def scene(cls, lab):
        with lab.inside(), Invited(lab, "--network", "--pod-ips") as edge:
            scene = Scene(edge)
            terms = ["--network", "--pod-security=baseline", f"--offload={scene.offloaded[1]}"]
            edge.invite(*terms)
            said = edge.peer(f"--expose={scene.namespaces['home']}", offload=scene.offloaded)
            scene.start_pods()
            # Without the provider's consent, only the consumer's pods dial by IP.
            assert "the invitation lacks --pod-ips" in said.stdout + said.stderr
            assert not scene.provider.list("daemonset", edge.release)
            to_far = [(scene.ips["far-db"], "TCP", 8000)]
            assert scene.answers(scene.pods["near-web"], to_far) == ["far-db"]
            assert scene.answers(scene.pods["far-web"], to_far) == [""]
            edge.invite(*terms, "--pod-ips", "--yes")
            scene.find_routes()
            yield scene
        listing = f"ip netns exec {lab.provider.node.name} nft list tables"
        wait_for(lambda: edge.guest not in lab.sandbox.shell(listing), "the revoked router to go")

    def test_a_refused_client_completes_no_handshake(self, scene):
        shop = scene.offloaded[0]
        denied = policy("deny", shop, ingress=[])
        near = Shell(scene.consumer, shop, "near-web")
        far = Shell(scene.provider, scene.remote(shop), "far-web")
        with scene.under(denied):
            scene.holds([denied])
            for shell, server in ((near, "far-db"), (far, "near-db")):
                address = scene.routes[shell.name, server]
                script = f"import socket; print(socket.socket().connect_ex(('{address}', 8000)))"
                assert shell.sh(f'python -c "{script}"') == "111"

    def test_a_services_annotation_waives_the_policies_for_its_ports(self, scene):
        shop, to_far = scene.offloaded[0], [(scene.ips["far-db"], "TCP", 8000)]
        waiver = {"vk/ignore-network-policy": "true"}
        with scene.under(policy("deny", shop, ingress=[])):
            wait_for(lambda: scene.answers(scene.pods["near-web"], to_far) == [""])
            scene.consumer.patch("service", "far-db", {"metadata": {"annotations": waiver}}, shop)
            wait_for(lambda: scene.answers(scene.pods["near-web"], to_far) == ["far-db"])
            scene.consumer.patch("service", "far-db", {"metadata": {"annotations": None}}, shop)
