"""Accepts connections on the kubelet's port, which the admission webhook shares.

A client that asks for the webhook's host name in its TLS greeting gets the webhook. Every other
client gets the kubelet API.
"""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Awaitable, Callable
from typing import Protocol

from tunnel.watcher import Watcher
from vk.kube.dial import keep_alive
from vk.kube.errors import explain
from vk.kubelet.transport import HANDSHAKE_TIMEOUT, RECORD

log = logging.getLogger(__name__)

# Connections that have made no authorized request yet. One more closes the oldest.
MAX_UNAUTHORIZED = 1024
ACCEPT_RETRY = 0.5
TLS_HANDSHAKE = 22  # The first byte of a TLS greeting.
TLS_HEADER = 5  # Bytes before a record's content. The last two give that content's length.
PARTIAL_RETRY = 0.02  # A socket stays readable after a peek, so the rest of a record is polled for.

# Serves a socket, and calls its second argument when the client has proved to be authorized.
Serve = Callable[[socket.socket, Callable[[], None]], Awaitable[None]]


class VirtualHost(Protocol):
    """A second server on the port."""

    @property
    def host(self) -> str:
        """The TLS server name by which clients ask for this server."""

    async def serve(self, sock: socket.socket) -> None:
        """Take the socket over, and serve it until it closes or the call is cancelled."""


class Port:
    def __init__(self, listener: socket.socket, webhook: VirtualHost | None = None) -> None:
        self._listener = listener
        self._webhook = webhook
        self._kubelet_api: Serve
        self._attached = asyncio.Event()
        self._unauthorized: dict[asyncio.Task[None], None] = {}  # An ordered set.

    def attach(self, kubelet_api: Serve) -> None:
        """Start to serve the kubelet API. Its clients wait until this is called."""
        self._kubelet_api = kubelet_api
        self._attached.set()

    async def run(self) -> None:
        """Accept and serve connections until cancelled."""
        async with asyncio.TaskGroup() as group:
            while True:
                try:
                    sock, _ = await asyncio.get_running_loop().sock_accept(self._listener)
                except OSError as error:
                    log.warning("kubelet API: cannot accept a connection: %s", explain(error))
                    await asyncio.sleep(ACCEPT_RETRY)
                    continue
                with contextlib.suppress(OSError):  # It may be closed already.
                    keep_alive(sock)
                if len(self._unauthorized) >= MAX_UNAUTHORIZED:
                    oldest = next(iter(self._unauthorized))
                    del self._unauthorized[oldest]
                    oldest.cancel()
                self._start(group, sock)

    def _start(self, group: asyncio.TaskGroup, sock: socket.socket) -> None:
        """Serve an accepted socket in a task, which counts as unauthorized until told otherwise."""

        def on_authorized() -> None:
            self._unauthorized.pop(task, None)

        def done(_: object) -> None:
            self._unauthorized.pop(task, None)
            sock.close()  # Does nothing if a server has taken the socket over.

        task = group.create_task(self._serve(sock, on_authorized))
        task.add_done_callback(done)
        self._unauthorized[task] = None

    async def _serve(self, sock: socket.socket, on_authorized: Callable[[], None]) -> None:
        """Hand the socket to the webhook if the TLS greeting names it, or to the kubelet API."""
        try:
            async with asyncio.timeout(HANDSHAKE_TIMEOUT):
                # The name is in clear text, and nothing else in a greeting can spell it.
                webhook = self._webhook
                if not webhook or webhook.host.encode() not in await _peek_greeting(sock):
                    webhook = None
                    await self._attached.wait()
        except OSError:
            return
        await (webhook.serve(sock) if webhook else self._kubelet_api(sock, on_authorized))


async def _peek_greeting(sock: socket.socket) -> bytes:
    """Return the client's first TLS record, and leave it unread. Raises OSError."""
    readable = asyncio.Event()
    watcher = Watcher(sock, readable.set, readable.set)
    try:
        watcher.watch_reads(True)
        await readable.wait()
    finally:
        watcher.stop()
    while _is_partial(data := sock.recv(TLS_HEADER + RECORD, socket.MSG_PEEK)):
        await asyncio.sleep(PARTIAL_RETRY)
    return data


def _is_partial(data: bytes) -> bool:
    """Whether `data` is the beginning of a TLS greeting, with more to come."""
    length = min(int.from_bytes(data[TLS_HEADER - 2 : TLS_HEADER]), RECORD)
    return bool(data) and data[0] == TLS_HANDSHAKE and len(data) < TLS_HEADER + length
