"""The ports of a long-running vk process, and its probes and metrics."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Mapping

from prometheus_client import CONTENT_TYPE_LATEST, Gauge, generate_latest

from vk.errors import VkError
from vk.kube.dial import join_host
from vk.kube.errors import explain
from vk.runtime import http, sockets

BACKLOG = 1024

TASKS = Gauge("vk_tasks", "Running asyncio tasks. Growth at rest is a leak.")


def listen(address: str | None, port: int, flag: str) -> socket.socket:
    """Open a listening socket. With no `address`, listen on every IPv4 and IPv6 address.

    Raises VkError, which suggests changing `flag`, if that fails.
    """
    dual = address is None and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if dual or ":" in (address or "") else socket.AF_INET
    try:
        sock = socket.create_server(
            (address or "", port), family=family, backlog=BACKLOG, dualstack_ipv6=dual
        )
    except OSError as error:
        raise VkError(
            f"cannot listen on {join_host(address or '*', port)}: {explain(error)}. "
            f"Give another {flag}."
        ) from None
    sock.setblocking(False)
    return sock


@contextlib.asynccontextmanager
async def monitoring(
    listener: socket.socket | None,
    ready: Callable[[], bool],
    more: Mapping[str, http.Handler] | None = None,
) -> AsyncIterator[None]:
    """Serve /metrics, /livez, /readyz and the paths in `more`, and then close the listener.

    Liveness asks no cluster, as a restart would not help.
    """
    if listener is None:
        yield
        return

    async def handle(request: http.Request) -> http.Response:
        if request.method not in ("GET", "HEAD"):
            return http.Response(405)
        if more and request.path in more:
            return await more[request.path](request)
        return _own_page(request.path, ready)

    def accepted(sock: socket.socket, source: str) -> None:
        task = asyncio.create_task(http.serve(sock, handle, source))
        clients[task] = sock
        task.add_done_callback(lambda _: clients.pop(task).close())

    clients: dict[asyncio.Task[None], socket.socket] = {}
    try:
        with listener, sockets.accepting(listener, accepted):
            yield
    finally:
        for task in clients:
            task.cancel()
        await asyncio.gather(*clients, return_exceptions=True)


def _own_page(path: str, ready: Callable[[], bool]) -> http.Response:
    match path:
        case "/metrics":
            TASKS.set(len(asyncio.all_tasks()))
            return http.Response(200, generate_latest(), CONTENT_TYPE_LATEST)
        case "/readyz" if not ready():
            return http.Response(503, b"starting")
        case "/readyz" | "/livez":
            return http.Response(200, b"ok")
    return http.Response(404)


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
