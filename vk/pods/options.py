"""What a peering's user can choose about its pods."""

import re
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from vk.errors import VkError
from vk.node.placement import Placement

HTTPS_PORT = 443


@dataclass(frozen=True)
class PodOptions:
    """Raises VkError for an address that pods could not use."""

    autonomy: bool = False
    routed_pod_network: bool = False
    pod_api_server: str | None = None
    placement: Placement = field(default_factory=Placement)

    def __post_init__(self) -> None:
        if self.pod_api_server is not None:
            host_and_port(self.pod_api_server)


def host_and_port(address: str) -> tuple[str, int]:
    """Raises VkError unless `address` fits the variables that in-cluster clients read."""
    try:
        url = urlsplit(address if "://" in address else f"https://{address}")
        extras = url.path.strip("/") or url.query or url.fragment or "@" in url.netloc
        host = url.hostname or ""
        if url.scheme == "https" and re.fullmatch(r"[-\w.:]+", host) and not extras:
            return host, url.port or HTTPS_PORT
    except ValueError:
        pass
    raise VkError(
        "--pod-api-server takes https://HOST[:PORT], with no user or path: "
        "in-cluster clients are given only a host and a port."
    )
