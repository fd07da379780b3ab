"""Works out the provider's free capacity, and the OS and architecture that the Node reports."""

import asyncio
import functools
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from vk.kube.api import Api
from vk.kube.cache import Cache, Key, key_of
from vk.kube.quantity import MILLI, from_milli, to_milli
from vk.kube.resources import NODES, PODS, Json
from vk.kube.status import condition
from vk.node.quotas import Quotas
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL, Peering
from vk.peering.placement import ARCH_LABEL, OS_LABEL, Placement

_SCHEDULED_AND_UNFINISHED = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
# A pod cannot be scheduled without some of each.
ESSENTIAL = ("cpu", "memory", "pods")
# What a new node offers until the provider's nodes are listed, so that pods need not wait.
PROVISIONAL = {"cpu": "32", "memory": "128Gi", "ephemeral-storage": "500Gi", "pods": "110"}
# After a start, the Node keeps its last capacity for up to this long while pods are being counted.
KEEP_SECONDS = 30.0
QUOTA_POLL = 0.1  # A cache has no event for being forbidden.
_DEFAULT_OS, _DEFAULT_ARCH = "linux", "amd64"  # For a provider node that names none.
# Kubernetes' own taints mark a passing condition. Other taints reserve a node for certain pods.
_CONDITION_TAINTS = "node.kubernetes.io/"

Platform = tuple[str, str]  # The OS and the architecture, which is "" while unknown.


class Capacity:
    """Tracks what the provider's usable nodes have free for this peering, within its quotas.

    Until the provider's nodes are listed, it reports the Node's last capacity, or PROVISIONAL for a
    new Node. `node` returns the virtual Node, and `requested` what this peering's pods request in
    each of the provider's namespaces.
    """

    def __init__(
        self,
        provider: Api,
        peering: Peering,
        overrides: Mapping[str, str],
        placement: Placement | None = None,
        node: Callable[[], Json | None] = lambda: None,
        requested: Callable[[], Mapping[str, Counter[str]]] = dict,
    ) -> None:
        self.synced = asyncio.Event()
        self._overrides = _amounts(overrides)
        self._placement = placement or Placement()
        self._node = node
        self._requested = requested
        self._quotas = Quotas(provider, peering)
        self._keep_until = time.monotonic() + KEEP_SECONDS
        self._nodes: dict[str, Json] = {}
        self._taken: dict[str, Counter[str]] = {}
        self._sums: dict[Platform, tuple[Counter[str], Counter[str]]] = {}
        self._last_platform: Platform = (_DEFAULT_OS, "")  # Used if the Node is deleted.
        self._caches = [Cache(provider, NODES, trim=self._trim_node)]
        self._listed = self._caches[0].synced
        self._caches[0].listen(self._node_changed)
        # Other pods differ in the peering's name or in its consumer. A selector has no "or", so
        # that takes two watches, which cost less than one that also decodes this peering's pods.
        selectors = (
            f"{PEERING_LABEL}!={peering.name}",
            f"{PEERING_LABEL}={peering.name},{CONSUMER_LABEL}!={peering.consumer_id}",
        )
        for others in () if peering.guest else selectors:  # A guest may not see them.
            pods = Cache(
                provider, PODS, labels=others, fields=_SCHEDULED_AND_UNFINISHED, trim=_trim_pod
            )
            pods.listen(functools.partial(self._pod_changed, {}))
            self._caches.append(pods)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for cache in (*self._caches, *self._quotas.caches):
                group.create_task(cache.run())
            for cache in self._caches:
                await cache.synced.wait()
            while not all(c.synced.is_set() or c.forbidden for c in self._quotas.caches):
                await asyncio.sleep(QUOTA_POLL)
            self.synced.set()

    def status(self) -> Json:
        """Return the Node's capacity, allocatable, architecture and operatingSystem.

        If `partial` is true, resources that are left out keep the values that the Node has.
        `underQuota` names the resources of which a quota leaves less than the nodes do.
        """
        platform = self._platform()
        listed = self._listed.is_set()
        counting = not self.synced.is_set() and time.monotonic() < self._keep_until
        has_figures = bool((self._node() or {}).get("status", {}).get("allocatable"))
        partial = has_figures and (counting or not listed)
        if partial:
            capacity = free = Counter[str]()
        elif listed:
            capacity, free = self._add_up(platform)
        else:
            capacity = free = _amounts(PROVISIONAL)
        offered = {**free, **self._overrides}
        remaining = self._quotas.remaining(self._requested()) if self._quotas.everywhere else {}
        capped = {name: left for name, left in remaining.items() if left < offered.get(name, 0)}
        return {
            "capacity": quantities({**capacity, **self._overrides}),
            "allocatable": quantities(offered | capped),
            "underQuota": sorted(capped),
            "partial": partial,
            "operatingSystem": platform[0],
            "architecture": platform[1],
        }

    def platform_selector(self) -> dict[str, str]:
        """Return the nodeSelector that keeps a copy on the Node's OS and architecture.

        It is empty if all the provider's nodes have that platform, and no override offers more than
        they have.
        """
        platform = self._platform()
        uniform = {node["platform"] for node in self._nodes.values()} == {platform}
        capacity, _ = self._add_up(platform)
        # An autoscaler may answer a waiting pod with a node of any kind.
        may_grow = any(amount > capacity[name] for name, amount in self._overrides.items())
        if self._listed.is_set() and uniform and not may_grow:
            return {}
        return {k: v for k, v in zip((OS_LABEL, ARCH_LABEL), platform, strict=True) if v}

    def _platform(self) -> Platform:
        """Return the Node's OS and architecture.

        The platform in the peering's selector, or else in the Node's labels, is kept as long as the
        provider has nodes of that platform.
        """
        labels = (self._node() or {}).get("metadata", {}).get("labels") or {}
        known = {**labels, **self._placement.node_selector}
        system, architecture = self._last_platform
        current = known.get(OS_LABEL, system), known.get(ARCH_LABEL, architecture)
        nodes = self._nodes.values() if self._listed.is_set() else ()
        self._last_platform = choose_platform(nodes, current) or current
        return self._last_platform

    def _add_up(self, platform: Platform) -> tuple[Counter[str], Counter[str]]:
        """Return the total and the free capacity of the usable nodes of `platform`."""
        if platform not in self._sums:
            capacity = Counter(dict.fromkeys(ESSENTIAL, 0))
            free = capacity.copy()
            for name, node in self._nodes.items():
                if node["usable"] and node["platform"] == platform:
                    taken = self._taken.get(name) or Counter()
                    capacity.update(node["capacity"])
                    free.update({k: max(0, v - taken[k]) for k, v in node["allocatable"].items()})
            self._sums[platform] = capacity, free
        return self._sums[platform]

    def _trim_node(self, node: Json) -> Json:
        status, labels = node.get("status") or {}, node["metadata"].get("labels") or {}
        info = status.get("nodeInfo") or {}
        ready = condition(node, "Ready").get("status") == "True"
        taints = node["spec"].get("taints") or []
        lasting = [t for t in taints if not t["key"].startswith(_CONDITION_TAINTS)]
        return {
            "metadata": _key_metadata(node),
            "usable": ready
            and not node["spec"].get("unschedulable")
            and self._placement.admits(node),
            "selected": self._placement.admits({**node, "spec": {"taints": lasting}}),
            "platform": (
                labels.get(OS_LABEL) or info.get("operatingSystem") or _DEFAULT_OS,
                labels.get(ARCH_LABEL) or info.get("architecture") or _DEFAULT_ARCH,
            ),
            "capacity": dict(_amounts(status.get("capacity"))),
            "allocatable": dict(_amounts(status.get("allocatable"))),
        }

    def _node_changed(self, old: Json | None, new: Json | None) -> None:
        if old:
            del self._nodes[old["metadata"]["name"]]
        if new:
            self._nodes[new["metadata"]["name"]] = new
        self._sums.clear()

    def _pod_changed(self, counted: dict[Key, Json], old: Json | None, new: Json | None) -> None:
        key = key_of(new or old or {})
        # Not `old`: a pod's final state may differ from the one that was counted.
        if before := counted.pop(key, None):
            self._taken[before["node"]] -= Counter(before["requests"])
            if not self._taken[before["node"]]:
                del self._taken[before["node"]]
        if new:
            counted[key] = {"node": new["node"], "requests": new["requests"]}
            self._taken.setdefault(new["node"], Counter()).update(new["requests"])
        if counted.get(key) != before:
            self._sums.clear()


def choose_platform(nodes: Iterable[Json], current: Platform | None) -> Platform | None:
    """Return `current` if a selected node has it, or else the platform with the most usable CPU.

    Linux comes before any other OS. With no selected node, `current` stays.
    """
    weights: dict[Platform, int] = {}
    for node in nodes:
        if node["selected"]:
            cpu = node["allocatable"].get("cpu", 0) if node["usable"] else 0
            weights[node["platform"]] = weights.get(node["platform"], 0) + cpu
    if not weights or current in weights:
        return current
    return max(sorted(weights), key=lambda platform: (platform[0] == "linux", weights[platform]))


def exhausted(allocatable: Mapping[str, str]) -> list[str]:
    """Return the essential resources that `allocatable` gives as zero."""
    return [name for name in ESSENTIAL if name in allocatable and not to_milli(allocatable[name])]


def with_allocatable(status: Json, allocatable: Mapping[str, str]) -> Json:
    """Return `status` with the amounts in `allocatable`, and its capacity raised where lower."""
    offered = _amounts({name: allocatable[name] for name in status["allocatable"]})
    capacity = _amounts(status["capacity"])
    raised = {name: max(amount, capacity[name]) for name, amount in offered.items()}
    return status | {
        "capacity": quantities({**capacity, **raised}),
        "allocatable": quantities(offered),
    }


def pod_requests(spec: Json) -> Counter[str]:
    """Return what the scheduler sets aside for a pod, in thousandths."""

    def of(holder: Json) -> Counter[str]:
        return _amounts((holder.get("resources") or {}).get("requests"))

    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers") or []:
        if container.get("restartPolicy") == "Always":
            sidecars += of(container)
        else:
            peak |= sidecars + of(container)
    total = sum(map(of, spec["containers"]), sidecars) | peak
    return Counter({**total, **of(spec), "pods": MILLI}) + _amounts(spec.get("overhead"))


def _trim_pod(pod: Json) -> Json:
    spec = pod["spec"]
    requests = dict(pod_requests(spec))
    return {"metadata": _key_metadata(pod), "node": spec.get("nodeName", ""), "requests": requests}


def _key_metadata(obj: Json) -> Json:
    return {
        k: v for k, v in obj["metadata"].items() if k in ("name", "namespace", "resourceVersion")
    }


def _amounts(texts: Mapping[str, str] | None) -> Counter[str]:
    return Counter({name: to_milli(text) for name, text in (texts or {}).items()})


def quantities(amounts: Mapping[str, int]) -> dict[str, str]:
    """Format amounts in thousandths as the quantities of a Node's status."""
    return {
        name: from_milli(
            amount, binary=name.startswith(("memory", "storage", "ephemeral-", "hugepages-"))
        )
        for name, amount in amounts.items()
        if not name.startswith("attachable-volumes-")  # Offloaded pods attach no volumes.
    }
