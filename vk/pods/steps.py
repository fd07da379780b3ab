"""What brings a pod and its copy in line. Nothing here touches a cluster.

A step is chosen from caches. Whoever takes one that cannot be undone confirms it first.
"""

from datetime import datetime
from enum import Enum, auto

from vk.kube.resources import Json
from vk.kube.status import deleting, finished
from vk.pods import marks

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


def next_step(pod: Json, copy: Json | None, now: float) -> Step:
    if copy is None:
        if deleting(pod):
            return Step.RELEASE
        if finished(pod):
            return Step.NOTHING
        # Running it again could repeat a Job's side effects.
        return Step.FAIL if may_have_run(pod) else Step.CREATE
    given_up = deleting(copy) and patience_left(copy, now) <= 0
    if deleting(pod):
        if needs_deleting(copy, grace_of(pod)):
            return Step.STOP
        return Step.RELEASE if finished(copy) or given_up else Step.FOLLOW
    if finished(pod):
        return Step.NOTHING if finished(copy) or deleting(copy) else Step.DISCARD
    record = marks.record_on(pod)
    if marks.gated(copy) and may_have_run(pod) and record != marks.record_of(copy):
        return Step.FAIL if deleting(copy) else Step.DISCARD  # A second copy, from a late request.
    return Step.FAIL if given_up else Step.FOLLOW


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


def seconds(timestamp: str) -> float:
    return datetime.fromisoformat(timestamp).timestamp()
