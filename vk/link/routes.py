"""The routes to the listening gateway: through its cluster's API server, or direct."""

from dataclasses import dataclass

from vk.kube.credentials import ClusterAccess
from vk.kube.dial import join_host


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
