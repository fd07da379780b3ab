"""Builds and reads volumes and the provider's claims. Nothing here touches a cluster.

The names are stored in users' clusters, so none of them may change.
"""

from collections.abc import Sequence
from typing import NamedTuple

from vk.copies import marks
from vk.copies.references import is_object_name
from vk.kube.cache import Key, key_of
from vk.kube.resources import CLAIMS, VOLUMES, Json
from vk.peering.layout import labels_of
from vk.peering.names import NODE_LABEL, PEERING_LABEL, Peering
from vk.peering.rights import REMOTE_CLASS_PARAMETER

# On the provider's claim, in place of vk/consumer. The first release's `vk unpeer` deletes a
# namespace in which everything has that label, whatever its kind.
CLAIM_OF = "vk/claim-of"
SHARED = "vk/shared"  # The provider's admin offers a claim by giving this label one of two values.
READ_ONLY, READ_WRITE = "true", "read-write"
# On a volume, as "true": SHARED decides whether its pods may write. migration.py adds it to others.
ACCESS_BY_LABEL = "vk/access-by-label"
REMOTE_CLAIM = "vk/remote-claim"  # On the consumer's claim: the shared claim to use.
REMOTE_UID = "vk/remote-uid"  # On the volume: the UID of the claim that holds its data.
# On the provider's claim, as "true", until it has a volume. No pod has mounted such a claim.
PROVISIONING = "vk/provisioning"

SELECTED_NODE = "volume.kubernetes.io/selected-node"
# Without it, the consumer would try to delete a released volume itself, and mark it Failed.
PROVISIONED_BY = "pv.kubernetes.io/provisioned-by"
BETA_CLASS = "volume.beta.kubernetes.io/storage-class"

MAX_STEM = 200  # Leaves room for the suffix in a name's 253 characters.
SUFFIX_LENGTH = 12


class Backing(NamedTuple):
    """Identifies the provider's claim that holds a volume's data."""

    place: Key
    shared: bool  # The provider's admin made the claim, so vk only mounts it.
    uid: str

    def __str__(self) -> str:
        return "/".join(self.place)


def driver(name: str) -> str:
    """Return the name of the peering's provisioner, which is also its volumes' CSI driver."""
    return f"{name}.vk"


def labels(peering: Peering) -> dict[str, str]:
    """Return the labels for a claim that vk makes in the provider."""
    return {PEERING_LABEL: peering.remote_name, CLAIM_OF: peering.remote_id}


def is_labelled(remote_claim: Json, peering: Peering) -> bool:
    """Whether the provider's claim has the labels of those that vk makes for this peering."""
    return labels(peering).items() <= labels_of(remote_claim).items()


def is_shared(remote_claim: Json) -> bool:
    """Whether the provider's admin has offered the claim with the label SHARED."""
    return labels_of(remote_claim).get(SHARED) in (READ_ONLY, READ_WRITE)


def is_provisioning(remote_claim: Json) -> bool:
    return bool(marks.annotation(remote_claim, PROVISIONING))


def is_offered_read_only(remote_claim: Json) -> bool:
    return labels_of(remote_claim).get(SHARED) == READ_ONLY


def asks_to_write(claim_or_volume: Json) -> bool:
    """Whether the accessModes are anything but just ReadOnlyMany."""
    return bool(claim_or_volume["spec"]["accessModes"] != ["ReadOnlyMany"])


def class_of(claim: Json) -> str:
    return marks.annotation(claim, BETA_CLASS) or claim["spec"].get("storageClassName") or ""


def remote_class(storage_class: Json, configured: Sequence[str]) -> str:
    """Return the provider's class for a claim of one of vk's classes, or "" for its default.

    A class with no parameter, as NAME is, stands for the first of --remote-storage-class.
    """
    named = (storage_class.get("parameters") or {}).get(REMOTE_CLASS_PARAMETER)
    return str(named or next(iter(configured), ""))


def volume_name(claim: Json) -> str:
    """Return the name of the PersistentVolume that vk makes for the claim: vk-UID."""
    return f"vk-{claim['metadata']['uid']}"


def intended_volume(remote_claim: Json) -> str:
    """Return the name of the volume for the consumer's claim that the provider's claim names."""
    return volume_name({"metadata": {"uid": marks.annotation(remote_claim, marks.UID)}})


def suffix(volume: str, peering: Peering) -> str:
    """Return the suffix for the name of the provider's claim, which no later claim will get."""
    return "-" + marks.digest([peering.remote_id, peering.remote_name, volume])[:SUFFIX_LENGTH]


def backing_of(volume: Json | None, name: str) -> Backing | None:
    """Return the volume's claim in the provider, or None unless the volume is peering `name`'s."""
    source = (volume or {}).get("spec", {}).get("csi") or {}
    remote, _, claim = source.get("volumeHandle", "").partition("/")
    valid = is_object_name(remote) and is_object_name(claim)
    if not volume or source.get("driver") != driver(name) or not valid:
        return None
    shared = (source.get("volumeAttributes") or {}).get("shared") == "true"
    return Backing((remote, claim), shared, marks.annotation(volume, REMOTE_UID))


def holder_of(volume: Json) -> tuple[Key, str]:
    """Return the key and the UID in the volume's claimRef, which are empty if it has none."""
    ref = volume["spec"].get("claimRef") or {}
    return (ref.get("namespace", ""), ref.get("name", "")), ref.get("uid", "")


def is_bound(volume: Json, claim: Json) -> bool:
    """Whether the claim and the volume name each other.

    Both directions are checked, because a claim's author can name any volume.
    """
    named = claim["spec"].get("volumeName") == volume["metadata"]["name"]
    return named and holder_of(volume) == (key_of(claim), claim["metadata"]["uid"])


def request_of(claim: Json) -> str:
    return str(claim["spec"]["resources"]["requests"]["storage"])


def capacity_of(claim: Json) -> str | None:
    return ((claim.get("status") or {}).get("capacity") or {}).get("storage")


def new_claim(claim: Json, peering: Peering, storage_class: str | None) -> Json:
    """Build the provider's claim for the consumer's `claim`.

    No label or annotation is copied, as some of them choose or configure a storage class.
    """
    namespace, name = key_of(claim)
    meta = {
        "namespace": peering.namespaces[namespace],
        "name": name[:MAX_STEM].rstrip(".-") + suffix(volume_name(claim), peering),
        "labels": labels(peering),
        "annotations": marks.origin_marks(claim) | {PROVISIONING: "true"},
    }
    spec = _modes(claim) | {"resources": {"requests": {"storage": request_of(claim)}}}
    if storage_class:
        spec["storageClassName"] = storage_class
    return CLAIMS.new(meta, spec=spec)


def new_volume(claim: Json, storage_class: Json, backing: Backing, name: str) -> Json:
    """Build a volume that only `claim` can bind, and that keeps its pods on the node `name`."""
    annotations = {PROVISIONED_BY: driver(name), ACCESS_BY_LABEL: "true"}
    source: Json = {"driver": driver(name), "volumeHandle": str(backing)}
    if backing.shared:
        source["volumeAttributes"] = {"shared": "true"}
    else:
        annotations[REMOTE_UID] = backing.uid
    here = {"key": NODE_LABEL, "operator": "In", "values": [name]}
    holder = {key: claim["metadata"][key] for key in ("namespace", "name", "uid")}
    spec = _modes(claim) | {
        "capacity": {"storage": request_of(claim)},
        "claimRef": {"apiVersion": "v1", "kind": CLAIMS.kind, **holder},
        "csi": source,
        "nodeAffinity": {"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}},
        "persistentVolumeReclaimPolicy": (
            "Retain" if backing.shared else storage_class["reclaimPolicy"]
        ),
        "storageClassName": storage_class["metadata"]["name"],
    }
    meta = {"name": volume_name(claim), "labels": {PEERING_LABEL: name}, "annotations": annotations}
    return VOLUMES.new(meta, spec=spec)


def _modes(claim: Json) -> Json:
    return {key: claim["spec"][key] for key in ("accessModes", "volumeMode")}
