"""Connections to the provider for logs and streams. Each carries one request."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass
from urllib.parse import urlsplit

import h11

from vk.kube.api import USER_AGENT
from vk.kube.backoff import Backoff
from vk.kube.credentials import Access
from vk.kube.dial import open_socket, split_url
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.kubelet.chunks import Chunks
from vk.kubelet.transport import start_tls
from vk.kubelet.wire import Wire, is_set_within

SPARES = 2  # Opened ahead, so that a request costs one round trip and no handshake.
SPARE_SECONDS = 20.0  # An API server hangs up on a silent connection after 32 s.
ANSWER_TIMEOUT = 45.0  # Longer than the provider's own 30 s to reach a kubelet.
MAX_ERROR_BODY = 64 << 10

Headers = list[tuple[bytes, bytes]]


@dataclass(frozen=True)
class Answer:
    """The status and headers with which the provider accepted. The rest is still on the wire."""

    status: int
    headers: Headers
    wire: Wire

    async def body(self) -> AsyncIterator[bytes]:
        """As much at a time as has arrived. Raises ValueError if it breaks off."""
        headers = dict(self.headers)
        if b"transfer-encoding" in headers:
            chunks = Chunks()
            while not chunks.ended:
                yield chunks.unpack(await self._more())
        elif b"content-length" in headers:
            left = int(headers[b"content-length"])
            while left > 0:
                data = await self._more()
                yield data[:left]
                left -= len(data)
        else:  # Some proxies mark the end only by closing.
            while data := await self.wire.read():
                yield data
            if self.wire.broken:
                raise ValueError("the connection broke")

    async def _more(self) -> bytes:
        if data := await self.wire.read():
            return data
        raise ValueError("the connection ended before the body")


class Upstream:
    def __init__(self, access: Access) -> None:
        self._access = access
        self._spares: dict[Wire, tuple[ssl.SSLContext, asyncio.Event]] = {}

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for _ in range(SPARES):
                group.create_task(self._keep_spare())

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, target: str, headers: Headers, *, repeatable: bool
    ) -> AsyncIterator[Answer]:
        """Raises KubeError. The connection ends with the block."""
        context, credentials = await self._access.present()
        server = urlsplit(self._access.server)
        ours = [("Host", server.netloc), ("User-Agent", USER_AGENT), *credentials]
        if method == "POST":
            ours.append(("Content-Length", "0"))
        head = h11.Request(
            method=method,
            target=server.path + target,
            headers=[*((key.encode(), value.encode()) for key, value in ours), *headers],
        )
        with contextlib.ExitStack() as stack:
            answer = None
            try:
                async with asyncio.timeout(ANSWER_TIMEOUT):
                    if wire := self._take_spare(context):
                        stack.callback(wire.transport.abort)
                        try:
                            answer = await self._ask(wire, head)
                        except h11.RemoteProtocolError:
                            if not repeatable:  # The spare may only have died unnoticed.
                                raise
                    if answer is None:
                        wire = await self._connect(context)
                        stack.callback(wire.transport.abort)
                        answer = await self._ask(wire, head)
            except (OSError, h11.RemoteProtocolError) as error:
                raise Unreachable(self._access.role, self._access.server, error) from None
            yield answer

    async def _ask(self, wire: Wire, head: h11.Request) -> Answer:
        http = h11.Connection(h11.CLIENT)
        wire.write(http.send(head) + http.send(h11.EndOfMessage()))
        while True:
            reply = await wire.next_event(http)
            assert isinstance(reply, h11.Response | h11.InformationalResponse)
            if reply.status_code in (101, 200):
                wire.put_back(http.trailing_data[0])
                return Answer(reply.status_code, list(reply.headers), wire)
            if isinstance(reply, h11.Response):
                break
        body = b""
        with contextlib.suppress(h11.RemoteProtocolError):
            while len(body) < MAX_ERROR_BODY:
                if not isinstance(piece := await wire.next_event(http), h11.Data):
                    break
                body += piece.data
        if reply.status_code == 401:
            self._access.credentials.rejected()
        raise ApiError(self._access.role, reply.status_code, body)

    async def _connect(self, context: ssl.SSLContext) -> Wire:
        sock = await open_socket(self._access.server, self._access.proxy_url)
        wire = Wire()
        name = self._access.tls_name or split_url(self._access.server)[0]
        await start_tls(sock, context, wire, server_hostname=name)
        return wire

    def _take_spare(self, context: ssl.SSLContext) -> Wire | None:
        for wire, (made_with, taken) in self._spares.items():
            if made_with is context and not wire.closed.is_set() and not taken.is_set():
                taken.set()
                return wire
        return None

    async def _keep_spare(self) -> None:
        backoff = Backoff(1.0, SPARE_SECONDS)
        while True:
            try:
                context, _ = await self._access.present()
                wire = await self._connect(context)
            except (OSError, KubeError):
                await backoff.wait()  # A request will say what is wrong.
                continue
            backoff.reset()
            taken = asyncio.Event()
            self._spares[wire] = context, taken
            try:
                await is_set_within(taken, SPARE_SECONDS)
            finally:
                del self._spares[wire]
                if not taken.is_set():
                    wire.transport.abort()
