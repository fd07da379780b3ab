"""Copies of PodDisruptionBudgets, so that a drain of the provider keeps to the consumer's.

The provider sees only some of a workload's pods, and not its controller. So a copy has a whole
number as minAvailable: the copies that are Ready, less the disruptions that the consumer allows.
"""

import time
from collections.abc import Mapping
from typing import NamedTuple

from vk.kube.cache import Key, key_of
from vk.kube.controller import Keys
from vk.kube.resources import BUDGETS, Json
from vk.kube.status import condition, deleting, finished
from vk.peering.names import Peering, guest_id
from vk.reflect.kind import Context
from vk.reflect.reflector import Reflector
from vk.reflect.store import CopyStore

# An eviction shows in the provider before the consumer's budget counts it, and in between the
# sum allows one too many. So a lower minAvailable must stand this long before it is written.
SETTLE = 5.0

_COPIED = ("selector", "minAvailable", "unhealthyPodEvictionPolicy")


class MinAvailable(NamedTuple):
    """A copy's minAvailable, and what it was worked out from."""

    written: int
    proposed: int
    since: float  # When `proposed` was first proposed.
    version: str  # The resourceVersion of the consumer's budget.
    ready: int  # The most copies that have been Ready while the budget had that version.


def content(budget: Json) -> Json:
    """Return the fields of a PodDisruptionBudget that are copied."""
    return {"spec": {key: budget["spec"][key] for key in _COPIED if key in budget["spec"]}}


def copied_spec(budget: Json, peering: Peering, available: int) -> Json:
    """Return the spec of the budget's copy, which keeps `available` of the peering's pods up."""
    spec: Json = content(budget)["spec"]
    labels = spec["selector"].get("matchLabels", {}) | peering.labels
    return spec | {
        "selector": spec["selector"] | {"matchLabels": labels},
        "minAvailable": available,
    }


def min_available(budget: Json, ready: int) -> int:
    """Return the copy's minAvailable, given that `ready` of the budget's pod copies are Ready."""
    status = budget.get("status") or {}
    # Below zero while the workload has too few, so that the next Ready pod is not up for eviction.
    spare = status.get("currentHealthy", 0) - status.get("desiredHealthy", 0)
    current = status.get("observedGeneration") == budget["metadata"].get("generation")
    allowed = status.get("disruptionsAllowed", 0) if current else 0
    return max(0, ready - int(min(allowed, spare)))


def allowing_one(budget: Json) -> Json:
    """Return the budget as if it had `maxUnavailable: 1`, if it would never allow an eviction.

    A guest's budgets count this way, so that none holds up the provider's drain for ever.
    """
    status = budget.get("status") or {}
    expected = status.get("expectedPods", 0)
    if not expected or status.get("desiredHealthy", 0) < expected:
        return budget
    allowed = int(status.get("currentHealthy", 0) >= expected)
    return budget | {
        "status": status | {"desiredHealthy": expected - 1, "disruptionsAllowed": allowed}
    }


def next_min_available(
    last: MinAvailable | None, budget: Json, ready: int, now: float
) -> MinAvailable:
    """Work out the copy's next minAvailable.

    The number rises at once. It falls only after the consumer's budget has changed, and the lower
    number has stood for SETTLE seconds.
    """
    version = budget["metadata"]["resourceVersion"]
    if last and last.version == version:
        ready = max(ready, last.ready)  # The consumer has yet to count the pods that went.
    proposed = min_available(budget, ready)
    since = last.since if last and last.proposed == proposed else now
    written = max(proposed, last.written) if last and now < since + SETTLE else proposed
    return MinAvailable(written, proposed, since, version, ready)


def selects(selector: Json | None, labels: Mapping[str, str]) -> bool:
    """Whether a LabelSelector matches `labels`. An empty one matches all, and None nothing."""
    if selector is None or not (selector.get("matchLabels") or {}).items() <= labels.items():
        return False
    for each in selector.get("matchExpressions") or []:
        by_value = each["operator"] in ("In", "NotIn")
        found = labels.get(each["key"]) in each["values"] if by_value else each["key"] in labels
        if found != (each["operator"] in ("In", "Exists")):
            return False
    return True


class Budgets(Reflector):
    resources = consumer_resources = (BUDGETS,)

    def __init__(self, context: Context) -> None:
        super().__init__(context, CopyStore(context.view, BUDGETS, content))
        # By provider namespace and name: each unfinished copy's labels, and whether it is Ready.
        self._pods: dict[str, dict[str, tuple[Mapping[str, str], bool]]] = {}
        self._minimums: dict[Key, MinAvailable] = {}  # By the key of the budget's copy.
        self.controller.watch(self.view.copies, self._pod_copy_changed)

    def can_decide(self, remote: str) -> bool:
        """Whether the pods' copies in the provider's namespace have been listed."""
        return self.view.copies.covers(remote)

    def copy_of(self, original: Json, remote: str) -> Json | None:
        """Return the copy's spec with its minAvailable, or None if no pod's copy is selected."""
        key, selector = (remote, key_of(original)[1]), original["spec"].get("selector")
        pods = self._pods.get(key[0], {}).values()
        readiness = [ready for labels, ready in pods if selects(selector, labels)]
        if not readiness:
            self._minimums.pop(key, None)
            return None
        now = time.monotonic()
        peering = self.view.peering
        is_guest = peering.remote_id == guest_id(peering.remote_name)
        counted = allowing_one(original) if is_guest else original
        minimum = next_min_available(self._minimums.get(key), counted, sum(readiness), now)
        self._minimums[key] = minimum
        if minimum.written != minimum.proposed:
            self.controller.add(key, minimum.since + SETTLE - now)
        return {"spec": copied_spec(original, peering, minimum.written)}

    def changed(self, key: Key, original: Json | None) -> None:
        """When a PodDisruptionBudget is deleted, forget its copies' minAvailable."""
        for place in () if original else self.places_of(key):
            self._minimums.pop(place, None)

    def _pod_copy_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Note a pod copy's labels and readiness. On a change, yield its namespace's budgets."""
        remote, name = key
        pods = self._pods.setdefault(remote, {})
        before = pods.pop(name, None)
        if new and not finished(new):
            ready = condition(new, "Ready").get("status") == "True" and not deleting(new)
            pods[name] = new["metadata"].get("labels") or {}, ready
        if not pods:
            del self._pods[remote]
        if pods.get(name) != before:
            yield from self.places_in(remote)
