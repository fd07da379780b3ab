"""Finds what has changed in the provider's idle namespaces, which have no watch.

Watching a namespace is enough to put it right: its objects then reach their controllers.
"""

import asyncio
import contextlib

from vk.copies.view import View
from vk.kube.backoff import Backoff
from vk.kube.errors import KubeError

PAUSE = 0.2  # Between two namespaces, so that hundreds cost little at any moment.
REST = 10.0  # Between two rounds.


class Sweep:
    """Watches each mapped namespace once, and again whenever a list shows that it has changed."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._swept: set[str] = set()
        self._due = asyncio.Event()  # There is a new namespace to sweep.
        view.listen(self._sweep_again)

    async def run(self) -> None:
        """Sweep every mapped namespace, then recheck the idle ones, until cancelled."""
        self._swept.clear()
        async with asyncio.TaskGroup() as group:
            group.create_task(self._sweep())
            group.create_task(self._look_for_changes())

    def _sweep_again(self, remotes: set[str]) -> None:
        self._swept -= remotes
        self._due.set()

    async def _sweep(self) -> None:
        """Watch each namespace that has not been swept, as soon as vk may list its pods."""
        view, backoff = self._view, Backoff(PAUSE, REST)
        while True:
            self._due.clear()
            for remote in [each for each in view.mapped if each not in self._swept]:
                if await self._watch_briefly(remote) and remote in view.mapped:
                    self._swept.add(remote)
                await asyncio.sleep(PAUSE)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(backoff.next()):
                    await self._due.wait()
                backoff.reset()

    async def _watch_briefly(self, remote: str) -> bool:
        """Watch the namespace until its objects are listed, and return whether they were."""
        view = self._view
        try:
            if not view.watches.is_watched(remote):
                await view.copies.new_cache(remote).count_live()  # One request, if it is forbidden.
        except KubeError:
            return False
        view.watches.use(remote, briefly=True)
        copies, *others = (kind.caches[remote] for kind in view.watches.kinds)
        await view.watches.ready(remote, briefly=True)
        return copies.synced.is_set() and all(cache.answered.is_set() for cache in others)

    async def _look_for_changes(self) -> None:
        """Keep polling the swept, unwatched namespaces, and sweep again any that has changed."""
        while True:
            await asyncio.sleep(REST)
            for remote in list(self._swept):
                if not self._view.watches.is_watched(remote) and await self._has_changed(remote):
                    self._sweep_again({remote})
                await asyncio.sleep(PAUSE)

    async def _has_changed(self, remote: str) -> bool:
        """Whether an idle namespace has a pod's copy, or more or fewer Services than vk left there.

        A restore of the provider can bring a copy back. A namespace that is made again is empty.
        """
        view = self._view
        try:
            for kind in view.watches.kinds:
                left = kind.left_in.get(remote, 0)
                is_checked = (left and kind.is_own) or kind is view.copies
                if is_checked and await kind.new_cache(remote).count_live() != left:
                    return True
        except KubeError:
            return True  # `_sweep` waits until the namespace can be read.
        return False
