"""Tunnels with Go at one end. A stream's near end is the server's, as in tests.tunnel."""

import asyncio
import socket
from contextlib import ExitStack, asynccontextmanager

import tunnel
from tests.interop.peer import running
from tests.tunnel.support import DEFAULTS, HEADERS, KEY, PATIENCE, Sockets, listening, send

# The kernel would otherwise take megabytes for a slow reader, and spare the tunnel its work.
SOCKET_BUFFER = 128 << 10


def small_socket():
    sock = socket.socket()
    for option in (socket.SO_RCVBUF, socket.SO_SNDBUF):
        sock.setsockopt(socket.SOL_SOCKET, option, SOCKET_BUFFER)
    sock.setblocking(False)
    return sock


class GoServer(Sockets):
    async def call(self, address):
        near = self.enter_context(small_socket())
        host, _, port = self.relay.partition(":")
        await asyncio.get_running_loop().sock_connect(near, (host, int(port)))
        await send(near, f"{KEY} {address}\n".encode())
        return near

    async def open(self):
        return await self.call("127.0.0.1:10250"), await self.dialed()


class GoClient(ExitStack):
    async def call(self, address):
        return self.enter_context(await self.server.dial(KEY, "tcp", address))

    async def open(self):
        near = await self.call("{}:{}".format(*self.target.getsockname()))
        async with asyncio.timeout(PATIENCE):
            far, _ = await asyncio.get_running_loop().sock_accept(self.target)
        return near, self.enter_context(far)


@asynccontextmanager
async def go_server(peer, limits=DEFAULTS):
    """Go's server and our client."""
    with GoServer() as ends:
        _, (address, ends.relay) = ends.enter_context(running(peer, "server"))
        session = await tunnel.connect(
            f"ws://{address}/", ends.dial, headers=HEADERS, limits=limits
        )
        async with session as ends.client:
            # Go answers the upgrade a moment before it registers the session.
            while not ends.targets:
                with await ends.call("forbidden") as probe:
                    await asyncio.get_running_loop().sock_recv(probe, 1)
            yield ends


@asynccontextmanager
async def go_client(peer):
    """Our server and Go's client."""
    async with listening() as (server, url):
        with GoClient() as ends:
            ends.server = server
            ends.target = ends.enter_context(small_socket())
            ends.target.bind(("127.0.0.1", 0))
            ends.target.listen()
            await asyncio.to_thread(ends.enter_context, running(peer, "client", url, KEY))
            yield ends
