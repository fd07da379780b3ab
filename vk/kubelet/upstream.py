"""Connections to the provider for logs and streams. One that carried a whole log is used again."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import urlsplit

import h11

from vk.kube.api import USER_AGENT
from vk.kube.backoff import Backoff
from vk.kube.chunks import Chunks
from vk.kube.credentials import ClusterAccess
from vk.kube.dial import open_socket, split_url
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.kubelet.connection import Connection, is_set_within
from vk.kubelet.transport import start_tls

SPARES = 2  # Connections opened ahead, so that a request costs one round trip and no handshake.
SPARE_SECONDS = 20.0  # An API server hangs up on a silent connection after 32 s.
MAX_IDLE = 8  # Connections kept after a log.
IDLE_SECONDS = 20.0  # Shorter than the time for which balancers keep an idle connection.
RESPONSE_TIMEOUT = 45.0  # Longer than the provider's own 30 s to reach a kubelet.
MAX_ERROR_BODY = 64 << 10

Headers = list[tuple[bytes, bytes]]


@dataclass
class ProviderResponse:
    """The provider's 200 or 101 response to a request. The body is still unread."""

    status: int
    headers: Headers
    connection: Connection
    keep_alive: bool = False  # The provider will take another request on the connection.
    complete: bool = False  # The body has been read to its last byte, and no further.

    async def body(self) -> AsyncIterator[bytes]:
        """Yield the body in pieces as it arrives. Raises ValueError if it breaks off."""
        headers = dict(self.headers)
        if b"transfer-encoding" in headers:
            chunks = Chunks()
            while not chunks.ended:
                yield chunks.unpack(await self._read_more())
            self.complete = chunks.ended_exactly
        elif b"content-length" in headers:
            left = int(headers[b"content-length"])
            while left > 0:
                data = await self._read_more()
                yield data[:left]
                left -= len(data)
            self.complete = left == 0
        else:  # Some proxies mark the end only by closing.
            while data := await self.connection.read():
                yield data
            if self.connection.broken:
                raise ValueError("the connection broke")

    async def _read_more(self) -> bytes:
        if data := await self.connection.read():
            return data
        raise ValueError("the connection ended before the body")


class Upstream:
    def __init__(self, access: ClusterAccess) -> None:
        self._access = access
        self._spares: dict[Connection, tuple[ssl.SSLContext, asyncio.Event]] = {}
        self._idle: dict[Connection, tuple[ssl.SSLContext, asyncio.TimerHandle]] = {}

    async def run(self) -> None:
        """Keep spare connections to the provider open until cancelled, then close idle ones."""
        try:
            async with asyncio.TaskGroup() as group:
                for _ in range(SPARES):
                    group.create_task(self._keep_spare())
        finally:
            for connection in list(self._idle):
                self._close_idle(connection)

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, target: str, headers: Headers, *, repeatable: bool
    ) -> AsyncIterator[ProviderResponse]:
        """Send a request. The response's connection is the caller's until the block ends.

        An open connection may have died unnoticed. If one gives no response, a `repeatable`
        request is sent again on a new connection. Raises KubeError.
        """
        context, credentials = await self._access.present()
        server = urlsplit(self._access.server)
        base_headers = [("Host", server.netloc), ("User-Agent", USER_AGENT), *credentials]
        if method == "POST":
            base_headers.append(("Content-Length", "0"))
        head = h11.Request(
            method=method,
            target=server.path + target,
            headers=[*((key.encode(), value.encode()) for key, value in base_headers), *headers],
        )
        with contextlib.ExitStack() as stack:
            response = None
            try:
                async with asyncio.timeout(RESPONSE_TIMEOUT):
                    used = self._take_idle(context) if repeatable else None
                    if connection := used or self._take_spare(context):
                        stack.callback(connection.transport.abort)
                        try:
                            response = await self._send_request(connection, head)
                        except h11.RemoteProtocolError:
                            if not repeatable:
                                raise
                            stack.close()
                    if response is None:
                        connection = await self._connect(context)
                        stack.callback(connection.transport.abort)
                        response = await self._send_request(connection, head)
            except (OSError, h11.RemoteProtocolError) as error:
                raise Unreachable(self._access.role, self._access.server, error) from None
            yield response
            if response.keep_alive and response.complete and len(self._idle) < MAX_IDLE:
                stack.pop_all()
                self._keep_idle(response.connection, context)

    async def _send_request(self, connection: Connection, head: h11.Request) -> ProviderResponse:
        """Send the request, and return a 200 or 101 response. Raises ApiError for any other."""
        http = h11.Connection(h11.CLIENT)
        connection.write(http.send(head) + http.send(h11.EndOfMessage()))
        while True:
            reply = await connection.next_event(http)
            assert isinstance(reply, h11.Response | h11.InformationalResponse)
            if reply.status_code in (101, 200):
                connection.put_back(http.trailing_data[0])
                keep_alive = http.our_state is h11.DONE  # Else it is MUST_CLOSE, or upgraded.
                return ProviderResponse(
                    reply.status_code, list(reply.headers), connection, keep_alive
                )
            if isinstance(reply, h11.Response):
                break
        body = b""
        with contextlib.suppress(h11.RemoteProtocolError):
            while len(body) < MAX_ERROR_BODY:
                if not isinstance(piece := await connection.next_event(http), h11.Data):
                    break
                body += piece.data
        if reply.status_code == 401:
            self._access.credentials.rejected()
        raise ApiError(self._access.role, reply.status_code, body)

    async def _connect(self, context: ssl.SSLContext) -> Connection:
        sock = await open_socket(self._access.server, self._access.proxy_url)
        connection = Connection()
        name = self._access.tls_name or split_url(self._access.server)[0]
        await start_tls(sock, context, connection, server_hostname=name)
        return connection

    def _keep_idle(self, connection: Connection, context: ssl.SSLContext) -> None:
        expiry = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._close_idle, connection)
        self._idle[connection] = context, expiry

    def _close_idle(self, connection: Connection) -> None:
        self._idle.pop(connection)[1].cancel()
        connection.transport.abort()

    def _take_idle(self, context: ssl.SSLContext) -> Connection | None:
        """Take the newest used connection that is idle and has this TLS context, or return None."""
        while self._idle:
            connection, (made_with, expiry) = self._idle.popitem()
            expiry.cancel()
            if made_with is context and connection.is_idle():
                return connection
            connection.transport.abort()
        return None

    def _take_spare(self, context: ssl.SSLContext) -> Connection | None:
        """Take an open, never used connection that has this TLS context, or return None."""
        for connection, (made_with, taken) in self._spares.items():
            if made_with is context and not connection.closed.is_set() and not taken.is_set():
                taken.set()
                return connection
        return None

    async def _keep_spare(self) -> None:
        """Keep one unused connection open, and replace it when it is taken or grows old."""
        backoff = Backoff(1.0, SPARE_SECONDS)
        while True:
            try:
                context, _ = await self._access.present()
                connection = await self._connect(context)
            except (OSError, KubeError):
                await backoff.wait()  # The next request reports the error.
                continue
            backoff.reset()
            taken = asyncio.Event()
            self._spares[connection] = context, taken
            try:
                await is_set_within(taken, SPARE_SECONDS)
            finally:
                del self._spares[connection]
                if not taken.is_set():
                    connection.transport.abort()
