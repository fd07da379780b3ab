"""Finds the remote endpoints' TCP ports on which nothing listens, so that clients are refused.

A listening socket completes the handshake before the far port has been tried, and a loop that
waits for a server would end early. So each replica asks the other gateway about every port that
becomes ready or fails a connection, and stops listening for it while it is closed. A port that
cannot be tried counts as open.
"""

import asyncio
import contextlib
import itertools
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

import msgspec

from vk.errors import VkError
from vk.link.relay.trial import handshake
from vk.runtime.sockets import Address

QUESTION = b"closed ports\0"  # Starts a question on the link. A list of targets in JSON follows.
# Closed ports are tried again and again, so their number is bounded. Further ones count as open.
MAX_CLOSED, MAX_CLOSED_EACH = 256, 64  # In all, and in one namespace.
MAX_ASKED = 2 * MAX_CLOSED
MAX_DIALS = 128  # At a time.
DIAL_TIMEOUT = 1.0  # For all the dials of one question.
ANSWER_TIMEOUT = 3.0
RETRY = 3.0  # After a question that got no answer.
RETRY_MISUNDERSTOOD = 60.0  # An earlier gateway takes any question for one of `vk doctor`.
STARTING = 60.0  # For this long, a closed port probably has a server that is about to listen.
STARTING_INTERVAL, IDLE_INTERVAL = 0.2, 1.0
MIN_PAUSE, PAUSE_PER_TARGET = 0.02, 0.004  # Keeps the dials to a few percent of a core.

# Returns the addresses that a connection to a target would try, or None if it may try none.
Locate = Callable[[str], Sequence[Address] | None]


class ClosedPorts:
    """Keeps `closed`, the targets that refuse connections, and calls `changed` when that changes.

    `ask` sends a question to the other gateway.
    """

    def __init__(
        self, ask: Callable[[bytes], Awaitable[bytes]], changed: Callable[[], None]
    ) -> None:
        self.closed: dict[str, float] = {}  # When each was first found closed.
        self._ask = ask
        self._changed = changed
        self._ready: set[str] = set()
        self._untried: dict[str, None] = {}  # In order of arrival.
        self._due = asyncio.Event()

    def set_ready(self, targets: set[str]) -> None:
        """Follow just these targets, which are the TCP ports of the ready endpoints."""
        new, self._ready = targets - self._ready, targets
        self._untried = {each: None for each in self._untried if each in targets}
        self._record({each: since for each, since in self.closed.items() if each in targets})
        for target in new:
            self.suspect(target)

    def suspect(self, target: str) -> None:
        """Have a target tried soon, as after a connection that the other side did not accept."""
        if target in self._ready and target not in self.closed:
            self._untried[target] = None
            self._due.set()

    async def run(self) -> None:
        """Ask about the closed and the untried targets, until cancelled."""
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(self._interval()):
                    await self._due.wait()
            self._due.clear()
            if asked := list(itertools.islice(self.closed | self._untried, MAX_ASKED)):
                await asyncio.sleep(await self._try(asked))

    def _interval(self) -> float | None:
        """Return the seconds until ports are next tried, or None if no port needs trying."""
        if self._untried:
            return 0
        if not self.closed:
            return None
        is_starting = time.monotonic() - max(self.closed.values()) < STARTING
        return STARTING_INTERVAL if is_starting else IDLE_INTERVAL

    async def _try(self, asked: list[str]) -> float:
        """Ask which of these targets are closed, and return how many seconds to pause."""
        try:
            async with asyncio.timeout(ANSWER_TIMEOUT):
                answer = await self._ask(QUESTION + msgspec.json.encode(asked))
            refusing = msgspec.json.decode(answer, type=set[str]) & self._ready
        except (VkError, TimeoutError, ValueError, RecursionError) as error:
            self._untried = dict.fromkeys(self.closed) | self._untried
            self._record({})
            return RETRY_MISUNDERSTOOD if isinstance(error, msgspec.DecodeError) else RETRY
        closed: dict[str, float] = {}
        held: Counter[str] = Counter()
        for target in asked:
            self._untried.pop(target, None)
            namespace = target.partition("/")[0]
            has_room = len(closed) < MAX_CLOSED and held[namespace] < MAX_CLOSED_EACH
            if target in refusing and has_room:
                held[namespace] += 1
                closed[target] = self.closed.get(target, time.monotonic())
        self._record(closed)
        return max(MIN_PAUSE, PAUSE_PER_TARGET * len(asked))

    def _record(self, closed: dict[str, float]) -> None:
        before, self.closed = self.closed, closed
        if before.keys() != closed.keys():
            self._changed()


async def answer(question: bytes, locate: Locate) -> bytes:
    """Try the targets that the other gateway asks about, and return the closed ones as JSON."""
    asked = msgspec.json.decode(question.removeprefix(QUESTION), type=list[str])[:MAX_ASKED]
    closed, dials = [], asyncio.Semaphore(MAX_DIALS)

    async def try_target(target: str) -> None:
        if (addresses := locate(target)) is None:
            return
        async with dials:
            for address in addresses:
                if not await _refuses(address):
                    return
        closed.append(target)

    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(DIAL_TIMEOUT), asyncio.TaskGroup() as group:
            for target in asked:
                group.create_task(try_target(target))
    return msgspec.json.encode(closed)


async def _refuses(address: Address) -> bool:
    """True if the address refuses a connection. A server that listens there sees nothing."""
    try:
        await handshake(address)
    except OSError as error:
        return isinstance(error, ConnectionRefusedError)
    return False
