"""TLS straight on a socket, so that a stream's memory is small and known.

The event loop's own TLS transport keeps buffers that grow to about 1 MiB and never shrink, which
2,000 streams cannot afford. It also drops unread bytes when a write fails.
"""

import asyncio
import contextlib
import os
import socket
import ssl

from tunnel import sockets
from tunnel.watcher import Watcher

HANDSHAKE_TIMEOUT = 10.0
RECORD = 16 << 10  # The most in a TLS record. A smaller read would leave bytes inside OpenSSL.
BATCH = 64 << 10  # The most to read in one callback. It also bounds what a splice leaves unsent.
WOULD_BLOCK = (ssl.SSLWantReadError, ssl.SSLWantWriteError, BlockingIOError)


async def start_tls(
    sock: socket.socket,
    context: ssl.SSLContext,
    protocol: asyncio.Protocol,
    server_hostname: str | None = None,
) -> None:
    """Do the TLS handshake and connect `protocol`. With `server_hostname`, vk is the client.

    Takes the socket over. Raises OSError.
    """
    with contextlib.ExitStack() as on_failure:
        on_failure.enter_context(sock).setblocking(False)
        secured = context.wrap_socket(
            sock,
            server_side=server_hostname is None,
            server_hostname=server_hostname,
            do_handshake_on_connect=False,
        )
        on_failure.enter_context(secured)
        async with asyncio.timeout(HANDSHAKE_TIMEOUT):
            await _handshake(secured)
        protocol.connection_made(TlsTransport(secured, protocol))
        on_failure.pop_all()


async def _handshake(sock: ssl.SSLSocket) -> None:
    ready = asyncio.Event()
    watcher = Watcher(sock, ready.set, ready.set)
    try:
        while True:
            try:
                return sock.do_handshake()
            except (ssl.SSLWantReadError, ssl.SSLWantWriteError) as want:
                watcher.watch_reads(isinstance(want, ssl.SSLWantReadError))
                watcher.watch_writes(isinstance(want, ssl.SSLWantWriteError))
            ready.clear()
            await ready.wait()
    finally:
        watcher.stop()


class TlsTransport(asyncio.Transport):
    """A TLS transport that pauses its protocol's writing as soon as any bytes are left unsent."""

    def __init__(self, sock: ssl.SSLSocket, protocol: asyncio.Protocol) -> None:
        super().__init__()
        self.peer_certificate = sock.getpeercert()
        self._socket = sock
        self._protocol = protocol
        self._unsent = bytearray()
        self._closing = self._sent_close_notify = self._closed = False
        self._write_error: OSError | None = None
        sockets.keep_queue_short(sock)
        self._watcher = Watcher(sock, self._on_readable, self._on_writable)
        self._watcher.watch_reads(True)

    def held(self) -> int:
        """Return how many bytes are buffered here and in the kernel."""
        return len(self._unsent) + sockets.queued(self._socket)

    def undelivered(self) -> int:
        """Return how many written bytes have yet to reach the peer."""
        return len(self._unsent) + sockets.undelivered(self._socket)

    def has_hung_up(self) -> bool:
        """Whether the connection is over, even if reading is paused before its end."""
        return self._closed or sockets.has_hung_up(self._socket)

    def is_closing(self) -> bool:
        return self._closing

    def pause_reading(self) -> None:
        if not self._closing:
            self._watcher.watch_reads(False)

    def resume_reading(self) -> None:
        if not self._closing:
            self._watcher.watch_reads(True)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        """Send what the socket takes. Buffer any rest, and pause the protocol's writing."""
        if self._closing or self._write_error:
            return
        if self._unsent:
            self._unsent += data
        elif (sent := self._send(data)) < len(data):
            self._unsent += memoryview(data)[sent:]
            self._watcher.watch_writes(True)
            self._protocol.pause_writing()

    def close(self) -> None:
        """Send what is left and TLS's close_notify, then drop all input until the peer closes too.

        There is no deadline, as a client may be slow to read the end of a log. TCP keepalive
        and the tunnel's pings end the wait for a peer that is gone.
        """
        if not self._closing:
            self._closing = True
            self._watcher.watch_reads(True)
            if not self._unsent:
                self._send_close_notify()

    def abort(self) -> None:
        """Close at once, with a TCP reset if any bytes are unsent."""
        if self._unsent:  # A plain close would wait behind bytes that the peer is not reading.
            sockets.reset_on_close(self._socket)
        self._finish(None)

    def _send(self, data: bytes | bytearray | memoryview) -> int:
        """Send what the socket takes, and return the count. After an error, all counts as sent."""
        sent = 0
        with memoryview(data) as view:
            try:
                while sent < len(view):
                    sent += self._socket.send(view[sent:])
            except WOULD_BLOCK:
                pass
            except OSError as error:
                # The peer has gone, but what it wrote before that must still be read.
                self._write_error = error.with_traceback(None)  # A traceback would keep `data`.
                return len(view)
        return sent

    def _on_writable(self) -> None:
        """Send buffered bytes. Once all are sent, resume the protocol, and go on with any close."""
        del self._unsent[: self._send(self._unsent)]
        if self._unsent:
            return
        self._watcher.watch_writes(False)
        if self._closing:
            self._send_close_notify()
        self._protocol.resume_writing()

    def _send_close_notify(self) -> None:
        self._sent_close_notify = True
        try:
            self._socket.unwrap()
        except ssl.SSLWantWriteError:
            self._watcher.watch_writes(True)
        except OSError:
            pass  # The peer has yet to answer, or has gone. Reading on finds out which.
        else:
            self._finish(None)

    def _on_readable(self) -> None:
        """Read a batch for the protocol, and close at the end of the stream or on an error."""
        pieces, size, ended, error = [], 0, False, self._write_error
        try:
            while size < BATCH and not ended:
                pieces.append(piece := self._receive())
                size += len(piece)
                ended = not piece
        except WOULD_BLOCK:
            pass
        except OSError as failure:
            ended, error = True, failure
        if size and not self._closing:
            self._protocol.data_received(b"".join(pieces))
        if ended:
            if not error and not self._closing:
                self._send_close_notify()
            self._finish(error)

    def _receive(self) -> bytes:
        """Read one TLS record's data, or raw bytes once close_notify has been sent."""
        if self._sent_close_notify:  # From then on, OpenSSL treats incoming data as an error.
            return os.read(self._socket.fileno(), BATCH)
        return self._socket.recv(RECORD)

    def _finish(self, error: OSError | None) -> None:
        """Close the socket and schedule the protocol's `connection_lost`, once only."""
        if self._closed:
            return
        self._closing = self._closed = True
        self._unsent = bytearray()
        self._watcher.stop()
        self._socket.close()
        asyncio.get_running_loop().call_soon(self._protocol.connection_lost, error)
