"""The Node's Lease: its heartbeat, and the lock that lets one replica write."""

import asyncio
import contextlib
import hashlib
import logging
import os
import socket
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from prometheus_client import Gauge

from vk.kube.api import JSON_PATCH, Api
from vk.kube.backoff import jitter
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.kube.resources import LEASES, Json, timestamp
from vk.logs import FaultLog
from vk.names import PEERING_LABEL

log = logging.getLogger(__name__)

NAMESPACE = "kube-node-lease"
RENEW_INTERVAL = 5.0
RETRY_INTERVAL = 1.5  # Also how often a standby looks.
REQUEST_TIMEOUT = 8.0  # Leaves a second try within HOLD.
RELEASE_TIMEOUT = 3.0
# A holder that cannot renew stops writing after HOLD; another takes over after DURATION,
# which is well inside the 40 s after which the consumer calls a node NotReady.
HOLD = 18.0
DURATION = 25

LEADER = Gauge("vk_leader", "1 while this replica holds the Lease and writes.")


def replica_name(port: int) -> str:
    """The same after a restart, so that it need not wait for its own Lease to expire.

    Two live processes cannot share it, since they would share the port too.
    """
    place = f"{port}"
    with contextlib.suppress(OSError):
        place += Path("/proc/sys/kernel/random/boot_id").read_text()
        place += os.readlink("/proc/self/ns/net")
    return f"{socket.gethostname()}_{hashlib.sha256(place.encode()).hexdigest()[:10]}"


def describe_consumer_error(error: KubeError, repair: str) -> str:
    """What to tell the user when the consumer cannot be used."""
    if isinstance(error, ApiError) and error.status == 401:
        return f"the consumer rejects the node's certificate. {repair}"
    if isinstance(error, Unreachable) and error.untrusted:
        return f"{error}. Has its CA been replaced? {repair}"
    return f"{error}; waiting, and leaving running pods alone"


class Lease:
    def __init__(
        self, api: Api, name: str, replica: str, node: Callable[[], Json | None], repair: str
    ) -> None:
        self._api = api
        self._name = name
        self._replica = replica
        self._node = node
        self._repair = repair
        self._path = LEASES.at(NAMESPACE, name)
        self._held: Json | None = None
        self._rival: Json | None = None  # The spec last seen with another holder,
        self._rival_at = 0.0  # and since when, by our clock: clocks differ.
        self._faults = FaultLog(log)

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `lead` whenever this replica holds the Lease. Hands it over when cancelled."""
        try:
            while True:
                while (until := await self._try()) is None:
                    await asyncio.sleep(jitter(RETRY_INTERVAL))
                log.info("holding the Lease as %s", self._replica)
                with LEADER.track_inprogress():
                    async with asyncio.TaskGroup() as group:
                        leading = group.create_task(lead())
                        await self._keep(until)
                        log.warning("lost the Lease; changing nothing until it is back")
                        leading.cancel()
        finally:
            await self._release()

    async def _keep(self, until: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(until - time.monotonic()) as deadline:
                while self._rival is None:
                    # Counted from when the last renewal was sent, as `until` is.
                    await asyncio.sleep(until - HOLD + RENEW_INTERVAL - time.monotonic())
                    if renewed := await self._try():
                        until, left = renewed, renewed - time.monotonic()
                        deadline.reschedule(asyncio.get_running_loop().time() + left)
                    elif self._rival is None:
                        await asyncio.sleep(jitter(RETRY_INTERVAL))

    async def _try(self) -> float | None:
        """Take or renew the Lease. Returns until when that lets us write."""
        try:
            until = await self._take()
        except KubeError as error:
            status = error.status if isinstance(error, ApiError) else None
            if status:
                self._held = None  # It may have been deleted, or restored to another version.
            if status not in (404, 409):
                self._faults.report(describe_consumer_error(error, self._repair))
            return None
        self._faults.clear("the consumer answers again")
        return until

    async def _take(self) -> float | None:
        lease = self._held or await self._api.find(self._path, timeout=REQUEST_TIMEOUT)
        if not self._is_free(lease):
            return None
        body, until = self._renewed(lease), time.monotonic() + HOLD
        if lease:
            self._held = await self._api.replace(self._path, body, timeout=REQUEST_TIMEOUT)
        else:
            self._held = await self._api.create(LEASES.at(NAMESPACE), body, timeout=REQUEST_TIMEOUT)
        self._rival = None
        return until

    def _is_free(self, lease: Json | None) -> bool:
        if lease is not None:
            if lease["spec"].get("holderIdentity") in (None, "", self._replica):
                return True
            if lease["spec"] != self._rival:
                self._rival, self._rival_at = lease["spec"], time.monotonic()
        # A Lease that was deleted still has a holder who believes in it.
        return self._rival is None or time.monotonic() - self._rival_at > DURATION

    def _renewed(self, lease: Json | None) -> Json:
        metadata = (lease or {}).get("metadata") or {
            "name": self._name,
            "labels": {PEERING_LABEL: self._name},
        }
        node = self._node()
        owner = {"apiVersion": "v1", "kind": "Node", "name": self._name}
        metadata["ownerReferences"] = [{**owner, "uid": node["metadata"]["uid"]}] if node else []
        spec = {
            "holderIdentity": self._replica,
            "leaseDurationSeconds": DURATION,
            "renewTime": timestamp(micro=True),
        }
        return LEASES.new(metadata, spec=spec)

    async def _release(self) -> None:
        if self._rival is not None or self._faults.message:
            return
        mine = {"op": "test", "path": "/spec/holderIdentity", "value": self._replica}
        with contextlib.suppress(KubeError):
            await self._api.patch(
                self._path,
                [mine, {**mine, "op": "replace", "value": ""}],
                JSON_PATCH,
                timeout=RELEASE_TIMEOUT,
            )
