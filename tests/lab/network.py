"""The lab's one network: a switch, hosts plugged into it, and ways to break it.

No host has a default route, and the switch has no link to the machine's own network.
"""

import ipaddress
from contextlib import contextmanager
from dataclasses import dataclass

from tests.lab.manifests import unique

LAN = {4: "10.99.0.0/16", 6: "fd99::/64"}
# Both clusters use k3s's default ranges, so their addresses clash as real ones do.
PODS = {4: "10.42.0.0/16", 6: "fd42::/56"}
PODS_APART = {4: "10.44.0.0/16", 6: "fd44::/56"}  # The provider's, with RANGES=apart.
OTHERS_PODS = ("10.40.0.0/13", "250.0.0.0/8")  # Around those, and vk's spare blocks.
SERVICES = {4: "10.43.0.0/16", 6: "fd43::/112"}
NFT_FAMILY = {4: "ip", 6: "ip6"}


def address(block, number, family=4):
    return f"10.99.{block}.{number}" if family == 4 else f"fd99::{block}:{number}"


def block_range(block, family):
    return address(block, 0, family) + ("/24" if family == 4 else "/112")


def host_port(host, port):
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


@dataclass(frozen=True)
class Host:
    name: str
    block: int
    number: int

    def ip(self, family=4):
        return address(self.block, self.number, family)

    @property
    def addresses(self):
        return [self.ip(4), self.ip(6)]

    @property
    def switch_port(self):
        return f"port{self.block}-{self.number}"


WORKSTATION = Host("workstation", 0, 2)
OBSERVER = Host("observer", 0, 3)  # Tests watch from here while the workstation is cut off.


class Network:
    def __init__(self, sandbox, ipv6):
        self.sandbox = sandbox
        self.families = (6, 4) if ipv6 else (4,)

    def create(self):
        self.sandbox.shell("ip link add switch type bridge; ip link set switch up")
        self.add(WORKSTATION)
        self.add(OBSERVER)

    def add(self, host):
        port, ip = host.switch_port, f"ip -n {host.name}"
        self.sandbox.shell(f"""
            ip netns add {host.name}
            ip link add {port} type veth peer name eth0 netns {host.name}
            ip link set {port} master switch up
            {ip} link set lo up
            {self._without_duplicate_detection(host)}
            {ip} link set eth0 up
            {self._assign(host.name, host)}
        """)

    def remove(self, host):
        self.sandbox.shell(f"ip link del {host.switch_port}; ip netns del {host.name}")

    def plug(self, host, connected):
        """Connect a host to the switch or take it off. Neither it nor its peers are told."""
        verb = "master switch" if connected else "nomaster"
        self.sandbox.shell(f"ip link set {host.switch_port} {verb}")

    def route_through(self, host, node):
        """Give a host the way to a cluster's pods and Services, through one of its nodes."""
        for family in self.families:
            for prefix in (node.cluster.pod_ranges[family], SERVICES[family]):
                via = "dev eth0" if host == node.host else f"via {node.host.ip(family)}"
                self.sandbox.shell(f"ip -n {host.name} route add {prefix} {via}")

    def route_others(self, host, node):
        """Send a host's traffic for other clusters' pod IPs to a node, as if it ran there."""
        for prefix in OTHERS_PODS:
            self.sandbox.shell(f"ip -n {host.name} route add {prefix} via {node.host.ip(4)}")

    def route_pods(self, host, node):
        """Give a host the way to the pods of one node."""
        for family in self.families:
            route = f"{node.pod_ranges[family]} via {node.host.ip(family)}"
            self.sandbox.shell(f"ip -n {host.name} route add {route}")

    def move(self, floating, source, target):
        """Move the addresses of `floating` between two hosts, either of which may be None."""
        script = [self._assign(source.name, floating, "del")] if source else []
        # A deprecated IPv6 address is never chosen as a source, like a secondary IPv4 one.
        script += [self._assign(target.name, floating, v6="preferred_lft 0")] if target else []
        script += [  # What a gratuitous ARP would achieve.
            f"for host in $(ls /run/netns); do ip -n $host neigh flush to {floating.ip(family)}"
            " || true; done"
            for family in self.families
        ]
        self.sandbox.shell("\n".join(script))

    def reset_connections(self, host, target):
        """Break a host's connections to `target`, if the kernel can, so that it dials again."""
        self.sandbox.shell(f"ip netns exec {host.name} ss --kill --tcp dst {target.ip()} || true")

    def _assign(self, name, host, verb="add", v6=""):
        return "\n".join(
            f"ip -n {name} addr {verb} {host.ip(family)}/{LAN[family].split('/')[1]} dev eth0"
            + (f" {v6}" if family == 6 else "")
            for family in self.families
        )

    def _without_duplicate_detection(self, host):
        files = " ".join(f"/proc/sys/net/ipv6/conf/{n}/accept_dad" for n in ("default", "eth0"))
        return f"echo 0 | ip netns exec {host.name} tee {files}" if 6 in self.families else ""

    @contextmanager
    def cut(self, source, target, port=None, new_only=False):
        """Drop packets in the switch, so that neither end is told."""
        rules = []
        for family in self.families:
            ip, here, there = NFT_FAMILY[family], _set(source, family), _set(target, family)
            out, back = (
                f"{ip} saddr {here} {ip} daddr {there}",
                f"{ip} saddr {there} {ip} daddr {here}",
            )
            if port:
                out, back = f"{out} tcp dport {port}", f"{back} tcp sport {port}"
            if new_only:
                rules.append(f"{out} tcp flags & (syn | ack) == syn")
            else:  # Neighbour discovery goes on, or senders would soon get an error.
                rules += [f"{way} meta l4proto != ipv6-icmp" for way in (out, back)]
        table = unique("cut")
        body = "".join(f"{rule} drop\n" for rule in rules)
        hook = "type filter hook forward priority 0;"
        self.sandbox.shell("nft -f -", f"table bridge {table} {{ chain cut {{ {hook}\n{body}}}\n}}")
        try:
            yield
        finally:
            self.sandbox.shell(f"nft delete table bridge {table}")


def _set(party, family):
    chosen = [each for each in party.addresses if ipaddress.ip_network(each).version == family]
    return "{ " + ", ".join(chosen) + " }"
