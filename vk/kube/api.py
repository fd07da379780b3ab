"""Requests to one cluster, through whichever of its servers answers."""

import asyncio
import contextlib
import json
import logging
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from typing import Any, Self

import aiohttp
import aiohttp_socks
from prometheus_client import Counter
from yarl import URL

from vk import __version__
from vk.kube import dial
from vk.kube.backoff import jitter
from vk.kube.credentials import Access
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.kube.resources import Json

log = logging.getLogger(__name__)

USER_AGENT = f"vk/{__version__}"
TIMEOUT = 30.0  # Admission webhooks alone may take this long.
PAGE_SIZE = 250  # Decoding one page must not stall the streams for long.
PAGE_TIMEOUT = 70.0  # The server gives up on a list after 60 s.
PROBE_TIMEOUT = 3.0
PROBE_HEAD_START = 0.3  # Keeps the current server when it is as good as the others.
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

_NOT_SENT = (
    aiohttp.ClientConnectorError,
    aiohttp.ConnectionTimeoutError,
    aiohttp_socks.ProxyError,
    aiohttp_socks.ProxyConnectionError,
    aiohttp_socks.ProxyTimeoutError,
)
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
                await asyncio.sleep(error.retry_after + jitter(error.retry_after))
            except Unreachable as error:
                if error.sent or not self.alternates or not self._recovery:
                    raise
                await asyncio.wait([self._recovery])
                if self.server == server:
                    raise
        return await self._read(method, path, params, data, sent, timeout)

    async def watch(self, path: str, params: Params, timeout: float) -> AsyncGenerator[Json, None]:
        """A watch's events, until the server ends it. Close it with `contextlib.aclosing`."""
        query = {**params, "watch": "true"}
        async with self._open("GET", path, query, None, {}, timeout) as response:
            partial: list[bytes] = []
            async for chunk in response.content.iter_any():
                *lines, rest = chunk.split(b"\n")
                for line in lines:
                    yield self._decode(b"".join([*partial, line]))
                    partial.clear()
                partial.append(rest)

    def _decode(self, data: bytes) -> Json:
        with contextlib.suppress(ValueError):
            if isinstance(decoded := json.loads(data), dict):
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
        try:
            request = await self._send(server, method, path, params, data, headers, timeout)
            async with request as response:
                if response.status >= 300:
                    raise self._refusal(response, await response.read())
                yield response
        except _NO_ANSWER as error:
            ERRORS.labels(self.role, "unreachable").inc()
            self._suspect(server)
            sent = not isinstance(error, _NOT_SENT)
            raise Unreachable(self.role, server, error, sent=sent) from None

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
            timeout=aiohttp.ClientTimeout(total=timeout, sock_connect=dial.CONNECT_TIMEOUT),
        )

    def _refusal(self, response: aiohttp.ClientResponse, body: bytes) -> ApiError:
        status = response.status
        if status not in (404, 409):
            ERRORS.labels(self.role, str(status)).inc()
        if status == 401:
            self.access.credentials.rejected()
        if status in (502, 503, 504) and self.alternates:
            self._suspect(self.server)  # A k3s supervisor answers so while its apiserver is down.
        wait = response.headers.get("Retry-After", "")
        if status == 429 and wait.isdecimal() and int(wait) <= MAX_RETRY_AFTER:
            return _Throttled(self.role, body, int(wait))
        return ApiError(self.role, status, body)

    def _session(self, server: str) -> aiohttp.ClientSession:
        proxy = dial.proxy_for(server, self.access.proxy_url)
        if proxy not in self._sessions:
            # No limit here: each caller bounds its own requests, so a Lease never queues.
            connector = (
                aiohttp_socks.ProxyConnector.from_url(proxy, rdns=True, limit=0)
                if proxy
                else aiohttp.TCPConnector(limit=0, socket_factory=dial.new_socket)
            )
            self._sessions[proxy] = aiohttp.ClientSession(
                connector=connector,
                headers={"User-Agent": USER_AGENT},
                cookie_jar=aiohttp.DummyCookieJar(),
            )
        return self._sessions[proxy]

    def _suspect(self, server: str) -> None:
        if server == self.server and (self._recovery is None or self._recovery.done()):
            self._recovery = asyncio.create_task(self._recover())

    async def _recover(self) -> None:
        """Move to a server that is ready. Watches on one that is not would hang, so end them."""
        servers = dict.fromkeys([self.server, self.access.server, *self.alternates])
        ready = None
        async with asyncio.TaskGroup() as group:
            probes = [group.create_task(self._probe(server)) for server in servers]
            for probe in asyncio.as_completed(probes):
                if ready := await probe:
                    break
            for task in probes:
                task.cancel()
        if ready == self.server:
            return
        if ready:
            log.info("the %s at %s is away; using %s", self.role, self.server, ready)
            self.server = ready
        await self._drop_connections()

    async def _probe(self, server: str) -> str | None:
        if server != self.server:
            await asyncio.sleep(PROBE_HEAD_START)
        with contextlib.suppress(*_NO_ANSWER, KubeError):
            request = await self._send(server, "GET", "/readyz", None, None, {}, PROBE_TIMEOUT)
            async with request as response:
                # A lone server is kept on any answer: there is none better to move to.
                if response.status == 200 or not self.alternates:
                    return server
        return None

    async def _drop_connections(self) -> None:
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
