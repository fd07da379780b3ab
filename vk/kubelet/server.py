"""Accepts connections to the kubelet API, from its port and from the tunnels."""

import asyncio
import contextlib
import logging
import socket
import ssl
from collections.abc import Callable, Collection

import tunnel
from vk.kube.dial import is_loopback, keep_alive
from vk.kube.errors import explain
from vk.kubelet.activity import Activity
from vk.kubelet.connection import Connection
from vk.kubelet.handler import Handler
from vk.kubelet.transport import start_tls

log = logging.getLogger(__name__)

# Connections to the port that have made no authorized request yet. One more closes the oldest.
MAX_UNAUTHORIZED = 1024
ACCEPT_RETRY = 0.5


class Server:
    def __init__(
        self,
        listener: socket.socket,
        context: Callable[[], ssl.SSLContext],
        handler: Handler,
        activity: Activity,
        ports: Callable[[], Collection[int]],
    ) -> None:
        """`ports` returns the ports that a supervisor may dial: this replica's and the Node's."""
        self._listener = listener
        self._context = context
        self._handler = handler
        self._activity = activity
        self._ports = ports
        self._dialled: asyncio.Queue[socket.socket] = asyncio.Queue()
        self._unauthorized: dict[asyncio.Task[None], None] = {}  # An ordered set.

    async def dial(self, network: str, address: str) -> socket.socket:
        """Answer a supervisor's dial with a socket to this server. No network connection is made.

        Raises DialRefused for any address but the kubelet's port on loopback.
        """
        host, _, port = address.rpartition(":")
        is_kubelet_api = port in map(str, self._ports()) and is_loopback(host.strip("[]"))
        if network != "tcp" or not is_kubelet_api:
            raise tunnel.DialRefused("a virtual node's tunnel reaches only its kubelet API")
        tunnel_end, server_end = socket.socketpair()
        self._dialled.put_nowait(server_end)
        return tunnel_end

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            group.create_task(self._accept(group))
            while True:
                self._start(group, await self._dialled.get())

    async def _accept(self, group: asyncio.TaskGroup) -> None:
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
            self._unauthorized[self._start(group, sock)] = None

    def _start(self, group: asyncio.TaskGroup, sock: socket.socket) -> asyncio.Task[None]:
        connection = Connection()

        def on_authorized() -> None:
            self._unauthorized.pop(task, None)

        def done(_: object) -> None:
            self._unauthorized.pop(task, None)
            self._activity.forget(connection)

        task = group.create_task(self._serve(sock, connection, on_authorized))
        task.add_done_callback(done)
        self._activity.opened(connection)
        return task

    async def _serve(
        self, sock: socket.socket, connection: Connection, on_authorized: Callable[[], None]
    ) -> None:
        try:
            await start_tls(sock, self._context(), connection)
        except OSError as error:
            log.debug("kubelet API: a handshake failed: %s", explain(error))
            return
        try:
            await self._handler.serve(connection, on_authorized)
        except Exception:  # A fault in one request must not end the others.
            log.exception("kubelet API: a request failed")
        finally:
            connection.transport.abort()
