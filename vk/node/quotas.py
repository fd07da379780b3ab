"""How much the provider's ResourceQuotas leave for a peering's pods."""

from collections import Counter
from collections.abc import Iterable, Mapping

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
    def __init__(self, provider: Api, peering: Peering) -> None:
        self._quotas: dict[str, dict[str, Json]] = {ns: {} for ns in peering.namespaces.values()}
        # The credentials that a user gives `vk run` may have no right to quotas.
        self.caches = [
            Cache(provider, QUOTAS, namespace, optional=True) for namespace in peering.watch_scopes
        ]
        for cache in self.caches:
            cache.listen(self._changed)

    @property
    def everywhere(self) -> bool:
        """Whether every mapped namespace has a quota. If not, pods can run without a limit."""
        return all(self._quotas.values())

    def remaining(self, requested: Mapping[str, Counter[str]]) -> dict[str, int]:
        """Return what the quotas of all mapped namespaces leave for this peering's pods.

        `requested` is what those pods request in each of the provider's namespaces.
        """
        return total_remaining(
            [
                remaining_in(each.values(), requested.get(ns, {}))
                for ns, each in self._quotas.items()
            ]
        )

    def _changed(self, old: Json | None, new: Json | None) -> None:
        namespace, name = key_of(new or old or {})
        if new and namespace in self._quotas:
            self._quotas[namespace][name] = new
        else:
            self._quotas.get(namespace, {}).pop(name, None)
