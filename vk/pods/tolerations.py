"""Which pods stay bound to the node through an outage of any length. Pure functions.

Kubernetes evicts a pod five minutes after its node has become unreachable or not ready. The copy
in the provider runs on, so the pod's replacement would do the same work again.
"""

from collections.abc import Collection

from vk.copies.references import mounted_volumes
from vk.kube.resources import Json
from vk.peering.labels import HOSTNAME_LABEL
from vk.peering.names import NODE_LABEL, PEERING_LABEL
from vk.peering.placement import tolerates

_OUTAGES = [
    {"key": f"node.kubernetes.io/{name}", "effect": "NoExecute"}
    for name in ("not-ready", "unreachable")
]
# What the admission plugin DefaultTolerationSeconds adds, unless the API server's flags change it.
USUAL_DEFAULTS = [taint | {"operator": "Exists", "tolerationSeconds": 300} for taint in _OUTAGES]


def is_pinned(spec: Json, name: str, node_labels: Collection[str] = ()) -> bool:
    """Whether a pod that has a copy could be scheduled nowhere but on the node `name`.

    The RuntimeClass and `--place always` both show as a node selector. `node_labels` are the keys
    of --node-label, which are taken to be this node's alone, apart from its zone and region.
    """
    own = {key for key in node_labels if not key.startswith(("topology.", "failure-domain."))}

    def pins(key: str, operator: str, values: list[str]) -> bool:
        if operator == "Exists":
            return key in (NODE_LABEL, PEERING_LABEL) or key in own
        if operator != "In" or len(set(values)) != 1:
            return False
        if key in (NODE_LABEL, PEERING_LABEL, HOSTNAME_LABEL, "metadata.name"):
            return values[0] == name
        return key in own or (key, values[0]) == ("type", "virtual-kubelet")

    def term_pins(term: Json) -> bool:
        required = [*(term.get("matchExpressions") or []), *(term.get("matchFields") or [])]
        # The scheduler lets an empty term match no node.
        return not required or any(
            pins(each["key"], each["operator"], each.get("values") or []) for each in required
        )

    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    terms = required.get("nodeSelectorTerms") or []
    return (
        any(pins(key, "In", [value]) for key, value in (spec.get("nodeSelector") or {}).items())
        or (bool(terms) and all(map(term_pins, terms)))
        or _mounts_a_claim(spec)
    )


def _mounts_a_claim(spec: Json) -> bool:
    """Whether the pod mounts a claim. It has a copy, so the claim's volume is one of vk's."""
    mounted = mounted_volumes(spec)
    return any(
        volume["name"] in mounted and ("persistentVolumeClaim" in volume or "ephemeral" in volume)
        for volume in spec.get("volumes") or []
    )


def stays_bound(pod: Json) -> bool:
    """Whether the pod already tolerates an outage of any length."""
    present = pod["spec"].get("tolerations") or []
    return without_time_limits(present) == present


def without_time_limits(tolerations: list[Json]) -> list[Json]:
    """Return the tolerations with no time limit on an outage, whoever has set one."""
    return _lifted(tolerations, tolerations)


def without_default_limits(
    tolerations: list[Json], defaults: list[Json], *, authored: bool
) -> list[Json]:
    """Return the tolerations without the time limits that admission gave, keeping the pod's own.

    `defaults` are what admission gives a pod that has none. It appends them, so if the pod's
    author wrote any toleration (`authored`), the first is the author's, even if it looks the same.
    """
    if authored and tolerations and tolerations[0] in defaults:
        return tolerations
    return _lifted(tolerations, defaults)


def _lifted(tolerations: list[Json], liftable: list[Json]) -> list[Json]:
    """Return `tolerations` with the time limit removed from the `liftable` ones for outages.

    The first toleration that matches a taint decides, so each keeps its position. An outage taint
    that nothing tolerates gets a new toleration.
    """
    result = [dict(toleration) for toleration in tolerations]
    for taint in _OUTAGES:
        matching = [toleration for toleration in result if tolerates(toleration, taint)]
        for toleration in matching:
            if toleration in liftable:
                toleration.pop("tolerationSeconds", None)
        if not matching:
            result.append(taint | {"operator": "Exists"})
    return result
