"""The ports on which clients in this cluster reach targets in the other."""

import asyncio
import logging
import socket

from vk.link import Links
from vk.link.messages import Kind
from vk.link.relay.admission import Admission
from vk.link.relay.opening import prepare
from vk.link.relay.shared import Shared
from vk.link.relay.tcp import Connection
from vk.link.relay.udp import BATCH, DROPPED, MAX_DATAGRAM, ClientFlow, FlowKey
from vk.runtime import sockets
from vk.runtime.fairness import tenant_of

log = logging.getLogger(__name__)

ANCILLARY_SIZE = 64  # Room for one address of either family.
MAX_EARLY_DATAGRAMS = 16  # Held for a client that is not known yet.


class Listener:
    def __init__(
        self,
        sock: socket.socket,
        target: str,
        links: Links,
        shared: Shared,
        admission: Admission[str, str],
    ) -> None:
        self.sock = sock
        self.target = target
        self.tenant = tenant_of("", target)  # Who the clients are is not known until they are read.
        self.links = links
        self.shared = shared
        self._admission = admission
        self.closed = False
        shared.poller.add(sock, self)

    def ready(self, events: int) -> None:
        """Take a batch of new connections or datagrams, when the poller reports the socket."""
        if self.closed:
            return
        try:
            for _ in range(BATCH):
                self._take_one()
        except BlockingIOError:
            return
        except OSError as error:
            log.debug("Cannot take a client of %s: %s", self.target, error)
            self.failed()
        else:
            self._rearm()

    def failed(self) -> None:
        """Poll the socket again after ACCEPT_RETRY seconds. The listener stays open."""
        asyncio.get_running_loop().call_later(sockets.ACCEPT_RETRY, self._rearm)

    def retarget(self, target: str) -> None:
        self.target, self.tenant = target, tenant_of("", target)

    def close(self) -> None:
        self.closed = True
        self.shared.poller.discard(self.sock)

    def _rearm(self) -> None:
        self.shared.poller.rearm(self.sock)

    def _take_one(self) -> None:
        """Take one connection or datagram. Raises BlockingIOError if there is none."""
        raise NotImplementedError


class TcpListener(Listener):
    def _take_one(self) -> None:
        """Accept one connection, and submit it for admission."""
        sock, source = sockets.accept(self.sock)
        self._admission.consider(_Accepted(self, sock), source, self.target)


class _Accepted:
    __slots__ = ("_listener", "_sock", "_target")

    def __init__(self, listener: TcpListener, sock: sockets.Socket) -> None:
        self._listener = listener
        self._target = listener.target
        self._sock = sock

    def admitted(self, client: str) -> None:
        """Open a stream to the target, and start to relay the connection. Raises Refused."""
        links, shared = self._listener.links, self._listener.shared
        session, tenant, label = prepare(links, shared, Kind.TCP, self._target, client)
        connection = Connection(shared, tenant, self._target)
        connection.start_accepted(self._sock, session.open(connection, tenant, label))

    def refused(self) -> None:
        """Close the client's connection."""
        self._sock.close()


class UdpListener(Listener):
    def __init__(
        self,
        sock: socket.socket,
        target: str,
        links: Links,
        shared: Shared,
        admission: Admission[str, str],
    ) -> None:
        super().__init__(sock, target, links, shared, admission)
        self.flows: dict[FlowKey, ClientFlow] = {}
        self.early: dict[FlowKey, _EarlyDatagrams] = {}

    def retarget(self, target: str) -> None:
        """Send clients to another target, and end the flows to the old one."""
        super().retarget(target)
        self._end_flows()

    def close(self) -> None:
        self._end_flows()
        super().close()

    def _end_flows(self) -> None:
        for flow in list(self.flows.values()):
            flow.abort()
        for early in list(self.early.values()):
            early.refused()

    def _take_one(self) -> None:
        """Read one datagram, and forward it on its flow or hold it until the client is admitted."""
        buffer = self.shared.buffer[:MAX_DATAGRAM]
        size, ancillary, _, client = self.sock.recvmsg_into([buffer], ANCILLARY_SIZE)
        key = client, sockets.reply_from(ancillary)
        if flow := self.flows.get(key):
            if flow.stream.session.heartbeat.responsive:
                flow.forward(buffer[:size])
                return
            flow.abort()  # Unlike a connection, a flow can move to another link.
        if early := self.early.get(key):
            early.add(buffer[:size].tobytes())
        else:
            early = self.early[key] = _EarlyDatagrams(self, key)
            early.add(buffer[:size].tobytes())
            self._admission.consider(early, sockets.unmapped(client[0]), self.target)


class _EarlyDatagrams:
    """What a client sent before it was admitted."""

    def __init__(self, listener: UdpListener, key: FlowKey) -> None:
        self._listener = listener
        self._key = key
        self._datagrams: list[bytes] = []

    def add(self, datagram: bytes) -> None:
        """Keep a datagram until its client is admitted, or drop it if the queue is full."""
        # These stay out of the Budget, so that unknown clients cannot get streams evicted.
        size = sum(map(len, self._datagrams)) + len(datagram)
        if len(self._datagrams) < MAX_EARLY_DATAGRAMS and size <= MAX_DATAGRAM:
            self._datagrams.append(datagram)
        else:
            DROPPED.inc()

    def admitted(self, client: str) -> None:
        """Open a flow to the target, and forward the held datagrams. Raises Refused."""
        listener, key = self._listener, self._key
        if listener.early.get(key) is not self:
            return  # The listener has closed, or leads elsewhere now.
        shared = listener.shared
        session, tenant, label = prepare(listener.links, shared, Kind.UDP, listener.target, client)
        del listener.early[key]
        flow = ClientFlow(shared, tenant, listener.sock, key, listener.flows.pop)
        listener.flows[key] = flow
        flow.stream = session.open(flow, tenant, label)
        for datagram in self._datagrams:
            flow.forward(datagram)

    def refused(self) -> None:
        """Drop the held datagrams."""
        if self._listener.early.get(self._key) is self:
            del self._listener.early[self._key]
