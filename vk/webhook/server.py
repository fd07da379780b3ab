"""Answers the API server's AdmissionReviews."""

import asyncio
import base64
import contextlib
import json
import logging
import socket
import ssl

from aiohttp import web
from aiohttp.http import HttpProcessingError

from vk.kube.decode import decode
from vk.kube.errors import explain
from vk.kube.resources import Json
from vk.kubelet.transport import HANDSHAKE_TIMEOUT
from vk.peering.placement import Place
from vk.peering.release import Release
from vk.webhook import rules
from vk.webhook.certificate import Certificate

log = logging.getLogger(__name__)
# aiohttp logs a traceback for each malformed request, with which a stranger could fill the log.
_MALFORMED = log.getChild("http")
_MALFORMED.addFilter(lambda r: not (r.exc_info and isinstance(r.exc_info[1], HttpProcessingError)))

MAX_BODY = 4 << 20  # An API server takes objects of up to 3 MiB.
# Any pod can call the webhook, so only a few bodies that are larger than a usual pod are read at
# once, and none for longer than the API server waits for an answer.
USUAL_BODY = 64 << 10
LARGE_AT_ONCE = 4
BODY_TIMEOUT = 5.0
# A replica that cannot read the Secret becomes ready after this long, as it is a node too.
CERTIFICATE_WAIT = 10.0
_PATHS = {f"/{place}": place for place in (Place.ALWAYS, Place.OVERFLOW)}


def answer(review: Json, name: str, place: Place) -> Json:
    """Return the response to an AdmissionReview of a pod. The pod is always allowed."""
    request = review["request"]
    response = {"uid": request["uid"], "allowed": True}
    if patch := rules.patch(request["object"]["spec"], name, place):
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        response |= {"patchType": "JSONPatch", "patch": encoded}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


class ReviewServer(web.Server):
    """Answers AdmissionReviews for the node `name`, on sockets that another part has accepted."""

    def __init__(self, name: str) -> None:
        super().__init__(self._review, access_log=None, logger=_MALFORMED)
        self._name = name
        self._large = asyncio.Semaphore(LARGE_AT_ONCE)
        self._closed: dict[object, asyncio.Event] = {}  # By connection.

    async def serve(self, sock: socket.socket, context: ssl.SSLContext) -> None:
        """Take the socket over, and serve it until it closes or the call is cancelled."""
        handler = self()
        closed = self._closed[handler] = asyncio.Event()
        try:
            transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
                lambda: handler,
                socket.socket(fileno=sock.detach()),
                ssl=context,
                ssl_handshake_timeout=HANDSHAKE_TIMEOUT,
            )
            try:
                await closed.wait()
            finally:
                transport.abort()
        except OSError as error:
            log.debug("webhook: a handshake failed: %s", explain(error))
        finally:
            del self._closed[handler]

    def connection_lost(
        self, handler: web.RequestHandler, exc: BaseException | None = None
    ) -> None:
        """Clean up as aiohttp does, and let the connection's `serve` return."""
        super().connection_lost(handler, exc)
        if closed := self._closed.get(handler):
            closed.set()

    async def _review(self, request: web.BaseRequest) -> web.Response:
        """Answer one AdmissionReview. Raises an HTTP error for a wrong, large or slow request."""
        size = request.content_length or 0
        if request.method != "POST" or request.path not in _PATHS:
            raise web.HTTPNotFound
        if size > MAX_BODY:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY, size)
        turn = self._large if size > USUAL_BODY else contextlib.nullcontext()
        try:
            async with asyncio.timeout(BODY_TIMEOUT), turn:
                review = decode(await request.content.readexactly(size))
            return web.json_response(answer(review, self._name, _PATHS[request.path]))
        except OSError:
            raise web.HTTPRequestTimeout from None
        except (EOFError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise web.HTTPBadRequest(text="this is not an AdmissionReview of a pod") from None


class Webhook:
    """The webhook of one replica. It needs neither the provider nor the node's keys."""

    def __init__(self, release: Release) -> None:
        self.ready = asyncio.Event()
        self._certificate = Certificate(release)
        self._server = ReviewServer(release.name)
        self.host = self._certificate.host

    async def run(self) -> None:
        """Follow the certificate until cancelled. Every replica runs this."""
        async with asyncio.TaskGroup() as group:
            group.create_task(self._certificate.run())
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CERTIFICATE_WAIT):
                    await self._certificate.loaded()
            self.ready.set()

    async def lead(self) -> None:
        """Keep the certificate until cancelled. Only the holder of the Lease runs this."""
        await self._certificate.lead()

    async def serve(self, sock: socket.socket) -> None:
        """Serve a connection that has asked for `host`. With no certificate yet, do nothing."""
        if context := self._certificate.context:
            await self._server.serve(sock, context)
