"""yamux, as github.com/hashicorp/yamux specifies it, with no I/O and no clock.

The owner of a Session passes it the bytes that arrive, and sends what `take` returns.

Nothing here buffers a stream's data. What arrives goes straight to the stream's handler, which
grants more once it has passed that on. A handler writes only what `room` allows, and otherwise
leaves its data where it is and waits for its turn.
"""

import struct
from collections import OrderedDict
from collections.abc import Callable
from typing import Protocol

from vk.gateway.link.pulse import Pulse

HEADER = struct.Struct(">BBHII")  # Version, type, flags, stream, length.
VERSION = 0
DATA, WINDOW_UPDATE, PING, GO_AWAY = range(4)
SYN, ACK, FIN, RST = 1, 2, 4, 8
NORMAL, PROTOCOL_ERROR = 0, 1
INITIAL_WINDOW = 256 << 10
MAX_UINT32 = (1 << 32) - 1

TURN = 128 << 10  # What one stream may write at a time, and the backlog at which turns stop.
SMALL_WRITE = 4 << 10  # So much may be written out of turn, so that requests pass bulk data.
FULL_BACKLOG = 1 << 20  # From here on, not even that.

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
        """The answer to `Stream.wait_for_turn`."""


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
    )
    handler: Handler

    def __init__(self, session: "Session", stream_id: int) -> None:
        self.session = session
        self.id = stream_id
        self.send_window = self._receive_window = INITIAL_WINDOW
        self.acknowledged = self.closed = False
        self._sent_fin = self._got_fin = self._wants_window = False

    def room(self) -> int:
        """How much to write now, at most."""
        backlog = self.session.backlog
        if backlog < TURN:
            return min(self.send_window, TURN)
        return min(self.send_window, SMALL_WRITE) if backlog < FULL_BACKLOG else 0

    def wait_for_turn(self) -> None:
        """Have `turn_came` called once there is room and those who asked earlier had theirs."""
        self._wants_window = not self.send_window
        if self.send_window and not self.closed:
            self.session.waiting[self] = None
            self.session.wake()

    def write(self, data: bytes) -> None:
        """`data` must fit `send_window`."""
        if not self.closed:
            self.send_window -= len(data)
            self.session.send(DATA, 0, self.id, len(data), data)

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
            self.reset()
            self.handler.reset_received()

    def _forget(self) -> None:
        self.closed = True
        del self.session.streams[self.id]
        self.session.waiting.pop(self, None)

    def _data_announced(self, size: int) -> None:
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
        if self.closed:
            return
        if flags & RST:
            self._forget()
            self.handler.reset_received()
        elif not self._got_fin:
            self._got_fin = True
            if self._sent_fin:
                self._forget()
            self.handler.eof_received()


class Session:
    """`accept` must give a new stream its handler, or reset it.

    `wake` says that there is something to `take`. `pong` gets the value of an answered ping.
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
        self.waiting: OrderedDict[Stream, None] = OrderedDict()
        self.backlog = 0  # Bytes not yet sent. After `take`, the owner sets it to what it holds.
        self.going_away = False
        self.pulse = Pulse()
        self.wake = wake
        self._accept = accept
        self._pong = pong
        self._next_id = 1 if client else 2
        self._output: list[bytes] = []
        self._partial_header = bytearray()
        # The data frame that is arriving: its stream if that is known, its flags, and its rest.
        self._arriving: Stream | None = None
        self._arriving_flags = 0
        self._arriving_size = 0

    def open(self, handler: Handler) -> Stream:
        """A new stream, which may be written to at once. Not for a session that is going away."""
        stream = self.streams[self._next_id] = Stream(self, self._next_id)
        stream.handler = handler
        self.send(WINDOW_UPDATE, SYN, stream.id, 0)
        self._next_id += 2
        if self._next_id > MAX_UINT32:
            self.go_away()
        return stream

    def ping(self, value: int) -> None:
        self.send(PING, SYN, 0, value)

    def go_away(self, code: int = NORMAL) -> None:
        """Neither end is to open more streams. Those already on their way are still accepted."""
        self.going_away = True
        self.send(GO_AWAY, 0, 0, code)

    def give_up_unacknowledged(self) -> None:
        for stream in list(self.streams.values()):
            if self._is_ours(stream.id) and not stream.acknowledged:
                stream.give_up()

    def close(self) -> None:
        self.going_away = True
        for stream in list(self.streams.values()):
            stream.give_up()

    def send(self, kind: int, flags: int, stream_id: int, length: int, data: bytes = b"") -> None:
        if not self._output:
            self.wake()
        self._output += HEADER.pack(VERSION, kind, flags, stream_id, length), data
        self.backlog += HEADER.size + len(data)

    def take(self, unsent: int = 0) -> bytes:
        """All that there is to send. `unsent` is what the owner still holds from earlier calls.

        If that is nothing, waiting streams get their turns, whatever others wrote out of turn.
        """
        if self.waiting and not unsent:
            self.backlog = 0
            for _ in range(len(self.waiting)):
                if self.backlog >= TURN or not self.waiting:
                    break
                self.waiting.popitem(last=False)[0].handler.turn_came()
        output = b"".join(self._output)
        self._output.clear()
        self.backlog = unsent
        return output

    def receive(self, data: memoryview) -> None:
        """Raises ProtocolError."""
        at, end = 0, len(data)
        while at < end:
            if self._arriving_size:
                piece = data[at : at + self._arriving_size]
                at += len(piece)
                self._arriving_size -= len(piece)
                if (stream := self._arriving) and not stream.closed:
                    stream.handler.data_received(piece)
                    if self._arriving_flags & (FIN | RST) and not self._arriving_size:
                        stream._end_received(self._arriving_flags)
            elif self._partial_header or end - at < HEADER.size:
                missing = HEADER.size - len(self._partial_header)
                self._partial_header += data[at : at + missing]
                at += missing
                if at <= end:
                    fields = HEADER.unpack(self._partial_header)
                    self._partial_header.clear()
                    self._header_received(*fields)
            else:
                self._header_received(*HEADER.unpack_from(data, at))
                at += HEADER.size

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
        if flags & ACK and self._is_ours(stream_id):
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
        if not stream_id or self._is_ours(stream_id) or stream_id in self.streams:
            raise ProtocolError(f"stream {stream_id} is not the other end's to open")
        stream = self.streams[stream_id] = Stream(self, stream_id)
        self._accept(stream)

    def _is_ours(self, stream_id: int) -> bool:
        return stream_id % 2 == self._next_id % 2
