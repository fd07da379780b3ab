"""The README's `vk run` line in a k3s or RKE2 server's shell, made in a mount namespace."""

import shutil
import socket

import pytest

from tests.e2e.peering import support
from tests.e2e.peering.support import refusal
from tests.lab import Peering, wait_for
from tests.lab.pki import write_json
from vk.install.run import spare_ports

# Nothing is written to this machine's /etc: the folder is laid over it for one process.
OVER_ETC = 'mount -t overlay overlay -o "lowerdir=$0:/etc" /etc && exec "$@"'


class OnServer(Peering):
    def __init__(self, lab, root):
        path = f"{root}/bin:{lab.environment()['PATH']}"
        env = {"KUBECONFIG": "", "HOME": str(root), "XDG_STATE_HOME": "", "PATH": path}
        super().__init__(lab, env=env)
        self.root = root
        (root / "etc").mkdir()
        self.write("provider.yaml", "provider")

    def write(self, path, context, **cluster):
        (self.root / path).parent.mkdir(parents=True, exist_ok=True)
        found, user = support.context_of(self.lab, context)
        config = support.kubeconfig(found | cluster, user)
        config["contexts"][0]["context"]["namespace"] = self.namespace
        write_json(self.root / path, config)

    def link_kubectl_to_k3s(self):
        (self.root / "bin").mkdir()
        shutil.copy("/bin/false", self.root / "bin/k3s")
        (self.root / "bin/kubectl").symlink_to("k3s")

    @property
    def command(self):
        line = ("vk", "run", self.name, "--remote-kubeconfig", self.root / "provider.yaml")
        return ["unshare", "--mount", "sh", "-c", OVER_ETC, self.root / "etc", *line]

    def holder(self):
        return self.consumer.get("lease", self.name, "kube-node-lease")["spec"]["holderIdentity"]


@pytest.fixture
def server(lab, tmp_path):
    return OnServer(lab, tmp_path)


def test_on_k3s_it_joins_kubectls_cluster_and_goes_round_the_kubelets_port(lab, server):
    server.write("etc/rancher/k3s/k3s.yaml", "consumer")
    server.write(".kube/config", "provider")
    message = refusal(lab.run(*server.command, env=server.env, check=False))
    assert "lead to different clusters" in message and "--kubeconfig" in message

    server.link_kubectl_to_k3s()
    with socket.create_server(("", 10250)), server:
        endpoints = lab.consumer.get("node", server.name)["status"]["daemonEndpoints"]
        assert endpoints["kubeletEndpoint"]["Port"] in spare_ports(server.name)
        holder = server.holder()
        server.restart(kill=True)
        server.run_pod("hello", "echo hello")
        assert server.holder() == holder
        assert wait_for(lambda: server.kubectl("logs", "hello")) == "hello\n"


@pytest.mark.soak
def test_on_rke2_it_takes_the_servers_file_and_leaves_a_stopped_kubelets_port_free(server):
    server.write("etc/rancher/rke2/rke2.yaml", "consumer")
    (server.root / "etc/rancher/node").mkdir()
    with server, socket.create_server(("", 10250)):
        assert server.consumer.find("node", server.name)


@pytest.mark.soak
def test_a_node_that_was_enrolled_from_the_home_file_stays_in_that_cluster(server):
    server.write(".kube/config", "consumer")
    with server:
        server.write("etc/rancher/k3s/k3s.yaml", "provider")
        server.link_kubectl_to_k3s()
        server.restart()
        server.run_pod("after")
        assert server.log().count("enrolling") == 1
