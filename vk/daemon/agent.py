"""`vk agent`: starts and stops the provider's side of a peering."""

import asyncio
import logging
import time

from vk import __version__
from vk.agent import publishing
from vk.agent.counterparts import Counterparts
from vk.agent.grants import Grants
from vk.agent.namespaces import Namespaces
from vk.peering.conditions import Conditions, Type
from vk.peering.names import Peering
from vk.peering.release import Release, own_release
from vk.runtime import footprint, process, serving

log = logging.getLogger(__name__)

METRICS_PORT = 9090
# A decoded page of a list takes several times its size, and Python keeps much of that for good.
PAGE_BYTES = 384 << 10
NAMESPACE_WAIT = 15.0  # The longest that a namespace which is not ready keeps the agent unready.


async def run(name: str) -> None:
    """Serve until SIGTERM. Raises VkError, perhaps inside an ExceptionGroup, on a fatal error."""
    stop, ready = process.stop_signal(), asyncio.Event()

    async def serve() -> None:
        async with own_release("provider", name, PAGE_BYTES, only_named=True) as release:
            await _serve(release, ready, stop)

    monitor = serving.listen(None, METRICS_PORT, "pod")
    async with serving.monitoring(monitor, ready.is_set), asyncio.TaskGroup() as group:
        running = group.create_task(serve())
        await stop.wait()
        if not ready.is_set():  # It may still be waiting for its options.
            running.cancel()


async def _serve(release: Release, ready: asyncio.Event, stop: asyncio.Event) -> None:
    """Run the agent's controllers. Set `ready` once they converge, and end them on `stop`."""
    live, options = release.live, release.live.options
    log.info("vk %s: the agent of %s", __version__, release.name)
    peering = Peering(
        release.name, str(options.consumer_id), live.namespaces, remote_namespace=release.namespace
    )
    grants = Grants(release.api, peering, network=options.network, pod_ips=options.pod_ips)
    namespaces = Namespaces(release.api, peering, live, release.conditions, grants)
    parts = [
        namespaces.run(),
        live.while_dynamic(Counterparts(release, peering, grants).run),
        publishing.publish_report(release, peering, namespaces),
        publishing.publish_usage(release, peering),
        footprint.return_free_memory(),
    ]
    link = None
    footprint.shrink_tls_buffers()  # The link has TLS of its own, so this slows no stream.
    # Each is imported only where it is used, to save memory.
    if options.dial_from == "provider":
        from vk.agent.link import Link

        link = Link(release)
        parts.append(link.run())
    else:
        from vk.agent.join import Join

        parts.append(Join(release).run())
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(part) for part in parts]
        await _converged(namespaces, release.conditions, needs_join=link is None)
        ready.set()
        await stop.wait()
        if link:
            await link.drain()
        for task in tasks:
            task.cancel()


async def _converged(namespaces: Namespaces, conditions: Conditions, *, needs_join: bool) -> None:
    """Wait until the namespaces are ready or stuck, and the join Secret can be copied."""
    deadline = time.monotonic() + NAMESPACE_WAIT
    while True:
        by_type = {each.type: each for each in conditions.all()}
        joinable = not needs_join or (Type.JOIN in by_type and by_type[Type.JOIN].ok)
        tried = joinable and namespaces.observed is not None
        if tried and (not by_type[Type.NAMESPACES].progressing or time.monotonic() > deadline):
            return
        await asyncio.sleep(publishing.POLL)
