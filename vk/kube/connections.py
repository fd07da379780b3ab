"""HTTP/1.1 connections to a cluster's servers, direct or through a proxy, kept for reuse.

A general HTTP client would take a quarter of a pod's CPU, and 9 MiB in each process. This one does
only what an API server needs: it has no redirects, cookies or streamed uploads.
"""

import asyncio
import re
import socket
import ssl
import time
from collections.abc import Iterable
from typing import Any, NamedTuple, Self, cast

from vk.kube import dial
from vk.kube.response import Body, Head, parse_head

CONNECT_TIMEOUT = 10.0  # With the TLS handshake, which a busy server is slow to finish.
IDLE_SECONDS = 15.0  # Shorter than the time for which balancers keep an idle connection.
READ_AHEAD = 128 << 10  # Reading pauses when more received bytes than this are waiting.
# A server may close an idle connection just as a request is sent. These can be sent again.
IDEMPOTENT = ("GET", "PUT", "DELETE")

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


class Route(NamedTuple):
    """All that a connection depends on. Each of these can change while vk runs."""

    server: str
    context: ssl.SSLContext
    proxy_url: str | None


class NotSent(OSError):
    """No connection could be opened. `__cause__` says why."""


class Closed(ConnectionError):
    """vk itself has closed the connection."""


def encode_request(
    method: str, url: str, headers: Iterable[tuple[str, str]], body: bytes | None
) -> bytes:
    """Return a request's bytes. `url` is an https URL that is quoted already."""
    host, _, path = url.removeprefix("https://").partition("/")
    lines = [f"{method} /{path} HTTP/1.1", f"Host: {host.removesuffix(':443')}"]
    lines += map(": ".join, headers)
    if body or method != "GET":
        lines.append(f"Content-Length: {len(body or b'')}")
    if _CONTROL.search("".join(lines)):
        raise ValueError("a request's path or header holds a control character")
    return b"%b\r\n\r\n%b" % ("\r\n".join(lines).encode(), body or b"")


class Connection(asyncio.Protocol):
    """Holds the bytes that have arrived on a connection until they are read."""

    def __init__(self, route: Route) -> None:
        self.route = route
        self._loop = asyncio.get_running_loop()
        self._received = b""
        self._arrival: asyncio.Future[None] | None = None
        self._is_lost = False
        self._error: Exception | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        # While reading is paused, uvloop's TLS would read on, and drop what it holds at an EOF.
        cast(Any, transport).set_read_buffer_limits(1, 0)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if len(self._received) > READ_AHEAD:
            self.transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._is_lost = True
        if exc and not self._error:
            # TimeoutError is kept for a request's deadline, so TCP keepalive must not raise it.
            is_plain = isinstance(exc, OSError) and not isinstance(exc, TimeoutError)
            self._error = exc if is_plain else ConnectionError(*exc.args)
        self._wake()

    def is_idle(self) -> bool:
        """Whether the connection is open, with nothing waiting to be read."""
        return not (self._received or self._is_lost or self.transport.is_closing())

    async def read(self) -> bytes:
        """Wait for data, and return all that has arrived, or b"" at the end. Raises OSError."""
        while not self._received and not self._is_lost:
            self._arrival = self._loop.create_future()
            await self._arrival
        data, self._received = self._received, b""
        if not data and self._error:
            raise self._error
        if len(data) > READ_AHEAD and not self._is_lost:
            self.transport.resume_reading()
        return data

    def abort(self, error: type[OSError] = Closed) -> None:
        """Close at once, and make `read` raise `error`."""
        if not self._is_lost:
            self._received = b""
            self.transport.abort()
            self._error = error()
            self.connection_lost(None)

    def _wake(self) -> None:
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


class Response:
    """A response whose body is yet to be read. Leaving its `with` block frees the connection."""

    def __init__(
        self, pool: "Pool", connection: Connection, head: Head, rest: bytes, deadline: float
    ) -> None:
        self.status = head.status
        self.head = head
        self.connection = connection
        self._pool = pool
        self._body = Body(head)
        self._first = self._body.unpack(rest)
        self._timer = None if self._body.ended else _abort_at(deadline, connection)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._timer:
            self._timer.cancel()
        self._pool.release(self.connection, self.head.keep_alive and self._body.ended_exactly)

    async def read_some(self) -> bytes:
        """Return the next piece of the body, or b"" at its end. Raises OSError."""
        body = self._body
        piece, self._first = self._first or body.unpack(b""), b""
        while not piece and not body.ended:
            if data := await self.connection.read():
                piece = body.unpack(data)
            else:
                body.connection_closed()
        return piece

    async def read(self) -> bytes:
        """Return the whole body. Raises OSError."""
        pieces = []
        while piece := await self.read_some():
            pieces.append(piece)
        return b"".join(pieces)


class Pool:
    """Sends requests, each on an idle connection if there is one, and otherwise on a new one.

    Connections are not limited, so that a Lease renewal never queues: each caller bounds its own
    requests. The one that was used last is used first, so that the spare ones of a burst expire.
    """

    def __init__(self) -> None:
        self._busy: set[Connection] = set()
        self._idle: dict[Route, list[tuple[float, Connection]]] = {}  # With when each expires.
        self._expiry: asyncio.TimerHandle | None = None
        self._is_closed = False

    async def send(
        self, route: Route, method: str, request: bytes, head_due: float, deadline: float
    ) -> Response:
        """Send the bytes of a request, and return the response as soon as its head has arrived.

        The two monotonic times are for that head, and for the end of the body.
        Raises OSError, which is NotSent if the request was not carried out or is safe to repeat.
        """
        may_repeat = method in IDEMPOTENT
        connection = self._take_idle(route) or await self._connect(route, head_due)
        while True:
            self._busy.add(connection)
            timer, data = _abort_at(head_due, connection), b""
            try:
                connection.transport.write(request)
                while more := await connection.read():
                    if parsed := parse_head(data := data + more):
                        return Response(self, connection, *parsed, deadline)
                raise ConnectionError
            except BaseException as error:
                self.release(connection, is_reusable=False)
                is_cut = isinstance(error, OSError) and not isinstance(error, Closed | TimeoutError)
                if data or not is_cut or not may_repeat:
                    raise
            finally:
                timer.cancel()
            may_repeat, connection = False, await self._connect(route, head_due)

    def release(self, connection: Connection, is_reusable: bool) -> None:
        """Keep a connection for the next request, or else close it."""
        self._busy.discard(connection)
        if not is_reusable or self._is_closed:
            connection.abort()
            return
        expires = time.monotonic() + IDLE_SECONDS
        self._idle.setdefault(connection.route, []).append((expires, connection))
        if not self._expiry:
            self._expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._expire)

    def close(self) -> None:
        """Close every connection for good. The requests that are under way raise Closed."""
        self._is_closed = True
        if self._expiry:
            self._expiry.cancel()
        for connection in (*self._busy, *(c for idle in self._idle.values() for _, c in idle)):
            connection.abort()
        self._idle.clear()

    def _take_idle(self, route: Route) -> Connection | None:
        idle = self._idle.get(route)
        while idle:
            expires, connection = idle.pop()
            if connection.is_idle() and time.monotonic() < expires:
                return connection
            connection.abort()
        return None

    async def _connect(self, route: Route, due: float) -> Connection:
        """Open a TLS connection by the monotonic time `due`. Raises NotSent."""
        try:
            async with asyncio.timeout(due - time.monotonic()):
                connection = await _open(route)
            if self._is_closed or not connection.is_idle():
                connection.abort()
                await connection.read()  # Raises the cause, if there is one.
                raise ConnectionError
        except OSError as error:
            raise NotSent from error
        return connection

    def _expire(self) -> None:
        """Close the connections that have been idle for too long, and set the next timer."""
        now, self._expiry = time.monotonic(), None
        for route, idle in list(self._idle.items()):
            while idle and idle[0][0] <= now:
                idle.pop(0)[1].abort()
            if not idle:
                del self._idle[route]
        if self._idle:
            wait = min(idle[0][0] for idle in self._idle.values()) - now
            self._expiry = asyncio.get_running_loop().call_later(max(wait, 1.0), self._expire)


async def _open(route: Route) -> Connection:
    """Open a TLS connection. If the handshake fails, try the name's other addresses.

    A frozen server, or a balancer with no backend, still accepts TCP. Raises the first OSError.
    """
    untried, first_error = await dial.direct_addresses(route.server, route.proxy_url), None
    while True:
        sock = None
        try:
            async with asyncio.timeout(CONNECT_TIMEOUT):
                if untried:
                    sock = await dial.connect_to_one_of(untried)
                else:
                    sock = await dial.open_socket(route.server, route.proxy_url, timeout=None)
                return await _handshake(route, sock)
        except OSError as error:
            first_error = first_error or error
            if not (sock and untried):
                raise first_error from None


async def _handshake(route: Route, sock: socket.socket) -> Connection:
    host = dial.split_url(route.server)[0].rstrip(".")
    _, connection = await asyncio.get_running_loop().create_connection(
        lambda: Connection(route), sock=sock, ssl=route.context, server_hostname=host
    )
    return connection


def _abort_at(deadline: float, connection: Connection) -> asyncio.TimerHandle:
    """Make the connection's reader raise TimeoutError at the monotonic time `deadline`."""
    wait = deadline - time.monotonic()
    return asyncio.get_running_loop().call_later(wait, connection.abort, TimeoutError)
