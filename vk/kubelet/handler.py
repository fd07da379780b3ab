"""Serves the requests of one connection: reads, authenticates, authorizes and answers each."""

import asyncio
import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from http import HTTPStatus

import h11
from prometheus_client import Counter

from vk.errors import VkError
from vk.kube.errors import ApiError
from vk.kubelet import metrics, routes
from vk.kubelet.activity import Activity
from vk.kubelet.auth import DelegatedAuth
from vk.kubelet.connection import Connection, is_set_within
from vk.kubelet.routes import Refusal, Route
from vk.kubelet.streams import Streams
from vk.kubelet.summary import summary
from vk.kubelet.usage import Usage
from vk.pods import NoSuchPod, NotStarted

log = logging.getLogger(__name__)

# A request's head is its URL and headers. The limit is Go's, as exec puts its command in the URL.
MAX_HEAD = 1 << 20
MAX_HEAD_WITHOUT_CERTIFICATE = 32 << 10  # Enough for any bearer token.
HEAD_TIMEOUT = 10.0
IDLE_TIMEOUT = 120.0  # Longer than a Go client's 90 s, so that it hangs up first.
SEND_TIMEOUT = 60.0
CALLER_ERRORS = (400, 404, 422)  # The provider's statuses for a request that is itself wrong.

TEXT = "text/plain; charset=utf-8"
JSON = "application/json"

REFUSED = Counter("vk_kubelet_refusals_total", "Kubelet API requests that failed.", ["code"])


class Handler:
    def __init__(
        self, auth: DelegatedAuth, streams: Streams, usage: Usage, activity: Activity
    ) -> None:
        self._auth = auth
        self._streams = streams
        self._usage = usage
        self._activity = activity

    async def serve(self, connection: Connection, on_authorized: Callable[[], None]) -> None:
        """Serve requests until the connection ends. Calls `on_authorized` for each allowed one."""
        certificate = connection.transport.peer_certificate
        limit = MAX_HEAD if certificate else MAX_HEAD_WITHOUT_CERTIFICATE
        http = h11.Connection(h11.SERVER, max_incomplete_event_size=limit)
        reused = streamed = False
        try:
            while request := await read_request(
                connection, http, limit, IDLE_TIMEOUT if reused else HEAD_TIMEOUT
            ):
                if reused and self._activity.stopping:
                    # Wait for the tunnel to close. If this connection closed first, the client
                    # would repeat the request through this same replica.
                    self._activity.forget(connection)
                    await connection.closed.wait()
                    return
                self._activity.request_began(connection)
                before = connection.written
                with _as_refusals():
                    route = routes.parse(request.method, request.target)
                    header = dict(request.headers).get(b"authorization", b"")
                    user = await self._auth.authenticate(certificate, header)
                    await self._auth.authorize(user, route.right)
                    on_authorized()
                    if call := route.pod_call():
                        await self._streams.serve(call, request, connection, http)
                        streamed = True
                    else:
                        await _send(connection, http, 200, *await self._page(route))
                if http.states != {h11.CLIENT: h11.DONE, h11.SERVER: h11.DONE}:
                    break
                http.start_next_cycle()
                self._activity.response_sent(connection, connection.written - before)
                reused = True
        except Refusal as refusal:
            REFUSED.labels(refusal.status).inc()
            log.debug("kubelet API: %d %s", refusal.status, refusal)
            await _send(
                connection, http, refusal.status, TEXT, str(refusal).encode(errors="replace")
            )
        connection.transport.close()
        # A client may need any time to read the end of a log, so streams get no deadline.
        await is_set_within(connection.closed, None if streamed else HEAD_TIMEOUT)

    async def _page(self, route: Route) -> tuple[str, bytes]:
        """Return the content type and the body for a path that is not a log or a stream."""
        if route.method != "GET":
            raise Refusal(405, "a virtual node serves this path only to GET, if at all")
        usage = self._usage
        match route.segments:
            case ("healthz",):
                return TEXT, b"ok"
            case ("metrics",):
                running = metrics.RunningCounts()
                async for pod in usage.bound():
                    running.add(pod)
                return metrics.CONTENT_TYPE, metrics.kubelet(usage.node_name, running)
            case ("metrics", "resource" | "cadvisor" as name):
                write = metrics.resource if name == "resource" else metrics.cadvisor
                # On a thread, as the text for thousands of pods would hold up every stream.
                return metrics.CONTENT_TYPE, await asyncio.to_thread(write, await usage.read())
            case ("metrics", "probes"):
                return metrics.CONTENT_TYPE, metrics.probes()
            case ("stats", "summary"):
                return JSON, json.dumps(summary(await usage.read())).encode()
            case ("pods",):
                items = [pod async for pod in usage.bound()]
                pods = {"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items}
                return JSON, json.dumps(pods).encode()
        raise Refusal(404, "a virtual node does not serve this path")


async def read_request(
    connection: Connection, http: h11.Connection, limit: int, timeout: float
) -> h11.Request | None:
    """Read the next request, or return None if the client left or stayed silent.

    Raises Refusal if the request is too long, has a body or is not HTTP/1.1.
    """
    too_long = Refusal(431, f"the request's URL and headers are over {limit >> 10} KiB")
    try:
        async with asyncio.timeout(timeout):
            if not isinstance(request := await connection.next_event(http), h11.Request):
                return None
            # h11 measures only a head that arrives in pieces.
            if len(request.target) + sum(len(k) + len(v) for k, v in request.headers) > limit:
                raise too_long
            if request.http_version != b"1.1":
                raise Refusal(505, "the kubelet API needs HTTP/1.1")
            if not isinstance(await connection.next_event(http), h11.EndOfMessage):
                raise Refusal(413, "no request to the kubelet API has a body")
            return request
    except TimeoutError:
        return None
    except h11.RemoteProtocolError as error:
        # h11's own text may quote a header, and so a token.
        raise too_long if error.error_status_hint == 431 else Refusal(400, "not HTTP") from None


async def _send(
    connection: Connection, http: h11.Connection, status: int, kind: str, body: bytes
) -> None:
    """Send a whole response with content type `kind`. Abort if the client is too slow to read."""
    headers = [("Content-Type", kind), ("Content-Length", str(len(body)))]
    if status != 200:
        headers.append(("Connection", "close"))
    reason = HTTPStatus(status).phrase
    connection.write(http.send(h11.Response(status_code=status, headers=headers, reason=reason)))
    with contextlib.suppress(h11.LocalProtocolError):  # The answer to a HEAD has no body.
        connection.write(http.send(h11.Data(data=body)) + http.send(h11.EndOfMessage()))
    if not await connection.drain(SEND_TIMEOUT):
        connection.transport.abort()


@contextlib.contextmanager
def _as_refusals() -> Iterator[None]:
    """Turn vk's errors into a Refusal with an HTTP status. No other place does so.

    An API server shows its user the text of a 400 or a 502, but hides that of a 404 or a 503.
    """
    try:
        yield
    except NotStarted as error:
        raise Refusal(400, str(error)) from None
    except NoSuchPod as error:
        raise Refusal(404, str(error)) from None
    except VkError as error:
        if (
            isinstance(error, ApiError)
            and error.role == "provider"
            and error.status in CALLER_ERRORS
        ):
            raise Refusal(400, error.message) from None
        raise Refusal(502, str(error)) from None
