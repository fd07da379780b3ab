"""The consumer's gateway, which tells the provider what may be reached, and enforces that."""

import functools
from collections.abc import Callable, Sequence

import msgspec

from vk.errors import VkError
from vk.gateway import endpoints, namespaces, probe, problems, shares
from vk.gateway.access import Access
from vk.gateway.addresses import Addresses, all_canonical
from vk.gateway.background import PerNamespace
from vk.gateway.directory import Directory, Target
from vk.gateway.namespaces import Namespace
from vk.gateway.objects import Objects, metadata, pick
from vk.gateway.pod_ips.consumer import ConsumerPodIps
from vk.gateway.pod_ips.probe import pod_ip_steps
from vk.gateway.pods import Pods
from vk.gateway.policies import Allowances, allowances
from vk.gateway.problems import Events, Problem
from vk.gateway.settings import Settings
from vk.gateway.side import Parts, Side, parse_target
from vk.gateway.slices import Layout, Remote
from vk.kube.cache import Key, key_of
from vk.kube.dial import split_url
from vk.kube.resources import (
    ENDPOINT_SLICES,
    NAMESPACES,
    NODES,
    PODS,
    RUNTIME_CLASSES,
    SERVICES,
    Json,
)
from vk.link.relay import Refused
from vk.peering.layout import RELEASE_ANNOTATION, release_namespace_of
from vk.peering.network import API_SERVICE
from vk.peering.ranges import ranges_name
from vk.peering.report import ProbeStep
from vk.policies import spec
from vk.policies.spec import NETWORK_POLICIES, Policy
from vk.supervisors.discovery import servers_in

MAX_SERVERS = 16  # The link tries each. No cluster has so many API servers.


def _trim_policy(policy: Json) -> Json:
    return {"metadata": metadata(policy), "spec": policy["spec"]}


def _trim_namespace(namespace: Json) -> Json:
    return {"metadata": metadata(namespace)}


def _trim_runtime_class(runtime_class: Json) -> Json:
    return {"metadata": metadata(runtime_class, RELEASE_ANNOTATION)}


def _served(settings: Settings) -> dict[str, set[str]]:
    """Return the namespaces that have Services to export, each with the options that say so."""
    found: dict[str, set[str]] = {API_SERVICE[0]: set()}
    for namespace in settings.peering.namespaces:
        found.setdefault(namespace, set()).add("--offload")
    for item in settings.options.expose:
        found.setdefault(item.partition("/")[0], set()).add(f"--expose {item}")
    return found


class ConsumerSide(Side):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        api, settings = parts.api, parts.settings
        self._served = _served(settings)
        self.services = Objects(api, SERVICES, [None], endpoints.trim_service)
        self.slices = Objects(api, ENDPOINT_SLICES, [None], self._trim_slice)
        # Any pod may be a client, and any namespace may have a policy that limits it.
        self._pods = Objects(api, PODS, [None], endpoints.trim_pod)
        self._policies = Objects(api, NETWORK_POLICIES, [None], _trim_policy)
        nodes = Objects(api, NODES, [None], endpoints.trim_node)
        self._classes = Objects(api, RUNTIME_CLASSES, [None], _trim_runtime_class)
        self._labelled = Objects(api, NAMESPACES, [None], _trim_namespace)
        self.kinds = (
            *(self.services, self.slices, self._pods),
            *(self._policies, self._labelled, nodes, self._classes),
        )
        pods = Pods(settings.peering.name, self._pods.get)
        self._namespace_labels: dict[str, dict[str, str]] = {}
        self._allowances = Allowances(parts, self._policies, self._wanted_allowances)
        self._policy_events = Events(parts.warnings, self._policies.get, NETWORK_POLICIES)
        self.events = Events(parts.warnings, self.services.get)
        self._namespaces = self.namespaces = PerNamespace(self._examine, parts.changed)
        self._other_releases: set[str] = set()
        self._published: tuple[Directory | None, bytes | None, set[Key]] = None, None, set()
        addresses = Addresses()
        self._access = Access(
            settings,
            addresses,
            self._namespaces.tables,
            pods,
            self._namespace_labels.get,
            lambda: parts.replicas.addresses,
            lambda: self._other_releases,
            self._report,
        )
        self.pod_ips = None
        if settings.options.pod_ips:
            self.pod_ips = ConsumerPodIps(parts, self._access, self._api_addresses)
            self.kinds = (*self.kinds, self.pod_ips.routers)
            parts.config_maps.listen(self._config_map_changed)
        for index in (addresses, self.pod_ips) if self.pod_ips else (addresses,):
            for objects, note in (
                (self.services, index.set_service),
                (self._pods, index.set_pod),
                (nodes, index.set_node),
            ):
                objects.listen(functools.partial(self._index, objects, note))
        for objects in (self.services, self.slices, self._pods):
            objects.listen(self._changed)
        self._policies.listen(lambda key: self._namespaces.invalidate(key[0]))
        self._classes.listen(self._class_changed)
        self._pods.listen(self._note_cilium)
        self._labelled.listen(self._namespace_changed)
        self._pods.caches[None].listen(pods.changed)
        self.services.listen(lambda key: self._allowances.reconsider(key[0]))

    def _config_map_changed(self, key: Key) -> None:
        """Queue every namespace's allowances when the blocks change, which they name."""
        if key[1] == ranges_name(self.settings.peering.name):
            self._allowances.reconsider()

    def settings_changed(self) -> None:
        """Queue a rebuild of each namespace that the new settings serve differently."""
        before, self._served = self._served, _served(self.settings)
        if self._served.keys() - before.keys():
            self.slices.relist()
        for namespace in before.keys() | self._served.keys():
            if before.get(namespace) != self._served.get(namespace):
                self._namespaces.invalidate(namespace)
        if before != self._served:
            self._allowances.reconsider()

    def _trim_slice(self, endpoint_slice: Json) -> Json:
        """Trim a slice. In a namespace that the gateway does not serve, keep only its identity."""
        namespace = endpoint_slice["metadata"]["namespace"]
        if namespace in self._served or namespace == self.settings.namespace:
            return endpoints.trim_slice(endpoint_slice)
        meta = pick(endpoint_slice["metadata"], "namespace", "name", "resourceVersion")
        return {"metadata": meta | {"labels": {}}}

    def _index(self, objects: Objects, index: Callable[[Key, Json | None], None], key: Key) -> None:
        """Pass a changed object to the address index, and ask for a reconcile."""
        index(key, objects.get(key))
        self.parts.changed()

    def _changed(self, key: Key) -> None:
        """Queue a rebuild of the object's namespace, if it is served."""
        if key[0] in self._served:
            self._namespaces.invalidate(key[0])

    def _note_cilium(self, key: Key) -> None:
        """Record for good that the cluster has Cilium, if this pod is one of its agents.

        Its rules stay in force while an agent is being replaced.
        """
        if not self.has_cilium and (pod := self._pods.get(key)):
            self.has_cilium = "cilium" in pod

    def _namespace_changed(self, key: Key) -> None:
        """Note a namespace's labels. Those of an offloaded one decide which allowances exist."""
        if found := self._labelled.get(key):
            self._namespace_labels[key[1]] = found["metadata"]["labels"]
        else:
            self._namespace_labels.pop(key[1], None)
        if key[1] in self.settings.peering.namespaces:
            self._allowances.reconsider()

    def _report(self, problem: Problem) -> None:
        (self._policy_events if problem.reason == problems.REFUSED else self.events).report(problem)

    def _policies_in(self, name: str) -> list[Policy]:
        """Return a namespace's policies, or a deny-all if they are too large to read or to try."""
        objects, unread = self._policies.read(name)
        policies = spec.parse_all(objects)
        if largest := (unread[-1] if unread else spec.too_large(policies)):
            return spec.deny_all(f"{largest}, one of too many to read,")
        return policies

    def _wanted_allowances(self, name: str) -> dict[str, Json]:
        """Return the allowances that the namespace's policies need. This runs in a thread."""
        settings = self.settings
        objects, unread = self._policies.read(name)
        if unread or settings.options.routed_pod_network:
            return {}
        offloaded = settings.peering.namespaces
        served = bool(self._served.get(name))
        services = self.services.read(name, namespaces.ignores_policies).objects if served else []
        return allowances(
            name,
            spec.parse_all(objects),
            spec.gateway_peer(settings.namespace, settings.peering.name),
            list(filter(None, map(self._namespace_labels.get, offloaded))),
            served=served,
            blocks=[each.seen for each in self.pod_ips.blocks] if self.pod_ips else [],
            waived=any(namespaces.is_exported(settings, *key_of(each)) for each in services),
        )

    def _class_changed(self, _: Key) -> None:
        """Find other peerings' release namespaces from the RuntimeClasses, and reconcile."""
        found = set(filter(None, map(release_namespace_of, self._classes.everything())))
        self._other_releases = found - {self.settings.namespace}
        self.parts.changed()

    def is_stale(self) -> bool:
        """True if any watch cache is out of date."""
        return any(cache.stale for cache in self.caches)

    def is_synced(self) -> bool:
        """True once every watch cache has been listed."""
        return all(cache.synced.is_set() for cache in self.caches)

    def _examine(self, name: str) -> Namespace | None:
        """Build a namespace's table, or return None if it has no policy and nothing to export."""
        policies, settings = self._policies_in(name), self.settings
        if name not in self._served:
            return namespaces.examine(settings, name, [], [], [], policies) if policies else None
        services = self.services.read(name, lambda s: namespaces.is_exported(settings, *key_of(s)))
        slices = self.slices.read(name, lambda s: bool(services.objects) and not settings.owns(s))
        # A finished pod is smaller than a running one, so it would be read in its place.
        pods = self._pods.read(name, lambda pod: not pod["finished"])
        found = namespaces.examine(
            settings, name, services.objects, slices.objects, pods.objects, policies
        )
        found.problems += problems.unread(name, services, {"EndpointSlice": slices, "Pod": pods})
        return found

    def refresh(self, layout: Layout, leading: bool) -> tuple[list[Remote], list[Problem]]:
        """Return the Services that have offloaded endpoints, and the warnings about Services.

        Only the leader finds warnings, and packs the directory of Services for the provider.
        """
        if not leading:
            self._published = None, None, set()
            tables = list(self._namespaces.tables.values())
            return [remote for table in tables for remote in table.remotes], []
        services, remotes, found = self._access.carried()
        conf = self.parts.resolv_conf
        directory = Directory(conf.domain, conf.nameservers[0], self._api_servers(), services)
        if pod_ips := self.pod_ips:
            blocks = {"blocks": pod_ips.own_blocks, "aliases": pod_ips.as_aliases()}
            directory = msgspec.structs.replace(directory, **blocks)
        if directory != self._published[0]:
            packed, left_out = shares.pack_what_fits(directory)
            self._published = directory, packed.encode(), left_out
        return remotes, [*found, *map(shares.too_large, self._published[2])]

    def _api_servers(self) -> list[str]:
        """Return the consumer's API server URLs, from the EndpointSlice default/kubernetes."""
        try:
            return servers_in(self.slices.get(API_SERVICE) or {})[:MAX_SERVERS]
        except (KeyError, IndexError):  # Whoever may write slices in `default` can edit this one.
            return []

    def _api_addresses(self) -> list[str]:
        return all_canonical(split_url(each)[0] for each in self._api_servers())

    def lead(self, leading: bool) -> list[Json]:
        """Publish the directory over the link, or withdraw it if not leading.

        With --pod-ips, return the ConfigMap of the blocks.
        """
        self._allowances.lead(leading)
        document = self._published[1] if leading else None
        if document != self.parts.links.document:
            self.parts.links.publish(document)
        return self.pod_ips.config_map() if leading and self.pod_ips else []

    def admit(self, source: str, target: str) -> str | None:
        """Name the client at `source`. Raises Refused if NetworkPolicies keep it from `target`."""
        return self._access.admit(source, target)

    def resolve(self, target: str, protocol: str, client: str) -> Sequence[tuple[str, int]]:
        """Return the consumer's addresses to dial for the provider's `target`, or raise Refused."""
        return self._access.resolve(target, protocol, client)

    def locate(self, target: str) -> Sequence[tuple[str, int]] | None:
        """Return the addresses that the gateway may try for `target`, or None if there are none."""
        try:
            asked = parse_target(target, "TCP")
        except Refused:
            return None
        namespace = self._namespaces.tables.get(asked.namespace)
        backends = namespace.backends.get(asked.service) if namespace else None
        return [
            (address, port)
            for address, port in (backends.addresses(asked) if backends else ())
            if self._access.may_dial(asked[:2], address, "TCP", port)
        ] or None

    def servers(self) -> list[str]:
        """Return no URLs: the consumer's gateway learns none of the provider's API servers."""
        return []

    async def probe(self) -> list[ProbeStep]:
        """Ask the provider's gateway to dial a ready offloaded pod and the consumer's API."""
        candidates = (
            Target.of(service, endpoint, port)
            for namespace in self._namespaces.tables.values()
            for service, _ in namespace.remotes
            for endpoint in service.endpoints
            for port in endpoint.carried
            if endpoint.ready and port.protocol == "TCP"
        )
        try:
            target = next(candidates, None) or (self.pod_ips and self.pod_ips.any_target())
            answer = await self.parts.links.ask(str(target or "").encode())
            steps = msgspec.json.decode(answer, type=list[ProbeStep])
        except (VkError, ValueError, RecursionError) as error:
            return [ProbeStep("link", False, f"the provider's gateway does not answer: {error}")]
        steps += await probe.blocked_ports(self.parts.replicas.heard(), "consumer")
        return steps + (await pod_ip_steps(self.pod_ips) if self.pod_ips else [])

    async def run(self) -> None:
        """Keep the gateway's allowances until cancelled."""
        await self._allowances.controller.run()
