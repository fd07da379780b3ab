"""Which connections are at work, so that a tunnel can close between requests.

A supervisor cannot be told to stop dialling, and a dial that crosses the close fails. A request
on a connection that was used before is safer: if that closes unanswered, a Go client asks again.
"""

import asyncio
import contextlib
import math
import time

from vk.kubelet.connection import Connection, is_set_within

SHORT_REQUEST = 4.0  # A request that has lasted longer is a long stream, not worth waiting for.
DIAL_GAP = 2.0  # With no new connection for this long, nobody is dialling over and over.
# Nothing says when an answer has got through the tunnel, so allow for a slow one.
SETTLE, SLOW_BYTES_PER_SECOND = 0.05, 128 << 10
NO_KEEP_ALIVE = 3.0


class Activity:
    def __init__(self) -> None:
        self.stopping = False
        """Leave further requests on used connections unanswered, for the next replica to get."""
        self._busy_until: dict[Connection, float] = {}
        self._idle: set[Connection] = set()
        self._opened_at = self._closed_idle_at = -math.inf
        self._changed = asyncio.Event()

    def opened(self, connection: Connection) -> None:
        self._opened_at = time.monotonic()
        self.asked(connection)

    def asked(self, connection: Connection) -> None:
        self._idle.discard(connection)
        self._busy_for(connection, SHORT_REQUEST)

    def answered(self, connection: Connection, size: int) -> None:
        self._idle.add(connection)
        self._busy_for(connection, min(SETTLE + size / SLOW_BYTES_PER_SECOND, SHORT_REQUEST))
        if time.monotonic() - self._closed_idle_at < NO_KEEP_ALIVE:
            connection.transport.close()

    def forget(self, connection: Connection) -> None:
        self._idle.discard(connection)
        self._busy_until.pop(connection, None)
        self._changed.set()

    def close_idle(self) -> None:
        """Keep no idle connection for a few seconds, so that a tunnel can empty."""
        self._closed_idle_at = time.monotonic()
        for connection in list(self._idle):
            connection.transport.close()

    async def wind_down(self) -> None:
        """Wait for the best moment to close the tunnels. The caller sets the deadline."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SHORT_REQUEST):
                await self._quiet()
                # A client that keeps dialling is furthest from its next dial just after one.
                last = self._opened_at
                while self._opened_at == last and (left := last + DIAL_GAP - time.monotonic()) > 0:
                    await self._change(left)
        self.stopping = True
        await self._quiet()

    def _busy_for(self, connection: Connection, seconds: float) -> None:
        self._busy_until[connection] = time.monotonic() + seconds
        self._changed.set()

    async def _quiet(self) -> None:
        while (left := max(self._busy_until.values(), default=-math.inf) - time.monotonic()) > 0:
            await self._change(left)

    async def _change(self, timeout: float) -> None:
        self._changed.clear()
        await is_set_within(self._changed, timeout)
