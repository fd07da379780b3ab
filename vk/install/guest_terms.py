"""What a guest may use beyond the defaults: --allow, as the chart's values under `invitation`.

These are pure functions. The chart's guest-*.yaml and vk/agent/guest_limits.py enforce the terms.
"""

import ipaddress
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec

from vk.agent.guest_limits import API_PORT
from vk.copies.references import containers
from vk.errors import VkError, listed
from vk.inputs import limits
from vk.install import guest_ranges
from vk.kube import quantity
from vk.kube.dial import join_host
from vk.kube.quantity import to_milli
from vk.kube.resources import Json
from vk.kube.status import finished
from vk.peering import placement
from vk.peering.layout import full_name, labels_of
from vk.peering.names import check_label
from vk.peering.terms import MAX_GRACE_PERIOD, Allow
from vk.reflect.volumes import objects

# The volumes that a node mounts from elsewhere. Pod Security decides about hostPath.
VOLUME_KINDS = (
    *("awsElasticBlockStore", "azureDisk", "azureFile", "cephfs", "cinder", "csi", "fc"),
    *("flexVolume", "gcePersistentDisk", "gitRepo", "glusterfs", "iscsi", "nfs"),
    *("portworxVolume", "rbd", "vsphereVolume"),
)
# Kubernetes' own admission plugins give pods a toleration of these.
_USUAL_TAINTS = [f"node.kubernetes.io/{e}" for e in ("not-ready", "unreachable", "memory-pressure")]
_SOURCE = "--allow"


def _toleration(text: str) -> str:
    if len(placement.parse_tolerations([text], _SOURCE)) != 1 or re.search(r"[\s,]", text):
        raise VkError(f"{_SOURCE} toleration={text!r} is not one taint. Give {_SOURCE} for each.")
    return text


def _name_of(kind: str) -> Callable[[str], object]:
    """Return a parser for the name of a class of this kind, such as RuntimeClass."""
    return lambda text: placement.parse_class(text, _SOURCE, kind)


def _priority_class(text: str) -> object:
    """Check the name of a PriorityClass for --allow. Raises VkError for a system- class."""
    if text.startswith("system-"):
        raise VkError(f"{text} would let a guest evict the provider's own system. Name another.")
    return _name_of("PriorityClass")(text)


def _qualified(text: str) -> str:
    """Return the text if it is a Kubernetes qualified name, or else raise VkError."""
    if not re.fullmatch(placement.QUALIFIED_NAME, text):
        raise VkError(f"{text!r} in {_SOURCE} is not a name. Write it like example.com/name.")
    return text


def _volume(text: str) -> str:
    if text not in VOLUME_KINDS:
        raise VkError(
            f"{_SOURCE} volume={text!r} is none of {', '.join(VOLUME_KINDS)}. "
            "Allow claims with --volumes, and hostPath with --pod-security."
        )
    return text


def _egress(text: str) -> Json:
    """Parse CIDR[:PORT] into an entry of `invitation.allow.egress`."""
    match = re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", text)
    if not match:
        return {"cidr": guest_ranges.parse_range(text, _SOURCE)}
    if not 0 < int(match[3]) < 2**16:
        raise VkError(f"{_SOURCE} egress={text} has no valid port. Give one from 1 to 65535.")
    return {"cidr": guest_ranges.parse_range(match[1] or match[2], _SOURCE), "port": int(match[3])}


def _grace_period(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,9}", text) or not 0 < int(text) <= MAX_GRACE_PERIOD:
        raise VkError(
            f"{_SOURCE} grace-period={text!r} is not a number of seconds from 1 to "
            f"{MAX_GRACE_PERIOD}. Write it like grace-period=7200."
        )
    return int(text)


def _size(text: str) -> str:
    if not re.fullmatch(r"[1-9][0-9]{0,5}[MGT]i?", text):
        raise VkError(
            f"{_SOURCE} ephemeral-storage={text!r} is not a size of up to six digits. "
            "Write it like 100Gi."
        )
    return text


class Grant(NamedTuple):
    """One KIND of --allow."""

    key: str  # Under `invitation.allow`.
    parse: Callable[[str], object]
    repeatable: bool = True


GRANTS = {
    "toleration": Grant("tolerations", _toleration),
    "priority-class": Grant("priorityClasses", _priority_class),
    "runtime-class": Grant("runtimeClasses", _name_of("RuntimeClass")),
    "storage-class": Grant("storageClasses", _name_of("StorageClass")),
    "volume": Grant("volumes", _volume),
    "egress": Grant("egress", _egress),
    "namespace": Grant("namespaces", lambda text: check_label(text, f"namespace for {_SOURCE}")),
    "scheduler": Grant("schedulers", _qualified),
    "finalizer": Grant("finalizers", _qualified),
    "grace-period": Grant("gracePeriodSeconds", _grace_period, repeatable=False),
    "ephemeral-storage": Grant("ephemeralStorage", _size, repeatable=False),
}


def defaults() -> Mapping[str, Any]:
    """Return the values under `invitation.allow` that hold without any --allow."""
    return dict(msgspec.to_builtins(Allow()))


def parse_allow(items: Collection[str]) -> Json:
    """Return the values under `invitation.allow` that KIND=VALUE items set. Raises VkError."""
    allow: Json = {}
    for item in dict.fromkeys(items):
        kind, _, text = item.partition("=")
        if kind not in GRANTS or not text:
            raise VkError(
                f"{_SOURCE} {item!r} is not KIND=VALUE. KIND is one of {', '.join(GRANTS)}."
            )
        key, parse, repeatable = GRANTS[kind]
        if repeatable:
            allow.setdefault(key, []).append(parse(text))
        elif allow.setdefault(key, parse(text)) != parse(text):
            raise VkError(f"{_SOURCE} gives {kind} both {allow[key]} and {text}. Keep one.")
    return allow


def parse_deny_egress(items: Collection[str]) -> list[str]:
    return list(dict.fromkeys(guest_ranges.parse_range(each, "--deny-egress") for each in items))


def as_flags(allow: Json) -> dict[str, str]:
    """Return the --allow flags that would set these values.

    The key of a single-valued kind leaves out the value, so that a new value shows as a change.
    """
    flags: dict[str, str] = {}
    for kind, grant in GRANTS.items():
        start = f"{_SOURCE}={kind}"
        if grant.repeatable:
            texts = [f"{start}={_as_text(each)}" for each in allow.get(grant.key, ())]
            flags |= {text: text for text in texts}
        elif grant.key in allow:
            flags[start] = f"{start}={allow[grant.key]}"
    return flags


def _as_text(value: str | Json) -> str:
    """Return a string as it is, and an egress rule as CIDR or CIDR:PORT."""
    if isinstance(value, str):
        return value
    return join_host(value["cidr"], value["port"]) if "port" in value else str(value["cidr"])


def with_ceilings(
    allow: Json, pods: Collection[Json], present: Json, providers_pods: Collection[Json] = ()
) -> Json:
    """Return `allow` with a grace period and a disk size that cover what the guest's pods state.

    The size also covers `providers_pods`, as a LimitRange binds every pod of its namespace.
    Neither goes above what is `present` in the terms, so asking for more never earns a guest more.
    """
    allow = {key: defaults()[key] for key in ("gracePeriodSeconds", "ephemeralStorage")} | allow
    specs = [pod["spec"] for pod in pods if not finished(pod)]
    grace = max((spec.get("terminationGracePeriodSeconds", 0) for spec in specs), default=0)
    grace = min(grace, present.get("gracePeriodSeconds", MAX_GRACE_PERIOD))
    sizes = [_disk_size(pod["spec"]) for pod in (*pods, *providers_pods) if not finished(pod)]
    size = min(max(sizes, default=0), to_milli(present.get("ephemeralStorage", "999999Ti")))
    if size > to_milli(allow["ephemeralStorage"]):
        allow["ephemeralStorage"] = quantity.from_milli(size, binary=True)
    return allow | {"gracePeriodSeconds": max(grace, allow["gracePeriodSeconds"])}


def _disk_size(spec: Json) -> int:
    """Return the most of the node's disk that a container, or the pod's emptyDirs together, state.

    A kubelet counts emptyDirs against the containers' limits, and evicts a pod that passes those.
    """
    of_containers = [
        to_milli(amounts.get("ephemeral-storage", "0"))
        for container in containers(spec)
        for name in ("requests", "limits")
        if (amounts := (container.get("resources") or {}).get(name))
    ]
    folders = [volume["emptyDir"] for volume in spec.get("volumes") or [] if "emptyDir" in volume]
    on_disk = sum(
        to_milli(each.get("sizeLimit", "0")) for each in folders if not each.get("medium")
    )
    return max([on_disk, *of_containers])


def lacking(terms: Json, pods: Collection[Json], claims: Collection[Json]) -> list[str]:
    """Return a warning for each --allow that the guest's pods and claims would need if made anew.

    `terms` are the values under `invitation`. Nothing is granted because a guest uses it.
    """
    allow = terms["allow"]
    classes = (*allow.get("storageClasses", ()), *terms["provider"]["defaultStorageClasses"])
    users: dict[str, list[str]] = {}
    for pod in pods:
        for grant in () if finished(pod) else dict.fromkeys(_lacking_grants(pod["spec"], terms)):
            users.setdefault(grant, []).append(full_name(pod))
    for claim in claims:
        used = objects.class_of(claim)
        if used and used not in classes and not objects.is_shared(claim):
            users.setdefault(f"storage-class={used}", []).append(full_name(claim))
    return [
        f"{listed(names)} would need {_SOURCE} {grant} to work as before"
        for grant, names in sorted(users.items())[: limits.MAX_ENTRIES]
    ]


def _lacking_grants(spec: Json, terms: Json) -> Iterator[str]:
    """Yield each KIND=VALUE of --allow that a pod's spec needs and the terms lack."""
    allow = terms["allow"]
    granted = placement.parse_tolerations(allow.get("tolerations", ()), _SOURCE)
    devices = {k for c in containers(spec) for k in (c.get("resources") or {}).get("limits") or ()}
    for each in spec.get("tolerations") or []:
        key = each.get("key")
        taint = {"key": key, "value": each.get("value", ""), "effect": each.get("effect", "")}
        usual = key in _USUAL_TAINTS or key in devices
        if key and not usual and not any(placement.tolerates(grant, taint) for grant in granted):
            yield f"toleration={key}"
    if (name := spec.get("runtimeClassName")) and name not in allow.get("runtimeClasses", ()):
        yield f"runtime-class={name}"
    name = spec.get("schedulerName")
    if name not in (None, "default-scheduler", *allow.get("schedulers", ())):
        yield f"scheduler={name}"
    for volume in spec.get("volumes") or []:
        for kind in volume.keys() & set(VOLUME_KINDS) - set(allow.get("volumes", ())):
            yield f"volume={kind}"
    if (address := _api_address(spec)) and not _is_open(*address, terms):
        yield f"egress={join_host(str(address[0]), address[1])}"


def _api_address(spec: Json) -> tuple[guest_ranges.Address, int] | None:
    """Return the IP and port at which a copy looks for the consumer's API, or None for a name."""
    env = {each["name"]: each.get("value", "") for each in spec["containers"][0].get("env") or []}
    try:
        host, port = env["KUBERNETES_SERVICE_HOST"], env["KUBERNETES_SERVICE_PORT"]
        return ipaddress.ip_address(host), int(port)
    except (KeyError, ValueError):
        return None


def _is_open(address: guest_ranges.Address, port: int, terms: Json) -> bool:
    """Whether the guest's NetworkPolicy lets its pods connect to this address and port."""
    granted = [e["cidr"] for e in terms["allow"].get("egress", ()) if e.get("port", port) == port]
    closed = guest_ranges.covers((*terms["provider"]["ranges"], *terms["denyEgress"]), address)
    usual = not closed and (address.is_global or port == API_PORT)
    return usual or guest_ranges.covers(granted, address)


def written_to(claims: Collection[Json], pods: Collection[Json]) -> list[Json]:
    """Return the claims with vk/shared=true that vk once made, or that `pods` mount writable."""
    writable = {
        (pod["metadata"]["namespace"], source["claimName"])
        for pod in pods
        for volume in pod["spec"].get("volumes") or []
        if (source := volume.get("persistentVolumeClaim")) and not source.get("readOnly")
    }
    return [
        claim
        for claim in filter(objects.is_offered_read_only, claims)
        if objects.CLAIM_OF in labels_of(claim)
        or (claim["metadata"]["namespace"], claim["metadata"]["name"]) in writable
    ]


def shared_claim_warnings(claims: Collection[Json], writable: Collection[Json]) -> list[str]:
    """Warn of the shared claims that become read-only when an older guest is first upgraded.

    The `writable` ones are relabelled instead. The provider cannot see that the guest has bound
    a claim while no pod mounts it.
    """
    offered = filter(objects.is_offered_read_only, claims)
    warnings = [
        f"the claim {full_name(claim)} is read-only from now on. If the guest writes to it, give "
        f"it the label {objects.SHARED}={objects.READ_WRITE}"
        for claim in offered
        if claim not in writable and objects.asks_to_write(claim)
    ]
    if warnings or writable:
        warnings.append("the guest's new pods may wait for shared claims until it upgrades vk too")
    return warnings
