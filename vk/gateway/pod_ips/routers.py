"""Serves the cluster's routers: it answers their questions, and takes the connections they carry.

A router says which client a connection is from, so it must prove that it is a router. It does that
with a token of its ServiceAccount, and gets a key that is good for this replica's life.
"""

import asyncio
import contextlib
import hmac
import ipaddress
import logging
import secrets
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import msgspec

from vk.gateway.pod_ips.base import DIRECT, PodIps, Route
from vk.kube.errors import KubeError
from vk.kube.resources import TOKEN_REVIEWS
from vk.link.messages import Kind
from vk.link.relay import Refused, Relay
from vk.link.relay.admission import Admission
from vk.logs import FaultLog
from vk.peering.network import ROUTER_CONTROL_PORT, ROUTER_DATA_PORT, gateway_name, router_name
from vk.peering.report import RouterStatus
from vk.router import protocol
from vk.router.protocol import HEADER, Answer, Attempt, Hello, Routes, State, Verdict
from vk.router.queue import PROTOCOLS
from vk.runtime import sockets
from vk.runtime.fairness import Usage

log = logging.getLogger(__name__)

TICK = 0.1
MAX_UNPROVEN = 256  # Past that, the address with the most control connections loses its oldest.
REVIEWS_AT_ONCE = 4  # Any pod can send a token, and must not flood the API server through that.
# A router asks again after this many seconds, or once a connection has failed.
OPEN_FOR, STRANGER_FOR = 60.0, 60.0
BATCH = 64

_DECODER = msgspec.json.Decoder(Routes | Attempt)


@dataclass(eq=False)
class _Router:
    node: str
    writer: asyncio.StreamWriter
    routes: list[str] | None = None
    sent: State | None = None
    sent_at: float = 0.0
    trials: set[asyncio.Task[None]] = field(default_factory=set)


class Routers:
    """`available` says whether this replica has a link, and is not stopping."""

    def __init__(self, pod_ips: PodIps, relay: Relay, available: Callable[[], bool]) -> None:
        self._pod_ips = pod_ips
        self._parts = pod_ips.parts
        self._relay = relay
        self._available = available
        self._key = secrets.token_bytes(protocol.KEY_SIZE)
        self._routers: set[_Router] = set()
        self._unproven: Usage[asyncio.StreamWriter] = Usage()
        self._reviewing = asyncio.Semaphore(REVIEWS_AT_ONCE)
        self._admission: Admission[Attempt, Route] = Admission(lambda _, to: pod_ips.route(to))
        self._faults = FaultLog(log)

    def status(self) -> RouterStatus:
        """Return which nodes' routers this replica serves, and those nodes' routes."""
        heard = sorted((r.node, r.routes) for r in self._routers if r.routes is not None)
        routes = {network: node for node, networks in reversed(heard) for network in networks}
        return RouterStatus([node for node, _ in heard], routes)

    async def run(self) -> None:
        """Listen, and send each router the state when it changes or is due, until cancelled."""
        loop, control = asyncio.get_running_loop(), sockets.listen("TCP", ROUTER_CONTROL_PORT)
        with sockets.listen("TCP", ROUTER_DATA_PORT) as data:
            # A connection is accepted only once its header has come, so a silent one costs nothing.
            data.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 10)
            server = await asyncio.start_server(self._serve, sock=control, limit=protocol.MAX_LINE)
            try:
                while True:
                    loop.add_reader(data, self._accept, data)  # Again, if `_accept` has paused.
                    await asyncio.sleep(TICK)
                    self._admission.ask_again(time.monotonic())
                    self._send_states()
            finally:
                loop.remove_reader(data)
                server.close()
                self._admission.close()

    def _send_states(self) -> None:
        settings, now = self._parts.settings, time.monotonic()
        pod = self._parts.replicas.pods.get((settings.namespace, settings.replica))
        if address := next((a for a in (pod["addresses"] if pod else ()) if "." in a), None):
            blocks = self._pod_ips.blocks, self._pod_ips.aliases
            state = State(address, self._key, self._available(), *blocks)
            for router in self._routers:
                if state != router.sent or now > router.sent_at + protocol.HEARTBEAT:
                    router.sent, router.sent_at = state, now
                    protocol.send(router.writer, state)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one control connection, until it ends or sends something that is not valid."""
        router = None
        try:
            if node := await self._prove(reader, writer):
                self._routers.add(router := _Router(node, writer))
                self._send_states()
            while router:
                message = _DECODER.decode(await protocol.next_line(reader))
                if isinstance(message, Attempt):
                    self._consider(router, message)
                elif message.networks != router.routes:
                    router.routes = [str(ipaddress.IPv4Network(each)) for each in message.networks]
                    self._parts.replicas.announce()
        except (OSError, ValueError, RecursionError) as error:
            log.debug("a router's connection has ended: %s", type(error).__name__)
        except KubeError as error:
            self._faults.report(f"cannot check a router's token: {error}")
        finally:
            writer.close()
            if router:
                self._routers.remove(router)
                self._parts.replicas.announce()

    async def _prove(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> str:
        """Return the router's node, or "" if the caller is no router of this peering."""
        peer = writer.get_extra_info("peername") or ("",)
        self._unproven.hold(writer, (peer[0],))
        if len(self._unproven) > MAX_UNPROVEN:
            self._unproven.pop_heaviest().close()
        name, home = self._parts.settings.peering.name, self._parts.settings.namespace
        try:
            hello = msgspec.json.decode(await protocol.next_line(reader), type=Hello)
            spec = {"token": hello.token, "audiences": [gateway_name(name)]}
            async with asyncio.timeout(protocol.SILENCE), self._reviewing:
                review = await self._parts.api.create(
                    TOKEN_REVIEWS.at(), TOKEN_REVIEWS.new({}, spec=spec)
                )
        finally:
            self._unproven.release(writer)
        account = f"system:serviceaccount:{home}:{router_name(name)}"
        status = review.get("status") or {}
        is_router = status.get("authenticated") and status["user"].get("username") == account
        return hello.node if is_router else ""

    def _consider(self, router: _Router, attempt: Attempt) -> None:
        """Answer an attempt, now or once both its ends are known."""
        question = _Question(self._pod_ips, self._relay, router, attempt)
        is_stranger = self._pod_ips.is_stranger(attempt.source)
        if is_stranger and not self._pod_ips.is_starting_on(router.node):
            question.refused()
        else:
            self._admission.consider(question, attempt.source, attempt)

    def _accept(self, listener: socket.socket) -> None:
        """Take a batch of the routers' connections, and submit each for admission."""
        for _ in range(BATCH):
            try:
                sock, _address = listener.accept()
            except BlockingIOError:
                return
            except OSError:  # No descriptor is left.
                asyncio.get_running_loop().remove_reader(listener)
                return
            sock.setblocking(False)
            if attempt := self._read_header(sock):
                carried = _Carried(self._relay, sock, attempt)
                self._admission.consider(carried, attempt.source, attempt)
            else:
                sock.close()

    def _read_header(self, sock: socket.socket) -> Attempt | None:
        """Return the attempt that a connection is for, or None unless a router has sent it."""
        with contextlib.suppress(OSError):
            if len(header := sock.recv(HEADER.size)) == HEADER.size:
                key, number, source, address, port = HEADER.unpack(header)
                if hmac.compare_digest(key, self._key) and number in PROTOCOLS:
                    ends = socket.inet_ntoa(source), socket.inet_ntoa(address)
                    return Attempt(*ends, port, PROTOCOLS[number])
        return None


class _Question:
    """A router's question about an attempt, waiting to be admitted."""

    def __init__(self, pod_ips: PodIps, relay: Relay, router: _Router, attempt: Attempt) -> None:
        self._pod_ips = pod_ips
        self._relay = relay
        self._router = router
        self._attempt = attempt

    def admitted(self, route: Route) -> None:
        """Allow the attempt, for TCP only once the other side has tried the port."""
        if route is DIRECT or self._attempt.protocol == "UDP":
            self._answer(Verdict.ALLOW)
            return
        task = asyncio.create_task(self._try(route))
        self._router.trials.add(task)
        task.add_done_callback(self._router.trials.discard)

    def refused(self) -> None:
        if self._pod_ips.is_stranger(self._attempt.source):
            self._answer(Verdict.IGNORE, STRANGER_FOR)
        else:
            self._answer(Verdict.REFUSE)

    async def _try(self, route: Route) -> None:
        if await self._relay.would_accept(*route):
            self._answer(Verdict.ALLOW, OPEN_FOR)
        else:
            self._answer(Verdict.REFUSE)

    def _answer(self, verdict: Verdict, valid_for: float = 0.0) -> None:
        protocol.send(self._router.writer, Answer(self._attempt, verdict, valid_for))


class _Carried:
    """A connection or a flow from a router, waiting to be admitted."""

    def __init__(self, relay: Relay, sock: socket.socket, attempt: Attempt) -> None:
        self._relay = relay
        self._sock = sock
        self._kind = Kind[attempt.protocol]

    def admitted(self, route: Route) -> None:
        """Start to relay it. Raises Refused."""
        if route is DIRECT:
            raise Refused("UnknownTarget")
        self._relay.carry(self._sock, self._kind, *route)

    def refused(self) -> None:
        self._sock.close()
