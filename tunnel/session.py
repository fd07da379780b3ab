"""A session: the streams that share one WebSocket."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Protocol, Self

from tunnel import keepalive, message
from tunnel.channel import Channel
from tunnel.errors import DialRefused, MalformedMessage
from tunnel.limits import Limits
from tunnel.link import WebSocketLink
from tunnel.message import Bytes, Type
from tunnel.stream import Stream

log = logging.getLogger(__name__)

Dialer = Callable[[str, str], Awaitable[socket.socket]]
"""Takes a network and an address, and returns a connected socket that the session then owns.

Raising OSError, such as DialRefused, refuses that one stream.
"""

# The server closes every stream that a sync leaves out, even one whose Connect is still on its way.
# Its ids count up, so listing the next ones as well spares those.
IDS_AHEAD = 256


class Session(Protocol):
    """An open tunnel, from `connect` or `Server.accept`. `async with` closes it."""

    @property
    def connections(self) -> int:
        """How many streams are open."""

    async def wait_closed(self) -> str:
        """Wait until the session has ended, and return the reason."""

    async def close(self) -> None:
        """End the session and its streams, within `Limits.close_timeout`."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()


class Multiplexer(Session):
    """Either end of a session. The client is the one with a dialer."""

    def __init__(
        self, link: WebSocketLink, limits: Limits, peer: str, dial: Dialer | None = None
    ) -> None:
        link.listener = self
        self.link = link
        self._limits = limits
        self.peer = peer
        self._dial = dial
        self._channel = Channel(link)
        self._streams: dict[int, Stream] = {}
        self._undelivered: set[Stream] = set()
        self._last_conn_id = 1
        self._tasks: set[asyncio.Task[None]] = set()
        self._no_streams = asyncio.Event()
        self._no_streams.set()

    def start(self) -> None:
        """Call once the handshake has succeeded."""
        if self.link.reason is not None:
            return
        if self._dial is None:
            self._spawn(keepalive.expect_pings(self.link, self._limits))
        else:
            self._spawn(keepalive.ping_server(self.link, self._limits))
            self._spawn(self._send_syncs())

    @property
    def connections(self) -> int:
        return len(self._streams)

    async def wait_closed(self) -> str:
        await self.link.disconnected.wait()
        return self.link.reason or ""

    async def wait_drained(self) -> None:
        """Wait until the session has ended and its local readers have had their last bytes."""
        await self.link.disconnected.wait()
        await self._no_streams.wait()

    async def close(self) -> None:
        reason = "closed by this end"
        self.link.close(reason)
        try:
            with suppress(TimeoutError):
                async with asyncio.timeout(self._limits.close_timeout):
                    await self.wait_drained()
        finally:
            self.link.abort(reason)
            for stream in list(self._streams.values()):
                stream.close()
        await self.link.disconnected.wait()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=self._limits.close_timeout)

    def open(self, network: str, address: str) -> socket.socket:
        """Ask the client to dial. There is no acknowledgement: a failure closes the socket."""
        try:
            target = message.encode_target(network, address)
        except ValueError as error:
            raise DialRefused(str(error)) from None
        self._check_room()
        ours, theirs = socket.socketpair()
        self._last_conn_id += 1
        stream = self._add_stream(self._last_conn_id)
        stream.attach(ours)
        self._channel.send(stream.conn_id, Type.CONNECT, target)
        theirs.setblocking(False)
        return theirs

    def on_message(self, data: Bytes) -> None:
        conn_id, type, payload = message.decode(data)
        stream = self._streams.get(conn_id)
        if stream is not None and stream.ended:
            stream = None
        match type:
            case Type.DATA if stream:
                stream.on_data(payload)
                self._undelivered.add(stream)
            case Type.DATA:
                self._channel.send_error(conn_id, f"connection not found {conn_id}")
            case Type.CONNECT:
                self._on_connect(conn_id, payload)
            case Type.ERROR if stream:
                text = message.decode_text(payload)
                log.debug("%s closed tunnel stream %d: %r", self.peer, conn_id, text)
                stream.on_end()
            case Type.PAUSE if stream:
                stream.on_pause()
            case Type.RESUME if stream:
                stream.on_resume()
            case Type.SYNC_CONNECTIONS:
                for stale in self._streams.keys() - message.decode_ids(payload):
                    self._streams[stale].on_end()
            case Type.ADD_CLIENT | Type.REMOVE_CLIENT:
                message.decode_client(payload)  # Only servers that peer have a use for these.

    def on_batch_end(self) -> None:
        while self._undelivered:
            self._undelivered.pop().deliver()
        self._channel.on_batch_end()

    def on_writable(self) -> None:
        self._channel.give_turns()

    def on_end(self, reason: str, *, fault: bool) -> None:
        level = logging.WARNING if fault else logging.DEBUG
        log.log(level, "the tunnel with %s has ended: %s", self.peer, reason)
        for task in self._tasks:
            task.cancel()
        for stream in list(self._streams.values()):
            if stream.dialing is None:
                stream.on_end()
            else:
                stream.close()

    def _on_connect(self, conn_id: int, payload: Bytes) -> None:
        if self._dial is None:
            raise MalformedMessage("a client may not send Connect")
        if conn_id in self._streams:
            raise MalformedMessage(f"a Connect names connection {conn_id}, which is in use")
        network, address = message.decode_target(payload)
        self._last_conn_id = max(self._last_conn_id, conn_id)
        try:
            if len(payload) > message.MAX_TARGET:
                raise DialRefused(f"address limit of {message.MAX_TARGET} bytes exceeded")
            self._check_room()
        except DialRefused as error:
            log.warning("refusing a dial from %s: %s", self.peer, error)
            self._channel.send_error(conn_id, str(error))
            return
        stream = self._add_stream(conn_id)
        stream.dialing = self._spawn(self._dial_for(stream, self._dial, network, address))

    async def _dial_for(self, stream: Stream, dial: Dialer, network: str, address: str) -> None:
        try:
            try:
                async with asyncio.timeout(self._limits.dial_timeout):
                    sock = await dial(network, address)
            finally:
                stream.dialing = None
            stream.attach(sock)
        except TimeoutError:
            stream.fail(f"dial {network} {address}: timed out")
        except OSError as error:
            log.debug("could not dial %r for %s: %s", address, self.peer, error)
            stream.fail(str(error) or type(error).__name__)
        except Exception:
            log.exception("the tunnel's dialer failed on %r", address)
            stream.fail("the dialer failed")

    async def _send_syncs(self) -> None:
        while True:
            await asyncio.sleep(self._limits.sync_interval)
            ids = [conn_id for conn_id, stream in self._streams.items() if not stream.ended]
            ids += range(self._last_conn_id + 1, min(self._last_conn_id + 1 + IDS_AHEAD, 1 << 63))
            self._channel.send(0, Type.SYNC_CONNECTIONS, message.encode_ids(ids))

    def _check_room(self) -> None:
        if len(self._streams) >= self._limits.streams:
            raise DialRefused(f"limit of {self._limits.streams} streams in one tunnel reached")

    def _add_stream(self, conn_id: int) -> Stream:
        stream = Stream(conn_id, self._channel, self._limits, self._remove_stream)
        self._streams[conn_id] = stream
        self._no_streams.clear()
        return stream

    def _remove_stream(self, stream: Stream) -> None:
        del self._streams[stream.conn_id]
        if not self._streams:
            self._no_streams.set()

    def _spawn(self, work: Coroutine[None, None, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
