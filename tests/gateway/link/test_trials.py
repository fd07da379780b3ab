"""Trials of a port, and sockets that a router has accepted."""

import socket

import pytest

from tests.gateway.link.support import HOST, datagram, until
from tests.ports import free_port
from vk.link.messages import Kind


async def test_a_trial_tells_an_open_port_from_a_closed_one_and_the_server_sees_nothing(
    world, pair
):
    near, far = pair
    listener = world.listener()
    far.targets = {"open": [listener.getsockname()], "closed": [(HOST, free_port())]}
    tried = [await near.relay.would_accept(each, "shop/a") for each in ("open", "closed", "none")]
    assert tried == [True, False, False]
    assert far.resolved[0] == ("open", "TCP", "shop/a")
    await until(lambda: not near.relay.connections and not far.relay.connections)
    with pytest.raises(TimeoutError):
        await world.accept(listener, 0.3)


async def test_a_trial_fails_with_no_link(world):
    assert not await world.gateway("alone", None).relay.would_accept("open", "shop/a")


async def test_a_socket_carries_datagrams_behind_their_lengths(world, pair):
    near, far = pair
    server, listener = world.socket(socket.SOCK_DGRAM), world.listener()
    far.targets["dns"] = [server.getsockname()]
    router = await world.connect(listener.getsockname()[1])
    near.relay.carry((await world.accept(listener)).sock, Kind.UDP, "dns", "shop/a")
    await router.send(b"\0\2hi\0\0")
    (first, flow), (second, _) = await datagram(server), await datagram(server)
    assert (first, second) == (b"hi", b"")
    server.sendto(b"there", flow)
    assert await router.read(7) == b"\0\5there"
