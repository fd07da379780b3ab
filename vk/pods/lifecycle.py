"""Takes each pod through its life, one step at a time. `steps.py` has the rules.

Every deletion names a UID, and every status a resourceVersion, so a decision made from a stale
cache is refused instead of carried out.
"""

import logging
import time

from vk.copies import marks, placeholders
from vk.copies.creation import remove_finalizer
from vk.copies.events import Events
from vk.copies.stopping import delete_copy
from vk.copies.view import View
from vk.kube.backoff import jitter
from vk.kube.cache import Key, key_of
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, Json, timestamp
from vk.kube.status import deleting, finished
from vk.peering import remedies
from vk.pods import changes, outcome, status, steps
from vk.pods.addresses import with_pod_ip
from vk.pods.anti_affinity import AntiAffinity
from vk.pods.copier import Copier, refusal
from vk.pods.moving import runs_once
from vk.pods.progress import Progress
from vk.pods.results import Results
from vk.pods.starter import AUTHORIZER_LAG, Starter
from vk.pods.status_writer import StatusWriter
from vk.pods.steps import Step

log = logging.getLogger(__name__)

WORKERS = 16
POLL = 10.0  # How often to ask for a copy that the watch does not show.
FIRST_REPORT = 2.0  # A copy that starts within this time needs no status that says it will.


class Lifecycle:
    """The controller of the node's pods. Its keys are those of the pods in the consumer."""

    def __init__(
        self, view: View, copier: Copier, anti_affinity: AntiAffinity, events: Events
    ) -> None:
        self._view = view
        self._copier = copier
        self._events = events
        self._routed = view.live.options.routed_pod_network
        self._statuses = StatusWriter(view, events)
        self._results = Results(view.pods)
        self._progress: dict[str, Progress] = {}  # By the pod's UID.
        self.controller = Controller("pods", self._reconcile, view.pods.keys, view, WORKERS)
        self.controller.watch(view.pods, self._pod_changed)
        self.controller.watch(view.copies, self._copy_changed)
        self._starter = Starter(
            view, copier, anti_affinity, events, self._statuses, self.controller.add
        )
        self._blocks = view.live.blocks
        view.live.listen(self._options_changed)
        view.watches.listen(lambda remote: self._retry_now({remote}))
        view.listen(lambda remotes: self._retry_now(remotes or set(view.local)))

    def _options_changed(self) -> None:
        """Queue every pod when the blocks of pod IPs have changed."""
        if self._blocks != self._view.live.blocks:
            self._blocks = self._view.live.blocks
            self.controller.resync()

    def _retry_now(self, remotes: set[str]) -> None:
        """End the backoff of the pods for these provider namespaces, whose obstacle may be gone."""
        namespaces = set(map(self._view.local.get, remotes))
        for progress in self._progress.values():
            if progress.retry and progress.key[0] in namespaces:
                progress.retry, progress.refused_until = None, 0.0
                self.controller.add(progress.key)

    def _pod_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Start or drop the pod's Progress, and yield the pod's key unless the pod is gone."""
        if old and marks.replaced(old, new):
            self._progress.pop(old["metadata"]["uid"], None)
        if new:
            if new["metadata"]["uid"] not in self._progress:
                self._progress[new["metadata"]["uid"]] = Progress(key)
            yield key

    def _copy_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Note in Progress how the copy ended, and yield the key of the copy's pod."""
        if new and deleting(new) != finished(new) and (progress := self._progress_for(new)):
            progress.interrupted = deleting(new)  # Whichever of the two came first.
        if old and marks.replaced(old, new) and (progress := self._progress_for(old)):
            progress.last, progress.ungated = old, None
        for copy in filter(None, (old, new)):
            yield marks.origin(copy)

    def _progress_for(self, copy: Json) -> Progress | None:
        return self._progress.get(marks.annotation(copy, marks.UID))

    async def _reconcile(self, key: Key) -> None:
        """Take the next step that brings one pod and its copy in line."""
        if not (pod := self._view.pods.get(key)) or self._statuses.is_outdated(pod):
            return  # The cache's next change queues the key again.
        self.controller.cancel_delay(key)  # Each step asks anew for the next look that it needs.
        progress = self._progress[pod["metadata"]["uid"]]
        if placeholders.is_placeholder(pod):
            await self._sync_placeholder(pod, progress)
            return
        if not finished(pod) and (result := self._results.of(pod)):
            log.info("%s had finished before the consumer was restored", _name(pod))
            await self._statuses.write(pod, result)
            return
        try:
            copy = await self._find_copy(pod, progress)
            await self._decide_interrupted(pod, copy, progress)
            await self._take(steps.next_step(pod, copy, time.time()), pod, copy, progress)
        except ApiError as error:
            place = self._view.place(pod)
            if not place or (error.role, error.status) != ("provider", 403):
                raise
            await self._forbidden(pod, place, error, progress)

    async def _decide_interrupted(self, pod: Json, copy: Json | None, progress: Progress) -> None:
        """Decide whether a deletion interrupted the copy, if vk did not see which came first."""
        if not copy or not deleting(copy) or deleting(pod) or finished(pod):
            return
        if progress.interrupted is not None:
            return
        interrupted = outcome.was_interrupted(pod, copy)
        if interrupted is None:
            interrupted = outcome.events_show_interruption(await self._events.about(copy))
        # With nothing to go by, an exit status of 0 does not count. Any other is a failure anyway.
        succeeded = copy["status"].get("phase") == "Succeeded"
        progress.interrupted = succeeded if interrupted is None else interrupted

    async def _find_copy(self, pod: Json, progress: Progress) -> Json | None:
        """Return the pod's copy. If the cache lacks it for want of vk's marks, put those back."""
        view, uid = self._view, pod["metadata"]["uid"]
        place, copy = view.place(pod), view.cached_copy(pod)
        if copy or not place:
            view.unmarked.discard(uid)
            return copy
        if not view.copies.covers(place[0]):
            await view.watches.ready(place[0])
            if copy := view.cached_copy(pod):
                return copy
        watched = view.copies.covers(place[0])
        must_look = steps.must_look_for_copy(pod, progress.last, watched=watched)
        if not must_look and uid not in view.unmarked:
            return None
        if (copy := await view.live_copy(pod)) or not watched:
            self.controller.add(key_of(pod), jitter(POLL))
        if not copy or await self._copier.mark(pod, copy):
            view.unmarked.discard(uid)
        else:
            view.unmarked.add(uid)
            message = (
                "The provider's admission removes vk's labels or annotations from the copy, so "
                "changes to the pod do not follow. Make it keep those that start with vk/."
            )
            self._events.warn(pod, "ProviderRefused", message)
        return copy

    async def _take(self, step: Step, pod: Json, copy: Json | None, progress: Progress) -> None:
        """Carry out the step that `steps.next_step` chose."""
        provider = self._view.provider
        if step is Step.CREATE:
            await self._starter.start(pod, progress)
        elif step in (Step.RELEASE, Step.FAIL):
            await self._end(pod, copy, progress)
        elif copy and step is Step.SYNC:
            await self._sync(pod, copy, progress)
        elif copy and step is Step.STOP:
            await delete_copy(provider, copy, steps.grace_of(pod))
        elif copy and step is Step.REMOVE_FINALIZER:
            await remove_finalizer(provider, copy)
        elif copy and step is Step.EVICT:
            await self._evict(pod, copy, progress)
        elif step is Step.DISCARD:
            live = await self._view.live_pod(key_of(pod))
            copy = await self._view.live_copy(live) if live else None
            if live and copy and steps.next_step(live, copy, time.time()) is Step.DISCARD:
                log.info("deleting the copy of %s, which may not run again", _name(pod))
                await provider.delete(PODS.of(copy), uid=copy["metadata"]["uid"])

    async def _evict(self, pod: Json, copy: Json, progress: Progress) -> None:
        """Delete the pod if its copy's node is dead. It stays Terminating while the copy does."""
        live = await self._view.live_copy(pod)
        overdue = live and steps.next_step(pod, live, time.time()) is Step.EVICT
        if live and overdue and not await self._view.has_ready_node(live):
            message = "The provider is deleting the pod's copy, on a node that is not Ready."
            self._events.warn(pod, status.EVICTED, message)
            grace = max(1, pod["spec"].get("terminationGracePeriodSeconds", 1))
            await self._view.consumer.delete(PODS.of(pod), uid=pod["metadata"]["uid"], grace=grace)
        else:
            await self._sync(pod, copy, progress)

    async def _sync_placeholder(self, pod: Json, progress: Progress) -> None:
        if deleting(pod):
            await self._release(pod, progress)
        elif not finished(pod):
            reason, message = placeholders.explanation(pod)
            await self._statuses.write(pod, status.placeholder(pod, reason, message, timestamp()))

    async def _sync(self, pod: Json, copy: Json, progress: Progress) -> None:
        """Write the copy's status to the pod, and then pass the pod's changes on to the copy."""
        key = key_of(pod)
        wait = progress.since + FIRST_REPORT - time.monotonic()
        if wait > 0 and not runs_once(pod) and copy["status"].get("phase") == "Pending":
            self.controller.add(key, wait)
            return
        wanted = self._status(pod, copy, progress)
        if deleting(copy):
            left = steps.wait_left(copy, time.time())
            self.controller.add(key, left if left > 0 else POLL)
        if steps.only_readiness_returns(pod, wanted):
            # The node was not Ready, so the cache of copies may be out of date too.
            live = await self._view.live_copy(pod)
            if not live or _version(live) != _version(copy):
                self.controller.add(key, POLL)
                return
        pod_ip = ",".join(entry["ip"] for entry in copy["status"].get("podIPs") or [])
        written = await self._statuses.write(pod, wanted, pod_ip)
        if written and not (deleting(pod) or deleting(copy) or finished(copy)):
            await self._pass_on(pod, copy, progress)

    async def _pass_on(self, pod: Json, copy: Json, progress: Progress) -> None:
        """Lift the copy's scheduling gate and apply the pod's changes. Follows a status write."""
        view, key, remote = self._view, key_of(pod), copy["metadata"]["namespace"]
        if marks.gated(copy) and progress.ungated != (lists := view.copies.lists(remote)):
            if refused := await self._copier.ungate(copy):
                self.controller.add(key, progress.next_retry())
                progress.gate_refusal = progress.gate_refusal or refused
                self._events.warn(pod, "ProviderRefused", progress.gate_refusal)
                return
            progress.ungated = lists
        if not view.is_in_mapped_namespace(pod, remote):
            self._warn_unmapped(pod, remote)
            if view.local.get(remote) != key[0]:
                return  # Another namespace is mapped there now.
        if changes.outdated(pod, copy) and pod["metadata"]["uid"] not in view.unmarked:
            update = await self._copier.update(pod)
            if update.refused:
                progress.refused = (progress.refused or {}) | update.refused
                self.controller.add(key)
            if not update.complete:
                self.controller.add(key, progress.next_retry())
        if not progress.resumed:
            await self._copier.resume(pod, copy)
            progress.resumed = True

    async def _end(self, pod: Json, copy: Json | None, progress: Progress) -> None:
        """Give the pod its final status and, if it is being deleted, complete the deletion."""
        if copy and not finished(copy):
            # The watch may have missed the copy's end, so ask before giving up on it.
            live = await self._view.live_copy(pod)
            if live and not finished(live) and await self._view.has_ready_node(live):
                self.controller.add(key_of(pod), POLL)  # Its kubelet is slow, not dead.
                await self._statuses.write(pod, self._status(pod, copy, progress))
                return
            copy = live or copy
        last = copy or progress.last
        await self._decide_interrupted(pod, last, progress)
        await self._finish(pod, last, progress)

    async def _finish(self, pod: Json, last: Json | None, progress: Progress) -> None:
        """Write the pod's final status from `last`, its copy's last state, and release the pod."""
        if steps.needs_final_status(pod, last):
            if last and marks.record_on(pod) not in (None, marks.record_of(last)):
                last = None  # A second copy says nothing about the first.
            known = self._status(pod, last, progress) if last else pod["status"]
            if not await self._statuses.write(pod, status.final(pod, known, timestamp())):
                return
        progress.last = None
        await self._release(pod, progress)

    async def _release(self, pod: Json, progress: Progress) -> None:
        """Complete a Terminating pod's deletion, as a kubelet does once the pod has stopped."""
        # The watch shows a released pod once more before it goes, with a grace period of 0.
        if steps.awaits_release(pod) and progress.released != (lists := self._view.pods.lists):
            await self._view.consumer.delete(PODS.of(pod), uid=pod["metadata"]["uid"], grace=0)
            progress.released = None if pod["metadata"].get("finalizers") else lists

    async def _forbidden(self, pod: Json, place: Key, error: ApiError, progress: Progress) -> None:
        """Handle a 403 from the provider, which says nothing about whether the copy exists."""
        view, remote = self._view, place[0]
        view.watches.refused(remote)
        if steps.may_release_unseen(pod):
            await self._finish(pod, None, progress)
        elif steps.was_removed(pod, progress.last):  # As when its namespace is deleted.
            await self._finish(pod, progress.last, progress)
        elif (lag_left := progress.since + AUTHORIZER_LAG - time.monotonic()) > 0:
            # However long the backoff has grown, the refusal is reported once the lag is over.
            self.controller.add(key_of(pod), min(progress.next_retry(), lag_left))
        elif not steps.may_have_run(pod) and (why := refusal(error, remote, view.peering)):
            await self._starter.hold(pod, why, progress)
        else:
            self.controller.add(key_of(pod), progress.next_retry())
            if view.is_in_mapped_namespace(pod, remote):
                remedy = f"`vk doctor {view.peering.name}` says why."
                self._events.warn(
                    pod, status.REFUSED, f"vk cannot follow the pod: {error}. {remedy}"
                )
            else:
                self._warn_unmapped(pod, remote)
                await self._statuses.write(pod, status.no_longer_offloaded(pod, timestamp()))

    def _warn_unmapped(self, pod: Json, remote: str) -> None:
        remedy = remedies.offload(self._view.peering, f"{pod['metadata']['namespace']}={remote}")
        message = (
            f"The pod runs in the provider's namespace {remote}, to which its own is no longer "
            "offloaded. vk can serve and stop it only while it keeps its rights there. "
            f"{remedy}, or delete the pod in both clusters."
        )
        self._events.warn(pod, "NamespaceNotOffloaded", message)

    def _status(self, pod: Json, copy: Json, progress: Progress) -> Json:
        """Return the status that the pod should have, given its copy's."""
        now = timestamp()
        wanted = status.mirrored(
            pod, copy, now, routed=self._routed, gate_refusal=progress.gate_refusal
        )
        if self._view.live.options.pod_ips:
            wanted = with_pod_ip(wanted, pod, copy, self._blocks)
        if not self._view.is_in_mapped_namespace(pod, copy["metadata"]["namespace"]):
            wanted = status.no_longer_offloaded(pod | {"status": wanted}, now)
        wanted = status.with_refused(wanted, progress.refused or {}, now)
        taken_away = deleting(copy) and not deleting(pod)
        if taken_away and (progress.interrupted is not False or not runs_once(pod)):
            return status.disrupted(wanted, now)
        return wanted


def _version(obj: Json) -> str:
    return str(obj["metadata"]["resourceVersion"])


def _name(pod: Json) -> str:
    return "/".join(key_of(pod))
