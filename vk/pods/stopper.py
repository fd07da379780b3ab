"""Stops every copy when `vk unpeer --force` asks for that, and tells it which ones still run."""

import asyncio
import logging

from vk.copies import stopping
from vk.copies.view import View
from vk.kube.errors import KubeError
from vk.kube.resources import PODS
from vk.logs import FaultLog
from vk.pods.copier import Copier

log = logging.getLogger(__name__)

INTERVAL = 1.0  # Until the request comes, a round only looks at the cached Node.


class Stopper:
    def __init__(self, view: View, copier: Copier) -> None:
        # The copies that may still run. None unless the last round listed them in the provider.
        self.running: list[str] | None = None
        self._view = view
        self._copier = copier

    async def run(self) -> None:
        faults = FaultLog(log)
        try:
            while True:
                try:
                    self.running = await self._stop()
                except KubeError as error:
                    self.running = None
                    faults.report(f"cannot stop the copies for `vk unpeer`: {error}", error.code)
                await asyncio.sleep(INTERVAL)
        finally:
            self.running = None

    async def _stop(self) -> list[str] | None:
        """Delete every copy and return those that may still run, or None if no stop was asked."""
        view = self._view
        if (limit := view.stop_within) is None:
            return None
        on_their_way = set(self._copier.creating)  # The list may come too early to show these.
        copies = []
        for scope in view.peering.watch_scopes:
            query = {"labelSelector": view.peering.selector}
            copies += await view.provider.items(PODS.at(scope), query)
        copies = await stopping.with_recorded(view.provider, copies, list(view.pods.values()))
        return sorted(on_their_way.union(await stopping.stop(view.provider, copies, limit)))
