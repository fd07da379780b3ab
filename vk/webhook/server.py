"""Answers the API server's AdmissionReviews."""

import asyncio
import base64
import contextlib
import json
import socket
import ssl
from collections.abc import Mapping

from vk.errors import VkError
from vk.kube.decode import decode
from vk.kube.resources import Json
from vk.peering.release import Release
from vk.runtime import http
from vk.webhook.certificate import Certificate
from vk.webhook.reviews import Review, Reviews

MAX_BODY = 4 << 20  # An API server takes objects of up to 3 MiB.
# Any pod can call the webhook, so only a few bodies that are larger than a usual pod are read at
# once, and none for longer than the API server waits for an answer.
USUAL_BODY = 64 << 10
LARGE_AT_ONCE = 4
BODY_TIMEOUT = 5.0
# A replica that cannot read the Secret becomes ready after this long, as it is a node too.
CERTIFICATE_WAIT = 10.0
_MALFORMED_REVIEW = (ValueError, LookupError, TypeError, AttributeError, RecursionError)


async def answer(request: Json, review: Review) -> Json:
    """Return the response to the request of an AdmissionReview. The object is always allowed."""
    response = {"uid": request["uid"], "allowed": True}
    if patch := await review(request["object"], request["namespace"]):
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        response |= {"patchType": "JSONPatch", "patch": encoded}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


class ReviewServer:
    """Answers AdmissionReviews, each by its path, on sockets that another part has accepted."""

    def __init__(self, reviews: Mapping[str, Review]) -> None:
        self._reviews = reviews
        self._large = asyncio.Semaphore(LARGE_AT_ONCE)

    async def serve(self, sock: socket.socket, context: ssl.SSLContext) -> None:
        """Take the socket over, and serve it until it closes or the call is cancelled."""
        await http.serve(sock, self._review, context=context)

    async def _review(self, request: http.Request) -> http.Response:
        """Answer one AdmissionReview, or give an HTTP error for a wrong, large or slow request."""
        if request.method != "POST" or request.path not in self._reviews:
            return http.Response(404)
        if request.size > MAX_BODY:
            return http.Response(413)
        turn = self._large if request.size > USUAL_BODY else contextlib.nullcontext()
        try:
            async with asyncio.timeout(BODY_TIMEOUT), turn:
                asked = decode(await request.read())["request"]
                review = await answer(asked, self._reviews[request.path])
                return http.Response(200, json.dumps(review).encode(), http.JSON)
        except OSError:
            return http.Response(408)
        except (*_MALFORMED_REVIEW, VkError):
            return http.Response(400, b"this is not an AdmissionReview of a pod or a claim")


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
