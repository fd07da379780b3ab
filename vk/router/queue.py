"""The kernel's queue of held packets, each of which waits for the router's verdict.

The numbers are those of linux/netfilter/nfnetlink_queue.h.
"""

import errno
import socket
import struct
from collections.abc import Iterator

from vk.router import netlink
from vk.router.protocol import Attempt

NUMBERS = range(30315, 30571)  # Each router on a node takes the first that is free.
MAX_HELD = 4096
BUFFER = 8 << 20  # The kernel counts about 2 KiB for each held packet's message.
PROTOCOLS = {socket.IPPROTO_TCP.real: "TCP", socket.IPPROTO_UDP.real: "UDP"}

_PACKET, _VERDICT, _CONFIGURE = (3 << 8 | each for each in range(3))
_HEADER, _VERDICT_HEADER, _MARK, _PAYLOAD = 1, 2, 3, 10
_BIND = struct.pack("!BxH", 1, socket.AF_INET)
_COPY_HEADERS = struct.pack("!IB", 64, 2)  # The longest IP header, and the ports.
_PASS_WHEN_FULL, _UNSEGMENTED = 0x1, 0x4
_ACCEPT = (1).to_bytes(4)
_FORCE_BUFFER, _SOL_NETLINK, _NO_ENOBUFS = 33, 270, 5


class Queue:
    """Every method raises OSError."""

    def __init__(self) -> None:
        self.sock = netlink.connect(netlink.NETFILTER)
        self.sock.setsockopt(socket.SOL_SOCKET, _FORCE_BUFFER, BUFFER)
        self.sock.setsockopt(_SOL_NETLINK, _NO_ENOBUFS, 1)
        flags = _PASS_WHEN_FULL | _UNSEGMENTED
        settings: netlink.Attributes = {1: _BIND, 2: _COPY_HEADERS, 3: MAX_HELD, 4: flags, 5: flags}
        for self.number in NUMBERS:
            self._head = netlink.netfilter_head(socket.AF_UNSPEC, self.number)
            try:
                netlink.execute(self.sock, netlink.message(_CONFIGURE, 0, self._head, settings))
                break
            except OSError as error:
                if error.errno != errno.EPERM or self.number == NUMBERS[-1]:
                    raise
        self.sock.setblocking(False)

    def read(self) -> Iterator[tuple[bytes, Attempt | None]]:
        """Yield the ID of each packet in the next message, and its attempt if it is TCP or UDP."""
        for kind, body in netlink.messages(self.sock.recv(netlink.MAX_MESSAGE)):
            if kind == _PACKET:
                found = netlink.attributes(body, len(self._head))
                yield found[_HEADER][:4], attempt_in(found.get(_PAYLOAD, b""))

    def release(self, packet: bytes, mark: int | None) -> None:
        """Let a held packet go on, with this mark if one is given."""
        verdict: netlink.Attributes = {_VERDICT_HEADER: _ACCEPT + packet}
        if mark is not None:
            verdict[_MARK] = mark
        self.sock.send(netlink.message(_VERDICT, 0, self._head, verdict))


def attempt_in(packet: bytes) -> Attempt | None:
    """Return who sends an IPv4 packet to which port, or None unless it is TCP or UDP."""
    start = 4 * (packet[0] & 0xF) if packet else 0
    if len(packet) < max(20, start + 4) or packet[9] not in PROTOCOLS:
        return None
    source, address = socket.inet_ntoa(packet[12:16]), socket.inet_ntoa(packet[16:20])
    port = int.from_bytes(packet[start + 2 : start + 4])
    return Attempt(source, address, port, PROTOCOLS[packet[9]])
