"""What `vk status` shows. Scripts read these fields, so none may change. Pure functions."""

from collections import Counter

import msgspec

from vk.copies.marks import OFFLOADED
from vk.diagnose import allocation, scheduling
from vk.diagnose.findings import Finding, Kind, Result, add_flags
from vk.diagnose.network import NetworkStatus, check, summarize
from vk.diagnose.snapshot import Snapshot, VirtualNode
from vk.kube.resources import Json
from vk.kube.status import condition, deleting, finished
from vk.peering.report import Certificates, DaemonReport, RelayReport, TunnelState, VolumeState

NAMED_CACHES = 3


class PodCounts(msgspec.Struct, frozen=True):
    running: int
    total: int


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
    run_on: str | None  # None unless the chart runs vk.
    capacity: dict[str, allocation.Allocation]
    network: NetworkStatus | None = None
    volumes: VolumeState | None = None  # With --volumes.


def describe(snapshot: Snapshot) -> list[PeeringStatus]:
    return [_describe(snapshot, virtual) for virtual in snapshot.virtual_nodes]


def _describe(snapshot: Snapshot, virtual: VirtualNode) -> PeeringStatus:
    phases = [pod["status"].get("phase") for pod in virtual.workloads]
    daemon = virtual.report if isinstance(virtual.report, DaemonReport) else None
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
        problems=[
            *_path_problems(snapshot, virtual),
            *_network_problems(virtual),
            *map(str, pod_problems(virtual)),
        ],
        version=daemon.version or None if daemon else None,
        namespaces=daemon.namespaces if daemon else None,
        options=daemon.options if daemon and daemon.options is not msgspec.UNSET else None,
        run_on=virtual.run_on,
        capacity=allocation.by_resource(virtual.node, virtual.pods),
        network=summarize(virtual.gateways) if virtual.gateways else None,
        volumes=daemon.volumes or None if daemon else None,
    )


def held_for(pod: Json) -> str | None:
    """Return the reason why vk or the provider keeps the pod from starting, or None."""
    if finished(pod) or deleting(pod):
        return None
    if (offloaded := condition(pod, OFFLOADED)).get("status") == "False":
        return str(offloaded.get("reason") or "Unknown")
    return "Unschedulable" if pod["status"].get("reason") == "Unschedulable" else None


def pod_problems(virtual: VirtualNode) -> list[Finding]:
    """What keeps a peering from running pods, though its logs may work."""
    if not isinstance(virtual.report, DaemonReport) or virtual.node is None:
        return []
    found = [*scheduling.obstacles(virtual.node, virtual.runtime_class), *virtual.webhook_problems]
    if virtual.live and (stale := virtual.report.stale):
        found.append(_stale(stale))
    return found


def warnings(virtual: VirtualNode) -> list[Finding]:
    """Faults that do not keep the peering from running pods."""
    capacity = virtual.report.capacity if isinstance(virtual.report, DaemonReport) else None
    if not virtual.live or not capacity or capacity.counted:
        return []
    offer = add_flags(virtual.name, virtual.run_on, "--cpu 8 --memory 32Gi --pods 110", "capacity")
    return [
        Finding(
            "capacity",
            "vk has not listed the provider's nodes and pods, so the room it offers is a guess",
            "If this lasts, vk's log says why. Let it list and watch both across the provider, "
            f"or state the room yourself. {offer}.",
        )
    ]


def _stale(caches: list[str]) -> Finding:
    more = " and others" * (len(caches) > NAMED_CACHES)
    return Finding(
        "cache",
        f"vk's cache of {', '.join(caches[:NAMED_CACHES])}{more} is stale, so it misses changes",
        "vk keeps listing them again. If this lasts, its log says why: check its rights, and "
        "that the API server is well.",
    )


def too_few_tunnels(snapshot: Snapshot, virtual: VirtualNode) -> str | None:
    """Return a message if vk knows fewer servers than the consumer has, as with --supervisor."""
    known = len(snapshot.tunnels(virtual))
    if 0 < known < len(snapshot.servers):
        return f"it knows {known} of the consumer's {len(snapshot.servers)} servers"
    return None


def _network_problems(virtual: VirtualNode) -> list[str]:
    hops = check(virtual.name, virtual.gateways) if virtual.gateways else []
    return [hop.detail for hop in hops if hop.result is Result.BROKEN]


def _path_problems(snapshot: Snapshot, virtual: VirtualNode) -> list[str]:
    """What keeps logs and exec from working."""
    if unserved := snapshot.why_unserved(virtual):
        return [unserved]
    ready = condition(virtual.node, "Ready")
    found = [
        virtual.provider.error,
        ready.get("message") if ready.get("status") != "True" else None,
    ]
    if isinstance(virtual.report, RelayReport):
        found += [virtual.report.certificate_error, virtual.report.kubelet_error]
    found.append(too_few_tunnels(snapshot, virtual))
    if missing := [each.server for each in snapshot.tunnels(virtual) if not each.connected]:
        found.append(f"no tunnel to {', '.join(missing)}")
    return list(dict.fromkeys(filter(None, found)))
