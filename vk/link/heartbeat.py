"""Tracks whether a link is responsive, and its round-trip time. No I/O and no clock."""

from collections import deque

# Silence is counted in ticks, so that a pause of this process is not blamed on the other end.
TICK = 0.5
PING_TICKS = 2
SILENT_TICKS = 6  # No new streams after 3 s, in which two pings and two answers were due.
DEAD_TICKS = 60  # Open streams outlast a cut of up to 30 s.
ROUND_TRIPS_KEPT = 120  # Two minutes' worth, which is likely to include a moment with no queue.


class Heartbeat:
    def __init__(self) -> None:
        self.quiet_ticks = 0
        self.round_trip = 0.0
        self.shortest_round_trip = 0.0
        self._round_trips: deque[float] = deque(maxlen=ROUND_TRIPS_KEPT)

    @property
    def responsive(self) -> bool:
        return self.quiet_ticks <= SILENT_TICKS

    @property
    def dead(self) -> bool:
        return self.quiet_ticks > DEAD_TICKS

    def record_round_trip(self, round_trip: float) -> None:
        self._round_trips.append(round_trip)
        self.round_trip = round_trip
        self.shortest_round_trip = min(self._round_trips)
