"""Deletes copies whose pods are gone: deleted by force, or while vk was away."""

import logging

from vk.kube.cache import Key, key_of
from vk.kube.queue import WorkQueue
from vk.kube.resources import PODS, Json
from vk.pods import marks, steps
from vk.pods.view import View

log = logging.getLogger(__name__)

WORKERS = 8
RECHECK = 10.0


class Orphans:
    def __init__(self, view: View) -> None:
        self._view = view
        self._queue: WorkQueue[Key] = WorkQueue("orphans")
        self._graces: dict[Key, tuple[str, int | None]] = {}  # With the UID that each was for.
        view.pods.listen(self._pod_changed)
        view.copies.listen(self._copy_changed)

    async def run(self) -> None:
        for key in self._view.copies.everything():
            self._queue.add(key)
        await self._queue.run(self._reconcile, WORKERS)

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        if not old or not marks.replaced(old, new):
            return
        if self._view.leading and (place := self._view.place(old)):
            self._graces[place] = old["metadata"]["uid"], steps.grace_of(old)
            self._queue.add(place)

    def _copy_changed(self, old: Json | None, new: Json | None) -> None:
        if new and (not old or marks.replaced(old, new)):
            self._view.enqueue(self._queue, key_of(new))

    async def _reconcile(self, key: Key) -> None:
        view, asked = self._view, self._graces.get(key)
        if view.copies.knows(key[0]):
            copy = view.copies.get(key)
        else:
            copy = await view.live_at(key)
        # Labels alone do not make a copy: people clone pods, with `kubectl debug` for one.
        if copy and view.peering.owns(copy) and _is_in_its_place(copy):
            own = asked and asked[0] == marks.annotation(copy, marks.UID)
            await self._collect(copy, asked[1] if asked and own else None)
        if self._graces.get(key) == asked:
            self._graces.pop(key, None)

    async def _collect(self, copy: Json, grace: int | None) -> None:
        view, origin = self._view, marks.origin(copy)
        if not steps.needs_deleting(copy, grace) or marks.is_copy_of(copy, view.pods.get(origin)):
            return
        if marks.is_copy_of(copy, await view.live_pod(origin)):
            self._queue.add_after(key_of(copy), RECHECK)  # The cache is behind.
            return
        log.info("deleting the copy of %s/%s, which is gone", *origin)
        await view.provider.delete(PODS.of(copy), uid=copy["metadata"]["uid"], grace=grace)


def _is_in_its_place(copy: Json) -> bool:
    (remote, name), origin = key_of(copy), marks.origin(copy)
    return all(origin) and name == marks.copy_name(remote, origin[1])
