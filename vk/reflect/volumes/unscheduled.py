"""Tells a pod why its claim keeps it from reaching the node.

The scheduler binds a pod only after all its claims are bound, so vk cannot hold such a pod, or
write its status. It can only give it an event.
"""

from collections.abc import Mapping

from vk.copies import labelled, marks
from vk.copies.events import Events
from vk.copies.marks import Held
from vk.copies.view import View
from vk.kube.cache import Key, key_of
from vk.kube.controller import Controller, Keys
from vk.kube.resources import CLAIMS, PODS, Json
from vk.peering.names import NODE_LABEL
from vk.reflect.volumes import objects, rules
from vk.reflect.volumes.inventory import Inventory

POLL = 15.0  # Only a namespace with a claim that vk cannot serve is polled.
POD_LAG = 1.0  # A pod is usually made just after its claim.
# Version 0 is answered from the API server's cache, which is recent enough for a warning.
_UNSCHEDULED = {"fieldSelector": "spec.nodeName=,status.phase=Pending", "resourceVersion": "0"}


class Unscheduled:
    """The controller that warns unscheduled pods. Each key is one of the consumer's namespaces."""

    def __init__(
        self, view: View, events: Events, inventory: Inventory, refused: Mapping[Key, Held]
    ) -> None:
        self._view = view
        self._events = events
        self._inventory = inventory
        self._refused = refused
        self._names: dict[str, set[str]] = {}  # The claims, by namespace.
        self.controller = Controller("unscheduled", self._reconcile, self._all_keys, view, 1)
        self.controller.watch(inventory.claims, self._claim_changed, POD_LAG)
        view.listen(self._namespaces_changed)

    def _namespaces_changed(self, remotes: set[str]) -> None:
        """Queue the consumer's namespaces that are mapped to these namespaces of the provider."""
        for remote in remotes & self._view.mapped.keys():
            self.controller.add((self._view.mapped[remote],))

    def _all_keys(self) -> Keys:
        """Return a key for each of the consumer's namespaces that has a claim."""
        return [(namespace,) for namespace in self._names]

    async def _reconcile(self, key: tuple[str]) -> None:
        """Warn each pending pod that is meant for the node and has a claim vk cannot serve."""
        (namespace,), node = key, self._view.peering.name
        if namespace not in self._view.peering.namespaces:
            return
        names = self._names.get(namespace, ())
        found = (self._inventory.claims.get((namespace, each)) for each in names)
        claims = {key_of(claim)[1]: claim for claim in found if claim}
        stuck = {name: why for name, claim in claims.items() if (why := self._obstacle(claim))}
        if stuck or any(map(rules.is_unbound, claims.values())):
            self.controller.add(key, POLL)
        if not stuck:
            return
        for pod in (await self._view.consumer.get(PODS.at(namespace), _UNSCHEDULED))["items"] or []:
            asks = (pod["spec"].get("nodeSelector") or {}).get(NODE_LABEL) == node
            for _, name in rules.claim_names(pod, mounted_only=False):
                if (why := stuck.get(name)) is None:
                    continue
                if asks or marks.annotation(claims[name], objects.SELECTED_NODE) == node:
                    self._events.warn(pod, why.reason, str(why))
                    if key_of(claims[name]) not in self._refused:
                        self._events.warn(claims[name], why.reason, str(why), CLAIMS)

    def _obstacle(self, claim: Json) -> Held | None:
        """Return why vk cannot serve the claim, or None if nothing is in the way."""
        if self._inventory.is_foreign(claim):
            return rules.foreign_claim_error(claim, self._view.peering)
        why = self._refused.get(key_of(claim))
        # The namespace is mapped by now, so the claim is about to be tried again.
        return None if why and why.reason == labelled.WAITING else why

    def _claim_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Update the names of the namespace's claims, and yield the namespace's key."""
        namespace, name = key
        names = self._names.setdefault(namespace, set())
        (names.add if new else names.discard)(name)
        if not names:
            del self._names[namespace]
        yield (namespace,)
