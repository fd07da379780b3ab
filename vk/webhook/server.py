"""Answers the API server's AdmissionReviews."""

import asyncio
import base64
import json
import logging
import ssl
from pathlib import Path

from aiohttp import web

from vk import __version__
from vk.errors import VkError
from vk.inputs import files
from vk.kube.decode import decode
from vk.kube.errors import explain
from vk.kube.kubeconfig import MAX_PEM
from vk.kube.resources import Json
from vk.peering.names import KUBELET_PORT
from vk.peering.placement import Place
from vk.runtime import serving
from vk.webhook import rules

log = logging.getLogger(__name__)

# A managed control plane is often let through to this port of a pod, and to no other.
PORT = KUBELET_PORT
MAX_BODY = 4 << 20  # An API server takes objects of up to 3 MiB.
LINGER = 5.0  # After SIGTERM: time for the API servers to learn that this replica is stopping.


def answer(review: Json, name: str, place: Place) -> Json:
    """Return the response to an AdmissionReview of a pod. The pod is always allowed."""
    request = review["request"]
    response = {"uid": request["uid"], "allowed": True}
    if patch := rules.patch(request["object"]["spec"], name, place):
        encoded = base64.b64encode(json.dumps(patch).encode()).decode()
        response |= {"patchType": "JSONPatch", "patch": encoded}
    return {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}


def application(name: str) -> web.Application:
    async def review(request: web.Request) -> web.Response:
        try:
            place = Place(request.match_info["place"])
            return web.json_response(answer(decode(await request.read()), name, place))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise web.HTTPBadRequest(text="this is not an AdmissionReview of a pod") from None

    async def ready(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    app = web.Application(client_max_size=MAX_BODY)
    app.add_routes([web.post("/{place:always|overflow}", review), web.get("/readyz", ready)])
    return app


async def run(name: str, keys: Path) -> None:
    """Serve the webhook until SIGTERM. `keys` is the folder where a TLS Secret is mounted.

    Raises VkError if the keys cannot be used or the port cannot be opened.
    """
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    for file in ("tls.crt", "tls.key"):  # OpenSSL would read an endless file for ever.
        files.read_bytes(keys / file, "TLS file", MAX_PEM, wait=False)
    try:
        context.load_cert_chain(keys / "tls.crt", keys / "tls.key")
    except OSError as error:
        raise VkError(
            f"cannot use tls.crt and tls.key in {keys}: {explain(error)}. "
            "Mount the webhook's Secret there."
        ) from None
    stop = serving.stop_signal()
    runner = web.AppRunner(application(name), access_log=None, shutdown_timeout=1.0)
    await runner.setup()
    try:
        await web.SockSite(runner, serving.listen(None, PORT, "pod"), ssl_context=context).start()
        log.info("vk %s: placing pods for the node %s", __version__, name)
        await stop.wait()
        await asyncio.sleep(LINGER)
    finally:
        await runner.cleanup()
