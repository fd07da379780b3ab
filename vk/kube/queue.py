"""A queue of keys that need work."""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from prometheus_client import Counter, Gauge, Histogram

from vk.kube.backoff import Backoff
from vk.kube.errors import ApiError, KubeError, Unreachable

log = logging.getLogger(__name__)

K = TypeVar("K", bound=Hashable)

FIRST_RETRY = 0.1
LONGEST_RETRY = 15.0

DEPTH = Gauge("vk_reconcile_queue_depth", "Keys waiting to be reconciled.", ["queue"])
FAILURES = Counter("vk_reconcile_errors_total", "Reconciles that failed.", ["queue"])
SECONDS = Histogram("vk_reconcile_seconds", "Time taken by one reconcile.", ["queue"])


class WorkQueue(Generic[K]):
    """A key waits once however often it is added, and only one worker has it at a time.

    A key whose handler raises is retried with backoff, for ever.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._ready: asyncio.Queue[K] = asyncio.Queue()
        self._wanted: set[K] = set()
        self._busy: set[K] = set()
        self._timers: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._failing: dict[K, tuple[Backoff, str]] = {}
        DEPTH.labels(name).set_function(self._ready.qsize)

    def add(self, key: K) -> None:
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._busy:
                self._ready.put_nowait(key)

    def add_after(self, key: K, seconds: float) -> None:
        """Of several delays for one key, the soonest holds."""
        due = time.monotonic() + seconds
        if pending := self._timers.get(key):
            if pending[0] <= due:
                return
            pending[1].cancel()
        self._timers[key] = due, asyncio.get_running_loop().call_later(seconds, self._due, key)

    async def run(self, handle: Callable[[K], Awaitable[None]], workers: int) -> None:
        """Work until cancelled. It may be run again, and then takes up what was interrupted."""
        async with asyncio.TaskGroup() as group:
            for _ in range(workers):
                group.create_task(self._work(handle))

    def _due(self, key: K) -> None:
        del self._timers[key]
        self.add(key)

    async def _work(self, handle: Callable[[K], Awaitable[None]]) -> None:
        seconds = SECONDS.labels(self._name)
        while True:
            key = await self._ready.get()
            self._wanted.discard(key)
            self._busy.add(key)
            started = time.monotonic()
            try:
                await handle(key)
                self._failing.pop(key, None)
            except asyncio.CancelledError:
                self._wanted.add(key)
                raise
            except Exception as error:  # One bad object must not stop the rest.
                self._retry(key, error)
            finally:
                self._busy.discard(key)
                if key in self._wanted:
                    self._ready.put_nowait(key)
            seconds.observe(time.monotonic() - started)
            await asyncio.sleep(0)  # A run of keys that need no request must not hold up streams.

    def _retry(self, key: K, error: Exception) -> None:
        FAILURES.labels(self._name).inc()
        backoff, said = self._failing.get(key) or (Backoff(FIRST_RETRY, LONGEST_RETRY), "")
        self._failing[key] = backoff, str(error)
        conflict = isinstance(error, ApiError) and error.status == 409
        quiet = conflict or isinstance(error, Unreachable) or str(error) == said
        log.log(
            logging.DEBUG if quiet else logging.WARNING,
            "%s: %s will be retried: %s",
            self._name,
            "/".join(map(str, key)) if isinstance(key, tuple) else key,
            error,
            exc_info=not isinstance(error, KubeError),
        )
        self.add_after(key, backoff.next())
