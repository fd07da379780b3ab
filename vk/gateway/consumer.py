"""The consumer's gateway: it tells the provider what may be reached, and holds it to that."""

import json
from collections.abc import Sequence

from vk.copies.warnings import Warnings
from vk.errors import VkError
from vk.gateway import endpoints, namespaces, shares
from vk.gateway.directory import MAX_PACKED, Directory, Service, Target, pack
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
        self._egress_by_address = {}
        for each in self._namespaces.values():
            self._egress_by_address |= each.egress_by_address

    def remotes(self) -> list[Remote]:
        remotes = [remote for each in self._namespaces.values() for remote in each.remotes]
        left_out = self._excess([remote.service for remote in remotes])
        return [each for each in remotes if each.service.key not in left_out]

    def _excess(self, services: list[Service]) -> set[Key]:
        left_out = shares.excess(services)
        message = (
            f"The gateways carry {shares.MAX_PORTS} ports of endpoints each way, and this Service "
            "is among the largest. It is not carried between the clusters until there is room."
        )
        for service in filter(None, map(self.services.get, left_out)):
            self._warnings.warn(service, "TooManyEndpoints", message, SERVICES)
        return left_out

    def lead(self, leading: bool) -> list[Json]:
        directory = self._directory() if leading else None
        if directory != self._published:
            self._published, packed = directory, pack(directory).encode() if directory else None
            self.error = None
            if packed and len(packed) > MAX_PACKED:
                self.error = "the Services and endpoints to carry take over 1 MB. Expose fewer."
            else:
                self.parts.links.publish(packed)
        for namespace in self._namespaces.values() if leading else ():
            for service, policy in namespace.isolated:
                self._warn(service, f"{policy} limits ingress to pods of this Service")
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
            self._refuse_client(Target.parse(target), policy)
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
                self._refuse_client(asked, policy)
        return addresses

    def _refuse_client(self, target: Target, policy: str) -> None:
        """Raises Refused, unless the Service accepts that policies are not applied."""
        service = self.services.get((target.namespace, target.service))
        if not namespaces.ignores_policies(service):
            if service:
                self._warn(service, f"{policy} limits the egress of a client of this Service")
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
