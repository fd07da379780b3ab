"""Copies each captured TCP connection to a connection of its own to the gateway.

Bytes stay in the socket that received them until the other has taken them, so the router buffers
none itself. Each direction ends by itself, and a reset of either side resets the other.
"""

import asyncio
import socket
from collections.abc import Callable

from vk.router.protocol import Attempt
from vk.runtime import sockets
from vk.runtime.fairness import Tenant
from vk.runtime.poller import ERROR, PEER_CLOSED, READABLE, URGENT, WRITABLE, Poller

BUFFER = memoryview(bytearray(2 * sockets.RECEIVE_BUFFER))  # All that a socket can have received.
# Each wake-up costs as much as copying 64 KiB. So once this much has come in a row, the router
# is woken only for a whole BATCH, until a PAUSE has passed without one.
BULK, BATCH, PAUSE = 1 << 20, 96 << 10, 0.002


class _End:
    """One of a connection's two sockets, and the direction that reads from it."""

    other: "_End"

    def __init__(self, pipe: "Pipe", sock: sockets.Socket, tenant: Tenant) -> None:
        self.pipe = pipe
        self.sock = sock
        self.tenant = tenant
        self.blocked = False  # The other socket takes no more just now.
        self.read_on = False  # Its end, or urgent data, may cut a read short.
        self.at_end = False
        self.streak = 0  # Bytes read since the other direction last had any.
        self._is_batching = False

    def note_read(self, size: int) -> None:
        """Count what was read, and start to read in batches once that makes a bulk transfer."""
        self.streak, self.other.streak = self.streak + size, 0
        if self.streak > BULK and not self._is_batching:
            self._is_batching = True
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, BATCH)
            self._check_pause(0)

    def _check_pause(self, before: int) -> None:
        """Stop reading in batches unless one has come since the streak was `before`."""
        if self.sock.fileno() < 0:
            return
        if self.streak >= before + BATCH:
            asyncio.get_running_loop().call_later(PAUSE, self._check_pause, self.streak)
        else:  # The kernel then reports whatever waits.
            self.streak, self._is_batching = 0, False
            self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, 1)

    def ready(self, events: int) -> None:
        self.pipe.ready(self, events)

    def failed(self) -> None:
        self.pipe.close()


class Pipe:
    """Relays between an accepted `client` and the gateway, to which it first sends `header`.

    `blocked(pipe, count)` is told how many directions wait for a reader, and `ended(pipe)` is
    called once both sockets are closed. Raises OSError if it cannot start.
    """

    def __init__(
        self,
        poller: Poller,
        client: socket.socket,
        attempt: Attempt,
        gateway: sockets.Address,
        header: bytes,
        blocked: Callable[["Pipe", int], None],
        ended: Callable[["Pipe"], None],
    ) -> None:
        self.attempt = attempt
        self.was_refused = False  # The gateway reset it before the server had sent anything.
        self._answered = False
        self._poller = poller
        self._header = header
        self._blocked, self._last_blocked = blocked, 0
        self._ended: Callable[[Pipe], None] | None = ended
        tenant = (attempt.source,)
        self._client = _End(self, client, tenant)
        self._gateway = _End(self, sockets.connect(socket.SOCK_STREAM, gateway), tenant)
        self._client.other, self._gateway.other = self._gateway, self._client

    def start(self) -> None:
        """Send the header and the client's first bytes, at once if the gateway has accepted."""
        try:
            self._copy(self._client)
            for end in (self._client, self._gateway) if self._ended else ():
                self._poller.add(end.sock, end, writes=True)
        except OSError:
            self.was_refused = True
            self.close()

    @property
    def is_connecting(self) -> bool:
        return bool(self._header and self._ended)

    def ready(self, end: _End, events: int) -> None:
        """Copy in each direction that a socket's events allow."""
        if events & ERROR and end is self._gateway and not self._answered:
            self.was_refused = True
        try:
            end.read_on = end.read_on or bool(events & (PEER_CLOSED | URGENT))
            if self._ended and events & READABLE and not end.blocked:
                self._copy(end)
            if events & ERROR:
                self.close()
            elif self._ended and events & WRITABLE and end.other.blocked:
                self._copy(end.other)
            blocked = end.blocked + end.other.blocked
            if self._ended and blocked != self._last_blocked:
                self._last_blocked = blocked
                self._blocked(self, blocked)
        except OSError:
            self.close()

    def close(self) -> None:
        """Close both sockets, which resets those whose directions have not both ended."""
        ended, self._ended = self._ended, None
        if ended:
            for end in (self._client, self._gateway):
                self._poller.discard(end.sock)
            ended(self)

    def _copy(self, source: _End) -> None:
        """Move what `source` has received to the other socket, or pass on its end."""
        sock, target = source.sock, source.other.sock
        source.blocked = False
        while not source.at_end:
            try:
                size = sock.recv_into(BUFFER, 0, socket.MSG_PEEK)
            except BlockingIOError:
                size = -1
            header = self._header if source is self._client else b""
            try:
                if header:
                    sent = target.sendmsg([header, BUFFER[: max(size, 0)]]) - len(header)
                    self._header = b""
                else:
                    sent = target.send(BUFFER[:size]) if size > 0 else 0
            except BlockingIOError:
                source.blocked = True
                return
            if size < 0:
                return
            self._answered = self._answered or source is self._gateway
            if not size:
                self._pass_on_end(source)
                return
            if sent:
                sock.recv_into(BUFFER, sent, socket.MSG_TRUNC)
                source.note_read(sent)
            source.blocked = sent < size
            if source.blocked or (size < len(BUFFER) and not source.read_on):
                return

    def _pass_on_end(self, source: _End) -> None:
        source.at_end = True
        if not source.other.at_end:
            source.other.sock.shutdown(socket.SHUT_WR)
            return
        for end in (self._client, self._gateway):
            sockets.finish_on_close(end.sock)
        self.close()
