"""The parts of a virtual node that need the provider, and so start once vk has joined it."""

import asyncio
import dataclasses
from collections.abc import Callable

from vk.kube.api import Api
from vk.kube.resources import Json
from vk.node.agent_health import AgentHealth
from vk.node.capacity import Capacity
from vk.node.labelled import LabelledNamespaces
from vk.node.provider import ProviderHealth
from vk.node.version import Version
from vk.peering.conditions import Conditions
from vk.peering.live import LiveOptions
from vk.peering.names import Peering
from vk.peering.release import Release
from vk.peering.remote import Remote
from vk.pods import Pods


class Provider:
    """vk's client for the provider, and all that watches that cluster or runs pods in it."""

    def __init__(
        self,
        remote: Remote,
        api: Api,
        consumer: Api,
        peering: Peering,
        live: LiveOptions,
        conditions: Conditions,
        node: Callable[[], Json | None],
        release: Release | None,
    ) -> None:
        self.remote = remote
        self.api = api
        self.peering = peering
        self.health = ProviderHealth(api, peering.guest)
        self.version = Version(api)
        self.capacity = Capacity(
            api, peering, live, node, lambda: self.pods.requested.by_namespace()
        )
        self.pods: Pods = Pods(
            peering,
            consumer,
            api,
            live,
            self.capacity.platform_selector,
            node,
            self.capacity.pod_ranges,
        )
        self.labelled = LabelledNamespaces(
            consumer, api, peering, live, conditions, release, self.pods
        )
        self._watchers = [self.health.run, self.version.run, self.capacity.run, self.pods.watch]
        self.agent: AgentHealth | None = None
        if remote.namespace:
            named = dataclasses.replace(peering, namespaces=live.named)
            self.agent = AgentHealth(api, named, conditions, network=live.options.network)
            self._watchers.append(self.agent.run)

    async def watch(self) -> None:
        """Follow the provider until cancelled. Writes nothing, so every replica runs it."""
        async with asyncio.TaskGroup() as group:
            for watcher in self._watchers:
                group.create_task(watcher())
