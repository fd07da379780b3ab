"""When a volume is made, mounted, grown and deleted. Nothing here touches a cluster."""

from enum import Enum, auto

from vk.copies import marks
from vk.copies.marks import Held
from vk.copies.references import is_object_name, mounted_volumes
from vk.kube import quantity
from vk.kube.cache import key_of
from vk.kube.resources import Json, seconds
from vk.kube.status import deleting
from vk.peering import remedies
from vk.peering.layout import annotations_of, labels_of
from vk.peering.names import Peering
from vk.reflect.volumes import objects
from vk.reflect.volumes.objects import REMOTE_CLAIM, REMOTE_UID, SHARED, Backing

# Ignoring one of these would give the claim another disk than it asks for, such as an empty one.
_UNSUPPORTED = ("dataSource", "dataSourceRef", "selector", "volumeAttributesClassName")
_RESIZING = ("Resizing", "FileSystemResizePending", "ControllerResizeError", "NodeResizeError")
SURELY_UNUSED = 3600.0  # Seconds. Too few for a rollback, a use and a second upgrade.


class Reclaim(Enum):
    NOTHING = auto()
    DELETE_REMOTE_CLAIM = auto()  # Delete the provider's claim, and with it the data.
    WAIT = auto()  # The provider's claim is being deleted.
    DELETE_VOLUME = auto()  # Delete only the volume: it has no data that vk may delete.


def claim_names(pod: Json, *, mounted_only: bool) -> list[tuple[Json, str]]:
    """Return each of the pod's volumes that uses a claim, with that claim's name."""
    mounted, found = mounted_volumes(pod["spec"]), []
    for volume in pod["spec"].get("volumes") or []:
        if mounted_only and volume["name"] not in mounted:
            continue
        if "ephemeral" in volume:
            found.append((volume, f"{pod['metadata']['name']}-{volume['name']}"))
        elif "persistentVolumeClaim" in volume:
            found.append((volume, volume["persistentVolumeClaim"]["claimName"]))
    return found


def is_own_class(storage_class: Json | None, name: str) -> bool:
    """Whether the StorageClass has the provisioner of the peering `name`."""
    return bool(storage_class and storage_class["provisioner"] == objects.driver(name))


def is_unbound(claim: Json) -> bool:
    """Whether the claim names no volume and is not being deleted."""
    return not claim["spec"].get("volumeName") and not deleting(claim)


def is_due(claim: Json, storage_class: Json | None, name: str) -> bool:
    """Whether the claim waits for the peering `name` to give it a volume."""
    if not storage_class or not is_own_class(storage_class, name) or not is_unbound(claim):
        return False
    at_once = storage_class["volumeBindingMode"] == "Immediate"
    return at_once or marks.annotation(claim, objects.SELECTED_NODE) == name


def check_request(claim: Json, peering: Peering) -> None:
    """Raise Held if vk cannot give the claim what it asks for."""
    namespace, name = claim["metadata"]["namespace"], claim["metadata"]["name"]
    if namespace not in peering.namespaces:
        raise Held(
            "NamespaceNotOffloaded",
            f"The namespace {namespace} is not offloaded to {peering.name}. "
            f"{remedies.offload(peering, namespace)}.",
            final=True,
        )
    if field := next((each for each in _UNSUPPORTED if claim["spec"].get(each)), None):
        raise Held(
            "VolumeNotOffloaded",
            f"The claim {name} has a {field}, which cannot follow it to the provider. Create it "
            f"again without one. To start from data that is there, use {REMOTE_CLAIM}.",
            final=True,
        )
    shared = annotations_of(claim).get(REMOTE_CLAIM)
    if shared is not None and not is_object_name(shared):
        raise Held(
            "VolumeNotOffloaded",
            f"The annotation {REMOTE_CLAIM} of the claim {name} is not a claim's name. Name one "
            f"in the provider's namespace {peering.namespaces[namespace]}, without the namespace.",
            final=True,
        )


def foreign_claim_error(claim: Json, peering: Peering) -> Held:
    """Build the error for a claim that is not, and will not be, bound to a volume of vk's."""
    name = peering.name
    subject, used = f"The claim {claim['metadata']['name']}", objects.class_of(claim)
    if used != name:
        has = f"the storage class {used}" if used else "no storage class"
        message = (
            f"{subject} has {has}, so it cannot follow the pod to the provider. Write "
            f"`storageClassName: {name}` in its spec, or in the template that it comes from. "
            "A class cannot change, so that takes a new claim, which starts empty."
        )
    elif volume := claim["spec"].get("volumeName"):
        message = (
            f"{subject} names the volume {volume}, which is not in the provider. Create a new "
            f"claim with `storageClassName: {name}` and no volumeName."
        )
    else:
        message = (
            f"{subject} has the storage class {name}, which is missing or is not vk's. "
            f"{remedies.repair(name, installed=peering.installed)}."
        )
    return Held("VolumeNotOffloaded", message)


def check_place(claim: Json, backing: Backing, peering: Peering) -> None:
    """Raise Held unless the data is in the namespace in which the claim's pods run."""
    namespace = claim["metadata"]["namespace"]
    if peering.namespaces.get(namespace) != backing.place[0]:
        remedy = remedies.offload(peering, f"{namespace}={backing.place[0]}")
        raise Held(
            "VolumeNotOffloaded",
            f"The data of the claim {claim['metadata']['name']} is in the provider's claim "
            f"{backing}, and a claim cannot be mounted from another namespace. {remedy}.",
        )


def holds_data(remote_claim: Json, volume: Json, peering: Peering) -> bool:
    """Whether `remote_claim` is the very claim that vk made for the volume."""
    backing, meta = objects.backing_of(volume, peering.name), remote_claim["metadata"]
    if not backing or backing.shared or meta["uid"] != backing.uid:
        return False
    # The consumer's admin can write any volume, so the claim must show that it is this peering's.
    # Its name does that if the provider's admission has taken the labels off.
    named = meta["name"].endswith(objects.suffix(volume["metadata"]["name"], peering))
    return named or objects.is_labelled(remote_claim, peering)


def check_mountable(
    volume: Json, backing: Backing, remote_claim: Json | None, peering: Peering
) -> Json:
    """Return the provider's claim if a pod may mount it for the volume, or else raise Held."""
    if backing.shared:
        # One message for both cases, so that it does not tell tenants which claims exist.
        if not remote_claim or not objects.is_shared(remote_claim) or deleting(remote_claim):
            raise Held(
                "ClaimNotShared",
                f"The provider has no claim {backing} with the label {SHARED}=true. Its admin can "
                f"offer it with `kubectl -n {backing.place[0]} label pvc {backing.place[1]} "
                f"{SHARED}=true`, or {SHARED}={objects.READ_WRITE} to let pods write. To use "
                "another, create your claim again.",
            )
    elif not remote_claim or deleting(remote_claim):
        raise Held(
            "VolumeLost",
            f"The provider's claim {backing}, which held the data, is "
            f"{'being deleted' if remote_claim else 'gone'}, and vk does not put an empty one in "
            "its place. Restore it, or delete your claim to start afresh.",
        )
    elif not holds_data(remote_claim, volume, peering):
        raise Held(
            "VolumeLost",
            f"The provider's claim {backing} is not the one that held the data. If it is a "
            f"restored copy, accept it with `kubectl annotate --overwrite pv "
            f"{volume['metadata']['name']} {REMOTE_UID}={remote_claim['metadata']['uid']}`.",
        )
    return remote_claim


def wants_to_write(pod_volume: Json, claim: Json) -> bool:
    """Whether neither the pod's volume nor its claim asks for a read-only mount."""
    read_only = (pod_volume.get("persistentVolumeClaim") or {}).get("readOnly")
    return not read_only and objects.asks_to_write(claim)


def read_only_message(remote_claim: Json) -> str:
    namespace, name = key_of(remote_claim)
    return (
        f"The provider offers its claim {namespace}/{name} for reading, so it is mounted "
        f"read-only. Its admin can let new pods write with `kubectl -n {namespace} label "
        f"--overwrite pvc {name} {SHARED}={objects.READ_WRITE}`."
    )


def may_reclaim(volume: Json, backing: Backing) -> bool:
    """Whether the volume is Released, and is shared or has the reclaim policy Delete."""
    released = (volume.get("status") or {}).get("phase") == "Released"
    # The phase lags behind an admin who clears claimRef in order to bind the volume again.
    if not released or not objects.holder_of(volume)[1] or deleting(volume):
        return False
    return backing.shared or volume["spec"]["persistentVolumeReclaimPolicy"] == "Delete"


def refers_to_volume(claim: Json, volume: Json) -> bool:
    """Whether the claim's `volumeName` is the volume's name.

    UIDs are not compared, because a claim that is restored from a backup has a new UID.
    """
    return bool(claim["spec"].get("volumeName") == volume["metadata"]["name"])


def reclaim_step(
    volume: Json, claim: Json | None, remote_claim: Json | None, peering: Peering, *, volumes: int
) -> Reclaim:
    """Decide the next step in reclaiming a volume, from objects that were just read.

    This is the only rule that lets the daemon delete a claim that may hold data.

    `claim` has the name in the volume's claimRef, and `volumes` is how many volumes point at
    `remote_claim`.
    """
    backing = objects.backing_of(volume, peering.name)
    if not backing or not may_reclaim(volume, backing):
        return Reclaim.NOTHING
    still_there = claim and claim["metadata"]["uid"] == objects.holder_of(volume)[1]
    if claim and ((still_there and is_unbound(claim)) or refers_to_volume(claim, volume)):
        return Reclaim.NOTHING
    if not remote_claim or not holds_data(remote_claim, volume, peering):
        return Reclaim.DELETE_VOLUME
    # After a restore, the consumer may have forgotten that the volume went on to another claim.
    passed_on = marks.annotation(remote_claim, marks.UID) not in ("", objects.holder_of(volume)[1])
    if objects.is_shared(remote_claim) or passed_on or volumes > 1:
        return Reclaim.DELETE_VOLUME
    return Reclaim.WAIT if deleting(remote_claim) else Reclaim.DELETE_REMOTE_CLAIM


def is_own_and_unused(remote_claim: Json, peering: Peering) -> bool:
    """Whether this peering made the provider's claim, and has never let a pod mount it."""
    if deleting(remote_claim) or SHARED in labels_of(remote_claim):
        return False
    end = objects.suffix(objects.intended_volume(remote_claim), peering)
    is_own = key_of(remote_claim)[1].endswith(end) and all(
        map(is_object_name, marks.origin(remote_claim))
    )
    return is_own and objects.is_provisioning(remote_claim)


def may_have_been_mounted(remote_claim: Json, now: float) -> bool:
    """Whether a claim that seems unused is bound, and too old for that to be certain.

    After a rollback, an earlier vk mounts a claim without taking its annotation off.
    """
    age = now - seconds(remote_claim["metadata"]["creationTimestamp"])
    return bool(remote_claim["spec"].get("volumeName")) and age > SURELY_UNUSED


def is_awaited(remote_claim: Json, claim: Json | None) -> bool:
    """Whether `claim` is the one that the provider's claim was made for, and may yet bind to it."""
    if not claim or not marks.is_copy_of(remote_claim, claim):
        return False
    return claim["spec"].get("volumeName") in (None, "", objects.volume_name(claim))


def new_request(claim: Json, remote_claim: Json) -> str | None:
    """Return the size to expand the provider's claim to, or None if no change is needed."""
    capacity, wanted = objects.capacity_of(remote_claim), objects.request_of(claim)
    if capacity is None:
        return None  # A claim cannot be resized before it is bound.
    size = quantity.stored(wanted)
    asked = size == quantity.stored(objects.request_of(remote_claim))
    return wanted if size > quantity.stored(capacity) and not asked else None


def new_status(claim: Json, remote_claim: Json) -> Json | None:
    """Return a status patch for `claim` with the provider's capacity and resize conditions.

    Returns None if the claim is up to date, or if either claim is not bound yet.
    """
    status, capacity = claim.get("status") or {}, objects.capacity_of(remote_claim)
    if status.get("phase") != "Bound" or capacity is None:
        return None
    present = status.get("conditions") or []
    conditions = [each for each in present if each["type"] not in _RESIZING]
    conditions += [
        c for c in remote_claim["status"].get("conditions") or [] if c["type"] in _RESIZING
    ]
    same_conditions = len(conditions) == len(present) and all(c in present for c in conditions)
    if capacity == objects.capacity_of(claim) and same_conditions:
        return None
    return {"capacity": {"storage": capacity}, "conditions": conditions or None}
