"""Whether a copy that somebody deleted in the provider had finished its work. Pure functions.

A container may exit with 0 on SIGTERM, so a deleted copy's phase does not say. Its pod counts as
Succeeded only if something shows that the work ended first. Otherwise a Job's pod is deleted too,
and its Job then decides, as it does after an eviction from a real node.
"""

from vk.kube.resources import Json
from vk.kube.status import deleting, finished
from vk.pods import status
from vk.pods.moving import runs_once

JOB_TRACKING = "batch.kubernetes.io/job-tracking"  # A finalizer, until the Job has counted the pod.


def was_deleted_first(pod: Json) -> bool:
    """Whether the pod is being deleted, and not after the provider took its copy away."""
    return deleting(pod) and pod["status"].get("reason") not in status.DISRUPTIONS


def is_for_its_job_to_judge(pod: Json, copy: Json) -> bool:
    """Whether the copy was interrupted and exited with 0, and the pod's Job has yet to count it.

    Call this only for a copy that was interrupted. By default, a Job counts a Terminating pod as
    failed. With `podReplacementPolicy: Failed` or a `podFailurePolicy` it goes by the exit status,
    and to report a failure would repeat finished work. vk may not read the Job to see which it is.
    """
    is_uncounted = JOB_TRACKING in (pod["metadata"].get("finalizers") or []) and not finished(pod)
    exited_cleanly = deleting(copy) and copy["status"].get("phase") == "Succeeded"
    return is_uncounted and exited_cleanly and not was_deleted_first(pod)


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
