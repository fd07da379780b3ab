"""Accepts links on the listening side's port, which unauthenticated clients can reach."""

import asyncio
import logging
import socket
from collections.abc import Awaitable, Callable

from vk.link import handshake
from vk.link.failure import LinkError
from vk.link.keys import Trust
from vk.link.wire import Wire
from vk.runtime.fairness import Usage

log = logging.getLogger(__name__)

MAX_UNKNOWN = 256  # Connections yet to send their request. A real dial sends it at once.
MAX_HANDSHAKES = 64  # Connections that sent the right `pair_id`, and have yet to finish TLS.
ACCEPT_RETRY = 0.1


class PendingHandshakes:
    """Limits the handshakes in progress.

    Over the limit, the oldest handshake of the source address that has the most is cancelled.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._tasks: Usage[asyncio.Task[None]] = Usage()

    def enter(self, task: asyncio.Task[None], source: str) -> None:
        """Add a handshake. Past the limit, cancel the oldest of the source that has the most."""
        self._tasks.hold(task, (source,))
        if len(self._tasks) > self._size:
            self._tasks.pop_heaviest().cancel()

    def leave(self, task: asyncio.Task[None]) -> None:
        self._tasks.release(task)


class Listener:
    def __init__(
        self,
        trust: Callable[[bytes], Trust | None],  # Returns the keys to expect for a `pair_id`.
        run_link: Callable[[Wire, Trust], Awaitable[object]],
        failed: Callable[[LinkError], None],
    ) -> None:
        self._trust = trust
        self._run_link = run_link
        self._failed = failed
        self._unknown = PendingHandshakes(MAX_UNKNOWN)
        self._proving = PendingHandshakes(MAX_HANDSHAKES)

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
                    group.create_task(self._serve_connection(Wire(sock), address[0]))
                    await asyncio.sleep(0)  # A flood must leave the loop time for other work.

    async def _serve_connection(self, wire: Wire, source: str) -> None:
        try:
            if trust := await self._shake_hands(wire, source):
                await self._run_link(wire, trust)
        except LinkError as error:
            self._failed(error)
        except OSError as error:
            log.debug("A handshake with %s failed: %r", source, error)
        except Exception:
            log.exception("A link from %s failed unexpectedly.", source)
        finally:
            wire.close()

    async def _shake_hands(self, wire: Wire, source: str) -> Trust | None:
        """Answer the upgrade and do mutual TLS. Return the keys proved, or None if not a link."""
        task = asyncio.current_task()
        assert task
        try:
            async with asyncio.timeout(handshake.HANDSHAKE_TIMEOUT):
                self._unknown.enter(task, source)
                if (pair_id := await handshake.read_request(wire)) is None:
                    return None
                trust = await handshake.answer_request(wire, pair_id, self._trust(pair_id))
                self._unknown.leave(task)
                self._proving.enter(task, source)
                await handshake.prove(wire, trust, server_side=True)
                return trust
        finally:
            self._unknown.leave(task)
            self._proving.leave(task)


async def _readable(sock: socket.socket) -> None:
    """Wait until the socket is readable."""
    # The loop's own sock_accept loses a connection if it is cancelled at the wrong moment.
    loop, ready, descriptor = asyncio.get_running_loop(), asyncio.Event(), sock.fileno()
    loop.add_reader(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        loop.remove_reader(descriptor)
