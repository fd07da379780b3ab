"""A TLS connection that first speaks HTTP and may then be spliced to another."""

import asyncio
from typing import cast

import h11

READ_AHEAD = 64 << 10  # What may pile up before a splice, while nobody reads.
WRITE_BUFFER = 256 << 10  # Past this, a splice stops reading from the other end.


class Wire(asyncio.Protocol):
    transport: asyncio.Transport

    def __init__(self) -> None:
        self.closed = asyncio.Event()
        self._received = bytearray()
        self._arrived = asyncio.Event()
        self._writable = asyncio.Event()
        self._writable.set()
        self._spliced = False
        self._sink: Wire | None = None  # Where our bytes go. None, once spliced, drops them.
        self._source: Wire | None = None

    async def next_event(self, http: h11.Connection) -> h11.Event:
        """Raises h11.RemoteProtocolError. The caller sets the deadline."""
        while (event := http.next_event()) is h11.NEED_DATA:
            while not self._received and not self.closed.is_set():
                self._arrived.clear()
                await self._arrived.wait()
            http.receive_data(self._take())  # Empty at the end, as h11 wants it.
        return cast(h11.Event, event)

    def write(self, data: bytes) -> None:
        if data and not self.transport.is_closing():
            self.transport.write(data)

    async def drain(self) -> None:
        await self._writable.wait()

    def pipe_to(self, sink: "Wire | None", unread: bytes) -> None:
        """From now on copy to `sink`, at its pace, starting with what was read ahead."""
        self._spliced, self._sink = True, sink
        pending = unread + self._take()
        if sink:
            sink._source = self
            sink.write(pending)
            if not sink._writable.is_set():
                self._set_reading(False)
            if self.closed.is_set():
                self._pass_on_end()

    def _take(self) -> bytes:
        data = bytes(self._received)
        self._received.clear()
        self._set_reading(True)
        return data

    def _set_reading(self, reading: bool) -> None:
        if not self.transport.is_closing():
            (self.transport.resume_reading if reading else self.transport.pause_reading)()

    def _pass_on_end(self) -> None:
        if self._sink:
            # Closing flushes, then waits for the peer to close too. Were vk to hang up first,
            # a supervisor could drop output that it still holds.
            self._sink.transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(WRITE_BUFFER)
        # At a socket's end, uvloop drops what it has read but, being paused, not yet decrypted.
        # So while it holds a single such byte, it must not read on.
        self.transport.set_read_buffer_limits(high=1, low=0)  # type: ignore[attr-defined]

    def data_received(self, data: bytes) -> None:
        if self._sink:
            self._sink.write(data)
        elif not self._spliced:
            self._received += data
            self._arrived.set()
            if len(self._received) > READ_AHEAD:
                self._set_reading(False)

    def pause_writing(self) -> None:
        self._writable.clear()
        if self._source:
            self._source._set_reading(False)

    def resume_writing(self) -> None:
        self._writable.set()
        if self._source:
            self._source._set_reading(True)

    def connection_lost(self, exc: Exception | None) -> None:
        self.closed.set()
        self._arrived.set()
        self.resume_writing()  # The source must go on reading to see its own end.
        self._pass_on_end()
        self._sink = self._source = None  # Frees both at once, without the cycle collector.
