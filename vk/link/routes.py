"""The routes to the listening end: through its cluster's API server, or direct."""

import ipaddress
from dataclasses import dataclass

from vk.kube.credentials import ClusterAccess
from vk.kube.dial import join_host, split_url


@dataclass(frozen=True)
class ThroughApi:
    access: ClusterAccess
    path: str  # Such as /api/v1/namespaces/N/services/NAME:link/proxy/

    def __str__(self) -> str:
        return f"the {self.access.role}'s API server at {self.access.server}"


@dataclass(frozen=True)
class Direct:
    host: str
    port: int

    def __str__(self) -> str:
        return join_host(self.host, self.port)


Route = ThroughApi | Direct


def tls_name_for(server: str, in_cluster: ClusterAccess) -> str | None:
    """Return the name to verify when another cluster dials this one at `server`, or None.

    A public, floating or VPN address is often missing from the API server's certificate, which
    always has the name that its own pods verify. A host name is kept: a balancer may route by it.
    """
    return split_url(in_cluster.server)[0] if has_ip_address(server) else None


def has_ip_address(url: str) -> bool:
    try:
        ipaddress.ip_address(split_url(url)[0])
    except ValueError:
        return False
    return True
