"""The caches of the provider's namespaces, which run only while a namespace is in use.

vk has its rights by namespace, so each kind needs a watch in each. Hundreds of idle namespaces
would otherwise cost thousands of connections.
"""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Callable, Collection

from vk.kube.api import Api
from vk.kube.cache import Cache, Key, Listener
from vk.kube.resources import Json, Resource

IDLE = 15.0  # How long the caches of a namespace outlast its last use.
SYNC_TIMEOUT = 5.0  # After this, work in a namespace goes on without its caches.
SWEEP_PAUSE = 0.2  # Between two idle namespaces.
RETRY = 30.0


class NamespacedCaches:
    """Caches the objects of one kind in each provider namespace that is being watched."""

    def __init__(self, new_cache: Callable[[str], Cache], *, optional: bool, lasting: bool) -> None:
        self.optional = optional
        self.lasting = lasting
        self.caches: dict[str, Cache] = {}
        self.left_in: set[str] = set()  # Namespaces that had objects when their watch ended.
        self._new_cache = new_cache
        self._listeners: list[Listener] = []

    def get(self, key: Key) -> Json | None:
        return self.caches[key[0]].get(key) if key[0] in self.caches else None

    def covers(self, remote: str) -> bool:
        """Whether the namespace `remote` is being watched, and its objects have been listed."""
        return remote in self.caches and self.caches[remote].synced.is_set()

    def keys_in(self, remote: str) -> list[Key]:
        return self.caches[remote].keys() if remote in self.caches else []

    def everything(self) -> list[Key]:
        return [key for remote in self.caches for key in self.keys_in(remote)]

    def listen(self, listener: Listener) -> None:
        """Call `listener(old, new)` after each change, as `Cache.listen` does.

        The end of a watch is not announced, as nothing was deleted.
        """
        self._listeners.append(listener)

    def open(self, remote: str) -> Cache:
        cache = self.caches[remote] = self._new_cache(remote)
        for listener in self._listeners:
            cache.listen(listener)
        self.left_in.discard(remote)
        return cache

    def close(self, remote: str) -> None:
        if len(self.caches.pop(remote)):
            self.left_in.add(remote)


class Watches:
    """Starts the caches of a provider's namespace when it is used, and stops them once idle."""

    def __init__(self, provider: Api, namespaces: Collection[str]) -> None:
        self.users: Counter[str] = Counter()  # Pods and copies, by provider namespace.
        self._provider = provider
        self._namespaces = namespaces
        self._kinds: list[NamespacedCaches] = []
        self._listeners: list[Callable[[str], None]] = []
        self._until: dict[str, float] = {}  # By watched namespace: the earliest end of its watch.
        self._listed: dict[str, asyncio.Event] = {}
        self._new: asyncio.Queue[tuple[str, list[Cache]]] = asyncio.Queue()

    def add(
        self,
        resource: Resource,
        trim: Callable[[Json], Json],
        *,
        labels: str = "",
        fields: str = "",
        optional: bool = False,
        lasting: bool = False,
    ) -> NamespacedCaches:
        """Watch one more kind.

        vk may lack the right to an `optional` kind. Objects of a `lasting` kind stay when their
        namespace has no pods; any other keeps the namespace watched until it is cleaned up.
        """

        def new_cache(remote: str) -> Cache:
            selectors = {"labels": labels, "fields": fields}
            return Cache(
                self._provider, resource, remote, **selectors, trim=trim, optional=optional
            )

        self._kinds.append(NamespacedCaches(new_cache, optional=optional, lasting=lasting))
        return self._kinds[-1]

    def listen(self, listener: Callable[[str], None]) -> None:
        """Call `listener(remote)` once the caches of a namespace have been filled."""
        self._listeners.append(listener)

    def watched(self) -> list[str]:
        return list(self._until)

    def count(self, remote: str, change: int) -> None:
        """Add `change` to the namespace's count of pods and copies, and watch the namespace."""
        self.users[remote] += change
        if not self.users[remote]:
            del self.users[remote]
        self.use(remote)

    def use(self, remote: str, seconds: float = IDLE) -> None:
        """Watch the namespace for at least `seconds` from now."""
        if remote not in self._until:
            self._listed[remote] = asyncio.Event()
            self._new.put_nowait((remote, [kind.open(remote) for kind in self._kinds]))
        self._until[remote] = max(self._until.get(remote, 0.0), time.monotonic() + seconds)

    async def ready(self, remote: str) -> None:
        """Watch the namespace, and wait until its caches are filled or SYNC_TIMEOUT has passed."""
        self.use(remote)
        await self._listed[remote].wait()

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._watch(*await self._new.get()))

    async def sweep(self) -> None:
        """Watch each namespace briefly, to find what changed while vk was not running."""
        left = list(self._namespaces)
        while left:
            unread = []
            for remote in left:
                self.use(remote, 0.0)
                caches = self._required(remote)
                await self._listed[remote].wait()
                if not all(cache.synced.is_set() for cache in caches):
                    unread.append(remote)
                await asyncio.sleep(SWEEP_PAUSE)
            if left := unread:
                await asyncio.sleep(RETRY)

    def _required(self, remote: str) -> list[Cache]:
        return [kind.caches[remote] for kind in self._kinds if not kind.optional]

    async def _watch(self, remote: str, caches: list[Cache]) -> None:
        """Run the caches of one namespace until the namespace is no longer in use."""
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(cache.run()) for cache in caches]
            await wait_synced(self._required(remote))
            self._listed[remote].set()
            for listener in self._listeners:
                listener(remote)
            await wait_synced([cache for cache in caches if not cache.forbidden])
            if any(map(len, caches)):
                self.use(remote)  # Time to bring what was found up to date.
            while (left := self._until[remote] - time.monotonic()) > 0 or self._needed(remote):
                await asyncio.sleep(left if left > 0 else IDLE)
            del self._until[remote], self._listed[remote]
            for kind in self._kinds:
                kind.close(remote)
            for task in tasks:
                task.cancel()

    def _needed(self, remote: str) -> bool:
        """Whether the namespace has pods, copies, or objects that are yet to be cleaned up."""
        leftovers = any(len(kind.caches[remote]) for kind in self._kinds if not kind.lasting)
        return remote in self.users or leftovers


async def wait_synced(caches: list[Cache]) -> None:
    """Wait until each cache has its first list, for at most SYNC_TIMEOUT seconds in all."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(SYNC_TIMEOUT):
            for cache in caches:
                await cache.synced.wait()
