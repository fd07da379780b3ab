"""Asks the other side whether a client's connection would be accepted, without making it.

A trial is a stream that carries no data. The other side ends it if the server's port is open to
that client, and resets it if not.
"""

import asyncio
import contextlib
import socket
import struct
from collections.abc import Sequence

from vk.link.relay.shared import Shared
from vk.link.yamux import Stream
from vk.runtime.fairness import Tenant
from vk.runtime.sockets import Address

HANDSHAKE_TIMEOUT = 4.0  # Long enough to send a lost SYN twice more.
TIMEOUT = 10.0  # For the whole trial.


async def handshake(address: Address) -> None:
    """Begin a connection that the server never sees. Raises OSError if it is not accepted.

    The kernel holds back the handshake's last packet for 200 ms, and a reset is sent in its place.
    """
    with socket.socket(socket.AF_INET6 if ":" in address[0] else socket.AF_INET) as sock:
        sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_DEFER_ACCEPT, 1)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        await asyncio.get_running_loop().sock_connect(sock, address)


class Trial:
    """Either end of a trial. It counts as one of its tenant's connections."""

    stream: Stream

    def __init__(self, shared: Shared, tenant: Tenant) -> None:
        self._shared = shared
        self._accepted = False
        self._ended = asyncio.Event()
        self._trying: asyncio.Task[None] | None = None
        shared.connections.hold(self, tenant)

    async def result(self) -> bool:
        """Wait for the other side's answer. No answer in time counts as a refusal."""
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(TIMEOUT):
                    await self._ended.wait()
        finally:
            self.abort()
        return self._accepted

    def answer(self, addresses: Sequence[Address]) -> None:
        """Start to try the addresses for the other side."""
        self._trying = asyncio.create_task(self._try(addresses))

    async def _try(self, addresses: Sequence[Address]) -> None:
        for address in addresses:
            with contextlib.suppress(OSError):
                async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                    await handshake(address)
                self.stream.acknowledge()
                self.stream.write_eof()
                break
        self.abort()

    def abort(self) -> None:
        """Reset the stream, and free the trial's slot."""
        self.stream.reset()
        self._shared.connections.release(self)
        self._ended.set()
        if self._trying:
            self._trying.cancel()

    def eof_received(self) -> None:
        self._accepted = True
        self.abort()

    def data_received(self, data: memoryview) -> None:
        self.abort()

    def reset_received(self) -> None:
        self.abort()

    def turn_came(self) -> None:
        """Nothing is written."""
