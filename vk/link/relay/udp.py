"""UDP flows. Each is a stream, on which a datagram is led by its length in two bytes."""

import contextlib
import socket
import time
from collections.abc import Callable, Sequence
from typing import Any

from prometheus_client import Counter

from vk.link.relay import refusal
from vk.link.relay.shared import Shared
from vk.link.yamux import INITIAL_WINDOW, Stream
from vk.runtime import sockets
from vk.runtime.fairness import Tenant

DROPPED = Counter("vk_gateway_dropped_datagrams_total", "Datagrams for which there was no room.")

LENGTH = 2
MAX_DATAGRAM = 0xFFFF
BATCH = 64  # Datagrams read from one socket before others get a turn.
GRANT_STEP = INITIAL_WINDOW // 8


class Flow:
    """Either end of a flow. A subclass delivers what comes from the stream."""

    stream: Stream

    def __init__(self, shared: Shared, tenant: Tenant) -> None:
        self.tenant = tenant
        self._shared = shared
        self._partial = bytearray()
        self._taken = 0
        self.ended = False
        shared.flows.hold(self, tenant)
        shared.last_datagram[self] = time.monotonic()

    def forward(self, datagram: bytes | memoryview) -> None:
        """Write a datagram to the stream, or drop it if the stream cannot take it now."""
        stream = self.stream
        self._shared.last_datagram[self] = time.monotonic()
        # A datagram waits for no turn. It goes whole if its tenant has any room on the link.
        if LENGTH + len(datagram) > stream.send_window or not stream.write_limit():
            DROPPED.inc()
        else:
            stream.write(len(datagram).to_bytes(LENGTH) + datagram)

    def data_received(self, data: memoryview) -> None:
        """Split the stream's bytes into datagrams, and deliver each complete one."""
        self._shared.last_datagram[self] = time.monotonic()
        self._taken += len(data)
        if self._taken >= GRANT_STEP:
            self.stream.grant(self._taken)
            self._taken = 0
        partial = self._partial
        partial += data
        while len(partial) >= (end := LENGTH + int.from_bytes(partial[:LENGTH])):
            datagram = bytes(partial[LENGTH:end])
            del partial[:end]
            self._deliver(datagram)
            if self.ended:
                return
        self._shared.budget.hold(self, self._held())

    def eof_received(self) -> None:
        self.abort()

    def reset_received(self) -> None:
        self.abort()

    def turn_came(self) -> None:
        """A flow never waits for a turn."""

    def evict(self) -> None:
        """Abort the flow to free its memory, and count that as a refusal."""
        refusal.count(refusal.OUT_OF_MEMORY)
        self.abort()

    def abort(self) -> None:
        """Reset the stream, and release the flow's memory and slot."""
        if not self.ended:
            self.ended = True
            self.stream.reset()
            self._shared.budget.release(self)
            self._shared.flows.release(self)
            del self._shared.last_datagram[self]
            self._close()

    def _held(self) -> int:
        """Return how many bytes the flow has buffered."""
        return len(self._partial)

    def _deliver(self, datagram: bytes) -> None:
        """Send a datagram from the stream to the local client or server."""
        raise NotImplementedError

    def _close(self) -> None:
        """Release what the subclass holds, once the flow has ended."""
        raise NotImplementedError


# The client's address, and the option that replies from the address to which it sent.
FlowKey = tuple[Any, tuple[int, int, bytes]]


class ClientFlow(Flow):
    """The end that faces the client, on a listener's socket."""

    def __init__(
        self,
        shared: Shared,
        tenant: Tenant,
        sock: socket.socket,
        key: FlowKey,
        forget: Callable[[FlowKey], object],
    ) -> None:
        super().__init__(shared, tenant)
        self._sock = sock
        self._key = key
        self._forget = forget

    def reset_received(self) -> None:
        """Abort the flow, and count a refusal if the other side never accepted the stream."""
        if not self.stream.acknowledged:
            refusal.count(refusal.NOT_ACCEPTED)
        self.abort()

    def _deliver(self, datagram: bytes) -> None:
        """Send a reply to the client from the address that it wrote to. Drop it on an error."""
        client, reply_from = self._key
        try:
            self._sock.sendmsg([datagram], [reply_from], 0, client)
        except OSError:
            DROPPED.inc()

    def _close(self) -> None:
        """Remove the flow from its listener. The listener's socket stays open."""
        self._forget(self._key)


class ServerFlow(Flow):
    """The end that faces the server, on a socket of its own."""

    address: sockets.Address

    def __init__(
        self, shared: Shared, addresses: Sequence[sockets.Address], stream: Stream, names: bytes
    ) -> None:
        super().__init__(shared, stream.tenant)
        self.stream = stream
        self.names = names
        self._addresses = addresses  # The addresses yet to be tried.
        self._sock: sockets.Socket | None = None
        self._unanswered: bytes | None = None  # To send again if the next address is tried.
        self._connect()
        stream.acknowledge()

    def ready(self, events: int) -> None:
        """Forward a batch of the server's replies. After the first, no other address is tried."""
        buffer = self._shared.buffer
        for _ in range(BATCH):
            if self._sock is None:
                return
            try:
                size = self._sock.recv_into(buffer, MAX_DATAGRAM)
            except BlockingIOError:
                return
            except OSError as error:
                self._failed(error)
                continue
            if self._addresses:
                self._addresses, self._unanswered = (), None
                self._shared.budget.hold(self, self._held())
            self.forward(buffer[:size])
        if self._sock:
            self._shared.poller.rearm(self._sock)

    def failed(self) -> None:
        """Abort the flow, as `ready` has raised an unexpected error."""
        self.abort()

    def _deliver(self, datagram: bytes) -> None:
        """Send a datagram to the server, and keep it while another address may need to be tried."""
        assert self._sock
        self._unanswered = datagram if self._addresses else None
        try:
            self._sock.send(datagram)
        except OSError as error:
            self._failed(error)

    def _failed(self, error: OSError) -> None:
        """Move to the next address if the server is unreachable. Otherwise count a drop."""
        if error.errno not in sockets.NOBODY_THERE:
            DROPPED.inc()
            return
        self._close()
        self._connect()
        if self._sock and self._unanswered is not None:
            self._deliver(self._unanswered)

    def _connect(self) -> None:
        """Open a UDP socket to the next address. Abort the flow if none is left."""
        while self._addresses:
            self.address, self._addresses = self._addresses[0], self._addresses[1:]
            with contextlib.suppress(OSError):
                self._sock = sockets.connect(socket.SOCK_DGRAM, self.address)
                self._shared.poller.add(self._sock, self)
                return
        refusal.count(refusal.NO_ENDPOINT)
        self.abort()  # The client's next datagram starts a new flow, which resolves afresh.

    def _held(self) -> int:
        """Return the bytes of the partial datagram, and of the one kept for another address."""
        return len(self._partial) + len(self._unanswered or b"")

    def _close(self) -> None:
        if self._sock:
            self._shared.poller.discard(self._sock)
            self._sock = None
