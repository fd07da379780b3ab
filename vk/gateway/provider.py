"""The provider's gateway: it serves this peering's pods, from what the provider holds.

So names, and traffic between offloaded pods, go on while the link or vk is away.
"""

import dataclasses
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field

from vk.copies import marks
from vk.gateway import dns, endpoints, probe, zone
from vk.gateway.directory import Directory, Service, Target, endpoint_name, unpack
from vk.gateway.objects import Objects
from vk.gateway.relay import Refused
from vk.gateway.side import GATEWAY_CLIENT, Parts, Side, parse_target
from vk.gateway.slices import Layout, Remote, stand_in_name
from vk.kube.cache import Key
from vk.kube.resources import CONFIG_MAPS, ENDPOINT_SLICES, PODS, SERVICES, Json
from vk.network import API_SERVICE, DNS_PORT, DnsSettings, ProbeStep, directory_name
from vk.typed_json import to_json

log = logging.getLogger(__name__)

_KEY = "directory"


@dataclass
class _Namespace:
    """What one of the provider's namespaces holds of this peering."""

    copies: dict[str, Json] = field(default_factory=dict)  # Of Services, by name.
    members: dict[str, list[dns.Member]] = field(default_factory=dict)  # By headless Service.
    clients: dict[str, dns.Client] = field(default_factory=dict)  # By address.
    client_names: dict[str, str] = field(default_factory=dict)  # By address.
    addresses: dict[str, list[str]] = field(default_factory=dict)  # By the name of an endpoint.


class ProviderSide(Side):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        api, peering = parts.api, parts.settings.peering
        mapped = list(peering.namespaces.values())
        watched, ours = [*mapped, self.settings.namespace], peering.selector
        self.services = Objects(api, SERVICES, watched, endpoints.trim_service, labels=ours)
        # The slices of a Service's copy inherit its labels.
        self.slices = Objects(api, ENDPOINT_SLICES, watched, endpoints.trim_slice, labels=ours)
        self._pods = Objects(api, PODS, mapped, endpoints.trim_pod, labels=ours)
        kinds = (self.services, self.slices, self._pods)
        self.caches = [cache for each in kinds for cache in each.caches.values()]
        self._local = {remote: local for local, remote in peering.namespaces.items()}
        self._place = self.settings.namespace, directory_name(peering.name)
        self._namespaces = {local: _Namespace() for local in peering.namespaces}
        self._outdated: set[str] = set()
        self._forbidden: set[str] = set()
        self._received: tuple[str, Directory] | None = None  # Packed and unpacked.
        self._stored: tuple[str, Directory] | None = None
        self._remotes: list[Remote] = []
        self._client_names: dict[str, str] = {}
        self._zone = dns.Zone("", {}, {})
        for each in kinds:
            each.listen(self._changed)
        parts.config_maps.listen(self._config_map_changed)
        parts.links.on_document = self._receive
        parts.links.on_question = self._answer
        parts.links.listen(self._link_changed)

    def _changed(self, key: Key) -> None:
        if key[0] in self._local:
            self._outdated.add(key[0])
        self.parts.changed()

    def _receive(self, document: bytes) -> None:
        self._received = self._read(document.decode(errors="replace")) or self._received
        self.parts.changed()

    def _link_changed(self) -> None:
        if not self.parts.links.up:
            self._received = None  # A sibling may store a newer one meanwhile.

    def _config_map_changed(self, key: Key) -> None:
        stored = self.parts.config_maps.get(key) if key == self._place else None
        # If it was deleted or damaged, the last one stays in use and is written again.
        if stored and (packed := stored.get("binaryData", {}).get(_KEY)):
            self._stored = self._read(packed) or self._stored

    def _read(self, packed: str) -> tuple[str, Directory] | None:
        for known in (self._received, self._stored):
            if known and known[0] == packed:
                return known
        try:
            return packed, unpack(Directory, packed)
        except ValueError as error:
            log.warning("cannot read the directory of the consumer's Services: %s", error)
            return None

    @property
    def _directory(self) -> Directory:
        return self._stored[1] if self._stored else Directory()

    def is_synced(self) -> bool:
        # One namespace that has lost its grants must not stop the others.
        return all(cache.synced.is_set() or cache.forbidden for cache in self.caches)

    def refresh(self, layout: Layout) -> None:
        forbidden = {str(name) for name, cache in self._pods.caches.items() if cache.forbidden}
        self._outdated |= forbidden ^ self._forbidden
        self._forbidden = forbidden
        while self._outdated:
            remote = self._outdated.pop()
            self._namespaces[self._local[remote]] = self._examine(remote)
        # A copy may be newer than the directory, if vk reaches the provider and the link is down.
        services = {
            (local, name): dataclasses.replace(endpoints.describe(copy, []), namespace=local)
            for local, namespace in self._namespaces.items()
            for name, copy in namespace.copies.items()
        }
        services |= {each.key: each for each in self._directory.services}
        self._remotes, records = [], {}
        for key, service in services.items():
            home = _Namespace() if key == API_SERVICE else self._namespaces.get(key[0])
            copy = home.copies.get(key[1]) if home else None
            if home and not copy and key != API_SERVICE:
                records[key] = zone.awaiting_copy(service)
                continue
            self._remotes.append(Remote(self._checked(service), copy))
            members = home.members.get(key[1], []) if home else []
            records[key] = zone.record(self._remotes[-1], members, layout)
        own = self.parts.replicas.addresses
        clients = {address: dns.Client(API_SERVICE[0], "", "", (address,)) for address in own}
        self._client_names = {}
        for namespace in self._namespaces.values():
            clients |= namespace.clients
            self._client_names |= namespace.client_names
        routed = self.settings.options.routed_pod_network
        self._zone = dns.Zone(self._directory.domain, records, clients, routed)

    def _checked(self, service: Service) -> Service:
        """An address from the consumer is used only if this side, too, was told of routes."""
        if self.settings.options.routed_pod_network:
            return service
        return dataclasses.replace(
            service, endpoints=[e for e in service.endpoints if not e.routed]
        )

    def _examine(self, remote: str) -> _Namespace:
        found, local = _Namespace(), self._local[remote]
        found.copies = {
            each["metadata"]["name"]: each for each in self.services.in_namespace(remote)
        }
        headless = [c for c in found.copies.values() if c["spec"].get("clusterIP") == "None"]
        slices = self.slices.in_namespace(remote) if headless else []
        for copy in headless:
            found.members[copy["metadata"]["name"]] = zone.offloaded_members(copy, slices)
        # Pods that it can no longer follow may have gone, and their addresses be a stranger's.
        for pod in () if remote in self._forbidden else self._pods.in_namespace(remote):
            found.addresses[endpoint_name(marks.annotation(pod, marks.UID))] = pod["addresses"]
            for address in pod["addresses"]:
                found.clients[address] = zone.client(local, pod)
                found.client_names[address] = f"{local}/{marks.annotation(pod, marks.NAME)}"
        return found

    def remotes(self) -> list[Remote]:
        return self._remotes

    def lead(self, leading: bool) -> list[Json]:
        if not (latest := self._received or self._stored):
            return []
        packed, directory = latest
        settings = DnsSettings(
            directory.domain, self.parts.resolv_conf.domain, directory.nameserver
        )
        meta = {"namespace": self._place[0], "name": self._place[1]}
        return [CONFIG_MAPS.new(meta, data=to_json(settings), binaryData={_KEY: packed})]

    def admit(self, source: str, target: str) -> str | None:
        if source in self.parts.replicas.addresses and Target.parse(target)[:2] == API_SERVICE:
            return GATEWAY_CLIENT
        return self._client_names.get(source)

    def resolve(self, target: str, protocol: str, client: str) -> Sequence[tuple[str, int]]:
        """Only this peering's own pods can be reached."""
        asked = parse_target(target, protocol)
        namespace = self._namespaces.get(asked.namespace)
        if not namespace or not (addresses := namespace.addresses.get(asked.endpoint)):
            raise Refused("UnknownTarget")
        return [(address, asked.port) for address in addresses]

    def servers(self) -> list[str]:
        return self._directory.servers

    async def probe(self) -> list[ProbeStep]:
        own = sorted(self.parts.replicas.addresses)
        stand_in = stand_in_name(Service(*API_SERVICE))
        slices = self.slices.in_namespace(self.settings.namespace)
        return [
            await probe.names(own[0], self._zone.domain),
            await probe.consumer_api(stand_in, slices),
        ]

    async def _answer(self, question: bytes) -> bytes:
        """The question is the name of a pod's port to dial, or empty."""
        steps = [await probe.pod(question.decode(errors="replace"), self.resolve)]
        return json.dumps(to_json(steps + await self.probe())).encode()

    async def run(self) -> None:
        await dns.Server(lambda: self._zone, self.parts.resolv_conf).run(DNS_PORT)
