"""The caches of the provider's namespaces, which run only while a namespace is in use.

vk has its rights by namespace, so each kind needs a watch in each. Hundreds of idle namespaces
would otherwise cost thousands of connections. `sweep.py` looks after the idle ones.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Iterable

from vk.copies.references import POLICIES_PREFIX
from vk.kube.api import Api
from vk.kube.cache import Cache, Key, Listener
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import NAMESPACES, Json, Resource
from vk.kube.status import deleting

IDLE = 15.0  # How long the caches of a namespace outlast its last use.
SYNC_TIMEOUT = 5.0  # After this, work in a namespace goes on without its caches.
PROBE_INTERVAL = 1.0  # Between requests to a namespace that vk is waiting to be let into.


class NamespacedCaches:
    """Caches the objects of one kind in each provider namespace that is being watched."""

    def __init__(self, new_cache: Callable[[str], Cache], *, lasting: bool, is_own: bool) -> None:
        self.new_cache = new_cache
        self.lasting = lasting
        self.is_own = is_own  # Whether vk made all of these objects.
        self.caches: dict[str, Cache] = {}
        self.left_in: dict[str, int] = {}  # By idle namespace: its objects when the watch ended.
        self._listeners: list[Listener] = []

    def get(self, key: Key) -> Json | None:
        return self.caches[key[0]].get(key) if key[0] in self.caches else None

    def covers(self, remote: str) -> bool:
        """Whether the objects in the namespace `remote` have been listed, and are still watched."""
        cache = self.caches.get(remote)
        return cache is not None and cache.synced.is_set() and not cache.forbidden

    def is_forbidden(self, remote: str) -> bool:
        return remote in self.caches and self.caches[remote].forbidden

    def lists(self, remote: str) -> int:
        """Return how many lists the namespace's cache has begun. See `Cache.lists`."""
        return self.caches[remote].lists if remote in self.caches else 0

    def keys_in(self, remote: str) -> list[Key]:
        return self.caches[remote].keys() if remote in self.caches else []

    def everything(self) -> list[Key]:
        """Return the keys of the cached objects in all watched namespaces."""
        return [key for remote in self.caches for key in self.keys_in(remote)]

    def listen(self, listener: Listener) -> None:
        """Call `listener(old, new)` after each change, as `Cache.listen` does.

        When a watch ends, only the objects that vk may no longer see are announced as gone.
        """
        self._listeners.append(listener)

    def open(self, remote: str) -> Cache:
        """Create and return the namespace's cache, with the listeners. The caller runs it."""
        cache = self.caches[remote] = self.new_cache(remote)
        for listener in self._listeners:
            cache.listen(listener)
        self.left_in.pop(remote, None)
        return cache

    def close(self, remote: str) -> None:
        """Drop the namespace's cache, and note in `left_in` how many objects it still had."""
        cache = self.caches.pop(remote)
        if cache.forbidden:
            cache.clear()
        elif len(cache):
            self.left_in[remote] = len(cache)


class Watches:
    """Starts the caches of a provider's namespace when it is used, and stops them once idle.

    `on_idle(remote)` is called after the caches of a namespace have stopped.
    """

    def __init__(self, provider: Api, on_idle: Callable[[str], None]) -> None:
        self.users: Counter[str] = Counter()  # The node's pods, by provider namespace.
        self.kinds: list[NamespacedCaches] = []  # The first is that of the pods' copies.
        self._provider = provider
        self._on_idle = on_idle
        self._listeners: list[Callable[[str], None]] = []
        self._until: dict[str, float] = {}  # By watched namespace: the earliest end of its watch.
        self._listed: dict[str, asyncio.Event] = {}
        self._refused: set[str] = set()
        self._new: asyncio.Queue[tuple[str, list[Cache]]] = asyncio.Queue()

    def add(
        self,
        resource: Resource,
        trim: Callable[[Json], Json],
        *,
        labels: str = "",
        fields: str = "",
        lasting: bool = False,
    ) -> NamespacedCaches:
        """Watch one more kind. `labels` select the objects that vk made.

        Objects of a `lasting` kind stay when their namespace has no pods. Any other keeps the
        namespace watched until it is cleaned up.
        """

        def new_cache(remote: str) -> Cache:
            return Cache(self._provider, resource, remote, labels=labels, fields=fields, trim=trim)

        self.kinds.append(NamespacedCaches(new_cache, lasting=lasting, is_own=bool(labels)))
        return self.kinds[-1]

    def listen(self, listener: Callable[[str], None]) -> None:
        """Call `listener(remote)` when a namespace is first listed, or lets vk in after a wait."""
        self._listeners.append(listener)

    def watched(self) -> list[str]:
        return list(self._until)

    def is_watched(self, remote: str) -> bool:
        return remote in self._until

    def count(self, remote: str, change: int) -> None:
        """Add `change` to the namespace's count of pods, and watch the namespace."""
        self.users[remote] += change
        if not self.users[remote]:
            del self.users[remote]
        self.use(remote)

    def use(self, remote: str, *, briefly: bool = False) -> None:
        """Watch the namespace for at least IDLE seconds from now, or else just to list it."""
        if remote not in self._until:
            self._listed[remote] = asyncio.Event()
            self._new.put_nowait((remote, [kind.open(remote) for kind in self.kinds]))
        self._until[remote] = self._until.get(remote, 0.0) if briefly else time.monotonic() + IDLE

    async def ready(self, remote: str, *, briefly: bool = False) -> None:
        """Watch the namespace, and wait until its caches are filled, forbidden or overdue."""
        self.use(remote, briefly=briefly)
        await self._listed[remote].wait()

    def refused(self, remote: str) -> None:
        """Note that the provider refused a request, perhaps because the namespace is missing.

        An open watch outlasts both a namespace and vk's rights, so the caches may not show it.
        """
        self.use(remote)
        self._refused.add(remote)

    def forget(self, remote: str) -> None:
        """Drop what is known of an idle namespace."""
        for kind in self.kinds:
            kind.left_in.pop(remote, None)

    async def run(self) -> None:
        """Start a watch of each namespace that comes into use, until cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._watch(*await self._new.get()))

    async def _watch(self, remote: str, caches: list[Cache]) -> None:
        """Run the caches of one namespace until the namespace is no longer in use."""
        # Ending a watch closes its connection, so a namespace that lists as empty gets none.
        may_watch = asyncio.Event()
        if self._is_needed(remote):
            may_watch.set()
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(cache.run(may_watch)) for cache in caches]
            await wait_answered(caches)
            self._listed[remote].set()
            self._announce(remote)
            if any(map(len, caches)):
                self.use(remote)  # Time to bring what was found up to date.
            if self._is_needed(remote):
                may_watch.set()
                await self._while_needed(remote, caches)
            for task in tasks:
                task.cancel()
            del self._until[remote], self._listed[remote]
            self._refused.discard(remote)
            for kind in self.kinds:
                kind.close(remote)
            self._on_idle(remote)

    async def _while_needed(self, remote: str, caches: list[Cache]) -> None:
        """Wait until the namespace is idle. After a refusal, notice when it lets vk in again."""
        copies = caches[0]
        shut_out = copies.forbidden
        while self._is_needed(remote):
            await asyncio.sleep(PROBE_INTERVAL)
            shut_out |= copies.forbidden
            if not shut_out and remote not in self._refused:
                continue
            self._refused.discard(remote)
            if not await self._is_usable(remote):
                shut_out = True
            elif shut_out:
                for cache in caches:
                    cache.retry_if_forbidden()
                await wait_answered(caches)
                if not (shut_out := copies.forbidden):
                    self._announce(remote)

    async def _is_usable(self, remote: str) -> bool:
        """Ask whether the namespace exists, is not being deleted, and grants vk its rights."""
        try:
            return not deleting(await self._provider.get(NAMESPACES.named(remote)))
        except KubeError as error:
            return isinstance(error, ApiError) and error.status not in (403, 404)

    def _announce(self, remote: str) -> None:
        """Tell the listeners that the namespace has been listed, or lets vk in again."""
        for listener in self._listeners:
            listener(remote)

    def _is_needed(self, remote: str) -> bool:
        """Whether the namespace has pods, was used lately, or has objects that vk can clean up."""
        if remote in self.users or time.monotonic() < self._until[remote]:
            return True
        caches = (kind.caches[remote] for kind in self.kinds if not kind.lasting)
        keys = (key for cache in caches if not cache.forbidden for key in cache.keys())  # noqa: SIM118
        # The request for policies stays, so that the next pod does not need the agent.
        return any(not name.startswith(POLICIES_PREFIX) for _, name in keys)


async def wait_answered(caches: Iterable[Cache], timeout: float = SYNC_TIMEOUT) -> None:
    """Wait until each cache is filled or forbidden, for at most `timeout` seconds in all."""
    if waiting := [cache for cache in caches if not cache.answered.is_set()]:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout):
                for cache in waiting:
                    await cache.answered.wait()
