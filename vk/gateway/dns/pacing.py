"""Runs DNS queries a step at a time, so that tenants take turns and the relay is not starved."""

import asyncio
import types
from collections.abc import Coroutine, Generator
from time import monotonic, thread_time
from typing import Any, TypeVar

from vk.runtime.fairness import Tenant, Turns

TURN_SECONDS = 0.001  # A few ordinary answers.
LONG_STEP = 0.005  # After a step longer than this, its tenant must rest.

T = TypeVar("T")


class Pacer:
    """Runs one step of one query in each turn of the event loop.

    A step is what a query does between two waits. Later steps are paced like the first, since
    reading a large reply from the provider's DNS costs far more than asking for it.
    """

    def __init__(self) -> None:
        self._waiting: Turns[asyncio.Future[None]] = Turns(TURN_SECONDS)
        self._scheduled = False
        self._resting: set[Tenant] = set()  # Namespaces and pods.
        self._rested_at = 0.0  # When all long steps so far will have been paid for.

    @types.coroutine
    def run(self, tenant: Tenant, query: Coroutine[Any, Any, T]) -> Generator[Any, None, T]:
        """Await `query`, and wait for the tenant's turn before each of its steps."""
        awaited: list[object] = []  # What the last step waits for, to pass on to the task.
        while True:
            thrown = None
            try:
                yield from awaited
                yield from self._turn(tenant)
            except BaseException as error:  # A cancellation or a timeout reaches the query at once.
                thrown = error
            began = thread_time()  # A pause of the process is not the tenant's doing.
            try:
                awaited = [query.throw(thrown) if thrown else query.send(None)]
            except StopIteration as end:
                result: T = end.value
                return result
            finally:
                self._charge(tenant, thread_time() - began)

    def _turn(self, tenant: Tenant) -> Generator[Any, None, None]:
        """Wait until the tenant's query may run its next step."""
        self._waiting.add(turn := asyncio.get_running_loop().create_future(), tenant)
        self._schedule()
        try:
            yield from turn
        finally:
            self._waiting.discard(turn)

    def _charge(self, tenant: Tenant, seconds: float) -> None:
        """Count a step's time against the tenant, and make the tenant rest after a long step."""
        self._waiting.charge(tenant, seconds)
        if seconds > LONG_STEP:
            # Its namespace rests for as long again, so that long steps get half of the loop at
            # most. The pod rests for longer, to leave time for the others in its namespace.
            now = monotonic()
            self._rested_at = max(self._rested_at, now - seconds) + 2 * seconds
            self._rest(tenant[:1], self._rested_at - now)
            self._rest(tenant, self._rested_at - now + seconds)

    def _rest(self, tenant: Tenant, seconds: float) -> None:
        self._resting.add(tenant)
        asyncio.get_running_loop().call_later(seconds, self._end_rest, tenant)

    def _end_rest(self, tenant: Tenant) -> None:
        self._resting.discard(tenant)
        self._schedule()

    def _schedule(self) -> None:
        """Have `_start_next` called once in the next turn of the event loop."""
        if not self._scheduled:
            self._scheduled = True
            asyncio.get_running_loop().call_soon(self._start_next)

    def _start_next(self) -> None:
        """Wake the next waiting query whose tenant is not resting."""
        self._scheduled = False
        if found := self._waiting.pop(self._resting):
            if not found[0].cancelled():
                found[0].set_result(None)
            self._schedule()  # That runs after the step, so the step's cost is known.
