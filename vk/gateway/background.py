"""Builds the gateway's tables in threads, so that the loop goes on carrying traffic."""

import asyncio
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from vk.kube.queue import OVERFLOW, WorkQueue

T = TypeVar("T")

WORKERS = 1  # The queue adds more while several namespaces wait.
# A thread competes with the traffic, so it rests this many times as long as it has worked.
REST_FACTOR = 3
MAX_REST = 5.0  # A namespace's new NetworkPolicy waits for the end of its rest.
# After each system call, the loop may wait this long for a busy thread. Python's default is 5 ms.
SWITCH_INTERVAL = 0.0002

# Not the loop's own pool, which looks up names. One thread more is for the controller's pass.
_THREADS = ThreadPoolExecutor(OVERFLOW * WORKERS + 1, "tables")


def shorten_switch_interval() -> None:
    sys.setswitchinterval(SWITCH_INTERVAL)


async def in_thread(work: Callable[[], T]) -> tuple[T, float]:
    """Run `work` in a thread. Return its result, and how many seconds to pause afterwards."""

    def timed() -> tuple[T, float]:
        """Return the result of `work`, and how long to rest for the CPU time that it took."""
        began = time.thread_time()
        return work(), min(MAX_REST, REST_FACTOR * (time.thread_time() - began))

    return await asyncio.get_running_loop().run_in_executor(_THREADS, timed)


class PerNamespace(Generic[T]):
    """Keeps a table for each namespace. A table that is slow to build delays no other.

    `build(namespace)` runs in a thread, and returns None if the namespace needs no table.
    """

    def __init__(self, build: Callable[[str], T | None], changed: Callable[[], None]) -> None:
        self.tables: dict[str, T] = {}
        self.built = asyncio.Event()  # Set once every table queued before `run` has been tried.
        self._build = build
        self._changed = changed
        self._queue: WorkQueue[tuple[str]] = WorkQueue("gateway_tables")
        self._untried: set[str] = set()
        self._resting: dict[str, float] = {}  # When each namespace's pause ends.
        self._running = False

    def invalidate(self, namespace: str) -> None:
        """Queue a rebuild of the namespace's table."""
        if not self._running:
            self._untried.add(namespace)
        self._queue.add((namespace,))

    async def run(self) -> None:
        """Rebuild the tables of invalidated namespaces until cancelled."""
        self._running = True
        if not self._untried:
            self.built.set()
        await self._queue.run(self._rebuild, WORKERS)

    async def _rebuild(self, key: tuple[str]) -> None:
        """Build one namespace's table in a thread, or requeue it if the last build was recent."""
        (namespace,) = key
        if (left := self._resting.get(namespace, 0) - time.monotonic()) > 0:
            self._queue.add_after(key, left)
            return
        try:
            table, rest = await in_thread(lambda: self._build(namespace))
        finally:
            self._untried.discard(namespace)
            if not self._untried:
                self.built.set()
        if table is not None:
            self.tables[namespace] = table
            self._resting[namespace] = time.monotonic() + rest
        elif self.tables.pop(namespace, None) is not None:
            del self._resting[namespace]
        self._changed()
