"""What a router and its cluster's gateway send each other.

On the control connection each message is a line of JSON. Each connection or UDP flow that is
carried has a TCP connection of its own, which starts with HEADER.
"""

import asyncio
import struct
from typing import Annotated

import msgspec

from vk.peering.ranges import Blocks

HEARTBEAT = 1.0  # Each end sends its state this often.
SILENCE = 3.5  # An end that sends nothing for this long counts as dead.
MAX_LINE = 64 << 10
MAX_ROUTES = 512
KEY_SIZE = 16
# The gateway's key, the IP protocol, the client's address, and the address and port that it dials.
# After it, a UDP flow's datagrams are each led by their length in two bytes, as on the link.
HEADER = struct.Struct(f"!{KEY_SIZE}sB4s4sH")


class Hello(msgspec.Struct, tag=True):
    """A router's first message."""

    node: str
    token: str  # Of the routers' ServiceAccount, with the gateway's name as its audience.

    def __repr__(self) -> str:
        return f"<Hello from {self.node}>"


class Routes(msgspec.Struct, tag=True):
    """The networks that the router's node has routes for, each widened to at least a /16."""

    networks: Annotated[list[str], msgspec.Meta(max_length=MAX_ROUTES)]


class Attempt(msgspec.Struct, frozen=True, tag=True):
    """A client, and the address and port that it has dialled. The gateway answers each."""

    source: str
    address: str
    port: int
    protocol: str  # "TCP" or "UDP".


class NodeClients(msgspec.Struct, frozen=True):
    """In the provider: the peering's pods on a router's node."""

    addresses: frozenset[str] = frozenset()
    starting: bool = False  # One has yet to report its address.


class State(msgspec.Struct, tag=True):
    """What a replica of the gateway tells each of its routers."""

    address: str  # The replica's own.
    key: bytes  # For HEADER. It shows that a connection comes from a router.
    available: bool  # Whether the replica has a link, and is not stopping.
    blocks: Blocks  # The other cluster's pods.
    aliases: Blocks  # In the provider: its own pods, as the consumer sees them.
    clients: NodeClients

    def __repr__(self) -> str:
        return f"<State of {self.address}>"


class Answer(msgspec.Struct, tag=True):
    attempt: Attempt
    allowed: bool
    valid_for: float = 0.0  # Seconds for which the router need not ask again.


FromRouter = Hello | Routes | Attempt
FromGateway = State | Answer


def send(writer: asyncio.StreamWriter, message: FromRouter | FromGateway) -> None:
    """Write a message, unless the connection is closing."""
    if not writer.is_closing():
        writer.write(msgspec.json.encode(message) + b"\n")


async def next_line(reader: asyncio.StreamReader) -> bytes:
    """Return the next message. Raises OSError after SILENCE, or if the connection ends."""
    try:
        async with asyncio.timeout(SILENCE):
            return await reader.readuntil()
    except (asyncio.IncompleteReadError, asyncio.LimitOverrunError):
        raise ConnectionResetError("the connection was closed") from None
