"""The scene of the network's tests, with --pod-ips, and ways to look at its routers."""

import functools
import json
import os
import re
import signal
from pathlib import Path

from tests.e2e.network import scene
from tests.lab import wait_for
from vk.peering import ranges

HTTP_PORT = 8000
CLOSED_PORT = 7999


class Scene(scene.Scene):
    def __init__(self, lab, *flags, **keywords):
        super().__init__(lab, *flags, **keywords)
        self.network_flags.append("--pod-ips")
        self.nodes_before = {node.name: first_routing(node) for node in self.nodes}

    @property
    def nodes(self):
        return [*self.consumer.nodes, *self.provider.nodes]

    def pod_ip(self, name, namespace=None):
        return self.consumer.get("pod", name, namespace or self.namespace)["status"].get("podIP")

    def blocks(self, side):
        name = ranges.ranges_name(self.name)
        return ranges.read(getattr(self.lab, side).find("configmap", name, self.homes[side]))

    def from_provider(self, name, namespace=None):
        """The address at which offloaded pods reach one of the consumer's own."""
        return ranges.seen_address(self.blocks("provider"), self.pod_ip(name, namespace))

    def ends_by_ip(self, client):
        """The client's shell, and the name and address of the pod in the other cluster."""
        shell, server = self.ends(client)
        return shell, server, (self.pod_ip if client == "near" else self.from_provider)(server)

    def routers(self, side):
        labels = f"vk/router={self.name}"
        return getattr(self.lab, side).list("pod", self.homes[side], labels=labels)

    def router_pid(self, node):
        """The process id, as this machine sees it, of the peering's router on a node."""
        wanted = {b"router", self.name.encode(), f"--node={node.name}".encode()}
        for file in Path("/proc").glob("[0-9]*/cmdline"):
            try:
                if wanted <= set(file.read_bytes().split(b"\0")):
                    return int(file.parent.name)
            except OSError:
                continue
        return None

    def kill_router(self, node):
        pid = wait_for(lambda: self.router_pid(node), "a router")
        os.kill(pid, signal.SIGKILL)
        wait_for(lambda: self.router_pid(node) != pid, "the router to end", interval=0.01)

    def router_mebibytes(self, node):
        status = Path(f"/proc/{self.router_pid(node)}/status").read_text()
        return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024

    def is_as_before(self, node):
        now, before = routing(node), self.nodes_before[node.name]
        assert now == before, f"{node.name} has {now}, and had {before}"
        return True


def on(node, script):
    return node.sandbox.shell(f"ip netns exec {node.name} sh -ec '{script}'")


@functools.cache
def first_routing(node):
    """A later scene may begin while an earlier one's router is still there."""
    return routing(node)


def routing(node):
    """A node's routes, rules, devices and nftables tables, less what pods and kube-proxy have."""
    routes = json.loads(on(node, "ip -json -4 route show table all"))
    links = json.loads(on(node, "ip -json link"))
    tables = on(node, "nft list tables").splitlines()
    return {
        "routes": [each for each in routes if not each.get("dev", "").startswith("veth")],
        "rules": on(node, "ip rule"),
        "links": [each["ifname"] for each in links if not each["ifname"].startswith("veth")],
        "tables": [each for each in tables if not re.search(" (kube-proxy|filter|nat)$", each)],
    }
