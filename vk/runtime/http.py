"""The little HTTP/1.1 that vk's pods need for probes, metrics, the webhook and one another.

A web framework would take several MiB of every pod. h11 does the parsing, and this module the I/O.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from typing import NamedTuple

import h11

from vk.kube.dial import join_host

log = logging.getLogger(__name__)

READ_SIZE = 64 << 10
MAX_LINE = 1 << 20  # Of a streamed body.
IDLE_TIMEOUT = 600.0  # Longer than Prometheus and an API server keep an unused connection.
STEP_TIMEOUT = 10.0  # For a handshake, one write, or the rest of a body that nobody has read.
JSON = "application/json"


class Response(NamedTuple):
    status: int
    body: bytes | AsyncGenerator[bytes, None] = b""  # Each piece of a generator is sent at once.
    content_type: str = "text/plain; charset=utf-8"


class _Connection:
    """Reads and writes h11's events. Every method raises OSError if the connection fails."""

    def __init__(
        self, http: h11.Connection, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        self.http = http
        self._reader = reader
        self._writer = writer

    async def next_event(self) -> object:
        """Read the next event. The caller sets the deadline. Raises h11.RemoteProtocolError."""
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self._reader.read(READ_SIZE))
        return event

    async def next_piece(self) -> bytes:
        """Read some of the incoming body. Returns b"" at its end."""
        while self.http.their_state is h11.SEND_BODY:
            if isinstance(event := await self.next_event(), h11.Data) and event.data:
                return bytes(event.data)
        return b""

    async def send(self, *events: h11.Event) -> None:
        if self._writer.is_closing():
            raise ConnectionResetError("the other end has gone")
        self._writer.write(b"".join(self.http.send(event) or b"" for event in events))
        async with asyncio.timeout(STEP_TIMEOUT):
            await self._writer.drain()


class Request:
    """A request whose head has arrived. `source` is the client's IP address."""

    def __init__(self, head: h11.Request, source: str, connection: _Connection) -> None:
        self.method = head.method.decode()
        self.path = head.target.partition(b"?")[0].decode()
        self.source = source
        headers = dict(head.headers)
        self.size = 0 if b"transfer-encoding" in headers else int(headers.get(b"content-length", 0))
        self._connection = connection

    async def read(self) -> bytes:
        """Read the body's `size` bytes. The caller checks that size, and sets the deadline."""
        pieces = []
        while self.size and (piece := await self._connection.next_piece()):
            pieces.append(piece)
        return b"".join(pieces)


Handler = Callable[[Request], Awaitable[Response]]


async def serve(
    sock: socket.socket, handle: Handler, source: str = "", context: ssl.SSLContext | None = None
) -> None:
    """Take an accepted socket over, and answer its requests until it closes or on cancellation."""
    loop, reader = asyncio.get_running_loop(), asyncio.StreamReader()
    protocol = asyncio.StreamReaderProtocol(reader)
    try:
        transport, _ = await loop.connect_accepted_socket(
            lambda: protocol,
            socket.socket(fileno=sock.detach()),
            ssl=context,
            ssl_handshake_timeout=STEP_TIMEOUT if context else None,
        )
    except OSError as error:
        log.debug("An HTTP client's handshake failed: %r", error)
        return
    writer = asyncio.StreamWriter(transport, protocol, reader, loop)
    try:
        await _answer_all(_Connection(h11.Connection(h11.SERVER), reader, writer), handle, source)
        writer.close()  # This sends what is left.
        async with asyncio.timeout(STEP_TIMEOUT):
            await writer.wait_closed()
    except OSError:
        pass  # The client has gone, or is too slow.
    except Exception:  # A fault in one connection must not end the others.
        log.exception("Cannot serve an HTTP client.")
    finally:
        transport.abort()


async def _answer_all(connection: _Connection, handle: Handler, source: str) -> None:
    """Answer one request after another. What is not HTTP gets a 400, and is not logged."""
    http = connection.http
    try:
        while True:
            async with asyncio.timeout(IDLE_TIMEOUT):
                head = await connection.next_event()
            if not isinstance(head, h11.Request):
                return
            response = await _handled(handle, Request(head, source, connection))
            await _respond(connection, response, with_body=head.method != b"HEAD")
            # Closing on an unread body would reset the connection, perhaps before the answer.
            async with asyncio.timeout(STEP_TIMEOUT):
                while await connection.next_piece():
                    pass
            if http.our_state is not h11.DONE or http.their_state is not h11.DONE:
                return
            http.start_next_cycle()
            await asyncio.sleep(0)  # Requests that are already here must not hold up the loop.
    except h11.RemoteProtocolError as error:
        if http.our_state is h11.IDLE:
            await _respond(connection, Response(error.error_status_hint), with_body=False)


async def _handled(handle: Handler, request: Request) -> Response:
    """Return the handler's response, or one for its failure."""
    try:
        return await handle(request)
    except h11.RemoteProtocolError:
        return Response(400)
    except Exception:
        log.exception("Cannot answer a request for %r.", request.path)
        return Response(500)


async def _respond(connection: _Connection, response: Response, *, with_body: bool) -> None:
    status, body, content_type = response
    headers = [("Content-Type", content_type)]
    if isinstance(body, bytes):
        headers.append(("Content-Length", str(len(body))))
        data = [h11.Data(body)] if with_body else []
        head = h11.Response(status_code=status, headers=headers)
        await connection.send(head, *data, h11.EndOfMessage())
        return
    async with contextlib.aclosing(body):
        await connection.send(h11.Response(status_code=status, headers=headers))
        while with_body and (piece := await anext(body, b"")):
            await connection.send(h11.Data(piece))
    await connection.send(h11.EndOfMessage())


@contextlib.asynccontextmanager
async def get(
    address: str, port: int, path: str, silence: float
) -> AsyncIterator[tuple[int, AsyncIterator[bytes]]]:
    """Ask another pod for `path`, and yield the status and the body's complete lines.

    Raises OSError if that fails, or if the pod is silent for `silence` seconds.
    """
    async with asyncio.timeout(silence):
        reader, writer = await asyncio.open_connection(address, port)
    connection = _Connection(h11.Connection(h11.CLIENT), reader, writer)
    try:
        head = h11.Request(method="GET", target=path, headers=[("Host", join_host(address, port))])
        await connection.send(head, h11.EndOfMessage())
        async with asyncio.timeout(silence):
            answer = await connection.next_event()
        if not isinstance(answer, h11.Response):
            raise ConnectionError("the pod gave no answer")
        async with contextlib.aclosing(_lines(connection, silence)) as lines:
            yield answer.status_code, lines
    except h11.RemoteProtocolError:
        raise ConnectionError("the pod's answer is not HTTP, or was cut short") from None
    finally:
        writer.transport.abort()


async def _lines(connection: _Connection, silence: float) -> AsyncGenerator[bytes, None]:
    rest = b""
    while len(rest) <= MAX_LINE:
        async with asyncio.timeout(silence):
            if not (piece := await connection.next_piece()):
                return
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            yield line
    raise ConnectionError("the pod's answer has too long a line")
