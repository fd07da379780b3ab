"""Keeps a replica's listeners current and, while it leads, the cluster's slices."""

import asyncio
import contextlib
import logging
import time

from prometheus_client import Gauge

from vk.gateway import ports, replicas, shares, slices
from vk.gateway.directory import pack, unpack
from vk.gateway.ports import PortTable
from vk.gateway.relay import Relay
from vk.gateway.side import Side
from vk.gateway.slices import Layout
from vk.gateway.writer import Writer
from vk.kube.cache import Key
from vk.kube.resources import CONFIG_MAPS, Json
from vk.network import gateway_name

log = logging.getLogger(__name__)

RESYNC = 10.0  # Quarantines end and caches go stale with no event.
MIN_PAUSE = 0.02
# A pass blocks the traffic, so the pause after it is this many times as long as the pass.
PAUSE_FACTOR = 4

_KEY = "ports"

PORTS_IN_USE = Gauge("vk_gateway_ports", "Ports that stand for endpoints in the other cluster.")


class Controller:
    def __init__(self, side: Side, relay: Relay, changed: asyncio.Event) -> None:
        self._side = side
        self._parts = parts = side.parts
        self._relay = relay
        self._changed = changed
        self._place = parts.settings.namespace, gateway_name(parts.settings.peering.name)
        self._table = PortTable()
        self._lack: str | None = None
        kinds = (side.services, side.slices, parts.config_maps)
        self._writer = Writer(parts.api, parts.settings, kinds)
        parts.config_maps.listen(self._config_map_changed)

    @property
    def error(self) -> str | None:
        return self._lack or next(iter(self._writer.errors.values()), None)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._writer.run())
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RESYNC):
                        await self._changed.wait()
                self._changed.clear()
                began = time.process_time()
                try:
                    self._lead(self.refresh())
                except Exception:  # A restart would cut every connection, and meet the same fault.
                    log.exception("cannot bring the gateway up to date")
                await asyncio.sleep(max(MIN_PAUSE, PAUSE_FACTOR * (time.process_time() - began)))

    def refresh(self) -> Layout:
        parts, settings = self._parts, self._parts.settings
        own = filter(settings.owns, self._side.services.in_namespace(settings.namespace))
        layout = Layout(
            settings.peering.name,
            settings.namespace,
            {service["metadata"]["name"]: service for service in own},
            self._table.ports,
            replicas.carriers(parts.replicas.alive()),
        )
        self._side.refresh(layout)
        self._relay.set_listeners(self._table.listeners())
        parts.links.set_replicas(parts.replicas.behind_service())
        PORTS_IN_USE.set(len(self._table.ports))
        return layout

    def _lead(self, layout: Layout) -> None:
        leading = self._parts.replicas.leading
        objects = self._side.lead(leading)
        if not leading:
            self._lack = None
            self._writer.pause()
            return
        remotes = shares.within_addresses(everything := self._side.remotes())
        wanted = slices.targets(remotes)
        table = ports.allocate(self._table, wanted, self._ports_in_slices(), int(time.time()))
        self._lack = None
        if len(remotes) < len(everything):
            self._lack = f"the Services need over {shares.MAX_ADDRESSES} addresses. Expose fewer"
        elif not wanted <= table.ports.keys():
            self._lack = "the ports are taken or were in use too recently, so new endpoints wait"
        # The slices use a new port only once the stored table has it, so all replicas agree.
        self._writer.want([*objects, self._config_map(table), *layout.objects(remotes)])

    def _ports_in_slices(self) -> set[int]:
        own = filter(self._parts.settings.owns, self._side.slices.everything())
        return {port["port"] for each in own for port in each.get("ports") or []}

    def _config_map(self, table: PortTable) -> Json:
        meta = {"namespace": self._place[0], "name": self._place[1]}
        if stored := self._parts.config_maps.get(self._place):
            meta["resourceVersion"] = stored["metadata"]["resourceVersion"]
        return CONFIG_MAPS.new(meta, binaryData={_KEY: pack(table)})

    def _config_map_changed(self, key: Key) -> None:
        # If it was deleted or damaged, the last table stays in use and is written again.
        if key == self._place and (stored := self._parts.config_maps.get(key)):
            with contextlib.suppress(KeyError, ValueError):
                table = unpack(PortTable, stored["binaryData"][_KEY])
                table.listeners()
                self._table = table
        self._changed.set()
