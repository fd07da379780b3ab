"""What differs between the consumer's gateway and the provider's."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from vk.copies.warnings import Warnings
from vk.gateway.background import PerNamespace
from vk.gateway.directory import Target
from vk.gateway.dns import ResolvConf
from vk.gateway.link import Links
from vk.gateway.objects import Objects
from vk.gateway.own_service import OwnService
from vk.gateway.problems import Events, Problem
from vk.gateway.relay import Refused
from vk.gateway.replicas import Replicas
from vk.gateway.settings import Settings
from vk.gateway.slices import Layout, Remote
from vk.kube.api import Api
from vk.kube.cache import Cache
from vk.kube.resources import Json
from vk.report import ProbeStep

# The client's name when a gateway itself connects, for `vk doctor`.
GATEWAY_CLIENT = "gateway"


@dataclass(frozen=True)
class Parts:
    """What a side is built from."""

    api: Api
    settings: Settings
    resolv_conf: ResolvConf
    links: Links
    replicas: Replicas
    config_maps: Objects  # Those that the gateway has written.
    own_service: OwnService
    warnings: Warnings
    changed: Callable[[], None]  # Asks for `refresh` to be called soon.


class Side(ABC):
    """It decides from its own cluster's objects who may connect here, and what may be reached."""

    services: Objects
    slices: Objects
    caches: list[Cache]  # All that it follows, those two kinds included.
    namespaces: PerNamespace[Any]  # What `refresh` works from.
    events: Events

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.settings = parts.settings

    @abstractmethod
    def is_synced(self) -> bool:
        """Whether it knows enough of its cluster to serve."""

    @abstractmethod
    def refresh(self, layout: Layout, leading: bool) -> tuple[list[Remote], list[Problem]]:
        """Take in what has changed. It runs in a thread, and in every replica.

        The leader gets the other cluster's endpoints, which this cluster's Services should lead
        to, and what was set aside.
        """

    @abstractmethod
    def lead(self, leading: bool) -> list[Json]:
        """Do the leader's part after a refresh, or stop doing it. Returns objects to keep."""

    @abstractmethod
    def admit(self, source: str, target: str) -> str | None:
        """The name of the client at that address, or None if not known yet. Raises Refused.

        The name has the form NAMESPACE/POD, and the relay's shares go by it.
        """

    @abstractmethod
    def resolve(self, target: str, protocol: str, client: str) -> Sequence[tuple[str, int]]:
        """The addresses of what the other side asks for. Raises Refused."""

    @abstractmethod
    def servers(self) -> list[str]:
        """Further addresses of the other cluster's API, for the link."""

    @abstractmethod
    async def probe(self) -> list[ProbeStep]:
        """Follow a connection in each direction."""

    @abstractmethod
    async def run(self) -> None:
        """Run for ever, once it is synced."""


def parse_target(text: str, protocol: str) -> Target:
    """Raises Refused."""
    try:
        if (target := Target.parse(text)).protocol == protocol:
            return target
    except ValueError:
        pass
    raise Refused("UnknownTarget")
