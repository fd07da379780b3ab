"""One TCP connection and its stream.

Each direction ends by itself, so a half-close passes through. Whatever else ends one side, a
reset, a failed keepalive or a lost link, resets the other.
"""

import contextlib
import socket
import time
from collections.abc import Sequence

from vk.link.relay import refusal
from vk.link.relay.budget import GRANTS_PER_WINDOW, Window
from vk.link.relay.shared import Shared
from vk.link.yamux import INITIAL_WINDOW, Stream
from vk.runtime import sockets
from vk.runtime.fairness import Tenant
from vk.runtime.poller import ERROR, HUNG_UP, PEER_CLOSED, READABLE, URGENT, WRITABLE

NEXT_ADDRESS_TIMEOUT = 1.5  # Long enough to send one lost SYN again.
LAST_ADDRESS_TIMEOUT = 10.0
FIRST_STEP = INITIAL_WINDOW // GRANTS_PER_WINDOW


class Connection:
    __slots__ = (
        "_addresses",
        "_answered",
        "_backlog",
        "_connected",
        "_ended",
        "_quiet_since",
        "_read_all",
        "_read_on",
        "_shared",
        "_sock",
        "_stream",
        "_stream_ended",
        "_taken",
        "_target",
        "_waiting",
        "_watches_writes",
        "_window",
        "_wrote_all",
        "tenant",
    )
    _sock: sockets.Socket
    _stream: Stream

    def __init__(self, shared: Shared, tenant: Tenant, target: str = "") -> None:
        self.tenant = tenant
        self._target = target  # Only where the client is.
        self._shared = shared
        self._addresses: Sequence[sockets.Address] = ()  # The addresses yet to be tried.
        self._backlog = bytearray()  # From the stream, for the socket.
        self._window: Window | None = None  # Most connections never move enough to need one.
        self._taken = 0  # Bytes that the socket has taken since the last grant.
        self._connected = self._ended = False
        self._answered = True  # False while the client has sent data since the server last did.
        self._quiet_since = 0.0  # When `end_if_idle` first ran after the last data, if it has.
        self._waiting = False  # For a turn on the link.
        self._watches_writes = False  # Most clients take all at once, and need no such events.
        # A short read normally means that nothing is left. The socket's end, or the mark of urgent
        # data, also cuts one short, and no further event would announce what follows.
        self._read_on = False
        self._read_all = False  # From the socket to the stream.
        self._stream_ended = self._wrote_all = False  # From the stream to the socket.
        shared.connections.hold(self, tenant)

    def start_accepted(self, sock: sockets.Socket, stream: Stream) -> None:
        """Start to relay between a client's accepted socket and a stream opened for it."""
        self._sock, self._stream, self._connected = sock, stream, True
        try:
            self._shared.poller.add(sock, self)
        except OSError:
            self.abort()
        else:
            self._read()  # A request that is already here goes out with the stream's first frame.

    def start_connecting(self, addresses: Sequence[sockets.Address], stream: Stream) -> None:
        """Dial the addresses in turn, for a stream that the other side has opened."""
        self._addresses, self._stream, self._watches_writes = addresses, stream, True
        self._connect()

    def abort(self) -> None:
        """Reset the stream, and close the socket."""
        self._stream.reset()
        self._end()

    def end_if_idle(self, now: float, seconds: float) -> None:
        """Abort a client's connection if the server spoke last, `seconds` ago.

        Call this repeatedly. It does nothing at the server's end, where a request that is still
        crossing the link cannot be seen.
        """
        self._quiet_since = self._quiet_since or now
        is_delivered = not (self._backlog or self._waiting)
        if self._target and self._answered and is_delivered and now - self._quiet_since >= seconds:
            self.abort()

    def failed(self) -> None:
        """Abort the connection, as `ready` has raised an unexpected error."""
        self.abort()

    def evict(self) -> None:
        """Abort the connection to free its memory, and count that as a refusal."""
        refusal.count(refusal.OUT_OF_MEMORY)
        self.abort()

    def ready(self, events: int) -> None:
        """Handle the socket's epoll events: finish connecting, write the backlog, and read."""
        if self._ended:
            return
        if not self._connected:
            if events & (ERROR | HUNG_UP) and self._connect_failed():
                return
            self._connected = True
            self._addresses = ()
            del self._shared.deadlines[self]
            self._stream.acknowledge()
        if events & ERROR:
            self._broke()
            events |= READABLE | WRITABLE | PEER_CLOSED
            if self._ended:
                return
        if events & (PEER_CLOSED | URGENT):
            self._read_on = True
        if events & WRITABLE and (self._backlog or self._stream_ended) and not self._wrote_all:
            self._write_backlog()
        if events & READABLE and not self._waiting:
            self._read()

    def data_received(self, data: memoryview) -> None:
        """Send the stream's data to the socket, and keep in the backlog what it does not take."""
        self._answered, self._quiet_since = True, 0.0
        if self._connected and not self._backlog:
            sent = self._send(data)
            if sent == len(data) or self._ended:
                return
            data = data[sent:]
            if not self._watches_writes:
                self._watches_writes = True
                self._shared.poller.watch_writes(self._sock)
        self._backlog += data
        self._shared.budget.hold(self, len(self._backlog))

    def eof_received(self) -> None:
        """Note the stream's end. The socket's sending side shuts once the backlog is written."""
        self._stream_ended = True
        if self._connected and not self._backlog:
            self._write_backlog()

    def reset_received(self) -> None:
        """Close the socket, and count a refusal if the other side never accepted the stream."""
        if self._connected and not self._stream.acknowledged:
            refusal.count(refusal.NOT_ACCEPTED)
            self._shared.not_accepted(self._target)
        self._end()

    def turn_came(self) -> None:
        """Go on reading from the socket, now that the stream may write."""
        self._waiting = False
        self._read()

    def _connect(self) -> None:
        """Start to connect to the next address, with a deadline. Abort if none is left."""
        while self._addresses:
            address, self._addresses = self._addresses[0], self._addresses[1:]
            try:
                self._sock = sockets.connect(socket.SOCK_STREAM, address)
                self._shared.poller.add(self._sock, self, writes=True)
            except OSError:
                continue
            timeout = NEXT_ADDRESS_TIMEOUT if self._addresses else LAST_ADDRESS_TIMEOUT
            self._shared.deadlines[self] = time.monotonic() + timeout, self._try_next
            return
        refusal.count(refusal.NO_ENDPOINT)
        self.abort()

    def _connect_failed(self) -> bool:
        """After an error event, try the next address and return True if the connect failed."""
        error = self._sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
        if error in sockets.RESET_AFTER_ACCEPT:
            return False
        self._try_next()
        return True

    def _try_next(self) -> None:
        self._shared.poller.discard(self._sock)
        self._connect()

    def _read(self) -> None:
        """Copy from the socket to the stream, until the socket is empty or the stream must wait."""
        stream, buffer = self._stream, self._shared.buffer
        while not (self._read_all or self._ended):
            if limit := stream.write_limit():
                try:
                    size = self._sock.recv_into(buffer, limit)
                except BlockingIOError:
                    return
                except OSError:
                    if not self._shared.finish_after_reset:
                        self.abort()
                        return
                    size = 0
                if not size:
                    self._read_all = True
                    stream.write_eof()
                    self._end_if_finished()
                    return
                self._answered, self._quiet_since = False, 0.0
                stream.write(buffer[:size].tobytes())
                if size < limit:
                    if self._read_on:
                        continue
                    return
            self._waiting = True
            stream.wait_for_turn()
            return

    def _send(self, data: memoryview | bytearray) -> int:
        """Send what the socket takes and return the count, granting the stream credit in steps."""
        try:
            sent = self._sock.send(data)
        except BlockingIOError:
            return 0
        except OSError:
            self._broke()
            if self._ended:
                return 0
            sent = len(data)  # Nobody is left to read it.
        self._taken += sent
        if self._taken >= (self._window.step if self._window else FIRST_STEP):
            self._grant()
        return sent

    def _grant(self) -> None:
        """Resize the stream's window, and grant the other end credit for what the socket took."""
        now, taken, self._taken = time.monotonic(), self._taken, 0
        window = self._window = self._window or Window(now)
        wanted = window.wanted(taken, now, self._stream.session.heartbeat.shortest_round_trip)
        self._stream.grant(window.credit(taken, self._shared.budget.reserve(self, wanted, now)))

    def _write_backlog(self) -> None:
        if self._backlog:
            sent = self._send(self._backlog)
            del self._backlog[:sent]
            self._shared.budget.hold(self, len(self._backlog))
        if self._stream_ended and not (self._backlog or self._wrote_all or self._ended):
            self._wrote_all = True
            try:
                if not self._read_all:  # Otherwise closing the socket says the same.
                    self._sock.shutdown(socket.SHUT_WR)
            except OSError:
                self._broke()
            self._end_if_finished()

    def _broke(self) -> None:
        """Forward the data that arrived before the socket's reset, then reset the stream.

        That data often gives the reason for the reset. With `finish_after_reset`, reading simply
        goes on at the stream's pace.
        """
        if self._shared.finish_after_reset:
            self._read_on = True
            return
        stream, buffer = self._stream, self._shared.buffer
        with contextlib.suppress(OSError):
            while (
                not self._read_all
                and (share := stream.session.out_of_turn_limit(self.tenant))
                and (limit := min(stream.send_window, len(buffer), share))
                and (size := self._sock.recv_into(buffer, limit))
            ):
                stream.write(buffer[:size].tobytes())
        self.abort()

    def _end_if_finished(self) -> None:
        if self._read_all and self._wrote_all and not self._ended:
            sockets.finish_on_close(self._sock)
            self._end()

    def _end(self) -> None:
        """Close the socket, and free the connection's memory and slot. The stream is not reset."""
        if self._ended:
            return
        self._ended = True
        shared = self._shared
        if hasattr(self, "_sock"):
            shared.poller.discard(self._sock)
        self._backlog = bytearray()
        shared.budget.release(self)
        shared.deadlines.pop(self, None)
        shared.connections.release(self)
