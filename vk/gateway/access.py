"""Who may use the consumer's gateway, and where it may connect. Nothing here does I/O.

A tenant can write any address into a slice, and any `targetRef` or label beside it. The gateway
would dial that address as itself, past the policies that keep the tenant out. So only the address
counts, and it is judged again for each connection, as it may have passed to another pod.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from vk.gateway import endpoints, problems, shares
from vk.gateway.addresses import Addresses, Pod, is_special
from vk.gateway.directory import Endpoint, Service, Target, endpoint_name
from vk.gateway.namespaces import Namespace
from vk.gateway.pods import Pods
from vk.gateway.problems import Problem
from vk.gateway.settings import Settings
from vk.gateway.side import GATEWAY_CLIENT, parse_target
from vk.gateway.slices import Remote
from vk.kube.cache import Key
from vk.link.relay import Refused
from vk.peering.network import API_SERVICE, GATEWAY_LABEL
from vk.policies.rule import Connection, Denial, End

_OWN = "its address is the gateway's own, or one that only means a host itself or its link"
_SERVICE = (
    "its address and port are a Service's, so the gateway cannot tell which pod it would reach. "
    "List the pods, or use a Service of type ExternalName"
)
_UNKNOWN_POD = "its address is in a node's range for pods, and no running pod reports it"


class _Party(NamedTuple):
    """One end of a connection, before its pod is looked up."""

    namespace: str = ""  # Empty unless it is a pod of this cluster.
    name: str = ""  # Empty if the pod is not known.
    address: str | None = None  # None for an offloaded pod.


_BEHIND_OTHER_GATEWAY = _Party()  # A pod that another peering has offloaded.


@dataclass(frozen=True)
class Access:
    """Judges each connection through the consumer's gateway, and what it may offer."""

    settings: Settings
    addresses: Addresses
    namespaces: Mapping[str, Namespace]  # Only those with policies or exported Services.
    pods: Pods
    namespace_labels: Callable[[str], Mapping[str, str] | None]
    own_addresses: Callable[[], Collection[str]]  # Of the gateway's replicas.
    # The namespaces of other peerings' releases. Their gateways give headless members ClusterIPs,
    # and apply the policies themselves.
    other_releases: Callable[[], Collection[str]]
    report: Callable[[Problem], None]

    def admit(self, source: str, target: str) -> str | None:
        """Return the name of a client in the consumer that connects to an offloaded pod.

        Raises Refused if the NetworkPolicies of either end do not allow the connection. Returns
        None while the answer depends on a pod that has yet to report its address.
        """
        asked, pods = Target.parse(target), self.addresses.clients_at(source)
        server = _Party(asked.namespace, self.pods.name_of(asked.namespace, asked.endpoint))
        for client in _parties(pods, source):
            if denied := self._denial(asked, client, server, asked.port):
                if not pods and self.addresses.starting_at(source):
                    return None
                raise self._refusal(denied)
        for pod in () if pods else self.addresses.starting_at(source):
            if self._denial(asked, _Party(pod.namespace, pod.name, source), server, asked.port):
                return None
        if not pods:
            return f"/{endpoint_name(source)}"
        # The provider is told no name that it does not know already.
        namespace, _, uid = pods[-1]
        offloaded = namespace in self.settings.peering.namespaces
        return f"{namespace if offloaded else endpoint_name(namespace)}/{endpoint_name(uid)}"

    def resolve(self, target: str, protocol: str, client: str) -> Sequence[tuple[str, int]]:
        """Return the addresses that an offloaded pod may dial for this target.

        Raises Refused if the target or the client is unknown, or none of the addresses may be
        dialled for this client.
        """
        asked = parse_target(target, protocol)
        if not (addresses := self._addresses(asked)):
            raise Refused("UnknownTarget")
        name, _, pod = client.partition("/")
        if client == GATEWAY_CLIENT and asked[:2] == API_SERVICE:
            party = _Party()
        elif name in self.settings.peering.namespaces and name in self.namespaces:
            party = _Party(name, pod)
        else:
            raise Refused("UnknownClient")
        judged = {each: self._obstacles(asked, party, *each) for each in addresses}
        if not (allowed := [each for each, found in judged.items() if not found]):
            raise self._refusal(judged[addresses[0]])
        return allowed

    def _addresses(self, asked: Target) -> Sequence[tuple[str, int]]:
        """Return the addresses of a Service's endpoint or of a pod IP, whoever the client is."""
        if not asked.namespace:
            return [(asked.endpoint, asked.port)] if self.is_offered(asked.endpoint) else []
        namespace = self.namespaces.get(asked.namespace)
        backends = namespace.backends.get(asked.service) if namespace else None
        return backends.addresses(asked) if backends else []

    def is_offered(self, address: str) -> bool:
        """Whether this is the IP of a pod in an offloaded or exposed namespace, under --pod-ips."""
        options, pods = self.settings.options, self.addresses.pods_at(address)
        if not options.pod_ips or len(pods) != 1:
            return False
        namespace = pods[0].namespace
        return namespace in self.settings.peering.namespaces or namespace in options.expose

    def may_dial(self, service: Key, address: str, protocol: str, port: int) -> bool:
        """Whether the gateway may dial this address and port for some client of the Service."""
        return isinstance(self._servers(service, address, protocol, port), list)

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
        carried = msgspec.structs.replace(service, endpoints=kept)
        return endpoints.for_provider(carried, self.is_offered), sorted(found)

    def _endpoint_obstacle(self, service: Key, endpoint: Endpoint) -> Problem | None:
        """Return why none of the endpoint's addresses and ports may be dialled, or None."""
        problem = None
        for address in endpoint.addresses:
            for port in endpoint.carried:
                found = self._servers(service, address, port.protocol, port.port)
                if isinstance(found, list):
                    return None
                problem = found
        return problem

    def _servers(
        self, service: Key, address: str, protocol: str, port: int
    ) -> list[_Party] | Problem:
        """Return whom this address and port may lead to, or why the gateway never dials them."""
        if is_special(address) or address in self.own_addresses():
            return problems.endpoint_not_carried(service, _OWN)
        found = self.addresses.behind(address, protocol, port)
        if found.service_namespace:
            if found.service_namespace in self.other_releases():
                return [_BEHIND_OTHER_GATEWAY]
            return problems.endpoint_not_carried(service, _SERVICE)
        if found.unknown_pod:
            return problems.endpoint_not_carried(service, _UNKNOWN_POD, problems.NO_POD)
        return _parties(found.pods, address)

    def _obstacles(self, asked: Target, client: _Party, address: str, port: int) -> list[Problem]:
        """Return why the gateway may not dial this address and port for the client, if so."""
        servers = self._servers(asked[:2], address, asked.protocol, port)
        if not isinstance(servers, list):
            return [servers]
        for server in servers:
            if found := self._denial(asked, client, server, port):
                return found
        return []

    def _denial(self, asked: Target, client: _Party, server: _Party, port: int) -> list[Problem]:
        """Return the warnings if the NetworkPolicies of either end refuse the connection."""
        connection = None
        for party, is_client in ((client, True), (server, False)):
            if not (home := self.namespaces.get(party.namespace)):
                continue
            judge = home.egress if is_client else home.ingress
            if not judge.any_policy or self._is_waived(asked[:2], party.namespace, is_client):
                continue
            connection = connection or self._connection(client, server, asked.protocol, port)
            if denial := judge.denial(connection):
                return _warnings(asked, party.namespace, denial)
        return []

    def _is_waived(self, service: Key, namespace: str, is_client: bool) -> bool:
        """Whether the Service's annotation lifts the policies of an end in `namespace`."""
        # The API's Service is the cluster's own, so its annotation speaks for every client.
        may_waive = namespace == service[0] or (is_client and service == API_SERVICE)
        home = self.namespaces.get(service[0])
        return bool(may_waive and home and service[1] in home.ignoring)

    def _connection(self, client: _Party, server: _Party, protocol: str, port: int) -> Connection:
        """Look up all that policies can ask about a connection."""
        far = self._end(server)
        # A host port, like another gateway's port, is not the one that the pod listens on.
        is_direct = far.address == server.address and server != _BEHIND_OTHER_GATEWAY
        return Connection(self._end(client), far, protocol, port if is_direct else 0)

    def _end(self, party: _Party) -> End:
        """Look up the labels, ports and address of one end of a connection."""
        namespace, name, address = party
        if not namespace:
            return End(address=address, is_pod=address is None)
        pod, of_namespace = self.pods.get((namespace, name)), self.namespace_labels(namespace)
        # The provider says which pod its client is, and must not pass for one on a real node.
        if not pod or (not address and pod.get("nodeName") != self.settings.peering.name):
            return End(None, of_namespace, address)
        labels = pod["metadata"]["labels"]
        if GATEWAY_LABEL in labels and namespace in self.other_releases():
            return End()
        if address and address not in pod["addresses"]:
            address = next(iter(pod["addresses"]), address)
        return End(labels, of_namespace, address, pod["ports"])

    def _refusal(self, found: list[Problem]) -> Refused:
        """Report the problems, and return the error that refuses a connection for the first."""
        for problem in found:
            if problem.reason != problems.NO_POD:  # Every pod that stops causes that for a moment.
                self.report(problem)
        return Refused(found[0].reason)


def _parties(pods: Sequence[Pod], address: str) -> list[_Party]:
    """Return each of the pods at this address or, if there is none, the host that has it."""
    return [_Party(pod.namespace, pod.name, address) for pod in pods] or [_Party(address=address)]


def _warnings(asked: Target, namespace: str, denial: Denial) -> list[Problem]:
    """Return the warnings about a refused connection: for its Service, and for the policy."""
    port = f"{asked.port}/{asked.protocol}"
    return [
        problems.isolated(asked[:2], namespace, denial),
        problems.refused(namespace, denial, asked[:2], port),
    ]
