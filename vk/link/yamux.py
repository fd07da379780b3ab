"""yamux, as github.com/hashicorp/yamux specifies it, with no I/O and no clock.

The owner of a Session passes it the bytes that arrive, and sends what `take` returns.

Nothing here buffers a stream's data. What arrives goes straight to the stream's handler, which
grants more once it has passed that on. A handler writes only what `write_limit` allows, and
otherwise leaves its data where it is and waits for its turn. Tenants take turns, and also share
what may be written out of turn. A handler that fails loses its own stream, and the session goes on.
"""

import logging
import struct
from collections.abc import Callable
from typing import Protocol

from vk.link.heartbeat import Heartbeat
from vk.runtime.fairness import GATEWAY, Tenant, Turns, Usage

log = logging.getLogger(__name__)

HEADER = struct.Struct(">BBHII")  # Version, type, flags, stream, length.
HEADER_SIZE = HEADER.size
VERSION = 0
DATA, WINDOW_UPDATE, PING, GO_AWAY = range(4)
SYN, ACK, FIN, RST = 1, 2, 4, 8
NORMAL, PROTOCOL_ERROR = 0, 1
INITIAL_WINDOW = 256 << 10
MAX_UINT32 = (1 << 32) - 1

TURN = 128 << 10  # What one stream may write at a time, and the backlog at which turns stop.
SMALL_WRITE = 4 << 10  # This much may be written out of turn, so that requests pass bulk data.
FULL_BACKLOG = 1 << 20  # At this backlog, nothing may be written out of turn.
# What all tenants may write out of turn until the wire is next empty, since turns come only then.
# The frames that open streams may take as much again.
OUT_OF_TURN = FULL_BACKLOG // 2

Bytes = bytes | bytearray | memoryview


class ProtocolError(Exception):
    """The other end broke the specification, so the session must end."""


class Handler(Protocol):
    def data_received(self, data: memoryview) -> None:
        """`data` is valid only during the call."""

    def eof_received(self) -> None:
        """The other end will write no more, and may still read."""

    def reset_received(self) -> None:
        """The other end reset the stream, or the session gave it up."""

    def turn_came(self) -> None:
        """The stream may write now. Called after `Stream.wait_for_turn`."""


class Stream:
    __slots__ = (
        "_got_fin",
        "_receive_window",
        "_sent_fin",
        "_wants_window",
        "acknowledged",
        "closed",
        "handler",
        "id",
        "send_window",
        "session",
        "tenant",
    )
    handler: Handler

    def __init__(self, session: "Session", stream_id: int, tenant: Tenant = GATEWAY) -> None:
        self.session = session
        self.tenant = tenant
        self.id = stream_id
        self.send_window = self._receive_window = INITIAL_WINDOW
        self.acknowledged = self.closed = False
        self._sent_fin = self._got_fin = self._wants_window = False

    def write_limit(self) -> int:
        """Return the most bytes that the stream may write now."""
        session = self.session
        if session.backlog < TURN and not session.unsent:
            return min(self.send_window, TURN)
        most = TURN if session.backlog < TURN else SMALL_WRITE
        return min(self.send_window, most, session.out_of_turn_limit(self.tenant))

    def wait_for_turn(self) -> None:
        """Queue the stream, so that its handler's `turn_came` is called when it may write."""
        self._wants_window = not self.send_window
        if self.send_window and not self.closed:
            self.session.waiting.add(self, self.tenant)
            self.session.wake()

    def write(self, data: bytes) -> None:
        """Send `data`, which must fit in `send_window`."""
        if not self.closed:
            session = self.session
            if session.unsent or session.backlog >= TURN:
                _add(session._out_of_turn, self.tenant, HEADER_SIZE + len(data))
            self.send_window -= len(data)
            session.send(DATA, 0, self.id, len(data), data)

    def write_eof(self) -> None:
        if not (self.closed or self._sent_fin):
            self._sent_fin = True
            self.session.send(WINDOW_UPDATE, FIN, self.id, 0)
            if self._got_fin:
                self._forget()

    def acknowledge(self) -> None:
        """Accept a stream that the other end opened. Call this before writing to it."""
        if not (self.closed or self.acknowledged):
            self.acknowledged = True
            self.session.send(WINDOW_UPDATE, ACK, self.id, 0)

    def grant(self, size: int) -> None:
        """Let the other end write `size` more bytes."""
        if size and not (self.closed or self._got_fin):
            self._receive_window += size
            self.session.send(WINDOW_UPDATE, 0, self.id, size)

    def reset(self) -> None:
        """End both directions at once. The handler hears nothing more."""
        if not self.closed:
            self.session.send(WINDOW_UPDATE, RST, self.id, 0)
            self._forget()

    def give_up(self) -> None:
        """Reset the stream, and tell its handler too."""
        if not self.closed:
            self._abandon()

    def _abandon(self) -> None:
        """Reset the stream and call its handler's `reset_received`, logging any error from that."""
        self.reset()
        try:
            self.handler.reset_received()
        except Exception:
            log.exception("Cannot clean up after a stream.")

    def _handler_failed(self, error: Exception) -> None:
        """End this stream alone. Raises `error` if it is a ProtocolError, which ends them all."""
        if isinstance(error, ProtocolError):
            raise error
        log.error("A stream failed unexpectedly.", exc_info=error)
        self._abandon()

    def _forget(self) -> None:
        """Mark the stream closed, and remove it from the session."""
        self.closed = True
        del self.session.streams[self.id]
        self.session.waiting.discard(self)

    def _data_announced(self, size: int) -> None:
        """Take a data frame's size off the receive window. Raises ProtocolError if not allowed."""
        if size > self._receive_window:
            raise ProtocolError(f"stream {self.id} was sent more than its window")
        if size and self._got_fin:
            raise ProtocolError(f"stream {self.id} was sent data after its end")
        self._receive_window -= size

    def _window_received(self, size: int) -> None:
        self.send_window += size
        if self.send_window > MAX_UINT32:
            raise ProtocolError(f"the window of stream {self.id} overflowed")
        if self._wants_window:
            self.wait_for_turn()

    def _end_received(self, flags: int) -> None:
        """Handle the other end's FIN or RST, and tell the handler."""
        if self.closed:
            return
        if flags & RST:
            self._forget()
            self._abandon()
        elif not self._got_fin:
            self._got_fin = True
            if self._sent_fin:
                self._forget()
            try:
                self.handler.eof_received()
            except Exception as error:
                self._handler_failed(error)


class Session:
    """One end of a yamux connection.

    `accept` must give a new stream its handler, or reset the stream. `wake` is called when there is
    something to `take`. `pong` gets the value of an answered ping.
    """

    def __init__(
        self,
        *,
        client: bool,
        accept: Callable[[Stream], None],
        wake: Callable[[], None],
        pong: Callable[[int], None],
    ) -> None:
        self.streams: dict[int, Stream] = {}
        self.waiting: Turns[Stream] = Turns(TURN)
        self.unsent = 0  # Bytes that the owner has taken and still holds.
        self.backlog = 0  # `unsent`, plus the bytes not yet taken.
        self.going_away = False
        self.heartbeat = Heartbeat()
        self.wake = wake
        self._accept = accept
        self._pong = pong
        self._next_id = 1 if client else 2
        self._output: list[bytes] = []
        self._out_of_turn: Usage[Tenant] = Usage()
        self._openings: Usage[Tenant] = Usage()
        self._partial_header = bytearray()
        # The data frame that is arriving: its stream if that is known, its flags, and its rest.
        self._arriving: Stream | None = None
        self._arriving_flags = 0
        self._arriving_size = 0

    def open(self, handler: Handler, tenant: Tenant = GATEWAY, label: bytes = b"") -> Stream:
        """Open a stream that starts with `label`. The session must not be going away."""
        stream = self.streams[self._next_id] = Stream(self, self._next_id, tenant)
        stream.handler = handler
        if self.unsent or self.backlog >= TURN:
            _add(self._openings, tenant, HEADER_SIZE + len(label))
        stream.send_window -= len(label)
        self.send(DATA if label else WINDOW_UPDATE, SYN, stream.id, len(label), label)
        self._next_id += 2
        if self._next_id > MAX_UINT32:
            self.go_away()
        return stream

    def out_of_turn_limit(self, tenant: Tenant) -> int:
        """Return how many more bytes `tenant` may write before the wire is next empty."""
        if self.backlog >= FULL_BACKLOG:
            return 0
        return max(0, self._out_of_turn.available(tenant, OUT_OF_TURN))

    def may_open(self, tenant: Tenant) -> bool:
        """False if `tenant` may open no more streams before the wire is next empty."""
        return not self._openings or self._openings.available(tenant, OUT_OF_TURN) > 0

    def ping(self, value: int) -> None:
        self.send(PING, SYN, 0, value)

    def go_away(self, code: int = NORMAL) -> None:
        """Stop both ends from opening streams. Streams already on their way are still accepted."""
        self.going_away = True
        self.send(GO_AWAY, 0, 0, code)

    def give_up_unacknowledged(self) -> None:
        """Reset the streams that this end has opened and the other end has not acknowledged."""
        for stream in list(self.streams.values()):
            if self._is_local_id(stream.id) and not stream.acknowledged:
                stream.give_up()

    def close(self) -> None:
        """Give up every stream, and let no more be opened."""
        self.going_away = True
        for stream in list(self.streams.values()):
            stream.give_up()

    def send(self, kind: int, flags: int, stream_id: int, length: int, data: bytes = b"") -> None:
        """Queue one frame for the next `take`, and wake the owner if it is the first."""
        if not self._output:
            self.wake()
        self._output += HEADER.pack(VERSION, kind, flags, stream_id, length), data
        self.backlog += HEADER_SIZE + len(data)

    def take(self, unsent: int = 0) -> bytes:
        """Return all the bytes to send. `unsent` counts those still held from earlier calls.

        If `unsent` is 0, waiting streams first get their turns, whatever others wrote out of turn.
        """
        if not unsent:
            self.still_holds(0)
            if self._out_of_turn or self._openings:
                self._out_of_turn, self._openings = Usage(), Usage()
            for _ in range(len(self.waiting)):
                if self.backlog >= TURN or not (turn := self.waiting.pop()):
                    break
                self._give_turn(*turn)
        output = b"".join(self._output)
        self._output.clear()
        self.still_holds(unsent)
        return output

    def still_holds(self, unsent: int) -> None:
        """Record how many of the bytes from `take` the owner has not sent yet."""
        self.backlog = self.unsent = unsent

    def receive(self, data: memoryview) -> None:
        """Process bytes from the other end. Raises ProtocolError if they break the protocol."""
        at, end = 0, len(data)
        while at < end:
            if self._arriving_size:
                piece = data[at : at + self._arriving_size]
                at += len(piece)
                self._arriving_size -= len(piece)
                if (stream := self._arriving) and not stream.closed:
                    try:
                        stream.handler.data_received(piece)
                    except Exception as error:
                        stream._handler_failed(error)
                    if self._arriving_flags & (FIN | RST) and not self._arriving_size:
                        stream._end_received(self._arriving_flags)
            elif self._partial_header or end - at < HEADER_SIZE:
                missing = HEADER_SIZE - len(self._partial_header)
                self._partial_header += data[at : at + missing]
                at += missing
                if at <= end:
                    fields = HEADER.unpack(self._partial_header)
                    self._partial_header.clear()
                    self._header_received(*fields)
            else:
                version, kind, flags, stream_id, size = HEADER.unpack_from(data, at)
                at += HEADER_SIZE
                if version or kind or flags or not 0 < size <= end - at:
                    self._header_received(version, kind, flags, stream_id, size)
                    continue
                # Most frames are plain data that has arrived whole, and need no more state.
                if stream := self.streams.get(stream_id):
                    stream._data_announced(size)
                    try:
                        stream.handler.data_received(data[at : at + size])
                    except Exception as error:
                        stream._handler_failed(error)
                at += size

    def _give_turn(self, stream: Stream, tenant: Tenant) -> None:
        before = self.backlog
        try:
            stream.handler.turn_came()
        except Exception as error:
            stream._handler_failed(error)
        self.waiting.charge(tenant, self.backlog - before)

    def _header_received(
        self, version: int, kind: int, flags: int, stream_id: int, length: int
    ) -> None:
        if version != VERSION or kind > GO_AWAY:
            raise ProtocolError(f"a frame has version {version} and type {kind}")
        if kind > WINDOW_UPDATE:
            self._session_frame_received(kind, flags, length)
            return
        if flags & SYN:
            self._syn_received(stream_id)
        # A stream that is not known was reset here while this frame was on its way.
        stream = self.streams.get(stream_id)
        if kind == DATA:
            self._arriving, self._arriving_flags, self._arriving_size = stream, flags, length
        if stream is None:
            return
        if flags & ACK and self._is_local_id(stream_id):
            stream.acknowledged = True
        if kind == DATA:
            stream._data_announced(length)
        elif length:
            stream._window_received(length)
        if flags & (FIN | RST) and not self._arriving_size:
            stream._end_received(flags)

    def _session_frame_received(self, kind: int, flags: int, value: int) -> None:
        if kind == GO_AWAY:
            self.going_away = True
        elif flags & SYN:
            self.send(PING, ACK, 0, value)
        else:
            self._pong(value)

    def _syn_received(self, stream_id: int) -> None:
        if not stream_id or self._is_local_id(stream_id) or stream_id in self.streams:
            raise ProtocolError(f"stream {stream_id} is not the other end's to open")
        stream = self.streams[stream_id] = Stream(self, stream_id)
        self._accept(stream)

    def _is_local_id(self, stream_id: int) -> bool:
        """True if the ID is one that this end assigns: odd for a client, even for a server."""
        return stream_id % 2 == self._next_id % 2


def _add(written: Usage[Tenant], tenant: Tenant, size: int) -> None:
    """Add `size` to the count of bytes that the tenant has written."""
    written.hold(tenant, tenant, written.size_of(tenant) + size)
