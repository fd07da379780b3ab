"""What differs between the consumer's gateway and the provider's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vk.copies.warnings import Warnings
from vk.errors import VkError
from vk.gateway.background import PerNamespace
from vk.gateway.directory import Target
from vk.gateway.dns import ResolvConf
from vk.gateway.objects import Objects
from vk.gateway.own_service import OwnService
from vk.gateway.problems import Events, Problem
from vk.gateway.replicas import Replicas
from vk.gateway.settings import Settings
from vk.gateway.slices import Layout, Remote
from vk.kube.api import Api
from vk.kube.cache import Cache
from vk.kube.resources import Json
from vk.link import Links
from vk.link.relay import Refused
from vk.peering.ranges import Block
from vk.peering.report import ProbeStep

# The client's name when a gateway itself connects, for `vk doctor`.
GATEWAY_CLIENT = "gateway"


@dataclass(frozen=True)
class Parts:
    """The components that both sides are built from."""

    api: Api
    settings: Settings
    resolv_conf: ResolvConf
    links: Links
    replicas: Replicas
    config_maps: Objects  # The ConfigMaps that the gateway has written.
    own_service: OwnService
    warnings: Warnings
    changed: Callable[[], None]  # Asks for `refresh` to be called soon.


class Side(ABC):
    """One cluster's half of the gateway: who may connect here, and what may be reached.

    A side decides from its own cluster's objects alone.
    """

    services: Objects
    slices: Objects
    kinds: Sequence[Objects]  # All that the side watches, including the two above.
    namespaces: PerNamespace[Any]  # The tables that `refresh` reads.
    events: Events
    has_cilium = False  # Only the consumer's gateway looks for it.

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.settings = parts.settings

    @property
    def caches(self) -> list[Cache]:
        return [cache for each in self.kinds for cache in each.caches.values()]

    def member_blocks(self) -> Sequence[Block]:
        """Return the blocks in which Services' remote members are listed by their pod IPs."""
        return ()

    @abstractmethod
    def settings_changed(self) -> None:
        """Start and stop serving namespaces and exposed Services, as the settings now say."""

    @abstractmethod
    def is_stale(self) -> bool:
        """True if the caches are out of date."""

    @abstractmethod
    def is_synced(self) -> bool:
        """True once the caches have loaded enough of the cluster to serve."""

    @abstractmethod
    def refresh(self, layout: Layout, leading: bool) -> tuple[list[Remote], list[Problem]]:
        """Rebuild the side's state from the latest tables. Every replica calls this, in a thread.

        It returns the other cluster's endpoints, which this cluster's Services should lead to, and
        in the leader the problems of whatever was left out.
        """

    @abstractmethod
    def lead(self, leading: bool) -> list[Json]:
        """Do the leader's work after a refresh, and return further objects to write.

        If `leading` is false, stop that work.
        """

    @abstractmethod
    def admit(self, source: str, target: str) -> str | None:
        """Return the name of the client at the address `source`, or None if not known yet.

        The name has the form NAMESPACE/POD, and the relay divides its limits by that name. Raises
        Refused if the client may not reach `target`.
        """

    @abstractmethod
    def resolve(self, target: str, protocol: str, client: str) -> Sequence[tuple[str, int]]:
        """Return the addresses to dial for a target that the other gateway asks for.

        Raises Refused if the target is unknown, or the client may not reach it.
        """

    @abstractmethod
    def locate(self, target: str) -> Sequence[tuple[str, int]] | None:
        """Return the addresses that a TCP connection to `target` would try, whoever its client.

        None if the gateway must not try the target's port, or cannot tell yet.
        """

    @abstractmethod
    def servers(self) -> list[str]:
        """Return further URLs of the other cluster's API servers, for the link to dial."""

    @abstractmethod
    async def probe(self) -> list[ProbeStep]:
        """Try a connection in each direction for `vk doctor`, and return each step's result."""

    async def answer(self, question: bytes) -> bytes:
        """Run the probes that the other gateway asks for. Raises VkError if this side runs none."""
        raise VkError("this end takes no such question.")

    @abstractmethod
    async def run(self) -> None:
        """Run the side's own servers, if it has any. Called once the side is synced."""


def parse_target(text: str, protocol: str) -> Target:
    """Parse a stream's target. Raises Refused if it is malformed or of another protocol."""
    try:
        if (target := Target.parse(text)).protocol == protocol:
            return target
    except ValueError:
        pass
    raise Refused("UnknownTarget")
