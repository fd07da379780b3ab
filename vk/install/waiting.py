"""Waiting for a cluster to catch up."""

import asyncio
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.resources import LEASES
from vk.node import lease

T = TypeVar("T")

LONGEST_PAUSE = 0.5
RENEWAL_WAIT = lease.RENEW_INTERVAL + lease.RETRY_INTERVAL


async def until_none(remaining: Callable[[], Awaitable[Collection[T]]], timeout: float) -> list[T]:
    """What still remains after `timeout` seconds. Returns early once nothing does."""
    clock, backoff = asyncio.get_running_loop().time, Backoff(0.05, LONGEST_PAUSE)
    deadline = clock() + timeout
    while (left := await remaining()) and clock() < deadline:
        await backoff.wait()
    return list(left)


async def running_daemon(consumer: Api, name: str) -> str | None:
    """The host name of a vk that is renewing the node's Lease, if any.

    This waits to see a renewal, since the Lease's time may come from a clock that is wrong.
    """
    path = LEASES.at(lease.NAMESPACE, name)
    first = (await consumer.find(path) or {}).get("spec", {})
    latest = first

    async def unchanged() -> list[bool]:
        nonlocal latest
        latest = (await consumer.find(path) or {}).get("spec", {})
        return [True] if latest == first and latest.get("holderIdentity") else []

    if await until_none(unchanged, RENEWAL_WAIT):
        return None
    return str(latest.get("holderIdentity") or "").rpartition("_")[0] or None
