"""A local TCP peer that resets its connection."""

import asyncio
import socket

import pytest

from tests.tunnel import promises
from tests.tunnel.support import puppet_server, until
from tunnel import sockets
from tunnel.channel import CHUNK
from tunnel.message import Type
from tunnel.watcher import Watcher

pytestmark = pytest.mark.usefixtures("leaves_nothing")
OUTPUT = promises.NOISE[: CHUNK + 1000]  # It takes more than one read.


def tcp_pair():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2 * len(OUTPUT))
        far = socket.create_connection(listener.getsockname())
        return listener.accept()[0], far


async def send_and_reset(sock):
    await asyncio.to_thread(sock.sendall, OUTPUT)
    await until(lambda: not sockets.undelivered(sock))
    sockets.reset_on_close(sock)
    sock.close()


@pytest.mark.parametrize("unread_input", [0, 16], ids=["output_only", "input_backed_up"])
async def test_bytes_that_came_before_a_reset_are_sent_and_then_the_end(unread_input):
    near, far = tcp_pair()

    async def dial(network, address):
        return near

    async with puppet_server(dial=dial) as puppet:
        await puppet.send(2, Type.CONNECT, b"tcp/127.0.0.1:10250")
        await puppet.send(2, Type.PAUSE)
        for _ in range(unread_input):
            await puppet.send(2, Type.DATA, bytes(CHUNK))
        await puppet.settle()
        await send_and_reset(far)
        await puppet.send(2, Type.RESUME)
        received = b""
        while (found := await puppet.next())[1] != Type.ERROR:
            received += found[2]
        assert received == OUTPUT
        assert puppet.session.connections == 0


async def test_a_reader_and_a_writer_are_both_called_until_they_stop_watching():
    near, far = tcp_pair()
    calls = {"read": 0, "write": 0}

    def readable():
        calls["read"] += 1
        watcher.watch_reads(calls["read"] < 5)

    def writable():
        calls["write"] += 1
        watcher.watch_writes(calls["write"] < 5)

    with near:
        await send_and_reset(far)
        watcher = Watcher(near, readable, writable)
        watcher.watch_reads(True)
        watcher.watch_writes(True)
        await until(lambda: calls == {"read": 5, "write": 5})
