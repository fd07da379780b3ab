"""Serves connections to the kubelet API, from its port and from the tunnels."""

import asyncio
import logging
import socket
import ssl
from collections.abc import Callable, Collection

import tunnel
from vk.kube.dial import is_loopback
from vk.kube.errors import explain
from vk.kubelet.activity import Activity
from vk.kubelet.connection import Connection
from vk.kubelet.handler import Handler
from vk.kubelet.port import Port
from vk.kubelet.transport import start_tls

log = logging.getLogger(__name__)


class Server:
    def __init__(
        self,
        port: Port,
        context: Callable[[], ssl.SSLContext],
        handler: Handler,
        activity: Activity,
        ports: Callable[[], Collection[int]],
    ) -> None:
        """`ports` returns the ports that a supervisor may dial: this replica's and the Node's."""
        self._port = port
        self._context = context
        self._handler = handler
        self._activity = activity
        self._ports = ports
        self._dialled: asyncio.Queue[socket.socket] = asyncio.Queue()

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
        """Serve connections from the kubelet's port and from the tunnels until cancelled."""
        self._port.attach(self._serve)
        async with asyncio.TaskGroup() as group:
            while True:
                group.create_task(self._serve(await self._dialled.get(), lambda: None))

    async def _serve(self, sock: socket.socket, on_authorized: Callable[[], None]) -> None:
        """Serve one socket, and track its activity until it ends."""
        connection = Connection()
        self._activity.opened(connection)
        try:
            await self._answer(sock, connection, on_authorized)
        finally:
            self._activity.forget(connection)

    async def _answer(
        self, sock: socket.socket, connection: Connection, on_authorized: Callable[[], None]
    ) -> None:
        """Do the TLS handshake, answer the connection's requests, and then abort the connection."""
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
