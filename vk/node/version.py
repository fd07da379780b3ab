"""Polls a cluster's version, which an upgrade can change while vk is running."""

import asyncio
import contextlib

from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.errors import KubeError

INTERVAL = 15.0
TIMEOUT = 10.0


class Version:
    def __init__(self, api: Api) -> None:
        self.current = ""  # Empty until the cluster has answered.
        self._api = api

    async def run(self) -> None:
        """Keep `current` up to date until cancelled. After a failure the last version stays."""
        while True:
            with contextlib.suppress(KubeError):  # The Lease and ProviderHealth report outages.
                self.current = await cluster.version(self._api, TIMEOUT)
            await asyncio.sleep(INTERVAL)
