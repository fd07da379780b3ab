"""What `vk version` shows. Scripts read these fields, so none may change. Pure functions."""

import msgspec

from vk.diagnose.findings import Kind
from vk.diagnose.snapshot import Snapshot, VirtualNode
from vk.peering.report import DaemonReport


class Versions(msgspec.Struct, frozen=True):
    name: str
    kind: Kind
    running: bool  # If not, the versions are those that were last reported.
    consumer: str | None  # Of vk's leading replica, or of the Liqo hook.
    provider: str | None  # Of the agent. `vk run` and the hook have none.


def describe(snapshot: Snapshot) -> list[Versions]:
    """Return the versions that each virtual node of the snapshot has reported."""
    return [_describe(snapshot, virtual) for virtual in snapshot.virtual_nodes]


def _describe(snapshot: Snapshot, virtual: VirtualNode) -> Versions:
    if isinstance(report := virtual.report, DaemonReport):
        consumer, provider = report.version, report.agent_version
    else:
        serving = (hook for hook in snapshot.hooks if hook.lease is virtual.lease)
        consumer, provider = next((hook.report.version for hook in serving), ""), ""
    return Versions(virtual.name, virtual.kind, virtual.live, consumer or None, provider or None)
