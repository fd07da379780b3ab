"""A queue of keys that need work, shared fairly between namespaces."""

import asyncio
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar

import prometheus_client as prometheus

from vk.kube.backoff import Backoff
from vk.kube.errors import ApiError, KubeError, Unreachable

log = logging.getLogger(__name__)

K = TypeVar("K", bound=tuple[str, ...])  # The first item is the namespace.

FIRST_RETRY = 0.1
LONGEST_RETRY = 15.0
OVERFLOW = 8  # However many namespaces wait, at most this many times `workers` are at work.

DEPTH = prometheus.Gauge("vk_reconcile_queue_depth", "Keys waiting to be reconciled.", ["queue"])
FAILURES = prometheus.Counter("vk_reconcile_errors_total", "Reconciles that failed.", ["queue"])
SECONDS = prometheus.Histogram("vk_reconcile_seconds", "Time taken by one reconcile.", ["queue"])


class WorkQueue(Generic[K]):
    """Hands queued keys to workers, and shares the workers between namespaces.

    A key is queued once however often it is added, and only one worker has it at a time.
    A key whose handler raises is retried with backoff, for ever.

    One namespace may use all the workers. When another needs some, extra workers are started
    for its share, since those of the first may be stuck in requests that hang.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        self._ready: dict[str, deque[K]] = {}  # By namespace, in the order of their turns.
        self._wanted: set[K] = set()
        self._busy: set[K] = set()
        self._workers: Counter[str] = Counter()  # By namespace.
        self._new_worker: Callable[[], object] | None = None  # Set while `run` is running.
        self._is_starting = False  # A worker has been made, and has yet to look for a key.
        self._timers: dict[K, tuple[float, asyncio.TimerHandle]] = {}
        self._failing: dict[K, tuple[Backoff, str]] = {}
        self._seconds = SECONDS.labels(name)
        DEPTH.labels(name).set_function(lambda: sum(map(len, self._ready.values())))

    def add(self, key: K) -> None:
        """Queue the key once. A key that is being handled is handled again afterwards."""
        if key not in self._wanted:
            self._wanted.add(key)
            if key not in self._busy:
                self._push(key)

    def add_after(self, key: K, seconds: float) -> None:
        """Add the key after a delay. Of several delays for one key, the first to end wins."""
        due = time.monotonic() + seconds
        if pending := self._timers.get(key):
            if pending[0] <= due:
                return
            pending[1].cancel()
        self._timers[key] = due, asyncio.get_running_loop().call_later(seconds, self._due, key)

    def cancel_delay(self, key: K) -> None:
        """Undo `add_after`, if the key's delay has not ended yet."""
        if pending := self._timers.pop(key, None):
            pending[1].cancel()

    async def run(self, handle: Callable[[K], Awaitable[None]], workers: int) -> None:
        """Call `handle` for each key until cancelled. A later run redoes the interrupted keys."""
        try:
            async with asyncio.TaskGroup() as group:
                self._new_worker = lambda: group.create_task(self._work(handle, workers))
                try:
                    self._start_worker()
                    await asyncio.Event().wait()
                finally:
                    self._new_worker = None
        finally:
            self._is_starting = False
            for key in list(self._busy):
                self._wanted.add(key)
                self._done(key)

    def _push(self, key: K) -> None:
        self._ready.setdefault(key[0], deque()).append(key)
        self._start_worker()

    def _start_worker(self) -> None:
        """Make a worker if a key is waiting.

        Only one starts in each turn of the event loop, or a long run of keys would hold up streams.
        """
        if self._ready and self._new_worker and not self._is_starting:
            self._is_starting = True
            self._new_worker()

    def _take(self, workers: int) -> K | None:
        """Take a key from the namespace with the fewest workers, if it may have one more."""
        if not self._ready or len(self._busy) >= OVERFLOW * workers:
            return None
        namespace = min(self._ready, key=self._workers.__getitem__)
        if len(self._busy) >= workers:
            share = max(1, workers // len(self._ready.keys() | self._workers.keys()))
            if self._workers[namespace] >= share:
                return None
        keys = self._ready.pop(namespace)
        key = keys.popleft()
        if keys:
            self._ready[namespace] = keys
        self._wanted.discard(key)
        self._busy.add(key)
        self._workers[namespace] += 1
        return key

    def _done(self, key: K) -> None:
        """Free the key's worker, and queue the key again if it was added meanwhile."""
        self._busy.remove(key)
        self._workers[key[0]] -= 1
        if not self._workers[key[0]]:
            del self._workers[key[0]]
        if key in self._wanted:
            self._push(key)
        self._start_worker()

    def _due(self, key: K) -> None:
        """Queue a key whose `add_after` delay has ended."""
        del self._timers[key]
        self.add(key)

    async def _work(self, handle: Callable[[K], Awaitable[None]], workers: int) -> None:
        """Handle the next key, if one may be taken, and schedule a retry if `handle` raises."""
        self._is_starting = False
        if not (key := self._take(workers)):
            return
        self._start_worker()
        started = time.monotonic()
        try:
            await handle(key)
            self._failing.pop(key, None)
        except Exception as error:  # One bad object must not stop the rest.
            self._retry(key, error)
        self._done(key)
        self._seconds.observe(time.monotonic() - started)

    def _retry(self, key: K, error: Exception) -> None:
        """Log the failure, and queue the key after its backoff or the server's Retry-After."""
        FAILURES.labels(self._name).inc()
        backoff, last_error = self._failing.get(key) or (Backoff(FIRST_RETRY, LONGEST_RETRY), "")
        self._failing[key] = backoff, str(error)
        conflict = isinstance(error, ApiError) and error.status == 409
        quiet = conflict or isinstance(error, Unreachable) or str(error) == last_error
        log.log(
            logging.DEBUG if quiet else logging.WARNING,
            "%s: %s will be retried: %s",
            self._name,
            "/".join(key),
            error,
            exc_info=not isinstance(error, KubeError),
        )
        asked = error.retry_after if isinstance(error, ApiError) else 0.0
        self.add_after(key, max(backoff.next(), asked))
