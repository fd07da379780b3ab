"""Access to the cluster in which vk's pod runs."""

import os
from pathlib import Path

from vk.errors import PeeringRole
from vk.inputs import limits
from vk.inputs.files import read_text
from vk.kube.credentials import ClusterAccess, TokenFile
from vk.kube.dial import join_host

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
MAX_PEM = 1 << 20  # It goes into a Secret, which holds no more. All public CAs take 0.2 MiB.
MAX_FIELD = limits.MAX_PATH  # Of a name, an address or a path.


def in_cluster(role: PeeringRole) -> ClusterAccess | None:
    """Return access by the pod's service account, or None unless vk is in a pod that has one."""
    host, token = os.environ.get("KUBERNETES_SERVICE_HOST"), SERVICE_ACCOUNT / "token"
    if not host or not token.exists():
        return None
    port = int(os.environ.get("KUBERNETES_SERVICE_PORT", "443"))
    return ClusterAccess(
        role,
        f"https://{join_host(host, port)}",
        TokenFile(token),
        ca=read_text(SERVICE_ACCOUNT / "ca.crt", "service account's CA", MAX_PEM).encode(),
        namespace=read_text(SERVICE_ACCOUNT / "namespace", "namespace file", MAX_FIELD).strip(),
    )
