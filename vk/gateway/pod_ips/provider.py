"""The provider's part in --pod-ips: it lets the peering's own pods dial pod IPs, and no others."""

from vk.gateway.clients import Clients
from vk.gateway.directory import Directory, Target
from vk.gateway.pod_ips.base import DIRECT, PodIps, Route
from vk.gateway.side import Parts
from vk.gateway.slices import cluster_ips
from vk.link.relay import Refused
from vk.peering.ranges import block_of, is_spare, real_address
from vk.router.protocol import Attempt


class ProviderPodIps(PodIps):
    def __init__(self, parts: Parts, clients: Clients) -> None:
        super().__init__(parts)
        self._clients = clients

    def set_directory(self, directory: Directory) -> None:
        """Take the consumer's blocks, and those in which it sees the provider's pods."""
        self.far_blocks = directory.blocks or []
        aliases = directory.aliases or []
        self.aliases = [each for each in aliases if each.refusal and is_spare(each.spare)]

    def taken(self) -> dict[str, str]:
        own = cluster_ips(self.parts.own_service.get())
        services = filter(None, map(block_of, [*own, *self.parts.resolv_conf.nameservers]))
        return (
            dict.fromkeys(services, "the provider's Services are in")
            | dict.fromkeys(self._clients.blocks(), "the provider's pods are in")
            | {each.spare: "the consumer sees the provider's pods in" for each in self.aliases}
        )

    def route_to_pod(self, attempt: Attempt) -> Route | None:
        """Return the route from an offloaded pod to another, or to an address in the consumer.

        Only the consumer's gateway knows which pod has such an address, and whether it is offered.
        """
        if not (client := self._clients.name_at(attempt.source)):
            return None
        if own := real_address(self.aliases, attempt.address):
            if self._clients.name_at(own):
                return DIRECT
            if self._clients.is_starting():
                return None
        elif far := real_address(self.blocks, attempt.address):
            return Route(str(Target("", "", far, attempt.port, attempt.protocol)), client)
        raise Refused("UnknownTarget")

    def is_stranger(self, source: str) -> bool:
        return source not in self.parts.replicas.addresses and not self._clients.name_at(source)

    def is_starting_on(self, node: str) -> bool:
        return self._clients.is_starting(node)
