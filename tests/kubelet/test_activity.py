import asyncio

import pytest

from vk.kubelet import activity
from vk.kubelet.activity import Activity
from vk.kubelet.wire import Wire


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(activity, "YOUNG", 3600)


async def settled(task):
    for _ in range(10):
        await asyncio.sleep(0)
    return task.done()


async def test_winding_down_waits_for_a_request_and_then_for_its_large_answer():
    work, wire = Activity(), Wire()
    work.asked(wire)
    winding = asyncio.create_task(work.wind_down())
    assert not await settled(winding)
    work.answered(wire, 1 << 30)
    assert not (await asyncio.wait([winding], timeout=activity.SETTLE * 3))[0]
    work.forget(wire)
    await winding
    assert work.stopping


@pytest.mark.parametrize("turns", range(3))
async def test_a_deadline_holds_when_it_falls_together_with_a_request(turns):
    work = Activity()
    work.asked(Wire())
    winding = asyncio.create_task(work.wind_down())
    await settled(winding)
    work.asked(Wire())
    for _ in range(turns):
        await asyncio.sleep(0)
    winding.cancel()
    assert await settled(winding) and winding.cancelled()
