"""The installed vk with several servers, and with no supervisor at all."""

import pytest

from tests.e2e.peering.promises import check_rolling_upgrade
from tests.e2e.peering.support import Installed, refusal

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]


def test_a_server_with_no_tunnel_fails_the_peering_unless_that_is_allowed(new_lab):
    with new_lab(distro="rke2", servers=2) as lab, Installed(lab, replicas=1) as edge:
        cut_off, other = lab.consumer.servers  # The kubeconfig leads to the first.
        with lab.firewall(lab.consumer.node, cut_off, port=cut_off.supervisor_port):
            message = refusal(edge.peer(check=False))
            assert f"no tunnel to {cut_off.ip}:9345" in message
            assert other.ip not in message
            assert f"fail through {cut_off.ip}:9345" in edge.peer("--allow-partial").stderr
        assert "warning" not in edge.peer().stderr


def test_a_rolling_upgrade_on_plain_kubernetes_moves_the_address_and_fails_nothing(new_lab):
    with new_lab(distro="kubernetes") as lab, Installed(lab) as edge:
        edge.peer()
        edge.run_pod("hello", "echo hello")
        check_rolling_upgrade(edge, "hello", lambda: edge.peer("--certificate-lifetime=86400"))
        address = lab.consumer.get("node", edge.name)["status"]["addresses"][0]["address"]
        assert address in [pod["status"]["podIP"] for pod in edge.replicas()]
