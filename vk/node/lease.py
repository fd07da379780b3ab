"""The Node's Lease: its heartbeat, and the lock that lets one replica write."""

import asyncio
import contextlib
import hashlib
import logging
import os
import socket
import time
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from prometheus_client import Gauge

from vk.kube.api import JSON_PATCH, Api
from vk.kube.backoff import jitter
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.kube.resources import LEASES, Json, timestamp
from vk.logs import FaultLog
from vk.peering.names import PEERING_LABEL

log = logging.getLogger(__name__)

NAMESPACE = "kube-node-lease"
RENEW_INTERVAL = 5.0
RETRY_INTERVAL = 1.5  # Also how often a standby replica reads the Lease.
REQUEST_TIMEOUT = 8.0  # Leaves time for a second try before RENEW_DEADLINE.
RELEASE_TIMEOUT = 3.0
# A holder that cannot renew stops writing after RENEW_DEADLINE. Another replica takes over after
# DURATION, which is well inside the 40 s after which the consumer calls a node NotReady.
RENEW_DEADLINE = 18.0
DURATION = 25

LEADER = Gauge("vk_leader", "1 while this replica holds the Lease and writes.")


def replica_name(port: int) -> str:
    """Return this replica's identity in the Lease, from its host, network namespace and port.

    A restarted replica gets the same name, so it need not wait for its own Lease to expire.
    Two live processes cannot have the same name, since they cannot listen on the same port.
    """
    place = f"{port}"
    with contextlib.suppress(OSError):
        place += Path("/proc/sys/kernel/random/boot_id").read_text()
        place += os.readlink("/proc/self/ns/net")
    return f"{socket.gethostname()}_{hashlib.sha256(place.encode()).hexdigest()[:10]}"


def describe_consumer_error(error: KubeError, repair: str) -> str:
    """Return the message that tells the user why the consumer cannot be used."""
    if isinstance(error, ApiError) and error.status == 401:
        return f"the consumer rejects the node's certificate. {repair}"
    if isinstance(error, Unreachable) and error.untrusted:
        return f"{error}. Has its CA been replaced? {repair}"
    return f"{error}; waiting, and leaving running pods alone"


@dataclass(frozen=True)
class OtherHolder:
    """The Lease's spec as last seen while another replica held it."""

    spec: Json
    unchanged_since: float  # By this replica's clock. The spec's renewTime is by the holder's.


def _has_no_other_holder(lease: Json, replica: str) -> bool:
    return lease["spec"].get("holderIdentity") in (None, "", replica)


def observe(
    lease: Json | None, replica: str, other: OtherHolder | None, now: float
) -> OtherHolder | None:
    """Update `other` from a read of `lease`. Any change to the spec counts as a renewal."""
    if lease is None or _has_no_other_holder(lease, replica):
        return other
    return other if other and other.spec == lease["spec"] else OtherHolder(lease["spec"], now)


def may_take(lease: Json | None, replica: str, other: OtherHolder | None, now: float) -> bool:
    """Whether `replica` may write itself in as the holder. `other` comes from `observe`."""
    if lease is not None and _has_no_other_holder(lease, replica):
        return True
    # A deleted Lease is waited out too, because its holder may not have noticed the deletion.
    return other is None or now - other.unchanged_since > DURATION


def time_left(sent_at: float, now: float) -> float:
    """Return how much longer the holder may write, if it sent its last renewal at `sent_at`.

    The time counts from the sending of the last successful renewal, since another replica may see
    that renewal long before the answer arrives.
    """
    return sent_at + RENEW_DEADLINE - now


def renewed(lease: Json | None, name: str, replica: str, node: Json | None, now: str) -> Json:
    """Build the Lease to write. It keeps the resourceVersion, so only one writer succeeds."""
    metadata = lease["metadata"] if lease else {"name": name, "labels": {PEERING_LABEL: name}}
    owner = {"apiVersion": "v1", "kind": "Node", "name": name}
    owners = [{**owner, "uid": node["metadata"]["uid"]}] if node else []
    spec = {"holderIdentity": replica, "leaseDurationSeconds": DURATION, "renewTime": now}
    return LEASES.new({**metadata, "ownerReferences": owners}, spec=spec)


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
        self._other: OtherHolder | None = None
        self._faults = FaultLog(log)

    async def run(self, lead: Callable[[], Coroutine[Any, Any, None]]) -> None:
        """Run `lead` whenever this replica holds the Lease. Releases the Lease when cancelled."""
        try:
            while True:
                while (sent_at := await self._try()) is None:
                    await asyncio.sleep(jitter(RETRY_INTERVAL))
                log.info("holding the Lease as %s", self._replica)
                with LEADER.track_inprogress():
                    async with asyncio.TaskGroup() as group:
                        leading = group.create_task(lead())
                        await self._keep(sent_at)
                        log.warning("lost the Lease; changing nothing until it is back")
                        leading.cancel()
        finally:
            await self._release()

    async def _keep(self, sent_at: float) -> None:
        """Renew until another replica has the Lease, or RENEW_DEADLINE passes with no renewal."""
        loop = asyncio.get_running_loop()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(time_left(sent_at, time.monotonic())) as deadline:
                while self._other is None:
                    await asyncio.sleep(sent_at + RENEW_INTERVAL - time.monotonic())
                    if (latest := await self._try()) is not None:
                        sent_at = latest
                        deadline.reschedule(loop.time() + time_left(sent_at, time.monotonic()))
                    elif self._other is None:
                        await asyncio.sleep(jitter(RETRY_INTERVAL))

    async def _try(self) -> float | None:
        """Take or renew the Lease. Returns when the write was sent, or None if it failed."""
        try:
            sent_at = await self._take()
        except KubeError as error:
            status = error.status if isinstance(error, ApiError) else None
            if status:
                self._held = None  # It may have been deleted, or restored to another version.
            if status not in (404, 409):
                self._faults.report(describe_consumer_error(error, self._repair), error.code)
            return None
        self._faults.clear("the consumer answers again")
        return sent_at

    async def _take(self) -> float | None:
        """Write the Lease and return the time of sending, or None if another replica holds it."""
        lease = self._held or await self._api.find(self._path, timeout=REQUEST_TIMEOUT)
        now = time.monotonic()
        self._other = observe(lease, self._replica, self._other, now)
        if not may_take(lease, self._replica, self._other, now):
            return None
        body = renewed(lease, self._name, self._replica, self._node(), timestamp(micro=True))
        if lease:
            self._held = await self._api.replace(self._path, body, timeout=REQUEST_TIMEOUT)
        else:
            self._held = await self._api.create(LEASES.at(NAMESPACE), body, timeout=REQUEST_TIMEOUT)
        self._other = None
        return now

    async def _release(self) -> None:
        """Clear the holder if it is this replica, so that another can take over at once."""
        if self._other is not None or self._faults.message:
            return
        mine = {"op": "test", "path": "/spec/holderIdentity", "value": self._replica}
        with contextlib.suppress(KubeError):
            await self._api.patch(
                self._path,
                [mine, {**mine, "op": "replace", "value": ""}],
                JSON_PATCH,
                timeout=RELEASE_TIMEOUT,
            )
