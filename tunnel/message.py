"""The wire format: `id, connection, type, [deadline], payload`, one to a WebSocket message."""

import re
import struct
from collections.abc import Iterable
from enum import IntEnum
from functools import lru_cache

from tunnel.errors import MalformedMessage

Bytes = bytes | bytearray | memoryview

EOF = "EOF"  # The text of the Error that closes a stream cleanly.
MAX_TARGET = 266  # Go silently cuts a longer `network/address`, and dials what is left.
MAX_TEXT = 100  # Go reads no more of an error or a client's name.
LEGACY_DEADLINE = 15000  # Always sent, never used.


class Type(IntEnum):
    DATA = 1
    CONNECT = 2
    ERROR = 3
    ADD_CLIENT = 4
    REMOVE_CLIENT = 5
    PAUSE = 6
    RESUME = 7
    SYNC_CONNECTIONS = 8


WITH_DEADLINE = frozenset({Type.DATA, Type.CONNECT})

_VARINT = re.compile(rb"[\x80-\xff]{9}[\x00\x01]|[\x80-\xff]{0,8}[\x00-\x7f]")
_HEADER = re.compile(b"(?:%b)((?:%b){2,3})" % (_VARINT.pattern, _VARINT.pattern))
_BAD_HEADER = "the header is cut short, or holds a number of more than 64 bits"


def encode(id: int, conn_id: int, type: int, payload: Bytes = b"") -> bytes:
    return b"".join((_encode_varint(id), _encode_header(conn_id, type), payload))


@lru_cache(maxsize=1024)
def _encode_header(conn_id: int, type: int) -> bytes:
    deadline = _encode_varint(LEGACY_DEADLINE) if type in WITH_DEADLINE else b""
    return _encode_varint(conn_id) + _encode_varint(type) + deadline


def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    zigzag = (number << 1) ^ (number >> 63)
    while zigzag > 0x7F:
        encoded.append(zigzag & 0x7F | 0x80)
        zigzag >>= 7
    encoded.append(zigzag)
    return bytes(encoded)


def decode(data: Bytes) -> tuple[int, int, memoryview]:
    """The connection, the type and a view of the payload. Raises MalformedMessage.

    The id is skipped, since no peer has a use for it. An unknown type is legal.
    """
    if not (header := _HEADER.match(data)):
        raise MalformedMessage(_BAD_HEADER)
    conn_id, type, size = _decode_header(bytes(header[1]))
    return conn_id, type, memoryview(data)[header.start(1) + size :]


@lru_cache(maxsize=1024)  # It is the same in all of a stream's Data.
def _decode_header(data: bytes) -> tuple[int, int, int]:
    """The connection, the type, and how many bytes they and the deadline take."""
    conn_id, type, *rest = _VARINT.findall(data)
    if _decode_varint(type) not in WITH_DEADLINE:
        rest = []  # It was the start of the payload.
    elif not rest:
        raise MalformedMessage(_BAD_HEADER)
    return _decode_varint(conn_id), _decode_varint(type), sum(map(len, [conn_id, type, *rest]))


def _decode_varint(encoded: bytes) -> int:
    zigzag = sum((byte & 0x7F) << 7 * index for index, byte in enumerate(encoded))
    return (zigzag >> 1) ^ -(zigzag & 1)


def encode_target(network: str, address: str) -> bytes:
    """A Connect's payload. Raises ValueError if the peer would read something else."""
    payload = f"{network}/{address}".encode()
    if "/" in network:
        raise ValueError(f"the network {network!r} must not hold a slash")
    if len(payload) > MAX_TARGET:
        raise ValueError(f"network and address take {len(payload)} bytes; {MAX_TARGET} fit")
    return payload


def decode_target(payload: Bytes) -> tuple[str, str]:
    """A Connect's network and address. Raises MalformedMessage."""
    network, slash, address = str(payload, errors="replace").partition("/")
    if not slash:
        raise MalformedMessage("a Connect is not of the form network/address")
    return network, address


def decode_text(payload: Bytes) -> str:
    return str(payload[:MAX_TEXT], errors="replace")


def decode_client(payload: Bytes) -> tuple[str, int]:
    """The client key and session key of an AddClient or RemoveClient. Raises MalformedMessage."""
    client_key, _, session_key = decode_text(payload).partition("/")
    try:
        return client_key, int(session_key)
    except ValueError:
        raise MalformedMessage("a client's name is not of the form key/number") from None


def encode_ids(ids: Iterable[int]) -> bytes:
    """A SyncConnections payload. Go relies on the order."""
    return b"".join(struct.pack("<q", id) for id in sorted(ids))


def decode_ids(payload: Bytes) -> list[int]:
    """Raises MalformedMessage."""
    if len(payload) % 8:
        raise MalformedMessage(
            f"a list of connections is {len(payload)} bytes, not a multiple of 8"
        )
    return [id for (id,) in struct.iter_unpack("<q", payload)]
