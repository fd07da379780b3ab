"""Answers the API server's AdmissionReviews."""

import asyncio
import base64
import contextlib
import json
import logging
import socket
import ssl
from collections.abc import Mapping

from aiohttp import web
from aiohttp.http import HttpProcessingError

from vk.errors import VkError
from vk.kube.decode import decode
from vk.kube.errors import explain
from vk.kube.resources import Json
from vk.kubelet.transport import HANDSHAKE_TIMEOUT
from vk.peering.release import Release
from vk.webhook.certificate import Certificate
from vk.webhook.reviews import Review, Reviews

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
_MALFORMED_REVIEW = (EOFError, ValueError, LookupError, TypeError, AttributeError, RecursionError)


async def answer(request: Json, review: Review) -> Json:
    """Return the response to the request of an AdmissionReview. The object is always allowed."""
    response = {"uid": request["uid"], "allowed": True}
    if patch := await review(request["object"], request["namespace"]):
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        response |= {"patchType": "JSONPatch", "patch": encoded}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


class ReviewServer(web.Server):
    """Answers AdmissionReviews, each by its path, on sockets that another part has accepted."""

    def __init__(self, reviews: Mapping[str, Review]) -> None:
        super().__init__(self._review, access_log=None, logger=_MALFORMED)
        self._reviews = reviews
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
        if request.method != "POST" or request.path not in self._reviews:
            raise web.HTTPNotFound
        if size > MAX_BODY:
            raise web.HTTPRequestEntityTooLarge(MAX_BODY, size)
        turn = self._large if size > USUAL_BODY else contextlib.nullcontext()
        try:
            async with asyncio.timeout(BODY_TIMEOUT), turn:
                asked = decode(await request.content.readexactly(size))["request"]
                return web.json_response(await answer(asked, self._reviews[request.path]))
        except OSError:
            raise web.HTTPRequestTimeout from None
        except (*_MALFORMED_REVIEW, VkError):
            raise web.HTTPBadRequest(
                text="this is not an AdmissionReview of a pod or a claim"
            ) from None


class Webhook:
    """The webhook of one replica. It is ready without the provider."""

    def __init__(self, release: Release, reviews: Reviews) -> None:
        self.ready = asyncio.Event()
        self._certificate = Certificate(release)
        self._server = ReviewServer(reviews.by_path)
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
