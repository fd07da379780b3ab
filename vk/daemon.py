"""Starts and stops the parts of a virtual node. The only file that knows them all."""

import asyncio
import contextlib
import dataclasses
import logging
import socket
from collections.abc import Mapping

from vk import __version__, serving
from vk.config import Options
from vk.errors import VkError
from vk.identity import csr, state
from vk.identity.renewal import Identity
from vk.identity.state import Repairable, repair_hint
from vk.identity.store import Store
from vk.kube import cache, cluster
from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.credentials import ClusterAccess
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import Json, timestamp
from vk.kubelet.activity import Activity
from vk.kubelet.auth import DelegatedAuth
from vk.kubelet.handler import Handler
from vk.kubelet.server import Server
from vk.kubelet.streams import Streams
from vk.kubelet.upstream import Upstream
from vk.kubelet.usage import Usage
from vk.logs import FaultLog
from vk.names import PEERING_LABEL, UNPEERING_ANNOTATION, Peering
from vk.node import address, objects
from vk.node.capacity import Capacity, exhausted, with_allocatable
from vk.node.lease import REQUEST_TIMEOUT, Lease, describe_consumer_error, replica_name
from vk.node.provider import ProviderHealth
from vk.node.registration import Registration
from vk.node.version import Version
from vk.pods import Pods
from vk.supervisors.discovery import Servers, recall, remember
from vk.supervisors.link import Caller
from vk.supervisors.tunnels import Tunnels

log = logging.getLogger(__name__)

STARTUP_SECONDS = 10.0  # Ready should mean that logs work, but must not hang on a tunnel.
# The lists of servers and of the provider's room normally come at once, and then the Node is
# right from its first write. Pods need neither, so this is all that they are waited for.
LIST_SECONDS = 4.0
QUIET_SECONDS = 8.0
STALE_REPORTED = 10  # Every namespace can have stale caches, and an annotation is small.
ADDRESS_INTERVAL = 5.0
APPROVER_WAIT = 900.0  # For somebody else's approval. Each new request leaves a CSR behind.


async def run(
    name: str,
    namespaces: Mapping[str, str],
    options: Options,
    store: Store,
    provider: ClusterAccess,
    listener: socket.socket,
    monitor: socket.socket | None,
) -> None:
    """Serve until SIGTERM or Ctrl-C. Raises VkError, perhaps in a group, if it cannot go on."""
    serving.allow_many_files()
    stop = serving.stop_signal()
    daemon: _Daemon | None = None

    async def serve() -> None:
        nonlocal daemon
        enrolled = await state.wait_for(store, name)
        access = enrolled.access()
        access.server = options.server or access.server
        peering = Peering(name, enrolled.record.consumer_id, namespaces)
        async with Api(access) as consumer, Api(provider) as provider_api:
            daemon = _Daemon(options, peering, store, consumer, provider_api, listener)
            await daemon.run()

    async with (
        serving.monitoring(monitor, lambda: daemon is not None and daemon.ready()),
        asyncio.TaskGroup() as group,
    ):
        running = group.create_task(serve())
        await stop.wait()
        log.info("stopping; offloaded pods keep running")
        if daemon:
            await daemon.hand_over()
        running.cancel()


async def _wait_until(event: asyncio.Event, deadline: float) -> None:
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout_at(deadline):
            await event.wait()


class _Daemon:
    def __init__(
        self,
        options: Options,
        peering: Peering,
        store: Store,
        consumer: Api,
        provider: Api,
        listener: socket.socket,
    ) -> None:
        self.serving = asyncio.Event()
        self._options = options
        self._peering = peering
        self._store = store
        self._consumer = consumer
        self._provider = provider
        self._listener = listener
        self._port: int = listener.getsockname()[1]
        self._replica = replica_name(self._port)
        self._registration = Registration(consumer, peering.name)
        self._health = ProviderHealth(provider)
        self._consumer_version = Version(consumer)
        self._provider_version = Version(provider)
        self._capacity = Capacity(
            provider,
            peering,
            options.capacity,
            options.placement,
            lambda: self._registration.node,
        )
        self._pods = Pods(
            peering,
            consumer,
            provider,
            options,
            self._capacity.platform_selector,
            lambda: self._registration.node,
        )
        self._activity = Activity()
        self._tunnels: Tunnels | None = None
        self._leasing: asyncio.Task[None] | None = None
        self._tunnelling: asyncio.Task[None] | None = None

    async def run(self) -> None:
        options = self._options
        self._servers = Servers(self._consumer, await recall(self._store))
        version = self._consumer_version.current = await self._reach_consumer()
        self._distro = options.distro or cluster.distro_of(version)
        log.info("vk %s: node %s of a %s consumer", __version__, self._peering.name, self._distro)
        async with asyncio.TaskGroup() as group:
            start = group.create_task
            start(remember(self._servers, self._store))
            start(self._servers.run())
            start(self._registration.cache.run())
            await self._registration.cache.synced.wait()
            objects.check_ours(self._registration.node)
            for part in (self._health.run(), self._capacity.run(), self._pods.watch()):
                start(part)
            start(self._consumer_version.run())
            start(self._provider_version.run())
            lists_due = asyncio.get_running_loop().time() + LIST_SECONDS
            await _wait_until(self._servers.synced, lists_due)
            self._ip = self._choose_address()
            self._identity = self._new_identity()
            start(self._identity.run())
            start(self._follow_address())
            start(self._serve())
            await _wait_until(self.serving, asyncio.get_running_loop().time() + STARTUP_SECONDS)
            await _wait_until(self._capacity.synced, lists_due)
            lease = Lease(
                self._consumer,
                self._peering.name,
                self._replica,
                lambda: self._registration.node,
                repair_hint(self._peering.name, self._store),
            )
            self._leasing = start(lease.run(self._lead))

    def ready(self) -> bool:
        """Fit to replace another replica. A later outage does not count: all would share it."""
        try:
            objects.check_ours(self._registration.node, self._health.cluster_id)
        except VkError:
            return False
        return self.serving.is_set() and self._health.cluster_id is not None

    async def hand_over(self) -> None:
        """Give up the Lease, then go on serving until a moment when no request would be cut."""
        if self._leasing:
            self._leasing.cancel()
            await asyncio.wait([self._leasing])
        if self.serving.is_set():
            await asyncio.sleep(self._options.linger)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(QUIET_SECONDS):
                    await self._activity.wind_down()
        if self._tunnelling:
            self._tunnelling.cancel()  # At once, while that moment lasts.
            await asyncio.wait([self._tunnelling])

    async def _reach_consumer(self) -> str:
        faults, backoff = FaultLog(log), Backoff()
        repair = repair_hint(self._peering.name, self._store)
        while True:
            try:
                return await cluster.version(self._consumer, REQUEST_TIMEOUT)
            except KubeError as error:
                if isinstance(error, ApiError) and error.status == 401:
                    problem = "the consumer rejects the node's certificate"
                    raise Repairable(problem, self._peering.name, self._store) from None
                faults.report(describe_consumer_error(error, repair))
            await backoff.wait()
            # A repair may have come, or the certificate may have run out meanwhile.
            with contextlib.suppress(KubeError):
                if stored := await state.load(self._store, self._peering.name):
                    fresh, access = stored.access(), self._consumer.access
                    access.ca, access.credentials = fresh.ca, fresh.credentials

    def _choose_address(self) -> str | None:
        options = self._options
        servers = self._servers.urls or [self._consumer.server]
        try:
            return address.choose(self._distro, options.node_ip, options.service_ip, servers)
        except VkError:
            if self._servers.urls:
                raise
            return None  # Until the servers are listed.

    async def _follow_address(self) -> None:
        """A machine's own address can change under a running vk."""
        while True:
            await asyncio.sleep(ADDRESS_INTERVAL)
            with contextlib.suppress(VkError):  # Between two networks.
                if (ip := self._choose_address()) != self._ip:
                    log.info("the node's address is now %s", ip)
                    self._ip = ip
                    self._identity.serving.move(self._hosts())

    def _hosts(self) -> list[str]:
        return [self._peering.name, *filter(None, [self._ip])]

    def _new_identity(self) -> Identity:
        name, approve = self._peering.name, self._options.approve_serving
        client = csr.Request(
            name, lifetime=self._options.certificate_lifetime, labels={PEERING_LABEL: name}
        )
        serving_request = dataclasses.replace(
            client,
            hosts=self._hosts(),
            approve=approve,
            wait=csr.WAIT if approve else APPROVER_WAIT,
        )
        return Identity(self._consumer, self._store, client, serving_request)

    async def _serve(self) -> None:
        # No tunnel before this: its session would take dials that it cannot answer.
        await self._identity.can_serve.wait()
        options, upstream = self._options, Upstream(self._provider.access)
        handler = Handler(
            DelegatedAuth(self._consumer, self._peering.name),
            Streams(self._pods, upstream),
            Usage(self._peering, self._pods, self._provider),
            self._activity,
        )
        server = Server(
            self._listener,
            self._identity.server_context,
            handler,
            self._activity,
            lambda: (self._port, self._registration.port or self._port),
        )
        async with asyncio.TaskGroup() as group:
            group.create_task(upstream.run())
            group.create_task(server.run())
            if self._distro != "kubernetes":
                caller = Caller(
                    self._peering.name,
                    self._distro,
                    self._consumer.access,
                    server.dial,
                    options.supervisor_tls_name,
                    self._activity.close_idle,
                )
                self._tunnels = Tunnels(caller, self._servers, options.supervisors)
                self._tunnelling = group.create_task(self._tunnels.run())
                await self._tunnels.settled.wait()
            self.serving.set()

    async def _lead(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._registration.run(self._facts))
            await self._registration.confirmed(lambda: self._health.cluster_id)
            await self._pods.reconcile()

    def _facts(self) -> objects.DesiredNode:
        health = self._health
        tunnels = self._tunnels.states() if self._tunnels else []
        missing = {each.server: each.error for each in tunnels if not each.connected}
        known = bool(health.cluster_id)
        conditions = objects.readiness(self._registration.node, health.outage, known)
        if self._identity.can_serve.is_set():
            conditions.append(objects.tunnel_condition(missing, len(tunnels)))
        else:
            waiting = "logs and exec fail until the serving certificate is approved"
            conditions.append(
                objects.Condition(objects.TUNNELS_READY, False, "NoCertificate", waiting)
            )
        report: Json = {
            "version": __version__,
            "replica": self._replica,
            "distro": self._distro,
            "namespaces": dict(self._peering.namespaces),
            "servers": len(self._servers.urls),
            "tunnels": [dataclasses.asdict(each) for each in tunnels],
            "provider": {
                "reachable": bool(health.cluster_id) and health.error is None,
                "error": str(health.error) if health.error else None,
                "version": self._provider_version.current or None,
            },
            "certificates": {
                kind: timestamp(renewal.current.expires) if renewal.current else None
                for kind, renewal in (
                    ("client", self._identity.client),
                    ("serving", self._identity.serving),
                )
            },
        }
        # While the provider is away its caches lag too, and the report already says why.
        if stale := cache.stale("consumer" if health.error else None):
            report["stale"] = stale[:STALE_REPORTED]
        if UNPEERING_ANNOTATION in self._registration.annotations:
            report["finalizers"] = self._pods.finalizers_remain
        capacity = self._capacity.status() if known else None
        if capacity:
            report["capacity"] = {
                "counted": self._capacity.synced.is_set(),
                "exhausted": exhausted(capacity["allocatable"]),
            }
            # Placeholders take no room in the provider, but the consumer's scheduler counts them.
            capacity = with_allocatable(capacity, self._pods.allocatable(capacity["allocatable"]))
        return objects.DesiredNode(
            self._ip,
            self._port,
            health.cluster_id,
            self._provider_version.current,
            capacity,
            conditions,
            report,
            self._consumer_version.current,
            self._options.node_labels,
        )
