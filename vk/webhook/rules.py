"""What the webhook adds to a new pod or claim. Pure functions."""

import re

from vk.copies.eligibility import controller_of, unsupported_kinds
from vk.kube.resources import Json
from vk.node.objects import runtime_class
from vk.peering.layout import annotations_of, labels_of
from vk.peering.names import NODE_LABEL
from vk.peering.placement import tolerates
from vk.pods.moving import ON_A_REAL_NODE, PREFERRED, is_movable, prefers_real_nodes
from vk.reflect.volumes.objects import BETA_CLASS

PLACE = "vk/place"  # A user's label. With the value `manual`, a pod or a claim is left alone.
MAY_RETURN = "vk/may-return"  # A label for a descheduler to select.
NOT_OVERFLOWING = "vk/not-overflowing"  # An annotation with the provider's refusal.

_REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
_HOST_NAMESPACES = ("hostNetwork", "hostPID", "hostIPC")
# With any of these, a claim has chosen its storage. webhook.yaml has the same list.
_CHOICES = ("storageClassName", "volumeName", "selector", "dataSource", "dataSourceRef")


def always(pod: Json, name: str, *, volumes: bool) -> list[Json]:
    """Return the JSON patch that sends a pod to the node `name`. It only adds.

    With `volumes`, an ephemeral volume that names no class gets the peering's.
    """
    spec = pod["spec"]
    selector = spec.get("nodeSelector") or {}
    if selector.get(NODE_LABEL, name) != name:
        return []
    fields = {
        "tolerations": _with_tolerations(spec, name),
        "nodeSelector": selector | runtime_class(name)["scheduling"]["nodeSelector"],
    }
    patch = [] if NODE_LABEL in selector else _set(pod, "spec", fields)
    for index, volume in enumerate(spec.get("volumes") or [] if volumes else []):
        template = (volume.get("ephemeral") or {}).get("volumeClaimTemplate")
        if template and _names_no_class(template):
            patch += with_class(name, f"/spec/volumes/{index}/ephemeral/volumeClaimTemplate")
    return patch


def may_overflow(pod: Json) -> bool:
    """Whether the pod is one to try in the provider, as far as its own spec tells.

    A pod that prefers real nodes has been here before: another webhook has changed it since, or it
    is a clone.
    """
    spec = pod["spec"]
    if NODE_LABEL in (spec.get("nodeSelector") or {}):
        return False
    return prefers_real_nodes(pod) or not _needs_a_real_node(spec)


def overflow(pod: Json, name: str) -> list[Json]:
    """Return the JSON patch that lets a pod use the node `name` as a last resort. It only adds."""
    spec = pod["spec"]
    preferred = _add_missing(_node_affinity(spec).get(PREFERRED), ON_A_REAL_NODE)
    fields = {
        "tolerations": _with_tolerations(spec, name),
        "affinity": _with_node_affinity(spec, {PREFERRED: preferred}),
    }
    labels = {"labels": labels_of(pod) | {MAY_RETURN: "true"}} if is_movable(pod) else {}
    return _set(pod, "spec", fields) + _set(pod, "metadata", labels)


def keep_off(pod: Json, name: str, refusal: str) -> list[Json]:
    """Return the JSON patch for a pod that the provider would refuse, which says why.

    The node's taint keeps such a pod off. One that tolerates the taint gets a required affinity.
    """
    spec, taint = pod["spec"], {"key": NODE_LABEL, "value": name, "effect": "NoSchedule"}
    patch = _set(pod, "metadata", {"annotations": annotations_of(pod) | {NOT_OVERFLOWING: refusal}})
    if not any(tolerates(each, taint) for each in spec.get("tolerations") or []):
        return patch
    elsewhere = {"key": NODE_LABEL, "operator": "NotIn", "values": [name]}
    present = (_node_affinity(spec).get(_REQUIRED) or {}).get("nodeSelectorTerms") or [{}]
    terms = [
        term | {"matchExpressions": _add_missing(term.get("matchExpressions"), elsewhere)}
        for term in present
    ]
    affinity = _with_node_affinity(spec, {_REQUIRED: {"nodeSelectorTerms": terms}})
    return patch + _set(pod, "spec", {"affinity": affinity})


def with_class(name: str, claim_path: str = "") -> list[Json]:
    """Return the JSON patch that gives a claim the StorageClass of the peering `name`."""
    return [{"op": "add", "path": f"{claim_path}/spec/storageClassName", "value": name}]


def may_be_of_a_stateful_set(claim: Json) -> bool:
    """Whether the claim's name ends in an ordinal, and no other controller has made it."""
    owner = (controller_of(claim) or {}).get("kind", "StatefulSet")
    return bool(owner == "StatefulSet" and claim["metadata"].get("name", "")[-1:].isdecimal())


def is_for_pods_elsewhere(claim: Json, stateful_set: Json, name: str) -> bool:
    """Whether the claim is this StatefulSet's, and `always` leaves that one's pods alone."""
    spec, template = stateful_set["spec"], stateful_set["spec"]["template"]
    stems = {
        f"{each['metadata'].get('name')}-{stateful_set['metadata']['name']}"
        for each in spec.get("volumeClaimTemplates") or []
    }
    return re.sub(r"-\d+$", "", claim["metadata"]["name"]) in stems and bool(
        labels_of(template).get(PLACE) == "manual"
        or template["spec"].get("nodeName", name) != name
        or (template["spec"].get("nodeSelector") or {}).get(NODE_LABEL, name) != name
    )


def _names_no_class(template: Json) -> bool:
    """Whether an ephemeral volume's template leaves the choice of storage to the cluster."""
    claim = {"metadata": template.get("metadata") or {}}
    chosen = any(template["spec"].get(field) is not None for field in _CHOICES)
    return not (chosen or BETA_CLASS in annotations_of(claim))


def _needs_a_real_node(spec: Json) -> bool:
    """Whether the pod uses host namespaces, resource claims or a volume that vk may not support.

    Such a pod should wait for a real node, as on the virtual node it could be held for ever. Any
    volume claim counts, since data in the provider would tie the pod to it for good.
    """
    volumes = spec.get("volumes") or []
    local = any("hostPath" in volume or unsupported_kinds(volume) for volume in volumes)
    return local or any(map(spec.get, (*_HOST_NAMESPACES, "resourceClaims")))


def _with_tolerations(spec: Json, name: str) -> list[Json]:
    """Return the pod's tolerations, with those of the node `name`."""
    return _add_missing(spec.get("tolerations"), *runtime_class(name)["scheduling"]["tolerations"])


def _node_affinity(spec: Json) -> Json:
    return (spec.get("affinity") or {}).get("nodeAffinity") or {}


def _with_node_affinity(spec: Json, fields: Json) -> Json:
    """Return the pod's affinity, with these fields of its nodeAffinity replaced."""
    return (spec.get("affinity") or {}) | {"nodeAffinity": _node_affinity(spec) | fields}


def _set(obj: Json, parent: str, fields: Json) -> list[Json]:
    """Return the JSON patch that gives `obj[parent]` those of the fields that differ."""
    return [
        {"op": "add", "path": f"/{parent}/{field}", "value": value}
        for field, value in fields.items()
        if value != obj[parent].get(field)
    ]


def _add_missing(present: list[Json] | None, *wanted: Json) -> list[Json]:
    """Append the items that `present` lacks. A restored or cloned pod has them already."""
    present = present or []
    return [*present, *(each for each in wanted if each not in present)]
