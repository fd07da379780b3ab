"""The ports of a long-running vk process, and its probes and metrics."""

import asyncio
import contextlib
import socket
from collections.abc import AsyncIterator, Callable, Iterable

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, Gauge, generate_latest

from vk.errors import VkError
from vk.kube.dial import join_host
from vk.kube.errors import explain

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
    listener: socket.socket | None, ready: Callable[[], bool], more: Iterable[web.RouteDef] = ()
) -> AsyncIterator[None]:
    """Serve /metrics, /livez and /readyz. Liveness asks no cluster: a restart would not help."""
    if listener is None:
        yield
        return

    async def metrics(_: web.Request) -> web.Response:
        TASKS.set(len(asyncio.all_tasks()))
        return web.Response(body=generate_latest(), headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def livez(_: web.Request) -> web.Response:
        return web.Response(text="ok")

    async def readyz(_: web.Request) -> web.Response:
        return web.Response(text="ok") if ready() else web.Response(status=503, text="starting")

    app = web.Application()
    app.add_routes(web.get(f"/{route.__name__}", route) for route in (metrics, livez, readyz))
    app.add_routes(more)
    runner = web.AppRunner(app, access_log=None, shutdown_timeout=1.0)
    await runner.setup()
    try:
        await web.SockSite(runner, listener).start()
        yield
    finally:
        await runner.cleanup()


async def wait_at_most(seconds: float, event: asyncio.Event) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
