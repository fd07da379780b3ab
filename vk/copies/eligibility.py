"""Which of the node's pods may be copied to the provider. Nothing here touches a cluster."""

from collections.abc import Collection

from vk.copies import marks
from vk.copies.marks import Held
from vk.copies.placeholders import is_placeholder
from vk.copies.references import containers, mounted_volumes, needed, projections, token_key
from vk.kube.resources import Json
from vk.kube.status import condition
from vk.peering import remedies
from vk.peering.names import NODE_LABEL, PEERING_LABEL, Peering
from vk.peering.placement import OS_LABEL

# Each reference costs requests before the pod can start, and again at every poll.
MAX_REFERENCES = 500

# Any other kind would name storage or credentials of the provider's. Its Pod Security level
# decides about hostPath.
_VOLUME_KINDS = {
    "configMap",
    "downwardAPI",
    "emptyDir",
    "hostPath",
    "image",
    "nfs",
    "projected",
    "secret",
}
# Translation drops these too. With --volumes, they are put back with the provider's names.
_CLAIM_KINDS = {"ephemeral", "persistentVolumeClaim"}
_PROJECTION_KINDS = {"configMap", "downwardAPI", "secret", "serviceAccountToken"}


def may_be_copied(pod: Json, peering: Peering) -> bool:
    """Whether the pod is eligible for a copy: it is no placeholder, and passes `check`.

    A misscheduled pod with a controller is not eligible, as it is to be replaced on another node.
    """
    if is_placeholder(pod) or (is_misscheduled(pod, peering) and controller_of(pod)):
        return False
    try:
        check(pod, peering)
    except Held:
        return False
    return True


def check(pod: Json, peering: Peering) -> None:
    """Raise Held if the pod can never be copied as it is."""
    meta, spec = pod["metadata"], pod["spec"]
    if marks.record_on(pod):
        return  # It has its copy.
    if meta["namespace"] not in peering.namespaces:
        raise Held(
            "NamespaceNotOffloaded",
            f"The namespace {meta['namespace']} is not offloaded to {peering.name}. "
            f"{remedies.offload(peering, meta['namespace'])}.",
            final=True,
        )
    mounted = mounted_volumes(spec)
    for volume in spec.get("volumes") or []:
        if volume["name"] in mounted and (kinds := unsupported_kinds(volume)):
            remedy = "Use an emptyDir"
            if kinds <= _CLAIM_KINDS:
                if peering.volumes:
                    continue
                remedy = (
                    f"{remedies.add_switch(peering, 'volumes')} and give its claim "
                    f"`storageClassName: {peering.name}`"
                )
            raise Held(
                "VolumeNotOffloaded",
                f'The volume "{volume["name"]}" ({min(kinds)}) cannot follow the pod to the '
                f"provider. {remedy}, or run the pod on a real node.",
                final=True,
            )
    if spec.get("resourceClaims"):
        raise Held(
            "ClaimNotOffloaded",
            "Resource claims cannot follow the pod to the provider. "
            "Ask for an extended resource, such as nvidia.com/gpu, instead.",
            final=True,
        )
    tokens = (source.get("serviceAccountToken") for source in projections(spec))
    named = {(each.kind, each.name) for each in needed(spec)}
    if (count := len(named) + len(set(map(token_key, filter(None, tokens))))) > MAX_REFERENCES:
        raise Held(
            "TooManyReferences",
            f"The pod names {count} ConfigMaps, Secrets and tokens, and a pod on a virtual node "
            f"may name {MAX_REFERENCES}. Merge some, or run the pod on a real node.",
            final=True,
        )


def unsupported_kinds(volume: Json) -> set[str]:
    """Return the volume's source types, projected ones too, that cannot be copied as they are."""
    kinds = volume.keys() - _VOLUME_KINDS - {"name"}
    for source in projections({"volumes": [volume]}):
        kinds |= source.keys() - _PROJECTION_KINDS
    return kinds


def controller_of(pod: Json) -> Json | None:
    """Return the owner reference that has `controller: true`, if there is one."""
    owners = pod["metadata"].get("ownerReferences") or []
    return next((owner for owner in owners if owner.get("controller")), None)


def is_misscheduled(pod: Json, peering: Peering, node_labels: Collection[str] = ()) -> bool:
    """Whether the scheduler put the pod on the node only because it tolerates every taint.

    `node_labels` are the keys that the peering was given with --node-label.
    """
    spec = pod["spec"]
    keys = {toleration.get("key", "") for toleration in spec.get("tolerations") or []}
    if "" not in keys or NODE_LABEL in keys or marks.record_on(pod):
        return False
    if not condition(pod, "PodScheduled"):
        return False  # Its author set nodeName.
    selected = _selected_labels(spec)
    if pod["metadata"]["namespace"] in peering.namespaces:
        # It can run here, and whatever it asks for may be what only this node has.
        return selected.keys() <= {OS_LABEL} and not _wants_extended_resource(spec)
    own = {NODE_LABEL, PEERING_LABEL, *(k for k in node_labels if not k.startswith("topology."))}
    names = selected.get("kubernetes.io/hostname", []) + selected.get("metadata.name", [])
    virtual = "virtual-kubelet" in selected.get("type", [])
    return not (own & selected.keys() or peering.name in names or virtual)


def _wants_extended_resource(spec: Json) -> bool:
    limits = ((each.get("resources") or {}).get("limits") or {} for each in containers(spec))
    return any("/" in name for each in limits for name in each)


def _selected_labels(spec: Json) -> dict[str, list[str]]:
    """Return the node labels and fields that the pod selects or prefers, with their values."""
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    preferred = affinity.get("preferredDuringSchedulingIgnoredDuringExecution") or []
    selected = {key: [value] for key, value in (spec.get("nodeSelector") or {}).items()}
    for term in (*(required.get("nodeSelectorTerms") or []), *(p["preference"] for p in preferred)):
        for each in (*(term.get("matchExpressions") or []), *(term.get("matchFields") or [])):
            if each["operator"] in ("In", "Exists"):
                selected.setdefault(each["key"], []).extend(each.get("values") or [])
    return selected
