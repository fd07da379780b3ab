"""Which connections are at work, so that the tunnels can close between requests.

A supervisor cannot be told to stop dialling, and a dial that crosses the close fails. A request
on a connection that was used before is safer: if that closes unanswered, a Go client asks again.
"""

import asyncio
import contextlib
import math
import time

YOUNG = 4.0  # A request that has lasted longer is a long stream, not worth waiting for.
LULL = 2.0  # With no new connection for this long, nobody is dialling over and over.
SETTLE = 0.05  # For an answer's last bytes to get through the tunnel.


class Activity:
    def __init__(self) -> None:
        self.stopping = False
        """Leave further requests on used connections unanswered, for the next replica to get."""
        self._busy: dict[object, float] = {}
        self._opened_at = self._answered_at = -math.inf
        self._changed = asyncio.Event()

    def opened(self, connection: object) -> None:
        self._opened_at = time.monotonic()
        self.asked(connection)

    def asked(self, connection: object) -> None:
        self._busy.setdefault(connection, time.monotonic())
        self._changed.set()

    def answered(self, connection: object) -> None:
        self._answered_at = time.monotonic()
        self.closed(connection)

    def closed(self, connection: object) -> None:
        self._busy.pop(connection, None)
        self._changed.set()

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
        while (left := self._answered_at + SETTLE - time.monotonic()) > 0:
            await self._change(left)
            await self._quiet()

    async def _quiet(self) -> None:
        while (left := max(self._busy.values(), default=-math.inf) + YOUNG - time.monotonic()) > 0:
            await self._change(left)

    async def _change(self, timeout: float) -> None:
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._changed.wait(), timeout)
