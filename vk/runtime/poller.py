"""The relay's sockets, in an epoll of their own inside the event loop.

The loop's transports cost a task for each new connection, and miss the reset of a socket that
is not being read. Here a socket is registered once, and is told of each change (edge-triggered).

Sockets are served in the kernel's order while there is time for all. Those that are left over
take turns by tenant, so that thousands of busy sockets do not stand in front of a quiet one.
"""

import asyncio
import logging
import select
from time import perf_counter
from typing import Protocol

from vk.runtime.fairness import Tenant, Turns
from vk.runtime.sockets import Socket

log = logging.getLogger(__name__)

# Linux's values. The select module has them only there, and the CLI imports this anywhere.
READABLE, URGENT, WRITABLE, ERROR, HUNG_UP, PEER_CLOSED = 0x1, 0x2, 0x4, 0x8, 0x10, 0x2000
_EDGE = 1 << 31
_READS = READABLE | URGENT | PEER_CLOSED | _EDGE
_ALL = _READS | WRITABLE
SLICE = 0.004  # Seconds of serving before the loop's other work gets a turn.
TURN_SECONDS = 0.001  # About fifty small reads, or one listener's batch.
MAX_EVENTS = 4096  # Taken from the kernel at a time. Queueing so many costs about one slice.


class Watcher(Protocol):
    tenant: Tenant

    def ready(self, events: int) -> None:
        """Handle the socket's epoll events. This may be called once after the socket was closed."""

    def failed(self) -> None:
        """Recover from an exception in `ready`, whose events are not reported again."""


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watchers: dict[int, Watcher] = {}
        self._left_over: dict[int, int] = {}  # Events, by descriptor.
        self._turns: Turns[int] = Turns(TURN_SECONDS)
        self._resumption: asyncio.Handle | None = None

    def fileno(self) -> int:
        return self._epoll.fileno()

    def add(self, sock: Socket, watcher: Watcher, *, writes: bool = False) -> None:
        self._epoll.register(descriptor := sock.fileno(), _ALL if writes else _READS)
        self._watchers[descriptor] = watcher

    def watch_writes(self, sock: Socket) -> None:
        """From now on, also report when a socket that was added without `writes` has room."""
        self._epoll.modify(sock.fileno(), _ALL)

    def rearm(self, sock: Socket) -> None:
        """Report the socket again if it is still readable. Only for one added without `writes`."""
        if sock.fileno() >= 0:
            self._epoll.modify(sock.fileno(), _READS)

    def discard(self, sock: Socket) -> None:
        """Close `sock`, which also takes it out of the epoll."""
        self._watchers.pop(descriptor := sock.fileno(), None)
        if self._left_over.pop(descriptor, None):
            self._turns.discard(descriptor)
        sock.close()

    def poll(self) -> None:
        """Serve the ready sockets for a slice of time. The rest are served in turns, by tenant."""
        if self._resumption:
            return  # `_resume` polls too, and one slice is enough for a turn of the loop.
        find, left_over = self._watchers.get, self._left_over
        # Look all up first: one watcher may close a socket whose number the next one reuses.
        reported = [(fd, find(fd), events) for fd, events in self._epoll.poll(0, MAX_EVENTS)]
        deadline = perf_counter() + SLICE
        for descriptor, watcher, events in reported:
            if watcher and not left_over and perf_counter() < deadline:
                _serve(watcher, events)
            elif watcher and watcher is find(descriptor):
                left_over[descriptor] = left_over.get(descriptor, 0) | events
                self._turns.add(descriptor, watcher.tenant)
        if left_over:
            self._serve_in_turns()

    def close(self) -> None:
        if self._resumption:
            self._resumption.cancel()
        self._epoll.close()

    def _serve_in_turns(self) -> None:
        now = perf_counter()
        deadline = now + SLICE
        while now < deadline and (turn := self._turns.pop()):
            descriptor, tenant = turn
            _serve(self._watchers[descriptor], self._left_over.pop(descriptor))
            began, now = now, perf_counter()
            self._turns.charge(tenant, now - began)
        if self._left_over:
            self._resumption = asyncio.get_running_loop().call_soon(self._resume)

    def _resume(self) -> None:
        self._resumption = None
        self.poll()


def _serve(watcher: Watcher, events: int) -> None:
    """Call the watcher's `ready`. If that raises, log the error and call its `failed`."""
    try:
        watcher.ready(events)
    except Exception:
        log.exception("Cannot serve a socket.")
        watcher.failed()
