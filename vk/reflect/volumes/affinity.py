"""Keeps the copies that share a ReadWriteOnce claim on one of the provider's nodes. Pure functions.

Such a volume attaches to one node at a time. In the consumer all its pods are on the virtual node,
but the provider's scheduler would spread them, and all but the first would never start. So each
copy has a label for each of its claims, and requires the node of the other pods with that label.
The scheduler lets the first of them go anywhere.
"""

from collections.abc import Iterable

from vk.copies.marks import digest
from vk.kube.resources import Json

LABEL_PREFIX = "vk/mounts-"  # The guard in charts/vk/templates/guest-pods.yaml has it too.


def labels(copy: Json) -> dict[str, str]:
    """Return a label for each claim that the copy mounts."""
    sources = (each.get("persistentVolumeClaim") for each in copy["spec"].get("volumes") or [])
    return {label(source["claimName"]): "" for source in sources if source}


def is_labelled(copy: Json) -> bool:
    return any(key.startswith(LABEL_PREFIX) for key in copy["metadata"].get("labels") or {})


def attaches_to_one_node(remote_claim: Json) -> bool:
    """True if several pods may use the claim, but only on one node."""
    return set(remote_claim["spec"]["accessModes"]) == {"ReadWriteOnce"}


def most_shared(own: Iterable[str], others: list[str]) -> str:
    """Return the claim among `own` that the other pods name most often, or else the first by name.

    A copy can follow one claim only: given several terms, the scheduler counts only the pods that
    match them all.
    """
    return max(sorted(own), key=others.count)


def beside_users_of(remote_name: str) -> Json:
    """Return the affinity for the node that has the other pods of the provider's claim."""
    selector = {"matchLabels": {label(remote_name): ""}}
    term = {"labelSelector": selector, "topologyKey": "kubernetes.io/hostname"}
    return {"podAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}


def label(remote_name: str) -> str:
    return LABEL_PREFIX + digest(remote_name)
