"""What the consumer's gateway carries for one of the consumer's namespaces. Pure functions."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from vk.copies import marks
from vk.gateway import endpoints
from vk.gateway.directory import Endpoint, Service, endpoint_name
from vk.gateway.endpoints import Backends
from vk.gateway.policies import isolating
from vk.gateway.settings import Settings
from vk.gateway.slices import Remote
from vk.kube.resources import Json
from vk.network import API_SERVICE, IGNORE_POLICY_ANNOTATION, SERVICE_LABEL
from vk.reflect.label_index import LabelIndex


@dataclass
class Namespace:
    exported: list[Service] = field(default_factory=list)  # As the provider is told of them.
    backends: dict[str, Backends] = field(default_factory=dict)  # By exported Service.
    remotes: list[Remote] = field(default_factory=list)
    isolated: list[tuple[Json, str]] = field(default_factory=list)  # Services, with the policy.
    # The policy that limits each pod's egress, by the pod's name and by its address.
    egress: dict[str, str | None] = field(default_factory=dict)
    egress_by_address: dict[str, str] = field(default_factory=dict)
    egress_if_unknown: str | None = None
    # The policy that limits a pod's ingress, by its name as an endpoint and by its address.
    ingress: dict[str, str] = field(default_factory=dict)


def is_exported(settings: Settings, namespace: str, name: str) -> bool:
    exposed = not {namespace, f"{namespace}/{name}"}.isdisjoint(settings.options.expose)
    return exposed or namespace in settings.peering.namespaces or (namespace, name) == API_SERVICE


def ignores_policies(service: Json | None) -> bool:
    return bool(service and marks.annotation(service, IGNORE_POLICY_ANNOTATION) == "true")


def examine(
    settings: Settings,
    services: Iterable[Json],
    slices: Iterable[Json],
    pods: list[Json],
    policies: list[Json],
) -> Namespace:
    """From the trimmed objects of one namespace. `services` are those that are exported."""
    found = Namespace(egress_if_unknown=isolating(policies, None, "Egress"))
    by_name = {pod["metadata"]["name"]: pod for pod in pods}
    for name, pod in by_name.items() if found.egress_if_unknown else ():
        if policy := found.egress.setdefault(name, isolating(policies, pod, "Egress")):
            found.egress_by_address |= dict.fromkeys(pod["addresses"], policy)
    for pod in pods if policies else ():
        if policy := isolating(policies, pod, "Ingress"):
            names = endpoint_name(pod["metadata"]["uid"]), *pod["addresses"]
            found.ingress |= dict.fromkeys(names, policy)
    slices_of: dict[str, list[Json]] = {}
    for each in slices:
        if not settings.owns(each):
            slices_of.setdefault(each["metadata"]["labels"].get(SERVICE_LABEL, ""), []).append(each)
    node, routed = settings.peering.name, settings.options.routed_pod_network
    offloaded = LabelIndex()
    for name, pod in by_name.items():
        if pod.get("nodeName") == node and pod["offloaded"] and not routed:
            offloaded.set(("", name), pod["metadata"]["labels"])

    def pod_of(endpoint: Endpoint) -> Json | None:
        return by_name.get(endpoint.target_ref["name"]) if endpoint.target_ref else None

    def allowed(service: Json, candidates: Iterable[Endpoint]) -> list[Endpoint]:
        kept = []
        for endpoint in candidates:
            checked = not endpoint.routed and not ignores_policies(service)
            # A hand-made endpoint may name a pod by its address alone.
            pod = pod_of(endpoint) or _at(pods, endpoint.addresses) if policies else None
            is_pod = pod or endpoint.target_ref
            if checked and is_pod and (policy := isolating(policies, pod, "Ingress")):
                found.isolated += [(service, policy)] if pod else []
            else:
                kept.append(endpoint)
        return kept

    for service in services:
        namespace, name = service["metadata"]["namespace"], service["metadata"]["name"]
        listed = endpoints.in_slices(service, slices_of.get(name, []), by_name, routed=routed)
        # With routes, the slices list offloaded pods too, which the Service's copy selects.
        local = [each for each in listed if (pod_of(each) or {}).get("nodeName") != node]
        described = endpoints.describe(service, allowed(service, local))
        found.exported.append(endpoints.for_provider(described))
        found.backends[name] = Backends(described)
        if namespace in settings.peering.namespaces and not described.external_name:
            selected = sorted(offloaded.selected_by("", service["spec"].get("selector") or {}))
            remote = [endpoints.of_offloaded_pod(service, by_name[pod]) for _, pod in selected]
            if remote := allowed(service, remote):
                found.remotes.append(Remote(endpoints.describe(service, remote), service))
    return found


def _at(pods: list[Json], addresses: list[str]) -> Json | None:
    return next((pod for pod in pods if not set(addresses).isdisjoint(pod["addresses"])), None)
