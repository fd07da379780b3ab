"""Whether a copy that somebody deleted in the provider had finished its work. Pure functions.

A container may exit with 0 on SIGTERM, so a deleted copy's phase does not say. Its pod counts as
Succeeded only if something shows that the work ended first.
"""

from vk.kube.resources import Json
from vk.kube.status import finished
from vk.pods import status
from vk.pods.moving import runs_once


def was_interrupted(pod: Json, copy: Json) -> bool | None:
    """Whether the deletion ended the copy's work. None if the two objects do not show that."""
    meta, already_reported = copy["metadata"], pod["status"].get("reason") in status.DISRUPTIONS
    if already_reported or not finished(copy) or not runs_once(pod):
        return True
    if meta.get("deletionGracePeriodSeconds"):  # A pod that had finished is given no grace period.
        return True
    ends = (c["state"].get("terminated", {}) for c in copy["status"].get("containerStatuses") or [])
    if any((end.get("finishedAt") or "") > meta["deletionTimestamp"] for end in ends):
        return True
    # A deletion raises the generation. From 1.34, the kubelet says which one its status is about.
    observed = copy["status"].get("observedGeneration")
    return False if observed and observed < meta.get("generation", 0) else None


def events_show_interruption(events: list[Json]) -> bool | None:
    """Whether the kubelet stopped a main container, given all the events about the copy.

    Events expire oldest first. While a container's start is on record, so would its stop be, and
    after that the answer is None.
    """
    main = [
        e for e in events if e["involvedObject"].get("fieldPath", "").startswith("spec.containers")
    ]
    # The reason Killing would also match a restart after a failed liveness probe.
    if any(event.get("message", "").startswith("Stopping container") for event in main):
        return True
    return False if any(event.get("reason") == "Started" for event in main) else None
