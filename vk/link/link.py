"""One link: a yamux session on a wire, its pings, and the two ends' own messages."""

import asyncio
import itertools
import logging
import ssl
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Protocol

from prometheus_client import Counter

from vk.link.failure import Failure, LinkError, cause, wrong_keys
from vk.link.handshake import HANDSHAKE_TIMEOUT
from vk.link.heartbeat import DEAD_TICKS, PING_TICKS, SILENT_TICKS, TICK
from vk.link.messages import Exchange, Kind, LabelReader, State, label, settle
from vk.link.wire import Wire
from vk.link.yamux import MAX_UINT32, PROTOCOL_ERROR, ProtocolError, Session, Stream

log = logging.getLogger(__name__)

BYTES = Counter("vk_gateway_bytes_total", "Bytes on the links, before encryption.", ["direction"])
_SENT, _RECEIVED = BYTES.labels("sent"), BYTES.labels("received")

# Data stops at a quarter of this. Only an end that asks for replies and reads none gets here.
MAX_BACKLOG = 4 << 20
MAX_INCOMING = 4  # Of each kind of message. Only questions ever overlap.
QUESTION_TIMEOUT = 20.0
_RELAYED: dict[int, Kind] = {kind: kind for kind in (Kind.TCP, Kind.UDP, Kind.TRIAL)}
RESEND_DELAY = 0.2


class Owner(Protocol):
    """What a Link needs from the `Links` that holds it."""

    state: State
    document: bytes | None
    on_document: Callable[[bytes], None]
    on_question: Callable[[bytes], Awaitable[bytes]]
    on_stream: Callable[[Stream, Kind, bytes], None]

    def can_accept_stream(self) -> bool: ...

    def adopt(self, link: "Link", replica: str) -> bool:
        """Decide whether to keep a link whose other end has just named itself as `replica`."""

    def link_changed(self, error: LinkError | None = None) -> None:
        """Called when a link's state changes, with the error if one has ended the link."""


class Link:
    """One authenticated connection to a replica of the other side.

    The listening end names itself first. The dialling end does so only if it keeps the link, so no
    message or connection is ever sent on a duplicate link.
    """

    def __init__(self, wire: Wire, owner: Owner, *, dialled: bool) -> None:
        self.dialled = dialled
        self.peer: State | None = None
        self.session = Session(
            client=dialled, accept=self._accept, wake=self._wake, pong=self._pong
        )
        self._wire = wire
        self._owner = owner
        self._loop = asyncio.get_running_loop()
        self.ended = False
        self._end_seen = asyncio.Event()
        self._flush_due = False
        self._was_usable = False
        # Bytes since the last tick. Counting each read and write in the metric would cost more.
        self._sent_bytes = self._received_bytes = 0
        self._updated = {Kind.STATE: asyncio.Event(), Kind.DOCUMENT: asyncio.Event()}
        self._incoming: dict[Kind, list[Stream]] = {}
        self._questions: set[asyncio.Task[None]] = set()
        self._ping_values = itertools.count()
        # The unanswered ping: its value, when it was sent, and whether the link was drained then.
        self._ping: tuple[int, float, bool] | None = None

    @property
    def usable(self) -> bool:
        """True if new streams may be opened on the link."""
        return bool(self.peer) and self.session.heartbeat.responsive and not self.session.going_away

    async def run(self) -> None:
        """Serve the link until it ends."""
        async with asyncio.TaskGroup() as self._tasks:
            tasks = [self._tasks.create_task(self._send_updates(kind)) for kind in self._updated]
            tasks.append(self._tasks.create_task(self._watch()))
            try:
                self._send_ping()
                self._wire.attach(self._received, self._flush, self._lost)
                await self._end_seen.wait()
            finally:
                self.end()
                for task in (*tasks, *self._questions):
                    task.cancel()

    def end(self, error: LinkError | None = None) -> None:
        """Close the wire and every stream, and tell the owner. Does nothing a second time."""
        if not self.ended:
            self.ended = True
            self._end_seen.set()
            self._wire.close()
            self._count_bytes()
            self.session.close()
            self._owner.link_changed(error)

    def notify(self) -> None:
        """Send the owner's state and document to the other end, if they have changed."""
        for updated in self._updated.values():
            updated.set()

    async def exchange(self, kind: Kind, message: bytes) -> bytes | None:
        """Send a message and return the reply, or None if the stream broke. It has no timeout."""
        if self.session.going_away:
            return None
        reply: asyncio.Future[bytes | None] = self._loop.create_future()
        exchange = Exchange(partial(settle, reply))
        exchange.stream = self.session.open(exchange)
        try:
            exchange.send(label(kind) + message)
            return await reply
        finally:
            exchange.stream.reset()

    async def _send_updates(self, kind: Kind) -> None:
        """Send the owner's state or document whenever it changes.

        Only one message is in flight at a time, so the latest arrives last.
        """
        sent = None
        while not self.session.going_away:
            self._updated[kind].clear()
            latest = self._latest(kind)
            if latest is None or latest == sent:
                sent = latest
                await self._updated[kind].wait()
            elif (
                self.session.heartbeat.responsive and await self.exchange(kind, latest) is not None
            ):
                sent = latest
            else:
                sent = None
                await asyncio.sleep(RESEND_DELAY)

    def _latest(self, kind: Kind) -> bytes | None:
        """Return the state or document to send, or None if there is nothing to send yet."""
        if kind is Kind.DOCUMENT:
            return self._owner.document if self.peer else None
        return self._owner.state.encode() if self.peer or not self.dialled else None

    async def _watch(self) -> None:
        """Send pings, and end the link if the other end stays silent or never names itself."""
        heartbeat = self.session.heartbeat
        for tick in itertools.count(1):
            await asyncio.sleep(TICK)
            heartbeat.quiet_ticks += 1
            if heartbeat.dead:
                self.end(_silent(DEAD_TICKS * TICK))
            elif self.peer is None and tick * TICK > HANDSHAKE_TIMEOUT:
                self.end(_silent(HANDSHAKE_TIMEOUT))
            elif heartbeat.quiet_ticks == SILENT_TICKS + 1:
                self.session.give_up_unacknowledged()
            if tick % PING_TICKS == 0:
                self._send_ping()
            self._report_change()
            self._count_bytes()

    def _count_bytes(self) -> None:
        _SENT.inc(self._sent_bytes)
        _RECEIVED.inc(self._received_bytes)
        self._sent_bytes = self._received_bytes = 0

    def _report_change(self) -> None:
        """Tell the owner if `usable` has changed."""
        if self._was_usable != self.usable:
            self._was_usable = self.usable
            silent = not self.session.heartbeat.responsive
            self._owner.link_changed(_silent(SILENT_TICKS * TICK) if silent else None)

    def _send_ping(self) -> None:
        # Every ping shows the other end that this end is alive, but only one at a time is timed.
        value = next(self._ping_values) & MAX_UINT32
        self._ping = self._ping or (value, time.monotonic(), self._is_drained())
        self.session.ping(value)

    def _pong(self, value: int) -> None:
        """Record the timed ping's round trip, and end the link if it has finished draining."""
        if self._ping and self._ping[0] == value:
            _, sent_at, was_drained = self._ping
            self._ping = None
            self.session.heartbeat.record_round_trip(time.monotonic() - sent_at)
            # The answer shows that the other end has read the last stream's last bytes.
            if was_drained and self._is_drained():
                self.end()

    def _is_drained(self) -> bool:
        """True if the session is going away and has no streams left."""
        return self.session.going_away and not self.session.streams

    def _wake(self) -> None:
        """Schedule one `_flush` for the next turn of the event loop."""
        # All that one turn of the event loop produces goes out in one write.
        if not self._flush_due:
            self._flush_due = True
            self._loop.call_soon(self._flush)

    def _flush(self) -> None:
        """Send the session's pending bytes. End the link if the other end lets too many pile up."""
        if self.ended:
            return
        session, wire = self.session, self._wire
        self._flush_due = True
        try:
            if data := session.take(len(wire.unsent)):
                self._sent_bytes += len(data)
                wire.send(data)
        except Exception as error:
            self._crashed(error)
        self._flush_due = False
        session.still_holds(len(wire.unsent))
        if session.backlog > MAX_BACKLOG:
            self.end(_broken("it does not read what it asks for"))
        elif session.waiting and not wire.unsent:
            self._wake()

    def _received(self, data: memoryview) -> None:
        """Feed bytes from the wire to the session. End the link if they break the protocol."""
        self.session.heartbeat.quiet_ticks = 0
        self._received_bytes += len(data)
        try:
            self.session.receive(data)
        except ProtocolError as error:
            self.session.go_away(PROTOCOL_ERROR)
            self._flush()
            self.end(_broken(str(error)))
        except Exception as error:
            self._crashed(error)
        if not self._was_usable or self.session.going_away:
            self._report_change()

    def _crashed(self, error: Exception) -> None:
        """End the link after an unexpected error, which may have left frames half processed."""
        log.error("A link failed unexpectedly.", exc_info=error)
        self.end(_broken(cause(error)))

    def _lost(self, error: OSError) -> None:
        """End the link after the wire has failed, with an error unless the end was expected."""
        if self.peer is None and isinstance(error, ssl.SSLError):
            # In TLS 1.3, a client hears only after its handshake that it was rejected.
            self.end(wrong_keys())
        elif self._is_drained() or (self.peer is None and not self.dialled):
            self.end()  # The other end has a better link.
        else:
            self.end(LinkError(Failure.UNREACHABLE, f"the link broke: {cause(error)}."))

    def _accept(self, stream: Stream) -> None:
        """Read the label of a stream that the other end opened, or reset it if there is no room."""
        if self.ended or not self._owner.can_accept_stream():
            stream.reset()
        else:
            stream.handler = LabelReader(stream, self._labelled)

    def _labelled(self, stream: Stream, kind: int, text: bytes) -> None:
        """Pass a labelled stream to the relay, or read its message. Reset an unknown kind."""
        if relayed := _RELAYED.get(kind):
            self._owner.on_stream(stream, relayed, text)
        elif kind in (Kind.STATE, Kind.DOCUMENT, Kind.QUESTION):
            self._expect_message(stream, Kind(kind))
        else:
            stream.reset()  # A kind from a later version.

    def _expect_message(self, stream: Stream, kind: Kind) -> None:
        others = [each for each in self._incoming.get(kind, ()) if not each.closed]
        if len(others) >= MAX_INCOMING:
            stream.reset()
            return
        self._incoming[kind] = [*others, stream]
        exchange: Exchange = Exchange(lambda message: self._handle(exchange, kind, message))
        exchange.stream, stream.handler = stream, exchange
        stream.acknowledge()

    def _handle(self, exchange: Exchange, kind: Kind, message: bytes | None) -> None:
        """Act on the other end's state, document or question, and reply to the message."""
        if message is None:
            return
        if kind is Kind.STATE:
            self._state_received(State.decode(message))
        elif kind is Kind.DOCUMENT:
            try:
                self._owner.on_document(message)
            except Exception:
                log.exception("Cannot use the other end's document.")
        elif len(self._questions) < MAX_INCOMING:
            task = self._tasks.create_task(self._answer(exchange, message))
            self._questions.add(task)
            task.add_done_callback(self._questions.discard)
            return
        else:
            exchange.stream.reset()
        exchange.send(b"")

    def _state_received(self, state: State) -> None:
        """Record the other end's state. End a new link if the owner does not adopt it."""
        if self.peer and self.peer.replica != state.replica:
            raise ProtocolError("it changed its name")
        if self.peer is None and not self._owner.adopt(self, state.replica):
            self.end()
        else:
            self.peer = state
            self.notify()
            self._owner.link_changed()

    async def _answer(self, exchange: Exchange, question: bytes) -> None:
        try:
            async with asyncio.timeout(QUESTION_TIMEOUT):
                exchange.send(await self._owner.on_question(question))
        except Exception as error:
            log.warning("Cannot answer the other end's question: %s", cause(error))
            exchange.stream.reset()


def _silent(seconds: float) -> LinkError:
    """Return the LinkError for another end that has been silent for `seconds`."""
    return LinkError(Failure.SILENT, f"the other end has been silent for {seconds:.0f} s.")


def _broken(why: str) -> LinkError:
    """Return the LinkError for a link that this end has ended because of `why`."""
    return LinkError(Failure.UNREACHABLE, f"the link was ended: {why}.")
