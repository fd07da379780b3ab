"""What the webhook adds to a new pod. Pure functions."""

from vk.copies.eligibility import unsupported_kinds
from vk.kube.resources import Json
from vk.node.objects import runtime_class
from vk.peering.names import NODE_LABEL
from vk.peering.placement import Place

_PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
_ON_A_REAL_NODE = {
    "weight": 100,
    "preference": {"matchExpressions": [{"key": NODE_LABEL, "operator": "DoesNotExist"}]},
}
_HOST_NAMESPACES = ("hostNetwork", "hostPID", "hostIPC")


def patch(spec: Json, name: str, place: Place) -> list[Json]:
    """Return the JSON patch for a pod. It only adds, so whatever the pod asks for still holds."""
    selector = spec.get("nodeSelector") or {}
    if NODE_LABEL in selector or (place is Place.OVERFLOW and _needs_a_real_node(spec)):
        return []
    scheduling = runtime_class(name)["scheduling"]
    fields: Json = {
        "tolerations": _add_missing(spec.get("tolerations"), *scheduling["tolerations"])
    }
    if place is Place.ALWAYS:
        fields["nodeSelector"] = selector | scheduling["nodeSelector"]
    else:
        affinity = spec.get("affinity") or {}
        terms = affinity.get("nodeAffinity") or {}
        terms = terms | {_PREFERRED: _add_missing(terms.get(_PREFERRED), _ON_A_REAL_NODE)}
        fields["affinity"] = affinity | {"nodeAffinity": terms}
    return [
        {"op": "add", "path": f"/spec/{field}", "value": value}
        for field, value in fields.items()
        if value != spec.get(field)
    ]


def _needs_a_real_node(spec: Json) -> bool:
    """Whether the pod uses host namespaces, resource claims or a volume that vk may not support.

    Such a pod should wait for a real node, as on the virtual node it could be held for ever. Any
    volume claim counts, since the webhook cannot see the claim's class.
    """
    volumes = spec.get("volumes") or []
    local = any("hostPath" in volume or unsupported_kinds(volume) for volume in volumes)
    return local or any(map(spec.get, (*_HOST_NAMESPACES, "resourceClaims")))


def _add_missing(present: list[Json] | None, *wanted: Json) -> list[Json]:
    """Append the items that `present` lacks. A restored or cloned pod has them already."""
    present = present or []
    return [*present, *(each for each in wanted if each not in present)]
