"""Gateways, servers and a cable that can be cut, all on loopback in the test's own loop."""

import asyncio
import contextlib
import itertools
import socket
import struct

from prometheus_client import REGISTRY

from tests.ports import free_port
from vk.link import Direct, Links, generate_keys
from vk.link.relay import Refused, Relay

HOST = "127.0.0.1"
PATIENCE = 20
KEYS = generate_keys()


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


def refusals(reason):
    return REGISTRY.get_sample_value("vk_gateway_refusals_total", {"reason": reason}) or 0


class Peer:
    """One end of a TCP connection, with no buffering above the kernel's."""

    def __init__(self, sock):
        sock.setblocking(False)
        self.sock = sock

    async def send(self, data):
        await asyncio.get_running_loop().sock_sendall(self.sock, data)

    async def receive(self, size=1 << 16):
        async with asyncio.timeout(PATIENCE):
            return await asyncio.get_running_loop().sock_recv(self.sock, size)

    async def read(self, size=None):
        """Exactly `size` bytes, or else all up to the end."""
        data = bytearray()
        while len(data) != size and (more := await self.receive((size or 1 << 30) - len(data))):
            data += more
        return bytes(data)

    async def fill(self):
        """Write until the path takes no more, and return how much it took."""
        total, idle = 0, 0
        while idle < 10:
            try:
                total += self.sock.send(bytes(1 << 16))
                idle = 0
            except BlockingIOError:
                idle += 1
                await asyncio.sleep(0.005)
        return total

    def reset(self):
        self.sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.sock.close()


class Gateway:
    def __init__(self, world, name, keys):
        self.world = world
        self.links = Links(name)
        if keys:
            self.links.set_keys(keys)
        self.targets = {}
        self.listeners = {}
        self.resolved = []
        self.admit = lambda source, target: "client"
        self.relay = Relay(self.links, lambda *both: self.admit(*both), self._resolve)
        self.tasks = [world.start(self.relay.run())]

    def _resolve(self, target, protocol, client):
        self.resolved.append((target, protocol, client))
        if target not in self.targets:
            raise Refused("NotInTable")
        return self.targets[target]

    def serve(self):
        listener = self.world.listener()
        self.port = listener.getsockname()[1]
        self.tasks.append(self.world.start(self.links.serve(listener)))
        return self

    def dial(self, *routes):
        routes = [Direct(HOST, each) if isinstance(each, int) else each for each in routes]
        self.tasks.append(self.world.start(self.links.dial(lambda: routes)))
        return self

    def forward(self, far, *addresses, protocol="TCP"):
        """A port here that leads to `addresses` through the gateways `far`."""
        port = free_port()
        self.listeners[protocol, port] = target = f"shop/db:{port}"
        self.relay.set_listeners(self.listeners)
        for gateway in far if isinstance(far, list) else [far]:
            gateway.targets[target] = addresses
        return port

    async def stop(self):
        for task in self.tasks:
            await stop(task)


class Cable:
    """A load balancer that deals connections to `ports` in turn, and can fall silent."""

    def __init__(self, world, *ports):
        self.ports = itertools.cycle(ports)
        self.dials = 0
        self.seen = bytearray()
        self.whole = asyncio.Event()
        self.whole.set()
        self.lose_new = False  # Connections made now never answer, even after the cut.
        self._world = world
        self._listener = world.listener()
        self.port = self._listener.getsockname()[1]
        world.start(self._run())

    def cut(self):
        self.whole.clear()
        self.lose_new = True

    def mend(self, *, old_too=True):
        self.lose_new = False
        if old_too:
            self.whole.set()
        else:
            self.old, self.whole = self.whole, asyncio.Event()
            self.whole.set()

    async def _run(self):
        async with asyncio.TaskGroup() as group:
            while True:
                near = await self._world.accept(self._listener, patience=None)
                self.dials += 1
                if not self.lose_new:
                    far = await self._world.connect(next(self.ports))
                    group.create_task(self._carry(near, far, self.whole))
                    group.create_task(self._carry(far, near, self.whole))

    async def _carry(self, source, sink, whole):
        with contextlib.suppress(OSError):
            while data := await asyncio.get_running_loop().sock_recv(source.sock, 1 << 16):
                await whole.wait()
                self.seen += data
                await sink.send(data)
        await whole.wait()
        with contextlib.suppress(OSError):
            sink.sock.shutdown(socket.SHUT_RDWR)


async def stop(task):
    task.cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await task


class World:
    def __init__(self, stack):
        # Tasks end before the sockets that they wait on are closed.
        self._sockets = stack.enter_context(contextlib.ExitStack())
        self.stack = stack

    def start(self, coroutine):
        task = asyncio.create_task(coroutine)
        self.stack.push_async_callback(stop, task)
        return task

    def gateway(self, name, keys):
        return Gateway(self, name, keys)

    async def pair(self, *, cable=False):
        far = self.gateway("far", KEYS[1]).serve()
        near = self.gateway("near", KEYS[0])
        near.cable = Cable(self, far.port) if cable else None
        near.dial((near.cable or far).port)
        await until(lambda: near.links.up and far.links.up)
        return near, far

    def socket(self, kind=socket.SOCK_STREAM, host=HOST, port=0):
        sock = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, kind)
        self._sockets.enter_context(sock)
        sock.setblocking(False)
        sock.bind((host, port))
        return sock

    def listener(self, backlog=512, port=0):
        sock = self.socket(port=port)
        sock.listen(backlog)
        return sock

    async def accept(self, listener, patience=PATIENCE):
        await readable(listener, patience)
        return Peer(self._sockets.enter_context(listener.accept()[0]))

    async def connect(self, port, host=HOST, source=None):
        sock = self.socket(host=source or host)
        sock.setblocking(True)  # Loopback answers at once, and so before a gateway can reset it.
        sock.connect((host, port))
        return Peer(sock)

    async def connection(self, near, far):
        """Both ends of a new connection from `near`'s cluster to a server in `far`'s."""
        listener = self.listener()
        client = await self.connect(near.forward(far, listener.getsockname()))
        return client, await self.accept(listener)


async def readable(sock, patience=PATIENCE):
    loop, ready = asyncio.get_running_loop(), asyncio.Event()
    loop.add_reader(sock.fileno(), ready.set)
    try:
        async with asyncio.timeout(patience):
            await ready.wait()
    finally:
        loop.remove_reader(sock.fileno())


async def datagram(sock):
    await readable(sock)
    return sock.recvfrom(1 << 16)


async def talks(client, server):
    await client.send(b"ping")
    assert await server.read(4) == b"ping"
    await server.send(b"pong")
    assert await client.read(4) == b"pong"
