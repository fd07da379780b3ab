"""Small real proxies on the workstation, to put between vk and a real server."""

import asyncio
import ipaddress
import itertools
import socket
import ssl
import threading
from contextlib import suppress
from functools import cache
from urllib.parse import parse_qsl, urlencode

import h11

from tests.lab.network import host_port
from tests.lab.server import API_PORT
from tests.lab.supervisor import wire


class Listener:
    """Serves in a thread of its own for the length of a `with` block."""

    context = None

    def __init__(self, lab, *ports):
        family = socket.AF_INET6 if lab.options.ipv6 else socket.AF_INET
        addresses = [(lab.workstation_ip, port) for port in ports or [0]]
        self._sockets = [socket.create_server(each, family=family) for each in addresses]
        self.address = host_port(*self._sockets[0].getsockname()[:2])
        self._loop = asyncio.new_event_loop()
        self._stop = asyncio.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._loop.call_soon_threadsafe(self._stop.set)
        self._thread.join()

    def _run(self):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._listen())

    async def _listen(self):
        servers = [
            await asyncio.start_server(self._accepted, sock=sock, ssl=self.context)
            for sock in self._sockets
        ]
        await self._stop.wait()
        for server in servers:
            server.close()

    async def _accepted(self, reader, writer):
        with suppress(OSError, EOFError, h11.RemoteProtocolError, asyncio.CancelledError):
            await self.serve(reader, writer)
        writer.close()


class Forward(Listener):
    """An HTTP CONNECT and SOCKS5 proxy. While `broken`, it hangs up without a word."""

    def __init__(self, lab):
        super().__init__(lab)
        self.hosts, self.broken = set(), False

    async def serve(self, reader, writer):
        first = await reader.readexactly(1)
        if self.broken:
            return
        if first == b"\x05":
            host, port = await self._socks_target(reader, writer)
            agreed = b"\x05\x00\x00\x01" + bytes(6)
        else:
            request = await wire.Request(reader, first).read_head()
            host, _, port = request.target.rpartition(":")
            host, agreed = host.strip("[]"), b"HTTP/1.1 200 OK\r\n\r\n"
        self.hosts.add(host)
        far = await asyncio.open_connection(host, int(port))
        writer.write(agreed)
        await wire.splice((reader, writer), far)

    async def _socks_target(self, reader, writer):
        await reader.readexactly((await reader.readexactly(1))[0])
        writer.write(b"\x05\x00")  # No password.
        kind = (await reader.readexactly(4))[3]
        host = ipaddress.ip_address(await reader.readexactly({1: 4, 4: 16}[kind]))
        return str(host), int.from_bytes(await reader.readexactly(2))


class Balancer(Listener):
    """Deals connections to the consumer's servers in turn, on the servers' own ports."""

    def __init__(self, lab):
        super().__init__(lab, *sorted({API_PORT, lab.consumer.servers[0].supervisor_port}))
        self._turns = itertools.cycle([server.ip for server in lab.consumer.servers])

    async def serve(self, reader, writer):
        port = writer.get_extra_info("sockname")[1]
        await wire.splice((reader, writer), await asyncio.open_connection(next(self._turns), port))


class Meddler(Listener):
    """Ends TLS in front of a cluster's real API server, and goes on as the same user.

    `await meddle(call)` sees each request first. It may change it, delay it, or refuse it.
    """

    def __init__(self, lab, cluster):
        super().__init__(lab)
        self.url, self.meddle = f"https://{self.address}", None
        self._cluster, self._watches = cluster, set()
        self._context_for = cache(self._new_context)
        pair = cluster.server_ca.issue("meddler", hosts=[lab.workstation_ip])
        self.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.context.load_cert_chain(pair.cert, pair.key)
        self.context.verify_mode = ssl.CERT_REQUIRED
        self.context.load_verify_locations(cluster.client_ca.cert)

    def break_watches(self):
        for writer in list(self._watches):
            self._loop.call_soon_threadsafe(writer.transport.abort)

    async def serve(self, reader, writer):
        call = await Call.read(reader)
        server, tunnel = self._cluster.servers[0], call.path.startswith("/v1-")
        context = self._context_for(writer.get_extra_info("peercert")["subject"])
        port = server.supervisor_port if tunnel else API_PORT
        far_reader, far = await asyncio.open_connection(server.ip, port, ssl=context)
        # Clients wait for each answer before they ask again, so answers need no parsing.
        answers = asyncio.create_task(wire.copy(far_reader, writer))
        try:
            while True:
                if self.meddle and not tunnel:
                    await self.meddle(call)
                if call.refusal:
                    return _refuse(writer, call.refusal, call.retry_after)
                far.write(call.encode())
                if call.lose_answer:
                    answers.cancel()
                    await asyncio.wait([answers])
                    await far_reader.readline()
                    return writer.transport.abort()
                if call.is_upgrade:
                    return await wire.copy(reader, far)
                (self._watches.add if call.is_watch else self._watches.discard)(writer)
                call = await Call.read(reader)
        finally:
            self._watches.discard(writer)
            answers.cancel()
            far.close()

    def _new_context(self, subject):
        pairs = [pair for part in subject for pair in part]
        groups = [value for key, value in pairs if key == "organizationName"]
        pair = self._cluster.client_ca.issue(dict(pairs)["commonName"], groups)
        return self._cluster.server_ca.client_context(pair)


def _refuse(writer, status, seconds):
    if status == 429:  # As API Priority and Fairness words it.
        head = f"HTTP/1.1 429 Too Many Requests\r\nRetry-After: {seconds}\r\nConnection: close"
        writer.write(f"{head}\r\n\r\nToo many requests.".encode())
    else:
        wire.refuse(writer, status, "the test's proxy refused this")


class Call:
    @classmethod
    async def read(cls, reader):
        request = await wire.Request(reader).read_head()
        await request.pass_on()
        return cls(request)

    def __init__(self, request):
        self.method, self.path = request.method, request.path
        self.query = dict(parse_qsl(request.target.partition("?")[2]))
        self.is_watch, self.is_upgrade = "watch" in self.query, "upgrade" in request.headers
        self.refusal, self.retry_after, self.lose_answer = None, 1, False
        self._request = request

    def encode(self):
        line = f"{self.method} {self.path}?{urlencode(self.query)} HTTP/1.1\r\n"
        return line.encode() + self._request.raw.partition(b"\r\n")[2]
