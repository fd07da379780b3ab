"""Adds up what other tenants' pods request on each of the provider's nodes.

The agent publishes the sums in a ConfigMap, so that vk needs no right to those pods. `vk run` has
no agent, and adds them up itself.
"""

import asyncio
import base64
import functools
import sys
import zlib
from collections import Counter
from collections.abc import Callable, Mapping

import msgspec

from vk.kube.api import Api
from vk.kube.cache import Cache, Key, key_of
from vk.kube.quantity import MILLI, to_milli
from vk.kube.resources import PODS, Json
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL, Peering

UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"
_KEY = "usage"
MAX_PACKED = 512 << 10  # Half of a ConfigMap's limit. 5,000 nodes take about a quarter of this.
MAX_UNPACKED = 16 << 20
MAX_RESOURCES = 32  # For each node. A tenant can make up any number of names.

Requests = tuple[tuple[str, int], ...]


class Usage(msgspec.Struct, frozen=True, rename="camel"):
    """What the agent publishes. Amounts are in thousandths."""

    nodes: Mapping[str, Mapping[str, int]] = {}  # By node: what other tenants' pods request.
    without_quota: list[str] = []  # The mapped namespaces that have no ResourceQuota.


def config_map_name(name: str) -> str:
    return f"vk-{name}-usage"


def pack(usage: Usage) -> Json:
    """Return the ConfigMap's `binaryData`, without the idlest nodes if it would be too large."""
    nodes = {name: _standard_first(each) for name, each in sorted(usage.nodes.items())}
    while True:
        text = msgspec.json.encode(Usage(nodes, usage.without_quota))
        packed = zlib.compress(text)
        if not nodes or (len(packed) <= MAX_PACKED and len(text) <= MAX_UNPACKED):
            return {_KEY: base64.b64encode(packed).decode()}
        busiest = sorted(nodes, key=lambda name: -nodes[name].get("pods", 0))
        nodes = {name: nodes[name] for name in busiest[: len(nodes) * 3 // 4]}


def _standard_first(requests: Mapping[str, int]) -> dict[str, int]:
    """Keep at most MAX_RESOURCES of a node's resources, and Kubernetes' own before any other."""
    names = sorted(requests, key=lambda name: ("/" in name, name.startswith("hugepages-"), name))
    return {name: requests[name] for name in names[:MAX_RESOURCES]}


def unpack(config_map: Json | None) -> Usage | None:
    """Return the usage in the agent's ConfigMap, or None if that is missing or damaged."""
    try:
        packed = base64.b64decode((config_map or {})["binaryData"][_KEY])
        text = zlib.decompressobj().decompress(packed, MAX_UNPACKED)
        return msgspec.json.decode(text, type=Usage)
    except (KeyError, ValueError, zlib.error, msgspec.DecodeError, RecursionError):
        return None


class PodRequests:
    """Watches every pod but the peering's copies, and keeps the sum of requests for each node."""

    def __init__(self, provider: Api, peering: Peering, changed: Callable[[], None]) -> None:
        self.by_node: dict[str, Counter[str]] = {}
        self.synced = asyncio.Event()
        self._changed = changed
        # Other pods differ in the peering's name or in its consumer. A selector has no "or", so
        # that takes two watches, which cost less than one that also decodes this peering's pods.
        name, consumer = peering.remote_name, peering.remote_id
        scopes: list[tuple[str | None, str]] = [
            (None, f"{PEERING_LABEL}!={name}"),
            (None, f"{PEERING_LABEL}={name},{CONSUMER_LABEL}!={consumer}"),
        ]
        if peering.remote_namespace:  # The agent and the gateways have the labels of a copy.
            scopes.append((peering.remote_namespace, peering.selector))
        fields = f"spec.nodeName!=,{UNFINISHED}"
        self._caches = [
            Cache(provider, PODS, namespace, labels=labels, fields=fields, trim=_trim_pod)
            for namespace, labels in scopes
        ]
        for cache in self._caches:
            cache.listen(functools.partial(self._pod_changed, {}))

    async def run(self) -> None:
        """Run the pods' caches until cancelled, and set `synced` once all are listed."""
        async with asyncio.TaskGroup() as group:
            for cache in self._caches:
                group.create_task(cache.run())
                await cache.synced.wait()  # One list at a time takes less memory.
            self.synced.set()

    def _pod_changed(
        self, counted: dict[Key, tuple[str, Requests]], old: Json | None, new: Json | None
    ) -> None:
        """Update the sum of the pod's node. `counted` has each pod's present share of the sums."""
        key = key_of(new or old or {})
        # Not `old`: a pod's final state may differ from the one that was counted.
        if before := counted.pop(key, None):
            node, requests = before
            self.by_node[node] -= Counter(dict(requests))
            if not self.by_node[node]:
                del self.by_node[node]
        if new:
            counted[key] = sys.intern(new["node"]), _shared(new["requests"])
            self.by_node.setdefault(new["node"], Counter()).update(dict(new["requests"]))
        if counted.get(key) != before:
            self._changed()


@functools.lru_cache(maxsize=1024)
def _shared(requests: Requests) -> Requests:
    """Return one object for equal requests, as the many pods of a workload have."""
    return requests


def _trim_pod(pod: Json) -> Json:
    spec = pod["spec"]
    requests = tuple(pod_requests(spec).items())
    return {"metadata": key_metadata(pod), "node": spec.get("nodeName", ""), "requests": requests}


def key_metadata(obj: Json) -> Json:
    """Return the least of an object's metadata that a `Cache` needs."""
    return {
        k: v for k, v in obj["metadata"].items() if k in ("name", "namespace", "resourceVersion")
    }


def pod_requests(spec: Json) -> Counter[str]:
    """Return what the scheduler sets aside for a pod, in thousandths."""

    def of(holder: Json) -> Counter[str]:
        return amounts((holder.get("resources") or {}).get("requests"))

    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in spec.get("initContainers") or []:
        if container.get("restartPolicy") == "Always":
            sidecars += of(container)
        else:
            peak |= sidecars + of(container)
    total = sum(map(of, spec["containers"]), sidecars) | peak
    return Counter({**total, **of(spec), "pods": MILLI}) + amounts(spec.get("overhead"))


def amounts(quantities: Mapping[str, str] | None) -> Counter[str]:
    """Convert quantities, by resource, into thousandths."""
    return Counter({name: to_milli(text) for name, text in (quantities or {}).items()})
