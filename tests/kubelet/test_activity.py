import asyncio

import pytest

from vk.kubelet import activity
from vk.kubelet.activity import Activity
from vk.kubelet.connection import Connection


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(activity, "SHORT_REQUEST", 3600)


async def settled(task):
    for _ in range(10):
        await asyncio.sleep(0)
    return task.done()


async def test_winding_down_waits_for_a_request_and_then_for_its_large_answer():
    work, connection = Activity(), Connection()
    work.request_began(connection)
    winding = asyncio.create_task(work.wind_down())
    assert not await settled(winding)
    work.response_sent(connection, 1 << 30)
    assert not (await asyncio.wait([winding], timeout=activity.DELIVERY_DELAY * 3))[0]
    work.forget(connection)
    await winding
    assert work.stopping


@pytest.mark.parametrize("turns", range(3))
async def test_a_deadline_holds_when_it_falls_together_with_a_request(turns):
    work = Activity()
    work.request_began(Connection())
    winding = asyncio.create_task(work.wind_down())
    await settled(winding)
    work.request_began(Connection())
    for _ in range(turns):
        await asyncio.sleep(0)
    winding.cancel()
    assert await settled(winding) and winding.cancelled()
