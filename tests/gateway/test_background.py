"""One namespace's table holds up neither the loop nor another's, and its events flood nothing."""

import asyncio
import threading
from types import SimpleNamespace

from tests.gateway.support import meta, settings
from vk.copies import marks
from vk.gateway import problems
from vk.gateway.background import PerNamespace
from vk.gateway.consumer import ConsumerSide
from vk.gateway.objects import MAX_READ, Read, smallest_first


async def test_a_namespace_that_hangs_or_fails_holds_up_no_other():
    release, changed = threading.Event(), asyncio.Event()

    def build(namespace):
        if namespace == "broken":
            raise KeyError(namespace)
        return release.wait() if namespace == "slow" else namespace

    tables = PerNamespace(build, changed.set)
    for name in ("slow", "broken", "calm"):
        tables.invalidate(name)
    async with asyncio.TaskGroup() as group:
        running = group.create_task(tables.run())
        try:
            await changed.wait()
            assert tables.tables == {"calm": "calm"} and not tables.built.is_set()
        finally:
            release.set()
        await tables.built.wait()
        assert tables.tables.keys() == {"calm", "slow"}
        running.cancel()


def test_a_namespace_gets_a_bounded_number_of_events_and_each_once():
    written = []
    warnings = SimpleNamespace(warn=lambda subject, *_: written.append(subject))
    events = problems.Events(warnings, lambda key: key)
    for key in [*(("busy", str(n)) for n in range(1000)), ("calm", "web"), ("calm", "web")]:
        events.report(problems.service_not_carried(key, "it is odd"))
    assert written[problems.MAX_EACH_PERIOD :] == [("calm", "web")]


def test_a_namespaces_largest_objects_are_left_unread_and_its_services_are_told():
    def load(name):
        return None if name == "unwanted" else {"metadata": {"name": name}}

    slices = smallest_first({"huge": 9, "b": 2, "unwanted": 4, "a": 5}, load, limit=10)
    assert slices == Read([load("a"), load("b")], ["huge"])
    told = problems.unread("shop", Read([load("web")], ["wide"]), {"EndpointSlice": slices})
    assert [(each.service[1], "huge" in each.message) for each in told] == [
        ("wide", False),
        ("web", True),
    ]


def test_finished_pods_do_not_push_running_ones_out_of_their_service():
    api, ignore = SimpleNamespace(role="consumer"), lambda: None
    side = ConsumerSide(
        SimpleNamespace(api=api, settings=settings(), warnings=None, changed=ignore)
    )

    def store(objects, name, labels=None, **fields):
        metadata = meta(name, labels, resourceVersion="1")
        objects.caches[None]._store({"metadata": metadata, **fields})

    def store_pod(name, phase, size):
        record = str(marks.Record("shop-edge", name, "copy"))
        conditions = [{"type": marks.OFFLOADED, "status": "True", "message": record}]
        spec = {"nodeName": "edge", "containers": []}
        status = {"phase": phase, "conditions": conditions}
        store(side._pods, name, {"app": "web", "more": "x" * size}, spec=spec, status=status)

    ports = [{"protocol": "TCP", "port": 80}]
    store(
        side.services, "web", spec={"type": "ClusterIP", "selector": {"app": "web"}, "ports": ports}
    )
    store_pod("running", "Running", 10_001)
    for number in range(MAX_READ // 9_000):
        store_pod(f"done-{number}", "Succeeded", 9_000)
    found = side._examine("shop")
    assert [each.target_ref["name"] for each in found.remotes[0].service.endpoints] == ["running"]
    assert not found.problems
