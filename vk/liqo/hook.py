"""Starts and stops the parts of the hook."""

import asyncio
import contextlib
import hashlib
import logging
import os
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from vk import __version__
from vk.errors import Code, Reason
from vk.identity import authorities
from vk.identity.renewal import CHECK_INTERVAL
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.backoff import Backoff, jitter
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.errors import KubeError
from vk.liqo import lease
from vk.liqo.controller import RelayController
from vk.liqo.relay import HookContext
from vk.logs import FaultLog, coded
from vk.node.lease import REQUEST_TIMEOUT
from vk.peering.names import HOOK
from vk.runtime import process, serving
from vk.supervisors.discovery import Servers

log = logging.getLogger(__name__)

# The hook waits this long for its tunnels, so that logs normally work once it is ready.
STARTUP_SECONDS = 10.0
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
    """Serve until SIGTERM or Ctrl-C. On plain Kubernetes the hook idles, as a pod must not exit."""
    process.allow_many_files()
    stop, ready = process.stop_signal(), asyncio.Event()
    async with serving.monitoring(monitor, ready.is_set), asyncio.TaskGroup() as group:
        running = group.create_task(_serve(settings, api, ready))
        await stop.wait()
        log.info("stopping")
        running.cancel()


async def _serve(settings: Settings, api: Api, ready: asyncio.Event) -> None:
    """Run the hook's relays and its Lease, and set `ready` once the relays have settled."""
    context = await _reach(settings, api)
    if context is None:
        log.info(NOTHING_TO_DO)
        ready.set()
        return
    started = f"vk {__version__}: the hook, in a {context.distro} consumer"
    log.info(started, extra=coded(Code(Reason.CONNECTED, "consumer")))
    relays = RelayController(context, settings.selectors)
    # Several hooks may run at once, as in an upgrade, so each has a Lease of its own.
    holder = f"{socket.gethostname()}_{os.getpid()}"
    lease_name = f"{HOOK}-{hashlib.sha256(holder.encode()).hexdigest()[:10]}"
    async with asyncio.TaskGroup() as group:
        group.create_task(context.servers.run())
        group.create_task(_refresh_cas(context))
        await context.servers.synced.wait()
        group.create_task(relays.run())
        await relays.synced.wait()
        group.create_task(lease.publish(api, lease_name, holder, relays.report))
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(STARTUP_SECONDS):
                while not relays.settled:
                    await asyncio.sleep(lease.POLL_INTERVAL)
        ready.set()


async def _reach(settings: Settings, api: Api) -> HookContext | None:
    """Wait for the consumer to answer, and return the relays' context. None on plain Kubernetes."""
    faults, backoff = FaultLog(log), Backoff()
    while True:
        try:
            version = await cluster.version(api, REQUEST_TIMEOUT)
            if (distro := settings.distro or cluster.distro_of(version)) == "kubernetes":
                return None
            access = supervisor_access(api.access, await authorities.server_ca(api))
            return HookContext(
                api,
                Servers(api),
                access,
                await authorities.client_ca(api),
                distro,
                settings.supervisors,
                settings.supervisor_tls_name,
                settings.certificate_lifetime,
            )
        except KubeError as error:
            faults.report(f"{error}; waiting", error.code)
        await backoff.wait()


def supervisor_access(access: ClusterAccess, server_ca: bytes) -> ClusterAccess:
    """Return the access that reaches the supervisors. It has no credentials.

    A kubeconfig may lead to a proxy such as Rancher's, which has its own CA and TLS name. So this
    trusts the cluster's CA, and keeps the kubeconfig's TLS name only if it has that CA too.
    """
    lines = set(server_ca.split())
    direct = bool(access.ca) and set((access.ca or b"").split()) <= lines
    tls_name = access.tls_name if direct else None
    return ClusterAccess(
        access.role, access.server, Credential(), server_ca, tls_name, proxy_url=access.proxy_url
    )


async def _refresh_cas(context: HookContext) -> None:
    faults, api = FaultLog(log), context.api
    while True:
        await asyncio.sleep(jitter(CHECK_INTERVAL))
        try:
            context.supervisor_access.ca = await authorities.server_ca(api)
            if api.access.context is None:  # In a pod, API requests trust the same bundle.
                api.access.ca = context.supervisor_access.ca
            context.client_ca = await authorities.client_ca(api)
            faults.clear("the consumer answers again")
        except KubeError as error:
            faults.report(f"{error}; open tunnels are kept", error.code)
