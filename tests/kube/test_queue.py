import asyncio

from vk.kube.errors import KubeError
from vk.kube.queue import OVERFLOW, WorkQueue


async def work_until(queue, handle, done):
    running = asyncio.create_task(queue.run(handle, workers=4))
    await done.wait()
    running.cancel()
    await asyncio.wait([running])


async def test_a_key_added_during_its_work_is_handled_once_more_and_never_twice_at_once():
    queue, done, seen = WorkQueue("test"), asyncio.Event(), []

    async def handle(key):
        seen.append("start")
        if len(seen) == 1:
            queue.add(key)
            queue.add(key)
        await asyncio.sleep(0)
        seen.append("end")
        if len(seen) == 4:
            done.set()

    queue.add(("ns", "a"))
    await work_until(queue, handle, done)
    assert seen == ["start", "end", "start", "end"]


async def test_a_failure_is_retried_and_logged_once(caplog):
    queue, done, tries = WorkQueue("test"), asyncio.Event(), []

    async def handle(key):
        tries.append(key)
        if len(tries) < 3:
            raise KubeError("no")
        done.set()

    queue.add(("ns", "a"))
    await work_until(queue, handle, done)
    assert caplog.messages == ["test: ns/a will be retried: no"]


async def test_a_cancelled_delay_queues_nothing_and_hides_no_later_one():
    queue, done, seen = WorkQueue("test"), asyncio.Event(), []

    async def handle(key):
        seen.append(key)
        done.set()

    for key in (("ns", "dropped"), ("ns", "later")):
        queue.add_after(key, 0.001)
        queue.cancel_delay(key)
    queue.add_after(("ns", "later"), 0.01)
    await work_until(queue, handle, done)
    assert seen == [("ns", "later")]


async def test_interrupted_work_is_taken_up_by_the_next_run():
    queue, started, seen = WorkQueue("test"), asyncio.Event(), []

    async def hang(key):
        seen.append(key)
        started.set()
        await asyncio.Event().wait()

    queue.add(("ns", "a"))
    for _ in range(2):
        started.clear()
        await work_until(queue, hang, started)
    assert seen == [("ns", "a")] * 2


async def test_namespaces_whose_work_hangs_leave_another_its_share():
    queue, full, done, hung = WorkQueue("test"), asyncio.Event(), asyncio.Event(), []

    async def handle(key):
        if key[0] == "well":
            done.set()
            return
        hung.append(key)
        if len(hung) == 4:
            full.set()
        await asyncio.Event().wait()

    async def add_later():
        await full.wait()
        queue.add(("well", "a"))

    for namespace in ("one", "two"):
        for number in range(100):
            queue.add((namespace, str(number)))
    await asyncio.gather(add_later(), work_until(queue, handle, done))
    assert sorted(hung) == [("one", "0"), ("one", "1"), ("two", "0"), ("two", "1")]


async def test_workers_are_bounded_however_many_namespaces_wait():
    queue, full, hung = WorkQueue("test"), asyncio.Event(), []

    async def handle(key):
        hung.append(key)
        if len(hung) == 4 * OVERFLOW:
            for _ in range(100):  # Turns of the loop in which more could start.
                await asyncio.sleep(0)
            full.set()
        await asyncio.Event().wait()

    for number in range(500):
        queue.add((str(number), "a"))
    await work_until(queue, handle, full)
    assert len(hung) == 4 * OVERFLOW
