"""Tracks which connections are serving a request, so that a tunnel can close between requests.

A supervisor cannot be told to stop dialling, and a dial that is on its way when the tunnel closes
fails. A request on a reused connection is safer: if that connection closes without a response, a
Go client sends the request again.
"""

import asyncio
import contextlib
import math
import time

from vk.kubelet.connection import Connection, is_set_within

SHORT_REQUEST = 4.0  # A request that has lasted longer is a long stream, not worth waiting for.
DIAL_GAP = 2.0  # After this long with no new connection, no client is dialling in a loop.
# Nothing tells vk when a response has left the tunnel, so the time is estimated for a slow link.
DELIVERY_DELAY, SLOW_BYTES_PER_SECOND = 0.05, 128 << 10
NO_KEEP_ALIVE = 3.0  # For this long after `close_idle`, connections close after their response.


class Activity:
    def __init__(self) -> None:
        self.stopping = False
        """If set, requests on reused connections go unanswered, to be sent to another replica."""
        self._busy_until: dict[Connection, float] = {}
        self._idle: set[Connection] = set()
        self._opened_at = self._closed_idle_at = -math.inf
        self._changed = asyncio.Event()

    def opened(self, connection: Connection) -> None:
        """Record a new connection, which counts as having begun a request."""
        self._opened_at = time.monotonic()
        self.request_began(connection)

    def request_began(self, connection: Connection) -> None:
        """Count the connection as busy for the next SHORT_REQUEST seconds."""
        self._idle.discard(connection)
        self._busy_for(connection, SHORT_REQUEST)

    def response_sent(self, connection: Connection, size: int) -> None:
        """Count the connection as busy until `size` bytes arrive. Close it after `close_idle`."""
        self._idle.add(connection)
        self._busy_for(
            connection, min(DELIVERY_DELAY + size / SLOW_BYTES_PER_SECOND, SHORT_REQUEST)
        )
        if time.monotonic() - self._closed_idle_at < NO_KEEP_ALIVE:
            connection.transport.close()

    def forget(self, connection: Connection) -> None:
        self._idle.discard(connection)
        self._busy_until.pop(connection, None)
        self._changed.set()

    def close_idle(self) -> None:
        """Close idle connections now and for a few seconds, so that a tunnel can become empty."""
        self._closed_idle_at = time.monotonic()
        for connection in list(self._idle):
            connection.transport.close()

    async def wind_down(self) -> None:
        """Wait for the best moment to close the tunnels. The caller sets the deadline."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SHORT_REQUEST):
                await self._wait_until_idle()
                # If a client dials in a loop, the safest moment is just after its next dial.
                last = self._opened_at
                while self._opened_at == last and (left := last + DIAL_GAP - time.monotonic()) > 0:
                    await self._wait_for_change(left)
        self.stopping = True
        await self._wait_until_idle()

    def _busy_for(self, connection: Connection, seconds: float) -> None:
        self._busy_until[connection] = time.monotonic() + seconds
        self._changed.set()

    async def _wait_until_idle(self) -> None:
        while (left := max(self._busy_until.values(), default=-math.inf) - time.monotonic()) > 0:
            await self._wait_for_change(left)

    async def _wait_for_change(self, timeout: float) -> None:
        self._changed.clear()
        await is_set_within(self._changed, timeout)
