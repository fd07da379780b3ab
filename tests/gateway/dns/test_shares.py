"""No pod or namespace takes all of the DNS server, and a query that fails does so alone."""

import asyncio
import contextlib
import socket
from dataclasses import replace

import dns.message
import pytest
from dns.rcode import Rcode

from tests.gateway.dns.support import PLAIN, data
from tests.gateway.dns.test_server import DB, NEW, POD, PROTOCOLS, Running, in_progress
from tests.tunnel.support import until
from vk.gateway.dns import pacing, server
from vk.gateway.dns.pacing import Pacer
from vk.gateway.dns.resolver import Resolver

GREEDY = {f"127.0.1.{number}": replace(PLAIN, namespace="greedy") for number in range(1, 21)}
QUERY = dns.message.make_query(DB, "A").to_wire()


@contextlib.asynccontextmanager
async def with_greedy_pods():
    async with Running() as running:
        running.zone = replace(running.zone, clients=GREEDY | {POD: PLAIN})
        yield running


def send(running, sources, count):
    for source in sources:
        with socket.socket(type=socket.SOCK_DGRAM) as udp:
            udp.bind((source, 0))
            for _ in range(count):
                udp.sendto(QUERY, ("127.0.0.1", running.port))


async def test_a_namespace_with_many_pods_leaves_connections(leaves_nothing, monkeypatch):
    monkeypatch.setattr(server, "MAX_CONNECTIONS", 20)
    monkeypatch.setattr(server, "IDLE_SECONDS", 600)
    async with with_greedy_pods() as running:
        with contextlib.ExitStack() as stack:
            for source in [*GREEDY] * 2:
                address = "127.0.0.1", running.port
                stack.enter_context(socket.create_connection(address, source_address=(source, 0)))
            assert data((await running.ask(DB, protocol="tcp")).answer) == ["10.43.0.5"]
            await until(lambda: in_progress("connection") == 16)


async def test_a_query_is_answered_ahead_of_another_namespaces_flood(leaves_nothing, monkeypatch):
    order, resolve = [], Resolver.resolve

    async def recording(self, source, *rest, **options):
        order.append(source)
        return await resolve(self, source, *rest, **options)

    monkeypatch.setattr(Resolver, "resolve", recording)
    monkeypatch.setattr(pacing, "TURN_SECONDS", 0)
    async with with_greedy_pods() as running:
        send(running, GREEDY, 10)
        send(running, [POD], 1)
        await until(lambda: len(order) == 201)
    assert order.index(POD) <= 1


async def test_strangers_with_many_addresses_do_not_keep_a_new_pod_out(leaves_nothing, monkeypatch):
    monkeypatch.setattr(server, "MAX_HELD", 40)
    monkeypatch.setattr(server, "HOLD_SECONDS", 600)
    async with Running() as running:
        send(running, GREEDY, 4)
        await until(lambda: in_progress("held") == 40)
        asking = asyncio.create_task(running.ask(DB, source=NEW))
        await until(lambda: running.server._held._taken.held_by(("", NEW)))
        send(running, GREEDY, 4)
        await running.ask(DB)
        running.zone = replace(running.zone, clients={NEW: PLAIN})
        assert data((await asking).answer) == ["10.43.0.5"]


@PROTOCOLS
async def test_a_query_that_meets_a_bug_fails_alone(leaves_nothing, monkeypatch, protocol):
    async with Running() as running:
        with monkeypatch.context() as patch:
            patch.setattr(Resolver, "resolve", None)
            assert (await running.ask(DB, protocol=protocol)).rcode() == Rcode.SERVFAIL
        assert data((await running.ask(DB, protocol=protocol)).answer) == ["10.43.0.5"]


@pytest.mark.parametrize(
    ("greedy", "quiet"),
    [("greedy/a greedy/b greedy/c", "quiet/a"), ("shop/a shop/a shop/a", "shop/b")],
    ids=["a namespace", "a pod"],
)
async def test_after_a_costly_reply_others_get_more_than_one_turn(monkeypatch, greedy, quiet):
    clock, order, pacer, replied = [0.0], [], Pacer(), asyncio.Event()
    for name in ("monotonic", "thread_time"):
        monkeypatch.setattr(pacing, name, lambda: clock[0])
    rests = []
    monkeypatch.setattr(asyncio.get_running_loop(), "call_later", lambda *rest: rests.append(rest))

    async def query(name, cost):
        order.append("asked")
        await replied.wait()
        clock[0] += cost
        order.append(name)

    async def ask(name, cost):
        await pacer.run(tuple(name.split("/")), query(name, cost))

    async with asyncio.TaskGroup() as tasks:
        for name in greedy.split():
            tasks.create_task(ask(name, 1.0))
        for _ in range(10):
            tasks.create_task(ask(quiet, pacing.TURN_SECONDS))
        while len(order) < 26:
            for _ in range(100):  # The rests last until all else that can run has run.
                await asyncio.sleep(0)
            replied.set()
            if rests:
                rests.sort(key=lambda rest: rest[0])
                _, end, tenant = rests.pop(0)
                end(tenant)
    assert order[-2:] == greedy.split()[1:]


async def test_a_timeout_reaches_a_query_that_is_paced():
    async def query():
        async with asyncio.timeout(0):
            await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        await Pacer().run(("shop", "pod"), query())
