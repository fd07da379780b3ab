"""The consumer's gateway: it tells the provider what may be reached, and holds it to that."""

import json
from collections.abc import Sequence

from vk.copies.warnings import Warnings
from vk.errors import VkError
from vk.gateway import endpoints, namespaces, shares
from vk.gateway.directory import Directory, Service, Target
from vk.gateway.namespaces import Namespace
from vk.gateway.objects import Objects, metadata
from vk.gateway.policies import NETWORK_POLICIES
from vk.gateway.relay import Refused
from vk.gateway.side import GATEWAY_CLIENT, Parts, Side, parse_target
from vk.gateway.slices import Layout, Remote
from vk.kube.cache import Key
from vk.kube.resources import ENDPOINT_SLICES, PODS, SERVICES, Json
from vk.network import API_SERVICE, IGNORE_POLICY_ANNOTATION, ProbeStep
from vk.supervisors.discovery import servers_in
from vk.typed_json import from_json

_EGRESS = "{} limits the egress of a client of this Service"
_INGRESS = "{} limits ingress to pods of this Service"


def _trim_policy(policy: Json) -> Json:
    return {"metadata": metadata(policy), "spec": policy["spec"]}


class ConsumerSide(Side):
    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        api, settings = parts.api, parts.settings
        self.services = Objects(api, SERVICES, [None], endpoints.trim_service)
        self.slices = Objects(api, ENDPOINT_SLICES, [None], endpoints.trim_slice)
        # Any pod may be a client, and any namespace may have a policy that limits it.
        self._pods = Objects(api, PODS, [None], endpoints.trim_pod)
        self._policies = Objects(api, NETWORK_POLICIES, [None], _trim_policy)
        kinds = (self.services, self.slices, self._pods, self._policies)
        self.caches = [cache for each in kinds for cache in each.caches.values()]
        exposed = (item.partition("/")[0] for item in settings.options.expose)
        self._with_services = {*settings.peering.namespaces, *exposed, API_SERVICE[0]}
        self._warnings = Warnings(api, settings.peering.name)
        self._namespaces: dict[str, Namespace] = {}
        self._egress_by_address: dict[str, str] = {}
        self._ingress: dict[str, str] = {}
        self._outdated: set[str] = set()
        self._published: Directory | None = None
        for each in kinds:
            each.listen(self._changed)

    def _changed(self, key: Key) -> None:
        self._outdated.add(key[0])
        self.parts.changed()

    def is_synced(self) -> bool:
        return all(cache.synced.is_set() for cache in self.caches)

    def refresh(self, layout: Layout) -> None:
        while self._outdated:
            name = self._outdated.pop()
            policies = self._policies.in_namespace(name)
            if not policies and name not in self._with_services:
                self._namespaces.pop(name, None)
                continue
            services = [
                each
                for each in self.services.in_namespace(name)
                if namespaces.is_exported(self.settings, name, each["metadata"]["name"])
            ]
            slices = self.slices.in_namespace(name) if services else []
            pods = self._pods.in_namespace(name)
            self._namespaces[name] = namespaces.examine(
                self.settings, services, slices, pods, policies
            )
        self._egress_by_address, self._ingress = {}, {}
        for each in self._namespaces.values():
            self._egress_by_address |= each.egress_by_address
            self._ingress |= each.ingress

    def remotes(self) -> list[Remote]:
        remotes = [remote for each in self._namespaces.values() for remote in each.remotes]
        left_out = self._excess([remote.service for remote in remotes])
        return [each for each in remotes if each.service.key not in left_out]

    def _excess(self, services: list[Service]) -> set[Key]:
        self._warn_of_size(left_out := shares.too_many(services))
        return left_out

    def _warn_of_size(self, left_out: set[Key]) -> None:
        message = (
            f"The gateways carry {shares.MAX_PORTS} ports of endpoints, {shares.MAX_ADDRESSES} "
            "members of headless Services and 1 MB of their descriptions. This Service is among "
            "the largest, and is not carried between the clusters until there is room."
        )
        for service in filter(None, map(self.services.get, left_out)):
            self._warnings.warn(service, "TooManyEndpoints", message, SERVICES)

    def lead(self, leading: bool) -> list[Json]:
        directory = self._directory() if leading else None
        if directory != self._published:
            self._published = directory
            packed, left_out = shares.pack_what_fits(directory) if directory else ("", set())
            self._warn_of_size(left_out)
            self.parts.links.publish(packed.encode() or None)
        for namespace in self._namespaces.values() if leading else ():
            for service, policy in namespace.isolated:
                self._warn(service, _INGRESS.format(policy))
        return []

    def _directory(self) -> Directory:
        conf = self.parts.resolv_conf
        services = [s for _, each in sorted(self._namespaces.items()) for s in each.exported]
        left_out = self._excess(services)
        services = [each for each in services if each.key not in left_out]
        servers = servers_in(self.slices.get(API_SERVICE) or {})
        return Directory(conf.domain, conf.nameservers[0], servers, services)

    def admit(self, source: str, target: str) -> str:
        if policy := self._egress_by_address.get(source):
            self._refuse(Target.parse(target), _EGRESS.format(policy))
        # The pod's slice has gone, but its port stays open through its quarantine.
        if self._ingress and (policy := self._ingress.get(Target.parse(target).endpoint)):
            self._refuse(Target.parse(target), _INGRESS.format(policy))
        return ""

    def resolve(self, target: str, protocol: str, client: str) -> Sequence[tuple[str, int]]:
        asked = parse_target(target, protocol)
        namespace = self._namespaces.get(asked.namespace)
        backends = namespace.backends.get(asked.service) if namespace else None
        if not backends or not (addresses := backends.addresses(asked)):
            raise Refused("UnknownTarget")
        if client != GATEWAY_CLIENT or asked[:2] != API_SERVICE:
            name, _, pod = client.partition("/")
            if name not in self.settings.peering.namespaces or name not in self._namespaces:
                raise Refused("UnknownClient")
            home = self._namespaces[name]
            if policy := home.egress.get(pod, home.egress_if_unknown):
                self._refuse(asked, _EGRESS.format(policy))
        # A hand-made endpoint may have the address of another namespace's pod.
        if policy := next(filter(None, (self._ingress.get(each) for each, _ in addresses)), None):
            self._refuse(asked, _INGRESS.format(policy))
        return addresses

    def _refuse(self, target: Target, cause: str) -> None:
        """Raises Refused, unless the Service accepts that policies are not applied."""
        service = self.services.get((target.namespace, target.service))
        if not namespaces.ignores_policies(service):
            if service:
                self._warn(service, cause)
            raise Refused("IsolatedByNetworkPolicy")

    def _warn(self, service: Json, cause: str) -> None:
        message = (
            f"The NetworkPolicy {cause}. It would see only vk's gateway, so that traffic is not "
            f"carried between the clusters. To carry it unchecked, annotate the Service "
            f"{IGNORE_POLICY_ANNOTATION}=true."
        )
        self._warnings.warn(service, "IsolatedByNetworkPolicy", message, SERVICES)

    def servers(self) -> list[str]:
        return []

    async def probe(self) -> list[ProbeStep]:
        """The provider's gateway does the dialling, of a ready pod and of the consumer's API."""
        candidates = (
            Target.of(service, endpoint, port)
            for service, _ in self.remotes()
            for endpoint in service.endpoints
            for port in endpoint.carried
            if endpoint.ready and port.protocol == "TCP"
        )
        try:
            answer = await self.parts.links.ask(str(next(candidates, "")).encode())
            return from_json(list[ProbeStep], json.loads(answer))
        except (VkError, ValueError, TypeError) as error:
            return [ProbeStep("link", False, f"the provider's gateway does not answer: {error}")]

    async def run(self) -> None:
        await self._warnings.run()
