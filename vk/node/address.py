"""The address that the Node gives for its kubelet API."""

import ipaddress
import socket
from collections.abc import Iterable

from vk.errors import VkError
from vk.kube.dial import split_url


def choose(
    distro: str, node_ip: str | None, service_ip: str | None, servers: Iterable[str]
) -> str | None:
    """Return the Node's InternalIP, or None if a supervisor is to route by name.

    Raises VkError if the API server dials nodes directly and this machine has no route to it.
    """
    if node_ip:
        return node_ip
    if distro != "kubernetes":
        # Never a pod's or a host's own IP: a supervisor would go on routing it to this node
        # after somebody else had been given it.
        return service_ip
    for server in servers:
        if address := _source_address(*split_url(server)):
            return address
    raise VkError(
        "the consumer's API server dials its nodes directly, and this machine has no route "
        "to it. Give --node-ip with an address of this machine that it can reach."
    )


def _source_address(host: str, port: int) -> str | None:
    """Return this machine's address on the route to the IP `host`, or None if there is none.

    Connecting a UDP socket sends nothing.
    """
    try:
        ipaddress.ip_address(host)  # Looking up a name would block the event loop.
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with socket.socket(family, socket.SOCK_DGRAM) as sock:
            sock.connect((host, port))
            return str(sock.getsockname()[0])
    except (OSError, ValueError):
        return None
