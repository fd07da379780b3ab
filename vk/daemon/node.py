"""Starts and stops the parts of a virtual node."""

import asyncio
import contextlib
import dataclasses
import logging
import socket
from collections.abc import Mapping

from vk import __version__
from vk.daemon.reporter import Reporter
from vk.errors import Code, Reason, VkError
from vk.identity import csr, state
from vk.identity.renewal import Identity
from vk.identity.state import Repairable, repair_hint
from vk.identity.store import SecretStore, Store
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.errors import ApiError, KubeError
from vk.kubelet.activity import Activity
from vk.kubelet.auth import DelegatedAuth
from vk.kubelet.handler import Handler
from vk.kubelet.server import Server
from vk.kubelet.streams import Streams
from vk.kubelet.upstream import Upstream
from vk.kubelet.usage import Usage
from vk.logs import FaultLog, coded
from vk.node import address, objects
from vk.node.capacity import Capacity
from vk.node.lease import REQUEST_TIMEOUT, Lease, describe_consumer_error, replica_name
from vk.node.provider import ProviderHealth
from vk.node.registration import Registration
from vk.node.version import Version
from vk.peering.config import Options
from vk.peering.names import PEERING_LABEL, Peering
from vk.pods import Pods
from vk.runtime import serving
from vk.supervisors.discovery import Servers, load_servers, save_servers
from vk.supervisors.reconnect import TunnelConfig
from vk.supervisors.tunnels import Tunnels

log = logging.getLogger(__name__)

# The Node waits this long for its tunnels, so that logs normally work once it is Ready.
STARTUP_SECONDS = 10.0
# The Node waits this long for the list of servers and the provider's capacity, so that its first
# write is normally complete. The wait is short because pods need neither.
LIST_SECONDS = 4.0
QUIET_SECONDS = 8.0  # How long a stopping replica waits for open requests to end.
ADDRESS_INTERVAL = 5.0
APPROVER_WAIT = 900.0  # The wait for an external approver is long, as each retry leaves a CSR.


async def run(
    name: str,
    namespaces: Mapping[str, str],
    options: Options,
    store: Store,
    provider: Api,
    listener: socket.socket,
    monitor: socket.socket | None,
) -> None:
    """Run the virtual node until SIGTERM or Ctrl-C.

    Raises VkError, perhaps inside an ExceptionGroup, if the node cannot go on.
    """
    serving.allow_many_files()
    stop = serving.stop_signal()
    daemon: _Daemon | None = None

    async def serve() -> None:
        nonlocal daemon
        enrolled = await state.wait_for(store, name)
        access = enrolled.access()
        access.server = options.server or access.server
        peering = Peering(
            name,
            enrolled.record.consumer_id,
            namespaces,
            options.volumes,
            options.guest,
            installed=isinstance(store, SecretStore),
        )
        async with Api(access) as consumer:
            daemon = _Daemon(options, peering, store, consumer, provider, listener)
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
        self._health = ProviderHealth(provider, peering.guest)
        self._consumer_version = Version(consumer)
        self._provider_version = Version(provider)
        self._capacity = Capacity(
            provider,
            peering,
            options.capacity,
            options.placement,
            lambda: self._registration.node,
            lambda: self._pods.requested.by_namespace(),
        )
        self._pods: Pods = Pods(
            peering,
            consumer,
            provider,
            options,
            self._capacity.platform_selector,
            lambda: self._registration.node,
        )
        self._activity = Activity()
        self._tunnels: Tunnels | None = None
        self._lease_task: asyncio.Task[None] | None = None
        self._tunnels_task: asyncio.Task[None] | None = None

    async def run(self) -> None:
        options = self._options
        self._servers = Servers(self._consumer, await load_servers(self._store))
        version = self._consumer_version.current = await self._reach_consumer()
        self._distro = options.distro or cluster.distro_of(version)
        started = f"vk {__version__}: node {self._peering.name} of a {self._distro} consumer"
        log.info(started, extra=coded(Code(Reason.CONNECTED, "consumer")))
        async with asyncio.TaskGroup() as group:
            start = group.create_task
            start(save_servers(self._servers, self._store))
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
            start(self._poll_address())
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
            self._lease_task = start(lease.run(self._lead))

    def ready(self) -> bool:
        """Whether this replica is ready to take over from another.

        An outage after startup does not make a replica unready, as it would affect every replica.
        """
        try:
            objects.check_ours(self._registration.node, self._health.cluster_id)
        except VkError:
            return False
        return self.serving.is_set() and self._health.cluster_id is not None

    async def hand_over(self) -> None:
        """Give up the Lease, then go on serving until a moment when no request would be cut."""
        if self._lease_task:
            self._lease_task.cancel()
            await asyncio.wait([self._lease_task])
        if self.serving.is_set():
            await asyncio.sleep(self._options.linger)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(QUIET_SECONDS):
                    await self._activity.wind_down()
        if self._tunnels_task:
            self._tunnels_task.cancel()  # Close the tunnels before another request arrives.
            await asyncio.wait([self._tunnels_task])

    async def _reach_consumer(self) -> str:
        """Retry until the consumer answers, and return its version. Raises Repairable on a 401."""
        faults, backoff = FaultLog(log), Backoff()
        repair = repair_hint(self._peering.name, self._store)
        while True:
            try:
                return await cluster.version(self._consumer, REQUEST_TIMEOUT)
            except KubeError as error:
                if isinstance(error, ApiError) and error.status == 401:
                    problem = "the consumer rejects the node's certificate"
                    raise Repairable(problem, self._peering.name, self._store) from None
                faults.report(describe_consumer_error(error, repair), error.code)
            await backoff.wait()
            # Meanwhile, `vk enrol` may have replaced the keys, or the certificate may have expired.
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
            return None  # It is chosen again once the servers are listed.

    async def _poll_address(self) -> None:
        """Keep the node's address current, as a machine's address can change while vk runs."""
        while True:
            await asyncio.sleep(ADDRESS_INTERVAL)
            with contextlib.suppress(VkError):  # The machine may be between two networks.
                if (ip := self._choose_address()) != self._ip:
                    log.info("the node's address is now %s", ip)
                    self._ip = ip
                    self._identity.serving.set_hosts(self._hosts())

    def _hosts(self) -> list[str]:
        """Return the names that the serving certificate must cover."""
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
        """Run the kubelet API and, on k3s and RKE2, the tunnels."""
        # A tunnel opened without a serving certificate would receive requests that must fail.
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
                config = TunnelConfig(
                    self._peering.name,
                    self._distro,
                    self._consumer.access,
                    server.dial,
                    options.supervisor_tls_name,
                    self._activity.close_idle,
                )
                self._tunnels = Tunnels(config, self._servers, options.supervisors)
                self._tunnels_task = group.create_task(self._tunnels.run())
                await self._tunnels.settled.wait()
            self.serving.set()

    async def _lead(self) -> None:
        """Keep the Node up to date and reconcile pods. Only the holder of the Lease runs this."""
        reporter = Reporter(
            peering=self._peering,
            replica=self._replica,
            distro=self._distro,
            port=self._port,
            options=self._options,
            ip=lambda: self._ip,
            tunnels=lambda: self._tunnels.states() if self._tunnels else [],
            servers=self._servers,
            registration=self._registration,
            identity=self._identity,
            health=self._health,
            capacity=self._capacity,
            pods=self._pods,
            consumer_version=self._consumer_version,
            provider_version=self._provider_version,
        )
        async with asyncio.TaskGroup() as group:
            group.create_task(self._registration.run(reporter.desired_node))
            await self._registration.confirmed(lambda: self._health.cluster_id)
            await self._pods.reconcile()
