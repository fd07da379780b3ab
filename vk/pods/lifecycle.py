"""Takes each pod through its life, one step at a time.

Every write to a pod's status names the version that it was decided on, and every deletion a UID,
so a decision made from a stale cache is refused instead of carried out.
"""

import logging
import time
from dataclasses import dataclass, field

from vk.kube.api import JSON_PATCH
from vk.kube.backoff import Backoff, jitter
from vk.kube.cache import Key, key_of
from vk.kube.errors import ApiError
from vk.kube.queue import WorkQueue
from vk.kube.resources import PODS, Json, timestamp
from vk.kube.status import condition, deleting, finished
from vk.pods import changes, marks, status, steps
from vk.pods.copier import Copier, earlier_copy, refusal
from vk.pods.events import REPEAT_AFTER, Events
from vk.pods.marks import Held
from vk.pods.steps import Step
from vk.pods.translate import runs_once
from vk.pods.view import View

log = logging.getLogger(__name__)

WORKERS = 16
FIRST_RETRY = 0.5
LONGEST_RETRY = 10.0
POLL = 10.0  # For a copy that no watch covers, or that its watch has yet to show.
FIRST_REPORT = 1.0  # Waiting this long for the provider's kubelet to speak saves a write.
AUTHORIZER_LAG = 5.0  # For this long after a pod arrives, the consumer's 403 means "not yet".


@dataclass(slots=True)
class _Memo:
    """What saves requests or sharpens a report. Nothing is lost with it."""

    since: float = field(default_factory=time.monotonic)
    overwritten: str = ""  # The pod's version that the last write replaced.
    ungated: bool = False
    has_tokens: bool = False
    cut_short: bool = False  # The copy was seen being deleted before it had finished.
    last: Json | None = None  # The copy's final state.
    retry: Backoff | None = None

    def next_retry(self) -> float:
        self.retry = self.retry or Backoff(FIRST_RETRY, LONGEST_RETRY)
        return self.retry.next()


class Lifecycle:
    def __init__(self, view: View, copier: Copier, events: Events, *, routed: bool) -> None:
        self._view = view
        self._copier = copier
        self._events = events
        self._routed = routed
        self._queue: WorkQueue[Key] = WorkQueue("pods")
        self._memos: dict[str, _Memo] = {}  # By the pod's UID.
        view.pods.listen(self._pod_changed)
        view.copies.listen(self._copy_changed)

    async def run(self) -> None:
        for key in list(self._view.pods.keys()):
            self._queue.add(key)
        await self._queue.run(self._reconcile, WORKERS)

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        if old and marks.replaced(old, new):
            self._memos.pop(old["metadata"]["uid"], None)
        if new:
            if new["metadata"]["uid"] not in self._memos:
                self._memos[new["metadata"]["uid"]] = _Memo()
            self._view.enqueue(self._queue, key_of(new))

    def _copy_changed(self, old: Json | None, new: Json | None) -> None:
        if new:
            if deleting(new) and not finished(new) and (memo := self._memo_for(new)):
                memo.cut_short = True
            self._view.enqueue(self._queue, marks.origin(new))
        if old and marks.replaced(old, new):
            if memo := self._memo_for(old):
                memo.last, memo.ungated = old, False
            self._view.enqueue(self._queue, marks.origin(old))

    def _memo_for(self, copy: Json) -> _Memo | None:
        return self._memos.get(marks.annotation(copy, marks.UID))

    async def _reconcile(self, key: Key) -> None:
        view = self._view
        if not (pod := view.pods.get(key)):
            return
        memo = self._memos[pod["metadata"]["uid"]]
        if pod["metadata"]["resourceVersion"] == memo.overwritten:
            return  # The cache has yet to show the last write, and will bring this key back.
        place = view.place(pod)
        try:
            if place and not view.copies.knows(place[0]) and (deleting(pod) or not finished(pod)):
                self._queue.add_after(key, jitter(POLL))
                copy = await view.live_copy(pod)
            else:
                copy = view.cached_copy(pod)
            await self._take(steps.next_step(pod, copy, time.time()), pod, copy, memo)
        except ApiError as error:
            if not place or (error.role, error.status) != ("provider", 403):
                raise
            await self._shut_out(pod, place, error, memo)

    async def _take(self, step: Step, pod: Json, copy: Json | None, memo: _Memo) -> None:
        provider = self._view.provider
        if step is Step.CREATE:
            await self._create(pod, memo)
        elif step in (Step.RELEASE, Step.FAIL):
            await self._end(pod, copy, memo)
        elif copy and step is Step.FOLLOW:
            await self._follow(pod, copy, memo)
        elif copy and step is Step.STOP:
            grace = steps.grace_of(pod)
            await provider.delete(PODS.of(copy), uid=copy["metadata"]["uid"], grace=grace)
        elif step is Step.DISCARD:
            live = await self._view.live_pod(key_of(pod))
            copy = await self._view.live_copy(live) if live else None
            if live and copy and steps.next_step(live, copy, time.time()) is Step.DISCARD:
                log.info("deleting the copy of %s, which may not run again", _name(pod))
                await provider.delete(PODS.of(copy), uid=copy["metadata"]["uid"])

    async def _create(self, pod: Json, memo: _Memo) -> None:
        memo.last, memo.cut_short = None, False  # Of a copy that went before it was recorded.
        place = self._view.place(pod)
        earlier = self._view.copies.get(place) if place else None
        try:
            if earlier and marks.origin(earlier) == key_of(pod):
                if finished(earlier) and time.monotonic() - memo.since < AUTHORIZER_LAG:
                    self._queue.add_after(key_of(pod), AUTHORIZER_LAG)
                    return  # It is about to go, which is not worth a warning.
                raise earlier_copy()
            await self._copier.create(pod)
            memo.has_tokens = True
        except Held as why:
            await self._hold(pod, why, memo)
        except ApiError as error:
            if (error.role, error.status) != ("consumer", 403):
                raise
            if (age := time.monotonic() - memo.since) < AUTHORIZER_LAG:
                self._queue.add_after(key_of(pod), max(age, 0.02))
            else:
                await self._hold(pod, Held("ConsumerRefused", error.message), memo)

    async def _hold(self, pod: Json, why: Held, memo: _Memo) -> None:
        key, now = key_of(pod), timestamp()
        wanted = status.held(pod, why, now)
        left = steps.deadline_left(pod | {"status": wanted}, time.time())
        # A request whose answer was lost may have made a copy after all.
        if left is not None and left <= 0 and not await self._view.live_copy(pod):
            message = "Pod was active on the node longer than the specified deadline"
            wanted = status.ended(pod, wanted, now) | {"reason": "DeadlineExceeded"}
            wanted["message"] = message
        else:
            wait = REPEAT_AFTER if why.final else memo.next_retry()
            self._queue.add_after(key, wait if left is None else min(wait, max(left, 1.0)))
            self._events.warn(pod, why.reason, str(why))
        await self._write(pod, wanted, memo)

    async def _follow(self, pod: Json, copy: Json, memo: _Memo) -> None:
        key, remote = key_of(pod), copy["metadata"]["namespace"]
        wait = memo.since + FIRST_REPORT - time.monotonic()
        if wait > 0 and not (runs_once(pod) or copy["status"].get("containerStatuses")):
            self._queue.add_after(key, wait)
            return
        wanted = self._status(pod, copy, memo)
        if deleting(copy):
            self._queue.add_after(key, steps.patience_left(copy, time.time()))
        if _only_readiness_returns(pod, wanted):
            # The consumer clears it when the node is not ready, and then our cache is stale too.
            live = await self._view.live_copy(pod)
            if (
                not live
                or live["metadata"]["resourceVersion"] != copy["metadata"]["resourceVersion"]
            ):
                self._queue.add_after(key, POLL)
                return
        address = ",".join(entry["ip"] for entry in copy["status"].get("podIPs") or [])
        if not await self._write(pod, wanted, memo, address):
            return
        if deleting(pod) or deleting(copy) or finished(copy):
            return
        if marks.gated(copy) and not memo.ungated:  # The consumer now has the record.
            await self._copier.ungate(copy)
            memo.ungated = True
        if self._view.peering.namespaces.get(key[0]) != remote:
            self._warn_stray(pod, remote)
            return
        if changes.outdated(pod, copy) and not await self._copier.update(pod):
            self._queue.add_after(key, memo.next_retry())
        if not memo.has_tokens:  # Their Secret may have gone while no replica led.
            await self._copier.tokens.provide(pod)
            memo.has_tokens = True

    async def _end(self, pod: Json, copy: Json | None, memo: _Memo) -> None:
        """Give the pod its final status and, if it is being deleted, let it go."""
        seen_to_go = deleting(pod) and memo.last and deleting(memo.last)
        if not copy and not seen_to_go and await self._view.live_copy(pod):
            self._queue.add_after(key_of(pod), POLL)
            return
        if copy and not finished(copy):
            # Giving up must not rest on a watch that has gone quiet.
            live = await self._view.live_copy(pod)
            if live and not finished(live) and await self._view.has_ready_node(live):
                self._queue.add_after(key_of(pod), POLL)  # Its kubelet is slow, not dead.
                await self._write(pod, self._status(pod, copy, memo), memo)
                return
            copy = live or copy
        await self._finish(pod, copy or memo.last, memo)

    async def _finish(self, pod: Json, last: Json | None, memo: _Memo) -> None:
        # A made-up last status is worth a write only if the pod stays to show it.
        unseen = deleting(pod) and not pod["metadata"].get("finalizers")
        if not finished(pod) and (not unseen or (last and finished(last))):
            now, record = timestamp(), marks.record_on(pod)
            if last and record and record != marks.record_of(last):
                last = None  # A second copy says nothing about the first.
            wanted = self._status(pod, last, memo) if last else pod["status"]
            if not deleting(pod) and not finished({"status": wanted}):
                wanted = status.disrupted(wanted, now)
            if not await self._write(pod, status.ended(pod, wanted, now), memo):
                return
        memo.last = None
        if deleting(pod) and pod["metadata"].get("deletionGracePeriodSeconds"):
            await self._view.consumer.delete(PODS.of(pod), uid=pod["metadata"]["uid"], grace=0)

    async def _shut_out(self, pod: Json, place: Key, error: ApiError, memo: _Memo) -> None:
        """The provider denies vk the namespace, which says nothing about the copy."""
        stray = place[0] not in self._view.local
        if deleting(pod) and (stray or not steps.may_have_run(pod)):
            if stray:
                log.warning(
                    "%s is deleted, but its copy %s/%s remains: %s", _name(pod), *place, error
                )
            await self._finish(pod, None, memo)
        elif not steps.may_have_run(pod) and (why := refusal(error, place[0])):
            await self._hold(pod, why, memo)
        elif stray:
            self._warn_stray(pod, place[0])
        else:
            self._events.warn(pod, "ProviderRefused", f"vk cannot follow the pod: {error}")
            self._queue.add_after(key_of(pod), memo.next_retry())

    def _warn_stray(self, pod: Json, remote: str) -> None:
        message = (
            f"The pod runs in the provider's namespace {remote}, to which its own is no longer "
            "offloaded. Its tokens and configuration are not kept up. Delete the pod, or restore "
            f"--offload {pod['metadata']['namespace']}={remote}."
        )
        self._events.warn(pod, "NamespaceNotOffloaded", message)

    def _status(self, pod: Json, copy: Json, memo: _Memo) -> Json:
        now = timestamp()
        wanted = status.mirrored(pod, copy, now, routed=self._routed)
        if deleting(copy) and not deleting(pod):
            # The deletion of a pod that has finished has no grace period.
            cut_short = (
                memo.cut_short
                or not finished(copy)
                or copy["metadata"].get("deletionGracePeriodSeconds")
                or pod["status"].get("reason") in (status.DELETED, status.EVICTED)
                or not runs_once(pod)
            )
            if cut_short:
                return status.disrupted(wanted, now)
        return wanted

    async def _write(self, pod: Json, wanted: Json, memo: _Memo, address: str = "") -> bool:
        """False if the pod has changed or gone since it was read."""
        meta = pod["metadata"]
        version = meta["resourceVersion"]
        patch: list[Json] = [
            {"op": "replace", "path": "/metadata/resourceVersion", "value": version}
        ]
        if address and address != marks.annotation(pod, marks.POD_IP):
            notes = (meta.get("annotations") or {}) | {marks.POD_IP: address}
            patch.append({"op": "add", "path": "/metadata/annotations", "value": notes})
        elif status.same(wanted, pod["status"]):
            return True
        try:
            stored = await self._patch(pod, patch, wanted)
        except ApiError as error:
            if error.status not in (404, 409):
                raise
            return False
        if stored["metadata"]["resourceVersion"] != version:
            memo.overwritten = version
        if finished(stored) and (reason := wanted.get("reason")) in (
            status.DELETED,
            status.EVICTED,
        ):
            self._events.warn(pod, reason, wanted.get("message", ""))
        return True

    async def _patch(self, pod: Json, patch: list[Json], wanted: Json) -> Json:
        async def send(steps: list[Json], value: Json) -> Json:
            body = [*steps, {"op": "add", "path": "/status", "value": value}]
            return await self._view.consumer.patch(PODS.of(pod, "status"), body, JSON_PATCH)

        try:
            return await send(patch, wanted)
        except ApiError as error:
            if error.status != 422:
                raise
            log.debug("the consumer refused details of the status of %s: %s", _name(pod), error)
            return await send(patch[:1], status.plain(wanted))


def _only_readiness_returns(pod: Json, wanted: Json) -> bool:
    def holds(obj: Json, kind: str) -> bool:
        return condition(obj, kind).get("status") == "True"

    return (
        holds(pod, "ContainersReady")
        and not holds(pod, "Ready")
        and holds({"status": wanted}, "Ready")
    )


def _name(pod: Json) -> str:
    return "/".join(key_of(pod))
