"""What brings a pod and its copy in line. Nothing here touches a cluster.

A step is chosen from caches. Whoever takes one that cannot be undone confirms it first.
"""

from enum import Enum, auto

from vk.copies import marks
from vk.kube.resources import Json, seconds
from vk.kube.status import condition, deleting, finished
from vk.pods import status
from vk.pods.translate import runs_once

# How long past its grace period a copy may linger on a dead node before it is given up.
PATIENCE = 20.0


class Step(Enum):
    NOTHING = auto()
    CREATE = auto()
    FOLLOW = auto()  # Report the copy's status, and pass on changes to the pod.
    STOP = auto()  # Delete the copy, because the pod is being deleted.
    DISCARD = auto()  # Delete a copy that must not run.
    RELEASE = auto()  # Let the pod's deletion finish.
    FAIL = auto()
    REMOVE_FINALIZER = auto()  # The copy has no result that the consumer still needs.


def next_step(pod: Json, copy: Json | None, now: float) -> Step:
    if copy is None:
        if deleting(pod):
            return Step.RELEASE
        if finished(pod):
            return Step.NOTHING
        # Running it again could repeat a Job's side effects.
        return Step.FAIL if may_have_run(pod) else Step.CREATE
    never_started = deleting(copy) and marks.gated(copy) and not may_have_run(pod)
    # A pod that waits to be released comes first, so that no refusal here keeps it Terminating.
    recorded = finished(pod) and not pod["metadata"].get("deletionGracePeriodSeconds")
    if marks.has_finalizer(copy) and (never_started or recorded):
        return Step.REMOVE_FINALIZER
    # No kubelet will report on a copy that has no node.
    given_up = deleting(copy) and (
        patience_left(copy, now) <= 0 or not copy["spec"].get("nodeName")
    )
    if deleting(pod):
        if needs_deleting(copy, grace_of(pod)):
            return Step.STOP
        return Step.RELEASE if finished(copy) or given_up else Step.FOLLOW
    if finished(pod):
        return Step.NOTHING if finished(copy) or deleting(copy) else Step.DISCARD
    if never_started:
        return Step.NOTHING  # Once it has gone, the pod gets another.
    if marks.gated(copy) and may_have_run(pod) and not _awaits_start(pod, copy):
        # A second copy from a late request, or the first as it was before a restore.
        return Step.FAIL if deleting(copy) else Step.DISCARD
    return Step.FAIL if given_up else Step.FOLLOW


def _awaits_start(pod: Json, copy: Json) -> bool:
    ours = pod["status"]
    containers = [*ours.get("initContainerStatuses", []), *ours.get("containerStatuses", [])]
    started = ours["phase"] != "Pending" or any("containerID" in each for each in containers)
    return not started and marks.record_on(pod) == marks.record_of(copy)


def was_interrupted(pod: Json, copy: Json) -> bool:
    """Whether the deletion of the copy ended its work, as far as the two objects show."""
    meta = copy["metadata"]
    if (
        not finished(copy)
        or not runs_once(pod)
        or pod["status"].get("reason") in status.DISRUPTIONS
    ):
        return True
    if meta.get("deletionGracePeriodSeconds"):  # A pod that has finished is given none.
        return True
    ends = (c["state"].get("terminated", {}) for c in copy["status"].get("containerStatuses") or [])
    return any((end.get("finishedAt") or "") > meta["deletionTimestamp"] for end in ends)


def only_readiness_returns(pod: Json, wanted: Json) -> bool:
    def holds(obj: Json, kind: str) -> bool:
        return condition(obj, kind).get("status") == "True"

    was_cleared = holds(pod, "ContainersReady") and not holds(pod, "Ready")
    return was_cleared and holds({"status": wanted}, "Ready")


def may_have_run(pod: Json) -> bool:
    phase = (pod.get("status") or {}).get("phase", "Pending")
    return phase != "Pending" or marks.record_on(pod) is not None


def grace_of(pod: Json) -> int | None:
    """The grace period asked for. Never 0, which would drop the copy while it still ran."""
    asked = pod["metadata"].get("deletionGracePeriodSeconds")
    return None if asked is None else max(1, int(asked))


def needs_deleting(copy: Json, grace: int | None) -> bool:
    if not deleting(copy):
        return True
    if grace is None or finished(copy):
        return False
    return bool(grace < copy["metadata"].get("deletionGracePeriodSeconds", 0))


def patience_left(copy: Json, now: float) -> float:
    return seconds(copy["metadata"]["deletionTimestamp"]) + PATIENCE - now


def deadline_left(pod: Json, now: float) -> float | None:
    """Of activeDeadlineSeconds, which runs while a pod is held too."""
    limit, start = pod["spec"].get("activeDeadlineSeconds"), pod["status"].get("startTime")
    return seconds(start) + limit - now if limit and start else None
