"""Enforces a cluster's NetworkPolicies as k3s does, with kube-router's controller on each node.

It needs a kernel with IP sets and the legacy iptables. A test must allow for these:

- A denied connection is refused, not dropped.
- A new pod is open, and is no selector's peer, until its kubelet has reported its address.
- A pod's own node may always reach it.
- CoreDNS is a process of the node and no pod, so no egress policy blocks it.
"""

from tests.lab import host, tools
from tests.lab.network import SERVICES
from tests.lab.server import flags

COMMANDS = [
    f"{tool}{job}" for tool in ("iptables", "ip6tables") for job in ("", "-save", "-restore")
]


def enforce(cluster):
    """Start the controllers, and wait until each has hooked into its node's traffic."""
    for node in cluster.nodes:
        _start(node)
    for node in cluster.nodes:
        _wait(node)


def _start(node):
    cluster = node.cluster
    # The controller reads the whole filter table and writes it back, which would undo a change
    # that kube-proxy made meanwhile. So it gets the legacy tables, and kube-proxy keeps nftables.
    commands = node.folder / "legacy"
    commands.mkdir()
    for name in COMMANDS:
        (commands / name).symlink_to(host.which("xtables-legacy-multi"))
    environment = [f"PATH={commands}:{host.SYSTEM_PATH}", f"XTABLES_LOCKFILE={commands}/lock"]
    settings = flags(
        kubeconfig=node.folder / "kubeconfig",
        hostname_override=node.name,
        service_cluster_ip_range=cluster.ranges(SERVICES),
        enable_ipv6=cluster.options.ipv6,
    )
    command = ["env", *environment, tools.enforcer(), *settings]
    node.sandbox.spawn(_daemon(node), node.name, *command)


def _wait(node):
    def hooked():
        rules = node.sandbox.shell(f"ip netns exec {node.name} iptables-legacy-save")
        return "-j KUBE-ROUTER-FORWARD" in rules

    node.sandbox.wait_for(hooked, f"NetworkPolicies on {node.name}", _daemon(node))


def _daemon(node):
    return f"{node.name}-policies"
