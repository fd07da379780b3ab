"""Accepts the connections and datagrams that the rules deliver, and starts to carry each."""

import asyncio
import contextlib
import itertools
import socket
import time
from collections.abc import Callable

from vk.peering.network import ROUTER_DATA_PORTS
from vk.peering.ranges import block_of, moved
from vk.router.holds import Holds
from vk.router.protocol import HEADER, Attempt, State
from vk.router.tcp import Pipe
from vk.router.udp import Datagrams, Flow, FlowKey
from vk.runtime import sockets
from vk.runtime.fairness import Usage
from vk.runtime.poller import Poller

# As many as one replica of the gateway takes. A client may hold most of what the others leave.
MAX_CONNECTIONS, MAX_FLOWS = 10_000, 4_096
# A connection whose reader is behind holds about 350 KiB in the kernel, which counts against the
# container. Past this many, the client with the most loses its oldest.
MAX_BLOCKED = 1_000
MAX_UNSENT = 2 << 20  # Bytes of datagrams. Past that, the client with the most loses a flow.
BATCH = 64
CONNECT_TIMEOUT = 5.0


class Proxy:
    """`gateway` returns the state of the replica to use, if there is one. Raises OSError."""

    def __init__(self, holds: Holds, gateway: Callable[[], State | None]) -> None:
        self._holds = holds
        self._gateway = gateway
        self._poller = Poller()
        self._ports = itertools.cycle(ROUTER_DATA_PORTS)
        self._listener = sockets.listen("TCP", 0, sockets.LOOPBACK)
        self._listener.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
        self._listener.setsockopt(socket.SOL_SOCKET, socket.SO_OOBINLINE, 1)
        self._datagrams = Datagrams()
        self._pipes: Usage[Pipe] = Usage()
        self._blocked: Usage[Pipe] = Usage()
        self._connecting: dict[Pipe, float] = {}  # With the deadline.
        self._flows: dict[FlowKey, Flow] = {}
        self._flow_counts: Usage[Flow] = Usage()
        self._unsent: Usage[Flow] = Usage()
        self.tcp: sockets.Address = self._listener.getsockname()
        self.udp: sockets.Address = self._datagrams.sock.getsockname()

    async def run(self) -> None:
        """Serve the sockets, and give up on a gateway that does not accept, until cancelled."""
        loop = asyncio.get_running_loop()
        loop.add_reader(self._poller.fileno(), self._poller.poll)
        loop.add_reader(self._datagrams.sock, self._receive)
        with sockets.accepting(self._listener, self._accepted):
            while True:
                await asyncio.sleep(1.0)
                for pipe, deadline in list(self._connecting.items()):
                    if not pipe.is_connecting:
                        del self._connecting[pipe]
                    elif time.monotonic() > deadline:
                        pipe.close()

    def close(self) -> None:
        """Reset every connection, while the resets can still reach the clients."""
        for pipe in list(self._pipes):
            pipe.close()

    def gateway_changed(self) -> None:
        """End every flow, so that its next datagram goes to the replica that is now in use."""
        for flow in list(self._flows.values()):
            flow.close()

    def _begin(
        self, source: str, server: sockets.Address, protocol: int
    ) -> tuple[Attempt, sockets.Address, bytes]:
        """Return a client's attempt, the gateway's address and the header to send there.

        Raises OSError if there is no gateway, or if the client has dialled the socket itself.
        """
        gateway, seen = self._gateway(), self._holds.layout.captured.get(block_of(server[0]))
        if not gateway or not seen:
            raise ConnectionRefusedError
        address, name = moved(server[0], seen), "TCP" if protocol == socket.IPPROTO_TCP else "UDP"
        ends = socket.inet_aton(source), socket.inet_aton(address), server[1]
        header = HEADER.pack(gateway.key, protocol, *ends)
        return (
            Attempt(source, address, server[1], name),
            (gateway.address, next(self._ports)),
            header,
        )

    def _accepted(self, sock: socket.socket, source: str) -> None:
        """Start a connection's pipe, or reset the connection if there can be none."""
        try:
            if self._pipes.available((source,), MAX_CONNECTIONS) <= 0:
                raise ConnectionRefusedError
            begun = self._begin(source, sock.getsockname(), socket.IPPROTO_TCP)
            pipe = Pipe(self._poller, sock, *begun, self._pipe_blocked, self._pipe_ended)
        except OSError:
            sock.close()
            return
        self._pipes.hold(pipe, (source,))
        pipe.start()
        if pipe.is_connecting:
            self._connecting[pipe] = time.monotonic() + CONNECT_TIMEOUT

    def _pipe_blocked(self, pipe: Pipe, directions: int) -> None:
        self._blocked.hold(pipe, (pipe.attempt.source,), directions)
        if self._blocked.total > MAX_BLOCKED:
            self._blocked.pop_heaviest().close()

    def _pipe_ended(self, pipe: Pipe) -> None:
        self._blocked.release(pipe)
        self._pipes.release(pipe)
        self._connecting.pop(pipe, None)
        if pipe.was_refused:
            self._holds.forget(pipe.attempt)

    def _receive(self) -> None:
        """Forward a batch of datagrams, each on its flow."""
        for _ in range(BATCH):
            if not (received := self._datagrams.receive()):
                return
            key, datagram = received
            with contextlib.suppress(OSError):
                (self._flows.get(key) or self._new_flow(key)).forward(datagram)

    def _new_flow(self, key: FlowKey) -> Flow:
        """Start a flow. Raises OSError if there can be none."""
        (source, _), server = key
        if self._flow_counts.available((source,), MAX_FLOWS) <= 0:
            raise ConnectionRefusedError
        _, gateway, header = self._begin(source, server, socket.IPPROTO_UDP)
        callbacks = self._backlog_changed, self._flow_ended
        flow = self._flows[key] = Flow(
            self._poller, self._datagrams, key, gateway, header, *callbacks
        )
        self._flow_counts.hold(flow, flow.tenant)
        return flow

    def _backlog_changed(self, flow: Flow) -> None:
        self._unsent.hold(flow, flow.tenant, len(flow.backlog))
        while self._unsent.total > MAX_UNSENT:
            self._unsent.pop_heaviest().close()

    def _flow_ended(self, flow: Flow) -> None:
        del self._flows[flow.key]
        self._flow_counts.release(flow)
        self._unsent.release(flow)
