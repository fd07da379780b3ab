"""A guest's ResourceQuota: what --quota may say, the defaults, and what is in use already.

These are pure functions. Amounts are in thousandths, as in `vk.kube.quantity`.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from vk.agent.guest_limits import chart_data
from vk.errors import VkError, listed
from vk.kube import quantity
from vk.kube.quantity import MILLI, to_milli
from vk.kube.resources import Json
from vk.kube.status import finished
from vk.node.quotas import node_resource
from vk.node.usage import pod_requests
from vk.peering.placement import QUALIFIED_NAME
from vk.reflect.volumes.objects import class_of, request_of

# A default that a namespace has outgrown becomes its use and a quarter, so a rollout still fits.
HEADROOM = 4

# The kinds that a quota counts without the prefix `count/` too.
_KINDS = (
    *("configmaps", "secrets", "services", "persistentvolumeclaims"),
    *("replicationcontrollers", "resourcequotas"),
)
_COUNTS = (*_KINDS, "pods", "services.loadbalancers", "services.nodeports")
_OF_CLASS = re.compile(
    r"(.+)\.storageclass\.storage\.k8s\.io/(requests\.storage|persistentvolumeclaims)"
)
_SIZE = re.compile(
    r"((requests|limits)\.)?(memory|ephemeral-storage)|requests\.storage"
    r"|(requests\.)?hugepages-[0-9]+[KMG]i"
)
_CPU = re.compile(r"((requests|limits)\.)?cpu")
_DEVICES = re.compile(r".+\.deviceclass\.resource\.k8s\.io/devices")
# An extended resource has a prefix, such as nvidia.com or rdma, that is not one of Kubernetes' own.
# A second `requests.` or `limits.`, and `counts/`, are slips.
_EXTENDED = re.compile(r"requests\.(?!requests?\.|limits?\.|counts/)[^/]+(?<!kubernetes\.io)/.+")


@dataclass(frozen=True)
class Contents:
    """What a namespace holds. `counts` has the number of objects for each `counted_kind`."""

    pods: list[Json] = field(default_factory=list)
    claims: list[Json] = field(default_factory=list)
    services: list[Json] = field(default_factory=list)
    counts: Mapping[str, int] = field(default_factory=dict)


def defaults(where: Literal["namespace", "release"] = "namespace") -> Mapping[str, str]:
    """Return the default limits of a guest's mapped namespaces, or of its release's."""
    return dict(chart_data("guest-quota.yaml")[where])


def parse_quota(items: Collection[str]) -> dict[str, str]:
    """Return a ResourceQuota's limits, from RESOURCE=VALUE items, under the names that it honours.

    Raises VkError for an item that would limit nothing.
    """
    hard: dict[str, str] = {}
    for item in items:
        name, _, amount = item.partition("=")
        key = _quota_key(name)
        if not re.fullmatch(QUALIFIED_NAME, key) or not _is_valid(key, amount):
            raise VkError(
                f"--quota {item!r} does not name a resource of a ResourceQuota and an amount. "
                "Write it like cpu=4, memory=16Gi, pods=20 or nvidia.com/gpu=1."
            )
        if to_milli(hard.setdefault(key, amount)) != to_milli(amount):
            raise VkError(f"--quota gives {key} both {hard[key]} and {amount}. Keep one.")
    return hard


def _quota_key(name: str) -> str:
    """Return the key under which a ResourceQuota honours the resource that a user has named.

    It honours a device or huge pages only as `requests.`, which equal their limits.
    """
    bare = re.sub(r"^(requests?|limits?)\.", "", name)
    if bare.startswith("count/") or re.search(r"\.(storage|device)class(es)?\.", bare):
        return bare
    if "/" in bare or (bare.startswith("hugepages-") and bare != name) or name == "storage":
        return f"requests.{bare}"
    return name


def _is_valid(key: str, text: str) -> bool:
    """Whether `key` is a known ResourceQuota key, and `text` a quantity that suits the key."""
    try:
        amount = quantity.parse(text)
    except ValueError:
        return False
    if amount > quantity.LARGEST:
        return False
    if _CPU.fullmatch(key):
        return (amount * MILLI).denominator == 1
    if _is_size(key):  # 512m is a fraction of a byte. Whoever writes that means 512M.
        return not text.endswith(("m", "u", "n"))
    counted = key in _COUNTS or key.startswith("count/")
    known = counted or any(each.fullmatch(key) for each in (_OF_CLASS, _DEVICES, _EXTENDED))
    return known and amount.denominator == 1


def _is_size(key: str) -> bool:
    """Whether the ResourceQuota key is measured in bytes."""
    of_class = _OF_CLASS.fullmatch(key)
    return bool(_SIZE.fullmatch(of_class[2] if of_class else key))


def counted_kind(key: str) -> str | None:
    """Return the kind, as PLURAL[.GROUP], whose objects this key of a quota counts."""
    return key.removeprefix("count/") if key in _KINDS or key.startswith("count/") else None


def check_names(
    quota: Iterable[str], kinds: Collection[str], classes: Collection[str], offered: Collection[str]
) -> list[str]:
    """Raise VkError for a key that names a kind or a StorageClass that the provider lacks.

    Returns a warning for each resource that no node has `offered`, as a later node may.
    """
    warnings = []
    for key in quota:
        kind, of_class = counted_kind(key), _OF_CLASS.fullmatch(key)
        if kind and (kind not in kinds or kind.partition(".")[0] == "events"):
            similar = [each for each in kinds if each.startswith(f"{kind}.") and kind != "events"]
            raise VkError(
                f"--quota {key} would limit nothing, as a quota counts no such kind. Write it "
                f"like count/{similar[0] if similar else 'poddisruptionbudgets.policy'}."
            )
        if of_class and of_class[1] not in classes:
            raise VkError(
                f"--quota {key} would limit nothing, as the provider has no StorageClass "
                f"{of_class[1]}. It has: {listed(sorted(classes)) or 'none'}."
            )
        if _EXTENDED.fullmatch(key) and node_resource(key) not in offered:
            warnings.append(f"no node has {node_resource(key)}, which --quota names. Check that")
    return warnings


def with_implied(quota: Mapping[str, str]) -> dict[str, str]:
    """Return `quota`, plus a higher limit for each default that would be reached before it."""
    stated = {key: to_milli(amount) for key, amount in quota.items()}
    usual = {key: to_milli(amount) for key, amount in defaults().items()}
    # Unlike `pods`, count/pods counts finished pods too. Each pod has a Secret for its tokens.
    pods = stated.get("count/pods", 2 * stated.get("pods", 0))
    needed = {"count/pods": pods, "count/secrets": pods + usual["count/configmaps"]}
    needed |= {f"count/{kind}": stated[kind] for kind in _KINDS if kind in stated}
    higher = {key: amount for key, amount in needed.items() if amount > usual.get(key, amount)}
    return {key: as_text(key, amount) for key, amount in higher.items()} | dict(quota)


def used(key: str, contents: Contents) -> int:
    """Return what Kubernetes would charge the namespace under this key of a quota."""
    if kind := counted_kind(key):
        return contents.counts.get(kind, 0) * MILLI
    if name := node_resource(key):
        specs = [pod["spec"] for pod in contents.pods if not finished(pod)]
        limits = key.startswith("limits.")
        return sum(pod_requests(_limits_as_requests(s) if limits else s)[name] for s in specs)
    if key.startswith("services."):
        specs = [each["spec"] for each in contents.services]
        if key == "services.loadbalancers":
            return sum(spec["type"] == "LoadBalancer" for spec in specs) * MILLI
        return sum("nodePort" in port for spec in specs for port in spec.get("ports") or []) * MILLI
    of_class = _OF_CLASS.fullmatch(key)
    claims = [each for each in contents.claims if not of_class or class_of(each) == of_class[1]]
    if key.endswith("requests.storage"):
        return sum(to_milli(request_of(each)) for each in claims)
    return len(claims) * MILLI if of_class else 0


def _limits_as_requests(holder: Json) -> Json:
    """Return a pod's spec, or a container, with each limit in the place of its request."""
    limits = (holder.get("resources") or {}).get("limits")
    lists = {
        kind: list(map(_limits_as_requests, holder[kind]))
        for kind in ("containers", "initContainers")
        if holder.get(kind)
    }
    return holder | lists | {"resources": {"requests": limits}}


def raised(
    quota: Mapping[str, str], contents: Contents, present: Mapping[str, str]
) -> dict[str, str]:
    """Return the limits that must be above `quota` and the defaults, to cover what is in use.

    None goes above the namespace's `present` limit, so using more never earns a guest more.
    """
    higher = {}
    for key, text in {**defaults(), **quota}.items():
        needed, limit = used(key, contents), to_milli(text)
        if key not in quota:
            needed += needed // (HEADROOM * MILLI) * MILLI
        if key in present:
            needed = min(needed, to_milli(present[key]))
        if needed > limit:
            higher[key] = as_text(key, needed)
    return higher


def total(quota: Mapping[str, str], namespaces: int) -> str:
    """List what so many namespaces allow together, each with the default limits and `quota`."""
    limits = {**quota, **{key: each for key, each in defaults().items() if key not in quota}}
    amounts = [f"{key}={as_text(key, namespaces * to_milli(each))}" for key, each in limits.items()]
    limited = set(map(node_resource, quota))
    unlimited = [f"any amount of {name}" for name in ("cpu", "memory") if name not in limited]
    return ", ".join([*amounts, *unlimited])


def as_text(key: str, amount: int) -> str:
    """Format an amount in thousandths as the value for this key of a quota."""
    if _is_size(key) or _CPU.fullmatch(key):
        return quantity.from_milli(amount, binary=_is_size(key))
    return str(amount // MILLI)
