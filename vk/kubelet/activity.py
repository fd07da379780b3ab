"""Which connections are at work, so that a tunnel can close between requests.

A supervisor cannot be told to stop dialling, and a dial that crosses the close fails. A request
on a connection that was used before is safer: if that closes unanswered, a Go client asks again.
"""

import asyncio
import contextlib
import math
import time

from vk.kubelet.wire import Wire, is_set_within

YOUNG = 4.0  # A request that has lasted longer is a long stream, not worth waiting for.
LULL = 2.0  # With no new connection for this long, nobody is dialling over and over.
# Nothing says when an answer has got through the tunnel, so allow for a slow one.
SETTLE, SLOW_BYTES_PER_SECOND = 0.05, 128 << 10
SHEDDING = 3.0


class Activity:
    def __init__(self) -> None:
        self.stopping = False
        """Leave further requests on used connections unanswered, for the next replica to get."""
        self._busy_until: dict[Wire, float] = {}
        self._idle: set[Wire] = set()
        self._opened_at = self._shed_at = -math.inf
        self._changed = asyncio.Event()

    def opened(self, wire: Wire) -> None:
        self._opened_at = time.monotonic()
        self.asked(wire)

    def asked(self, wire: Wire) -> None:
        self._idle.discard(wire)
        self._busy_for(wire, YOUNG)

    def answered(self, wire: Wire, size: int) -> None:
        self._idle.add(wire)
        self._busy_for(wire, min(SETTLE + size / SLOW_BYTES_PER_SECOND, YOUNG))
        if time.monotonic() - self._shed_at < SHEDDING:
            wire.transport.close()

    def forget(self, wire: Wire) -> None:
        self._idle.discard(wire)
        self._busy_until.pop(wire, None)
        self._changed.set()

    def shed(self) -> None:
        """Keep no idle connection for a few seconds, so that a tunnel can empty."""
        self._shed_at = time.monotonic()
        for wire in list(self._idle):
            wire.transport.close()

    async def wind_down(self) -> None:
        """Wait for the best moment to close the tunnels. The caller sets the deadline."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(YOUNG):
                await self._quiet()
                # A client that keeps dialling is furthest from its next dial just after one.
                last = self._opened_at
                while self._opened_at == last and (left := last + LULL - time.monotonic()) > 0:
                    await self._change(left)
        self.stopping = True
        await self._quiet()

    def _busy_for(self, wire: Wire, seconds: float) -> None:
        self._busy_until[wire] = time.monotonic() + seconds
        self._changed.set()

    async def _quiet(self) -> None:
        while (left := max(self._busy_until.values(), default=-math.inf) - time.monotonic()) > 0:
            await self._change(left)

    async def _change(self, timeout: float) -> None:
        self._changed.clear()
        await is_set_within(self._changed, timeout)
