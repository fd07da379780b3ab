"""The consumer's part in --pod-ips: it finds the offloaded pod that has an address."""

import asyncio
import socket
from collections.abc import Callable, Iterable

import msgspec

from vk.errors import VkError
from vk.gateway.access import Access
from vk.gateway.addresses import Uses
from vk.gateway.directory import Target, endpoint_name
from vk.gateway.pod_ips.base import BLOCKS_QUESTION, PROBE_PORT, FarBlocks, PodIps, Route
from vk.gateway.side import GATEWAY_CLIENT, Parts
from vk.kube.cache import Key
from vk.kube.dial import split_url
from vk.kube.resources import Json
from vk.link.relay import Refused
from vk.peering.network import link_address
from vk.peering.ranges import MAX_BLOCKS, Block, block_of, is_spare
from vk.router.protocol import Attempt

FIRST_INTERVAL, INTERVAL = 0.3, 2.0


class ConsumerPodIps(PodIps):
    """`servers` returns the addresses of the consumer's API servers."""

    def __init__(self, parts: Parts, access: Access, servers: Callable[[], Iterable[str]]) -> None:
        super().__init__(parts)
        self.own_blocks: list[str] = []  # Of the consumer's pods. Another thread reads this.
        self._access = access
        self._servers = servers
        self._node = parts.settings.peering.name
        self._pod_uses, self._other_uses = Uses(), Uses()
        self._way_to_provider: set[str] = set()  # Blocks that the link needs.
        self._offloaded: set[Key] = set()
        self._starting: set[Key] = set()  # The offloaded pods that have no address yet.

    def set_pod(self, key: Key, pod: Json | None) -> None:
        """Note the blocks of a local pod's addresses, or whether an offloaded one has any."""
        is_offloaded = pod is not None and pod.get("nodeName") == self._node
        self._pod_uses.set(key, pod["addresses"] if pod and not is_offloaded else ())
        (self._offloaded.add if is_offloaded else self._offloaded.discard)(key)
        is_starting = (
            pod and is_offloaded and not (pod["addresses"] or pod["ready"] or pod["finished"])
        )
        (self._starting.add if is_starting else self._starting.discard)(key)

    def set_service(self, key: Key, service: Json | None) -> None:
        super().set_service(key, service)
        # A tenant can write any external IP, and must not move a spare block at will.
        external = service["external"] if service else ()
        self._other_uses.set(key, [each for each in external if not is_spare(block_of(each))])

    def set_node(self, key: Key, node: Json | None) -> None:
        self._pod_uses.set(key, [each.partition("/")[0] for each in node["ranges"]] if node else ())
        self._other_uses.set(key, node["addresses"] if node else ())

    def any_target(self) -> Target | None:
        """Return a port of some ready offloaded pod for `vk doctor`, if there is such a pod."""
        for pod in filter(None, map(self._access.pods.get, self._offloaded)):
            if pod["ready"] and pod["addresses"]:
                ports = (number for _, protocol, number in pod["ports"] if protocol == "TCP")
                meta, port = pod["metadata"], next(ports, PROBE_PORT)
                return Target(meta["namespace"], "", endpoint_name(meta["uid"]), port, "TCP")
        return None

    def as_aliases(self) -> list[Block]:
        """Return the blocks that the consumer sees elsewhere, without its reasons."""
        return [Block(each.real, each.spare, "in use") for each in self.blocks if each.refusal]

    def taken(self) -> dict[str, str]:
        self._other_uses.set("servers", self._servers())
        hosts = "a node, API server or load balancer of the consumer is in"
        pods = dict.fromkeys(self._pod_uses.blocks(), "the consumer's pods are in")
        way = dict.fromkeys(self._way_to_provider, "the link between the clusters has an end in")
        return way | dict.fromkeys(self._other_uses.blocks(), hosts) | pods

    def route_to_pod(self, attempt: Attempt) -> Route | None:
        """Return the route to the offloaded pod whose status has the address.

        The target names the pod by its UID, so it leads nowhere once that pod has gone.
        """
        access, is_own = self._access, attempt.source in self.parts.replicas.addresses
        found = access.addresses.pods_at(attempt.address)
        if len(found) != 1:
            # Two pods show one address only until the earlier one's status is up to date.
            if (found or self._starting) and not is_own:
                return None
            raise Refused("UnknownTarget")
        namespace, name, uid = found[0]
        if (namespace, name) not in self._offloaded:
            raise Refused("UnknownTarget")
        place = endpoint_name(uid), attempt.port, attempt.protocol
        home = access.namespaces.get(namespace)
        target = str(Target(namespace, home.waived.get(place, "") if home else "", *place))
        # The gateway dials a hand-made endpoint for a client that it has judged already.
        client = GATEWAY_CLIENT if is_own else access.admit(attempt.source, target)
        return Route(target, client) if client else None

    async def run(self) -> None:
        """Keep the blocks, and follow those of both clusters' pods, until cancelled."""
        async with asyncio.TaskGroup() as group:
            group.create_task(super().run())
            while True:
                if self.own_blocks != (own := sorted(self._pod_uses.blocks()[:MAX_BLOCKS])):
                    self.own_blocks = own
                    self.parts.changed()
                await self.ask_provider()
                await asyncio.sleep(INTERVAL if self.far_blocks else FIRST_INTERVAL)

    async def ask_provider(self) -> None:
        """Ask the provider's gateway for its blocks. If it does not answer, the last ones stay."""
        try:
            answer = await self.parts.links.ask(BLOCKS_QUESTION)
            far = msgspec.json.decode(answer, type=FarBlocks)
            if far.pods != self.far_blocks:
                self._way_to_provider = await self._link_blocks(far)
        except (VkError, OSError):
            return  # The link's status says why.
        except (ValueError, RecursionError):
            self.problem = "the provider's release is too old to tell its pods' addresses"
            await asyncio.sleep(INTERVAL)
        else:
            self.far_blocks = far.pods
            self.problem = "" if far.pods else "the provider's pods have no IPv4 addresses"

    async def _link_blocks(self, far: FarBlocks) -> set[str]:
        """Return the blocks of the link's other end. Raises OSError if a name cannot be looked up.

        Where pods have addresses of the provider's own network, as on EKS, capturing those would
        cut the link.
        """
        options, loop = self.parts.settings.options, asyncio.get_running_loop()
        if options.dial_from == "provider":
            return set(far.nodes)
        hosts = [split_url(options.remote_server)[0]] if options.remote_server else []
        hosts += [link_address(options.link_address)[0]] if options.link_address else []
        found = set()
        for host in hosts:
            try:
                listed = await loop.getaddrinfo(host, None, type=socket.SOCK_STREAM)
            except socket.gaierror as error:
                if error.errno == socket.EAI_AGAIN:  # Otherwise only a proxy knows the name.
                    raise
            else:
                found |= {block_of(str(each[4][0])) for each in listed}
        return found - {""}
