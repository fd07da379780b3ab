import asyncio
import random
import socket

import pytest

from tests.gateway.link.support import HOST, KEYS, PATIENCE, refusals, talks, until
from tests.ports import free_port
from vk.link.relay import Refused, admission, budget, limits, tcp


async def is_reset(peer):
    with pytest.raises(ConnectionResetError):
        await peer.read()


@pytest.mark.parametrize("order", [1, -1], ids=["from the dialler", "from the listener"])
async def test_megabytes_cross_both_ways_at_once_unchanged(world, pair, order):
    ends = await world.connection(*pair[::order])
    up, down = (random.Random(seed).randbytes(6 << 20) for seed in (1, 2))

    async def trade(end, data):
        async def send():
            await end.send(data)
            end.sock.shutdown(socket.SHUT_WR)

        return (await asyncio.gather(send(), end.read()))[1]

    assert await asyncio.gather(trade(ends[0], up), trade(ends[1], down)) == [down, up]
    await until(lambda: not any(gateway.relay.connections for gateway in pair))


async def test_the_target_and_the_clients_name_reach_the_other_side(world, pair):
    near, far = pair
    near.admit = lambda source, target: f"pod at {source}"
    await world.connection(near, far)
    assert far.resolved == [(*far.targets, "TCP", "pod at 127.0.0.1")]


async def test_a_client_may_come_over_ipv6(world, pair):
    near, far = pair
    near.admit = lambda source, target: source
    listener = world.socket(host="::1")
    listener.listen()
    client = await world.connect(near.forward(far, listener.getsockname()[:2]), "::1")
    await talks(client, await world.accept(listener))
    assert far.resolved[0][2] == "::1"


@pytest.mark.parametrize("stopping", [0, 1], ids=["the client's", "the server's"])
async def test_a_gateway_that_stops_ends_a_connection_only_after_the_answer(
    world, pair, stopping, monkeypatch
):
    monkeypatch.setattr("vk.link.relay.relay.IDLE_STAGES", [(0.02, PATIENCE)])
    (client, server), idle = await world.connection(*pair), await world.connection(*pair)
    await client.send(b"POST")
    assert await server.read(4) == b"POST"
    await talks(*idle)
    ending = world.start(pair[stopping].relay.end_between_requests())
    await is_reset(idle[0])
    await server.send(b"OK")
    assert await client.read(2) == b"OK"
    await is_reset(client)
    await ending


async def test_the_servers_gateway_cuts_no_request_that_is_still_crossing_the_link(
    world, monkeypatch
):
    monkeypatch.setattr("vk.link.relay.relay.IDLE_STAGES", [(0.02, PATIENCE)])
    near, far = await world.pair(cable=True)
    (client, server), idle = await world.connection(near, far), await world.connection(near, far)
    await talks(client, server)
    near.cable.cut()
    await client.send(b"POST")
    ending = world.start(far.relay.end_between_requests())
    await asyncio.sleep(0.3)  # The link's delay.
    near.cable.mend()
    await is_reset(idle[0])
    assert await server.read(4) == b"POST"
    await server.send(b"OK")
    assert await client.read(2) == b"OK"
    await is_reset(client)
    await ending


async def test_a_replica_that_stops_ends_no_connection_through_another(world, pair, monkeypatch):
    monkeypatch.setattr("vk.link.relay.relay.IDLE_STAGES", [(0.02, PATIENCE)])
    staying, far = pair
    stopping = world.gateway("stopping", KEYS[0]).dial(far.port)
    await until(lambda: len(far.links.peers) == 2 and stopping.links.up)
    kept, ended = await world.connection(staying, far), await world.connection(stopping, far)
    await stopping.relay.end_between_requests()
    await is_reset(ended[0])
    await talks(*kept)


async def test_a_server_may_speak_first(world, pair):
    client, server = await world.connection(*pair)
    await server.send(b"220 ready")
    assert await client.read(9) == b"220 ready"


@pytest.mark.parametrize("order", [1, -1], ids=["client", "server"])
async def test_an_end_that_has_finished_writing_still_reads(world, pair, order):
    first, second = (await world.connection(*pair))[::order]
    await first.send(b"question")
    first.sock.shutdown(socket.SHUT_WR)
    assert await second.read() == b"question"
    await second.send(b"answer")
    second.sock.close()
    assert await first.read() == b"answer"


async def test_a_client_that_finishes_before_the_server_is_reached_loses_nothing(world, pair):
    near, far = pair
    listener = world.listener()
    client = await world.connect(near.forward(far, listener.getsockname()))
    client.sock.send(b"all")
    client.sock.close()
    assert await (await world.accept(listener)).read() == b"all"


@pytest.mark.parametrize("order", [1, -1], ids=["client", "server"])
async def test_a_reset_arrives_as_a_reset_after_the_data_before_it(world, pair, order):
    first, second = (await world.connection(*pair))[::order]
    await talks(first, second)
    first.sock.send(b"fatal")
    first.reset()
    assert await second.read(5) == b"fatal"
    await is_reset(second)


async def test_a_reset_is_noticed_while_the_socket_is_not_being_read(world, pair):
    client, _ = await world.connection(*pair)
    await client.fill()
    client.reset()
    await until(lambda: not any(gateway.relay.connections for gateway in pair))


async def test_what_follows_urgent_data_is_not_held_up(world, pair):
    client, server = await world.connection(*pair)
    client.sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    client.sock.send(b"before!", socket.MSG_OOB)
    client.sock.send(b"after")
    assert await server.read(11) == b"beforeafter"


async def test_both_sockets_have_keepalive(world, pair):
    await talks(*await world.connection(*pair))
    for gateway in pair:
        (connection,) = gateway.relay._shared.connections
        assert connection._sock.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
        assert connection._sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE) == 60


async def test_a_stalled_reader_holds_up_no_other_and_later_gets_everything(world, pair):
    client, stalled = await world.connection(*pair)
    size = await client.fill()
    await talks(*await world.connection(*pair))
    assert 0 < pair[1].relay._shared.budget.held <= budget.LARGEST_WINDOW
    client.sock.close()
    assert await stalled.read() == bytes(size)
    assert pair[1].relay._shared.budget.held == 0


async def test_past_the_budget_a_stalled_reader_is_reset_and_others_go_on(world, pair, monkeypatch):
    monkeypatch.setattr(budget, "MAX_HELD", 100 << 10)
    before = refusals("OutOfMemory")
    other = await world.connection(*pair)
    client, _ = await world.connection(*pair)
    with pytest.raises(ConnectionError):
        await client.send(bytes(32 << 20))
    assert refusals("OutOfMemory") == before + 1
    await talks(*other)


async def test_the_next_address_is_tried_after_a_refusal_or_a_silence(world, pair, monkeypatch):
    monkeypatch.setattr(tcp, "NEXT_ADDRESS_TIMEOUT", 0.1)
    near, far = pair
    silent, good = world.listener(backlog=0), world.listener()
    await world.connect(silent.getsockname()[1])  # With its queue full, it drops further SYNs.
    bad = ("localhost", 1), (HOST, 70000), (HOST, free_port()), silent.getsockname()
    client = await world.connect(near.forward(far, *bad, good.getsockname()))
    await client.send(b"early")
    assert await (await world.accept(good)).read(5) == b"early"


@pytest.mark.parametrize("reason", ["NoEndpoint", "NotInTable", "Stranger", "BadName"])
async def test_a_refused_connection_is_reset_and_counted(world, pair, reason):
    near, far = pair

    def stranger(source, target):
        raise Refused("Stranger")

    port = near.forward([] if reason == "NotInTable" else far, (HOST, free_port()))
    near.admit = {"Stranger": stranger, "BadName": lambda *_: "a\0b"}.get(reason, near.admit)
    before = refusals(reason)
    await is_reset(await world.connect(port))
    assert refusals(reason) == before + 1
    assert near.relay.connections == far.relay.connections == 0


async def test_with_no_link_a_connection_is_reset(world):
    before = refusals("NoLink")
    await is_reset(await world.connect(world.gateway("alone", KEYS[0]).forward([])))
    assert refusals("NoLink") == before + 1


async def test_past_the_limit_a_connection_is_reset(world, pair, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CONNECTIONS", 1)
    near, far = pair
    first = await world.connection(near, far)
    before = refusals("TooManyConnections")
    await is_reset(await world.connect(near.forward(far)))
    assert refusals("TooManyConnections") == before + 1
    await talks(*first)


async def test_a_client_that_is_reported_late_is_held_until_then(world, pair):
    near, far = pair
    answers = iter([None, None, "new pod"])
    near.admit = lambda source, target: next(answers)
    await talks(*await world.connection(near, far))
    assert far.resolved[0][2] == "new pod"


async def test_clients_that_stay_unknown_are_few_and_then_reset(world, pair, monkeypatch):
    monkeypatch.setattr(admission, "ADMISSION_TIMEOUT", 0.2)
    monkeypatch.setattr(admission, "MAX_WAITING_PER_SOURCE", 2)
    near, far = pair
    near.admit = lambda source, target: None
    port = near.forward(far)
    before = refusals("UnknownClient"), refusals("TooManyWaiting")
    clients = [await world.connect(port) for _ in range(3)]
    clients.append(await world.connect(port, source="127.0.0.2"))
    for client in clients:
        await is_reset(client)
    assert (refusals("UnknownClient"), refusals("TooManyWaiting")) == (before[0] + 3, before[1] + 1)
    assert not far.resolved


async def test_a_connection_outlives_its_listener(world, pair):
    ends = await world.connection(*pair)
    ((_, port),) = pair[0].listeners
    pair[0].relay.set_listeners({})
    await talks(*ends)
    with pytest.raises(ConnectionRefusedError):
        await world.connect(port)


async def test_a_port_that_is_taken_is_logged_once_and_tried_again(world, pair, caplog):
    near, far = pair
    # The relay binds every address, and an ephemeral port may be in use on another of them.
    port = free_port()
    squatter, server = world.listener(port=port), world.listener()
    far.targets["db"] = [server.getsockname()]
    for _ in range(2):
        near.relay.set_listeners({("TCP", port): "db"})
    assert caplog.text.count(f"Cannot listen on TCP port {port}") == 1
    squatter.close()
    near.relay.set_listeners({("TCP", port): "db"})
    await talks(await world.connect(port), await world.accept(server))


async def test_a_burst_of_connections_is_all_served(world, pair):
    near, far = pair
    listener = world.listener()
    port = near.forward(far, listener.getsockname())
    for _ in range(200):
        await world.connect(port)
    await until(lambda: far.relay.connections == 200)


async def test_stopping_a_gateway_resets_both_ends(world, pair):
    ends = await world.connection(*pair)
    await talks(*ends)
    await pair[0].stop()
    for end in ends:
        await is_reset(end)
