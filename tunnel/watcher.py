"""Calls back while a socket is readable or writable, even after a reset, on asyncio and uvloop."""

import asyncio
import select
import socket
from collections.abc import Callable


class Watcher:
    """Use it in place of the loop's `add_reader` and `add_writer`.

    When a socket has been reset, uvloop calls its reader and writer once and then forgets both,
    although bytes may still wait to be read. So such a socket is registered anew after each call.
    """

    def __init__(
        self, sock: socket.socket, on_readable: Callable[[], None], on_writable: Callable[[], None]
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._fd = sock.fileno()
        self._on_readable = on_readable
        self._on_writable = on_writable
        self._reading = self._writing = self._renewing = False
        self._errors = select.poll()
        self._errors.register(self._fd, 0)  # Errors and hang-ups are reported without asking.

    def watch_reads(self, wanted: bool) -> None:
        if wanted != self._reading:
            self._reading = wanted
            if self._renewing:
                return
            if wanted:
                self._loop.add_reader(self._fd, self._call, self._on_readable)
            else:
                self._loop.remove_reader(self._fd)

    def watch_writes(self, wanted: bool) -> None:
        if wanted != self._writing:
            self._writing = wanted
            if self._renewing:
                return
            if wanted:
                self._loop.add_writer(self._fd, self._call, self._on_writable)
            else:
                self._loop.remove_writer(self._fd)

    def stop(self) -> None:
        """Call before closing the socket."""
        self.watch_reads(False)
        self.watch_writes(False)

    def _call(self, callback: Callable[[], None]) -> None:
        if self._errors.poll(0):
            self._loop.remove_reader(self._fd)
            self._loop.remove_writer(self._fd)
            self._renewing = True
            self._loop.call_soon(self._renew)
        callback()

    def _renew(self) -> None:
        reading, writing = self._reading, self._writing
        self._reading = self._writing = self._renewing = False
        self.watch_reads(reading)
        self.watch_writes(writing)
