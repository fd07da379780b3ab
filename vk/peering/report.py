"""What the daemon, the Liqo hook and the gateways tell the CLI and each other about themselves.

The daemon keeps its report in an annotation on its Node, and the hook in one on its Lease. Older
CLIs read them too, so fields may be added but never renamed or removed. Messages are for people
and may be reworded freely: programs decide by the `Reason`. A field that is UNSET is left out of
the JSON, and one that is None is written as null.
"""

import contextlib
import json
from datetime import datetime
from enum import StrEnum
from typing import TypeVar

import msgspec
from msgspec import UNSET, UnsetType

from vk.errors import Reason
from vk.kube.resources import Json
from vk.peering.conditions import Condition
from vk.peering.dynamic import Listing
from vk.peering.names import REPORT_ANNOTATION


class TunnelState(msgspec.Struct, frozen=True):
    server: str
    connected: bool
    error: str | None = None
    via: str | None = None  # The shared address, when the server's own cannot be reached.
    reason: Reason | UnsetType = UNSET


class ProviderState(msgspec.Struct, frozen=True):
    reachable: bool | None = None
    error: str | None = None
    version: str | None = None
    reason: Reason | UnsetType = UNSET


class Certificates(msgspec.Struct, frozen=True):
    """When each of the node's certificates expires, as an RFC 3339 time."""

    client: str | None = None
    serving: str | None = None

    def __post_init__(self) -> None:
        for time in (self.client, self.serving):
            if time is not None and datetime.fromisoformat(time).tzinfo is None:
                raise ValueError(f"the time {time} has no zone")


class CapacityState(msgspec.Struct, frozen=True, rename="camel"):
    counted: bool = True  # False until vk has listed the provider's nodes and pods.
    exhausted: list[str] = []  # Resources that the provider has none of.
    # Resources of which the provider's quotas leave less than its nodes do.
    under_quota: list[str] | UnsetType = UNSET


class LeftOver(StrEnum):
    """Why no pod can use a claim that vk made in the provider."""

    RETAINED = "Retained"  # Its volume has been released under the policy Retain.
    NO_VOLUME = "NoVolume"  # The consumer has no volume for it, as after a restore.
    NAMESPACE_NOT_OFFLOADED = "NamespaceNotOffloaded"


class LeftOverClaim(msgspec.Struct, frozen=True):
    claim: str  # NAMESPACE/NAME in the provider.
    reason: LeftOver


class VolumeState(msgspec.Struct, frozen=True, rename="camel"):
    left_over: list[LeftOverClaim] = []  # Only the first few.
    left_over_total: int = 0


class RemoteRelease(msgspec.Struct, frozen=True):
    """What the provider calls the peering, and where it has its release."""

    name: str
    id: str
    namespace: str | None = None


class DaemonReport(msgspec.Struct, frozen=True):
    version: str = ""
    replica: str = ""  # The writer's name as a holder of the Lease.
    distro: str = ""
    namespaces: dict[str, str] = {}  # Consumer namespace to provider namespace.
    servers: int = 0
    tunnels: list[TunnelState] = []
    provider: ProviderState = ProviderState()
    certificates: Certificates = Certificates()
    # Caches that are out of date, as their watch is failing.
    stale: list[str] | UnsetType = UNSET
    # During `vk unpeer --force`: the first few copies that may still run, if the provider answers.
    running: list[str] | UnsetType = UNSET
    capacity: CapacityState | UnsetType = UNSET
    volumes: VolumeState | UnsetType = UNSET
    # The flags that differ from their defaults.
    options: list[str] | UnsetType = UNSET
    # The version of the release's options that is in force. See `release.version_of`.
    observed: str | UnsetType = UNSET
    conditions: list[Condition] | UnsetType = UNSET
    remote: RemoteRelease | UnsetType = UNSET  # Once vk has joined the provider.
    # With --dynamic-namespaces: the labelled namespaces, which `namespaces` leaves out. Only the
    # first hundred, with the total beside them.
    labelled: Listing | UnsetType = UNSET
    labelled_total: int | UnsetType = UNSET
    agent_version: str | UnsetType = UNSET  # As the provider's agent last reported it.

    def offloaded(self) -> dict[str, str]:
        """Return `namespaces`, with those that a label offloads."""
        return (self.labelled.mapping() if self.labelled else {}) | self.namespaces


class AgentReport(msgspec.Struct, frozen=True):
    """What the agent keeps under the key `report` of the ConfigMap vk-NAME-status."""

    version: str = ""
    observed: str = ""  # As in DaemonReport. The conditions are about these options.
    conditions: list[Condition] = []
    namespaces: list[str] = []  # The provider's namespaces that its release maps.
    network: bool | None = None  # Whether its release has the gateways.


class RelayReport(msgspec.Struct, frozen=True, rename="camel"):
    """The hook's report on one node that it serves."""

    tunnels: list[TunnelState] = []
    certificates: Certificates = Certificates()
    certificate_error: str | None = None
    kubelet_error: str | None = None


class HookReport(msgspec.Struct, frozen=True):
    version: str = ""
    distro: str = ""
    nodes: dict[str, RelayReport] = {}
    refused: dict[str, str] = {}  # The Nodes that the hook does not serve, each with the reason.


class DnsSettings(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    """What the provider's gateway tells the daemon, as the `data` of the directory's ConfigMap."""

    domain: str  # The consumer's cluster domain.
    provider_domain: str
    consumer_nameserver: str  # The address of the consumer's own cluster DNS.
    init_image: str = ""  # The gateway's own image, if any pod in the provider can run it.
    architecture: str = ""  # Of the gateway's node, as the label kubernetes.io/arch has it.
    api_address: str = ""  # The ClusterIP in the provider that leads to the consumer's API.


class RouterStatus(msgspec.Struct, frozen=True):
    """The routers that one replica of a gateway serves."""

    nodes: list[str]
    routes: dict[str, str]  # Each network that those nodes have a route into, with one such node.


class GatewayStatus(msgspec.Struct, frozen=True, rename="camel"):
    """A gateway's answer at /status."""

    replica: str = ""
    linked: bool = False
    draining: bool = False  # The gateway is stopping, and should get no new connections.
    stale: bool = False  # The gateway's caches of its own cluster are out of date.
    peers: list[str] = []  # The replicas at the other end of its links.
    link_failure: str | None = None  # A `vk.link.Failure`.
    link_error: str | None = None
    write_error: str | None = None  # Why it cannot keep its slices or Services up to date.
    connections: int = 0
    routers: RouterStatus | UnsetType = UNSET  # With --pod-ips. Only its siblings are told.


class ProbeStep(msgspec.Struct, frozen=True):
    """One hop of a connection that a gateway has followed for `vk doctor`."""

    hop: str
    ok: bool | None  # None if the hop was not tried.
    detail: str


Report = TypeVar("Report", DaemonReport, HookReport)


def read_report(kind: type[Report], obj: Json | None) -> Report:
    """Return the report on a Node or a Lease. A field that is missing or damaged has its default.

    The fields are checked one by one, so that one damaged field does not hide the others.
    """
    try:
        fields = json.loads((obj or {})["metadata"]["annotations"][REPORT_ANNOTATION]).items()
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        return kind()
    intact = {}
    for name, value in fields:
        with contextlib.suppress(msgspec.ValidationError, UnicodeError):
            msgspec.convert({name: value}, kind)
            intact[name] = value
    return msgspec.convert(intact, kind)
