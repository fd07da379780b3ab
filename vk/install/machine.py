"""How `vk run` fits in on its machine, which may be a k3s or RKE2 server."""

import contextlib
import hashlib
import socket
from pathlib import Path

from vk import serving
from vk.errors import VkError
from vk.identity import state
from vk.identity.folders import default_folder, fingerprint
from vk.identity.store import Folder
from vk.kube import kubeconfig
from vk.kube.credentials import ClusterAccess
from vk.names import KUBELET_PORT

AGENT_FOLDER = Path("/etc/rancher/node")  # Where a k3s or RKE2 node keeps its password.
SPARE_PORTS = range(20250, 30000)  # Below the NodePorts, and the ports of outgoing connections.
PORTS_TRIED = 8


def spare_ports(name: str) -> list[int]:
    """The same at every start: the port is part of the name under which vk holds its Lease."""
    start = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4])
    return [SPARE_PORTS[(start + step) % len(SPARE_PORTS)] for step in range(PORTS_TRIED)]


def listen(name: str, address: str | None) -> socket.socket:
    """The kubelet API's socket, when no --port is given. Raises VkError."""
    # A real kubelet that is only restarting must find its port free.
    usual = [] if AGENT_FOLDER.exists() else [KUBELET_PORT]
    for port in (*usual, *spare_ports(name)):
        with contextlib.suppress(VkError):
            return serving.listen(address, port, "--port")
    return serving.listen(address, 0, "--bind")


async def enrolled_from(
    name: str, folder: Path | None, context: str | None
) -> ClusterAccess | None:
    """The default kubeconfig from which this node was enrolled, if any.

    It need not be the one that kubectl takes, and a restart must not leave the node's pods behind.
    """
    for file in kubeconfig.default_files("consumer"):
        with contextlib.suppress(VkError):
            access = kubeconfig.load("consumer", file, context)
            record = await state.load_record(Folder(folder or default_folder(name, access)), name)
            if record and record.terms.get("consumer") == fingerprint(access):
                return access
    return None


async def find_consumer(
    name: str, folder: Path | None, file: str | None, context: str | None
) -> ClusterAccess | VkError:
    """The admin's way to the consumer, or why there is none: an enrolled node can do without."""
    by_default = not file and kubeconfig.on_server()
    if by_default and (access := await enrolled_from(name, folder, context)):
        return access
    try:
        access = kubeconfig.load("consumer", file, context)
    except kubeconfig.NoKubeconfig as error:
        return error
    if by_default and folder and await state.load_record(Folder(folder), name):
        with contextlib.suppress(VkError):
            return kubeconfig.load("consumer", kubeconfig.HOME_FILE, context)
        # It was enrolled with a kubeconfig that is not here, perhaps in another cluster.
        return kubeconfig.NoKubeconfig("no --kubeconfig for the consumer. Give an admin's.")
    return access
