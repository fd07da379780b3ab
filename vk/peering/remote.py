"""How vk gets to the provider, and what the provider calls this peering."""

from dataclasses import dataclass
from typing import Protocol

from vk.kube.credentials import ClusterAccess


@dataclass(frozen=True)
class Remote:
    """The provider, as vk knows it once it has joined. Only `access` changes after that."""

    access: ClusterAccess  # Its credentials are renewed in place.
    name: str  # The peering's name there: the value of vk/peering, and the NAME in vk-NAME.
    id: str  # The value of vk/consumer there.
    namespace: str | None  # That of the provider's release. None for `vk run`, which has none.


class RemoteSource(Protocol):
    """Gets and keeps vk's way to the provider."""

    async def run(self) -> None:
        """Follow the credential until cancelled. Every replica runs this."""

    async def lead(self) -> None:
        """Join and renew until cancelled. Only the holder of the Lease runs this."""

    async def wait(self) -> Remote:
        """Return the provider, once vk has a credential for it."""


class Fixed:
    """The provider as a person's own kubeconfig reaches it, for `vk run`."""

    def __init__(self, access: ClusterAccess, name: str, id: str) -> None:
        self._remote = Remote(access, name, id, None)

    async def run(self) -> None:
        """There is nothing to follow."""

    async def lead(self) -> None:
        """There is nothing to renew."""

    async def wait(self) -> Remote:
        """Return the provider at once, as there is no join to wait for."""
        return self._remote
