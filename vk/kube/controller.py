"""The base of a controller: changes in caches become keys, and workers reconcile each key.

Every replica fills its caches, but only the leader queues keys. A replica that starts to lead
queues every key, so it needs no record of the changes that it passed over. The `WorkQueue`
underneath shares the workers between namespaces, retries failures and keeps the metrics.
"""

from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from vk.kube.cache import Key, Listener, key_of
from vk.kube.queue import WorkQueue
from vk.kube.resources import Json

WorkKey = tuple[str, ...]  # Names one piece of work. The first item is its namespace.
Keys = Iterable[WorkKey]
Mapper = Callable[[Key, Json | None, Json | None], Keys]


class Watchable(Protocol):
    """A `Cache`, or a group of caches."""

    def listen(self, listener: Listener) -> None:
        """Call `listener(old, new)` after each change. None stands for absent."""


class Replica(Protocol):
    """Says whether this process is the leader."""

    @property
    def leading(self) -> bool: ...


@dataclass(eq=False)
class Controller:
    """Calls `reconcile(key)` for each queued key, and again with backoff if the call raises."""

    name: str  # The `queue` label of the metrics.
    reconcile: Callable[[Any], Awaitable[None]]
    all_keys: Callable[[], Keys]  # Returns the keys to queue when the replica starts to lead.
    replica: Replica
    workers: int

    def __post_init__(self) -> None:
        self._queue: WorkQueue[WorkKey] = WorkQueue(self.name)

    def watch(self, cache: Watchable, mapper: Mapper, delay: float = 0.0) -> None:
        """After each change in `cache`, queue the keys that `mapper(key, old, new)` yields.

        `key` is the changed object's, and `old` and `new` are as in `Cache.listen`. The mapper runs
        to its end on every replica, leading or not, so it may also keep an index up to date.
        """

        def listener(old: Json | None, new: Json | None) -> None:
            for key in mapper(key_of(new or old or {}), old, new):
                self.add(key, delay)

        cache.listen(listener)

    def add(self, key: WorkKey, delay: float = 0.0) -> None:
        """Queue the key, now or after `delay` seconds. Does nothing unless the replica leads."""
        if self.replica.leading and delay:
            self._queue.add_after(key, delay)
        elif self.replica.leading:
            self._queue.add(key)

    def cancel_delay(self, key: WorkKey) -> None:
        """Undo an `add` whose delay has not ended yet."""
        self._queue.cancel_delay(key)

    def resync(self) -> None:
        """Queue every key."""
        for key in self.all_keys():
            self.add(key)

    async def run(self) -> None:
        """Queue every key, and reconcile until cancelled. Call it each time the replica leads."""
        self.resync()
        await self._queue.run(self.reconcile, self.workers)
