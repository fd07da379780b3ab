"""The two ConfigMaps in which the agent tells vk its report and the provider's usage."""

import asyncio
import logging
import time

import msgspec

from vk import __version__
from vk.agent.namespaces import Namespaces
from vk.kube.cache import Cache
from vk.kube.errors import KubeError
from vk.kube.resources import CONFIG_MAPS, QUOTAS, Json
from vk.logs import FaultLog
from vk.node import usage
from vk.node.agent_health import REPORT_KEY
from vk.peering import layout
from vk.peering.names import Peering
from vk.peering.release import Release
from vk.peering.report import AgentReport

log = logging.getLogger(__name__)

POLL = 0.2  # Conditions have no listeners, and comparing a few of them costs nothing.
USAGE_INTERVAL = 0.5  # The least time between two writes of the usage.
# A larger usage is written less often, to spare etcd: every 10 s or so for 5,000 nodes.
USAGE_BYTES_PER_SECOND = 16 << 10
RETRY = 2.0
# What somebody else has written stays for this long, so that two replicas never fight.
OVERWRITE_AFTER = 5.0
# A replica that has a fault gives way for longer, since the other may be doing the work.
OVERWRITE_AFTER_WITH_FAULT = 60.0


class Published:
    """A ConfigMap that the agent keeps. It comes back if it is deleted or edited."""

    def __init__(self, release: Release, peering: Peering, name: str, field: str) -> None:
        self.cache = release.cache(CONFIG_MAPS, name)
        self._api = release.api
        labels = layout.APP_LABELS | peering.labels
        self._metadata = {"namespace": release.namespace, "name": name, "labels": labels}
        self._key = release.namespace, name
        self._field = field  # `data` or `binaryData`.
        self._written: Json | None = None
        self._agreed_at = 0.0  # When the ConfigMap last had this replica's contents.
        self._faults = FaultLog(log)

    async def keep(self, contents: Json, overwrite_after: float = OVERWRITE_AFTER) -> None:
        """Write `contents` if they are new, or the ConfigMap has lost them. Call this often."""
        stored, now = self.cache.get(self._key), time.monotonic()
        if stored and contents.items() <= (stored.get(self._field) or {}).items():
            self._written, self._agreed_at = contents, now
        elif not stored or contents != self._written or now - self._agreed_at > overwrite_after:
            new = CONFIG_MAPS.new(self._metadata, **{self._field: contents})
            try:
                await self._api.apply(CONFIG_MAPS.of(new), new)
                self._written, self._agreed_at = contents, now
                self._faults.clear(f"writing the ConfigMap {self._key[1]} again")
            except KubeError as error:
                self._faults.report(f"cannot write the ConfigMap {self._key[1]}: {error}")
                await asyncio.sleep(RETRY)


async def publish_report(release: Release, peering: Peering, namespaces: Namespaces) -> None:
    """Keep the agent's conditions in the ConfigMap vk-NAME-status, until cancelled.

    Nothing is written before each namespace has been tried once.
    """
    published = Published(release, peering, layout.status_name(release.name), "data")
    async with asyncio.TaskGroup() as group:
        group.create_task(published.cache.run())
        while True:
            if namespaces.observed is not None:
                report = AgentReport(
                    version=__version__,
                    observed=namespaces.observed,
                    conditions=release.conditions.all(),
                    namespaces=sorted(peering.namespaces.values()),
                    network=release.live.options.network,
                )
                healthy = all(each.ok for each in report.conditions)
                await published.keep(
                    {REPORT_KEY: msgspec.json.encode(report).decode()},
                    OVERWRITE_AFTER if healthy else OVERWRITE_AFTER_WITH_FAULT,
                )
            await asyncio.sleep(POLL)


async def publish_usage(release: Release, peering: Peering) -> None:
    """Keep other tenants' requests in the ConfigMap vk-NAME-usage, until cancelled.

    Nothing is written before the provider's pods and quotas have been listed.
    """
    published = Published(release, peering, usage.config_map_name(release.name), "binaryData")
    changed = asyncio.Event()
    pods = usage.PodRequests(release.api, peering, changed.set)
    quotas = Cache(release.api, QUOTAS, trim=lambda quota: {"metadata": usage.key_metadata(quota)})
    quotas.listen(lambda old, new: None if old and new else changed.set())
    release.live.listen(changed.set)
    async with asyncio.TaskGroup() as group:
        for part in (published.cache, pods, quotas):
            group.create_task(part.run())
        await pods.synced.wait()
        await quotas.synced.wait()
        contents: Json = {}
        while True:
            if changed.is_set() or not contents:
                changed.clear()
                limited = {namespace for namespace, _ in quotas.keys()}  # noqa: SIM118
                unlimited = sorted(set(peering.namespaces.values()) - limited)
                contents = usage.pack(usage.Usage(pods.by_node, unlimited))
            await published.keep(contents)
            size = sum(map(len, contents.values()))
            await asyncio.sleep(max(USAGE_INTERVAL, size / USAGE_BYTES_PER_SECOND))
