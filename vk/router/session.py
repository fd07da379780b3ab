"""A router's control connection to one replica of its cluster's gateway."""

import asyncio
import logging
import socket
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import msgspec

from vk.logs import FaultLog
from vk.peering.network import ROUTER_CONTROL_PORT
from vk.router import protocol
from vk.router.protocol import Answer, Attempt, FromGateway, Hello, Routes, State

log = logging.getLogger(__name__)

# A replica whose node has died stays behind the Service for most of a minute, so try again soon.
DIAL_TIMEOUT = 0.5
RETRY, MAX_RETRY = 0.1, 1.0

_DECODER = msgspec.json.Decoder(FromGateway)


class _Connection(NamedTuple):
    reader: asyncio.StreamReader
    writer: asyncio.StreamWriter


class Session:
    """Stays connected to a replica behind the Service `host`, preferring one that is available.

    `changed(is_other)` is called when `state` changes, and is told if the replica is another one.
    """

    def __init__(
        self,
        host: str,
        node: str,
        token: Path,
        changed: Callable[[bool], None],
        answered: Callable[[Answer], None],
    ) -> None:
        self.state: State | None = None  # None while no replica answers.
        self.routes = Routes([])
        self._host = host
        self._address = ""  # The Service's, as last looked up.
        self._node = node
        self._token = token
        self._changed = changed
        self._answered = answered
        self._writer: asyncio.StreamWriter | None = None
        self._unavailable = asyncio.Event()
        self._faults = FaultLog(log)

    def ask(self, attempt: Attempt) -> bool:
        """Send an attempt to the gateway. Returns False if no replica answers."""
        if self._writer:
            protocol.send(self._writer, attempt)
        return bool(self._writer)

    async def run(self) -> None:
        """Dial whenever there is no available replica, until cancelled."""
        following: asyncio.Task[None] | None = None
        pause = RETRY
        async with asyncio.TaskGroup() as group:
            group.create_task(self._beat())
            while True:
                dialled = await self._dial()
                if dialled and (dialled[1].available or not self.state):
                    if following:
                        following.cancel()
                    self._faults.clear("a gateway answers again")
                    self._set(dialled[0].writer, dialled[1])
                    following = group.create_task(self._follow(dialled[0]))
                elif dialled:
                    dialled[0].writer.close()
                if self.state and self.state.available:
                    await self._unavailable.wait()
                    pause = RETRY
                else:
                    await asyncio.sleep(pause)
                    pause = min(pause + RETRY, MAX_RETRY)

    async def _dial(self) -> tuple[_Connection, State] | None:
        """Connect to any replica, and return its first state. Logs a failure, and returns None."""
        writer = None
        try:
            await self._look_up()
            async with asyncio.timeout(DIAL_TIMEOUT):
                reader, writer = await asyncio.open_connection(
                    self._address, ROUTER_CONTROL_PORT, limit=protocol.MAX_LINE
                )
            protocol.send(writer, Hello(self._node, self._token.read_text()))
            protocol.send(writer, self.routes)
            state = msgspec.json.decode(await protocol.next_line(reader), type=State)
        except (OSError, ValueError) as error:
            if writer:
                writer.close()
            cause = str(error) or "it does not answer"
            self._faults.report(f"no gateway at {self._host}:{ROUTER_CONTROL_PORT}: {cause}")
            return None
        return _Connection(reader, writer), state

    async def _look_up(self) -> None:
        """Look up the Service's address. While the cluster's DNS is away, the last one stays."""
        try:
            async with asyncio.timeout(DIAL_TIMEOUT if self._address else None):
                found = await asyncio.get_running_loop().getaddrinfo(
                    self._host, None, type=socket.SOCK_STREAM
                )
            self._address = str(found[0][4][0])
        except OSError:
            if not self._address:
                raise

    async def _follow(self, connection: _Connection) -> None:
        """Pass on the replica's states and answers, until it falls silent or is replaced."""
        try:
            while True:
                message = _DECODER.decode(await protocol.next_line(connection.reader))
                if isinstance(message, Answer):
                    self._answered(message)
                elif message != self.state:
                    self._set(connection.writer, message)
        except (OSError, ValueError) as error:
            log.info("the gateway's replica is gone: %s", str(error) or "it has fallen silent")
            self._set(None, None)
        finally:
            connection.writer.close()

    def _set(self, writer: asyncio.StreamWriter | None, state: State | None) -> None:
        is_other, self._writer, self.state = writer is not self._writer, writer, state
        (self._unavailable.clear if state and state.available else self._unavailable.set)()
        self._changed(is_other)

    async def _beat(self) -> None:
        """Send the node's routes every HEARTBEAT, which also shows that the router is alive."""
        while True:
            await asyncio.sleep(protocol.HEARTBEAT)
            if self._writer:
                protocol.send(self._writer, self.routes)
