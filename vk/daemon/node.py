"""Starts and stops the parts of a virtual node."""

import asyncio
import contextlib
import dataclasses
import logging
import socket
from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any

from vk import __version__
from vk.daemon import finalizers
from vk.daemon.provider import Provider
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
from vk.kube.resources import SERVICES
from vk.kubelet.activity import Activity
from vk.kubelet.auth import DelegatedAuth
from vk.kubelet.handler import Handler
from vk.kubelet.port import Port
from vk.kubelet.server import Server
from vk.kubelet.streams import Streams
from vk.kubelet.upstream import Upstream
from vk.kubelet.usage import Usage
from vk.logs import FaultLog, coded
from vk.node import address, objects
from vk.node.grants import Grants
from vk.node.lease import REQUEST_TIMEOUT, Lease, describe_consumer_error, replica_name
from vk.node.registration import Registration
from vk.node.version import Version
from vk.peering.conditions import Conditions, Type
from vk.peering.join import KNOWN_AS_ANNOTATION
from vk.peering.live import LiveOptions
from vk.peering.names import PEERING_LABEL, Peering
from vk.peering.release import Release
from vk.peering.remote import RemoteSource
from vk.runtime import footprint, process, serving
from vk.runtime.serving import wait_at_most
from vk.supervisors.discovery import Servers
from vk.supervisors.reconnect import TunnelConfig
from vk.supervisors.saved import load_servers, save_servers
from vk.supervisors.tunnels import Tunnels
from vk.webhook.reviews import Reviews
from vk.webhook.server import Webhook

if TYPE_CHECKING:
    from vk.daemon.siblings import Siblings

log = logging.getLogger(__name__)

# The Node waits this long for its tunnels, so that logs normally work once it is Ready.
STARTUP_SECONDS = 10.0
# The Node waits this long for the list of servers and the provider's capacity, so that its first
# write is normally complete. The wait is short because pods need neither.
LIST_SECONDS = 4.0
# A replica waits this long for a stored credential. With none it leads at once, to get one.
CREDENTIAL_SECONDS = 1.0
QUIET_SECONDS = 8.0  # How long a stopping replica waits for open requests to end.
ADDRESS_INTERVAL = 5.0
APPROVER_WAIT = 900.0  # The wait for an external approver is long, as each retry leaves a CSR.


Task = Coroutine[Any, Any, None]


@dataclasses.dataclass(frozen=True)
class _Setup:
    """What differs between the chart's pods and a `vk run`."""

    live: LiveOptions
    store: Store
    source: RemoteSource
    listener: socket.socket
    release: Release | None
    conditions: Conditions
    also: Callable[[Api, Peering], Task] | None
    siblings: "Siblings | None"


async def run(
    name: str,
    live: LiveOptions,
    store: Store,
    source: RemoteSource,
    listener: socket.socket,
    monitor: socket.socket | None,
    *,
    release: Release | None = None,
    conditions: Conditions | None = None,
    also: Callable[[Api, Peering], Task] | None = None,
    siblings: "Siblings | None" = None,
) -> None:
    """Run the virtual node until SIGTERM or Ctrl-C.

    `release` is that of the chart's pods. The leader runs `also` with its client for the provider.
    With a private provider, `siblings` says when to leave the Lease and tunnels to another replica.
    Raises VkError, perhaps inside an ExceptionGroup, if the node cannot go on.
    """
    process.allow_many_files()
    stop = process.stop_signal()
    conditions = release.conditions if release else conditions or Conditions()
    setup = _Setup(live, store, source, listener, release, conditions, also, siblings)
    daemon: _Daemon | None = None

    async def serve() -> None:
        """Wait until the node is enrolled, then run the daemon with the node's credentials."""
        nonlocal daemon
        enrolled, options = await state.wait_for(store, name), live.options
        access = enrolled.access()
        if options.dial_from == "consumer":  # Otherwise that address is the agent's.
            access.server = options.server or access.server
        peering = Peering(
            name,
            enrolled.record.consumer_id,
            live.namespaces,
            options.volumes,
            options.guest,
            installed=isinstance(store, SecretStore),
        )
        async with Api(access) as consumer:
            daemon = _Daemon(setup, peering, consumer)
            await daemon.run()

    routes = siblings.routes() if siblings else {}
    async with (
        serving.monitoring(monitor, lambda: daemon is not None and daemon.ready(), routes),
        asyncio.TaskGroup() as group,
    ):
        running = group.create_task(serve())
        await stop.wait()
        log.info("stopping; offloaded pods keep running")
        if daemon:
            await daemon.hand_over()
        running.cancel()


class _Daemon:
    """One replica of a virtual node, from the moment that it has the node's keys."""

    def __init__(self, setup: _Setup, peering: Peering, consumer: Api) -> None:
        self._setup = setup
        self._options = setup.live.options  # Those that only a restart changes.
        self._peering = peering
        self._store = setup.store
        self._consumer = consumer
        self._port: int = setup.listener.getsockname()[1]
        self._replica = replica_name(self._port)
        self._registration = Registration(consumer, peering.name)
        self._consumer_version = Version(consumer)
        self._activity = Activity()
        release = setup.release
        self._reviews = Reviews(peering.name, consumer, setup.live)
        self._webhook = Webhook(release, self._reviews) if release else None
        self._shared_port = Port(setup.listener, self._webhook)
        self._service = release.cache(SERVICES, f"vk-{peering.name}") if release else None
        self._last_service_ip = self._options.service_ip
        gateways = release.namespace if release and self._options.network else None
        self._grants = Grants(
            consumer,
            peering.name,
            setup.live,
            setup.conditions,
            gateways,
            installed=peering.installed,
        )
        self._provider: Provider | None = None
        self._joined = asyncio.Event()  # Set once `_provider` is.
        self._addressed = asyncio.Event()  # Set once the node has its address and identity.
        self._serving = asyncio.Event()  # Set once the kubelet API is up and each server was tried.
        self._started = asyncio.Event()  # Set once the Node may say what the provider offers.
        self._tunnels: Tunnels | None = None
        self._lease_task: asyncio.Task[None] | None = None
        self._tunnels_task: asyncio.Task[None] | None = None

    async def run(self) -> None:
        """Start each part as soon as what it needs is there, and run them until cancelled."""
        async with asyncio.TaskGroup() as group:
            start = group.create_task
            for part in (self._setup.source, self._shared_port, self._webhook, self._service):
                if part is not None:
                    start(part.run())
            if self._setup.release and self._options.pod_ips:
                start(self._setup.release.follow_blocks())
            start(footprint.return_free_memory())
            # Each labelled namespace opens and closes its own watches.
            start(self._setup.live.while_dynamic(footprint.collect_garbage))
            self._servers = Servers(self._consumer, await load_servers(self._store))
            version = self._consumer_version.current = await self._reach_consumer()
            self._distro = self._options.distro or cluster.distro_of(version)
            started = f"vk {__version__}: node {self._peering.name} of a {self._distro} consumer"
            log.info(started, extra=coded(Code(Reason.CONNECTED, "consumer")))
            start(save_servers(self._servers, self._store))
            start(self._servers.run())
            start(self._registration.cache.run())
            await self._registration.cache.synced.wait()
            objects.check_ours(self._registration.node)
            start(self._consumer_version.run())
            start(self._join())
            for listed in (self._servers, self._service):
                if listed is not None:
                    await wait_at_most(LIST_SECONDS, listed.synced)
            self._ip = self._choose_address()
            self._identity = self._new_identity()
            self._addressed.set()
            start(self._identity.run())
            start(self._poll_address())
            await wait_at_most(CREDENTIAL_SECONDS, self._joined)
            if self._joined.is_set():
                await self._started.wait()
            lease = Lease(
                self._consumer,
                self._peering.name,
                self._replica,
                lambda: self._registration.node,
                repair_hint(self._peering.name, self._store),
            )
            self._lease_task = start(self._unless_standing_back(lambda: lease.run(self._lead)))

    def _unless_standing_back(self, work: Callable[[], Task]) -> Task:
        """Run `work`, but with a private provider not while a sibling is better placed for it."""
        siblings = self._setup.siblings
        return siblings.unless_standing_back(work) if siblings else work()

    async def _join(self) -> None:
        """Wait for a credential, and then run the parts that need the provider."""
        setup, remote = self._setup, await self._setup.source.wait()
        if setup.siblings:  # In the other direction, vk checks this before it joins.
            await self._wait_while_foreign(f"{remote.name}/{remote.id}")
        peering = dataclasses.replace(
            self._peering, known_as=(remote.name, remote.id), remote_namespace=remote.namespace
        )
        async with Api(remote.access) as api, asyncio.TaskGroup() as group:
            self._provider = provider = Provider(
                remote,
                api,
                self._consumer,
                peering,
                setup.live,
                setup.conditions,
                lambda: self._registration.node,
                setup.release,
            )
            self._reviews.joined(provider, provider.pods.is_on_node)
            self._joined.set()
            group.create_task(provider.watch())
            counted = group.create_task(wait_at_most(LIST_SECONDS, provider.capacity.synced))
            await self._addressed.wait()
            group.create_task(self._serve(provider))
            await wait_at_most(STARTUP_SECONDS, self._serving)
            await counted
            self._started.set()

    async def _wait_while_foreign(self, offered: str) -> None:
        """Wait while the Node's pods have copies under another NAME/ID. They would seem lost."""
        while (was := self._registration.annotations.get(KNOWN_AS_ANNOTATION, offered)) != offered:
            self._setup.conditions.failed(
                Type.CREDENTIAL,
                "OtherPeering",
                f"the provider has joined as {offered}, but this node's pods are there as {was}",
                f"Have its admin invite the guest {was.partition('/')[0]} again, or run "
                f"`vk unpeer {self._peering.name}` and start anew.",
            )
            await asyncio.sleep(ADDRESS_INTERVAL)
        self._setup.conditions.remove(Type.CREDENTIAL)

    def ready(self) -> bool:
        """Whether this replica can take over from another.

        In the chart's pods that never depends on the provider, or an outage there would take the
        webhook away. An outage after startup makes no replica unready, as it would affect them all.
        """
        if self._webhook:
            return self._lease_task is not None and self._webhook.ready.is_set()
        cluster_id = self._provider.health.cluster_id if self._provider else None
        try:
            objects.check_ours(self._registration.node, cluster_id)
        except VkError:
            return False
        return self._serving.is_set() and cluster_id is not None

    async def hand_over(self) -> None:
        """Give up the Lease, then go on serving until a moment when no request would be cut."""
        if self._lease_task:
            self._lease_task.cancel()
            await asyncio.wait([self._lease_task])
        if self._serving.is_set() or self._webhook:
            await asyncio.sleep(self._options.linger)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(QUIET_SECONDS):
                    await self._activity.wind_down()
        if self._tunnels_task:
            self._tunnels_task.cancel()  # Close the tunnels before another request arrives.
            await asyncio.wait([self._tunnels_task])
        if self._peering.installed:
            joined = self._provider
            api, peering = (joined.api, joined.peering) if joined else (None, self._peering)
            await finalizers.strip_if_uninstalled(self._consumer, api, peering)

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
        """Return the Node's IP, or None if it gets none or cannot until the servers are listed."""
        options = self._options
        servers = self._servers.urls or [self._consumer.server]
        try:
            return address.choose(self._distro, options.node_ip, self._service_ip(), servers)
        except VkError:
            if self._servers.urls:
                raise
            return None  # It is chosen again once the servers are listed.

    def _service_ip(self) -> str | None:
        """Return the ClusterIP that leads to vk. The last one stays while its Service is gone."""
        for service in self._service.values() if self._service is not None else ():
            self._last_service_ip = service["spec"]["clusterIP"]
        return self._last_service_ip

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

    async def _serve(self, provider: Provider) -> None:
        """Run the kubelet API and, on k3s and RKE2, the tunnels."""
        # A tunnel opened without a serving certificate would receive requests that must fail.
        await self._identity.can_serve.wait()
        options, upstream = self._options, Upstream(provider.api.access)
        handler = Handler(
            DelegatedAuth(self._consumer, self._peering.name),
            Streams(provider.pods, upstream),
            Usage(provider.peering, provider.pods, provider.api),
            self._activity,
        )
        server = Server(
            self._shared_port,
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
                self._tunnels = tunnels = Tunnels(config, self._servers, options.supervisors)
                self._tunnels_task = group.create_task(self._unless_standing_back(tunnels.run))
                await tunnels.settled.wait()
            self._serving.set()

    async def _lead(self) -> None:
        """Run all that writes to the clusters. Only the holder of the Lease runs this."""
        setup = self._setup
        reporter = Reporter(
            replica=self._replica,
            distro=self._distro,
            port=self._port,
            live=setup.live,
            conditions=setup.conditions,
            ip=lambda: self._ip,
            tunnels=lambda: self._tunnels.states() if self._tunnels else [],
            provider=lambda: self._provider if self._started.is_set() else None,
            servers=self._servers,
            registration=self._registration,
            identity=self._identity,
            consumer_version=self._consumer_version,
        )
        async with asyncio.TaskGroup() as group:
            start = group.create_task
            start(self._registration.run(reporter.desired_node))
            start(setup.source.lead())
            start(self._grants.run())
            if self._webhook:
                start(self._webhook.lead())
            await self._started.wait()
            assert self._provider
            provider = self._provider
            await self._registration.confirmed(lambda: provider.health.cluster_id)
            if setup.release and self._options.network:
                from vk.gateway.keys import LinkKeys  # Only here, to save memory.

                start(LinkKeys(setup.release, provider.api, provider.remote).run())
            if setup.also:
                start(setup.also(provider.api, provider.peering))
            start(provider.labelled.run())
            await provider.pods.reconcile()
