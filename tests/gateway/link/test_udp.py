import asyncio
import random
import socket

import pytest

from tests.gateway.link.support import HOST, datagram, refusals, until
from tests.ports import free_port
from vk.link.relay import limits, relay

UDP = socket.SOCK_DGRAM


def sockets(world, near, far):
    """A client, the address that it sends to, and the server."""
    server = world.socket(UDP)
    port = near.forward(far, server.getsockname(), protocol="UDP")
    return world.socket(UDP), (HOST, port), server


def flows(gateway):
    return len(gateway.relay._shared.flows)


async def test_datagrams_keep_their_boundaries_both_ways(world, pair):
    client, address, server = sockets(world, *pair)
    for size in [0, 1, 512, 1, *[65_507] * 10]:
        data = random.Random(size).randbytes(size)
        client.sendto(data, address)
        received, source = await datagram(server)
        assert received == data
        server.sendto(data[::-1], source)
        assert await datagram(client) == (data[::-1], address)
    assert pair[1].resolved == [(*pair[1].targets, "UDP", "client")]


async def test_each_client_gets_its_own_replies(world, pair):
    first, address, server = sockets(world, *pair)
    clients = {b"first": first, b"second": world.socket(UDP)}
    for name, client in clients.items():
        client.sendto(name, address)
    for _ in clients:
        server.sendto(*await datagram(server))
    for name, client in clients.items():
        assert (await datagram(client))[0] == name


@pytest.mark.parametrize("host", ["127.0.0.7", "::1"])
async def test_a_reply_comes_from_the_address_that_was_asked(world, pair, host):
    _, (_, port), server = sockets(world, *pair)
    client = world.socket(UDP, "::1" if ":" in host else HOST)
    client.sendto(b"?", (host, port))
    server.sendto(*await datagram(server))
    assert (await datagram(client))[1][:2] == (host, port)


async def test_the_next_address_gets_a_datagram_that_was_refused(world, pair):
    near, far = pair
    server = world.socket(UDP)
    port = near.forward(far, (HOST, free_port()), server.getsockname(), protocol="UDP")
    world.socket(UDP).sendto(b"once", (HOST, port))
    assert (await datagram(server))[0] == b"once"


async def test_a_flow_that_nobody_takes_ends(world, pair):
    near, far = pair
    before = refusals("NoEndpoint")
    port = near.forward(far, (HOST, free_port()), protocol="UDP")
    world.socket(UDP).sendto(b"?", (HOST, port))
    await until(lambda: refusals("NoEndpoint") > before and not flows(near) and not flows(far))


async def test_the_first_datagrams_of_a_client_reported_late_arrive_in_order(world, pair):
    answers = iter([None, None, "new pod"])
    pair[0].admit = lambda source, target: next(answers)
    client, address, server = sockets(world, *pair)
    for data in (b"1", b"2", b"3"):
        client.sendto(data, address)
    assert [(await datagram(server))[0] for _ in range(3)] == [b"1", b"2", b"3"]


async def test_an_idle_flow_expires_and_the_next_datagram_starts_another(world, pair, monkeypatch):
    monkeypatch.setattr(relay, "FLOW_IDLE", 0.05)
    monkeypatch.setattr(relay, "SWEEP_TICKS", 1)
    client, address, server = sockets(world, *pair)
    for _ in range(2):
        client.sendto(b"?", address)
        await datagram(server)
        await until(lambda: not any(map(flows, pair)))


async def test_a_busy_flow_leaves_an_endpoint_that_left_the_table(world, pair, monkeypatch):
    monkeypatch.setattr(relay, "SWEEP_TICKS", 1)
    near, far = pair
    client, address, server = sockets(world, near, far)
    client.sendto(b"old", address)
    await datagram(server)
    await until(lambda: len(far.resolved) > 2)
    assert flows(far) == 1
    successor = world.socket(UDP)
    far.targets = dict.fromkeys(far.targets, (successor.getsockname(),))
    await until(lambda: not flows(near))
    client.sendto(b"new", address)
    assert (await datagram(successor))[0] == b"new"


async def test_a_flow_ends_when_its_port_leads_elsewhere(world, pair):
    near, far = pair
    client, address, server = sockets(world, near, far)
    client.sendto(b"old", address)
    await datagram(server)
    other = world.socket(UDP)
    far.targets["other"] = [other.getsockname()]
    near.relay.set_listeners({("UDP", address[1]): "other"})
    client.sendto(b"new", address)
    assert (await datagram(other))[0] == b"new"


async def test_past_the_limit_a_flow_is_refused(world, pair, monkeypatch):
    monkeypatch.setattr(limits, "MAX_FLOWS", 1)
    client, address, _ = sockets(world, *pair)
    before = refusals("TooManyFlows")
    for sock in (client, world.socket(UDP)):
        sock.sendto(b"?", address)
    await until(lambda: refusals("TooManyFlows") == before + 1)
    assert flows(pair[0]) == 1


async def test_datagrams_that_the_link_cannot_take_are_dropped(world):
    near, far = await world.pair(cable=True)
    client, address, server = sockets(world, near, far)
    near.cable.cut()
    for _ in range(100):
        client.sendto(bytes(50_000), address)
        await asyncio.sleep(0.001)
    (flow,) = near.relay._shared.flows
    assert flow.stream.send_window >= 0
    near.cable.mend()
    assert (await datagram(server))[0] == bytes(50_000)
    await until(lambda: flow.stream.send_window > 200_000)
    assert len(near.cable.seen) < 300_000


async def test_a_flow_moves_to_a_new_link_when_its_own_falls_silent(world, quick):
    near, far = await world.pair(cable=True)
    client, address, server = sockets(world, near, far)
    client.sendto(b"before", address)
    server.sendto(*await datagram(server))
    await datagram(client)
    near.cable.cut()
    await until(lambda: not near.links.up)
    near.cable.mend(old_too=False)
    await until(lambda: near.links.up)
    client.sendto(b"after", address)
    assert (await datagram(server))[0] == b"after"
