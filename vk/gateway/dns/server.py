"""Serves DNS over UDP and TCP, to this peering's pods alone."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable
from functools import partial

import dns.rcode
from dns.rcode import Rcode
from prometheus_client import Counter, Histogram

from vk.errors import VkError
from vk.gateway.dns import messages
from vk.gateway.dns.answer import FAILURE, Answer
from vk.gateway.dns.pacing import Pacer
from vk.gateway.dns.resolv_conf import ResolvConf
from vk.gateway.dns.resolver import POLL_SECONDS, Resolver
from vk.gateway.dns.slots import Full, Slots, UnknownSourceSlots
from vk.gateway.dns.upstream import Upstream
from vk.gateway.dns.zone import Client, Zone
from vk.logs import FaultLog
from vk.runtime.serving import listen
from vk.runtime.sockets import unmapped

MAX_QUERY = 1024  # The longest name takes 255 bytes; the rest is room for EDNS options.
# A new pod's address is reported a second or two after it starts, and its resolver waits for 5 s.
HOLD_SECONDS = 4.0
# Unknown sources have limits of their own, so that they cannot crowd out known pods.
MAX_HELD, MAX_HELD_EACH = 512, 32
MAX_UNKNOWN_CONNECTIONS, MAX_UNKNOWN_CONNECTIONS_EACH = 64, 8
MAX_CONNECTIONS, MAX_CONNECTIONS_EACH = 512, 64
# Queries that are being answered or wait their turn: under a second's work.
MAX_QUERIES, MAX_QUERIES_EACH = 2048, 1024
# Datagrams are read far faster than they are answered, so that only the sender of a flood
# loses queries. A full socket buffer would drop every client's.
READ_BATCH = 256
RECEIVE_BUFFER = 1 << 20  # The kernel may allow less.
IDLE_SECONDS = 8.0  # For a whole query to arrive over TCP, or its response to leave.
ACCEPT_PAUSE = 0.5  # After an error, such as having no descriptor left.

RESPONSES = Counter("vk_gateway_dns_responses_total", "DNS responses.", ["protocol", "rcode"])
DURATION = Histogram(
    "vk_gateway_dns_response_seconds",
    "The time from a known pod's query to its response.",
    buckets=(0.001, 0.005, 0.025, 0.1, 0.5, 1, 2, 4),
)

log = logging.getLogger(__name__)


class Server:
    def __init__(
        self, zone: Callable[[], Zone], upstream: ResolvConf, upstream_port: int = 53
    ) -> None:
        """`zone` is called at least once for each query, and must be cheap."""
        self._zone = zone
        ask = Upstream(upstream.nameservers, upstream_port).ask
        self._resolver = Resolver(zone, upstream.domain, ask)
        self._held = UnknownSourceSlots("held", MAX_HELD, MAX_HELD_EACH)
        self._queries = Slots("query", MAX_QUERIES, MAX_QUERIES_EACH)
        self._pacer = Pacer()
        self._connections = Slots("connection", MAX_CONNECTIONS, MAX_CONNECTIONS_EACH)
        self._unknown_connections = UnknownSourceSlots(
            "unknown_connection", MAX_UNKNOWN_CONNECTIONS, MAX_UNKNOWN_CONNECTIONS_EACH
        )
        self._faults = FaultLog(log)

    async def run(self, port: int, *udp_only: int) -> None:
        """Serve on every address until cancelled. Raises VkError if a port is taken."""
        loop = asyncio.get_running_loop()
        with contextlib.ExitStack() as opened:
            tcp = opened.enter_context(listen(None, port, "port for DNS"))
            udps = [opened.enter_context(_bind_udp(tcp.family, each)) for each in (port, *udp_only)]
            async with asyncio.TaskGroup() as tasks:
                for udp in udps:
                    loop.add_reader(udp, self._receive, udp, tasks)
                try:
                    await self._accept(tcp, tasks)
                finally:
                    for udp in udps:
                        loop.remove_reader(udp)

    def _receive(self, udp: socket.socket, tasks: asyncio.TaskGroup) -> None:
        """Read a batch of UDP queries and start a task for each. Drop those that have no slot."""
        clients = self._zone().clients
        for _ in range(READ_BATCH):
            try:
                wire, peer = udp.recvfrom(MAX_QUERY)
                if client := clients.get(source := unmapped(peer[0])):
                    self._queries.check(source, client.namespace)
                else:
                    self._held.check(source)
            except OSError:
                return
            except Full:
                continue
            tasks.create_task(self._catch_errors(partial(self._serve_datagram, udp, wire, peer)))

    async def _serve_datagram(self, udp: socket.socket, wire: bytes, peer: tuple[str, int]) -> None:
        if response := await self._respond(wire, unmapped(peer[0]), datagram=True):
            udp.sendto(response, peer)

    async def _accept(self, tcp: socket.socket, tasks: asyncio.TaskGroup) -> None:
        while True:
            try:
                connection, peer = await asyncio.get_running_loop().sock_accept(tcp)
            except OSError as error:
                self._faults.report(f"cannot accept a connection for DNS: {error.strerror}")
                await asyncio.sleep(ACCEPT_PAUSE)
                continue
            self._faults.clear("accepting connections for DNS again")
            self._start_connection(connection, unmapped(peer[0]), tasks)
            await asyncio.sleep(0)  # sock_accept does not yield while the backlog has more.

    def _start_connection(
        self, connection: socket.socket, source: str, tasks: asyncio.TaskGroup
    ) -> None:
        task = tasks.create_task(
            self._catch_errors(lambda: self._serve_connection(connection, source))
        )
        # A task that is cancelled before its first step never reaches a `finally`.
        task.add_done_callback(lambda _: connection.close())

    async def _catch_errors(self, serve: Callable[[], Awaitable[None]]) -> None:
        """Run `serve` and catch its errors, so that one client cannot end the server."""
        try:
            await serve()
        except (OSError, EOFError, Full):
            pass  # After silence a resolver asks again, and by then a new pod is known.
        except Exception:
            log.exception("could not answer a DNS query")

    async def _serve_connection(self, connection: socket.socket, source: str) -> None:
        """Answer queries over TCP. An unknown source gets one query, unless it becomes known."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        if source not in self._zone().clients:
            with self._unknown_connections.take(source):
                await self._exchange(connection, source)
        if not (client := self._zone().clients.get(source)):
            return
        with self._connections.take(source, client.namespace):
            while source in self._zone().clients:
                await self._exchange(connection, source)
                await asyncio.sleep(0)  # Nothing above yields while queries keep coming.

    async def _exchange(self, connection: socket.socket, source: str) -> None:
        """Answer one query. Raises EOFError if the connection is of no more use."""
        async with asyncio.timeout(IDLE_SECONDS):
            length = int.from_bytes(await _read(connection, 2))
            if length > MAX_QUERY:
                raise EOFError
            wire = await _read(connection, length)
        if not (response := await self._respond(wire, source, datagram=False)):
            raise EOFError
        async with asyncio.timeout(IDLE_SECONDS):
            framed = len(response).to_bytes(2) + response
            await asyncio.get_running_loop().sock_sendall(connection, framed)

    async def _respond(self, wire: bytes, source: str, *, datagram: bool) -> bytes | None:
        """Identify the client, take a slot, and answer the query in the client's turn."""
        client = self._zone().clients.get(source) or await self._wait_for_client(source)
        namespace = client.namespace if client else ""
        with self._queries.take(source, namespace):
            answering = self._answer(wire, source, client, time.monotonic(), datagram=datagram)
            return await self._pacer.run((namespace, source), answering)

    async def _answer(
        self, wire: bytes, source: str, client: Client | None, began: float, *, datagram: bool
    ) -> bytes | None:
        """Return the response to one query, which is REFUSED for an unknown client."""
        if not (query := messages.parse(wire)):
            return None
        try:
            if client and (question := query.question) and query.rejection is None:
                answer = await self._resolver.resolve(
                    source, client, question.name, question.kind, datagram=datagram
                )
                DURATION.observe(time.monotonic() - began)
            else:
                answer = Answer(query.rejection if client and query.rejection else Rcode.REFUSED)
            response = messages.render(query, answer, datagram=datagram)
        except Exception:
            log.exception("could not answer a DNS query")
            answer, response = FAILURE, messages.render(query, FAILURE, datagram=datagram)
        RESPONSES.labels("udp" if datagram else "tcp", dns.rcode.to_text(answer.rcode)).inc()
        return response

    async def _wait_for_client(self, source: str) -> Client | None:
        """Wait up to HOLD_SECONDS for a pod to report this address. None if no pod does."""
        with self._held.take(source), contextlib.suppress(TimeoutError):
            async with asyncio.timeout(HOLD_SECONDS):
                while not (client := self._zone().clients.get(source)):
                    await asyncio.sleep(POLL_SECONDS)
                return client
        return None


def _bind_udp(family: socket.AddressFamily, port: int) -> socket.socket:
    udp = socket.socket(family, socket.SOCK_DGRAM)
    try:
        if family == socket.AF_INET6:
            udp.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        udp.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER)
        udp.bind(("", port))
    except OSError as error:
        udp.close()
        raise VkError(
            f"cannot listen on UDP port {port}: {error.strerror}. Give another port for DNS."
        ) from None
    udp.setblocking(False)
    return udp


async def _read(connection: socket.socket, count: int) -> bytes:
    """Read exactly `count` bytes. Raises EOFError if the connection ends first."""
    data = b""
    while len(data) < count:
        if not (more := await asyncio.get_running_loop().sock_recv(connection, count - len(data))):
            raise EOFError
        data += more
    return data
