import pytest

from vk.link.relay.budget import (
    ALLOWANCE,
    IDLE,
    LARGEST_WINDOW,
    MAX_HELD,
    SMALLEST_WINDOW,
    Budget,
    Window,
)
from vk.link.yamux import INITIAL_WINDOW

MIB = 1 << 20


class Holder:
    def __init__(self, *tenant):
        self.tenant, self.evicted = tenant, False

    def evict(self):
        self.evicted = True


def settled_size(rate, round_trip):
    """A window's size after a while on a path that carries `rate` bytes a second."""
    window, size, now = Window(0.0), INITIAL_WINDOW, 0.0
    for _ in range(50):
        now += max(round_trip, size / rate)
        size = window.wanted(size, now, round_trip)
    return size


def test_a_window_grows_to_its_largest_on_a_long_fast_path():
    assert settled_size(1000 * MIB, 0.05) == LARGEST_WINDOW


@pytest.mark.parametrize("rate", [5 * MIB, 12 * MIB, 40 * MIB])
def test_a_window_fills_a_narrow_path_and_queues_for_less_than_a_round_trip(rate):
    assert 0.05 < settled_size(rate, 0.05) / rate < 0.1


def test_a_window_between_nearby_clusters_lets_data_move_in_large_pieces():
    assert 0.8 * MIB < settled_size(40 * MIB, 0.001) < 1.2 * MIB


def test_a_window_shrinks_by_withholding_credit_and_never_stops():
    window = Window(0.0)
    assert window.credit(1000, MIB) == MIB - INITIAL_WINDOW + 1000
    assert window.credit(MIB // 2, SMALLEST_WINDOW) == 0
    assert window.credit(MIB // 2, SMALLEST_WINDOW) == SMALLEST_WINDOW
    assert 0 < window.step <= SMALLEST_WINDOW


def test_windows_stay_within_the_allowance_and_each_gets_some():
    budget = Budget()
    sizes = [budget.reserve(Holder(), LARGEST_WINDOW, 0.0) for _ in range(1000)]
    assert (sizes[0], sizes[-1]) == (LARGEST_WINDOW, SMALLEST_WINDOW)
    assert sum(sizes) <= ALLOWANCE + 1000 * SMALLEST_WINDOW


def test_an_idle_window_gives_its_share_back_unless_it_holds_data():
    budget, stalled = Budget(), Holder()
    for holder in (stalled, Holder()):
        budget.reserve(holder, MIB, 0.0)
    budget.hold(stalled, 1)
    budget.release_idle(IDLE + 1)
    assert budget.reserved == MIB - SMALLEST_WINDOW
    budget.release(stalled)
    assert (budget.reserved, budget.held) == (0, 0)


def test_past_the_limit_the_largest_holder_goes():
    budget, large, small = Budget(), Holder(), Holder()
    budget.hold(large, MAX_HELD - 1)
    budget.hold(small, 1)
    assert not large.evicted
    budget.hold(small, 2)
    assert (large.evicted, small.evicted, budget.held) == (True, False, 2)
