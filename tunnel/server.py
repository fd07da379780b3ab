"""The end that accepts WebSockets, and dials through them."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from http import HTTPStatus
from ssl import SSLContext
from typing import Self

from websockets.http11 import Request
from websockets.server import ServerProtocol

from tunnel.errors import HandshakeError, NoSession
from tunnel.limits import Limits
from tunnel.link import WebSocketLink
from tunnel.session import Multiplexer, Session

log = logging.getLogger(__name__)

Authorizer = Callable[[Request, asyncio.BaseTransport], Awaitable[str | None]]
"""Returns the caller's client key, or None to answer 401.

The request has `path` and `headers`; the transport has `get_extra_info("peercert")`.
"""


class Server:
    """Holds clients' sessions by key. `async with` closes it."""

    def __init__(self, limits: Limits = Limits()) -> None:  # noqa: B008 (frozen)
        self._limits = limits
        self._sessions: dict[Multiplexer, str] = {}  # Oldest first.
        self._listeners: list[asyncio.Server] = []
        self._tasks: set[asyncio.Task[None]] = set()
        self._closed = False

    async def listen(
        self, host: str, port: int, authorize: Authorizer, *, ssl: SSLContext | None = None
    ) -> int:
        """Accept clients until `close`. Returns the port, which is of use if `port` is 0."""

        async def serve(session: Multiplexer, websocket: ServerProtocol) -> None:
            with suppress(HandshakeError, OSError):
                await self._upgrade(session, websocket, authorize)

        def new_link() -> WebSocketLink:
            session, websocket = self._new_session()
            session.link.on_connected = lambda: self._spawn(serve(session, websocket))
            return session.link

        listener = await asyncio.get_running_loop().create_server(
            new_link,
            host,
            port,
            ssl=ssl,
            ssl_handshake_timeout=self._limits.handshake_timeout if ssl else None,
        )
        self._listeners.append(listener)
        return int(listener.sockets[0].getsockname()[1])

    async def accept(
        self, client_key: str, transport: asyncio.Transport, received: bytes
    ) -> Session:
        """Take over a connection whose caller another HTTP server has authenticated.

        `received` is every byte read so far, starting with the upgrade request.
        Raises HandshakeError, having answered, if that is no WebSocket upgrade, and OSError
        (TimeoutError included) if it does not arrive whole.
        """

        async def authorize(request: Request, transport: asyncio.BaseTransport) -> str:
            return client_key

        if transport.is_closing():
            raise ConnectionError("the client left before the handshake")
        session, websocket = self._new_session()
        transport.set_protocol(session.link)
        session.link.connection_made(transport)
        session.link.data_received(received)
        transport.resume_reading()
        await self._upgrade(session, websocket, authorize)
        return session

    async def dial(self, client_key: str, network: str, address: str) -> socket.socket:
        """Return a non-blocking socket that leads to `address`, as that client sees it.

        The client's oldest session is used. The protocol has no acknowledgement, so a dial that
        fails at the client shows as the socket closing. Raises NoSession or DialRefused.
        """
        session = self._oldest(client_key)
        if session is None:
            raise NoSession(f"failed to find Session for client {client_key}")
        return session.open(network, address)

    def has_session(self, client_key: str) -> bool:
        return self._oldest(client_key) is not None

    async def close(self) -> None:
        """Stop listening and close every session."""
        self._closed = True
        for listener in self._listeners:
            listener.close()
        await asyncio.gather(*(session.close() for session in self._sessions))
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    def _oldest(self, client_key: str) -> Multiplexer | None:
        for session, key in self._sessions.items():
            if key == client_key and session.link.is_open:
                return session
        return None

    def _new_session(self) -> tuple[Multiplexer, ServerProtocol]:
        websocket = ServerProtocol(max_size=self._limits.message_size)
        return Multiplexer(
            WebSocketLink(websocket, self._limits), self._limits, "a client"
        ), websocket

    async def _upgrade(
        self, session: Multiplexer, websocket: ServerProtocol, authorize: Authorizer
    ) -> None:
        link, key = session.link, None
        try:
            async with asyncio.timeout(self._limits.handshake_timeout):
                request = await link.handshake
                if isinstance(request, Request) and link.transport is not None:
                    key = await _ask(authorize, request, link.transport)
            if not isinstance(request, Request) or link.reason is not None:
                raise ConnectionError(f"the client did not finish the handshake: {link.reason}")
        except BaseException:
            link.abort("the handshake failed")
            raise
        if self._closed:
            response = websocket.reject(HTTPStatus.SERVICE_UNAVAILABLE, "the server is closing")
        elif key is None:
            response = websocket.reject(HTTPStatus.UNAUTHORIZED, "failed authentication")
        else:
            response = websocket.accept(request)
        websocket.send_response(response)
        link.flush()
        if key is None or response.status_code != HTTPStatus.SWITCHING_PROTOCOLS:
            link.close("the handshake was refused")
            link.disconnect()
            raise HandshakeError(response.status_code, response.body.decode())
        session.peer = f"client {key}"
        session.start()
        self._sessions[session] = key
        self._spawn(self._forget_when_done(session))

    async def _forget_when_done(self, session: Multiplexer) -> None:
        try:
            await session.wait_drained()
        finally:
            del self._sessions[session]

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)


async def _ask(authorize: Authorizer, request: Request, transport: asyncio.Transport) -> str | None:
    try:
        return await authorize(request, transport)
    except Exception:
        log.exception("the tunnel's authorizer failed, so the client is refused")
        return None
