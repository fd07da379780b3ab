"""A TLS connection that first speaks HTTP and may then be spliced to another.

It uses h11 and no web framework, since a splice needs the socket.
"""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import cast

import h11

from vk.kubelet.transport import TlsTransport

READ_AHEAD = 64 << 10  # Reading pauses when this many received bytes are waiting.


async def is_set_within(event: asyncio.Event, seconds: float | None) -> bool:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    return event.is_set()


class Connection(asyncio.Protocol):
    transport: TlsTransport

    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self.broken = False  # The connection ended in an error.
        self.written = 0
        self.piped = 0  # Bytes read since the splice began.
        self._received = bytearray()
        self._arrived = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._sink: Connection | None = None  # Once spliced, gets the bytes that are read here.
        self._source: Connection | None = None  # Once spliced, gives the bytes to write here.
        self._feeder: Connection | None = None  # See `fed_by`.

    async def next_event(self, http: h11.Connection) -> h11.Event:
        """Read until `http` has an event, and return the event. The caller sets the deadline.

        Raises h11.RemoteProtocolError if the peer sends invalid HTTP or leaves in mid-message.
        """
        while (event := http.next_event()) is h11.NEED_DATA:
            http.receive_data(await self.read())
        return cast(h11.Event, event)

    async def read(self) -> bytes:
        """Wait for data, and return all that has arrived. Returns b"" once the connection ends."""
        while not self._received and not self.closed.is_set():
            self._arrived.clear()
            await self._arrived.wait()
        return self._take()

    def put_back(self, data: bytes) -> None:
        """Make bytes that were read too early the next ones to be read."""
        self._received[:0] = data

    def is_idle(self) -> bool:
        """Whether the connection is open, with nothing waiting to be read."""
        return not self._received and not self.transport.is_closing()

    def held(self) -> int:
        """Return how many bytes are buffered in either direction, including in the kernel."""
        return len(self._received) + self.transport.held()

    def write(self, data: bytes) -> None:
        if data and not self.transport.is_closing():
            self.written += len(data)
            self.transport.write(data)

    async def drain(self, seconds: float | None = None) -> bool:
        """Wait until the socket has taken all that was written. Return False on a timeout."""
        return self._writable.is_set() or await is_set_within(self._writable, seconds)

    @contextlib.contextmanager
    def fed_by(self, other: "Connection") -> Iterator[None]:
        """Within the block, abort `other` as soon as this connection ends, even if it is idle."""
        self._feeder = other
        if self.closed.is_set():
            other.transport.abort()
        self._check_read_ahead()
        try:
            yield
        finally:
            self._feeder = None

    def pipe_to(self, sink: "Connection") -> None:
        """From now on copy to `sink`, at its pace, starting with what was read ahead."""
        self._sink, sink._source = sink, self
        sink.write(self._take())
        if not sink._writable.is_set():
            self._set_reading(False)
        if self.closed.is_set():
            self._pass_on_end()

    def _take(self) -> bytes:
        """Return and clear the bytes received so far, and resume reading."""
        data = bytes(self._received)
        self._received.clear()
        self._set_reading(True)
        return data

    def _set_reading(self, reading: bool) -> None:
        if not self.transport.is_closing():
            (self.transport.resume_reading if reading else self.transport.pause_reading)()

    def _pass_on_end(self) -> None:
        """Close the connection that this one is piped to, after its buffered data is sent."""
        if self._sink:
            # Closing flushes, then waits for the peer to close too. Were vk to hang up first,
            # a supervisor could drop output that it still holds.
            self._sink.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(TlsTransport, transport)

    def data_received(self, data: bytes) -> None:
        """Pass the data to the sink if piped, or else buffer the data for `read`."""
        if self._sink:
            self.piped += len(data)
            self._sink.write(data)
            return
        self._received += data
        self._arrived.set()
        self._check_read_ahead()

    def _check_read_ahead(self) -> None:
        """Pause reading once more than READ_AHEAD bytes wait. Abort a log's client instead."""
        if len(self._received) > READ_AHEAD:
            self._set_reading(False)
            # A log's client has nothing to send, and with reading paused its hang-up would be
            # missed, so it is disconnected.
            if self._feeder:
                self.transport.abort()

    def pause_writing(self) -> None:
        """Make `drain` wait, and stop reading from the connection that is piped to this one."""
        self._writable.clear()
        if self._source:
            self._source._set_reading(False)

    def resume_writing(self) -> None:
        """Let `drain` return, and read again from the connection that is piped to this one."""
        self._writable.set()
        if self._source:
            self._source._set_reading(True)

    def connection_lost(self, exc: Exception | None) -> None:
        """Wake all waiters, close the connection piped to, and abort the one that feeds this."""
        self.broken = exc is not None
        self.closed.set()
        self._arrived.set()
        self.resume_writing()  # The source must go on reading to see its own end.
        self._pass_on_end()
        if self._feeder:
            self._feeder.transport.abort()
        self._sink = self._source = None  # Frees both at once, without the cycle collector.
