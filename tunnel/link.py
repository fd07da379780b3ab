"""The WebSocket under a session: websockets' sans-I/O core on an asyncio transport."""

import asyncio
import socket
import typing
from collections.abc import Callable

from websockets.frames import CloseCode, Frame, Opcode
from websockets.http11 import Request, Response
from websockets.protocol import Protocol, State

from tunnel import sockets
from tunnel.errors import MalformedMessage
from tunnel.limits import MIB, Limits
from tunnel.message import Bytes

WRITE_BUFFER = 64 << 10  # Above this, streams wait their turn.
# Streams stop at WRITE_BUFFER, so only replies to a peer that never reads can pile up this high.
MAX_WRITE_BUFFER = 8 * MIB
READS_PER_CHECK = 16  # Of the kernel's receive buffer, which grows only as data is read.
PONG = bytes([0x80 | Opcode.PONG])  # How a serialized pong begins.
MAX_CLOSE_REASON = 123  # What fits in a control frame.


class Listener(typing.Protocol):
    def on_message(self, data: Bytes) -> None:
        """Raise MalformedMessage to end the link."""

    def on_batch_end(self) -> None:
        """Every message that has arrived so far has been passed on."""

    def on_writable(self) -> None: ...

    def on_end(self, reason: str, *, fault: bool) -> None:
        """No more messages can pass. `fault` says that the peer broke the protocol."""


class WebSocketLink(asyncio.Protocol):
    """Carries binary messages. It never stops reading, so one stream cannot hold up another."""

    listener: Listener

    def __init__(self, websocket: Protocol, limits: Limits) -> None:
        self._loop = asyncio.get_running_loop()
        self._websocket = websocket
        self._limits = limits
        self._fragments = bytearray()
        self._abort_timer: asyncio.TimerHandle | None = None
        self.on_connected: Callable[[], None] | None = None
        self.transport: asyncio.Transport | None = None
        self.socket: socket.socket | None = None
        self.handshake: asyncio.Future[Request | Response | None] = self._loop.create_future()
        """The peer's half of the handshake, or None if the link ended first."""
        self.reason: str | None = None
        self.disconnected = asyncio.Event()
        self.writable = True
        self.reads = 0
        self.pings_sent = 0
        self.pings_received = 0
        self.pongs_received = 0

    @property
    def is_open(self) -> bool:
        return self.reason is None and self._websocket.state is State.OPEN

    def send(self, message: bytes) -> None:
        if self.is_open:
            self._websocket.send_binary(message)
            self.flush()

    def ping(self) -> None:
        if self.is_open:
            self.pings_sent += 1
            self._websocket.send_ping(b"")
            self.flush()

    def flush(self) -> None:
        for data in self._websocket.data_to_send():
            self._write(data)

    def write_before_reading(self) -> None:
        """End this turn's reading. uvloop reads up to 8 MiB before it writes what was sent."""
        if self.transport is not None and not self.transport.is_closing():
            self.transport.pause_reading()
            self._loop.call_soon(self._resume_reading)

    def _resume_reading(self) -> None:
        if self.transport is not None and not self.transport.is_closing():
            self.transport.resume_reading()

    def close(
        self, reason: str, code: CloseCode = CloseCode.NORMAL_CLOSURE, *, fault: bool = False
    ) -> None:
        """Send a close frame, and disconnect once the peer has answered or its time is up."""
        if self.is_open:
            text = reason.encode("ascii", "replace")[:MAX_CLOSE_REASON].decode() if fault else ""
            self._websocket.send_close(code, text)
            self.flush()
        self._end(reason, fault=fault)

    def disconnect(self) -> None:
        """Close the connection once what is queued has been written."""
        if self.transport is not None and not self.transport.is_closing():
            self.transport.close()

    def abort(self, reason: str) -> None:
        self._end(reason)
        if self.transport is not None:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = typing.cast(asyncio.Transport, transport)
        self.transport.set_write_buffer_limits(WRITE_BUFFER)
        self.socket = transport.get_extra_info("socket")
        if self.socket is not None:
            sockets.keep_queue_short(self.socket)
            sockets.send_promptly(self.socket)
        if self.on_connected is not None:
            self.on_connected()
        self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.transport = self.socket = None
        self._websocket.receive_eof()  # A refusal's body may run to the end of the connection.
        self._handle_events()
        self._end(f"the connection was lost: {exc}" if exc else "the peer closed the connection")
        if self._abort_timer is not None:
            self._abort_timer.cancel()
        self.disconnected.set()

    def data_received(self, data: bytes) -> None:
        self.reads += 1
        if self.reads % READS_PER_CHECK == 0 and self.socket is not None:
            # All that waits in the kernel when a stream pauses its peer may be for that stream.
            sockets.cap_receive_buffer(self.socket, self._limits.stream_buffer // 4)
        websocket = self._websocket
        websocket.receive_data(data)
        for reply in websocket.data_to_send():
            if not reply.startswith(PONG):  # `_handle_frame` sends an empty pong, as Go does.
                self._write(reply)
        self._handle_events()
        if websocket.state is not State.OPEN or websocket.handshake_exc:
            self._follow_websocket()

    def pause_writing(self) -> None:
        self.writable = False

    def resume_writing(self) -> None:
        self.writable = True
        # TLS transports call this from inside their write loop, which must not be entered again.
        self._loop.call_soon(self.listener.on_writable)

    def _handle_events(self) -> None:
        try:
            for event in self._websocket.events_received():
                if self.reason is not None:
                    break
                if isinstance(event, Frame):
                    self._handle_frame(event)
                elif not self.handshake.done():
                    self.handshake.set_result(event)
        except MalformedMessage as error:
            self.close(f"malformed message: {error}", CloseCode.PROTOCOL_ERROR, fault=True)
        self.listener.on_batch_end()

    def _handle_frame(self, frame: Frame) -> None:
        opcode = frame.opcode
        if opcode is Opcode.BINARY and frame.fin:
            self.listener.on_message(frame.data)
        elif opcode is Opcode.BINARY or opcode is Opcode.CONT:
            self._fragments += frame.data
            if frame.fin:
                message, self._fragments = self._fragments, bytearray()
                self.listener.on_message(message)
        elif opcode is Opcode.PING:
            self.pings_received += 1
            if self.is_open:
                self._websocket.send_pong(b"")
                self.flush()
        elif opcode is Opcode.PONG:
            self.pongs_received += 1
        elif opcode is Opcode.TEXT:
            raise MalformedMessage("it is text, not binary")

    def _follow_websocket(self) -> None:
        """End the link if websockets has given up on it, or the peer has."""
        websocket = self._websocket
        if websocket.handshake_exc is not None:
            self._end(str(websocket.handshake_exc))
        elif websocket.parser_exc is not None:
            # The close frame is on its way; disconnecting now could discard it.
            self._end(f"malformed message: {websocket.parser_exc}", fault=True)
            return
        elif websocket.close_rcvd is not None:
            self._end(f"the peer closed the session: {websocket.close_rcvd}")
        else:
            return
        # The Go server never closes its socket, so there is no use in waiting for that.
        self.disconnect()

    def _write(self, data: bytes) -> None:
        transport = self.transport
        if not data or transport is None or transport.is_closing():
            return
        transport.write(data)
        if not self.writable and transport.get_write_buffer_size() > MAX_WRITE_BUFFER:
            self.abort("the peer keeps sending but does not read")

    def _end(self, reason: str, *, fault: bool = False) -> None:
        if self.reason is not None:
            return
        self.reason = reason
        if not self.handshake.done():
            self.handshake.set_result(None)
        if self.transport is None:
            self.disconnected.set()
        else:
            wait = self._limits.close_timeout
            self._abort_timer = self._loop.call_later(wait, self.transport.abort)
        self.listener.on_end(reason, fault=fault)
