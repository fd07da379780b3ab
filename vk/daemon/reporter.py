"""Builds the desired state of the Node, with its report, from the state of the daemon's parts."""

from collections.abc import Callable
from dataclasses import dataclass

import msgspec
from msgspec import UNSET, UnsetType

from vk import __version__
from vk.identity.renewal import Identity
from vk.kube import cache
from vk.kube.resources import timestamp
from vk.node import objects
from vk.node.capacity import Capacity, exhausted, with_allocatable
from vk.node.provider import ProviderHealth
from vk.node.registration import Registration
from vk.node.version import Version
from vk.peering.config import Options, to_flags
from vk.peering.names import UNPEERING_ANNOTATION, Peering
from vk.peering.report import (
    CapacityState,
    Certificates,
    DaemonReport,
    ProviderState,
    TunnelState,
    VolumeState,
)
from vk.pods import Pods
from vk.supervisors.discovery import Servers

MAX_STALE = 10  # Every namespace can have stale caches, and an annotation must stay small.
MAX_LEFT_OVER = MAX_RUNNING = 50  # For the same reason.


@dataclass(frozen=True, kw_only=True)
class Reporter:
    peering: Peering
    replica: str
    distro: str
    port: int
    options: Options
    ip: Callable[[], str | None]
    tunnels: Callable[[], list[TunnelState]]
    servers: Servers
    registration: Registration
    identity: Identity
    health: ProviderHealth
    capacity: Capacity
    pods: Pods
    consumer_version: Version
    provider_version: Version

    def desired_node(self) -> objects.DesiredNode:
        tunnels = self.tunnels()
        capacity_state: CapacityState | UnsetType = UNSET
        capacity = self.capacity.status() if self.health.cluster_id else None
        if capacity:
            allocatable = capacity["allocatable"]
            capacity_state = CapacityState(
                self.capacity.synced.is_set(),
                exhausted(allocatable),
                capacity["underQuota"] or UNSET,
            )
            # Placeholders use nothing in the provider, but the consumer's scheduler counts them.
            capacity = with_allocatable(capacity, self.pods.allocatable(allocatable))
        return objects.DesiredNode(
            self.ip(),
            self.port,
            self.health.cluster_id,
            self.provider_version.current,
            capacity,
            self._conditions(tunnels),
            msgspec.to_builtins(self._report(tunnels, capacity_state)),
            self.consumer_version.current,
            self.options.node_labels,
            self.pods.has_work,
        )

    def _conditions(self, tunnels: list[TunnelState]) -> list[objects.Condition]:
        health = self.health
        ready = objects.readiness(self.registration.node, health.outage, bool(health.cluster_id))
        if not self.identity.can_serve.is_set():
            why = "logs and exec fail until the serving certificate is approved"
            return [*ready, objects.Condition(objects.TUNNELS_READY, False, "NoCertificate", why)]
        missing = {each.server: each.error for each in tunnels if not each.connected}
        return [*ready, objects.tunnel_condition(missing, len(tunnels))]

    def _report(
        self, tunnels: list[TunnelState], capacity: CapacityState | UnsetType
    ) -> DaemonReport:
        error = self.health.error
        client, serving = self.identity.client.current, self.identity.serving.current
        # While the provider is failing its caches lag too, and the report already says why.
        stale = cache.stale("consumer" if error else None)
        unpeering = UNPEERING_ANNOTATION in self.registration.annotations
        left, running = self.pods.left_over_claims, self.pods.still_running
        return DaemonReport(
            version=__version__,
            replica=self.replica,
            distro=self.distro,
            namespaces=dict(self.peering.namespaces),
            servers=len(self.servers.urls),
            tunnels=tunnels,
            provider=ProviderState(
                reachable=bool(self.health.cluster_id) and error is None,
                error=str(error) if error else None,
                version=self.provider_version.current or None,
                reason=error.code.reason if error else UNSET,
            ),
            certificates=Certificates(
                timestamp(client.expires) if client else None,
                timestamp(serving.expires) if serving else None,
            ),
            stale=stale[:MAX_STALE] or UNSET,
            finalizers=self.pods.finalizers_remain if unpeering else UNSET,
            running=UNSET if running is None else running[:MAX_RUNNING],
            capacity=capacity,
            volumes=UNSET if left is None else VolumeState(left[:MAX_LEFT_OVER], len(left)),
            options=list(to_flags(self.options).values()),
        )
