"""The server on loopback, where each of 127.0.0.0/8 can stand for a pod."""

import asyncio
import contextlib
import socket
from dataclasses import replace

import dns.asyncquery
import dns.flags
import dns.message
import pytest
from dns.rcode import Rcode
from prometheus_client import REGISTRY

from tests.gateway.dns.support import PLAIN, SERVICES, STATEFUL, ZONE, data, lines, reply_to
from tests.ports import free_port
from tests.tunnel.support import until
from vk.errors import VkError
from vk.gateway.dns import Member, ResolvConf, Service, server, upstream
from vk.gateway.dns.server import Server

DB = "db.shop.svc.cluster.local."
MANY = "many.shop.svc.cluster.local."
ADDRESSES = sorted(f"10.42.1.{number}" for number in range(200))
POD, MEMBER, NEW, STRANGER = "127.0.0.1", "127.0.0.2", "127.0.0.3", "127.0.0.4"
PROTOCOLS = pytest.mark.parametrize("protocol", ["udp", "tcp"])


class Running:
    def __init__(self, nameservers=("127.0.0.1",), upstream_port=None, domain="cluster.local"):
        many = Service(members=tuple(Member("", (each,), ()) for each in ADDRESSES))
        self.zone = replace(
            ZONE,
            domain=domain,
            services=SERVICES | {("shop", "many"): many},
            clients={POD: PLAIN, "::1": PLAIN, MEMBER: STATEFUL},
        )
        self.port = free_port()
        settings = ResolvConf(nameservers, "cloud.example")
        self.server = Server(lambda: self.zone, settings, upstream_port or free_port())

    async def __aenter__(self):
        self._task = asyncio.create_task(self.server.run(self.port))
        await asyncio.sleep(0)
        return self

    async def __aexit__(self, *_):
        self._task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await self._task

    async def ask(self, name, kind="A", protocol="udp", source=POD, **options):
        query = dns.message.make_query(name, kind, **options)
        where = "::1" if ":" in source else "127.0.0.1"
        return await getattr(dns.asyncquery, protocol)(query, where, 20, self.port, source)


@pytest.fixture
async def running(leaves_nothing, caplog):
    async with Running() as started:
        yield started
    assert not [each for each in caplog.get_records("call") if each.exc_info]


def in_progress(kind):
    return REGISTRY.get_sample_value("vk_gateway_dns_in_progress", {"kind": kind})


@PROTOCOLS
async def test_a_pod_is_answered_and_counted(running, protocol):
    labels = {"protocol": protocol, "rcode": "NOERROR"}
    before = REGISTRY.get_sample_value("vk_gateway_dns_responses_total", labels) or 0
    response = await running.ask(DB.upper(), protocol=protocol)
    assert lines(response.answer) == [f"{DB.upper()} A 10.43.0.5"]
    assert dns.flags.to_text(response.flags) == "QR AA RD RA"
    assert REGISTRY.get_sample_value("vk_gateway_dns_responses_total", labels) == before + 1


@PROTOCOLS
@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="needs IPv6")
async def test_a_pod_may_ask_over_ipv6(running, protocol):
    assert data((await running.ask(DB, protocol=protocol, source="::1")).answer) == ["10.43.0.5"]


async def test_the_source_address_decides_whose_hostname_it_is(running):
    name = "web-2.shop.svc.cluster.local."
    assert "10.42.0.21" in data((await running.ask(name, source=MEMBER)).answer)
    assert (await running.ask(name, source=POD)).rcode() == Rcode.NXDOMAIN


@pytest.mark.parametrize(("payload", "limit"), [(None, 512), (100, 512), (800, 800), (4096, 1232)])
async def test_a_large_answer_fills_the_datagram_and_says_that_it_is_cut(running, payload, limit):
    response = await running.ask(MANY, payload=payload)
    assert response.flags & dns.flags.TC
    assert limit - 16 < len(response.wire) <= limit
    assert (response.edns == 0) == bool(payload)


async def test_tcp_gives_the_whole_answer_in_a_new_order_each_time(running):
    first, second = [(await running.ask(MANY, protocol="tcp")).answer for _ in range(2)]
    assert data(first) == data(second) == ADDRESSES
    assert lines(first) != lines(second)


async def test_one_connection_carries_several_queries_however_they_are_split(running):
    reader, writer = await asyncio.open_connection("127.0.0.1", running.port)
    queries = [dns.message.make_query(DB, kind) for kind in ("A", "AAAA")]
    for byte in b"".join(query.to_wire(prepend_length=True) for query in queries):
        writer.write(bytes([byte]))
        await asyncio.sleep(0)
    writer.write_eof()
    for query in queries:
        wire = await reader.readexactly(int.from_bytes(await reader.readexactly(2)))
        assert query.is_response(dns.message.from_wire(wire))
    assert await reader.read() == b""
    writer.close()


@pytest.mark.parametrize("sent", [b"", b"\0", b"\0\x20half", b"\xff\xff", b"\0\0"])
async def test_a_connection_that_brings_no_query_is_closed(running, monkeypatch, sent):
    monkeypatch.setattr(server, "IDLE_SECONDS", 0.05)
    reader, writer = await asyncio.open_connection("127.0.0.1", running.port)
    writer.write(sent)
    assert await reader.read() == b""
    writer.close()


@PROTOCOLS
async def test_a_new_pods_query_waits_until_its_address_is_reported(running, protocol):
    asking = asyncio.create_task(running.ask(DB, protocol=protocol, source=NEW))
    await until(lambda: in_progress("held") == 1)
    running.zone = replace(running.zone, clients={NEW: PLAIN})
    assert data((await asking).answer) == ["10.43.0.5"]


@PROTOCOLS
@pytest.mark.parametrize("name", [DB, "example.test"])
async def test_a_stranger_is_refused(running, monkeypatch, protocol, name):
    monkeypatch.setattr(server, "HOLD_SECONDS", 0.05)
    response = await running.ask(name, protocol=protocol, source=STRANGER)
    assert (response.rcode(), response.answer, response.authority) == (Rcode.REFUSED, [], [])


async def test_strangers_crowd_out_neither_known_pods_nor_memory(running, monkeypatch):
    monkeypatch.setattr(server, "HOLD_SECONDS", 600)
    monkeypatch.setattr(server, "IDLE_SECONDS", 600)
    wire, address = dns.message.make_query(DB, "A").to_wire(), ("127.0.0.1", running.port)
    with contextlib.ExitStack() as stack:
        for number in range(1, 21):
            source = (f"127.0.1.{number}", 0)
            udp = stack.enter_context(socket.socket(type=socket.SOCK_DGRAM))
            udp.bind(source)
            for _ in range(server.MAX_HELD_EACH + 1):
                udp.sendto(wire, address)
            for _ in range(server.MAX_UNKNOWN_CONNECTIONS_EACH + 1):
                stack.enter_context(socket.create_connection(address, source_address=source))
            for protocol in ("udp", "tcp"):
                assert data((await running.ask(DB, protocol=protocol)).answer) == ["10.43.0.5"]
            assert in_progress("held") == min(number * server.MAX_HELD_EACH, server.MAX_HELD)
        assert in_progress("unknown_connection") == server.MAX_UNKNOWN_CONNECTIONS


async def test_a_large_reply_is_fetched_from_the_provider_over_tcp(leaves_nothing):
    async with (
        Running(domain="cloud.example") as provider,
        Running(upstream_port=provider.port) as gateway,
    ):
        response = await gateway.ask("many.shop.svc.provider.vk", protocol="tcp")
    assert data(response.answer) == ADDRESSES
    assert str(response.answer[0].name) == "many.shop.svc.provider.vk."


@contextlib.asynccontextmanager
async def nameserver(address, port, *records, **options):
    """Yields the queries that it has had. With no records and no options, it stays silent."""
    queries = []

    class Answering(asyncio.DatagramProtocol):
        def datagram_received(self, wire, peer):
            queries.append(dns.message.from_wire(wire))
            if records or options:
                transport.sendto(b"noise", peer)
                transport.sendto(reply_to(queries[-1], *records, **options).to_wire(), peer)

    loop = asyncio.get_running_loop()
    transport, _ = await loop.create_datagram_endpoint(Answering, local_addr=(address, port))
    with contextlib.closing(transport):
        yield queries


@pytest.mark.parametrize("fault", [{}, {"rcode": "SERVFAIL"}], ids=["silent", "failing"])
async def test_a_broken_nameserver_is_passed_over_from_then_on(leaves_nothing, monkeypatch, fault):
    monkeypatch.setattr(upstream, "ATTEMPT_SECONDS", 0.5)
    port = free_port()
    async with (
        nameserver("127.0.0.5", port, **fault) as wasted,
        nameserver("127.0.0.6", port, "a.test. A 192.0.2.1"),
        Running(("127.0.0.5", "127.0.0.6"), port) as gateway,
    ):
        for _ in range(2):
            assert data((await gateway.ask("a.test")).answer) == ["192.0.2.1"]
    assert len(wasted) == 1


async def test_without_the_providers_dns_only_other_names_fail(running, monkeypatch):
    monkeypatch.setattr(upstream, "ATTEMPT_SECONDS", 0.02)
    assert (await running.ask("a.test")).rcode() == Rcode.SERVFAIL
    assert data((await running.ask(DB)).answer) == ["10.43.0.5"]


@pytest.mark.parametrize("kind", [socket.SOCK_STREAM, socket.SOCK_DGRAM])
async def test_a_taken_port_is_explained(leaves_nothing, kind):
    second = Running()
    with socket.socket(type=kind) as taken:
        taken.bind(("127.0.0.1", second.port))
        with pytest.raises(VkError, match=f"cannot listen on .*{second.port}"):
            await second.server.run(second.port)
