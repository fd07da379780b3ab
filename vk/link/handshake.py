"""The link's handshake: an HTTP upgrade, then TLS in which both ends prove who they are."""

import asyncio
import contextlib
import hmac
import ssl
from urllib.parse import urlsplit

import h11

from vk.kube import dial
from vk.kube.api import USER_AGENT
from vk.kube.errors import KubeError
from vk.link.failure import Failure, LinkError, cause, wrong_keys
from vk.link.keys import Trust
from vk.link.routes import Direct, Route, ThroughApi
from vk.link.wire import Wire

HANDSHAKE_TIMEOUT = 15.0  # A dial through an API server takes six round trips.
MAX_HEAD = 16 << 10
PROTOCOL = b"vk-link.v1"
PAIR_HEADER = b"vk-link-pair"
OTHER_KEYS = 421  # "Misdirected Request", which an API server passes on and never says itself.
NO_KEYS = 503

_SWITCHING = b"HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: %s\r\n\r\n"
_REFUSAL = b"HTTP/1.1 %d Refused\r\nConnection: close\r\nContent-Length: 0\r\n\r\n"


async def connect(route: Route, trust: Trust) -> Wire:
    """Dial `route`, and return the authenticated wire. Raises LinkError if any step fails."""
    failure, problem = Failure.UNREACHABLE, f"cannot reach {route}"
    with contextlib.ExitStack() as unless_connected:
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                if isinstance(route, Direct):
                    wire, target, headers = await _open_direct(route, unless_connected)
                else:
                    wire, target, headers = await _open_api(route, unless_connected)
                failure, problem = Failure.NO_GATEWAY, f"no replica answers behind {route}"
                if (status := await _upgrade(wire, target, headers, trust)) != 101:
                    raise _refusal(route, status)
                await prove(wire, trust, server_side=False)
        except (OSError, UnicodeError, h11.ProtocolError) as error:
            # h11 quotes the header that it rejects, which may hold a token.
            why = "the exchange is not HTTP" if isinstance(error, h11.ProtocolError) else None
            raise LinkError(failure, f"{problem}: {why or cause(error)}.") from None
        except KubeError as error:
            raise LinkError(Failure.FORBIDDEN, str(error)) from None
        unless_connected.pop_all()
    return wire


_Opened = tuple[Wire, str, list[tuple[str, str]]]  # With the request's target and headers.


async def _open_direct(route: Direct, stack: contextlib.ExitStack) -> _Opened:
    async with asyncio.timeout(dial.CONNECT_TIMEOUT):
        wire = Wire(await dial.connect(route.host, route.port))
    stack.callback(wire.close)
    return wire, "/", [("Host", str(route))]


async def _open_api(route: ThroughApi, stack: contextlib.ExitStack) -> _Opened:
    access = route.access
    context, credentials = await access.present()
    wire = Wire(await dial.open_socket(access.server, access.proxy_url))
    stack.callback(wire.close)
    await wire.start_tls(context, name=access.tls_name or dial.split_url(access.server)[0])
    server = urlsplit(access.server)
    return wire, server.path + route.path, [("Host", server.netloc), *credentials]


async def _upgrade(wire: Wire, target: str, headers: list[tuple[str, str]], trust: Trust) -> int:
    """Send the upgrade request, and return the response's status."""
    http = h11.Connection(h11.CLIENT, MAX_HEAD)
    fields = [(key.encode(), value.encode()) for key, value in headers]
    fields += [(b"User-Agent", USER_AGENT.encode()), (PAIR_HEADER, trust.pair_id)]
    fields += [(b"Connection", b"Upgrade"), (b"Upgrade", PROTOCOL)]
    request = h11.Request(method="GET", target=target, headers=fields)
    await wire.write(http.send(request) + http.send(h11.EndOfMessage()))
    while True:
        reply = await _next_event(wire, http)
        assert isinstance(reply, h11.Response | h11.InformationalResponse)
        if reply.status_code == 101 or isinstance(reply, h11.Response):
            return reply.status_code


def _refusal(route: Route, status: int) -> LinkError:
    """Return the LinkError for a refused upgrade. A 401 also marks the token as rejected."""
    if status == OTHER_KEYS:
        return wrong_keys()
    if isinstance(route, ThroughApi) and status in (401, 403):
        if status == 401:
            route.access.credentials.rejected()
        return LinkError(
            Failure.FORBIDDEN,
            f"{route} answered {status} for {route.path}. The link needs a valid token with "
            "the right to get services/proxy there.",
        )
    return LinkError(
        Failure.NO_GATEWAY,
        f"no replica answers behind {route}: the status was {status}. "
        "Check that the pods there are ready and can be reached.",
    )


async def read_request(wire: Wire) -> bytes | None:
    """Read an upgrade request, and return its `pair_id`. None if it asks for no link.

    Raises OSError if the connection fails.
    """
    try:
        request = await _next_event(wire, h11.Connection(h11.SERVER, MAX_HEAD))
    except h11.ProtocolError:
        return None
    assert isinstance(request, h11.Request)
    headers = dict(request.headers)
    is_dial = request.method == b"GET" and headers.get(b"upgrade") == PROTOCOL
    return headers.get(PAIR_HEADER) if is_dial else None


async def answer_request(wire: Wire, pair_id: bytes, trust: Trust | None) -> Trust:
    """Accept the upgrade if `pair_id` matches this end's keys.

    Otherwise send a refusal and raise LinkError. Raises OSError if the connection fails.
    """
    if trust is None:
        await wire.write(_REFUSAL % NO_KEYS)
        raise LinkError(Failure.WRONG_KEYS, "this end has no keys yet.")
    if not hmac.compare_digest(pair_id, trust.pair_id):
        await wire.write(_REFUSAL % OTHER_KEYS)
        raise wrong_keys()
    await wire.write(_SWITCHING % PROTOCOL)
    return trust


async def prove(wire: Wire, trust: Trust, *, server_side: bool) -> None:
    """Run the inner TLS handshake, and check the other end's certificate against the pinned one.

    Raises LinkError if the keys do not match, and OSError if the connection fails.
    """
    context = trust.server if server_side else trust.client
    try:
        certificate = await wire.start_tls(context, server_side=server_side)
    except ssl.SSLError:
        raise wrong_keys() from None
    if certificate != trust.pinned:
        raise wrong_keys()


async def _next_event(wire: Wire, http: h11.Connection) -> object:
    while (event := http.next_event()) is h11.NEED_DATA:
        http.receive_data(await wire.read())
    return event
