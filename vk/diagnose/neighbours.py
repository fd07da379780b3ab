"""Warnings about how a vk node disturbs other controllers, for `vk doctor`. Pure functions."""

from collections.abc import Mapping, Sequence

from vk.diagnose.findings import Finding
from vk.kube.resources import Json, Resource
from vk.kube.status import condition
from vk.liqo.nodes import is_vk_node
from vk.peering import remedies
from vk.peering.labels import ZONE_LABEL
from vk.peering.layout import annotations_of, full_name, labels_of

PLANS = Resource("upgrade.cattle.io/v1", "Plan", "plans")  # Of system-upgrade-controller.

_TOPOLOGY_ANNOTATIONS = (
    "service.kubernetes.io/topology-mode",
    "service.kubernetes.io/topology-aware-hints",
)
# The EndpointSlice controller leaves these nodes out when it sums the CPU of each zone.
_SERVER_LABELS = {"node-role.kubernetes.io/control-plane", "node-role.kubernetes.io/master"}


def upgrade_plans(node: Json, plans: Sequence[Json], installed: bool) -> list[Finding]:
    """Return a warning for each Plan that would pick the node, now or for its next version."""
    found, labels = [], labels_of(node)
    for plan in plans:
        key = f"plan.upgrade.cattle.io/{plan['metadata']['name']}"
        selector = (plan.get("spec") or {}).get("nodeSelector")  # Without one, it picks no node.
        if selector is not None and _selects(selector, labels) and labels.get(key) != "disabled":
            detail = (
                f"the upgrade plan {full_name(plan)} would pick this node, and wait for ever "
                "instead of upgrading the real ones"
            )
            remedy = _add_label(node["metadata"]["name"], installed, f"{key}=disabled")
            found.append(Finding("upgrade", detail, f"{remedy}."))
    return found


def zones_without_hints(node: Json, nodes: Sequence[Json]) -> list[str]:
    """Return the real nodes' zones, if this node's lack of one turns off topology-aware routing."""
    if labels_of(node).get(ZONE_LABEL) or not _counts_for_zones(node):
        return []
    real = [each for each in nodes if _counts_for_zones(each) and not is_vk_node(each)]
    zones = {labels_of(each).get(ZONE_LABEL, "") for each in real}
    # With a single zone, or a real node that has none, it is off anyway.
    return sorted(zones) if len(zones) > 1 and "" not in zones else []


def topology(
    name: str, zones: Sequence[str], services: Sequence[Json], installed: bool
) -> list[Finding]:
    """Return a warning that the node has no zone, if a Service wants topology-aware routing."""
    asking = [
        full_name(service)
        for service in services
        if any(annotations_of(service).get(k, "").lower() == "auto" for k in _TOPOLOGY_ANNOTATIONS)
    ]
    if not asking:
        return []
    detail = f"the node has no zone, which turns off topology-aware routing, as for {asking[0]}"
    remedy = _add_label(name, installed, f"{ZONE_LABEL}={zones[0]}")
    return [Finding("topology", detail, f"{remedy}. The node's CPU then counts for that zone.")]


def _add_label(name: str, installed: bool, label: str) -> str:
    """Return the remedy that tells the user to add a --node-label."""
    return remedies.add_flags(name, f"--node-label {label}", "nodeLabels", installed=installed)


def _counts_for_zones(node: Json) -> bool:
    """Whether topology-aware routing counts the node: it is Ready and not a control-plane node."""
    ready = condition(node, "Ready").get("status") == "True"
    return ready and not _SERVER_LABELS & labels_of(node).keys()


def _selects(selector: Json, labels: Mapping[str, str]) -> bool:
    """Whether a label selector, with matchLabels and matchExpressions, matches the labels."""

    def holds(term: Json) -> bool:
        present = term.get("key") in labels
        listed = present and labels[term["key"]] in (term.get("values") or [])
        results = {
            "In": listed,
            "NotIn": not listed,
            "Exists": present,
            "DoesNotExist": not present,
        }
        return results.get(term.get("operator", ""), False)

    equal = (selector.get("matchLabels") or {}).items() <= labels.items()
    return equal and all(map(holds, selector.get("matchExpressions") or []))
