"""A bound on what many streams hold together, whichever sessions they are in."""

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Protocol

log = logging.getLogger(__name__)

MEASURE_INTERVAL = 1.0  # The kernel's queues change with no event, so they are polled.
STALLED_AFTER = 2.0  # A stream is stalled once its backlog has not shrunk for this many seconds.
LONG_STALL = 30.0  # Among streams that have stalled for this long, the largest is ended first.


class Holder(Protocol):
    """A stream, as a budget sees it."""

    def measure(self) -> int:
        """The bytes that wait in it, those in the kernel included."""

    def evict(self) -> None:
        """End at once, and drop what waits."""


@dataclass
class _Share:
    size: int
    moved_at: float  # When it was last empty, or shrank.


class Budget:
    """Counts the bytes that wait for slow readers. Past `size`, it ends stalled streams.

    That is the last resort. Streams shrink their buffers as `used` grows, and the owner should
    refuse new streams well before.
    """

    def __init__(self, size: int) -> None:
        if size <= 0:
            raise ValueError(f"a tunnel budget must be above zero, not {size}")
        self.size = size
        self.used = 0
        self.evictions = 0
        self._shares: dict[Holder, _Share] = {}
        self._timer: asyncio.TimerHandle | None = None

    def add(self, holder: Holder) -> None:
        self._shares[holder] = _Share(0, time.monotonic())
        if self._timer is None:
            self._measure_later()

    def remove(self, holder: Holder) -> None:
        if share := self._shares.pop(holder, None):
            self.used -= share.size
        if not self._shares and self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def update(self, holder: Holder, size: int) -> None:
        """Note what a holder has now. This may evict any holder, that one included."""
        self._note(holder, size)
        self._enforce()

    def is_stalled(self, holder: Holder) -> bool:
        share = self._shares.get(holder)
        return bool(share and share.size and time.monotonic() - share.moved_at > STALLED_AFTER)

    def _note(self, holder: Holder, size: int) -> None:
        if share := self._shares.get(holder):
            if size < share.size or not share.size:
                share.moved_at = time.monotonic()
            self.used += size - share.size
            share.size = size

    def _enforce(self) -> None:
        while self.used > self.size:
            holder, share = self._worst()
            log.warning(
                "ending a stream with %d KiB unread, as all streams together hold over %d MiB",
                share.size >> 10,
                self.size >> 20,
            )
            self.evictions += 1
            self.remove(holder)
            holder.evict()

    def _worst(self) -> tuple[Holder, _Share]:
        """The stream whose backlog, multiplied by the time since it last shrank, is greatest."""
        now = time.monotonic()
        return max(
            self._shares.items(),
            key=lambda item: (item[1].size * min(now - item[1].moved_at, LONG_STALL), item[1].size),
        )

    def _measure_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(MEASURE_INTERVAL, self._measure)

    def _measure(self) -> None:
        self._measure_later()
        for holder in self._shares:
            self._note(holder, holder.measure())
        self._enforce()
