"""Whether the provider answers, and which cluster it is."""

import asyncio
import logging
import time

from prometheus_client import Gauge

from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.backoff import jitter
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.logs import FaultLog

log = logging.getLogger(__name__)

PROBE_INTERVAL = 5.0
RETRY_INTERVAL = 2.0
PROBE_TIMEOUT = 10.0
# How long the provider may fail before the Node is NotReady, which starts evictions. A restart of
# the provider's API server takes less.
GRACE = 30.0

REACHABLE = Gauge("vk_provider_reachable", "1 while the provider answers vk's requests.")


def explained(error: KubeError, guest: str | None) -> KubeError:
    """Return `error`, with the usual cause added if the provider rejected vk's credentials."""
    if not isinstance(error, ApiError) or error.status != 401:
        return error
    what = f"the invitation of {guest}" if guest else "vk's credentials, or they have expired"
    rejected = KubeError(f"{error}, so it has revoked {what}")
    rejected.code = error.code
    return rejected


class ProviderHealth:
    """Probes the provider, and keeps its cluster ID and the last probe's error."""

    def __init__(self, api: Api, guest: str | None = None) -> None:
        self.cluster_id: str | None = None
        self.error: KubeError | None = None
        self._api = api
        self._guest = guest
        self._failing_since = 0.0

    @property
    def outage(self) -> tuple[str, str] | None:
        """The reason and message for NotReady once probes have failed for GRACE, else None."""
        if self.error is None or time.monotonic() - self._failing_since < GRACE:
            return None
        unreachable = isinstance(self.error, Unreachable)
        return "ProviderUnreachable" if unreachable else "ProviderRefused", str(self.error)

    async def run(self) -> None:
        """Keep probing the provider, and record its cluster ID or the error, until cancelled."""
        faults = FaultLog(log)
        while True:
            if self.error is None:
                self._failing_since = time.monotonic()  # In case this probe fails.
            try:
                self.cluster_id = await cluster.cluster_id(self._api, PROBE_TIMEOUT)
                self.error = None
                faults.clear("the provider answers again")
            except KubeError as error:
                self.error = explained(error, self._guest)
                faults.report(str(self.error), error.code)
            REACHABLE.set(self.error is None)
            await asyncio.sleep(jitter(RETRY_INTERVAL) if self.error else PROBE_INTERVAL)
