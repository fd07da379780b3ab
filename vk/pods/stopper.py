"""Stops every copy when `vk unpeer --force` asks for that, and tells it which ones still run."""

import asyncio
import logging

from vk.copies import marks, stopping
from vk.copies.view import View
from vk.kube import parallel
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import PODS, Json
from vk.kube.status import finished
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
        """Until cancelled, stop the copies whenever that is asked for, and update `running`."""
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
        remotes = list(view.local)
        listed = dict(zip(remotes, await parallel.each(self._list, remotes), strict=True))
        copies = [copy for each in listed.values() for copy in each or []]
        unseen, pods = set(), []
        for pod in view.pods.values():
            record = marks.record_on(pod)
            if record and listed.get(record.namespace) is None and not finished(pod):
                unseen.add(f"{record.namespace}/{record.name}")
            else:
                pods.append(pod)
        copies = await stopping.with_recorded(view.provider, copies, pods)
        return sorted({*on_their_way, *unseen, *await stopping.stop(view.provider, copies, limit)})

    async def _list(self, remote: str) -> list[Json] | None:
        """List the peering's pods in a provider's namespace. Returns None if that is forbidden."""
        query = {"labelSelector": self._view.peering.selector}
        try:
            return await self._view.provider.items(PODS.at(remote), query)
        except ApiError as error:
            if error.status != 403:
                raise
            return None
