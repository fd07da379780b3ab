"""The listening side's port, which strangers may reach."""

import asyncio
import collections
import logging
import socket
from collections.abc import Awaitable, Callable

from vk.gateway.link import handshake
from vk.gateway.link.failure import LinkError
from vk.gateway.link.keys import Trust
from vk.gateway.link.wire import Wire

log = logging.getLogger(__name__)

MAX_UNKNOWN = 256  # Connections yet to send their request. A real dial sends it at once.
MAX_HANDSHAKES = 64  # Those that named our keys, and have yet to prove that they hold them.
ACCEPT_RETRY = 0.1


class Lobby:
    """Unfinished handshakes. When it is full, the busiest address loses its oldest."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._sources: dict[asyncio.Task[None], str] = {}

    def enter(self, task: asyncio.Task[None], source: str) -> None:
        self._sources[task] = source
        if len(self._sources) > self._size:
            busiest = collections.Counter(self._sources.values()).most_common(1)[0][0]
            oldest = next(each for each, its in self._sources.items() if its == busiest)
            self.leave(oldest)
            oldest.cancel()

    def leave(self, task: asyncio.Task[None]) -> None:
        self._sources.pop(task, None)


class Listener:
    def __init__(
        self,
        trust: Callable[[], Trust | None],
        run_link: Callable[[Wire, Trust], Awaitable[object]],
        failed: Callable[[LinkError], None],
    ) -> None:
        self._trust = trust
        self._run_link = run_link
        self._failed = failed
        self._unknown = Lobby(MAX_UNKNOWN)
        self._proving = Lobby(MAX_HANDSHAKES)

    async def serve(self, listener: socket.socket) -> None:
        listener.setblocking(False)
        listener.listen(socket.SOMAXCONN)
        async with asyncio.TaskGroup() as group:
            while True:
                try:
                    sock, address = listener.accept()
                except BlockingIOError:
                    await _readable(listener)
                except OSError as error:
                    log.debug("Cannot accept a link: %s", error)
                    await asyncio.sleep(ACCEPT_RETRY)
                else:
                    group.create_task(self._greet(Wire(sock), address[0]))
                    await asyncio.sleep(0)  # A flood must leave the loop time for other work.

    async def _greet(self, wire: Wire, source: str) -> None:
        try:
            if trust := await self._shake_hands(wire, source):
                await self._run_link(wire, trust)
        except LinkError as error:
            self._failed(error)
        except OSError as error:
            log.debug("A handshake with %s failed: %r", source, error)
        finally:
            wire.close()

    async def _shake_hands(self, wire: Wire, source: str) -> Trust | None:
        task = asyncio.current_task()
        assert task
        try:
            async with asyncio.timeout(handshake.HANDSHAKE_TIMEOUT):
                self._unknown.enter(task, source)
                if (pair_id := await handshake.read_request(wire)) is None:
                    return None
                trust = await handshake.answer_request(wire, pair_id, self._trust())
                self._unknown.leave(task)
                self._proving.enter(task, source)
                await handshake.prove(wire, trust, server_side=True)
                return trust
        finally:
            self._unknown.leave(task)
            self._proving.leave(task)


async def _readable(sock: socket.socket) -> None:
    # The loop's own sock_accept loses a connection if it is cancelled at the wrong moment.
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
