"""How much the provider has room for, and of which architecture."""

import asyncio
import functools
from collections import Counter
from collections.abc import Iterable, Mapping

from vk.kube.api import Api
from vk.kube.cache import Cache, Key, key_of
from vk.kube.resources import NODES, PODS, Json
from vk.kube.status import condition
from vk.names import CONSUMER_LABEL, PEERING_LABEL, Peering
from vk.node.placement import ARCH_LABEL, OS_LABEL, Placement
from vk.node.quantity import MILLI, from_milli, to_milli

_HOLDS_ROOM = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
_ALWAYS_REPORTED = ("cpu", "memory", "pods")
_DEFAULT_PLATFORM = ("linux", "amd64")  # Until the provider has a node.


class Capacity:
    """The provider's usable nodes, less what other pods than this peering's ask of them."""

    def __init__(
        self,
        provider: Api,
        peering: Peering,
        overrides: Mapping[str, str],
        placement: Placement | None = None,
    ) -> None:
        self.synced = asyncio.Event()
        self._overrides = overrides
        self._placement = placement or Placement()
        self._nodes: dict[str, Json] = {}
        self._taken: dict[str, Counter[str]] = {}
        self._status: Json | None = None
        self._platform: tuple[str, str] | None = None
        self._mixed = False
        self._caches = [Cache(provider, NODES, trim=self._trim_node)]
        self._caches[0].listen(self._node_changed)
        # A selector has no "or", and two watches cost less than decoding our own pods again.
        for others in (
            f"{PEERING_LABEL}!={peering.name}",
            f"{PEERING_LABEL}={peering.name},{CONSUMER_LABEL}!={peering.consumer_id}",
        ):
            pods = Cache(provider, PODS, labels=others, fields=_HOLDS_ROOM, trim=_trim_pod)
            pods.listen(functools.partial(self._pod_changed, {}))
            self._caches.append(pods)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for cache in self._caches:
                group.create_task(cache.run())
            for cache in self._caches:
                await cache.synced.wait()
            self.synced.set()

    def status(self) -> Json:
        """The Node's capacity, allocatable, architecture and operatingSystem."""
        if self._status is None:
            self._status = self._add_up()
        return self._status

    def platform_selector(self) -> dict[str, str]:
        """What keeps a pod on the platform that the Node reports, if the provider has others."""
        self.status()
        if not self._mixed or not self._platform:
            return {}
        return dict(zip((OS_LABEL, ARCH_LABEL), self._platform, strict=True))

    def _add_up(self) -> Json:
        nodes = self._nodes.values()
        self._mixed = len({node["platform"] for node in nodes}) > 1
        self._platform = choose_platform(nodes, self._platform)
        system, architecture = self._platform or _DEFAULT_PLATFORM
        capacity = Counter(dict.fromkeys(_ALWAYS_REPORTED, 0))
        free = capacity.copy()
        for name, node in self._nodes.items():
            if node["usable"] and node["platform"] == self._platform:
                taken = self._taken.get(name) or Counter()
                capacity.update(node["capacity"])
                free.update({k: max(0, v - taken[k]) for k, v in node["allocatable"].items()})
        overrides = _amounts(self._overrides)
        return {
            "capacity": _quantities({**capacity, **overrides}),
            "allocatable": _quantities({**free, **overrides}),
            "architecture": architecture,
            "operatingSystem": system,
        }

    def _trim_node(self, node: Json) -> Json:
        status, labels = node.get("status") or {}, node["metadata"].get("labels") or {}
        info = status.get("nodeInfo") or {}
        ready = condition(node, "Ready").get("status") == "True"
        return {
            "metadata": _identity(node),
            "usable": ready
            and not node["spec"].get("unschedulable")
            and self._placement.admits(node),
            "selected": self._placement.node_selector.items() <= labels.items(),
            "platform": (
                labels.get(OS_LABEL) or info.get("operatingSystem") or _DEFAULT_PLATFORM[0],
                labels.get(ARCH_LABEL) or info.get("architecture") or _DEFAULT_PLATFORM[1],
            ),
            "capacity": dict(_amounts(status.get("capacity"))),
            "allocatable": dict(_amounts(status.get("allocatable"))),
        }

    def _node_changed(self, old: Json | None, new: Json | None) -> None:
        if old:
            del self._nodes[old["metadata"]["name"]]
        if new:
            self._nodes[new["metadata"]["name"]] = new
        self._status = None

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
            self._status = None


def choose_platform(
    nodes: Iterable[Json], current: tuple[str, str] | None
) -> tuple[str, str] | None:
    """The platform with the most usable CPU. It is kept while any such node exists."""
    weights: dict[tuple[str, str], int] = {}
    for node in nodes:
        if node["selected"]:
            cpu = node["allocatable"].get("cpu", 0) if node["usable"] else 0
            weights[node["platform"]] = weights.get(node["platform"], 0) + cpu
    if not weights or current in weights:
        return current
    return max(sorted(weights), key=lambda platform: (platform[0] == "linux", weights[platform]))


def pod_requests(spec: Json) -> Counter[str]:
    """What the scheduler sets aside for a pod, in thousandths."""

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
    return {"metadata": _identity(pod), "node": spec.get("nodeName", ""), "requests": requests}


def _identity(obj: Json) -> Json:
    return {
        k: v for k, v in obj["metadata"].items() if k in ("name", "namespace", "resourceVersion")
    }


def _amounts(quantities: Mapping[str, str] | None) -> Counter[str]:
    return Counter({name: to_milli(text) for name, text in (quantities or {}).items()})


def _quantities(amounts: Mapping[str, int]) -> dict[str, str]:
    return {
        name: from_milli(amount, binary=name.startswith(("memory", "ephemeral-", "hugepages-")))
        for name, amount in amounts.items()
        if not name.startswith("attachable-volumes-")  # No such volume follows a pod.
    }
