"""The firewalls that managed clusters have by default, as filters in the lab's switch.

Each is a context manager. docs/operate/network.md lists what they pass.
"""

from contextlib import contextmanager

from tests.lab.manifests import unique


def eks(cluster):
    """Between nodes, as the usual Terraform module for EKS sets them up."""
    return allow_only(cluster.nodes, cluster.nodes, tcp="1025-65535", udp="53")


def private_gke(cluster):
    """From the control plane to the nodes and their pods."""
    return allow_only(cluster.servers, cluster.nodes, tcp="443, 10250")


def kube_hetzner(cluster, outside):
    """From a cluster's machines to those of the cluster `outside`."""
    machines = [[*each.nodes, *each.servers] for each in (cluster, outside)]
    return allow_only(*machines, tcp="53, 80, 443", udp="53, 123")


@contextmanager
def allow_only(sources, targets, *, tcp, udp="0"):
    """Drop what these machines and their pods send to those, but for these ports and replies."""
    sandbox, table = sources[0].sandbox, unique("firewall")
    way = f"iifname {_switch_ports(sources)} oifname {_switch_ports(targets)}"
    # UDP takes two rules, as nft 1.0.6 merges two `!=` of one rule into a single wrong comparison.
    rules = f"""
        type filter hook forward priority 0;
        {way} tcp flags & (syn | ack) == syn tcp dport != {{ {tcp} }} drop
        {way} udp sport {{ {udp} }} accept
        {way} udp dport != {{ {udp} }} drop
    """
    sandbox.shell("nft -f -", f"table bridge {table} {{ chain firewall {{ {rules} }}\n}}")
    try:
        yield
    finally:
        sandbox.shell(f"nft delete table bridge {table}")


def _switch_ports(machines):
    return "{ " + ", ".join(f'"{each.host.switch_port}"' for each in machines) + " }"
