"""The contract for a kind of object that follows pods to the provider."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from vk.copies.events import Events
from vk.copies.view import View
from vk.kube.controller import Controller
from vk.kube.resources import Json, Resource
from vk.reflect.gateway_dns import GatewayDns
from vk.reflect.store import CopyStore


@dataclass(frozen=True)
class Context:
    """The arguments from which every kind is built."""

    view: View
    events: Events
    pod_ranges: Callable[[], set[str] | None] = set  # See `Capacity.pod_ranges`.
    # A kind puts its store here if a later one needs it, so that they share one watch.
    stores: dict[Resource, CopyStore] = field(default_factory=dict)

    @functools.cached_property
    def gateway_dns(self) -> GatewayDns:
        return GatewayDns(self.view)


class Kind(ABC):
    """One kind of object that vk copies to the provider for pods, such as Services.

    Every replica builds one of each. The constructor may watch caches, and writes nothing. vk's
    rights, and what is removed when a peering ends, follow from the class variables.
    """

    resources: ClassVar[tuple[Resource, ...]]
    """The resources of the copies. vk may read and write these in each mapped namespace."""

    disposable: ClassVar[bool]
    """Whether its copies may go with the peering. False if they hold the only copy of some data."""

    consumer_resources: ClassVar[tuple[Resource, ...]] = ()
    """What the kind lists and watches in the consumer, beyond what any node may."""

    controller: Controller
    """Keeps the copies up to date. The constructor sets it, unless the kind replaces `run`."""

    def __init__(self, context: Context) -> None:
        self.view = context.view
        self.events = context.events

    @abstractmethod
    async def provide(self, pod: Json, copy: Json) -> None:
        """Create what the pod needs in the provider, before `copy` is sent. May change `copy`.

        vk calls this again after any failure. When an ephemeral container is added, vk calls it
        with both specs cut down to that container. Raises Held if the pod cannot start yet.
        """

    async def resume(self, pod: Json) -> None:  # noqa: B027
        """Take up a running pod whose copy another replica, or an earlier process, made."""

    async def run(self) -> None:
        """Keep the copies up to date and remove unused ones, while this replica leads."""
        await self.controller.run()
