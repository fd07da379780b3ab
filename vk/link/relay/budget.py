"""The memory that streams may use, and the windows that keep them within it. No I/O.

yamux starts every stream with a window of 256 KiB, which for thousands of streams is no bound. So
this module adds two bounds. A window that is in use is sized from a shared allowance, and shrinks
as that runs out. If the data held for slow readers still passes MAX_HELD, the tenant that holds the
most loses its largest stream.
"""

from typing import Protocol

from vk.link.yamux import INITIAL_WINDOW
from vk.runtime.fairness import Tenant, Usage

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
# Between nearby clusters, it holds this many seconds' worth. A smaller window moves in small
# pieces, and each piece and its grant cost CPU in every proxy on the way.
SHORTEST_SPAN = 0.025
IDLE = 2.0  # After this many seconds, a window that holds nothing gives its share back.


class Holder(Protocol):
    tenant: Tenant

    def evict(self) -> None:
        """End the stream at once, and free its buffers."""


def next_size(size: int, taken: int, seconds: float, round_trip: float) -> int:
    """The size for a window whose reader took `taken` bytes in `seconds`."""
    span = max(ROUND_TRIPS * round_trip + SLACK, SHORTEST_SPAN)
    fitting = int(taken * span / max(seconds, 1e-6))
    return max(min(fitting, 2 * size, LARGEST_WINDOW), size // 2, INITIAL_WINDOW)


class Budget:
    def __init__(self) -> None:
        self._held: Usage[Holder] = Usage()
        self._reserved: Usage[Holder] = Usage()
        self._used_at: dict[Holder, float] = {}  # For each window.

    @property
    def held(self) -> int:
        """The bytes that all holders have buffered."""
        return self._held.total

    @property
    def reserved(self) -> int:
        """The bytes of the allowance that are reserved for the streams' windows."""
        return self._reserved.total

    def hold(self, holder: Holder, size: int) -> None:
        """Note that `holder` now holds `size` bytes. This may evict any holder."""
        self._held.hold(holder, holder.tenant, size)
        while size and self.held > MAX_HELD:
            heaviest = self._held.pop_heaviest()
            self._unreserve(heaviest)
            heaviest.evict()

    def reserve(self, holder: Holder, wanted: int, now: float) -> int:
        """Reserve a share of the allowance, and return the window size allowed, up to `wanted`."""
        reserved = self._reserved
        own = reserved.size_of(holder)
        share = min(
            wanted - SMALLEST_WINDOW,
            (ALLOWANCE - reserved.total + own) // SHARE,
            max(0, own + reserved.available(holder.tenant, ALLOWANCE)),
        )
        reserved.hold(holder, holder.tenant, share)
        self._used_at[holder] = now
        return SMALLEST_WINDOW + share

    def release(self, holder: Holder) -> None:
        """Forget the bytes that the holder has buffered, and its reservation."""
        self._held.release(holder)
        self._unreserve(holder)

    def release_idle(self, now: float) -> None:
        """Cancel the reservation of each holder that buffers nothing and has been idle for IDLE."""
        for holder, used_at in list(self._used_at.items()):
            if now - used_at > IDLE and not self._held.size_of(holder):
                self._unreserve(holder)

    def _unreserve(self, holder: Holder) -> None:
        if self._used_at.pop(holder, None) is not None:
            self._reserved.release(holder)


class Window:
    """How much the other end of one stream may send that its reader has not taken."""

    __slots__ = ("_granted", "_since", "_taken", "_wanted", "step")

    def __init__(self, now: float) -> None:
        self.step = 0  # Call `credit` again once the reader has taken this much.
        self._granted = self._wanted = INITIAL_WINDOW
        self._since = now
        self._taken = 0

    def wanted(self, taken: int, now: float, round_trip: float) -> int:
        """Record that the reader took `taken` more bytes, and return the size that suits it."""
        self._taken += taken
        # Data comes in bursts, so only a whole round trip shows its rate.
        if self._taken >= self._wanted and now - self._since >= round_trip:
            self._wanted = next_size(self._wanted, self._taken, now - self._since, round_trip)
            self._since, self._taken = now, 0
        return self._wanted

    def credit(self, taken: int, size: int) -> int:
        """Return the bytes to grant to bring the window to `size`.

        A window shrinks only as the reader takes data.
        """
        left = self._granted - taken
        self._granted = max(left, size)
        self.step = size // GRANTS_PER_WINDOW
        return self._granted - left
