"""How much the provider's ResourceQuotas leave for a peering's pods."""

import asyncio
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping

from vk.kube.api import Api
from vk.kube.cache import Cache, key_of
from vk.kube.quantity import to_milli
from vk.kube.resources import QUOTAS, Json
from vk.peering.names import Peering

Amounts = Mapping[str, int]  # In thousandths, by a node's name for each resource.


def node_resource(key: str) -> str | None:
    """Return the node resource that a quota's `key` limits, if any: cpu for `limits.cpu`."""
    if key in ("pods", "count/pods"):
        return "pods"
    prefix, _, rest = key.partition(".")
    name = rest if prefix in ("requests", "limits") else key
    standard = name in ("cpu", "memory", "ephemeral-storage") or name.startswith("hugepages-")
    return name if standard or (prefix == "requests" and "/" in name) else None


def remaining_in(quotas: Iterable[Json], requested: Amounts) -> dict[str, int]:
    """Return what one namespace's quotas leave, counting the `requested` amounts as free.

    `requested` is what this peering's pods in the namespace request.

    The consumer's scheduler subtracts those requests itself.
    """
    remaining: dict[str, int] = {}
    for quota in quotas:
        spec, used = quota["spec"], (quota.get("status") or {}).get("used") or {}
        if spec.get("scopes") or spec.get("scopeSelector"):
            continue  # It limits only some pods, and a node has one allocatable for all.
        for key, text in (spec.get("hard") or {}).items():
            if name := node_resource(key):
                others = max(0, to_milli(used.get(key, "0")) - requested.get(name, 0))
                left = max(0, to_milli(text) - others)
                remaining[name] = min(left, remaining.get(name, left))
    return remaining


def total_remaining(by_namespace: list[dict[str, int]]) -> dict[str, int]:
    """Sum what remains across namespaces, for each resource that every namespace limits."""
    limited = set.intersection(*map(set, by_namespace)) if by_namespace else set()
    return {name: sum(remaining[name] for remaining in by_namespace) for name in limited}


class Quotas:
    """Watches the ResourceQuotas of the mapped namespaces, which can change."""

    def __init__(self, provider: Api, peering: Peering) -> None:
        self._provider = provider
        self._peering = peering
        self._caches: dict[str | None, Cache] = {}  # By namespace. None stands for all of them.
        self._rescoped = asyncio.Event()
        self._by_namespace: dict[str, list[Json]] | None = None

    def watch(self, scopes: Collection[str | None]) -> None:
        """Watch exactly these namespaces from now on."""
        if self._caches.keys() != set(scopes):
            old = self._caches
            self._caches = {s: old[s] if s in old else self._new_cache(s) for s in scopes}
            self._by_namespace = None
            self._rescoped.set()

    def _new_cache(self, scope: str | None) -> Cache:
        # The namespace may not be granted yet, and the user of `vk run` may lack the right.
        cache = Cache(self._provider, QUOTAS, scope, optional=True)
        cache.listen(self._forget)
        return cache

    def _forget(self, old: Json | None, new: Json | None) -> None:
        """Drop the quotas as grouped by namespace, so that the next use reads the caches again."""
        self._by_namespace = None

    async def run(self) -> None:
        """Run the caches that `watch` has asked for, and stop the others, until cancelled."""
        tasks: dict[Cache, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                self._rescoped.clear()
                wanted = set(self._caches.values())
                for cache in tasks.keys() - wanted:
                    tasks.pop(cache).cancel()
                for cache in wanted - tasks.keys():
                    tasks[cache] = group.create_task(cache.run())
                await self._rescoped.wait()

    @property
    def settled(self) -> bool:
        """Whether each watched namespace has been listed, or has refused that."""
        return all(cache.synced.is_set() or cache.forbidden for cache in self._caches.values())

    def remaining(self, requested: Callable[[], Mapping[str, Counter[str]]]) -> dict[str, int]:
        """Return what the quotas of all mapped namespaces leave for this peering's pods.

        `requested` returns what those pods request in each of the provider's namespaces. A
        namespace whose quotas vk cannot read adds nothing, as vk can start no pod there either.
        """
        if self._by_namespace is None:
            self._by_namespace = {}
            for cache in self._caches.values():
                for quota in cache.values():
                    self._by_namespace.setdefault(key_of(quota)[0], []).append(quota)
        listed = {scope for scope, cache in self._caches.items() if cache.synced.is_set()}
        counted = [ns for ns in self._peering.namespaces.values() if listed & {ns, None}]
        if not counted or not self._by_namespace.keys() >= set(counted):
            return {}  # Pods can run without a limit.
        own = requested()
        return total_remaining(
            [remaining_in(self._by_namespace[ns], own.get(ns, {})) for ns in counted]
        )
