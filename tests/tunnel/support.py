"""Tunnels, sockets and hand-driven peers for tests."""

import asyncio
import datetime
import ipaddress
import os
import socket
import stat
from contextlib import ExitStack, asynccontextmanager, suppress

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from websockets.asyncio.client import connect
from websockets.asyncio.server import serve

import tunnel
from tunnel import message
from tunnel.limits import MIB

PATIENCE = 30  # Seconds. Reached only by a test that is failing.
KEY = "edge"
HEADERS = {"Client-Key": KEY}
DEFAULTS = tunnel.Limits()
SMALL = tunnel.Limits(stream_buffer=4 * MIB, close_timeout=0.2)


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():
            await asyncio.sleep(0.005)


def open_files():
    """The number of open sockets."""
    count = 0
    for fd in os.listdir("/dev/fd"):
        with suppress(OSError):
            count += stat.S_ISSOCK(os.fstat(int(fd)).st_mode)
    return count


async def send(sock, data):
    await asyncio.get_running_loop().sock_sendall(sock, data)


async def receive(sock, size=None, *, delay=0):
    """`size` bytes, or all of them, waiting `delay` after each read."""
    data = bytearray()
    while size is None or len(data) < size:
        wanted = MIB if size is None else min(MIB, size - len(data))
        async with asyncio.timeout(PATIENCE):
            piece = await asyncio.get_running_loop().sock_recv(sock, wanted)
        if not piece:
            break
        data += piece
        await asyncio.sleep(delay)
    return bytes(data)


async def assert_works(near, far):
    for source, sink in ((near, far), (far, near)):
        await send(source, b"still here")
        assert await receive(sink, 10) == b"still here"


async def authorize(request, transport):
    return request.headers.get("Client-Key")


class Sockets(ExitStack):
    """A dialer that gives the session one end of a socket pair, and the test the other."""

    def __init__(self):
        super().__init__()
        self._dialed = asyncio.Queue()
        self.targets = []

    async def dial(self, network, address):
        self.targets.append((network, address))
        if address == "forbidden":
            raise tunnel.DialRefused("that address is not allowed")
        ours, theirs = socket.socketpair()
        ours.setblocking(False)
        self._dialed.put_nowait(self.enter_context(ours))
        return theirs

    async def dialed(self):
        return await asyncio.wait_for(self._dialed.get(), PATIENCE)


class Pair(Sockets):
    """Our client and our server. A stream's near end is the server's."""

    async def open(self):
        near = self.enter_context(await self.server.dial(KEY, "tcp", "127.0.0.1:10250"))
        return near, await self.dialed()


@asynccontextmanager
async def listening(limits=DEFAULTS):
    async with tunnel.Server(limits) as server:
        yield server, f"ws://127.0.0.1:{await server.listen('127.0.0.1', 0, authorize)}/"


@asynccontextmanager
async def pair(limits=DEFAULTS):
    with Pair() as ends:
        async with listening(limits) as (ends.server, url):
            ends.client = await tunnel.connect(url, ends.dial, headers=HEADERS, limits=limits)
            async with ends.client:
                yield ends


class Puppet(Sockets):
    """A peer whose every message the test writes."""

    async def send(self, conn_id, type, payload=b""):
        await self.websocket.send(message.encode(1, conn_id, type, payload))

    async def next(self):
        conn_id, type, payload = message.decode(
            await asyncio.wait_for(self.websocket.recv(), PATIENCE)
        )
        return conn_id, type, bytes(payload)

    async def skip_to(self, type):
        while (found := await self.next())[1] != type:
            pass
        return found

    async def open(self, conn_id):
        await self.send(conn_id, message.Type.CONNECT, b"tcp/127.0.0.1:10250")
        return await self.dialed()

    async def settle(self):
        """Wait until the other end has handled all that was sent."""
        await asyncio.wait_for(await self.websocket.ping(b""), PATIENCE)


@asynccontextmanager
async def puppet_server(limits=DEFAULTS, dial=None):
    """Our client, as `.session`, connected to a Puppet."""
    arrived = asyncio.Queue()

    async def handler(websocket):
        arrived.put_nowait(websocket)
        await websocket.wait_closed()

    options = {"ping_interval": None, "max_queue": None, "close_timeout": 0.1}
    with Puppet() as puppet:
        async with serve(handler, "127.0.0.1", 0, **options) as server:
            url = f"ws://127.0.0.1:{server.sockets[0].getsockname()[1]}/"
            puppet.session = await tunnel.connect(url, dial or puppet.dial, limits=limits)
            async with puppet.session:
                puppet.websocket = await arrived.get()
                yield puppet


@asynccontextmanager
async def puppet_client(url, key=KEY):
    options = {"ping_interval": None, "proxy": None, "compression": None}
    with Puppet() as puppet:
        async with connect(url, additional_headers={"Client-Key": key}, **options) as websocket:
            puppet.websocket = websocket
            yield puppet


def write_certificate(folder):
    """A self-signed certificate for 127.0.0.1. Returns its path and its key's."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=tunnel")
    now, day = datetime.datetime.now(datetime.UTC), datetime.timedelta(days=1)
    address = x509.IPAddress(ipaddress.ip_address("127.0.0.1"))
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([address]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, paths = serialization.Encoding.PEM, (folder / "tls.crt", folder / "tls.key")
    paths[0].write_bytes(certificate.public_bytes(pem))
    paths[1].write_bytes(
        key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    )
    return paths
