"""Registers the Node in the consumer, and keeps it up to date."""

import asyncio
import logging
import time
from collections.abc import Callable

from vk.kube.api import JSON_PATCH, Api
from vk.kube.cache import Cache
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.kube.resources import NODES, Json, timestamp
from vk.logs import FaultLog
from vk.node import objects
from vk.node.objects import DesiredNode
from vk.peering.names import PROVIDER_ANNOTATION

log = logging.getLogger(__name__)

SYNC_INTERVAL = 1.0  # Between comparisons with the cached Node. It bounds the rate of writes.
READ_INTERVAL = 10.0  # Between GETs of the Node, in case its watch has gone silent.
READ_TIMEOUT = 8.0
_METADATA = ("resourceVersion", "labels", "annotations", "finalizers")


class Registration:
    def __init__(self, api: Api, name: str) -> None:
        self.cache = Cache(api, NODES, fields=f"metadata.name={name}")
        self.cache.listen(self._changed)
        self._api = api
        self._name = name
        self._changes = 0
        # The value of `_changes` when the last GET was sent, and the Node that it returned.
        self._direct: tuple[int, Json | None] | None = None
        self._in_sync: tuple[Json, DesiredNode] | None = None  # The last pair that needed no write.

    @property
    def node(self) -> Json | None:
        """The Node, from the cache or from the last GET, whichever is newer. Do not edit it."""
        if self._direct and self._direct[0] == self._changes:
            return self._direct[1]
        return self.cache.get(("", self._name))

    @property
    def annotations(self) -> dict[str, str]:
        return (self.node or {}).get("metadata", {}).get("annotations") or {}

    @property
    def port(self) -> int | None:
        """The kubelet port that the consumer knows, which may be another replica's."""
        endpoints = (self.node or {}).get("status", {}).get("daemonEndpoints", {})
        return endpoints.get("kubeletEndpoint", {}).get("Port") or None

    async def run(self, desired: Callable[[], DesiredNode]) -> None:
        """Write the Node whenever it differs from `desired`.

        Raises VkError if the Node is not vk's, or belongs to another provider.
        """
        faults = FaultLog(log)
        await self.cache.synced.wait()
        read_at = time.monotonic() + READ_INTERVAL
        try:
            while True:
                try:
                    if time.monotonic() >= read_at:
                        read_at = time.monotonic() + READ_INTERVAL
                        await self._read()
                    await self._write(desired())
                    faults.clear("the Node is up to date again")
                except KubeError as error:
                    if isinstance(error, ApiError) and error.status in (404, 409):
                        read_at = 0.0  # The known Node is out of date, so read it again.
                    elif not isinstance(error, Unreachable):
                        faults.report(f"cannot write the Node: {error}")
                await asyncio.sleep(SYNC_INTERVAL)
        finally:
            self._direct = None

    async def confirmed(self, provider_id: Callable[[], str | None]) -> None:
        """Wait until the provider that answers is the one that the Node's annotation names.

        Any other cluster has none of the copies, so every pod would be reported as lost.
        """
        while True:
            if provider_id() and self.annotations.get(PROVIDER_ANNOTATION) == provider_id():
                return
            await asyncio.sleep(SYNC_INTERVAL / 10)

    def _changed(self, _old: Json | None, _new: Json | None) -> None:
        """Count a change of the cached Node, which makes the cache newer than the last GET."""
        self._changes += 1

    async def _read(self) -> None:
        """GET the Node from the consumer. `node` returns the result until the cache changes."""
        changes = self._changes
        self._direct = changes, await self._api.find(NODES.named(self._name), timeout=READ_TIMEOUT)

    async def _write(self, desired: DesiredNode) -> None:
        """Create the Node, or patch its status and metadata if they differ from `desired`."""
        node = self.node
        objects.check_ours(node, desired.provider_id)
        if node is None:
            # The status is included, so that a Node which was deleted comes back Ready.
            new = objects.updated(objects.new_node(self._name), desired, timestamp())
            await self._api.create(NODES.at(), new)
            log.info("registered the Node %s", self._name)
            return
        if (node, desired) == self._in_sync:
            return
        new = objects.updated(node, desired, timestamp())
        if new == node:
            self._in_sync = node, desired
            return
        # Not a PUT: a stale one would be refused for changing taints, and not with a 409.
        fields = {f"/metadata/{key}": new["metadata"].get(key, []) for key in _METADATA}
        patch = [
            {"op": "add", "path": path, "value": value}
            for path, value in {**fields, "/status": new["status"]}.items()
        ]
        await self._api.patch(NODES.of(new, "status"), patch, JSON_PATCH)
