"""Encodes, sends and decodes netlink messages, with which the router talks to the kernel.

pyroute2 has no socket for held packets, and would take 12 MiB on every node. `nft` and `iptables`
would leave their rules behind when the router is killed.
"""

import os
import socket
import struct
from collections.abc import Iterator

REQUEST, ACK, EXCLUSIVE, DUMP, CREATE, APPEND = 0x1, 0x4, 0x200, 0x300, 0x400, 0x800
ROUTE, NETFILTER = 0, 12  # Netlink's protocols.
MAX_MESSAGE = 64 << 10

_HEADER = struct.Struct("=IHHII")  # Length, type, flags, sequence number and sender.
_ATTRIBUTE = struct.Struct("=HH")  # Length and type.
_ERROR, _DONE = 2, 3
_NESTED, _TYPE_MASK = 0x8000, 0x3FFF

# A number is sent in four bytes, in network order. A dict is nested, and so is each of a list.
Value = int | str | bytes | dict[int, "Value"] | list["Value"]
Attributes = dict[int, Value]


def connect(protocol: int) -> socket.socket:
    sock = socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, protocol)
    sock.bind((0, 0))
    return sock


def message(kind: int, flags: int, head: bytes, attributes: Attributes) -> bytes:
    """Encode a request, which has a fixed `head` before its attributes."""
    body = head + b"".join(_attribute(*each) for each in attributes.items())
    return _HEADER.pack(_HEADER.size + len(body), kind, REQUEST | flags, 0, 0) + body


def netfilter_head(family: int, resource: int = 0) -> bytes:
    return struct.pack("!BxH", family, resource)


def _attribute(kind: int, value: Value) -> bytes:
    if isinstance(value, int):
        value = value.to_bytes(4, signed=value < 0)
    elif isinstance(value, str):
        value = value.encode() + b"\0"
    elif not isinstance(value, bytes):
        items = value.items() if isinstance(value, dict) else ((1, each) for each in value)
        kind, value = kind | _NESTED, b"".join(_attribute(*each) for each in items)
    return _ATTRIBUTE.pack(_ATTRIBUTE.size + len(value), kind) + value + bytes(-len(value) % 4)


def messages(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Yield the type and the body of each message in a datagram."""
    start = 0
    while start < len(data):
        size, kind, *_ = _HEADER.unpack_from(data, start)
        yield kind, data[start + _HEADER.size : start + size]
        start += size + -size % 4


def attributes(body: bytes, start: int) -> dict[int, bytes]:
    """Return the attributes that follow the first `start` bytes of a message's body."""
    found = {}
    while start < len(body):
        size, kind = _ATTRIBUTE.unpack_from(body, start)
        found[kind & _TYPE_MASK] = body[start + _ATTRIBUTE.size : start + size]
        start += size + -size % 4
    return found


def execute(sock: socket.socket, request: bytes) -> None:
    """Send requests, which the kernel carries out at once. Raises OSError for the first to fail."""
    sock.send(request)
    codes = []
    try:
        while True:
            replies = messages(sock.recv(MAX_MESSAGE, socket.MSG_DONTWAIT))
            codes += [_code(body) for kind, body in replies if kind == _ERROR]
    except BlockingIOError:
        if code := next(filter(None, codes), 0):
            raise OSError(code, os.strerror(code)) from None


def dump(sock: socket.socket, request: bytes) -> Iterator[bytes]:
    """Send a request with the flag DUMP, and yield the body of each reply. Raises OSError."""
    sock.send(request)
    while True:
        for kind, body in messages(sock.recv(MAX_MESSAGE)):
            if kind not in (_ERROR, _DONE):
                yield body
            elif code := _code(body):
                raise OSError(code, os.strerror(code))
            else:
                return


def _code(body: bytes) -> int:
    """Return the errno in an acknowledgement, which is 0 for success."""
    return -int(struct.unpack_from("=i", body)[0])
