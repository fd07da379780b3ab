"""A link's socket and the TLS on it: one layer, or two where it passes through an API server.

The event loop's own TLS would hide how much waits to be sent, which decides whose turn it is.
"""

import asyncio
import contextlib
import socket
import ssl
from collections.abc import Callable

from vk.link.yamux import Bytes

READ_SIZE = 256 << 10
HANDSHAKE_READ_SIZE = 4 << 10
RECORD = 16 << 10  # The most that one TLS record holds.
# The kernel takes no more than this beyond what is in flight. The rest waits in the streams'
# own sockets, where it is in nobody's way.
KERNEL_BACKLOG = 128 << 10
TCP_NOTSENT_LOWAT = 25  # Linux's value, which conda's Python lacks.

_BUFFER = memoryview(bytearray(READ_SIZE))  # For all wires, as each decrypts a read at once.


class _Tls:
    def __init__(self, context: ssl.SSLContext, server_side: bool, name: str | None) -> None:
        self.incoming, self.outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.ssl = context.wrap_bio(
            self.incoming, self.outgoing, server_side=server_side, server_hostname=name
        )
        self._plain = memoryview(b"")
        self._ended = False

    def encrypt(self, data: bytes) -> bytes:
        self.ssl.write(data)
        return self.outgoing.read()

    def decrypt(self, data: Bytes) -> memoryview:
        """Return the plaintext, which is valid until the next call. Raises OSError on failure."""
        if self._ended:
            raise ConnectionError("the other end closed the connection")
        incoming, read = self.incoming, self.ssl.read
        incoming.write(data)
        # OpenSSL may hold most of one more record from the last call.
        if len(self._plain) < incoming.pending + RECORD:
            self._plain = memoryview(bytearray(incoming.pending + 2 * RECORD))
        plain, size = self._plain, 0
        try:
            while incoming.pending and not self._ended:
                count: int = read(RECORD, plain[size:])  # type: ignore[assignment]
                size += count
                self._ended = not count
        except ssl.SSLWantReadError:
            pass
        return plain[:size]


class Wire:
    """A socket with TLS layers, used with `await` until `attach` and with callbacks after."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._sock = sock
        self._loop = asyncio.get_running_loop()
        self._layers: list[_Tls] = []  # The outermost is first.
        self._attached = False
        self.unsent = bytearray()

    async def read(self) -> bytes:
        """Return the next decrypted bytes. Raises OSError if the connection fails or ends."""
        while data := await self._loop.sock_recv(self._sock, HANDSHAKE_READ_SIZE):
            if plain := self._decrypt(memoryview(data)):
                return bytes(plain)
        raise ConnectionError("the other end closed the connection")

    async def write(self, data: bytes) -> None:
        """Encrypt `data`, and wait until the socket has taken all. For use before `attach`."""
        if data:
            await self._loop.sock_sendall(self._sock, self._encrypt(data))

    async def start_tls(
        self, context: ssl.SSLContext, *, server_side: bool = False, name: str | None = None
    ) -> bytes | None:
        """Add a TLS layer, and return the other end's certificate as DER.

        Raises OSError if the handshake fails.
        """
        layer = _Tls(context, server_side, name)
        while True:
            try:
                layer.ssl.do_handshake()
                break
            except ssl.SSLWantReadError:
                await self.write(layer.outgoing.read())
                layer.incoming.write(await self.read())
            except ssl.SSLError:
                with contextlib.suppress(OSError):
                    await self.write(layer.outgoing.read())  # The alert tells the other end why.
                raise
        await self.write(layer.outgoing.read())
        self._layers.append(layer)
        return layer.ssl.getpeercert(binary_form=True)

    def attach(
        self,
        received: Callable[[memoryview], None],
        drained: Callable[[], None],
        lost: Callable[[OSError], None],
    ) -> None:
        """Switch to callbacks: for incoming bytes, for `unsent` emptying, and for a failure."""
        self._received, self._drained, self._lost = received, drained, lost
        self._sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._sock.setsockopt(socket.IPPROTO_TCP, TCP_NOTSENT_LOWAT, KERNEL_BACKLOG)
        self._sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 0)  # Pings decide.
        self._loop.add_reader(self._sock.fileno(), self._readable)
        self._attached = True
        try:
            early = self._decrypt(_BUFFER[:0])  # What came with the handshake's last bytes.
        except OSError as error:
            lost(error)
        else:
            received(early)

    def send(self, data: bytes) -> None:
        """Send `data` without blocking. What the socket does not take waits in `unsent`."""
        try:
            data = self._encrypt(data)
            if self.unsent:
                self.unsent += data
                return
            sent = self._sock.send(data)
        except BlockingIOError:
            sent = 0
        except OSError as error:
            self._lost(error)
            return
        if sent < len(data):
            self.unsent += memoryview(data)[sent:]
            self._loop.add_writer(self._sock.fileno(), self._writable)

    def close(self) -> None:
        if self._attached:
            self._attached = False
            self._loop.remove_reader(self._sock.fileno())
            self._loop.remove_writer(self._sock.fileno())
        self._sock.close()
        self.unsent.clear()

    def _readable(self) -> None:
        """Read and decrypt what has arrived, and pass the data or the failure to the callbacks."""
        try:
            if not (size := self._sock.recv_into(_BUFFER)):
                raise ConnectionError("the other end closed the connection")
            data = self._decrypt(_BUFFER[:size])
        except BlockingIOError:
            return
        except OSError as error:
            self._lost(error)
        else:
            self._received(data)

    def _writable(self) -> None:
        """Send what the socket takes of `unsent`, and call back once that is empty."""
        try:
            del self.unsent[: self._sock.send(self.unsent)]
        except BlockingIOError:
            return
        except OSError as error:
            self._lost(error)
            return
        if not self.unsent:
            self._loop.remove_writer(self._sock.fileno())
            self._drained()

    def _encrypt(self, data: bytes) -> bytes:
        for layer in reversed(self._layers):
            data = layer.encrypt(data)
        return data

    def _decrypt(self, data: memoryview) -> memoryview:
        for layer in self._layers:
            data = layer.decrypt(data)
        return data
