"""The rules of a pod's life. Nothing here touches a cluster.

`lifecycle.py` applies them to cached objects. Before a step that cannot be undone, it applies them
again to what the clusters say now.
"""

from enum import Enum, auto

from vk.copies import marks
from vk.copies.eligibility import controller_of
from vk.kube.resources import Json, seconds
from vk.kube.status import condition, deleting, finished
from vk.pods.moving import runs_once

# How long past its grace period a deleted copy may stay before vk suspects that its node is dead.
OVERDUE_AFTER = 20.0


class Step(Enum):
    NOTHING = auto()
    CREATE = auto()
    SYNC = auto()  # Report the copy's status, and pass on changes to the pod.
    STOP = auto()  # Delete the copy, because the pod is being deleted.
    DISCARD = auto()  # Delete a copy that must not run.
    EVICT = auto()  # Delete the pod, because its copy is being deleted on a dead node.
    RELEASE = auto()  # Let the pod's deletion finish.
    FAIL = auto()
    REMOVE_FINALIZER = auto()  # The copy has no result that the consumer still needs.


def next_step(pod: Json, copy: Json | None, now: float) -> Step:
    """Return the next step that brings the pod and its copy in line."""
    if copy is None:
        if deleting(pod):
            return Step.RELEASE
        if finished(pod):
            return Step.NOTHING
        # Running it again could repeat a Job's side effects.
        return Step.FAIL if may_have_run(pod) else Step.CREATE
    never_started = deleting(copy) and marks.gated(copy) and not may_have_run(pod)
    # A Terminating pod is released first, or a provider that refuses the patch would hold it up.
    recorded = finished(pod) and not awaits_release(pod)
    if marks.has_finalizer(copy) and (never_started or recorded):
        return Step.REMOVE_FINALIZER
    if deleting(pod):
        if needs_deleting(copy, grace_of(pod)):
            return Step.STOP
        return Step.RELEASE if finished(copy) or _will_not_report(copy, now) else Step.SYNC
    if finished(pod):
        return Step.NOTHING if finished(copy) or deleting(copy) else Step.DISCARD
    if never_started:
        return Step.NOTHING  # Once this copy has gone, the pod gets a new one.
    if marks.gated(copy) and may_have_run(pod) and not _awaits_start(pod, copy):
        # It is a second copy from a late request, or the first as it was before a restore.
        return Step.FAIL if deleting(copy) else Step.DISCARD
    if _will_not_report(copy, now):
        return Step.FAIL
    # A Terminating pod is replaced by a Deployment, and not by a StatefulSet, as on a real node.
    # A Job would replace it too, so a pod that runs once is left as it is.
    replaceable = controller_of(pod) and not runs_once(pod)
    return Step.EVICT if replaceable and _is_overdue(copy, now) else Step.SYNC


def _will_not_report(copy: Json, now: float) -> bool:
    """Whether the copy is being deleted, and nobody waits for a kubelet to say that it has stopped.

    Either it has no node, or it was deleted by force and only a finalizer keeps it.
    """
    forced = copy["metadata"].get("deletionGracePeriodSeconds") == 0
    return deleting(copy) and (
        not copy["spec"].get("nodeName") or (forced and _is_overdue(copy, now))
    )


def _is_overdue(copy: Json, now: float) -> bool:
    """Whether the copy is being deleted, and is still unfinished when the wait for it is over."""
    return deleting(copy) and not finished(copy) and wait_left(copy, now) <= 0


def _awaits_start(pod: Json, copy: Json) -> bool:
    """Whether `copy` is the one on the pod's record, and the pod has not started yet."""
    status = pod["status"]
    containers = [*status.get("initContainerStatuses", []), *status.get("containerStatuses", [])]
    started = status["phase"] != "Pending" or any("containerID" in each for each in containers)
    return not started and marks.record_on(pod) == marks.record_of(copy)


def must_look_for_copy(pod: Json, last: Json | None, *, watched: bool) -> bool:
    """Whether to ask the provider for a copy that the cache does not have.

    `last` is the final state of a copy that left the cache, and `watched` says whether the cache
    covers the copy's namespace.
    """
    if not watched and not finished(pod):
        return True
    if deleting(pod) and last and deleting(last):
        return False  # The watch showed the deletion that vk asked for.
    return next_step(pod, None, 0) in (Step.RELEASE, Step.FAIL)


def may_release_unseen(pod: Json) -> bool:
    """Whether to complete a pod's deletion although the provider forbids vk to read its copy."""
    return deleting(pod) and (finished(pod) or not may_have_run(pod))


def was_removed(pod: Json, last: Json | None) -> bool:
    """Whether `last`, a copy that left the cache, is the pod's, and the provider removed it."""
    if not last or marks.record_on(pod) != marks.record_of(last):
        return False
    return bool(last["metadata"].get("deletionGracePeriodSeconds") == 0)


def needs_final_status(pod: Json, last: Json | None) -> bool:
    """Whether to write a final status to the pod. `last` is its copy's last known state.

    The copy's own result is always written. vk makes up a status only for a pod that will still
    exist afterwards.
    """
    stays = not deleting(pod) or bool(pod["metadata"].get("finalizers"))
    return not finished(pod) and (stays or bool(last and finished(last)))


def only_readiness_returns(pod: Json, wanted: Json) -> bool:
    """Whether `wanted` restores Ready on a pod that lost Ready but kept ContainersReady.

    That is the state in which the consumer leaves the pods of a node that is not Ready.
    """

    def holds(obj: Json, kind: str) -> bool:
        return condition(obj, kind).get("status") == "True"

    was_cleared = holds(pod, "ContainersReady") and not holds(pod, "Ready")
    return was_cleared and holds({"status": wanted}, "Ready")


def may_have_run(pod: Json) -> bool:
    """Whether the pod has left Pending, or has a copy on record."""
    phase = (pod.get("status") or {}).get("phase", "Pending")
    return phase != "Pending" or marks.record_on(pod) is not None


def awaits_release(pod: Json) -> bool:
    """Whether the pod is being deleted, and stays until its node deletes it again.

    The API server first stores a grace period of 0, and then removes the pod. If it fails between
    the two, and no finalizer is left whose removal would finish the job, the pod stays.
    """
    meta = pod["metadata"]
    return deleting(pod) and bool(
        meta.get("deletionGracePeriodSeconds") or not meta.get("finalizers")
    )


def grace_of(pod: Json) -> int | None:
    """Return the grace period for deleting the pod's copy, or None if the pod has none set.

    The result is at least 1, since with 0 the copy would vanish while it still ran.
    """
    asked = pod["metadata"].get("deletionGracePeriodSeconds")
    return None if asked is None else max(1, int(asked))


def needs_deleting(copy: Json, grace: int | None) -> bool:
    """Whether the copy has yet to be deleted, or was given a longer grace period than `grace`."""
    if not deleting(copy):
        return True
    if grace is None or finished(copy):
        return False
    return bool(grace < copy["metadata"].get("deletionGracePeriodSeconds", 0))


def wait_left(copy: Json, now: float) -> float:
    """Return the seconds until a copy that is being deleted counts as overdue."""
    return seconds(copy["metadata"]["deletionTimestamp"]) + OVERDUE_AFTER - now


def deadline_left(pod: Json, now: float) -> float | None:
    """Return the seconds left of the pod's activeDeadlineSeconds, or None if none are running.

    The time for which a pod is held counts too.
    """
    limit, start = pod["spec"].get("activeDeadlineSeconds"), pod["status"].get("startTime")
    return seconds(start) + limit - now if limit and start else None
