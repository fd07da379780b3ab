"""The memory that streams may use, and the windows that keep them within it. No I/O.

yamux starts every stream with 256 KiB, which for thousands of streams is no bound. So there are
two. A window that is in use is sized from a shared allowance, and shrinks as that runs out. If
what is held for slow readers still passes its limit, the stream that holds most is reset.
"""

from typing import Protocol

from vk.gateway.link.yamux import INITIAL_WINDOW

MAX_HELD = 64 << 20  # With 10,000 connections and the interpreter, this fits in 256 MiB.
ALLOWANCE = 32 << 20  # For all windows together, beyond the smallest size.
SHARE = 8  # One window may have this fraction of what the others leave.
SMALLEST_WINDOW = 32 << 10
LARGEST_WINDOW = 4 << 20  # 80 MiB/s at a round trip of 50 ms.
GRANTS_PER_WINDOW = 8
# A window holds what its reader takes in this many round trips, and a moment for scheduling.
# Any more would only queue on the link, in front of other streams.
ROUND_TRIPS = 1.5
SLACK = 0.005
IDLE = 2.0  # After this many seconds, a window that holds nothing gives its share back.


class Holder(Protocol):
    def evict(self) -> None:
        """End at once, and hold nothing."""


def next_size(size: int, taken: int, seconds: float, round_trip: float) -> int:
    """The size for a window whose reader took `taken` bytes in `seconds`."""
    fitting = int(taken * (ROUND_TRIPS * round_trip + SLACK) / max(seconds, 1e-6))
    return max(min(fitting, 2 * size, LARGEST_WINDOW), size // 2, INITIAL_WINDOW)


class Budget:
    def __init__(self) -> None:
        self.held = 0
        self.reserved = 0
        self._holders: dict[Holder, int] = {}
        self._shares: dict[Holder, tuple[int, float]] = {}  # With the time of the last use.

    def hold(self, holder: Holder, size: int) -> None:
        """Note that `holder` now holds `size` bytes. This may evict any holder."""
        self.held += size - self._holders.pop(holder, 0)
        if size:
            self._holders[holder] = size
        while self.held > MAX_HELD:
            largest = max(self._holders, key=self._holders.__getitem__)
            self.release(largest)
            largest.evict()

    def reserve(self, holder: Holder, wanted: int, now: float) -> int:
        """The size that `holder`'s window may have, up to `wanted`."""
        self._unreserve(holder)
        share = min(wanted - SMALLEST_WINDOW, (ALLOWANCE - self.reserved) // SHARE)
        self._shares[holder] = share, now
        self.reserved += share
        return SMALLEST_WINDOW + share

    def release(self, holder: Holder) -> None:
        self.held -= self._holders.pop(holder, 0)
        self._unreserve(holder)

    def release_idle(self, now: float) -> None:
        for holder, (_, used_at) in list(self._shares.items()):
            if now - used_at > IDLE and holder not in self._holders:
                self._unreserve(holder)

    def _unreserve(self, holder: Holder) -> None:
        if share := self._shares.pop(holder, None):
            self.reserved -= share[0]


class Window:
    """How much the other end of one stream may send that its reader has not taken."""

    __slots__ = ("_granted", "_since", "_taken", "_wanted", "step")

    def __init__(self, now: float) -> None:
        self.step = 0  # Call `credit` again once the reader has taken this much.
        self._granted = self._wanted = INITIAL_WINDOW
        self._since = now
        self._taken = 0

    def wanted(self, taken: int, now: float, round_trip: float) -> int:
        """The size that would suit the reader, which has taken `taken` more bytes."""
        self._taken += taken
        # Data comes in bursts, so only a whole round trip shows its rate.
        if self._taken >= self._wanted and now - self._since >= round_trip:
            self._wanted = next_size(self._wanted, self._taken, now - self._since, round_trip)
            self._since, self._taken = now, 0
        return self._wanted

    def credit(self, taken: int, size: int) -> int:
        """What to grant to bring the window to `size`. It shrinks only as data is taken."""
        left = self._granted - taken
        self._granted = max(left, size)
        self.step = size // GRANTS_PER_WINDOW
        return self._granted - left
