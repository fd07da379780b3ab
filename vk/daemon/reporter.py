"""Builds the desired state of the Node, with its report, from the state of the daemon's parts."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec
from msgspec import UNSET

from vk import __version__
from vk.daemon.provider import Provider
from vk.identity.renewal import Identity
from vk.kube import cache
from vk.kube.resources import timestamp
from vk.node import objects
from vk.node.capacity import exhausted, with_allocatable
from vk.node.provider import GRACE
from vk.node.registration import Registration
from vk.node.version import Version
from vk.peering.conditions import Conditions
from vk.peering.config import to_flags
from vk.peering.dynamic import Listing
from vk.peering.live import LiveOptions
from vk.peering.report import (
    CapacityState,
    Certificates,
    DaemonReport,
    ProviderState,
    RemoteRelease,
    TunnelState,
    VolumeState,
)
from vk.supervisors.discovery import Servers

MAX_STALE = 10  # Every namespace can have stale caches, and an annotation must stay small.
MAX_LEFT_OVER = MAX_RUNNING = 50  # For the same reason.
MAX_LABELLED = 100


@dataclass(frozen=True, kw_only=True)
class Reporter:
    """The parts of the daemon whose state goes on the Node."""

    replica: str
    distro: str
    port: int
    live: LiveOptions
    conditions: Conditions
    ip: Callable[[], str | None]
    tunnels: Callable[[], list[TunnelState]]
    provider: Callable[[], Provider | None]  # None until vk has joined it.
    servers: Servers
    registration: Registration
    identity: Identity
    consumer_version: Version
    began: float = field(default_factory=time.monotonic)

    def desired_node(self) -> objects.DesiredNode:
        tunnels, provider = self.tunnels(), self.provider()
        report = self._report(tunnels, provider)
        cluster_id, capacity = provider.health.cluster_id if provider else None, None
        if provider and cluster_id:
            capacity = provider.capacity.status()
            allocatable = capacity["allocatable"]
            state = CapacityState(
                provider.capacity.synced.is_set(),
                exhausted(allocatable),
                capacity["underQuota"] or UNSET,
            )
            report = msgspec.structs.replace(report, capacity=state)
            # Placeholders use nothing in the provider, but the consumer's scheduler counts them.
            capacity = with_allocatable(capacity, provider.pods.allocatable(allocatable))
        ready = objects.readiness(self.registration.node, self._outage(provider), bool(cluster_id))
        return objects.DesiredNode(
            self.ip(),
            self.port,
            cluster_id,
            provider.version.current if provider else "",
            capacity,
            [*ready, *self._tunnel_condition(tunnels, provider)],
            msgspec.to_builtins(report),
            self.consumer_version.current,
            self.live.options.node_labels,
            provider.pods.has_work if provider else None,
            f"{provider.remote.name}/{provider.remote.id}" if provider and cluster_id else None,
        )

    def _outage(self, provider: Provider | None) -> tuple[str, str] | None:
        """Return the reason and message for NotReady, or None if there is no cause for that."""
        if provider:
            return provider.health.outage
        if time.monotonic() - self.began > GRACE:
            return "NotJoined", "vk has no way to the provider yet. `vk status` says why"
        return None

    def _tunnel_condition(
        self, tunnels: list[TunnelState], provider: Provider | None
    ) -> list[objects.Condition]:
        if not self.identity.can_serve.is_set():
            why = "logs and exec fail until the serving certificate is approved"
            return [objects.Condition(objects.TUNNELS_READY, False, "NoCertificate", why)]
        if not provider:
            why = "logs and exec fail until vk has joined the provider"
            return [objects.Condition(objects.TUNNELS_READY, False, "NotJoined", why)]
        missing = {each.server: each.error for each in tunnels if not each.connected}
        return [objects.tunnel_condition(missing, len(tunnels))]

    def _report(self, tunnels: list[TunnelState], provider: Provider | None) -> DaemonReport:
        """Build the report that vk puts on the Node for `vk status` and `vk doctor`."""
        client, serving = self.identity.client.current, self.identity.serving.current
        error = provider.health.error if provider else None
        report = DaemonReport(
            version=__version__,
            replica=self.replica,
            distro=self.distro,
            namespaces=dict(self.live.named),
            servers=len(self.servers.urls),
            tunnels=tunnels,
            provider=ProviderState(
                reachable=bool(provider and provider.health.cluster_id) and error is None,
                error=str(error) if error else None,
                version=(provider.version.current or None) if provider else None,
                reason=error.code.reason if error else UNSET,
            ),
            certificates=Certificates(
                timestamp(client.expires) if client else None,
                timestamp(serving.expires) if serving else None,
            ),
            # While the provider is failing its caches lag too, and the report already says why.
            stale=cache.stale("consumer" if error else None)[:MAX_STALE] or UNSET,
            options=list(to_flags(self.live.options).values()),
            observed=self.live.version or UNSET,
            conditions=self.conditions.all(),
        )
        if self.live.options.dynamic_namespaces:
            listing = self.live.counterparts
            noted_first = sorted(listing.counterparts, key=lambda each: not each.note)
            shown = Listing(listing.limit, tuple(noted_first[:MAX_LABELLED]))
            report = msgspec.structs.replace(
                report, labelled=shown, labelled_total=len(noted_first)
            )
        if not provider:
            return report
        left, running = provider.pods.left_over_claims, provider.pods.still_running
        return msgspec.structs.replace(
            report,
            remote=RemoteRelease(
                provider.remote.name, provider.remote.id, provider.remote.namespace
            ),
            agent_version=(provider.agent and provider.agent.version) or UNSET,
            running=UNSET if running is None else running[:MAX_RUNNING],
            volumes=UNSET if left is None else VolumeState(left[:MAX_LEFT_OVER], len(left)),
        )
