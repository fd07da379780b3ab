"""Builds the Node and its RuntimeClass. Asks no cluster."""

import copy
import dataclasses
import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from vk import __version__
from vk.errors import VkError
from vk.kube.resources import NODES, Json
from vk.kube.status import condition, deleting
from vk.peering import labels, rights
from vk.peering.join import KNOWN_AS_ANNOTATION
from vk.peering.names import (
    NODE_LABEL,
    NODE_LABELS_ANNOTATION,
    PROVIDER_ANNOTATION,
    REPORT_ANNOTATION,
    provider_id,
)
from vk.peering.placement import ARCH_LABEL, OS_LABEL

TUNNELS_READY = "TunnelsReady"
# On the Node while it has pods. Kubernetes deletes the pods of a Node that is gone for a minute.
NODE_FINALIZER = "vk/running-pods"
_OS_IMAGE = "vk virtual node"


@dataclass(frozen=True)
class Condition:
    type: str
    holds: bool
    reason: str
    message: str


@dataclass(frozen=True)
class DesiredNode:
    """What the Node should say. An unknown provider, version or capacity is left as it was."""

    ip: str | None
    port: int
    provider_id: str | None
    provider_version: str
    capacity: Json | None
    conditions: Sequence[Condition]
    report: Json
    consumer_version: str = ""
    labels: Mapping[str, str] = dataclasses.field(default_factory=dict)  # From --node-label.
    has_work: bool | None = None  # Whether any of its pods may be running in the provider.
    known_as: str | None = None  # The provider's NAME/ID for the peering.


@functools.cache
def runtime_class(name: str) -> Json:
    """Return the peering's RuntimeClass. All callers share the object, so none may change it."""
    return rights.consumer_file("runtime-class", name)[0]


def new_node(name: str) -> Json:
    """Build the Node to register. It has the taint, since a node may not add one later."""
    taint = {"key": NODE_LABEL, "value": name, "effect": "NoSchedule"}
    # Some cloud controllers delete a NotReady node, unless its ID is one they cannot parse.
    spec = {"providerID": provider_id(name), "taints": [taint]}
    return NODES.new({"name": name, "labels": labels.own(name)}, spec=spec)


def check_ours(node: Json | None, provider: str | None = None) -> None:
    """Raise VkError if `node` is not vk's, or belongs to a provider other than `provider`."""
    if node is None:
        return
    name = node["metadata"]["name"]
    if node.get("spec", {}).get("providerID") != provider_id(name):
        raise VkError(f"the name {name} belongs to another node of the consumer. Choose another.")
    known = (node["metadata"].get("annotations") or {}).get(PROVIDER_ANNOTATION)
    if provider and known and known != provider:
        raise VkError(
            f"the node {name} stands for another provider, where its pods may be running. "
            "Check --remote-kubeconfig and --remote-context, or choose another name. "
            f"If that provider is gone for good, run `vk unpeer {name} --force` first."
        )


def readiness(node: Json | None, outage: tuple[str, str] | None, known: bool) -> list[Condition]:
    """Return the Node's Ready condition, or an empty list to leave the condition as it is.

    `known` says whether the provider has answered yet. Tunnels do not count, since pods run without
    them and NotReady starts evictions.
    """
    if outage:
        return [Condition("Ready", False, *outage)]
    if known:
        return [Condition("Ready", True, "ProviderReady", "the provider answers")]
    if condition(node, "Ready").get("status", "Unknown") != "Unknown":
        return []  # vk has only restarted, so the condition stays as it is.
    return [Condition("Ready", False, "Starting", "waiting for the provider to answer")]


def tunnel_condition(missing: Mapping[str, str | None], total: int) -> Condition:
    """Return the TunnelsReady condition. `missing` has the cause for each server with no tunnel."""
    if not total:
        return Condition(TUNNELS_READY, True, "NotNeeded", "the API server dials this node itself")
    if not missing:
        return Condition(TUNNELS_READY, True, "Connected", f"{total} of {total} servers")
    causes = "; ".join(f"{server}: {cause}" for server, cause in missing.items())
    return Condition(TUNNELS_READY, False, "NoTunnel", f"logs and exec fail through {causes}")


def updated(node: Json, desired: DesiredNode, now: str) -> Json:
    """Return a copy of `node` with `desired` applied. It equals `node` if nothing has to change."""
    node = copy.deepcopy(node)
    metadata, status = node["metadata"], node.setdefault("status", {})
    name = metadata["name"]
    annotations = metadata.setdefault("annotations", {})
    earlier = annotations.pop(NODE_LABELS_ANNOTATION, "").split(",")
    metadata["labels"] = labels.replaced(metadata.get("labels") or {}, earlier, desired.labels)
    metadata["labels"] |= labels.own(name)
    if desired.labels:
        annotations[NODE_LABELS_ANNOTATION] = ",".join(sorted(desired.labels))
    annotations[REPORT_ANNOTATION] = json.dumps(desired.report, separators=(",", ":"))
    if desired.provider_id:
        annotations[PROVIDER_ANNOTATION] = desired.provider_id
    if desired.known_as:
        annotations[KNOWN_AS_ANNOTATION] = desired.known_as
    _set_finalizer(node, desired.has_work)
    internal = [{"type": "InternalIP", "address": desired.ip}] if desired.ip else []
    status["addresses"] = [*internal, {"type": "Hostname", "address": name}]
    status["daemonEndpoints"] = {"kubeletEndpoint": {"Port": desired.port}}
    info = status.setdefault("nodeInfo", {})
    info["containerRuntimeVersion"] = f"vk://{__version__}"
    if desired.consumer_version:
        # Upgrade controllers try to upgrade a node that is behind its own cluster.
        info["kubeletVersion"] = desired.consumer_version
    if desired.provider_version:
        info["osImage"] = f"{_OS_IMAGE} (provider {desired.provider_version})"
    info["osImage"] = info.get("osImage") or _OS_IMAGE
    if desired.capacity:
        _set_capacity(node, desired.capacity)
    conditions = {c["type"]: c for c in status.get("conditions") or []}
    for each in (*_PRESSURES, *desired.conditions):
        conditions[each.type] = _merged(conditions.get(each.type, {}), each, now)
    status["conditions"] = list(conditions.values())
    return node


def _set_finalizer(node: Json, has_work: bool | None) -> None:
    """Keep vk's finalizer on the Node while it has work, and remove it once the Node is deleted.

    A deletion thus waits for a running vk, which lets it through and registers the Node again.
    """
    present = node["metadata"].get("finalizers") or []
    held = NODE_FINALIZER in present
    wanted = not deleting(node) and (held if has_work is None else has_work)
    if wanted != held:
        others = [each for each in present if each != NODE_FINALIZER]
        node["metadata"]["finalizers"] = others + [NODE_FINALIZER] * wanted


def _set_capacity(node: Json, capacity: Json) -> None:
    status, node_labels = node["status"], node["metadata"]["labels"]
    for field in ("capacity", "allocatable"):
        kept = status.get(field) or {} if capacity.get("partial") else {}
        status[field] = kept | capacity[field]
    for field, label in (("architecture", ARCH_LABEL), ("operatingSystem", OS_LABEL)):
        if capacity[field]:
            status["nodeInfo"][field] = node_labels[label] = capacity[field]
            # The consumer copies these older labels over the newer ones when they differ.
            node_labels[f"beta.{label}"] = capacity[field]


_PRESSURES = [
    Condition(f"{what}Pressure", False, "LeftToProvider", "the provider's nodes handle their own")
    for what in ("Memory", "Disk", "PID")
]


def _merged(old: Json, condition: Condition, now: str) -> Json:
    """Return the stored condition `old` updated to `condition`, with new times only on a change."""
    new = {
        **old,
        "type": condition.type,
        "status": str(condition.holds),
        "reason": condition.reason,
        "message": condition.message,
    }
    if new != old:
        new["lastHeartbeatTime"] = now
    if new["status"] != old.get("status"):
        new["lastTransitionTime"] = now
    return new
