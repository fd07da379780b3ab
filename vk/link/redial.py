"""Decides when the dialling side dials next. No I/O and no clock."""

from collections.abc import Collection

from vk.kube.backoff import MAX_DOUBLINGS, jitter
from vk.link.messages import State

# Attempts overlap: one that began during an outage may hang, and one on a long path must not be
# cut short. A round tries each route once, and the first round takes this many seconds.
ROUND = 0.8
# Rounds double to 3.2 s and stay there for about a minute, so that the end of a short outage is
# noticed at once. Then they double to 12.8 s.
SHORT_CUT_ROUNDS = 30
SHORT_CUT_DOUBLINGS, LONG_CUT_DOUBLINGS = 2, 4
SHORTEST_PAUSE = 0.2
MAX_ATTEMPTS = 80  # At a time, which is more than start within one handshake's deadline.
# A dial reaches one of two replicas at random, so twelve in a row miss once in 4,096 times.
QUICK_DUPLICATES = 12
QUICK_PAUSE = 0.02
# After those, the replica is not behind its Service yet, or is cut off. Each dial may still miss
# by chance, so the pause doubles only after several.
DUPLICATES_PER_DOUBLING = 8
STEADY = 5.0  # A link that is lost sooner has failed. One that never answers lasts 3.5 s.


def missing(linked: Collection[State]) -> frozenset[str] | None:
    """The replicas that still need a link, given those that have one. None means any replica."""
    staying = [state for state in linked if not state.draining]
    if not staying:
        return None
    named = frozenset[str]().union(*(state.replicas for state in staying))
    return named - {state.replica for state in linked}


class Schedule:
    """The time of the next dial, which backs off from failed dials and from short-lived links."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Dial at once, and forget what has failed."""
        self._last_start = self._not_before = float("-inf")
        self._jitter = 1.0
        self._unanswered = 0  # Dials since the links last changed, or one was a duplicate.
        self._duplicates = 0  # Dials that reached a linked replica, since the links last changed.
        self._drops = 0  # Short-lived links since the last steady one.

    def next_dial(self, routes: int) -> float:
        """Return the time of the next dial, given how many routes there are."""
        return max(self._last_start + self._jitter * self._pause(routes), self._not_before)

    def dialled(self, now: float) -> None:
        """Record that a dial started at `now`. It counts as unanswered for the backoff."""
        self._last_start, self._jitter = now, jitter(1.0)
        self._unanswered += 1

    def reached_linked_replica(self) -> None:
        """Record that a dial reached a replica which already has a link."""
        self._unanswered = 0
        self._duplicates += 1

    def links_changed(self, now: float, ages_of_lost: Collection[float]) -> None:
        """Note a change of the usable links, with the seconds that each lost one had lasted."""
        self._unanswered = self._duplicates = 0
        if any(age >= STEADY for age in ages_of_lost):
            self._drops, self._not_before = 0, now
        elif ages_of_lost:
            self._not_before = now + jitter(_doubled(SHORTEST_PAUSE, self._drops))
            self._drops += 1

    def _pause(self, routes: int) -> float:
        """The time from one attempt's start to the next one's."""
        if self._unanswered:
            rounds = (self._unanswered - 1) // routes
            most = SHORT_CUT_DOUBLINGS if rounds < SHORT_CUT_ROUNDS else LONG_CUT_DOUBLINGS
            return max(_doubled(ROUND, min(rounds, most)) / routes, SHORTEST_PAUSE)
        if (excess := self._duplicates - QUICK_DUPLICATES) > 0:
            return _doubled(SHORTEST_PAUSE, excess // DUPLICATES_PER_DOUBLING)
        return QUICK_PAUSE


def _doubled(seconds: float, times: int) -> float:
    """`seconds`, doubled that many times, up to the longest round."""
    return min(seconds * 2.0 ** min(times, MAX_DOUBLINGS), ROUND * 2.0**LONG_CUT_DOUBLINGS)
