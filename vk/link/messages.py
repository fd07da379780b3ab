"""What vk puts on yamux's streams.

A stream starts with a label: its kind in one byte, a length in two, and that many bytes. For TCP,
UDP and a trial, those name the target and the client. A stream of another kind carries one message,
up to its end, and one reply.
"""

import asyncio
import contextlib
import struct
from collections.abc import Callable
from enum import IntEnum

import msgspec

from vk.link.yamux import ProtocolError, Stream

LABEL = struct.Struct(">BH")
MAX_LABEL = 1024  # Two names, each of a namespace, an object and a port.
MAX_MESSAGE = 1 << 20
MAX_NAME = 253
MAX_REPLICAS = 64


class Kind(IntEnum):
    STATE = 1
    DOCUMENT = 2
    QUESTION = 3
    TCP = 4
    UDP = 5
    TRIAL = 6


def label(kind: Kind, text: bytes = b"") -> bytes:
    """Encode the bytes that start a stream: its kind, and `text` with its length."""
    return LABEL.pack(kind, len(text)) + text


class State(msgspec.Struct, frozen=True):
    """What each end tells the other about itself, at first and after each change."""

    replica: str
    replicas: frozenset[str] = frozenset()
    draining: bool = False
    ending: bool = False  # It is about to exit, so its connections should end between requests.

    def encode(self) -> bytes:
        names = sorted(self.replicas)[:MAX_REPLICAS]
        return msgspec.json.encode(msgspec.structs.asdict(self) | {"replicas": names})

    @classmethod
    def decode(cls, data: bytes) -> "State":
        """Parse a state, ignoring fields of later versions. Raises ProtocolError if malformed."""
        with contextlib.suppress(ValueError, RecursionError):
            state = msgspec.json.decode(data, type=cls)
            names = [state.replica, *state.replicas]
            if len(state.replicas) <= MAX_REPLICAS and all(map(_is_name, names)):
                return state
        raise ProtocolError("its description of itself is malformed")


def _is_name(name: str) -> bool:
    return len(name) <= MAX_NAME and name.isprintable()


class LabelReader:
    """A new stream's first handler, which reads the label and passes it to `labelled`.

    `labelled` must give the stream its next handler, or reset the stream.
    """

    __slots__ = ("_labelled", "_start", "_stream")

    def __init__(self, stream: Stream, labelled: Callable[[Stream, int, bytes], None]) -> None:
        self._stream = stream
        self._labelled = labelled
        self._start = b""

    def data_received(self, data: memoryview) -> None:
        """Collect the label, then pass any further bytes to the stream's new handler."""
        stream, before = self._stream, len(self._start)
        start = self._start = self._start + data[: LABEL.size + MAX_LABEL - before]
        if len(start) < LABEL.size:
            return
        kind, size = LABEL.unpack_from(start)
        end = LABEL.size + size
        if size > MAX_LABEL:
            stream.reset()
        elif len(start) >= end:
            self._labelled(stream, kind, start[LABEL.size : end])
            if (rest := data[end - before :]) and not stream.closed:
                stream.handler.data_received(rest)

    def eof_received(self) -> None:
        """Reset a stream that ended before its label did."""
        self._stream.reset()

    def reset_received(self) -> None:
        """Nothing was started."""

    def turn_came(self) -> None:
        """Nothing is written."""


class Exchange:
    """A stream handler that sends one message and receives one, for a request or its reply.

    `received` gets the incoming message, or None if the stream breaks.
    """

    stream: Stream

    def __init__(self, received: Callable[[bytes | None], None]) -> None:
        self._received: Callable[[bytes | None], None] | None = received
        self._incoming = bytearray()
        self._outgoing = memoryview(b"")

    def send(self, message: bytes) -> None:
        """Start to write the message, and end this direction of the stream after it."""
        self._outgoing = memoryview(message)
        self.turn_came()

    def turn_came(self) -> None:
        """Write as much of the message as is allowed, then wait for another turn or send EOF."""
        if piece := self._outgoing[: self.stream.write_limit()]:
            self.stream.write(bytes(piece))
            self._outgoing = self._outgoing[len(piece) :]
        if self._outgoing:
            self.stream.wait_for_turn()
        else:
            self.stream.write_eof()

    def data_received(self, data: memoryview) -> None:
        """Collect the incoming message. Give up the stream if it exceeds MAX_MESSAGE."""
        if len(self._incoming) + len(data) > MAX_MESSAGE:
            self.stream.give_up()
        else:
            self._incoming += data
            self.stream.grant(len(data))

    def eof_received(self) -> None:
        """Deliver the message, which is now complete."""
        self._finish(bytes(self._incoming))

    def reset_received(self) -> None:
        """Deliver None in place of the message."""
        self._finish(None)

    def _finish(self, message: bytes | None) -> None:
        """Pass the message, or None, to the callback, once only."""
        received, self._received = self._received, None
        self._incoming.clear()
        if received:
            received(message)


def settle(future: "asyncio.Future[bytes | None]", message: bytes | None) -> None:
    """Give the future its result, unless it is already done or cancelled."""
    if not future.done():
        future.set_result(message)
