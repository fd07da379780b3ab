"""Works out the provider's free capacity, and the OS and architecture that the Node reports."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping

from vk.kube.api import Api
from vk.kube.cache import Cache
from vk.kube.quantity import from_milli, is_size, to_milli
from vk.kube.resources import CONFIG_MAPS, NODES, Json
from vk.kube.status import condition
from vk.node import usage
from vk.node.quotas import Quotas
from vk.node.usage import PodRequests, Usage, amounts, key_metadata
from vk.peering.live import LiveOptions
from vk.peering.names import Peering
from vk.peering.placement import ARCH_LABEL, OS_LABEL

# A pod cannot be scheduled without some of each.
ESSENTIAL = ("cpu", "memory", "pods")
# What a new node offers until the provider's nodes are listed, so that pods need not wait.
PROVISIONAL = {"cpu": "32", "memory": "128Gi", "ephemeral-storage": "500Gi", "pods": "110"}
# After a start, the Node keeps its last capacity for up to this long while pods are being counted.
KEEP_SECONDS = 30.0
SYNC_POLL = 0.05  # A cache has no event for being forbidden.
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
        live: LiveOptions,
        node: Callable[[], Json | None] = lambda: None,
        requested: Callable[[], Mapping[str, Counter[str]]] = dict,
    ) -> None:
        self.synced = asyncio.Event()
        self._peering = peering
        self._live = live
        self._overrides = amounts(live.options.capacity)
        self._placement = live.options.placement
        self._node = node
        self._requested = requested
        self._quotas = Quotas(provider, peering)
        self._keep_until = time.monotonic() + KEEP_SECONDS
        self._nodes: dict[str, Json] = {}
        self._usage: Usage | None = None  # The last known. It holds while the agent is away.
        self._sums: dict[Platform, tuple[Counter[str], Counter[str]]] = {}
        self._last_platform: Platform = (_DEFAULT_OS, "")  # Used if the Node is deleted.
        self._node_cache = Cache(provider, NODES, trim=_trim_node)
        self._listed = self._node_cache.synced
        self._node_cache.listen(self._node_changed)
        self._source: Cache | PodRequests | None = None
        if home := peering.remote_namespace:
            # A provider that has yet to be upgraded has no agent, and forbids this.
            named = f"metadata.name={usage.config_map_name(peering.remote_name)}"
            self._source = Cache(provider, CONFIG_MAPS, home, fields=named, optional=True)
            self._source.listen(self._usage_changed)
        elif not peering.guest:
            self._source = PodRequests(provider, peering, self._sums.clear)
            self._usage = Usage(self._source.by_node)
        live.listen(self._options_changed)

    async def run(self) -> None:
        """Watch the provider's nodes, quotas and usage until cancelled, and set `synced`."""
        async with asyncio.TaskGroup() as group:
            for part in (self._node_cache, self._quotas, self._source):
                if part is not None:
                    group.create_task(part.run())
            while True:
                self._watch_quotas()
                if self._listed.is_set() and self._usage_is_settled() and self._quotas.settled:
                    break
                await asyncio.sleep(SYNC_POLL)
            self.synced.set()

    def _usage_is_settled(self) -> bool:
        """Whether other tenants' requests are known, or will not be."""
        if isinstance(self._source, Cache):
            return self._usage is not None or self._source.forbidden
        return self._source is None or self._source.synced.is_set()

    def _watch_quotas(self) -> None:
        """Watch the quotas, unless the agent has found a namespace that none limits.

        A quota's `used` includes this peering's pods, so a published figure would go wrong as
        those come and go while the agent is away. vk reads it in the mapped namespaces instead.
        """
        mapped = set(self._peering.namespaces.values())
        if self._live.options.dynamic_namespaces:
            self._quotas.watch([])  # The next namespace brings a quota of its own.
        elif isinstance(self._source, PodRequests):
            self._quotas.watch([None])
        elif self._usage and mapped.intersection(self._usage.without_quota):
            self._quotas.watch([])
        elif self._source is None or self._source.forbidden or self._source.synced.is_set():
            self._quotas.watch(mapped)

    def _usage_changed(self, old: Json | None, new: Json | None) -> None:
        """Take the agent's new figures for other tenants' requests. A deletion keeps the last."""
        self._usage = usage.unpack(new) or self._usage
        self._sums.clear()
        self._watch_quotas()

    def _options_changed(self) -> None:
        """Apply the new capacity overrides, and judge each node again if the placement changed."""
        options = self._live.options
        self._overrides = amounts(options.capacity)
        if options.placement != self._placement:
            self._placement = options.placement
            for node in self._node_cache.values():
                self._node_changed(None, node)
        self._watch_quotas()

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
            capacity = free = amounts(PROVISIONAL)
        offered = {**free, **self._overrides}
        remaining = self._quotas.remaining(self._requested)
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

    def pod_ranges(self) -> set[str] | None:
        """Return the podCIDRs of the provider's nodes, or None until those are listed."""
        if not self._listed.is_set():
            return None
        return {each for node in self._nodes.values() for each in node["ranges"]}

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
            by_node = self._usage.nodes if self._usage else {}
            for name, node in self._nodes.items():
                if node["usable"] and node["platform"] == platform:
                    taken = Counter(by_node.get(name))
                    capacity.update(node["capacity"])
                    free.update({k: max(0, v - taken[k]) for k, v in node["allocatable"].items()})
            self._sums[platform] = capacity, free
        return self._sums[platform]

    def _node_changed(self, old: Json | None, new: Json | None) -> None:
        """Record a provider's node: `usable` takes pods now, and `selected` would if healthy."""
        if old:
            del self._nodes[old["metadata"]["name"]]
        if new:
            admits = self._placement.admits
            lasting = [
                t for t in new["spec"]["taints"] if not t["key"].startswith(_CONDITION_TAINTS)
            ]
            self._nodes[new["metadata"]["name"]] = {
                "usable": new["schedulable"] and admits(new),
                "selected": admits({**new, "spec": {"taints": lasting}}),
                **{key: new[key] for key in ("platform", "capacity", "allocatable", "ranges")},
            }
        self._sums.clear()


def _trim_node(node: Json) -> Json:
    """Return what the cache keeps of a provider's node: what placement and capacity depend on."""
    status, labels = node.get("status") or {}, node["metadata"].get("labels") or {}
    info = status.get("nodeInfo") or {}
    ready = condition(node, "Ready").get("status") == "True"
    return {
        "metadata": key_metadata(node) | {"labels": labels},
        "spec": {"taints": node["spec"].get("taints") or []},
        "schedulable": ready and not node["spec"].get("unschedulable"),
        "platform": (
            labels.get(OS_LABEL) or info.get("operatingSystem") or _DEFAULT_OS,
            labels.get(ARCH_LABEL) or info.get("architecture") or _DEFAULT_ARCH,
        ),
        "ranges": node["spec"].get("podCIDRs") or [],
        "capacity": dict(amounts(status.get("capacity"))),
        "allocatable": dict(amounts(status.get("allocatable"))),
    }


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
    offered = amounts({name: allocatable[name] for name in status["allocatable"]})
    capacity = amounts(status["capacity"])
    raised = {name: max(amount, capacity[name]) for name, amount in offered.items()}
    return status | {
        "capacity": quantities({**capacity, **raised}),
        "allocatable": quantities(offered),
    }


def quantities(by_resource: Mapping[str, int]) -> dict[str, str]:
    """Format amounts in thousandths as the quantities of a Node's status."""
    return {
        name: from_milli(amount, binary=is_size(name))
        for name, amount in by_resource.items()
        if not name.startswith("attachable-volumes-")  # Offloaded pods attach no volumes.
    }
