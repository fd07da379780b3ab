"""Deletes copies whose pods are gone: deleted by force, or while vk was away.

It also deletes the spare copy of a pod whose namespace was mapped elsewhere just as it started.

When the peering itself is about to go, this also takes vk's finalizer off every copy.
"""

import logging

from vk.copies import marks
from vk.copies.creation import remove_finalizer
from vk.copies.stopping import delete_copy
from vk.copies.view import View
from vk.kube.cache import Key, key_of
from vk.kube.controller import Controller, Keys
from vk.kube.resources import Json
from vk.kube.status import deleting
from vk.pods import steps

log = logging.getLogger(__name__)

WORKERS = 8
RECHECK = 10.0


class Orphans:
    """The controller that deletes copies with no pod. Its keys are those of the copies."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._deleted: dict[Key, Json] = {}  # Pods that were seen to go, by their copies' keys.
        self.controller = Controller(
            "orphans", self._reconcile, view.copies.everything, view, WORKERS
        )
        self.controller.watch(view.pods, self._pod_changed)
        self.controller.watch(view.copies, self._copy_changed)

    def _pod_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """When a pod is deleted or replaced, remember the pod and yield its copy's key."""
        if not old or not marks.replaced(old, new):
            return
        if self._view.leading and (place := self._view.place(old)):
            self._deleted[place] = old
            yield place

    def _copy_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Yield the key of a copy that is new, replaced, or brought back by a restore."""
        # A restore of the provider can bring back a copy as it was before its deletion.
        if new and (not old or marks.replaced(old, new) or _revived(old, new)):
            yield key

    async def _reconcile(self, key: Key) -> None:
        """Delete the copy at `key` if it is this peering's and its pod is gone."""
        view, pod = self._view, self._deleted.get(key)
        if key[0] not in view.local:
            pass  # vk has left the namespace, and sweeps it if it is mapped again.
        elif pod and pod["metadata"]["uid"] in view.unmarked:
            if copy := await view.live_copy(pod):
                await self._delete(copy, steps.grace_of(pod), _gone(key_of(pod)))
            view.unmarked.discard(pod["metadata"]["uid"])
        else:
            copy = view.copies.get(key) if view.copies.covers(key[0]) else await view.live_at(key)
            # Labels alone do not make a copy: people clone pods, with `kubectl debug` for one.
            if copy and view.peering.owns(copy) and _is_in_its_place(copy):
                own = pod and marks.is_copy_of(copy, pod)
                await self._collect(copy, steps.grace_of(pod) if pod and own else None)
        if self._deleted.get(key) is pod:
            self._deleted.pop(key, None)

    async def _collect(self, copy: Json, grace: int | None) -> None:
        """Delete the copy if the consumer confirms that its pod is gone.

        If the pod exists and the peering is ending, only remove vk's finalizer.
        """
        view, origin = self._view, marks.origin(copy)
        if not steps.needs_deleting(copy, grace) and not marks.has_finalizer(copy):
            return
        if (pod := view.pods.get(origin)) and marks.is_copy_of(copy, pod):
            if marks.has_finalizer(copy) and view.unpeering:
                await remove_finalizer(view.provider, copy)
            await self._delete_if_spare(copy, pod)
            return
        if marks.is_copy_of(copy, await view.live_pod(origin)):
            self.controller.add(key_of(copy), RECHECK)  # The cache is behind.
        else:
            await self._delete(copy, grace, _gone(origin))

    async def _delete_if_spare(self, copy: Json, pod: Json) -> None:
        """Delete the copy if its pod has one in another namespace on record."""
        view, record = self._view, marks.record_on(pod)
        if not record and len(view.remotes(key_of(pod)[0])) > 1:
            self.controller.add(key_of(copy), RECHECK)
        elif record and record.namespace != key_of(copy)[0]:
            live = await view.live_pod(key_of(pod))
            if live and marks.record_on(live) == record:
                await self._delete(copy, None, f"a spare copy of {'/'.join(key_of(pod))}")

    async def _delete(self, copy: Json, grace: int | None, what: str) -> None:
        """Delete the copy if that is still needed, and remove vk's finalizer from it."""
        provider = self._view.provider
        if steps.needs_deleting(copy, grace):
            log.info("deleting %s", what)
            await delete_copy(provider, copy, grace)
        if marks.has_finalizer(copy):
            await remove_finalizer(provider, copy)


def _gone(origin: Key) -> str:
    """Describe the copy of a pod that is gone, for the log."""
    return f"the copy of {'/'.join(origin)}, which is gone"


def _revived(old: Json, new: Json) -> bool:
    """Whether a copy lost its deletion timestamp or got vk's finalizer back, as in a restore."""
    undeleted = deleting(old) and not deleting(new)
    return undeleted or (marks.has_finalizer(new) and not marks.has_finalizer(old))


def _is_in_its_place(copy: Json) -> bool:
    """Whether the copy has the name that vk would give a copy of the pod that its marks name."""
    (remote, name), origin = key_of(copy), marks.origin(copy)
    return all(origin) and name == marks.copy_name(remote, origin[1])
