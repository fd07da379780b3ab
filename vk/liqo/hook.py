"""Starts and stops the parts of the hook."""

import asyncio
import contextlib
import hashlib
import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from vk import __version__, serving
from vk.identity import authorities
from vk.identity.renewal import CHECK_INTERVAL
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.backoff import Backoff, jitter
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.errors import KubeError
from vk.kube.resources import Json
from vk.liqo import report
from vk.liqo.fleet import Fleet
from vk.liqo.relay import Shared
from vk.logs import FaultLog
from vk.names import HOOK
from vk.node.lease import REQUEST_TIMEOUT
from vk.supervisors.discovery import Servers

log = logging.getLogger(__name__)

STARTUP_SECONDS = 10.0  # Ready should mean that logs work, but must not hang on one node.
NOTHING_TO_DO = (
    "There is nothing to do: the consumer is neither k3s nor RKE2, so its API server dials "
    "virtual nodes itself."
)


@dataclass(frozen=True)
class Settings:
    selectors: Sequence[str]
    distro: str | None
    supervisors: Sequence[str]
    supervisor_tls_name: str | None
    certificate_lifetime: int


async def run(settings: Settings, api: Api, monitor: socket.socket | None) -> None:
    """Serve until SIGTERM or Ctrl-C. On plain Kubernetes it idles, as a pod must not exit."""
    serving.allow_many_files()
    stop, ready = serving.stop_signal(), asyncio.Event()
    async with serving.monitoring(monitor, ready.is_set), asyncio.TaskGroup() as group:
        running = group.create_task(_serve(settings, api, ready))
        await stop.wait()
        log.info("stopping")
        running.cancel()


async def _serve(settings: Settings, api: Api, ready: asyncio.Event) -> None:
    shared = await _reach(settings, api)
    if shared is None:
        log.info(NOTHING_TO_DO)
        ready.set()
        return
    log.info("vk %s: the hook, in a %s consumer", __version__, shared.distro)
    fleet = Fleet(shared, settings.selectors)

    def facts() -> Json:
        return {"version": __version__, "distro": shared.distro, **fleet.report()}

    # Several hooks may run at once, as in an upgrade, so each has a Lease of its own.
    holder = f"{socket.gethostname()}_{os.getpid()}"
    lease = f"{HOOK}-{hashlib.sha256(holder.encode()).hexdigest()[:10]}"
    async with asyncio.TaskGroup() as group:
        group.create_task(shared.servers.run())
        group.create_task(_follow_authorities(shared))
        await shared.servers.synced.wait()
        group.create_task(fleet.run())
        await fleet.synced.wait()
        group.create_task(report.publish(api, lease, holder, facts))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STARTUP_SECONDS):
                while not fleet.settled:
                    await asyncio.sleep(report.LOOK_INTERVAL)
        ready.set()


async def _reach(settings: Settings, api: Api) -> Shared | None:
    """None on plain Kubernetes."""
    faults, backoff = FaultLog(log), Backoff()
    while True:
        try:
            version = await cluster.version(api, REQUEST_TIMEOUT)
            if (distro := settings.distro or cluster.distro_of(version)) == "kubernetes":
                return None
            way = way_to_supervisors(api.access, await authorities.server_ca(api))
            return Shared(
                api,
                Servers(api),
                way,
                await authorities.client_ca(api),
                distro,
                settings.supervisors,
                settings.supervisor_tls_name,
                settings.certificate_lifetime,
            )
        except KubeError as error:
            faults.report(f"{error}; waiting")
        await backoff.wait()


def way_to_supervisors(own: ClusterAccess, server_ca: bytes) -> ClusterAccess:
    """A kubeconfig may lead to a proxy such as Rancher's, whose CA and name are no server's."""
    lines = set(server_ca.split())
    direct = bool(own.ca) and set((own.ca or b"").split()) <= lines
    tls_name = own.tls_name if direct else None
    return ClusterAccess(
        own.role, own.server, Credential(), server_ca, tls_name, proxy_url=own.proxy_url
    )


async def _follow_authorities(shared: Shared) -> None:
    faults, api = FaultLog(log), shared.api
    while True:
        await asyncio.sleep(jitter(CHECK_INTERVAL))
        try:
            shared.way.ca = await authorities.server_ca(api)
            if api.access.context is None:  # A pod trusts this same bundle.
                api.access.ca = shared.way.ca
            shared.client_ca = await authorities.client_ca(api)
            faults.clear("the consumer answers again")
        except KubeError as error:
            faults.report(f"{error}; open tunnels are kept")
