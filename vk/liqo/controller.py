"""Starts and stops a relay for each selected Node that the hook may serve."""

import asyncio
import itertools
import logging
from collections.abc import Sequence

from vk import __version__
from vk.kube.cache import Cache
from vk.kube.resources import NODES, Json
from vk.liqo.nodes import Kubelet, kubelet_of
from vk.liqo.relay import HookContext, Relay
from vk.peering.report import HookReport

log = logging.getLogger(__name__)

RESTART_SECONDS = 30.0
MAX_REFUSALS = 200  # Bounds the report, as a loose selector may match every node of a cluster.


class RelayController:
    def __init__(self, context: HookContext, selectors: Sequence[str]) -> None:
        self.synced = asyncio.Event()
        self._context = context
        self._caches = [Cache(context.api, NODES, labels=s, trim=_trim) for s in selectors]
        self._relays: dict[str, tuple[Relay, asyncio.Task[None]]] = {}
        self._refused: dict[str, str] = {}
        self._wake = asyncio.Event()
        for cache in self._caches:
            cache.listen(lambda *_: self._wake.set())

    @property
    def settled(self) -> bool:
        """Whether every relay has tried each server once, or has failed to get a certificate."""
        return all(relay.settled for relay, _ in self._relays.values())

    def report(self) -> HookReport:
        nodes = {
            name: relay.report()
            for name, (relay, task) in self._relays.items()
            if not task.cancelling()
        }
        refused = dict(itertools.islice(self._refused.items(), MAX_REFUSALS))
        return HookReport(__version__, self._context.distro, nodes, refused)

    async def run(self) -> None:
        """Watch the selected Nodes, and keep a relay running for each, until cancelled."""
        async with asyncio.TaskGroup() as group:
            for cache in self._caches:
                group.create_task(cache.run())
            for cache in self._caches:
                await cache.synced.wait()
            if not any(self._caches):
                log.info("no Node matches yet; each will be served as it appears")
            while True:
                self._wake.clear()
                self._reconcile(group)
                self.synced.set()
                await self._wake.wait()

    def _reconcile(self, group: asyncio.TaskGroup) -> None:
        """Start a relay for each Node that may be served, and cancel those of other Nodes."""
        nodes = {n["metadata"]["name"]: n for cache in self._caches for n in cache.values()}
        refused = {name: node["refusal"] for name, node in nodes.items() if "refusal" in node}
        for name, why in refused.items() - self._refused.items():
            log.warning("leaving %s alone: %s", name, why)
        self._refused = refused
        wanted = {name: node for name, node in nodes.items() if name not in refused}
        for name, (relay, task) in self._relays.items():
            gone = name not in wanted or wanted[name]["metadata"]["uid"] != relay.uid
            if gone and not task.cancelling():
                log.info("dropping the tunnels and the key of %s", name)
                task.cancel()
        for name, node in wanted.items():
            kubelet = Kubelet(*node["kubelet"])
            if name in self._relays:  # If that relay is stopping, its end causes another reconcile.
                self._relays[name][0].set_kubelet(kubelet)
            else:
                self._start(
                    group, name, Relay(name, node["metadata"]["uid"], kubelet, self._context)
                )

    def _start(self, group: asyncio.TaskGroup, name: str, relay: Relay) -> None:
        """Run the relay in a task. Its end causes a reconcile, which may start another."""

        async def run() -> None:
            try:
                await relay.run()
            except Exception:  # A fault in one node must not end the others.
                log.exception("serving %s failed, and will start again", name)
                await asyncio.sleep(RESTART_SECONDS)

        def done(_: object) -> None:
            del self._relays[name]
            self._wake.set()

        task = group.create_task(run())
        task.add_done_callback(done)
        self._relays[name] = relay, task


def _trim(node: Json) -> Json:
    """Reduce a Node to its identity and either its kubelet's address or why the hook skips it."""
    metadata = {key: node["metadata"][key] for key in ("name", "uid", "resourceVersion")}
    found = kubelet_of(node)
    if isinstance(found, str):
        return {"metadata": metadata, "refusal": found}
    return {"metadata": metadata, "kubelet": (found.ip, found.port)}
