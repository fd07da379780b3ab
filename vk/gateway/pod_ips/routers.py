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
from vk.peering.network import ROUTER_CONTROL_PORT, ROUTER_DATA_PORTS, gateway_name, router_name
from vk.peering.report import RouterStatus
from vk.router import protocol
from vk.router.protocol import HEADER, Answer, Attempt, Hello, Routes, State
from vk.router.queue import PROTOCOLS
from vk.runtime import sockets

log = logging.getLogger(__name__)

TICK = 0.1
MAX_UNPROVEN = 256  # Callers, each at an address of its own. Past that, the oldest is dropped.
REFUSAL_PAUSE = 1.0  # Before the address of a caller that is no router may try again.
REVIEWS_AT_ONCE = 4  # Any pod can send a token, and must not flood the API server through that.
# A router asks again after this many seconds, or once a connection has failed.
OPEN_FOR = 60.0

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
        self._unproven: dict[str, asyncio.Task[str]] = {}  # By address, the oldest first.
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
        control = sockets.listen("TCP", ROUTER_CONTROL_PORT)
        server = await asyncio.start_server(self._serve, sock=control, limit=protocol.MAX_LINE)
        with contextlib.ExitStack() as stack:
            stack.callback(self._admission.close)
            stack.callback(server.close)
            for port in ROUTER_DATA_PORTS:
                data = stack.enter_context(sockets.listen("TCP", port))
                # A connection is accepted once its header has come, so a silent one costs nothing.
                data.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 10)
                stack.enter_context(sockets.accepting(data, self._accepted))
            while True:
                await asyncio.sleep(TICK)
                self._admission.ask_again(time.monotonic())
                self._send_states()

    def _send_states(self) -> None:
        settings, now = self._parts.settings, time.monotonic()
        pod = self._parts.replicas.pods.get((settings.namespace, settings.replica))
        if address := next((a for a in (pod["addresses"] if pod else ()) if "." in a), None):
            shared = address, self._key, self._available(), self._pod_ips.blocks
            aliases = self._pod_ips.aliases()
            for router in self._routers:
                state = State(*shared, aliases, self._pod_ips.clients_on(router.node))
                if state != router.sent or now > router.sent_at + protocol.HEARTBEAT:
                    router.sent, router.sent_at = state, now
                    protocol.send(router.writer, state)

    async def _serve(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        """Serve one control connection, until it ends or sends something that is not valid."""
        router = None
        try:
            if node := await self._prove_in_turn(reader, writer):
                self._routers.add(router := _Router(node, writer))
                self._send_states()
            while router:
                message = _DECODER.decode(await protocol.next_line(reader))
                if isinstance(message, Attempt):
                    question = _Question(self._relay, router, message)
                    self._admission.consider(question, message.source, message)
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

    async def _prove_in_turn(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> str:
        """Return what `_prove` does, or "" if the caller's address is being proved already."""
        source = (writer.get_extra_info("peername") or ("",))[0]
        if source in self._unproven:
            return ""
        if len(self._unproven) >= MAX_UNPROVEN:
            self._unproven.pop(next(iter(self._unproven))).cancel()
        proof = self._unproven[source] = asyncio.create_task(self._prove(reader))
        await asyncio.wait([proof])
        if proof.cancelled():
            return ""
        self._unproven.pop(source, None)
        return proof.result()

    async def _prove(self, reader: asyncio.StreamReader) -> str:
        """Return the router's node, or "" if the caller is no router of this peering."""
        name, home = self._parts.settings.peering.name, self._parts.settings.namespace
        hello = msgspec.json.decode(await protocol.next_line(reader), type=Hello)
        asked = TOKEN_REVIEWS.new(
            {}, spec={"token": hello.token, "audiences": [gateway_name(name)]}
        )
        async with asyncio.timeout(protocol.SILENCE), self._reviewing:
            status = (await self._parts.api.create(TOKEN_REVIEWS.at(), asked)).get("status") or {}
        account = f"system:serviceaccount:{home}:{router_name(name)}"
        if status.get("authenticated") and status["user"].get("username") == account:
            return hello.node
        await asyncio.sleep(REFUSAL_PAUSE)
        return ""

    def _accepted(self, sock: socket.socket, _: str) -> None:
        """Submit a router's connection for admission, and reset anybody else's."""
        if attempt := self._read_header(sock):
            self._admission.consider(_Carried(self._relay, sock, attempt), attempt.source, attempt)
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

    def __init__(self, relay: Relay, router: _Router, attempt: Attempt) -> None:
        self._relay = relay
        self._router = router
        self._attempt = attempt

    def admitted(self, route: Route) -> None:
        """Allow the attempt, for TCP only once the other side has tried the port."""
        if route is DIRECT or self._attempt.protocol == "UDP":
            self._answer(allowed=True)
            return
        task = asyncio.create_task(self._try(route))
        self._router.trials.add(task)
        task.add_done_callback(self._router.trials.discard)

    def refused(self) -> None:
        self._answer(allowed=False)

    async def _try(self, route: Route) -> None:
        self._answer(OPEN_FOR, allowed=await self._relay.would_accept(*route))

    def _answer(self, valid_for: float = 0.0, *, allowed: bool) -> None:
        protocol.send(self._router.writer, Answer(self._attempt, allowed, valid_for))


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
