"""What `vk status` shows. Scripts read these fields, so none may change. Pure functions."""

from collections import Counter

import msgspec

from vk.copies.marks import OFFLOADED
from vk.diagnose import allocation, conditions
from vk.diagnose.findings import Kind
from vk.diagnose.network import NetworkStatus, summarize
from vk.diagnose.snapshot import Snapshot, VirtualNode
from vk.kube.resources import Json
from vk.kube.status import condition, deleting, finished
from vk.peering import config
from vk.peering.conditions import Condition
from vk.peering.dynamic import Counterpart
from vk.peering.report import Certificates, DaemonReport, TunnelState, VolumeState


class PodCounts(msgspec.Struct, frozen=True):
    running: int
    total: int


class LabelledStatus(msgspec.Struct, frozen=True):
    limit: int  # The lower of the two clusters' --dynamic-namespaces.
    total: int  # With those that wait, and those whose counterpart has yet to go.
    namespaces: tuple[Counterpart, ...]  # Only the first hundred.


class PeeringStatus(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    name: str
    kind: Kind
    ready: bool
    tunnels: list[TunnelState]
    provider_reachable: bool | None
    provider_version: str | None
    pods: PodCounts
    held: dict[str, int]  # How many pods are waiting, by reason.
    certificates: Certificates
    problems: list[str]
    # The next three are None for a Liqo node, and `options` also if vk has reported none.
    version: str | None
    namespaces: dict[str, str] | None  # The consumer's to the provider's.
    options: list[str] | None  # The flags that differ from their defaults.
    run_on: str | None  # "consumer" if the chart runs vk.
    capacity: dict[str, allocation.Allocation]
    network: NetworkStatus | None = None
    volumes: VolumeState | None = None  # With --volumes.
    conditions: list[Condition] = []
    labelled: LabelledStatus | None = None  # With --dynamic-namespaces.


def describe(snapshot: Snapshot) -> list[PeeringStatus]:
    """Return what `vk status` shows for each virtual node of the snapshot."""
    return [_describe(snapshot, virtual) for virtual in snapshot.virtual_nodes]


def _describe(snapshot: Snapshot, virtual: VirtualNode) -> PeeringStatus:
    phases = [pod["status"].get("phase") for pod in virtual.workloads]
    daemon = virtual.report if isinstance(virtual.report, DaemonReport) else None
    found = conditions.of_node(snapshot, virtual)
    labelled = None
    if daemon and (listing := daemon.labelled):
        labelled = LabelledStatus(listing.limit, daemon.labelled_total or 0, listing.counterparts)
    return PeeringStatus(
        name=virtual.name,
        kind=virtual.kind,
        ready=condition(virtual.node, "Ready").get("status") == "True",
        tunnels=snapshot.tunnels(virtual),
        provider_reachable=virtual.provider.reachable if virtual.live else None,
        provider_version=virtual.provider.version,
        pods=PodCounts(phases.count("Running"), len(phases)),
        held=dict(sorted(Counter(filter(None, map(held_for, virtual.workloads))).items())),
        certificates=virtual.report.certificates,
        problems=list(dict.fromkeys(_problem(each) for each in found if not each.ok)),
        version=daemon.version or None if daemon else None,
        namespaces=daemon.offloaded() if daemon else None,
        labelled=labelled,
        options=daemon.options if daemon and daemon.options is not msgspec.UNSET else None,
        run_on="consumer" if virtual.installed else None,
        capacity=allocation.by_resource(virtual.node, virtual.pods),
        conditions=found,
        network=summarize(virtual.gateways) if virtual.gateways else None,
        volumes=daemon.volumes or None if daemon else None,
    )


def flags(virtual: VirtualNode) -> list[str] | None:
    """Return the flags that give `vk peer`, or else `vk run`, the peering's options and namespaces.

    None if vk has reported no options. What only the chart's values can set is left out.
    """
    report = virtual.report
    if not isinstance(report, DaemonReport) or report.options is msgspec.UNSET:
        return None
    run_only = {each.flag for each in config.DECLARED.values() if each.run_only}
    refused = run_only if virtual.installed else set()
    offload = [f"--offload={local}={remote}" for local, remote in report.namespaces.items()]
    return [*offload, *(flag for flag in report.options if flag.partition("=")[0] not in refused)]


def held_for(pod: Json) -> str | None:
    """Return the reason why vk or the provider keeps the pod from starting, or None."""
    if finished(pod) or deleting(pod):
        return None
    if (offloaded := condition(pod, OFFLOADED)).get("status") == "False":
        return str(offloaded.get("reason") or "Unknown")
    return "Unschedulable" if pod["status"].get("reason") == "Unschedulable" else None


def _problem(failing: Condition) -> str:
    """Put a condition into words. The remedy is left to the doctor where that probes further."""
    return failing.message if failing.type in conditions.ON_THE_PATH else conditions.text(failing)
