"""When the link is dialled: the schedule on a made-up clock, and its use by real gateways."""

import itertools

import pytest

from tests.gateway.link.support import KEYS, until
from vk.link import redial
from vk.link.redial import STEADY, Schedule


def dial(schedule, seconds, outcome=lambda now: None, routes=1):
    """The times of the dials in that many seconds. `outcome` tells the schedule how each went."""
    times = [0.0]
    while times[-1] < seconds:
        schedule.dialled(times[-1])
        outcome(times[-1])
        times.append(schedule.next_dial(routes))
    return times


def pauses(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


@pytest.mark.parametrize("routes", [1, 3])
def test_through_a_short_cut_each_route_is_tried_every_few_seconds(routes):
    times = dial(Schedule(), 45, routes=routes)
    rounds = pauses(times[::routes])
    assert rounds[0] <= 0.81
    assert all(1.6 <= each <= 3.2 for each in rounds[2:])


def test_through_a_long_cut_dials_are_rare_and_never_in_step():
    late = pauses(dial(Schedule(), 1000))[-50:]
    assert all(6.4 <= each <= 12.8 for each in late)
    assert len(set(late)) == len(late)


def test_links_that_drop_at_once_back_off_until_one_has_lasted():
    schedule = Schedule()

    def drops(now):
        schedule.links_changed(now, [])
        schedule.links_changed(now, [0.0])

    times = dial(schedule, 300, drops)
    assert pauses(times)[0] <= 0.2
    assert all(each >= 6.4 for each in pauses(times)[6:])
    schedule.links_changed(400, [STEADY])
    assert schedule.next_dial(1) <= 400


def test_a_link_to_another_replica_does_not_end_the_wait_after_a_drop():
    schedule = Schedule()
    for _ in range(10):
        schedule.links_changed(0, [0.0])
    schedule.reached_linked_replica()
    schedule.links_changed(1, [])
    assert schedule.next_dial(1) >= 6.4


def test_a_replica_that_is_never_reached_gets_a_few_quick_dials_and_then_fewer():
    schedule = Schedule()
    waits = pauses(dial(schedule, 300, lambda now: schedule.reached_linked_replica()))
    assert sum(waits[:12]) < 0.25
    assert len(waits) < 120
    assert waits[-1] >= 6.4


async def test_a_gateway_backs_off_from_a_peer_that_drops_each_link(world, quick, monkeypatch):
    waits = []
    changed = Schedule.links_changed

    def record(self, now, ages):
        changed(self, now, ages)
        if ages and self is near.links._schedule:
            waits.append(self.next_dial(1) - now)

    monkeypatch.setattr(Schedule, "links_changed", record)
    monkeypatch.setattr(redial, "STEADY", 600)
    far, near = world.gateway("far", KEYS[1]).serve(), world.gateway("near", KEYS[0])
    far.links.listen(lambda: [link.end() for link in list(far.links._usable)])
    near.dial(far.port)
    await until(lambda: len(waits) >= 5)
    assert waits[4] >= 8 * redial.SHORTEST_PAUSE
