"""Runs queries a step at a time, so that tenants take turns, and the relay gets the loop too."""

import asyncio
import types
from collections.abc import Coroutine, Generator
from time import perf_counter
from typing import Any, TypeVar

from vk.gateway.fairness import Tenant, Turns

TURN_SECONDS = 0.001  # A few ordinary answers.
LONG_STEP = 0.005  # After a step longer than this, the loop is left alone for as long again.

T = TypeVar("T")


class Pacer:
    """A step is what a query does between two waits, and one runs in each turn of the loop.

    Later steps are paced like the first, since reading a large reply from the provider's DNS
    costs far more than asking for it.
    """

    def __init__(self) -> None:
        self._waiting: Turns[asyncio.Future[None]] = Turns(TURN_SECONDS)
        self._scheduled = False
        self._rest = 0.0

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
            began = perf_counter()
            try:
                awaited = [query.throw(thrown) if thrown else query.send(None)]
            except StopIteration as end:
                result: T = end.value
                return result
            finally:
                self._charge(tenant, perf_counter() - began)

    def _turn(self, tenant: Tenant) -> Generator[Any, None, None]:
        loop = asyncio.get_running_loop()
        self._waiting.add(turn := loop.create_future(), tenant)
        if not self._scheduled:
            self._scheduled = True
            loop.call_soon(self._start_next)
        try:
            yield from turn
        finally:
            self._waiting.discard(turn)

    def _charge(self, tenant: Tenant, seconds: float) -> None:
        self._waiting.charge(tenant, seconds)
        if seconds > LONG_STEP:
            self._rest = seconds

    def _start_next(self) -> None:
        loop = asyncio.get_running_loop()
        if self._rest:
            loop.call_later(self._rest, self._start_next)
            self._rest = 0.0
        elif self._waiting:
            turn, _ = self._waiting.pop()
            if not turn.cancelled():
                turn.set_result(None)
            loop.call_soon(self._start_next)  # This runs after the step, so its cost is known.
        else:
            self._scheduled = False
