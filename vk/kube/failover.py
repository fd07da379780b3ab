"""Choosing among a cluster's servers."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

HEAD_START = 1.0  # How long the current server is probed before the others are.
# A move ends every request under way. When all servers are slow, as with a struggling etcd,
# repeated moves would let nothing finish. So for a while after a move, the head start is longer.
SETTLING_SECONDS = 60.0
SETTLING_HEAD_START = 6.0
SLOWER = 3  # A server that is ready is left only for one that answers this many times faster.

Probe = Callable[[str], Coroutine[Any, Any, str | None]]  # Returns the server if it is ready.


async def choose(current: str, others: Iterable[str], probe: Probe, moved_at: float) -> str:
    """Probe the servers, and return the one to use.

    That is `current`, unless another is ready while `current` is not ready or is far slower.
    `moved_at` is the monotonic time of the last change of server.
    """
    settling = time.monotonic() - moved_at < SETTLING_SECONDS
    async with asyncio.TaskGroup() as group:
        current_probe = group.create_task(probe(current))
        await asyncio.wait([current_probe], timeout=SETTLING_HEAD_START if settling else HEAD_START)
        started = time.monotonic()
        probes = [current_probe, *(group.create_task(probe(server)) for server in others)]
        for finished in asyncio.as_completed(probes):
            if ready := await finished:
                break
        await asyncio.wait([current_probe], timeout=(SLOWER - 1) * (time.monotonic() - started))
        chosen = (current_probe.done() and current_probe.result()) or ready or current
        for task in probes:
            task.cancel()
    return chosen
