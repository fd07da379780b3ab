"""The provider's gateway, which serves this peering's pods from objects stored in the provider.

So DNS, and traffic between offloaded pods, keep working while the link or vk is down.
"""

import asyncio
import functools
import json
import logging
import platform
from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from vk.gateway import dns, endpoints, nameserver, probe, problems, readiness, zone
from vk.gateway.background import PerNamespace
from vk.gateway.clients import Clients
from vk.gateway.directory import Directory, Service, unpack_directory
from vk.gateway.dns.server import Server
from vk.gateway.objects import Objects
from vk.gateway.pod_ips.base import BLOCKS_QUESTION, FarBlocks
from vk.gateway.pod_ips.probe import pod_ip_steps
from vk.gateway.pod_ips.provider import ProviderPodIps
from vk.gateway.problems import Events, Problem
from vk.gateway.side import Parts, Side
from vk.gateway.slices import Layout, Remote, stand_in_name
from vk.kube.cache import Key
from vk.kube.resources import CONFIG_MAPS, ENDPOINT_SLICES, PODS, SERVICES, Json
from vk.link.relay import Refused
from vk.peering.network import API_SERVICE, DNS_HIGH_PORT, DNS_PORT, DNS_PORT_NAME, directory_name
from vk.peering.ranges import MAX_BLOCKS, Block, block_of
from vk.peering.report import DnsSettings, ProbeStep

log = logging.getLogger(__name__)

_KEY = "directory"
_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
MOVE_POLL = 0.5


class _Document(NamedTuple):
    packed: str
    directory: Directory
    flaws: dict[Key, str]


@functools.lru_cache(maxsize=2)  # The received directory, and the stored one.
def _read(packed: str) -> _Document | None:
    """Unpack a directory. Logs a warning and returns None if it cannot be read."""
    try:
        return _Document(packed, *unpack_directory(packed))
    except ValueError as error:
        log.warning("cannot read the directory of the consumer's Services: %s", error)
        return None


class ProviderSide(Side):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        api, peering = parts.api, parts.settings.peering
        self._local = dict(self.settings.local_names)  # Of the namespaces that are watched.
        watched, selector = [*self._local, self.settings.namespace], peering.selector
        self.services = Objects(api, SERVICES, watched, endpoints.trim_service, labels=selector)
        # The slices of a Service's copy inherit its labels.
        self.slices = Objects(api, ENDPOINT_SLICES, watched, endpoints.trim_slice, labels=selector)
        self._pods = Objects(api, PODS, self._local, endpoints.trim_pod, labels=selector)
        self.kinds = (self.services, self.slices, self._pods)
        self.events = Events(parts.warnings, self._subject)
        self._directory_key = self.settings.namespace, directory_name(peering.name)
        self._copies = self.namespaces = PerNamespace(self._examine, parts.changed)
        self._clients = Clients(
            self._local,
            lambda: parts.replicas.addresses,
            lambda remote: not self._pods.caches[remote].forbidden,
        )
        self.pod_ips = None
        if self.settings.options.pod_ips:
            self.pod_ips = pod_ips = ProviderPodIps(parts, self._clients)
            self.kinds = (*self.kinds, pod_ips.routers)
            self.services.listen(lambda key: pod_ips.set_service(key, self.services.get(key)))
        self._received = self._stored = ""  # Directories, packed.
        self._served: _Document | None = None  # The last stored directory that could be read.
        self._to_store: _Document | None = None
        self._zone = dns.Zone("", {}, self._clients)
        self.services.listen(self._changed)
        self.slices.listen(self._changed)
        self._pods.listen(self._pod_changed)
        parts.config_maps.listen(self._config_map_changed)
        parts.links.on_document = self._receive
        parts.links.listen(self._link_changed)

    def settings_changed(self) -> None:
        """Watch newly mapped namespaces, drop unmapped ones, and queue a rebuild of each."""
        wanted = self.settings.local_names
        gone = dict(self._local.items() - wanted.items())
        new = dict(wanted.items() - self._local.items())
        for objects in (self.services, self.slices, self._pods):
            objects.drop(gone)
            objects.add(new)
        for remote in gone:
            del self._local[remote]
        self._local.update(new)
        for local in (*gone.values(), *new.values()):
            self._copies.invalidate(local)

    def _changed(self, key: Key) -> None:
        """Queue a rebuild of the object's mapped namespace, or else ask for a reconcile."""
        if key[0] in self._local:
            self._copies.invalidate(self._local[key[0]])
        else:
            self.parts.changed()

    def _pod_changed(self, key: Key) -> None:
        """Update the index of clients with the changed pod, and ask for a reconcile."""
        self._clients.set_pod(key, self._pods.get(key))
        self.parts.changed()

    def _receive(self, document: bytes) -> None:
        """Keep the directory that the consumer's gateway has sent, and ask for a reconcile."""
        self._received = document.decode(errors="replace")
        self.parts.changed()

    def _link_changed(self) -> None:
        """Forget the received directory when the link is down."""
        if not self.parts.links.up:
            self._received = ""  # A sibling may store a newer one meanwhile.

    def _config_map_changed(self, key: Key) -> None:
        """Take the packed directory from its ConfigMap. A deletion keeps the last one."""
        if key == self._directory_key and (stored := self.parts.config_maps.get(key)):
            self._stored = stored.get("binaryData", {}).get(_KEY, "")

    def _subject(self, service: Key) -> Json | None:
        """Return the Service that gets a consumer Service's events: its copy, or the gateway's."""
        remote = self.settings.peering.namespaces.get(service[0], "")
        return self.services.get((remote, service[1])) or self.parts.own_service.get()

    def is_stale(self) -> bool:
        """True if any watch cache is out of date, apart from those that are forbidden."""
        return any(cache.stale and not cache.forbidden for cache in self.caches)

    def is_synced(self) -> bool:
        """True once every watch cache has been listed or is forbidden."""
        # A namespace that is missing, or has no binding yet, must not stop the others.
        return all(cache.synced.is_set() or cache.forbidden for cache in self.caches)

    def _examine(self, local: str) -> zone.Copies | None:
        """Build the table of the Services' copies for the consumer's namespace `local`."""
        if not (remote := self.settings.peering.namespaces.get(local)):
            return None
        copies = self.services.read(remote)
        slices = self.slices.read(remote, zone.is_selected)
        found = zone.examine(local, copies.objects, slices.objects)
        found.problems += problems.unread(local, copies, {"EndpointSlice": slices})
        return found

    def refresh(self, layout: Layout, leading: bool) -> tuple[list[Remote], list[Problem]]:
        """Rebuild the DNS zone from the stored directory, and return the remotes and problems."""
        received, stored = self._received, self._stored
        # If the ConfigMap was deleted or damaged, the last directory stays and is written again.
        self._served = (_read(stored) if stored else None) or self._served
        self._to_store = (_read(received) if received and leading else None) or self._served
        _, directory, flaws = self._served or _Document("", Directory(), {})
        tables = zone.tables(self.settings, directory, dict(self._copies.tables), layout)
        routed = self.settings.options.routed_pod_network
        if pod_ips := self.pod_ips:
            pod_ips.set_directory(directory)
            is_moved = pod_ips.has_aliases or any(each.refusal for each in layout.blocks)
            routed = bool(layout.blocks) and not is_moved
        self._zone = dns.Zone(directory.domain, tables.records, self._clients, routed)
        found = [problems.service_not_carried(key, cause) for key, cause in flaws.items()]
        return tables.remotes, found + tables.problems

    def member_blocks(self) -> Sequence[Block]:
        return self.pod_ips.blocks if self.pod_ips else ()

    def lead(self, leading: bool) -> list[Json]:
        """In the leader, return the directory's ConfigMap, and Services for old DNS addresses."""
        if not leading or not self._to_store:
            return []
        packed, directory, _ = self._to_store
        own = self.parts.replicas.pods.get((self.settings.namespace, self.settings.replica)) or {}
        domains = directory.domain, self.parts.resolv_conf.domain
        api = self._zone.services.get(API_SERVICE, dns.Service()).addresses
        settings = DnsSettings(
            *domains,
            directory.nameserver,
            init_image=own.get("image", ""),
            architecture=_ARCHITECTURE,
            api_address=api[0] if api else "",
        )
        # The empty values remove earlier ones.
        data = {"initImage": "", "apiAddress": ""} | msgspec.to_builtins(settings)
        meta = {"namespace": self._directory_key[0], "name": self._directory_key[1]}
        return [
            CONFIG_MAPS.new(meta, data=data, binaryData={_KEY: packed}),
            *(self.pod_ips.config_map() if self.pod_ips else ()),
            *nameserver.earlier_addresses(
                self.parts.own_service.get(), self._clients.nameservers()
            ),
        ]

    def admit(self, source: str, target: str) -> str | None:
        """Return the name of the provider's client at `source`, or None if not known yet."""
        return self._clients.admit(source, target)

    def resolve(self, target: str, protocol: str, client: str) -> Sequence[tuple[str, int]]:
        """Return the addresses of the offloaded pod that `target` names, or raise Refused."""
        return self._clients.resolve(target, protocol)

    def locate(self, target: str) -> Sequence[tuple[str, int]]:
        """Return the addresses of the offloaded pod that `target` names. Empty if it has none."""
        try:
            return self._clients.resolve(target, "TCP")
        except Refused:
            return []

    def servers(self) -> list[str]:
        """Return the URLs of the consumer's API servers, from the stored directory."""
        return self._served.directory.servers if self._served else []

    async def probe(self) -> list[ProbeStep]:
        """Check the pods' nameserver address, a DNS lookup, and a dial to the consumer's API."""
        own, namespace = sorted(self.parts.replicas.addresses), self.settings.namespace
        slices, asked = self.slices.in_namespace(namespace), self._clients.nameservers()
        services = self.services.in_namespace(namespace)
        if fault := nameserver.fault(self.parts.own_service.get(), asked, services, slices, own):
            return [ProbeStep("nameserver", False, fault)]
        return [
            ProbeStep("nameserver", True, "the address that pods ask leads to the gateway"),
            *probe.siblings(self.parts.replicas.unheard(), "provider"),
            await probe.names(self.parts.replicas.with_port(DNS_PORT_NAME), self._zone.domain),
            await probe.consumer_api(stand_in_name(Service(*API_SERVICE)), slices),
            *await probe.blocked_ports(self.parts.replicas.heard(), "provider"),
            *(await pod_ip_steps(self.pod_ips) if self.pod_ips else ()),
        ]

    async def answer(self, question: bytes) -> bytes:
        """Run the probes that the consumer's gateway asks for, and return the steps as JSON.

        `question` is the target of an offloaded pod's port to dial, or empty. Or it asks for the
        blocks of the pods' addresses.
        """
        if question == BLOCKS_QUESTION:
            nodes = {block_of(pod["hostIP"]) for pod in self.parts.replicas.pods.everything()}
            found = FarBlocks(
                self._clients.blocks()[:MAX_BLOCKS], sorted(nodes - {""})[:MAX_BLOCKS]
            )
            return msgspec.json.encode(found)
        steps = [await probe.pod(question.decode(errors="replace"), self.resolve)]
        return json.dumps(msgspec.to_builtins(steps + await self.probe())).encode()

    async def run(self) -> None:
        """Serve DNS to the offloaded pods until cancelled."""
        parts, server = self.parts, Server(lambda: self._zone, self.parts.resolv_conf)
        async with asyncio.TaskGroup() as group:
            group.create_task(server.run(DNS_HIGH_PORT, DNS_PORT))
            group.create_task(readiness.run(parts.api, parts.replicas, self.settings.replica))
            group.create_task(self._move_dns_port())

    async def _move_dns_port(self) -> None:
        """Lead the Service to DNS_PORT whenever the chart asks for that, once a replica has it."""
        while True:
            await asyncio.sleep(MOVE_POLL)
            own = self.parts.own_service.get()
            moved = nameserver.with_port_moved(own) if own else None
            if moved and self.parts.replicas.with_port(DNS_PORT_NAME):
                await self.parts.own_service.replace(moved)
