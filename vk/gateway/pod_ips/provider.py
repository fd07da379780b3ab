"""The provider's part in --pod-ips: it lets the peering's own pods dial pod IPs, and no others."""

from vk.gateway.clients import Clients
from vk.gateway.directory import Directory, Target
from vk.gateway.pod_ips.base import DIRECT, PodIps, Route
from vk.gateway.side import Parts
from vk.gateway.slices import cluster_ips
from vk.link.relay import Refused
from vk.peering.ranges import Block, block_of, is_spare, real_address
from vk.router.protocol import Attempt, NodeClients


class ProviderPodIps(PodIps):
    def __init__(self, parts: Parts, clients: Clients) -> None:
        super().__init__(parts)
        self._clients = clients
        self._stated: dict[str, Block] = {}  # The consumer's aliases, by their spare blocks.

    def set_directory(self, directory: Directory) -> None:
        """Record the consumer's pod address blocks, and its aliases for the provider's."""
        self.far_blocks = directory.blocks or []
        stated = directory.aliases or []
        self._stated = {
            each.spare: each for each in stated if each.refusal and is_spare(each.spare)
        }

    @property
    def has_aliases(self) -> bool:
        return bool(self._stated)

    def aliases(self) -> list[Block]:
        """Return the consumer's aliases, but for any that would lead to no block of its pods."""
        own = self._clients.blocks()
        return [each for each in self._stated.values() if each.real in own]

    def taken(self) -> dict[str, str]:
        own = cluster_ips(self.parts.own_service.get())
        services = filter(None, map(block_of, [*own, *self.parts.resolv_conf.nameservers]))
        return (
            dict.fromkeys(services, "the provider's Services are in")
            | dict.fromkeys(self._clients.blocks(), "the provider's pods are in")
            | dict.fromkeys(self._stated, "the consumer sees the provider's pods in")
        )

    def route_to_pod(self, attempt: Attempt) -> Route | None:
        """Return the route from an offloaded pod to another, or to an address in the consumer.

        Only the consumer's gateway knows which pod has such an address, and whether it is offered.
        """
        client = self._clients.name_at(attempt.source)
        own = real_address(self.aliases(), attempt.address)
        if client and own and self._clients.name_at(own):
            return DIRECT
        if client and not own and (far := real_address(self.blocks, attempt.address)):
            return Route(str(Target("", "", far, attempt.port, attempt.protocol)), client)
        if self._clients.any_starting:
            return None
        raise Refused("UnknownTarget")

    def clients_on(self, node: str) -> NodeClients:
        return self._clients.on_node(node)
