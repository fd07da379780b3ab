"""The RoleBindings that own what a gateway writes.

Each object is owned by the gateway's RoleBinding in its namespace. So when the gateway loses its
rights there, the garbage collector removes the objects, and nothing stays on users' Services.
"""

import asyncio
import logging
import time
from collections.abc import Callable

from vk.gateway.settings import Settings
from vk.kube.api import Api
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import ENDPOINT_SLICES, ROLE_BINDINGS, Json
from vk.peering.network import gateway_role, namespace_role

log = logging.getLogger(__name__)

FRESH = 2.0  # How long a binding's UID is trusted. A binding that is made again has another.
RETIRE_INTERVAL = 5.0


class Owners:
    """Finds the gateway's RoleBinding in each namespace, and retires those of an earlier chart."""

    def __init__(self, api: Api, settings: Settings) -> None:
        self._api = api
        self._settings = settings
        consumer_id = settings.peering.consumer_id if settings.side == "provider" else None
        # The chart's binding in the gateway's own namespace. Earlier charts made it everywhere.
        self._from_chart = gateway_role(settings.peering.name, consumer_id)
        self._from_controller = namespace_role(settings.peering.name, consumer_id)
        self._known: dict[str, tuple[float, Json]] = {}

    async def reference(self, namespace: str) -> Json:
        """Return an owner reference to the gateway's RoleBinding in the namespace."""
        now = time.monotonic()
        if now > self._known.get(namespace, (0.0, {}))[0]:
            is_home = namespace == self._settings.namespace
            binding = None if is_home else await self._find(namespace, self._from_controller)
            binding = binding or await self._api.get(ROLE_BINDINGS.at(namespace, self._from_chart))
            self._known = {name: each for name, each in self._known.items() if each[0] > now}
            self._known[namespace] = now + FRESH, _reference_to(binding)
        return self._known[namespace][1]

    async def retire_earlier(self, is_leading: Callable[[], bool]) -> None:
        """Delete the RoleBindings that an earlier chart made for the gateway, and then return.

        The earlier gateway needs them for as long as it leads, so only a leader does this.
        """
        left = self._written_namespaces()
        while left := left & self._written_namespaces():
            await asyncio.sleep(RETIRE_INTERVAL)
            for namespace in sorted(left):
                try:
                    if is_leading() and await self._retire(namespace):
                        left.remove(namespace)
                except KubeError as error:
                    log.debug("cannot retire the earlier RoleBinding in %s: %s", namespace, error)

    def _written_namespaces(self) -> set[str]:
        """Return this cluster's names for the offloaded namespaces, where the gateway writes."""
        mapped = self._settings.peering.namespaces
        return set(mapped if self._settings.side == "consumer" else mapped.values())

    async def _retire(self, namespace: str) -> bool:
        """Give the earlier binding's slices to its successor, and delete it. True once gone."""
        if not (earlier := await self._find(namespace, self._from_chart)):
            return True
        if not (successor := await self._find(namespace, self._from_controller)):
            return False
        self._known.pop(namespace, None)
        owners = {"metadata": {"ownerReferences": [_reference_to(successor)]}}
        selector = {"labelSelector": ",".join(map("=".join, self._settings.labels.items()))}
        for each in await self._api.items(ENDPOINT_SLICES.at(namespace), selector):
            await self._api.patch(ENDPOINT_SLICES.of(each), owners)
        await self._api.delete(ROLE_BINDINGS.at(namespace, self._from_chart), uid=_uid(earlier))
        return True

    async def _find(self, namespace: str, name: str) -> Json | None:
        """Return a binding or None. The right to read a binding comes with it, so 403 is None."""
        try:
            return await self._api.find(ROLE_BINDINGS.at(namespace, name))
        except ApiError as error:
            if error.status != 403:
                raise
            return None


def _uid(binding: Json) -> str:
    return str(binding["metadata"]["uid"])


def _reference_to(binding: Json) -> Json:
    kind = {"apiVersion": ROLE_BINDINGS.api_version, "kind": ROLE_BINDINGS.kind}
    return kind | {"name": binding["metadata"]["name"], "uid": _uid(binding)}
