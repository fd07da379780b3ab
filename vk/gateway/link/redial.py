"""When the dialling side dials."""

from collections.abc import Collection

from vk.gateway.link.messages import State

# Attempts overlap: one that began during a cut may hang, and one on a long path must not be
# cut short. Each route is tried about this often.
ROUND = 0.8
SHORTEST_PAUSE = 0.2
MAX_ATTEMPTS = 80  # As many as can start within one handshake's deadline.
# A dial reaches one of two replicas at random, so twelve in a row miss once in 4,096 times.
QUICK_DUPLICATES = 12
QUICK_PAUSE = 0.02
# After those, the replica is probably cut off. After minutes, perhaps no dial can ever reach it.
PATIENT_DUPLICATES = 300
LONGEST_PAUSE = 2.0


def missing(linked: Collection[State]) -> frozenset[str] | None:
    """The replicas that still need a link, given those that have one. None means any replica."""
    staying = [state for state in linked if not state.draining]
    if not staying:
        return None
    named = frozenset[str]().union(*(state.replicas for state in staying))
    return named - {state.replica for state in linked}


def pause(routes: int, duplicates: int, *, reached_gateway: bool) -> float:
    """The time from one attempt's start to the next one's."""
    if duplicates > PATIENT_DUPLICATES:
        return LONGEST_PAUSE
    if reached_gateway:
        return QUICK_PAUSE if duplicates <= QUICK_DUPLICATES else SHORTEST_PAUSE
    return max(ROUND / max(routes, 1), SHORTEST_PAUSE)
