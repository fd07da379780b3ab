"""Logs, exec, attach and port-forward: repeat the request to the provider, then copy bytes."""

import contextlib
import re
import time
from urllib.parse import urlencode

import h11
from prometheus_client import Counter, Gauge

from vk.kube.resources import PODS
from vk.kubelet.admission import Admission, OpenStream
from vk.kubelet.connection import Connection, is_set_within
from vk.kubelet.routes import QUERY_ENCODING, PodCall, Query, Refusal
from vk.kubelet.upstream import Headers, ProviderResponse, Upstream
from vk.pods import Pods, RunsNothing
from vk.runtime.stream_memory import BUDGET

MAX_STREAMS = 2000
HANG_UP_INTERVAL = 3.0  # Between checks for a hang-up, which goes unseen while reading is paused.
LAST_INPUT_SECONDS = 30.0  # For the provider to read what a client sent before it left.

OPEN = Gauge("vk_streams_open", "Streams being served.", ["kind"])
STARTED = Counter("vk_streams_total", "Streams that the provider accepted.", ["kind"])

_TOKEN_PROTOCOL = b"base64url.bearer.authorization.k8s.io."


def upgrade_headers(headers: Headers) -> Headers:
    """Return only the headers that negotiate a stream, so that no credentials are passed on."""
    kept = []
    for name, value in headers:
        if name == b"sec-websocket-protocol":
            offers = filter(None, map(bytes.strip, value.split(b",")))
            value = b", ".join(offer for offer in offers if not offer.startswith(_TOKEN_PROTOCOL))
        if name in (b"upgrade", b"x-stream-protocol-version") or name.startswith(b"sec-websocket-"):
            kept.append((name, value))
    return [(b"connection", b"Upgrade"), *kept]


def one_line_log(line: str, query: Query) -> bytes:
    """Return a log that has only this line, after applying `tailLines=0` and `limitBytes`."""
    options = dict(query)
    log = b"" if options.get("tailLines") == "0" else f"{line}\n".encode()
    limit = options.get("limitBytes", "")
    return log[: int(limit)] if re.fullmatch("[0-9]{1,19}", limit) else log


class Streams:
    def __init__(self, pods: Pods, upstream: Upstream) -> None:
        self._pods = pods
        self._upstream = upstream
        self._admission = Admission(MAX_STREAMS, BUDGET)

    async def serve(
        self, call: PodCall, request: h11.Request, client: Connection, http: h11.Connection
    ) -> None:
        """Relay a log or a stream until it ends. Raises only before anything has been sent."""
        with self._admission.admit(call, request, client) as stream:
            await self._serve(call, request, stream, http)

    async def _serve(
        self, call: PodCall, request: h11.Request, stream: OpenStream, http: h11.Connection
    ) -> None:
        """Find the pod's copy, repeat the request to the provider, and relay the log or stream."""
        client = stream.client
        is_log = call.subresource == "log"
        headers = [] if is_log else upgrade_headers(list(request.headers))
        if not is_log and b"upgrade" not in dict(headers):
            raise Refusal(400, "this needs an upgrade to SPDY or WebSocket")
        container = dict(call.query).get("container", "")
        try:
            namespace, name = await self._pods.locate(call.namespace, call.pod, container)
        except RunsNothing as placeholder:
            if not is_log:
                raise
            _send_log(client, http, one_line_log(str(placeholder), call.query))
            return
        query = urlencode(call.query, encoding=QUERY_ENCODING)
        target = f"{PODS.at(namespace, name, call.subresource)}?{query}"
        method = request.method.decode()
        # A WebSocket exec starts its command at once, so repeating it could run that twice.
        # A SPDY exec, which is a POST, starts nothing until the client has opened its streams.
        repeatable = call.subresource != "exec" or method == "POST"
        async with self._upstream.request(
            method, target, headers, repeatable=repeatable
        ) as response:
            if response.status != (200 if is_log else 101):
                raise Refusal(502, f"the provider answered {response.status} and opened no stream")
            stream.provider = response.connection
            STARTED.labels(call.subresource).inc()
            with OPEN.labels(call.subresource).track_inprogress():
                await (_relay_log if is_log else _splice)(client, http, response)


def _send_log(client: Connection, http: h11.Connection, log: bytes) -> None:
    head = h11.Response(status_code=200, headers=[("Content-Type", "text/plain")], reason=b"OK")
    client.write(http.send(head))
    client.write(http.send(h11.Data(data=log)))
    client.write(http.send(h11.EndOfMessage()))


async def _relay_log(client: Connection, http: h11.Connection, response: ProviderResponse) -> None:
    """Copy the provider's log to the client.

    If the log breaks off, the final chunk is left out, so the client sees that it is incomplete.
    """
    headers = [header for header in response.headers if header[0] == b"content-type"]
    client.write(http.send(h11.Response(status_code=200, headers=headers, reason=b"OK")))
    with client.fed_by(response.connection), contextlib.suppress(ValueError):
        async for data in response.body():
            client.write(http.send(h11.Data(data=data)))
            del data  # `logs --follow` may now wait for hours, and should not hold the data.
            await client.drain()
        client.write(http.send(h11.EndOfMessage()))


async def _splice(client: Connection, http: h11.Connection, response: ProviderResponse) -> None:
    """Accept the client's upgrade, then copy bytes both ways until the client hangs up."""
    client.write(_head(b"101 Switching Protocols", upgrade_headers(response.headers)))
    client.put_back(http.trailing_data[0])
    client.pipe_to(response.connection)
    response.connection.pipe_to(client)
    while not client.transport.has_hung_up():
        await is_set_within(client.closed, HANG_UP_INTERVAL)
    await _deliver_last_input(response.connection)


async def _deliver_last_input(provider: Connection) -> None:
    """Give the container time to read what a client sent before it left.

    As on a real node, the wait ends early if the container writes output but reads no input.
    """
    deadline, output = time.monotonic() + LAST_INPUT_SECONDS, provider.piped
    while time.monotonic() < deadline:
        progress = provider.written, provider.transport.undelivered()
        if await is_set_within(provider.closed, HANG_UP_INTERVAL):
            return
        stalled = progress == (provider.written, provider.transport.undelivered())
        if stalled and provider.piped > output:
            return


def _head(status: bytes, headers: Headers) -> bytes:
    """Return the bytes of an HTTP/1.1 response's status line and headers."""
    lines = [b"HTTP/1.1 " + status, *(name.title() + b": " + value for name, value in headers)]
    return b"\r\n".join(lines) + b"\r\n\r\n"
