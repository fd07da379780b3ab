"""Dead links and slow ones, made by a relay between our client and our server."""

import asyncio
import socket
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

import tunnel
from tests.tunnel.promises import together
from tests.tunnel.support import DEFAULTS, HEADERS, Pair, assert_works, listening, receive, send
from tunnel import keepalive

pytestmark = pytest.mark.usefixtures("leaves_nothing")
EAGER = replace(DEFAULTS, ping_interval=0.1, close_timeout=0.05)


class Path(Pair):
    dropping = False
    delay = 0

    async def carry(self, source, sink):
        while data := await asyncio.get_running_loop().sock_recv(source, 2048):
            if not self.dropping:
                await send(sink, data)
            await asyncio.sleep(self.delay)


@asynccontextmanager
async def relayed():
    with Path() as path, socket.socket() as door:
        door.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)  # So acks follow the delivery.
        door.bind(("127.0.0.1", 0))
        door.listen()
        async with listening(EAGER) as (path.server, url):
            sock = socket.create_connection(door.getsockname())
            port = int(url.rstrip("/").rpartition(":")[2])
            sides = [door.accept()[0], socket.create_connection(("127.0.0.1", port))]
            for side in sides:
                path.enter_context(side).setblocking(False)
            carrying = asyncio.gather(
                path.carry(*sides), path.carry(*sides[::-1]), return_exceptions=True
            )
            try:
                options = {"sock": sock, "headers": HEADERS, "limits": EAGER}
                async with await tunnel.connect(url, path.dial, **options) as path.client:
                    yield path
            finally:
                carrying.cancel()
                await asyncio.gather(carrying, return_exceptions=True)


def test_a_silent_link_is_noticed_within_20_seconds_by_default():
    assert DEFAULTS.ping_interval * (keepalive.SILENT_PINGS + 1 / keepalive.CHECKS_PER_PING) < 20


async def test_a_link_that_drops_everything_ends_the_session_and_its_streams():
    async with relayed() as path:
        _, far = await path.open()
        path.dropping = True
        reason = await asyncio.wait_for(path.client.wait_closed(), 30)
        assert reason == "the server has not answered for 0.3 s"
        assert await receive(far) == b""


@pytest.mark.parametrize("step", [1, -1], ids=["pong_behind_data", "ping_behind_data"])
async def test_a_slow_link_full_of_data_is_not_taken_for_dead(step):
    async with relayed() as path:
        source, sink = (await path.open())[::step]
        path.delay = 0.01  # So the data below takes several times the allowed silence.
        _, got = await together(send(source, bytes(200_000)), receive(sink, 200_000))
        assert got == bytes(200_000)
        await assert_works(source, sink)
