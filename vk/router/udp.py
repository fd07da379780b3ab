"""Carries each captured UDP flow on a TCP connection of its own to the gateway.

That needs no UDP port between nodes. The gateway closes the connection when the flow has ended.
"""

import contextlib
import socket
import struct
from collections.abc import Callable

from vk.peering.ranges import TRIAL_BLOCK, moved
from vk.router.tcp import BUFFER
from vk.runtime import sockets
from vk.runtime.fairness import Tenant
from vk.runtime.poller import ERROR, PEER_CLOSED, Poller

LENGTH = 2
MAX_DATAGRAM = 0xFFFF
_NOWHERE = moved("0.0.0.1", TRIAL_BLOCK)
_ORIGINAL_DESTINATION = 20  # From linux/in.h, which Python does not have.
_UDP_HEADER = struct.Struct("!HHH2x")  # IPv4 allows a datagram to have no checksum.

FlowKey = tuple[sockets.Address, sockets.Address]  # The client's, and the one that it sends to.


class Datagrams:
    """The sockets that receive captured datagrams, and reply from any address. Raises OSError."""

    def __init__(self) -> None:
        self.sock = sockets.listen("UDP", 0, sockets.LOOPBACK)
        self.sock.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
        self.sock.setsockopt(socket.IPPROTO_IP, _ORIGINAL_DESTINATION, 1)
        # A UDP socket would have to bind the server's port, which the node's programs may need.
        kind = socket.SOCK_RAW | socket.SOCK_NONBLOCK
        self._raw = socket.socket(socket.AF_INET, kind, socket.IPPROTO_UDP)
        self._raw.setsockopt(socket.IPPROTO_IP, socket.IP_TRANSPARENT, 1)
        self._raw.bind((_NOWHERE, 0))  # Unbound, it would get a copy of every datagram.

    def receive(self) -> tuple[FlowKey, memoryview] | None:
        """Return the next datagram, valid until BUFFER is used again. None if there is none."""
        try:
            size, ancillary, _, client = self.sock.recvmsg_into([BUFFER[:MAX_DATAGRAM]], 128)
        except BlockingIOError:
            return None
        sent_to = next(data for _, kind, data in ancillary if kind == _ORIGINAL_DESTINATION)
        server = socket.inet_ntoa(sent_to[4:8]), int.from_bytes(sent_to[2:4])
        return (client, server), BUFFER[:size]

    def reply(self, key: FlowKey, datagram: memoryview) -> None:
        """Send a datagram to a flow's client, from its server's address. Drops it on an error."""
        client, server = key
        source = bytes(4) + socket.inet_aton(server[0]) + bytes(4)
        with contextlib.suppress(OSError, struct.error):
            header = _UDP_HEADER.pack(server[1], client[1], _UDP_HEADER.size + len(datagram))
            option = socket.IPPROTO_IP, sockets.IP_PKTINFO, source
            self._raw.sendmsg([header, datagram], [option], 0, (client[0], 0))


class Flow:
    """One client's datagrams to one port. Raises OSError if it cannot start.

    `unsent(flow)` is called when `backlog` has changed, and `ended(flow)` once the flow is closed.
    """

    def __init__(
        self,
        poller: Poller,
        datagrams: Datagrams,
        key: FlowKey,
        gateway: sockets.Address,
        header: bytes,
        unsent: Callable[["Flow"], None],
        ended: Callable[["Flow"], None],
    ) -> None:
        self.key = key
        self.tenant: Tenant = (key[0][0],)
        self.backlog = bytearray(header)
        self._poller = poller
        self._datagrams = datagrams
        self._unsent = unsent
        self._ended: Callable[[Flow], None] | None = ended
        self._sock = sockets.connect(socket.SOCK_STREAM, gateway)
        poller.add(self._sock, self, writes=True)

    def forward(self, datagram: memoryview) -> None:
        """Send a datagram to the gateway, or drop it if a whole one is waiting already."""
        if len(self.backlog) < MAX_DATAGRAM:
            self.backlog += len(datagram).to_bytes(LENGTH) + datagram
            self._write()

    def ready(self, events: int) -> None:
        """Send the backlog, and each whole datagram that has arrived to the client."""
        if self._ended and self.backlog:
            self._write()
        try:
            while self._ended and self._reply():
                pass
        except BlockingIOError:
            pass
        except OSError:
            self.close()
        if events & (ERROR | PEER_CLOSED):
            self.close()

    def close(self) -> None:
        ended, self._ended = self._ended, None
        if ended:
            self._poller.discard(self._sock)
            ended(self)

    failed = close

    def _write(self) -> None:
        try:
            del self.backlog[: self._sock.send(self.backlog)]
        except BlockingIOError:
            pass
        except OSError:
            self.close()
            return
        self._unsent(self)

    def _reply(self) -> bool:
        """Pass on the whole datagrams in the socket, and return whether there were any."""
        size, start = self._sock.recv_into(BUFFER, 0, socket.MSG_PEEK), 0
        while (end := start + LENGTH + int.from_bytes(BUFFER[start : start + LENGTH])) <= size:
            self._datagrams.reply(self.key, BUFFER[start + LENGTH : end])
            start = end
        return bool(start and self._sock.recv_into(BUFFER, start, socket.MSG_TRUNC))
