import asyncio

from vk.kube.errors import KubeError
from vk.kube.queue import WorkQueue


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

    queue.add("a")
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


async def test_interrupted_work_is_taken_up_by_the_next_run():
    queue, started, seen = WorkQueue("test"), asyncio.Event(), []

    async def hang(key):
        seen.append(key)
        started.set()
        await asyncio.Event().wait()

    queue.add("a")
    for _ in range(2):
        started.clear()
        await work_until(queue, hang, started)
    assert seen == ["a", "a"]
