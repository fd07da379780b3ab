"""The relay: its table of listeners, the streams that the other side opens, and its timers."""

import asyncio
import itertools
import logging
import socket
import time
from collections.abc import Callable, Mapping, Sequence

from prometheus_client import Gauge

from vk.link import Links
from vk.link.messages import Kind
from vk.link.relay import limits, opening, refusal
from vk.link.relay.admission import Admission, Admit
from vk.link.relay.listeners import Listener, TcpListener, UdpListener
from vk.link.relay.refusal import Refused
from vk.link.relay.shared import Abortable, Shared
from vk.link.relay.tcp import Connection
from vk.link.relay.trial import Trial
from vk.link.relay.udp import ServerFlow
from vk.link.yamux import Session, Stream
from vk.runtime import process, sockets
from vk.runtime.fairness import Usage, tenant_of

log = logging.getLogger(__name__)

OPEN = Gauge("vk_gateway_connections_open", "Connections and flows being carried.", ["protocol"])
BUFFERED = Gauge("vk_gateway_buffered_bytes", "Bytes that wait for slow readers.")
UNBOUND = Gauge("vk_gateway_unbound_ports", "Ports of the table that could not be opened.")

TICK = 0.1  # One timer for all is cheaper than one for each connection.
SWEEP_TICKS = 20
FLOW_IDLE = 60.0  # Between conntrack's 30 s for one exchange and its 120 s for a longer one.
# The seconds of silence after an answer that count as its end, and until when. A busy connection
# has only short pauses, but a short one may also be within an answer.
IDLE_STAGES = ((1.0, 3.0), (0.1, 6.0), (0.004, 15.0))
_LISTENERS: dict[str, type[Listener]] = {"TCP": TcpListener, "UDP": UdpListener}

Resolve = Callable[[str, str, str], Sequence[sockets.Address]]


def _admit_nobody(source: str, target: str) -> str:
    raise Refused(refusal.UNKNOWN_CLIENT)


def _resolve_nothing(target: str, protocol: str, client: str) -> list[sockets.Address]:
    raise Refused(refusal.UNKNOWN_TARGET)


class Relay:
    """Carries connections and flows between local sockets and streams on the link.

    `admit(source, target)` returns the name of the client at an address, or None if that is not
    known yet. `resolve(target, protocol, client)` returns the IP addresses and ports to try in
    turn. It is called again every few seconds for each UDP flow, which ends if its address is left
    out. Both callbacks refuse by raising Refused, and by default refuse everything.

    The names of targets and of clients start with `NAMESPACE/`. Both gateways divide their limits
    by those names, as `tenant_of` says.

    With `finish_after_reset`, all that a socket received before its reset is delivered, however
    slow the reader, and then the stream ends normally. That suits TLS, which marks its own end.
    """

    def __init__(
        self,
        links: Links,
        admit: Admit = _admit_nobody,
        resolve: Resolve = _resolve_nothing,
        *,
        finish_after_reset: bool = False,
    ) -> None:
        self._descriptors = process.allow_many_files()
        self._links = links
        self._resolve = resolve
        self._shared = shared = Shared(
            limits.within(self._descriptors, 0), finish_after_reset=finish_after_reset
        )
        self._admission = Admission(admit)
        self._listeners: dict[tuple[str, int], Listener] = {}
        self._ports: Usage[tuple[str, int]] = Usage()  # The listeners, by namespace.
        self._unbound: set[tuple[str, int]] = set()
        self._stopped = False
        self._ending_since: dict[Session, float] = {}
        links.on_stream = self._stream_opened
        OPEN.labels("TCP").set_function(lambda: len(shared.connections))
        OPEN.labels("UDP").set_function(lambda: len(shared.flows))
        BUFFERED.set_function(lambda: shared.budget.held)

    @property
    def connections(self) -> int:
        """The number of open TCP connections. UDP flows end only by expiring, so do not count."""
        return len(self._shared.connections)

    def on_not_accepted(self, listener: Callable[[str], None]) -> None:
        """Call `listener` with the target of each connection that the other side turns down."""
        self._shared.not_accepted = listener

    def set_listeners(self, listeners: Mapping[tuple[str, int], str]) -> None:
        """Listen on just these protocols and ports, each for the target that it names."""
        if self._stopped:
            return
        for key in self._listeners.keys() - listeners.keys():
            self._listeners.pop(key).close()
            self._ports.release(key)
        self._shared.limits = limits.within(self._descriptors, len(listeners))
        errors = {}
        for key, target in listeners.items():
            if listener := self._listeners.get(key):
                if listener.target != target:
                    listener.retarget(target)
                    self._ports.release(key)
                    self._ports.hold(key, _namespace(target))
                continue
            try:
                self._listeners[key] = self._listen(*key, target)
                self._ports.hold(key, _namespace(target))
            except (OSError, OverflowError) as error:
                errors[key] = error
        if new := sorted(errors.keys() - self._unbound):
            more = f", nor on {len(new) - 1} more" if len(new) > 1 else ""
            log.warning("Cannot listen on %s port %d%s: %s", *new[0], more, errors[new[0]])
        self._unbound = set(errors)
        UNBOUND.set(len(errors))

    def listen_on_loopback(self, target: str) -> int:
        """Listen for `target` on a free TCP port that only this pod reaches, and return it."""
        sock = sockets.listen("TCP", 0, sockets.LOOPBACK)
        port: int = sock.getsockname()[1]
        self._listeners["TCP", port] = TcpListener(
            sock, target, self._links, self._shared, self._admission
        )
        return port

    def carry(self, sock: socket.socket, kind: Kind, target: str, client: str) -> None:
        """Relay an accepted socket to the target. Raises Refused.

        For UDP the socket carries datagrams as a stream does, and counts as a connection here.
        """
        if kind is Kind.UDP:
            opening.check_share(self._shared, Kind.TCP, tenant_of(client, target))
        session, tenant, label = opening.prepare(self._links, self._shared, kind, target, client)
        connection = Connection(self._shared, tenant, target)
        connection.start_accepted(sock, session.open(connection, tenant, label))

    async def would_accept(self, target: str, client: str) -> bool:
        """Return whether a TCP connection of this client to the target would be accepted now."""
        links, shared = self._links, self._shared
        try:
            session, tenant, label = opening.prepare(links, shared, Kind.TRIAL, target, client)
        except Refused as error:
            refusal.count(error.reason)
            return False
        trial = Trial(shared, tenant)
        trial.stream = session.open(trial, tenant, label)
        return await trial.result()

    async def end_between_requests(self) -> None:
        """Have each TCP connection aborted at a moment when it seems to carry no request.

        The gateway on the client's side does that. A client that keeps its connections, as a proxy
        does, then dials again. A reset still cuts an answer that has a pause in it, or whose
        reader is far behind.

        This returns once none is left, or after IDLE_STAGES.
        """
        self._links.announce_end()
        deadline = time.monotonic() + IDLE_STAGES[-1][1]
        while self.connections and time.monotonic() < deadline:
            await asyncio.sleep(TICK)

    async def _wait_one_tick(self) -> None:
        """Wait for TICK seconds, and meanwhile abort the idle connections of links that end."""
        deadline = time.monotonic() + TICK
        while (now := time.monotonic()) < deadline:
            await asyncio.sleep(pause := self._abort_idle_connections(now))
            if pause == TICK:
                return

    def _abort_idle_connections(self, now: float) -> float:
        """Abort the idle connections on links that end. Returns the seconds to the next check."""
        since, pause = self._ending_since, TICK
        self._ending_since = {each: since.get(each, now) for each in self._links.ending_sessions()}
        for session, began in self._ending_since.items():
            if idle := next((idle for idle, until in IDLE_STAGES if now < began + until), None):
                pause = min(pause, idle / 2)
                for stream in list(session.streams.values()):
                    if isinstance(stream.handler, Connection):
                        stream.handler.end_if_idle(now, idle)
        return pause

    async def run(self) -> None:
        """Serve the sockets and the timers until cancelled, and then abort every connection."""
        loop, shared = asyncio.get_running_loop(), self._shared
        loop.add_reader(shared.poller.fileno(), shared.poller.poll)
        try:
            for tick in itertools.count(1):
                await self._wait_one_tick()
                now = time.monotonic()
                self._admission.ask_again(now)
                for connection, (deadline, expire) in list(shared.deadlines.items()):
                    if now > deadline:
                        _expire(connection, expire)
                if tick % SWEEP_TICKS == 0:
                    self._sweep(now)
        finally:
            loop.remove_reader(shared.poller.fileno())
            self.set_listeners({})
            self._stopped = True
            self._admission.close()
            for each in [*shared.connections, *shared.flows]:
                each.abort()
            shared.poller.close()

    def _listen(self, protocol: str, port: int, target: str) -> Listener:
        """Open a listener for `target`. Raises OSError, also if its namespace has its share."""
        if protocol not in _LISTENERS:
            raise OSError("only TCP and UDP are carried")
        if self._ports.available(_namespace(target), self._shared.limits.listeners) <= 0:
            raise OSError(
                f"its namespace has its share of the {self._descriptors} files that the gateway "
                "may open. Raise the container runtime's limit (nofile)"
            )
        sock = sockets.listen(protocol, port)
        return _LISTENERS[protocol](sock, target, self._links, self._shared, self._admission)

    def _sweep(self, now: float) -> None:
        """Release idle windows, and end the UDP flows that are idle or stale."""
        self._shared.budget.release_idle(now)
        for flow, used_at in list(self._shared.last_datagram.items()):
            if now - used_at > FLOW_IDLE or (isinstance(flow, ServerFlow) and self._is_stale(flow)):
                flow.abort()

    def _is_stale(self, flow: ServerFlow) -> bool:
        """True if the flow's target no longer resolves to the flow's address.

        A pod that is gone resets no flow, and another pod may soon have its address.
        """
        try:
            return flow.address not in self._addresses(Kind.UDP, *opening.read_names(flow.names))
        except Refused:
            return True

    def _addresses(self, kind: Kind, target: str, client: str) -> Sequence[sockets.Address]:
        """Call `resolve`, and turn any error into Refused."""
        try:
            return self._resolve(target, "UDP" if kind is Kind.UDP else "TCP", client)
        except Refused:
            raise
        except Exception:
            log.exception("Cannot resolve %r.", target)
            raise Refused(refusal.INTERNAL_ERROR) from None

    def _stream_opened(self, stream: Stream, kind: Kind, names: bytes) -> None:
        """Connect the other side's new stream to its target, or reset the stream if refused."""
        if self._stopped:
            stream.reset()
            return
        try:
            target, client = opening.read_names(names)
            stream.tenant = tenant_of(client, target)
            opening.check_share(self._shared, kind, stream.tenant)
            addresses = self._addresses(kind, target, client)
        except Refused as error:
            refusal.count(error.reason)
            stream.reset()
            return
        opening.IN[kind].inc()
        if kind is Kind.TCP:
            stream.handler = connection = Connection(self._shared, stream.tenant)
            connection.start_connecting(addresses, stream)
        elif kind is Kind.TRIAL:
            stream.handler = trial = Trial(self._shared, stream.tenant)
            trial.stream = stream
            trial.answer(addresses)
        else:
            stream.handler = ServerFlow(self._shared, addresses, stream, names)


def _namespace(target: str) -> tuple[str]:
    return (target.partition("/")[0],)


def _expire(connection: Abortable, expire: Callable[[], None]) -> None:
    """Call `expire` for a connection whose deadline has passed. Abort it if that raises."""
    try:
        expire()
    except Exception:
        log.exception("Cannot try a connection's next address.")
        connection.abort()
