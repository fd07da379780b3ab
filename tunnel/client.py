"""The end that opens the WebSocket, and dials when the server asks."""

import asyncio
import re
import socket
from collections.abc import Mapping
from ssl import SSLContext, create_default_context
from typing import Any

from websockets.client import ClientProtocol
from websockets.exceptions import InvalidURI
from websockets.http11 import Response
from websockets.uri import WebSocketURI, parse_uri

from tunnel.errors import HandshakeError
from tunnel.limits import Limits
from tunnel.link import WebSocketLink
from tunnel.session import Dialer, Multiplexer, Session

HEADER_NAME = re.compile(r"[-!#$%&'*+.^_`|~0-9a-zA-Z]+")
HEADER_VALUE = re.compile(r"[\t\x20-\x7e]*")


async def connect(
    url: str,
    dial: Dialer,
    *,
    ssl: SSLContext | None = None,
    server_hostname: str | None = None,
    sock: socket.socket | None = None,
    headers: Mapping[str, str] | None = None,
    limits: Limits = Limits(),  # noqa: B008 (frozen)
) -> Session:
    """Open a session with the server at a `ws://` or `wss://` URL.

    `sock` is a connected socket to use, through a proxy perhaps; it is closed if this fails.
    Proxy settings in the environment are never read.

    Raises HandshakeError if the server refuses, OSError (TimeoutError included) if it cannot be
    reached or does not speak HTTP, and ValueError for bad arguments.
    """
    try:
        uri = _parse(url)
        options = _transport_options(uri, ssl, server_hostname, sock)
        websocket = ClientProtocol(uri, max_size=limits.message_size)
        request = websocket.connect()
        for name, value in (headers or {}).items():
            if not HEADER_NAME.fullmatch(name) or not HEADER_VALUE.fullmatch(value):
                raise ValueError(f"the header {name!r} holds a character that HTTP does not allow")
            request.headers.pop(name, None)
            request.headers[name] = value
    except ValueError:
        if sock is not None:
            sock.close()
        raise
    websocket.send_request(request)
    peer = f"[{uri.host}]:{uri.port}" if ":" in uri.host else f"{uri.host}:{uri.port}"
    link = WebSocketLink(websocket, limits)
    session = Multiplexer(link, limits, peer, dial)
    deadline = asyncio.timeout(limits.handshake_timeout)
    try:
        async with deadline:
            await asyncio.get_running_loop().create_connection(lambda: link, **options)
            response = await link.handshake
        if not isinstance(response, Response):
            raise ConnectionError(f"{peer} gave no HTTP answer: {link.reason}")
        if websocket.handshake_exc is not None:
            body = response.body.decode(errors="replace")
            upgraded = response.status_code == 101
            raise HandshakeError(response.status_code, str(link.reason) if upgraded else body)
    except BaseException:
        link.abort("the handshake failed")
        if deadline.expired():
            wait = limits.handshake_timeout
            raise TimeoutError(f"{peer} did not finish the handshake in {wait:g} s") from None
        raise
    session.start()
    return session


def _parse(url: str) -> WebSocketURI:
    try:
        return parse_uri(url)
    except InvalidURI as error:
        # Not the URL itself, which may hold a password.
        raise ValueError(f"the tunnel's URL is not valid: {error.msg}") from None


def _transport_options(
    uri: WebSocketURI, ssl: SSLContext | None, hostname: str | None, sock: socket.socket | None
) -> dict[str, Any]:
    options: dict[str, Any] = {"sock": sock} if sock else {"host": uri.host, "port": uri.port}
    if uri.secure:
        options.update(ssl=ssl or create_default_context(), server_hostname=hostname or uri.host)
    elif ssl is not None:
        raise ValueError("a ws:// URL is not encrypted: use wss://, or give no TLS context")
    return options
