"""The relay's sockets, in an epoll of their own inside the event loop.

The loop's transports cost a task for each new connection, and miss the reset of a socket that
is not being read. Here a socket is registered once, and is told of each change (edge-triggered).
"""

import logging
import select
import socket
from typing import Protocol

log = logging.getLogger(__name__)

# Linux's values. The select module has them only there, and the CLI imports this anywhere.
READABLE, URGENT, WRITABLE, ERROR, HUNG_UP, PEER_CLOSED = 0x1, 0x2, 0x4, 0x8, 0x10, 0x2000
_EDGE = 1 << 31
_ALL = READABLE | URGENT | WRITABLE | PEER_CLOSED | _EDGE
_READS = READABLE | _EDGE
BATCH = 256  # Sockets served before the loop's other work gets a turn.


class Watcher(Protocol):
    def ready(self, events: int) -> None:
        """May still be called once after its socket was closed."""


class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._watchers: dict[int, Watcher] = {}

    def fileno(self) -> int:
        return self._epoll.fileno()

    def add(self, sock: socket.socket, watcher: Watcher, *, writes: bool = False) -> None:
        self._epoll.register(descriptor := sock.fileno(), _ALL if writes else _READS)
        self._watchers[descriptor] = watcher

    def remind(self, sock: socket.socket) -> None:
        """Report a socket that was added without `writes` again, if it is still readable."""
        if sock.fileno() >= 0:
            self._epoll.modify(sock.fileno(), _READS)

    def discard(self, sock: socket.socket) -> None:
        """Close `sock`, which also takes it out of the epoll."""
        self._watchers.pop(sock.fileno(), None)
        sock.close()

    def poll(self) -> None:
        # Look all up first: one watcher may close a socket whose number the next one reuses.
        find = self._watchers.get
        for watcher, events in [(find(fd), events) for fd, events in self._epoll.poll(0, BATCH)]:
            try:
                if watcher:
                    watcher.ready(events)
            except Exception:
                log.exception("Cannot serve a socket.")  # The others are not reported twice.

    def close(self) -> None:
        self._epoll.close()
