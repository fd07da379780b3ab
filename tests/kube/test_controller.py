import asyncio
import contextlib
from types import SimpleNamespace

from prometheus_client import REGISTRY

from vk.kube.controller import Controller
from vk.kube.errors import KubeError

A, B, LAST = ("ns", "a"), ("ns", "b"), ("ns", "last")
NEVER = 3600.0  # A delay that outlasts any test.


class Changes:
    """Announces changes as a cache does."""

    def listen(self, listener):
        self.announce = listener


class Rig:
    """A controller that records the keys that it reconciles."""

    def __init__(self, *, leading=True, workers=1, name="test"):
        self.existing, self.failures = [], []
        self.replica = SimpleNamespace(leading=leading)
        self.reconciled = asyncio.Queue()
        self.controller = Controller(
            name, self._reconcile, lambda: self.existing, self.replica, workers
        )

    async def _reconcile(self, key):
        self.reconciled.put_nowait(key)
        if self.failures:
            raise self.failures.pop()

    def watch(self, mapper, delay=0.0):
        self.controller.watch(changes := Changes(), mapper, delay)
        return changes.announce

    @contextlib.asynccontextmanager
    async def leading(self):
        self.replica.leading = True
        running = asyncio.create_task(self.controller.run())
        await asyncio.sleep(0)
        yield
        running.cancel()
        await asyncio.wait([running])
        self.replica.leading = False

    async def drain(self):
        """Return all that is queued now. One worker takes a namespace's keys in order."""
        self.controller.add(LAST)
        keys = []
        while (key := await self.reconciled.get()) != LAST:
            keys.append(key)
        return keys


def obj(key, **fields):
    return {"metadata": {"namespace": key[0], "name": key[1]}, **fields}


def own_key(key, old, new):
    yield key


async def test_the_mapper_gets_the_key_of_an_object_that_is_added_changed_or_deleted():
    calls, first, second = [], obj(A, n=1), obj(A, n=2)
    announce = Rig().watch(lambda *call: calls.append(call) or [])
    for change in ((None, first), (first, second), (second, None)):
        announce(*change)
    assert calls == [(A, None, first), (A, first, second), (A, second, None)]


async def test_a_change_queues_the_keys_that_it_maps_to_and_no_other():
    rig = Rig()
    announce = rig.watch(lambda key, old, new: new["owners"])
    async with rig.leading():
        announce(None, obj(("ns", "child"), owners=[A, B]))
        announce(None, obj(("ns", "stray"), owners=[]))
        assert await rig.drain() == [A, B]


async def test_every_key_is_queued_each_time_the_replica_starts_to_lead():
    rig = Rig(leading=False)
    for existing in ([A], [A, B]):
        rig.existing = existing
        async with rig.leading():
            assert await rig.drain() == existing


async def test_a_standby_queues_nothing_but_runs_its_mappers_to_the_end():
    rig, indexed = Rig(leading=False), []

    def mapper(key, old, new):
        yield key
        indexed.append(key)

    rig.watch(mapper)(None, obj(A))
    rig.controller.add(A)
    rig.controller.add(A, 0.001)
    rig.existing = [A]
    rig.controller.resync()
    rig.existing = []
    async with rig.leading():
        rig.controller.add(B, 0.002)
        assert await rig.reconciled.get() == B
    assert indexed == [A]


async def test_a_leader_keeps_changes_that_come_before_its_workers_start():
    rig = Rig()
    rig.watch(own_key)(None, obj(A))
    async with rig.leading():
        assert await rig.drain() == [A]


async def test_a_delay_holds_back_only_the_changes_of_its_own_watch():
    rig = Rig()
    late, soon = rig.watch(own_key, NEVER), rig.watch(own_key, 0.001)
    async with rig.leading():
        late(None, obj(A))
        soon(None, obj(B))
        assert await rig.reconciled.get() == B
        rig.existing = [A]
        rig.controller.resync()
        assert await rig.drain() == [A]


async def test_a_failure_is_retried_and_counted_under_the_controllers_name():
    rig = Rig(name="failing")
    rig.existing, rig.failures = [A], [KubeError("no")]
    async with rig.leading():
        assert [await rig.reconciled.get() for _ in range(2)] == [A, A]
    assert REGISTRY.get_sample_value("vk_reconcile_errors_total", {"queue": "failing"}) == 1
    assert REGISTRY.get_sample_value("vk_reconcile_seconds_count", {"queue": "failing"}) == 2


async def test_a_namespace_gets_as_many_workers_as_the_controller_has():
    rig, started = Rig(workers=3), []

    async def hang(key):
        started.append(key)
        await asyncio.Event().wait()

    rig.controller.reconcile = hang
    rig.existing = [("ns", str(number)) for number in range(10)]
    async with rig.leading():
        for _ in range(100):  # Turns of the loop in which more could start.
            await asyncio.sleep(0)
    assert started == rig.existing[:3]
