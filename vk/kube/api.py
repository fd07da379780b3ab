"""Requests to one cluster, through whichever of its servers answers."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from typing import Any, Self
from urllib.parse import urlencode

import orjson
from prometheus_client import Counter

from vk import __version__
from vk.errors import VkError
from vk.kube import failover
from vk.kube.backoff import at_least
from vk.kube.bodies import Reader, TooLarge
from vk.kube.connections import CONNECT_TIMEOUT, NotSent, Pool, Response, Route, encode_request
from vk.kube.credentials import ClusterAccess
from vk.kube.decode import decode, is_from_kubernetes
from vk.kube.dial import ProxyFailed
from vk.kube.errors import ApiError, KubeError, Unreachable, Unreadable
from vk.kube.paging import PAGE_BYTES, Pager
from vk.kube.resources import Json

log = logging.getLogger(__name__)

USER_AGENT = f"vk/{__version__}"
TIMEOUT = 30.0  # Admission webhooks alone may take this long.
PROBE_TIMEOUT = 3.0
SLOW_REQUEST = 3.0  # A request that takes longer starts the search for a better server.
WATCH_RESET_INTERVAL = 30.0  # Reopening all watches more often would overload a slow server.
THROTTLED_TRIES = 4
WATCH_OPEN_TIMEOUT = 15.0  # A watch may be silent for minutes, but its headers come at once.
OPENED = "OPENED"  # The type of a watch's first event, which is vk's own and has no object.

MERGE = "application/merge-patch+json"
STRATEGIC = "application/strategic-merge-patch+json"
JSON_PATCH = "application/json-patch+json"
APPLY = "application/apply-patch+yaml"
_METADATA = "application/json;as=PartialObjectMetadata;g=meta.k8s.io;v=v1,application/json"

ERRORS = Counter(
    "vk_api_errors_total",
    "API requests that failed, other than with 404 or 409.",
    ["cluster", "code"],
)

_HEADERS = {"User-Agent": USER_AGENT, "Accept": "*/*", "Accept-Encoding": "gzip"}

Params = Mapping[str, str]


class Api:
    """A client for one cluster's API. Objects come without `managedFields`, unless asked for.

    Every method raises KubeError: ApiError for an error status, Unreachable for no response.
    `page_bytes` bounds a page of a list.
    """

    def __init__(self, access: ClusterAccess, page_bytes: int = PAGE_BYTES) -> None:
        self.access = access
        self.role = access.role
        self.server = access.server  # The server in use.
        self.alternates: Sequence[str] = ()  # Other servers of the same cluster.
        self._pool = Pool()
        self._failover: asyncio.Task[None] | None = None
        self._watches: set[Response] = set()
        # For the latest event of any watch: when its watch was opened, and when it arrived.
        self._last_event = (0.0, 0.0)
        self._reader = Reader()
        self._pager = Pager(self.role, self.read, page_bytes)
        self._next_reset = 0.0
        self._moved_at = -math.inf

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        if self._failover:
            self._failover.cancel()
            await asyncio.wait([self._failover])
        self._drop_connections()

    async def get(self, path: str, params: Params | None = None, **options: Any) -> Json:
        """GET the path and return the JSON. Unlike `find`, raises ApiError for a 404."""
        return await self.request("GET", path, params=params, **options)

    async def find(self, path: str, **options: Any) -> Json | None:
        """Return the object, or None if the server says that it does not exist."""
        try:
            return await self.get(path, **options)
        except ApiError as error:
            if _absent(error):
                return None
            raise

    async def metadata(self, path: str) -> Json | None:
        """Fetch only the object's `metadata`. Like `find`, returns None if there is no object."""
        return await self.find(path, headers={"Accept": _METADATA})

    async def create(self, path: str, body: Json, **options: Any) -> Json:
        return await self.request("POST", path, body, **options)

    async def replace(self, path: str, body: Json, **options: Any) -> Json:
        return await self.request("PUT", path, body, **options)

    async def patch(self, path: str, body: object, kind: str = MERGE, **options: Any) -> Json:
        """PATCH the object and return it. `kind` is the content type, by default a merge patch."""
        return await self.request("PATCH", path, body, content_type=kind, **options)

    async def apply(self, path: str, body: Json) -> Json:
        """Create or update the object by server-side apply, taking over the fields in `body`."""
        return await self.patch(path, body, APPLY, params={"fieldManager": "vk", "force": "true"})

    async def delete(
        self, path: str, *, uid: str | None = None, version: str = "", grace: int | None = None
    ) -> bool:
        """Delete the object. Return False if it is gone already or no longer has this `uid`.

        With a `version`, raises ApiError if the object has another resourceVersion.
        """
        body: Json = {"preconditions": {"uid": uid}} if uid else {}
        if version:
            body.setdefault("preconditions", {})["resourceVersion"] = version
        if grace is not None:
            body["gracePeriodSeconds"] = grace
        try:
            answer = await self.read("DELETE", path, body)
        except ApiError as error:
            if _absent(error) or (uid and error.status == 409 and "UID" in error.message):
                return False
            raise
        if not is_from_kubernetes(answer):
            self._decode(path, answer)  # Raises if something else has answered.
        return True

    def pages(
        self, path: str, params: Params | None = None, managed_fields: bool = False
    ) -> AsyncIterator[Json]:
        """Yield one consistent list, a page at a time.

        If some objects cannot be read, IncompleteList is raised after the last page and names them.
        """
        return self._pager.pages(
            path, params or {}, lambda data: self._decode(path, data, managed_fields)
        )

    async def items(self, path: str, params: Params | None = None) -> list[Json]:
        """List all the objects at `path`, reading every page."""
        return [item async for page in self.pages(path, params) for item in page["items"] or []]

    async def request(self, method: str, path: str, body: object = None, **options: Any) -> Json:
        """Make a request and decode the answer, a JSON object. Takes the options of `read`."""
        return self._decode(path, await self.read(method, path, body, **options))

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
        max_bytes: int | None = None,
    ) -> bytes:
        """Make a request and return the answer's bytes.

        The request is retried only if it was certainly not carried out. Raises TooLarge for an
        answer of more than `max_bytes`.
        """
        data = None if body is None else orjson.dumps(body)
        sent = {**({"Content-Type": content_type} if data else {}), **(headers or {})}
        request = (method, path, params, data, sent, timeout)
        deadline = time.monotonic() + timeout
        for _ in range(THROTTLED_TRIES - 1):
            server = self.server
            try:
                return await self._read(max_bytes, *request)
            except _Throttled as error:
                if await self._moved_from(server):
                    continue
                if time.monotonic() + error.retry_after >= deadline:
                    raise
                await asyncio.sleep(at_least(error.retry_after))
            except Unreachable as error:
                if error.sent or not await self._moved_from(server):
                    raise
        return await self._read(max_bytes, *request)

    async def watch(
        self, path: str, params: Params, timeout: float, managed_fields: bool = False
    ) -> AsyncGenerator[Json, None]:
        """Yield OPENED, then the watch's events. Close the generator with `contextlib.aclosing`."""
        query = {**params, "watch": "true"}
        server, began = self.server, time.monotonic()
        with await self._open(
            "GET", path, query, None, {}, timeout, WATCH_OPEN_TIMEOUT
        ) as response:
            self._watches.add(response)
            opened = time.monotonic()
            try:
                yield {"type": OPENED, "object": {}}
                async with contextlib.aclosing(self._reader.lines(response)) as lines:
                    async for line in lines:
                        self._last_event = opened, time.monotonic()
                        yield self._decode(path, line, managed_fields)
                        del line  # Otherwise each idle watch would keep its last object.
            except TooLarge:
                raise Unreadable(f"a change to the {self.role}'s {path} is too large.") from None
            except OSError as error:
                if response in self._watches:  # Otherwise vk itself has ended the watch.
                    raise self._unreachable(server, began, error) from None
            finally:
                self._watches.discard(response)

    def _decode(self, path: str, data: bytes, managed_fields: bool = False) -> Json:
        try:
            return decode(data, managed_fields)
        except ValueError:
            if is_from_kubernetes(data):
                raise Unreadable(
                    f"the {self.role}'s answer for {path} is not valid JSON."
                ) from None
        raise KubeError(
            f"the {self.role} at {self.server} does not answer like a Kubernetes API server. "
            "Check its address."
        )

    async def _read(self, max_bytes: int | None, *request: Any) -> bytes:
        """Send one request and return its body. Raises TooLarge if that exceeds `max_bytes`."""
        server, began = self.server, time.monotonic()
        with await self._open(*request) as response:
            try:
                if max_bytes is None:
                    return await response.read()
                return await self._reader.whole(response, max_bytes)
            except OSError as error:
                raise self._unreachable(server, began, error) from None

    async def _open(
        self,
        method: str,
        path: str,
        params: Params | None,
        data: bytes | None,
        headers: Mapping[str, str],
        timeout: float,
        opening: float = math.inf,
    ) -> Response:
        """Send one request and return its response. `opening` limits the wait for the headers."""
        server, began = self.server, time.monotonic()
        target = f"{path}?{urlencode(params)}" if params else path
        slow = asyncio.get_running_loop().call_later(SLOW_REQUEST, self._consider_failover, server)
        try:
            response = await self._send(server, method, target, data, headers, timeout, opening)
            if response.status < 300:
                return response
            with response:
                raise self._api_error(server, response, await response.read())
        except OSError as error:
            raise self._unreachable(server, began, error) from None
        finally:
            slow.cancel()

    async def _send(
        self,
        server: str,
        method: str,
        target: str,
        data: bytes | None,
        headers: Mapping[str, str],
        timeout: float,
        opening: float = math.inf,
    ) -> Response:
        """Send an authenticated request to `server`, and return its response. Raises OSError."""
        context, credentials = await self.access.present()
        fields = [*credentials, *{**_HEADERS, **headers}.items()]
        request = encode_request(method, server + target, fields, data)
        route, now = Route(server, context, self.access.proxy_url), time.monotonic()
        head_due = now + min(opening, timeout)
        return await self._pool.send(route, method, request, head_due, now + timeout)

    def _unreachable(self, server: str, began: float, error: OSError) -> Unreachable:
        """Build the error for a request that got no whole answer, and look for a better server."""
        ERRORS.labels(self.role, "unreachable").inc()
        self._consider_failover(server)
        sent = not isinstance(error, NotSent)
        cause = error if sent else error.__cause__ or error
        if isinstance(cause, TimeoutError | ProxyFailed):
            self._reset_silent_watches(began)
        return Unreachable(self.role, server, cause, sent=sent)

    def _api_error(self, server: str, response: Response, body: bytes) -> ApiError:
        """Build the error for a failed response, and note the failure.

        A 401 makes the credentials refresh, and a server that seems to be down starts a failover.
        """
        status = response.status
        if status not in (404, 409):
            ERRORS.labels(self.role, str(status)).inc()
        if status == 401:
            self.access.credentials.rejected()
        # These come from an API server that is stopping, or a supervisor whose API server is down.
        if status in (429, 502, 503, 504):
            self._consider_failover(server)
        wait = response.head.headers.get(b"retry-after", b"").decode("ascii", "ignore")
        kind = _Throttled if status == 429 and wait else ApiError
        return kind(self.role, status, body, wait)

    def _consider_failover(self, server: str) -> None:
        """Start a search for a better server, if `server` is in use and no search is running."""
        idle = self._failover is None or self._failover.done()
        if idle and server == self.server and self._other_servers():
            self._failover = asyncio.create_task(self._fail_over())

    def _other_servers(self) -> set[str]:
        return {self.access.server, *self.alternates} - {self.server}

    async def _moved_from(self, server: str) -> bool:
        """Wait for any running failover, and return whether `server` is no longer in use."""
        if self._failover:
            await asyncio.wait([self._failover])
        return self.server != server

    async def _fail_over(self) -> None:
        """Move to a ready server, and end the requests to the old one, which would hang."""
        ready = await failover.choose(
            self.server, self._other_servers(), self._probe, self._moved_at
        )
        if ready != self.server:
            log.info("the %s at %s is away; using %s", self.role, self.server, ready)
            self.server, self._moved_at = ready, time.monotonic()
            self._drop_connections()

    async def _probe(self, server: str) -> str | None:
        """Return `server` if its /readyz answers 200, and None otherwise."""
        try:
            with await self._send(server, "GET", "/readyz", None, {}, CONNECT_TIMEOUT) as response:
                return server if response.status == 200 else None
        except (OSError, VkError):
            return None

    def _reset_silent_watches(self, since: float) -> None:
        """End all watches, because a request that was sent at `since` got no response.

        Behind a proxy or a balancer, TCP keepalive does not notice a dead watch. The watches are
        kept if one that was already open has delivered an event since then.
        """
        opened, arrived = self._last_event
        if not opened < since < arrived and time.monotonic() > self._next_reset:
            self._next_reset = time.monotonic() + WATCH_RESET_INTERVAL
            self._end_watches()

    def _end_watches(self) -> None:
        while self._watches:
            self._watches.pop().connection.abort()

    def _drop_connections(self) -> None:
        self._end_watches()
        self._pool.close()
        self._pool = Pool()


class _Throttled(ApiError):
    """A 429 that says when to ask again. The request was not carried out."""


def _absent(error: ApiError) -> bool:
    """Whether the error is the API server's own NotFound, and not a proxy's 404."""
    # A proxy's own 404 page has no reason, and proves nothing about the object.
    return error.status == 404 and error.reason == "NotFound"
