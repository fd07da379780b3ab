"""Requests to one cluster, through whichever of its servers answers."""

import asyncio
import contextlib
import json
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from typing import Any, Self

import aiohttp
import aiohttp_socks
import orjson
from prometheus_client import Counter
from yarl import URL

from vk import __version__
from vk.errors import VkError
from vk.kube import dial, failover
from vk.kube.backoff import jitter
from vk.kube.credentials import Access
from vk.kube.errors import ApiError, KubeError, Unreachable, explain
from vk.kube.resources import Json

log = logging.getLogger(__name__)

USER_AGENT = f"vk/{__version__}"
TIMEOUT = 30.0  # Admission webhooks alone may take this long.
PAGE_SIZE = 250  # Decoding one page must not stall the streams for long.
PAGE_TIMEOUT = 70.0  # The server gives up on a list after 60 s.
PROBE_TIMEOUT = 3.0
CONNECT_TIMEOUT = 10.0  # With the TLS handshake, which a busy server is slow to finish.
SLOW = 3.0  # A request that takes longer starts the search for a better server.
WATCH_RESETS = 30.0  # The least time between two, since each adds to a slow server's load.
THROTTLED_TRIES = 4
MAX_RETRY_AFTER = 5.0

MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY = "application/apply-patch+yaml"

ERRORS = Counter(
    "vk_api_errors_total",
    "API requests that failed, other than with 404 or 409.",
    ["cluster", "code"],
)

_PROXY = (
    aiohttp_socks.ProxyError,
    aiohttp_socks.ProxyConnectionError,
    aiohttp_socks.ProxyTimeoutError,
    asyncio.IncompleteReadError,
)
_NOT_SENT = (*_PROXY, aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
_NO_ANSWER = (*_NOT_SENT, aiohttp.ClientError, OSError)

Params = Mapping[str, str]


class Api:
    """Every method raises KubeError: ApiError for an answer, Unreachable for none."""

    def __init__(self, access: Access) -> None:
        self.access = access
        self.role = access.role
        self.server = access.server  # The one in use.
        self.alternates: Sequence[str] = ()  # Other servers of the same cluster.
        self._sessions: dict[str | None, aiohttp.ClientSession] = {}
        self._recovery: asyncio.Task[None] | None = None
        self._responses: set[aiohttp.ClientResponse] = set()
        self._watches: set[aiohttp.ClientResponse] = set()
        self._next_reset = 0.0
        self._moved_at = -math.inf

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._recovery:
            self._recovery.cancel()
            await asyncio.wait([self._recovery])
        await self._drop_connections()

    async def get(self, path: str, params: Params | None = None, **options: Any) -> Json:
        return await self.request("GET", path, params=params, **options)

    async def find(self, path: str, **options: Any) -> Json | None:
        """The object, or None if the server says that it does not exist."""
        try:
            return await self.get(path, **options)
        except ApiError as error:
            if _absent(error):
                return None
            raise

    async def create(self, path: str, body: Json, **options: Any) -> Json:
        return await self.request("POST", path, body, **options)

    async def replace(self, path: str, body: Json, **options: Any) -> Json:
        return await self.request("PUT", path, body, **options)

    async def patch(self, path: str, body: object, kind: str = MERGE, **options: Any) -> Json:
        return await self.request("PATCH", path, body, content_type=kind, **options)

    async def apply(self, path: str, body: Json) -> Json:
        """Create the object, or make the fields in `body` ours."""
        return await self.patch(path, body, APPLY, params={"fieldManager": "vk", "force": "true"})

    async def delete(self, path: str, *, uid: str | None = None, grace: int | None = None) -> bool:
        """False if the object is gone already or, given `uid`, has been replaced."""
        body: Json = {"preconditions": {"uid": uid}} if uid else {}
        if grace is not None:
            body["gracePeriodSeconds"] = grace
        try:
            await self.request("DELETE", path, body)
        except ApiError as error:
            if _absent(error) or (uid and error.status == 409 and "UID" in error.message):
                return False
            raise
        return True

    async def pages(self, path: str, params: Params | None = None) -> AsyncIterator[Json]:
        """One consistent list, a page at a time."""
        query = {**(params or {}), "limit": str(PAGE_SIZE)}
        while True:
            page = await self.get(path, query, timeout=PAGE_TIMEOUT)
            yield page
            if not (token := page["metadata"].get("continue")):
                return
            query["continue"] = token

    async def items(self, path: str, params: Params | None = None) -> list[Json]:
        return [item async for page in self.pages(path, params) for item in page["items"] or []]

    async def request(self, method: str, path: str, body: object = None, **options: Any) -> Json:
        """A request whose answer is a JSON object. Takes the options of `read`."""
        return self._decode(await self.read(method, path, body, **options))

    async def read(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Params | None = None,
        content_type: str = "application/json",
        headers: Mapping[str, str] | None = None,
        timeout: float = TIMEOUT,
    ) -> bytes:
        """The answer's bytes. Only a request that was certainly not carried out is repeated."""
        data = None if body is None else json.dumps(body, separators=(",", ":")).encode()
        sent = {**({"Content-Type": content_type} if data else {}), **(headers or {})}
        for _ in range(THROTTLED_TRIES - 1):
            server = self.server
            try:
                return await self._read(method, path, params, data, sent, timeout)
            except _Throttled as error:
                if await self._moved_from(server):
                    continue
                if error.retry_after >= timeout:
                    raise
                await asyncio.sleep(error.retry_after + jitter(error.retry_after))
            except Unreachable as error:
                if error.sent or not await self._moved_from(server):
                    raise
        return await self._read(method, path, params, data, sent, timeout)

    async def watch(self, path: str, params: Params, timeout: float) -> AsyncGenerator[Json, None]:
        """Events, until the watch must be resumed. Close it with `contextlib.aclosing`."""
        query = {**params, "watch": "true"}
        async with self._open("GET", path, query, None, {}, timeout) as response:
            self._watches.add(response)
            partial: list[bytes] = []
            try:
                async for chunk in response.content.iter_any():
                    *lines, rest = chunk.split(b"\n")
                    for line in lines:
                        yield self._decode(b"".join([*partial, line]))
                        partial.clear()
                    partial.append(rest)
            except aiohttp.ClientError:
                if response in self._watches:
                    raise
            finally:
                self._watches.discard(response)

    def _decode(self, data: bytes) -> Json:
        with contextlib.suppress(ValueError):
            if isinstance(decoded := orjson.loads(data), dict):
                return decoded
        raise KubeError(
            f"the {self.role} at {self.server} does not answer like a Kubernetes API server. "
            "Check its address."
        )

    async def _read(self, *request: Any) -> bytes:
        async with self._open(*request) as response:
            return await response.read()

    @contextlib.asynccontextmanager
    async def _open(
        self,
        method: str,
        path: str,
        params: Params | None,
        data: bytes | None,
        headers: Mapping[str, str],
        timeout: float,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        server = self.server
        slow = asyncio.get_running_loop().call_later(SLOW, self._suspect, server)
        try:
            request = await self._send(server, method, path, params, data, headers, timeout)
            async with request as response:
                slow.cancel()
                self._responses.add(response)
                try:
                    if response.status >= 300:
                        raise self._refusal(server, response, await response.read())
                    yield response
                finally:
                    self._responses.discard(response)
        except _NO_ANSWER as error:
            ERRORS.labels(self.role, "unreachable").inc()
            self._suspect(server)
            sent = not isinstance(error, _NOT_SENT)
            if isinstance(error, TimeoutError) and time.monotonic() > self._next_reset:
                # Behind a proxy or a balancer, TCP keepalive does not notice a dead watch.
                self._next_reset = time.monotonic() + WATCH_RESETS
                self._end_watches()
            if isinstance(error, _PROXY):
                error = OSError(f"the proxy failed: {explain(error)}")
            raise Unreachable(self.role, server, error, sent=sent) from None
        finally:
            slow.cancel()

    async def _send(
        self,
        server: str,
        method: str,
        path: str,
        params: Params | None,
        data: bytes | None,
        headers: Mapping[str, str],
        timeout: float,
    ) -> contextlib.AbstractAsyncContextManager[aiohttp.ClientResponse]:
        context, credentials = await self.access.present()
        return self._session(server).request(
            method,
            URL(server + path, encoded=True),
            params=params,
            data=data,
            headers=[*credentials, *headers.items()],
            ssl=context,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=CONNECT_TIMEOUT),
        )

    def _refusal(self, server: str, response: aiohttp.ClientResponse, body: bytes) -> ApiError:
        status = response.status
        if status not in (404, 409):
            ERRORS.labels(self.role, str(status)).inc()
        if status == 401:
            self.access.credentials.rejected()
        # As from an API server that is stopping, or a k3s supervisor whose API server is down.
        if status in (429, 502, 503, 504):
            self._suspect(server)
        wait = response.headers.get("Retry-After", "")
        if status == 429 and wait.isdecimal() and int(wait) <= MAX_RETRY_AFTER:
            return _Throttled(self.role, body, int(wait))
        return ApiError(self.role, status, body)

    def _session(self, server: str) -> aiohttp.ClientSession:
        proxy = dial.proxy_for(server, self.access.proxy_url)
        if proxy not in self._sessions:
            # No limit: each caller bounds its own requests, so a Lease never queues. No shared
            # lookups: closing the session would cancel the tasks that wait for one.
            options: Json = {"limit": 0, "use_dns_cache": False}
            connector = (
                aiohttp_socks.ProxyConnector.from_url(proxy, rdns=True, **options)
                if proxy
                else aiohttp.TCPConnector(socket_factory=dial.new_socket, **options)
            )
            self._sessions[proxy] = aiohttp.ClientSession(
                connector=connector,
                headers={"User-Agent": USER_AGENT},
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._sessions[proxy]

    def _suspect(self, server: str) -> None:
        idle = self._recovery is None or self._recovery.done()
        if idle and server == self.server and self._others():
            self._recovery = asyncio.create_task(self._recover())

    def _others(self) -> set[str]:
        return {self.access.server, *self.alternates} - {self.server}

    async def _moved_from(self, server: str) -> bool:
        if self._recovery:
            await asyncio.wait([self._recovery])
        return self.server != server

    async def _recover(self) -> None:
        """Move to a server that is ready. Requests to one that is not would hang, so end them."""
        ready = await failover.choose(self.server, self._others(), self._probe, self._moved_at)
        if ready != self.server:
            log.info("the %s at %s is away; using %s", self.role, self.server, ready)
            self.server, self._moved_at = ready, time.monotonic()
            await self._drop_connections()

    async def _probe(self, server: str) -> str | None:
        with contextlib.suppress(*_NO_ANSWER, VkError):
            request = await self._send(server, "GET", "/readyz", None, None, {}, CONNECT_TIMEOUT)
            async with request as response:
                if response.status == 200:
                    return server
        return None

    def _end_watches(self) -> None:
        while self._watches:
            self._watches.pop().close()

    async def _drop_connections(self) -> None:
        self._end_watches()
        for response in list(self._responses):
            response.close()  # Closing its session would leave its reader waiting.
        sessions, self._sessions = self._sessions, {}
        for session in sessions.values():
            await session.close()


class _Throttled(ApiError):
    def __init__(self, role: str, body: bytes, retry_after: int) -> None:
        super().__init__(role, 429, body)
        self.retry_after = retry_after


def _absent(error: ApiError) -> bool:
    # A proxy's own 404 page has no reason, and proves nothing about the object.
    return error.status == 404 and error.reason == "NotFound"
