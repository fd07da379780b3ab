"""What both gateways do for --pod-ips: they choose and store blocks, and judge attempts."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from vk.gateway import endpoints
from vk.gateway.addresses import Uses
from vk.gateway.objects import Objects
from vk.gateway.pod_ips.choice import choose, service_range
from vk.gateway.side import GATEWAY_CLIENT, Parts
from vk.gateway.slices import cluster_ips
from vk.kube.cache import Key
from vk.kube.resources import CONFIG_MAPS, PODS, Json
from vk.kube.status import deleting
from vk.link.relay import Refused
from vk.peering import ranges
from vk.peering.network import ROUTER_LABEL
from vk.peering.ranges import Block, Cidrs
from vk.peering.report import RouterStatus
from vk.router.protocol import Attempt, NodeClients

log = logging.getLogger(__name__)

POLL = 0.5
BLOCKS_QUESTION = b"pod blocks\0"  # On the link. The answer is the provider's `FarBlocks`.
# Services lead to pod IPs as soon as there is a block, so the first waits for each node's router.
ROUTERS_WAIT = 60.0
# A gateway that dials this address in any block reaches the other gateway's `Greeter`.
PROBE_ADDRESS, PROBE_PORT = "0.0.255.254", 9
PROBE_TARGET = f"//{GATEWAY_CLIENT}/{PROBE_PORT}/TCP"


class FarBlocks(msgspec.Struct):
    """The blocks that hold the provider's addresses."""

    pods: Cidrs
    nodes: Cidrs


class Route(NamedTuple):
    """How a gateway names an attempt's ends on the link."""

    target: str
    client: str


DIRECT = Route("", "")  # To a pod of the same cluster, which the node reaches by itself.


class PodIps(ABC):
    """One side's blocks. A subclass says which addresses its cluster has, and who is at them."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.blocks: list[Block] = []  # As stored. If the ConfigMap is lost, the last ones stay.
        self.far_blocks: list[str] = []  # Those that the other gateway says its pods are in.
        self.problem = ""  # Why the other gateway says nothing of them.
        settings = parts.settings
        name, home = settings.peering.name, settings.namespace
        selector = f"{ROUTER_LABEL}={name}"
        self.routers = Objects(parts.api, PODS, [home], endpoints.trim_pod, labels=selector)
        self._service_uses = Uses()
        self._key = home, ranges.ranges_name(name)
        self._first_router_at: float | None = None
        parts.config_maps.listen(self._config_map_changed)

    @abstractmethod
    def taken(self) -> dict[str, str]:
        """Return the cluster's own networks, each with words such as "its pods are in"."""

    @abstractmethod
    def route_to_pod(self, attempt: Attempt) -> Route | None:
        """Return an attempt's route, or None while an end has yet to report its address.

        Raises Refused if the address is no pod's, or the client may not reach that pod.
        """

    def aliases(self) -> list[Block]:
        """Return the cluster's own blocks that the other sees elsewhere, and its pods may dial."""
        return []

    def clients_on(self, node: str) -> NodeClients:
        """Return the pods whose packets a node's router translates. The consumer has none."""
        return NodeClients()

    def set_service(self, key: Key, service: Json | None) -> None:
        """Note the blocks of a Service's addresses, or drop them if `service` is None."""
        self._service_uses.set(key, cluster_ips(service))

    def route(self, attempt: Attempt) -> Route | None:
        """Return what `route_to_pod` does, or for a gateway's own probe the route of that."""
        if not attempt.port:
            raise Refused("UnknownTarget")
        is_own = attempt.source in self.parts.replicas.addresses
        if is_own and attempt.address == ranges.moved(PROBE_ADDRESS, attempt.address):
            return Route(PROBE_TARGET, GATEWAY_CLIENT)
        return self.route_to_pod(attempt)

    def missing_routers(self) -> list[str]:
        """Return the node of each router that no replica hears from, or its pod if it has none."""
        connected = {node for each in self._statuses() for node in each.nodes}
        pods = (pod for pod in self.routers.everything() if not deleting(pod))
        return sorted({pod.get("nodeName", pod["metadata"]["name"]) for pod in pods} - connected)

    def config_map(self) -> list[Json]:
        """Return the ConfigMap that the leader should write, once there is a block to store."""
        if not (chosen := self._choose()):
            return []
        meta = {"namespace": self._key[0], "name": self._key[1]}
        if stored := self.parts.config_maps.get(self._key):
            meta["resourceVersion"] = stored["metadata"]["resourceVersion"]
        return [CONFIG_MAPS.new(meta, data={ranges.KEY: msgspec.json.encode(chosen).decode()})]

    async def run(self) -> None:
        """In the leader, ask for a reconcile whenever the blocks should change, until cancelled."""
        while True:
            await asyncio.sleep(POLL)
            if self.parts.replicas.leading and self._choose() != self.blocks:
                self.parts.changed()

    def _statuses(self) -> Sequence[RouterStatus]:
        return [each.routers for each in self.parts.replicas.statuses() if each.routers]

    def _choose(self) -> list[Block]:
        """Return the blocks to store. Only routers know their nodes' routes, so one must answer."""
        statuses = [each for each in self._statuses() if each.nodes]
        if not statuses:
            return self.blocks
        self._first_router_at = first = self._first_router_at or time.monotonic()
        if not self.blocks and time.monotonic() < first + ROUTERS_WAIT and self.missing_routers():
            return []
        side, settings = self.parts.settings.side, self.parts.settings
        routed = {
            network: f"the {side}'s node {node} has a route into"
            for each in statuses
            for network, node in each.routes.items()
        }
        services = service_range(self._service_uses.blocks())
        taken = routed | dict.fromkeys(services, f"the {side}'s Services are in") | self.taken()
        seed = f"{settings.namespace}/{settings.peering.name}"
        return choose(self.far_blocks, self.blocks, taken, seed) or self.blocks

    def _config_map_changed(self, key: Key) -> None:
        """Put the stored blocks in force, and log each that is new or has moved."""
        if key == self._key and (stored := ranges.read(self.parts.config_maps.get(key))):
            for block in (each for each in stored if each not in self.blocks):
                log.info("this cluster sees the other's %s", ranges.describe(block))
            self.blocks = stored
