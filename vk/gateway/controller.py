"""Keeps a replica's listeners up to date and, in the leader, the gateway's EndpointSlices."""

import asyncio
import contextlib
import logging
import time

from prometheus_client import Gauge

from vk.gateway import replicas, slices
from vk.gateway.background import in_thread
from vk.gateway.closed_ports import ClosedPorts
from vk.gateway.directory import pack, unpack
from vk.gateway.owners import Owners
from vk.gateway.plan import plan
from vk.gateway.ports import PORTS, PortTable
from vk.gateway.problems import Problem
from vk.gateway.side import Side
from vk.gateway.slices import Layout
from vk.gateway.writer import Wanted, Writer
from vk.kube.cache import Key
from vk.kube.resources import CONFIG_MAPS, Json
from vk.link.relay import Relay
from vk.peering.network import SERVICE_LABEL, gateway_name

log = logging.getLogger(__name__)

RESYNC = 10.0  # Quarantines end and caches go stale with no event.
MIN_PAUSE = 0.02
MAX_PAUSE = 1.0  # Every namespace's changes wait for the next pass.
# kube-proxy may take this long to set up a ClusterIP, and a client that dials it earlier hangs.
PROXY_DELAY = 3.0

_PORTS_KEY = "ports"
_SERVICE_KEY = "service"

PORTS_IN_USE = Gauge("vk_gateway_ports", "Ports that stand for endpoints in the other cluster.")


class Controller:
    def __init__(self, side: Side, relay: Relay, changed: asyncio.Event) -> None:
        self._side = side
        self._parts = parts = side.parts
        self._relay = relay
        self._changed = changed
        self._key = parts.settings.namespace, gateway_name(parts.settings.peering.name)
        self._table = PortTable()
        self._listeners: dict[tuple[str, int], str] = {}
        self._listed: dict[Key, tuple[int, ...]] = {}  # The ports in each of the gateway's slices.
        # For each slice of a stand-in: that Service's name, and when kube-proxy will have it.
        self._proxied_at: dict[Key, tuple[str, float]] = {}
        self._running = False
        self._closed_ports = ClosedPorts(parts.links.ask, self._set_listeners)
        relay.on_not_accepted(self._closed_ports.suspect)
        kinds = (side.services, side.slices, parts.config_maps)
        self._owners = Owners(parts.api, parts.settings)
        self._writer = Writer(parts.api, parts.settings, self._owners, kinds, side.events.report)
        parts.config_maps.listen(self._config_map_changed)
        side.slices.listen(self._slice_changed)

    @property
    def error(self) -> str | None:
        """Why the gateway cannot write all the objects that it should, or None."""
        if len(self._table.ports) >= len(PORTS):
            return "the ports are taken or were in use too recently, so new endpoints wait"
        return next(iter(self._writer.errors.values()), None)

    async def run(self) -> None:
        """Run the writer, and reconcile after each change and every RESYNC, until cancelled."""
        namespace, self._running = self._key[0], True
        async with asyncio.TaskGroup() as group:
            group.create_task(self._writer.run())
            group.create_task(self._closed_ports.run())
            group.create_task(self._owners.retire_earlier(lambda: self._parts.replicas.leading))
            group.create_task(
                self._parts.own_service.run(
                    self._may_restore_service, lambda: self._owners.reference(namespace)
                )
            )
            while True:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(RESYNC):
                        await self._changed.wait()
                self._changed.clear()
                await asyncio.sleep(min(MAX_PAUSE, max(MIN_PAUSE, await self.refresh())))

    async def refresh(self) -> float:
        """Reconcile once, and return how many seconds to pause before the next pass."""
        try:
            return await self._refresh()
        except Exception:  # A restart would cut every connection, and meet the same fault.
            log.exception("cannot bring the gateway up to date")
            return MAX_PAUSE

    async def _refresh(self) -> float:
        """Update the listeners and, in the leader, give the writer the objects that are wanted."""
        parts, settings, side = self._parts, self._parts.settings, self._side
        self._set_listeners()
        parts.links.set_replicas(parts.replicas.behind_service())
        # Read together, so that the new table replaces only the one that it was made from.
        table, stored = self._table, parts.config_maps.get(self._key)
        leading, available = parts.replicas.leading, replicas.available(parts.replicas.alive())
        listed, now = dict(self._listed), time.monotonic()
        proxied = {name for name, since in self._proxied_at.values() if since <= now}

        def work() -> tuple[set[str], list[Wanted], list[Problem]]:
            own = filter(settings.owns, side.services.in_namespace(settings.namespace))
            stand_ins = {service["metadata"]["name"]: service for service in own}
            layout = Layout(
                *(settings.peering.name, self._key[0], stand_ins, table.ports, available),
                in_consumer=settings.side == "consumer",
                has_cilium=side.has_cilium,
                written=listed,
                proxied=proxied,
                blocks=side.member_blocks(),
            )
            remotes, found = side.refresh(layout, leading)
            ready = slices.ready_tcp_targets(remotes)
            if not leading:
                return ready, [], []
            in_slices = {
                (settings.tenant_of(namespace), port)
                for (namespace, _), numbers in listed.items()
                for port in numbers
            }
            made = plan(remotes, layout, table, in_slices, int(time.time()))
            wanted: list[Wanted] = [(None, self._config_map(made.table, stored)), *made.objects]
            return ready, wanted, found + made.problems

        (ready, objects, found), rest = await in_thread(work)
        self._closed_ports.set_ready(ready)
        leading = leading and parts.replicas.leading
        more = side.lead(leading)
        if leading:
            self._writer.want([*((None, each) for each in more), *objects])
            for problem in found:
                side.events.report(problem)
        else:
            self._writer.pause()
        return rest

    def _set_listeners(self) -> None:
        """Listen on the table's ports, apart from those whose endpoint refuses connections."""
        closed = self._closed_ports.closed
        self._relay.set_listeners({k: to for k, to in self._listeners.items() if to not in closed})

    def _may_restore_service(self) -> bool:
        """True if this replica leads, unless all replicas are stopping, as in an uninstall."""
        siblings = self._parts.replicas
        return siblings.leading and not all(each.draining for each in siblings.alive())

    def _slice_changed(self, key: Key) -> None:
        """Record the ports that one of the gateway's own EndpointSlices lists, and its age."""
        settings, found = self._parts.settings, self._side.slices.get(key)
        if not found or not settings.owns(found):
            self._listed.pop(key, None)
            self._proxied_at.pop(key, None)
            return
        self._listed[key] = tuple(each.get("port", 0) for each in found.get("ports") or [])
        if key[0] == settings.namespace and key not in self._proxied_at:
            name = found["metadata"]["labels"].get(SERVICE_LABEL, "")
            delay = PROXY_DELAY if self._running else 0  # Otherwise it is older than this replica.
            self._proxied_at[key] = name, time.monotonic() + delay
            asyncio.get_running_loop().call_later(delay + MIN_PAUSE, self._changed.set)

    def _config_map(self, table: PortTable, stored: Json | None) -> Json:
        """Build the ConfigMap that stores the port table and the gateway's saved Service."""
        meta = {"namespace": self._key[0], "name": self._key[1]}
        if stored:
            meta["resourceVersion"] = stored["metadata"]["resourceVersion"]
        data = {_SERVICE_KEY: self._parts.own_service.saved}
        return CONFIG_MAPS.new(meta, data=data, binaryData={_PORTS_KEY: pack(table)})

    def _config_map_changed(self, key: Key) -> None:
        """Load the port table and the saved Service from their ConfigMap, and reconcile."""
        # If it was deleted or damaged, the last table stays in use and is written again.
        if key == self._key and (stored := self._parts.config_maps.get(key)):
            own = self._parts.own_service
            own.saved = own.saved or stored.get("data", {}).get(_SERVICE_KEY, "")
            with contextlib.suppress(KeyError, ValueError):
                table = unpack(PortTable, stored["binaryData"][_PORTS_KEY])
                self._listeners, self._table = table.listeners(), table
                PORTS_IN_USE.set(len(table.ports))
        self._changed.set()
