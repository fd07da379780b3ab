"""Which namespaces the agent may serve, and what it writes on them. Nothing here touches a cluster.

The chart's agent-guard.yaml holds the agent to the same rules.
"""

from typing import NamedTuple

from vk.kube.resources import NAMESPACES, Json
from vk.peering.dynamic import COUNTERPART_LABEL, Counterpart
from vk.peering.layout import annotations_of, labels_of
from vk.peering.names import CONSUMER_LABEL, CREATED_LABEL, PEERING_LABEL, Peering
from vk.peering.terms import Terms

ENFORCE = "pod-security.kubernetes.io/enforce"
LEVELS = ("privileged", "baseline", "restricted")  # From the loosest to the strictest.
SAFE_LEVELS = LEVELS[1:]

# Annotations on a namespace that vk made.
MADE_FOR = "vk/made-for"  # The peering's name and id, by which lost labels are put back.
LEAST_LEVEL = "vk/least-level"  # The level that holds without podSecurity, or else CHOSEN.
CHOSEN = "chosen"
STORED_LEVEL = "vk/pod-security"  # Where releases without an agent kept --pod-security.
COUNTERPART_OF = "vk/counterpart-of"  # The NAME/UID of the consumer's labelled namespace.
ANNOTATIONS = (MADE_FOR, LEAST_LEVEL, STORED_LEVEL, COUNTERPART_OF)


class Problem(NamedTuple):
    """Why a namespace is not ready, in the terms of a `Condition`."""

    reason: str
    message: str
    remedy: str
    patience: float = 0.0  # For this many seconds it may pass by itself, and is no failure.


def _owner(peering: Peering) -> str:
    """Return the provider's NAME/ID for the peering."""
    return f"{peering.remote_name}/{peering.remote_id}"


def is_own(namespace: Json, peering: Peering, terms: Terms) -> bool:
    """Whether vk made the namespace for this peering, even if it has since lost those labels."""
    labels = labels_of(namespace)
    return peering.owns(namespace) or (
        annotations_of(namespace).get(MADE_FOR) == _owner(peering)
        and all(labels.get(key, value) == value for key, value in peering.labels.items())
        and namespace["metadata"]["name"] not in terms.existing_namespaces
    )


def is_counterpart(namespace: Json, peering: Peering) -> bool:
    """Whether the agent made the namespace for a labelled one. Without its labels, it is not."""
    return peering.owns(namespace) and labels_of(namespace).get(COUNTERPART_LABEL) == "true"


def refusal(namespace: Json, peering: Peering, terms: Terms) -> Problem | None:
    """Return why the peering may not use this existing namespace, or None if it may."""
    name, labels = namespace["metadata"]["name"], labels_of(namespace)
    subject, other = f"the provider's namespace {name}", "Choose another with --offload NS=REMOTE"
    if name == peering.remote_namespace:
        message = f"{subject} holds vk's keys, which an offloaded pod could mount"
        return Problem("HoldsKeys", message, f"{other}.")
    if is_own(namespace, peering, terms):
        return None
    if PEERING_LABEL in labels or CONSUMER_LABEL in labels:
        owner = labels.get(PEERING_LABEL, peering.remote_name)
        whose = "another consumer" if owner == peering.remote_name else f"the peering {owner}"
        return Problem("OtherPeering", f"{subject} belongs to {whose}", f"{other}.")
    if terms.enabled and labels.get(ENFORCE) not in SAFE_LEVELS:
        message = f"{subject} exists, and would let the guest's pods take over a node"
        return Problem("UnsafeLevel", message, f"{other}, or give it the label {ENFORCE}=baseline.")
    if terms.enabled and name not in terms.existing_namespaces:
        return Problem(
            "NotInTerms",
            f"{subject} exists, and the terms do not share it with the guest",
            f"{other}, or run `vk invite` again (with Helm alone, add it to "
            "invitation.existingNamespaces).",
        )
    return None


def least_level(namespace: Json | None) -> str | None:
    """Return the loosest Pod Security level that the namespace may have without podSecurity.

    None means that the provider's default must be found first. A level from before the agent's
    time is the admin's choice, and stays.
    """
    level = labels_of(namespace).get(ENFORCE)
    least = annotations_of(namespace).get(LEAST_LEVEL, level)
    return least if least in (LEVELS if level else SAFE_LEVELS) else None


def without_stored_level() -> Json:
    """Return a patch of annotations that forgets the --pod-security of an earlier release."""
    return {STORED_LEVEL: None, LEAST_LEVEL: CHOSEN}


def manifest(
    name: str, peering: Peering, level: str, *, chosen: bool, place: Counterpart | None = None
) -> Json:
    """Return a new mapped namespace. `chosen` says that `level` comes from podSecurity."""
    labels = {**peering.labels, CREATED_LABEL: "true", ENFORCE: level}
    annotations = {MADE_FOR: _owner(peering), LEAST_LEVEL: CHOSEN if chosen else level}
    if place:
        labels[COUNTERPART_LABEL] = "true"
        annotations[COUNTERPART_OF] = f"{place.namespace}/{place.uid}"
    return NAMESPACES.new({"name": name, "labels": labels, "annotations": annotations})


def corrections(namespace: Json, peering: Peering, level: str, *, chosen: bool) -> Json:
    """Return the labels and annotations to change on one of the peering's own namespaces.

    A stricter level than `level` stays, unless `level` is `chosen`.
    """
    wanted = manifest("", peering, level, chosen=chosen)["metadata"]
    del wanted["labels"][CREATED_LABEL]  # An admin takes it off to keep the namespace for good.
    if chosen:
        wanted["annotations"][STORED_LEVEL] = None
    elif (current := labels_of(namespace).get(ENFORCE)) in LEVELS:
        wanted["labels"][ENFORCE] = max(level, current, key=LEVELS.index)
    present = {"labels": labels_of(namespace), "annotations": annotations_of(namespace)}
    changes = {
        kind: {key: value for key, value in wanted[kind].items() if pairs.get(key) != value}
        for kind, pairs in present.items()
    }
    return {kind: pairs for kind, pairs in changes.items() if pairs}
