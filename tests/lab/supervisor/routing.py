"""Where a CONNECT from the apiserver goes, by the rules of k3s's `agent` egress mode."""

import ipaddress
from typing import NamedTuple

STREAM_PORT = 10010  # The container runtime's.


class Route(NamedTuple):
    host: str
    port: int
    tunnel: str | None = None  # Whose session carries it.
    direct: bool = True  # Whether the supervisor dials by itself when there is no such session.


class Routes:
    def __init__(self, distro, real_nodes, loopback="127.0.0.1"):
        self._label = f"egress.{distro}.io/cluster"
        self._real_nodes, self._loopback = real_nodes, loopback
        self._by_ip = {}
        self._wants_all = {}

    def observe(self, node, deleted=False):
        """As in k3s, the latest event wins an address, and a former address stays mapped."""
        meta, status = node["metadata"], node.get("status", {})
        port = status.get("daemonEndpoints", {}).get("kubeletEndpoint", {}).get("Port", 0)
        self._wants_all[meta["name"]] = self._label in meta.get("labels", {})
        for entry in status.get("addresses", []):
            if entry["type"] in ("InternalIP", "ExternalIP") and (ip := _ip(entry["address"])):
                if deleted or "deletionTimestamp" in meta:
                    self._by_ip.pop(ip, None)
                else:
                    self._by_ip[ip] = (meta["name"], port)

    def route(self, host, port):
        ip = _ip(host)
        node, kubelet_port = self._by_ip.get(ip, (None, None)) if ip else (host, port)
        if node in (None, *self._real_nodes):
            return Route(host, port)
        if port in (kubelet_port, STREAM_PORT):
            return Route(self._loopback, port, node, direct=False)
        return Route(host, port, node if self._wants_all[node] else None)


def _ip(text):
    try:
        return ipaddress.ip_address(text)
    except ValueError:
        return None
