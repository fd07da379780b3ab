"""Who may use the consumer's gateway, and where it may connect. Nothing here does I/O.

A tenant can write any address into a slice, and any `targetRef` or label beside it. The gateway
would dial that address as itself, past the policies that keep the tenant out. So only the address
counts, and it is judged again for each connection, as it may have passed to another pod.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import msgspec

from vk.gateway import endpoints, problems, shares
from vk.gateway.addresses import Addresses, is_special
from vk.gateway.directory import Endpoint, Service, Target, endpoint_name
from vk.gateway.namespaces import Namespace
from vk.gateway.problems import Problem
from vk.gateway.settings import Settings
from vk.gateway.side import GATEWAY_CLIENT, parse_target
from vk.gateway.slices import Remote
from vk.kube.cache import Key
from vk.link.relay import Refused
from vk.peering.network import API_SERVICE

_OWN = "its address is the gateway's own, or one that only means a host itself or its link"
_SERVICE = (
    "its address and port are a Service's, so the gateway cannot tell which pod it would reach. "
    "List the pods, or use a Service of type ExternalName"
)
_UNKNOWN_POD = "its address is in a node's range for pods, and no running pod reports it"


@dataclass(frozen=True)
class Access:
    """Judges each connection through the consumer's gateway, and what it may offer."""

    settings: Settings
    addresses: Addresses
    namespaces: Mapping[str, Namespace]  # Only those with policies or exported Services.
    own_addresses: Callable[[], Collection[str]]  # Of the gateway's replicas.
    # The namespaces of other peerings' releases. Their gateways give headless members ClusterIPs,
    # and apply the policies themselves.
    other_releases: Callable[[], Collection[str]]
    report: Callable[[Problem], None]

    def admit(self, source: str, target: str) -> str:
        """Return the name of a client in the consumer that connects to an offloaded pod.

        Raises Refused if a NetworkPolicy isolates the client or the pod.
        """
        asked, pods = Target.parse(target), self.addresses.pods_at(source)
        for pod in pods:
            if home := self.namespaces.get(pod.namespace):
                policy = home.egress.of_endpoint(endpoint_name(pod.uid))
                self._refuse(self._isolated(asked[:2], pod.namespace, policy, client=True))
        # An isolated pod has no slice, but its port stays open through its quarantine.
        if home := self.namespaces.get(asked.namespace):
            policy = home.ingress.of_endpoint(asked.endpoint)
            if problem := self._isolated(asked[:2], asked.namespace, policy):
                raise Refused(problem.reason)
        if not pods:
            return f"/{endpoint_name(source)}"
        # The provider is told no name that it does not know already.
        namespace, uid = pods[-1]
        offloaded = namespace in self.settings.peering.namespaces
        return f"{namespace if offloaded else endpoint_name(namespace)}/{endpoint_name(uid)}"

    def resolve(self, target: str, protocol: str, client: str) -> Sequence[tuple[str, int]]:
        """Return the addresses that an offloaded pod may dial for this target.

        Raises Refused if the target or the client is unknown, a NetworkPolicy isolates the client,
        or none of the addresses may be dialled.
        """
        asked = parse_target(target, protocol)
        namespace = self.namespaces.get(asked.namespace)
        backends = namespace.backends.get(asked.service) if namespace else None
        if not backends or not (addresses := backends.addresses(asked)):
            raise Refused("UnknownTarget")
        if client != GATEWAY_CLIENT or asked[:2] != API_SERVICE:
            name, _, pod = client.partition("/")
            if name not in self.settings.peering.namespaces or name not in self.namespaces:
                raise Refused("UnknownClient")
            policy = self.namespaces[name].egress.of_name(pod)
            self._refuse(self._isolated(asked[:2], name, policy, client=True))
        judged = {each: self._obstacle(asked[:2], each[0], protocol, each[1]) for each in addresses}
        if not (allowed := [each for each, problem in judged.items() if not problem]):
            self._refuse(judged[addresses[0]])
        return allowed

    def carried(self) -> tuple[list[Service], list[Remote], list[Problem]]:
        """Return the Services to export, the Services with offloaded pods, and the problems.

        The problems say what was left out. This may run in another thread.
        """
        services, remotes, found = [], [], []
        for _, namespace in sorted(dict(self.namespaces).items()):
            remotes += namespace.remotes
            found += namespace.problems
            for service, more in map(self._for_provider, namespace.exported):
                services.append(service)
                found += more
        uncopied = {each.key for each in services if not self.settings.is_copied(each.key)}
        no_export = shares.too_many(services, uncopied)
        no_remote = shares.too_many([each.service for each in remotes])
        return (
            [each for each in services if each.key not in no_export],
            [each for each in remotes if each.service.key not in no_remote],
            [*found, *map(shares.too_large, sorted(no_export | no_remote))],
        )

    def _for_provider(self, service: Service) -> tuple[Service, list[Problem]]:
        """Return the Service with only the endpoints that may be dialled, and the problems."""
        judged = [(each, self._endpoint_obstacle(service.key, each)) for each in service.endpoints]
        kept = [endpoint for endpoint, problem in judged if not problem]
        # A controller's slice lists a pod for a moment after it has gone.
        found = {
            p for each, p in judged if p and not (p.reason == problems.NO_POD and each.target_ref)
        }
        return endpoints.for_provider(msgspec.structs.replace(service, endpoints=kept)), sorted(
            found
        )

    def _endpoint_obstacle(self, service: Key, endpoint: Endpoint) -> Problem | None:
        """Return why none of the endpoint's addresses and ports may be dialled, or None."""
        problem = None
        for address in endpoint.addresses:
            for port in endpoint.carried:
                if not (problem := self._obstacle(service, address, port.protocol, port.port)):
                    return None
        return problem

    def _obstacle(self, service: Key, address: str, protocol: str, port: int) -> Problem | None:
        """Return why the gateway may not dial this address and port for the Service, or None."""
        if is_special(address) or address in self.own_addresses():
            return problems.endpoint_not_carried(service, _OWN)
        found = self.addresses.behind(address, protocol, port)
        if found.service_namespace and found.service_namespace not in self.other_releases():
            return problems.endpoint_not_carried(service, _SERVICE)
        if found.unknown_pod:
            return problems.endpoint_not_carried(service, _UNKNOWN_POD, problems.NO_POD)
        for pod in found.pods:
            home = self.namespaces.get(pod.namespace)
            policy = home.ingress.of_endpoint(endpoint_name(pod.uid)) if home else None
            if problem := self._isolated(service, pod.namespace, policy):
                return problem
        return None

    def _isolated(
        self, service: Key, namespace: str, policy: str | None, *, client: bool = False
    ) -> Problem | None:
        """Return the problem with a pod of `namespace` that `policy` isolates.

        None if there is no policy, or the Service's annotation waives it.
        """
        if not policy:
            return None
        # The API's Service is the cluster's own, so its annotation speaks for every client.
        may_waive = namespace == service[0] or (client and service == API_SERVICE)
        home = self.namespaces.get(service[0])
        if may_waive and home and service[1] in home.ignoring:
            return None
        return problems.isolated(service, policy if may_waive else None, client=client)

    def _refuse(self, problem: Problem | None) -> None:
        """Report `problem` and raise Refused, unless `problem` is None."""
        if problem:
            if problem.reason != problems.NO_POD:  # Every pod that stops causes that for a moment.
                self.report(problem)
            raise Refused(problem.reason)
