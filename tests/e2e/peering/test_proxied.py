"""`vk peer` with kubeconfigs that do not lead straight to an API server."""

import pytest

from tests.e2e.peering import fronts, support
from tests.e2e.peering.support import Installed
from tests.lab.pki import write_json

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]


def test_vk_goes_round_a_proxy_that_ends_tls(lab, tmp_path):
    (tmp_path / "token").write_text(fronts.RANCHER_TOKEN)

    def through(url, name):
        cluster = {"server": url, "certificate-authority": str(lab.stranger_ca.cert)}
        return write_json(tmp_path / name, support.kubeconfig(cluster, {"tokenFile": "token"}))

    with (
        Installed(lab, replicas=1) as edge,
        fronts.rancher(lab, lab.consumer) as consumer,
        fronts.rancher(lab, lab.provider) as provider,
    ):
        edge.clusters = [f"--kubeconfig={through(consumer, 'consumer')}"]
        edge.clusters += [f"--remote-kubeconfig={through(provider, 'provider')}"]
        edge.peer()
        edge.run_pod("hello", "echo hello")
        edge.check_streams("hello")


def test_vks_pods_use_the_kubeconfigs_proxy_and_tls_name(lab, tmp_path):
    with (
        Installed(lab, replicas=1) as edge,
        fronts.http_proxy(lab, lab.provider.servers[0].ip) as proxy,
        lab.firewall(lab.consumer, lab.provider),
    ):
        cluster, user = support.context_of(lab, "provider")
        cluster |= {"server": "https://provider.invalid", "proxy-url": proxy}
        config = support.kubeconfig(cluster | {"tls-server-name": "kubernetes"}, user)
        edge.clusters = ["--remote-kubeconfig", write_json(tmp_path / "provider", config)]
        edge.peer()
        edge.run_pod("hello", "echo hello")
        edge.check_streams("hello")
