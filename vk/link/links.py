"""All of one replica's links."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Awaitable, Callable, Collection, Sequence
from typing import Protocol

from msgspec.structs import replace
from prometheus_client import Counter, Gauge

from vk.errors import VkError
from vk.link import handshake, redial
from vk.link.failure import Failure, LinkError
from vk.link.keys import Keys, Trust
from vk.link.link import QUESTION_TIMEOUT, Link
from vk.link.listener import Listener
from vk.link.messages import MAX_MESSAGE, Kind, State
from vk.link.routes import Route
from vk.link.wire import Wire
from vk.link.yamux import FULL_BACKLOG, Session, Stream
from vk.logs import FaultLog

log = logging.getLogger(__name__)

UP = Gauge("vk_gateway_links_up", "Replicas of the other gateway with a link that answers.")
FAILURES = Counter("vk_gateway_link_failures_total", "Dials and links that failed.", ["reason"])

MAX_LINKS = 16  # Two replicas need two. The rest are for rollouts and for links that fell silent.
MAX_STREAMS = 16_000  # On all links together: the relay's limits, and room for messages.


async def _no_answer(question: bytes) -> bytes:
    raise VkError("this end takes no questions.")


class Pairing(Protocol):
    """Lets the holder of a one-time key trade it for a lasting key. It opens no link."""

    one_time: Trust | None

    async def pair(self, wire: Wire, trust: Trust) -> None:
        """Serve a dial that has proved the one-time key, and trade that key for a lasting one."""


class Links:
    """Dials or accepts a link to each replica of the other side, and picks one for each stream."""

    def __init__(self, replica: str) -> None:
        self.state = State(replica)
        self.document: bytes | None = None
        self.on_document: Callable[[bytes], None] = lambda document: None
        self.on_question: Callable[[bytes], Awaitable[bytes]] = _no_answer
        # Gives a TCP or UDP stream its handler, or resets it. The relay sets this.
        self.on_stream: Callable[[Stream, Kind, bytes], None] = lambda stream, *_: stream.reset()
        self._trust: Trust | None = None
        self._links: list[Link] = []  # The oldest is first.
        self._usable: dict[Link, State] = {}
        self._listeners: list[Callable[[], None]] = []
        self._error: LinkError | None = None
        self._faults = FaultLog(log)
        self._missing: frozenset[str] | None = None
        self._usable_since: dict[Link, float] = {}
        self._schedule = redial.Schedule()
        self._redial = asyncio.Event()

    @property
    def up(self) -> bool:
        return bool(self._usable)

    @property
    def peers(self) -> dict[str, float]:
        """The round trip in seconds to each replica whose link answers."""
        return {
            peer.replica: link.session.heartbeat.round_trip for link, peer in self._usable.items()
        }

    @property
    def failure(self) -> tuple[Failure, str] | None:
        """Why the last dial or link failed. None while up, and before anything has failed."""
        return None if self.up or not self._error else (self._error.failure, str(self._error))

    def listen(self, changed: Callable[[], None]) -> None:
        """Call `changed` whenever `up` changes."""
        self._listeners.append(changed)

    def set_keys(self, keys: Keys | None) -> None:
        """Use these keys, and end the links made with others. Raises VkError if unusable."""
        if keys == (self._trust.keys if self._trust else None):
            return
        self._trust = Trust(keys) if keys else None
        for link in list(self._links):
            link.end(LinkError(Failure.WRONG_KEYS, "the link's keys were replaced."))
        self._schedule.reset()
        self._redial.set()

    def set_replicas(self, names: Collection[str]) -> None:
        """Announce this side's ready replicas, so that a dialling side links to each of them."""
        self.state = replace(self.state, replicas=frozenset(names))
        self._notify_links()

    def drain(self) -> None:
        """Ask the other side to open new streams on its links to other replicas, if it has any."""
        self.state = replace(self.state, draining=True)
        self._notify_links()

    def announce_end(self) -> None:
        """Tell the other side that this replica is about to exit."""
        self.state = replace(self.state, draining=True, ending=True)
        self._notify_links()

    def ending_sessions(self) -> list[Session]:
        """Return the sessions of the links on which either replica is about to exit."""
        return [
            link.session
            for link in self._links
            if self.state.ending or (link.peer and link.peer.ending)
        ]

    def publish(self, document: bytes | None) -> None:
        """Send `document` on every link, now and in future. Raises VkError if it is too large."""
        _check_size(document or b"")
        self.document = document
        self._notify_links()

    async def ask(self, question: bytes) -> bytes:
        """Send a question to one replica of the other side, and return its `on_question` answer.

        Raises VkError if the question is too large, there is no link, or no answer comes.
        """
        _check_size(question)
        if (link := self._best()) is None:
            raise VkError(f"there is no link: {self._error or 'none has been made yet.'}")
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(QUESTION_TIMEOUT):
                if (answer := await link.exchange(Kind.QUESTION, question)) is not None:
                    return answer
        raise VkError("the other end gave no answer. Its log may say why.")

    def session(self) -> Session | None:
        """Return the session on which to open a new stream, or None if no link can take one."""
        link = self._best()
        return link.session if link else None

    async def serve(self, listener: socket.socket, pairing: Pairing | None = None) -> None:
        """Accept links until cancelled. A dial with the one-time key goes to `pairing` instead."""

        def trust_for(pair_id: bytes) -> Trust | None:
            once = pairing.one_time if pairing else None
            return once if once and once.pair_id == pair_id else self._trust or once

        async def run(wire: Wire, trust: Trust) -> None:
            if pairing and trust is pairing.one_time:
                await pairing.pair(wire, trust)
            else:
                await self._run_link(wire, trust, dialled=False)

        await Listener(trust_for, run, self._failed).serve(listener)

    async def dial(self, routes: Callable[[], Sequence[Route]]) -> None:
        """Keep a link to each replica of the listening side. `routes` are alternatives."""
        attempts: set[asyncio.Task[None]] = set()
        count = 0
        async with asyncio.TaskGroup() as group:
            while True:
                self._redial.clear()
                wait = None
                if self._trust and self._missing != frozenset():
                    choices, now = routes(), time.monotonic()
                    wait = self._schedule.next_dial(max(len(choices), 1)) - now
                    if wait <= 0:
                        self._schedule.dialled(now)
                        if choices and len(attempts) < redial.MAX_ATTEMPTS:
                            attempt = self._attempt(choices[count % len(choices)], self._trust)
                            attempts.add(task := group.create_task(attempt))
                            task.add_done_callback(attempts.discard)
                            count += 1
                        continue
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(wait):
                        await self._redial.wait()

    async def _attempt(self, route: Route, trust: Trust) -> None:
        """Dial the route once, and serve the link until it ends. A failure is only recorded."""
        try:
            wire = await handshake.connect(route, trust)
        except LinkError as error:
            self._failed(error)
        else:
            await self._run_link(wire, trust, dialled=True)

    async def _run_link(self, wire: Wire, trust: Trust, *, dialled: bool) -> None:
        """Serve a link until it ends. Close the wire if its keys are old or there is no room."""
        if trust is not self._trust or not self._free_link_slot():
            wire.close()
            return
        link = Link(wire, self, dialled=dialled)
        self._links.append(link)
        try:
            await link.run()
        finally:
            self._links.remove(link)

    def _free_link_slot(self) -> bool:
        """True if another link may start. At MAX_LINKS, end an idle unusable link for it."""
        live = [link for link in self._links if not link.ended]
        if len(live) < MAX_LINKS:
            return True
        # A burst of dials after an outage must not push out a link whose streams may yet resume.
        idle = [link for link in live if not link.usable and not link.session.streams]
        if idle:
            idle[0].end()
        return bool(idle)

    def can_accept_stream(self) -> bool:
        return sum(len(link.session.streams) for link in self._links) <= MAX_STREAMS

    def adopt(self, link: Link, replica: str) -> bool:
        """Return whether to keep a new link. The dialling side keeps one to each replica."""
        if not link.dialled:
            return True
        duplicates = [each for each in self._links if each.peer and each.peer.replica == replica]
        if any(duplicate.usable for duplicate in duplicates):
            self._schedule.reached_linked_replica()
            self._redial.set()
            return False
        for duplicate in duplicates:
            duplicate.session.go_away()  # If it comes back to life, it only finishes its streams.
        return True

    def link_changed(self, error: LinkError | None = None) -> None:
        """Work out again which links are usable, plan the dials, and tell the listeners."""
        was_up, before = self.up, self._usable
        self._usable = {link: link.peer for link in self._links if link.peer and link.usable}
        UP.set(len(self.peers))
        if error:
            self._failed(error)
        if self._usable != before:
            self._plan_dials()
        if self.up != was_up:
            if self.up:
                self._error = None
                self._faults.clear("The link is up.")
            for changed in self._listeners:
                changed()

    def _plan_dials(self) -> None:
        """Tell the redial schedule which links were lost and are missing, and wake the dialler."""
        now, since = time.monotonic(), self._usable_since
        self._usable_since = {link: since.pop(link, now) for link in self._usable}
        self._schedule.links_changed(now, [now - began for began in since.values()])
        self._missing = redial.missing(self._usable.values())
        self._redial.set()

    def _failed(self, error: LinkError) -> None:
        """Count a failed dial or link. With no link up, also log it and keep it as `failure`."""
        FAILURES.labels(error.failure).inc()
        if self.up:
            log.debug("One dial or link failed: %s", error)
        else:
            self._error = error
            self._faults.report(f"There is no link: {error}")

    def _best(self) -> Link | None:
        """Return the usable link with the fewest streams, avoiding replicas that are draining."""
        best, lowest = None, None
        for link, peer in self._usable.items():
            session = link.session
            cost = peer.draining, len(session.streams)
            can_open = not session.going_away and session.backlog < 2 * FULL_BACKLOG
            if can_open and (lowest is None or cost < lowest):
                best, lowest = link, cost
        return best

    def _notify_links(self) -> None:
        """Have each link send this side's state and document, if they have changed."""
        for link in self._links:
            link.notify()


def _check_size(message: bytes) -> None:
    if len(message) > MAX_MESSAGE:
        raise VkError(
            f"a message of {len(message)} bytes is too large for the link, which takes "
            f"{MAX_MESSAGE}."
        )
