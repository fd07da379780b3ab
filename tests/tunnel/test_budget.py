"""The bound on what all streams hold together."""

from unittest.mock import Mock

import pytest

import tunnel
from tests.tunnel.support import puppet_server, receive, until
from tunnel.limits import MIB
from tunnel.message import Type
from tunnel.stream import SMALLEST_WINDOW, window

pytestmark = pytest.mark.usefixtures("leaves_nothing")


@pytest.mark.parametrize(
    ("used", "size"), [(0, 2 * MIB), (64 * MIB, MIB), (80 * MIB, SMALLEST_WINDOW)]
)
async def test_the_window_shrinks_as_the_budget_fills(used, size):
    budget = tunnel.Budget(320 * MIB)
    budget.used = used
    assert window(tunnel.Limits(budget=budget)) == size


async def test_a_stalled_stream_is_ended_before_a_larger_one_that_moves(monkeypatch):
    clock = Mock(**{"monotonic.return_value": 0})
    monkeypatch.setattr(tunnel.budget, "time", clock)
    budget, stalled, moving = tunnel.Budget(100), Mock(), Mock()
    for holder, size in ((stalled, 20), (moving, 70)):
        budget.add(holder)
        budget.update(holder, size)
    clock.monotonic.return_value = 10
    budget.update(moving, 60)
    assert budget.is_stalled(stalled) and not budget.is_stalled(moving)
    budget.update(moving, 90)
    assert stalled.evict.called and not moving.evict.called
    assert (budget.used, budget.evictions) == (90, 1)


async def test_sessions_share_a_budget_that_holds_against_peers_who_ignore_pause(caplog):
    budget = tunnel.Budget(8 * MIB)
    limits = tunnel.Limits(budget=budget, close_timeout=0.1)
    async with puppet_server(limits) as one, puppet_server(limits) as two:
        healthy = await one.open(3)
        for puppet in (one, two):
            await puppet.open(2)
            for _ in range(6):
                await puppet.send(2, Type.DATA, bytes(MIB))
                await puppet.settle()
                assert budget.used <= budget.size
        assert b"nobody reads" in (await one.skip_to(Type.ERROR))[2]
        assert "all streams together hold over 8 MiB" in caplog.text
        assert (budget.evictions, two.session.connections) == (1, 1)
        await one.send(3, Type.DATA, b"hello")
        assert await receive(healthy, 5) == b"hello"
    assert budget.used == 0


async def test_input_that_waits_in_the_kernel_counts():
    budget = tunnel.Budget(8 * MIB)
    async with puppet_server(tunnel.Limits(budget=budget, close_timeout=0.1)) as puppet:
        await puppet.open(2)
        await puppet.send(2, Type.DATA, bytes(50_000))
        await until(lambda: budget.used >= 50_000)
