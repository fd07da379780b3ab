"""A stream's local socket, and the bytes that wait for its reader."""

import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice

from tunnel import sockets
from tunnel.message import Bytes
from tunnel.watcher import Watcher

MAX_PIECES = 64  # For one sendmsg.
SMALL_PIECE = 4096  # Smaller ones are merged, or their overhead would dwarf the counted bytes.


class Endpoint:
    """Uses the socket directly: a transport would copy more, and hide the reader's progress."""

    def __init__(self, on_readable: Callable[[], None], on_writable: Callable[[], None]) -> None:
        self._on_readable = on_readable
        self._on_writable = on_writable
        self._pieces: deque[Bytes] = deque()
        self._watcher: Watcher | None = None
        self._broken = False
        self.socket: socket.socket | None = None
        """None until the dial has succeeded, and after closing."""
        self.backlog = 0
        self.written = 0

    def attach(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        sockets.send_promptly(sock)
        sockets.keep_queue_short(sock)
        self.socket = sock
        self._watcher = Watcher(sock, self._on_readable, self._on_writable)

    def append(self, data: Bytes) -> None:
        if self._broken or not data:
            return
        self.backlog += len(data)
        if len(data) >= SMALL_PIECE:
            self._pieces.append(data)
        elif self._pieces and isinstance(last := self._pieces[-1], bytearray):
            last += data
        else:
            self._pieces.append(bytearray(data))

    def flush(self) -> None:
        """Write what the socket will take, and ask to be called back if some is left."""
        if self.socket is None or self._watcher is None:
            return
        pieces = self._pieces
        try:
            while pieces:
                sent = self.socket.sendmsg(islice(pieces, MAX_PIECES))
                self.backlog -= sent
                self.written += sent
                while pieces and sent >= len(pieces[0]):
                    sent -= len(pieces.popleft())
                if sent:
                    pieces[0] = memoryview(pieces[0])[sent:]
                    break
        except BlockingIOError:
            pass
        except OSError:
            # The reader has gone, but what it wrote before that must still be read and sent.
            self._drop_backlog()
        self._watcher.watch_writes(bool(pieces))

    def watch_reads(self, wanted: bool) -> None:
        if self._watcher is not None:
            self._watcher.watch_reads(wanted)

    def in_kernel(self) -> int:
        return 0 if self.socket is None else sockets.queued(self.socket)

    def undelivered(self) -> int:
        in_kernel = 0 if self.socket is None or self._broken else sockets.undelivered(self.socket)
        return self.backlog + in_kernel

    def write_eof(self) -> None:
        if self.socket is not None:
            with suppress(OSError):
                self.socket.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        if self.socket is not None and self._watcher is not None:
            self._watcher.stop()
            if self.backlog:
                sockets.reset_on_close(self.socket)
            self.socket.close()
            self.socket = self._watcher = None
        self._drop_backlog()

    def _drop_backlog(self) -> None:
        self._broken = True
        self._pieces.clear()
        self.backlog = 0
