"""What the consumer's gateway could carry for one of the consumer's namespaces. Pure functions.

Whether an endpoint's address may be dialled depends on other namespaces too: see `access`.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from vk.copies import marks
from vk.gateway import endpoints, problems, shares
from vk.gateway.directory import Endpoint, Service, flaw
from vk.gateway.dns import MAX_RECORDS
from vk.gateway.endpoints import Backends
from vk.gateway.problems import Problem
from vk.gateway.settings import Settings
from vk.gateway.slices import Remote
from vk.kube.cache import key_of
from vk.kube.label_index import LabelIndex
from vk.kube.resources import Json
from vk.peering.network import API_SERVICE, IGNORE_POLICY_ANNOTATION, SERVICE_LABEL
from vk.policies.rule import Judge
from vk.policies.spec import Policy


@dataclass
class Namespace:
    """One consumer namespace's table: its policies, and its Services' endpoints."""

    ingress: Judge
    egress: Judge
    exported: list[Service] = field(default_factory=list)  # With their endpoints in the consumer.
    backends: dict[str, Backends] = field(default_factory=dict)  # By exported Service.
    remotes: list[Remote] = field(default_factory=list)
    ignoring: set[str] = field(default_factory=set)  # Services that waive NetworkPolicies.
    # With --pod-ips: which of those leads to an offloaded endpoint's name, port and protocol.
    waived: dict[tuple[str, int, str], str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def is_exported(settings: Settings, namespace: str, name: str) -> bool:
    """True if offloaded pods may use the Service: it is offloaded, exposed or the API's."""
    exposed = not {namespace, f"{namespace}/{name}"}.isdisjoint(settings.options.expose)
    return exposed or namespace in settings.peering.namespaces or (namespace, name) == API_SERVICE


def ignores_policies(service: Json) -> bool:
    return marks.annotation(service, IGNORE_POLICY_ANNOTATION) == "true"


def examine(
    settings: Settings,
    name: str,
    services: Iterable[Json],
    slices: Iterable[Json],
    pods: list[Json],
    policies: list[Policy],
) -> Namespace:
    """Build one namespace's table from its trimmed objects. `services` are the exported ones.

    A Service that is too large, or that cannot be handled, becomes a problem and is left out.
    """
    found = Namespace(Judge(name, policies, "Ingress"), Judge(name, policies, "Egress"))
    sources = _Sources(settings, slices, pods)
    by_key = {key_of(each): each for each in services}
    # Ports times endpoints can be billions, so they are counted before any is made.
    listed, selected = {}, {}
    for key, service in by_key.items():
        if ignores_policies(service):
            found.ignoring.add(key[1])
        try:
            listed[key], selected[key] = sources.costs(service)
        except Exception as error:  # One Service must not cost its namespace the others.
            found.problems.append(problems.unexpected(key, error))
    limit = shares.MAX_PORTS
    no_export, no_remote = shares.largest(listed, limit), shares.largest(selected, limit)
    found.problems += map(shares.too_large, sorted(no_export | no_remote))
    for key in listed:
        service = by_key[key]
        try:
            local = None if key in no_export else sources.local(service)
            remote = [] if key in no_remote else sources.remote(service)
            if settings.options.pod_ips:
                service, remote = _beside_pod_ips(found, service, remote, sources)
            _add(found, service, local, remote)
            causes = map(endpoints.unusable, sources.slices_of(service))
            if cause := next(filter(None, causes), None):
                found.problems.append(problems.endpoint_not_carried(key, cause))
        except Exception as error:
            found.problems.append(problems.unexpected(key, error))
    return found


class _Sources:
    """The slices and the offloaded pods that give a namespace's Services their endpoints."""

    def __init__(self, settings: Settings, slices: Iterable[Json], pods: list[Json]) -> None:
        self._node, self._routed = settings.peering.name, settings.options.routed_pod_network
        self._pods = {pod["metadata"]["name"]: pod for pod in pods}
        self._slices: dict[str, list[Json]] = {}
        for each in slices:
            if not settings.owns(each):
                name = each["metadata"]["labels"].get(SERVICE_LABEL, "")
                self._slices.setdefault(name, []).append(each)
        self._offloaded = LabelIndex()
        for pod in () if self._routed else pods:
            here = pod["metadata"]["namespace"] in settings.peering.namespaces
            if here and pod.get("nodeName") == self._node and pod["offloaded"]:
                self._offloaded.set(("", pod["metadata"]["name"]), pod["metadata"]["labels"])

    def slices_of(self, service: Json) -> list[Json]:
        """Return the EndpointSlices that count for the Service. An ExternalName has none."""
        if service["spec"]["type"] == "ExternalName":
            return []
        slices = self._slices.get(service["metadata"]["name"], [])
        if key_of(service) == API_SERVICE:
            # Where the API servers keep their own slice, a tenant of `default` cannot add to it.
            return [each for each in slices if key_of(each) == API_SERVICE] or slices
        return slices

    def costs(self, service: Json) -> tuple[float, float]:
        """Estimate the gateway ports for the Service's local endpoints, and its offloaded pods."""
        listed = shares.listed_cost(
            service, self.slices_of(service), self._pods, routed=self._routed
        )
        return listed, shares.selected_cost(service, self._selected(service))

    def local(self, service: Json) -> list[Endpoint]:
        """Return the Service's endpoints in the consumer."""
        listed = endpoints.in_slices(
            service, self.slices_of(service), self._pods, routed=self._routed
        )
        # Slices list the offloaded pods that have an IP too. A copy with a selector finds those.
        if not self._routed and not service["spec"].get("selector"):
            return [e for e in listed if not self._is_offloaded(e) or self.has_address(e)]
        return [e for e in listed if not self._is_offloaded(e)]

    def _is_offloaded(self, endpoint: Endpoint) -> bool:
        return bool(self._pods.get(_pod_name(endpoint), {}).get("nodeName") == self._node)

    def has_address(self, endpoint: Endpoint) -> bool:
        """True if the endpoint's pod has an IP in its status, and the endpoint lists no other."""
        own = self._pods.get(_pod_name(endpoint), {}).get("addresses") or []
        return bool(own) and set(endpoint.addresses) <= set(own)

    def remote(self, service: Json) -> list[Endpoint]:
        """Return an endpoint for each offloaded pod that the Service selects."""
        pods = sorted(self._selected(service), key=key_of)
        return [endpoints.of_offloaded_pod(service, pod) for pod in pods]

    def _selected(self, service: Json) -> Iterator[Json]:
        """Return the offloaded pods that the Service's selector matches."""
        spec = service["spec"]
        selector = {} if spec["type"] == "ExternalName" else spec.get("selector") or {}
        return (self._pods[name] for _, name in self._offloaded.selected_by("", selector))


def _pod_name(endpoint: Endpoint) -> str:
    return (endpoint.target_ref or {}).get("name", "")


def _beside_pod_ips(
    found: Namespace, service: Json, offloaded: list[Endpoint], sources: _Sources
) -> tuple[Json, list[Endpoint]]:
    """Return the Service and those of its offloaded endpoints that Kubernetes does not list itself.

    Those are the IPv6 ones, and the running pods that have yet to get their IP.
    """
    name = service["metadata"]["name"]
    if name in found.ignoring:
        found.waived |= {(e.name, p.port, p.protocol): name for e in offloaded for p in e.carried}
    if "IPv6" in (service["spec"].get("ipFamilies") or []):
        return service | {"spec": service["spec"] | {"ipFamilies": ["IPv6"]}}, offloaded
    return service, [e for e in offloaded if e.serving and not sources.has_address(e)]


def _add(
    found: Namespace, service: Json, local: list[Endpoint] | None, remote: list[Endpoint]
) -> None:
    """Add one Service to `found`. If `local` is None, the Service is not exported."""
    key = key_of(service)
    described = endpoints.describe(service, local or [])
    if cause := flaw(described):
        found.problems.append(problems.service_not_carried(key, cause))
        return
    if local is not None:
        found.backends[key[1]] = Backends(described)
        found.exported.append(described)
    if remote:
        found.remotes.append(Remote(endpoints.describe(service, remote), service))
    members = (max(1, len(each.ports)) for each in (*described.endpoints, *remote))
    if (sum(members) if described.headless else len(described.ports)) > MAX_RECORDS:
        message = (
            f"This Service has more than {MAX_RECORDS} DNS records, and an offloaded pod gets at "
            "most that many in one answer. Ask for one port or one member by its name."
        )
        found.problems.append(Problem(key, problems.TOO_MANY_RECORDS, message))
