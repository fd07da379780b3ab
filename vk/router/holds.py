"""Holds the first packet of each connection until the gateway has said whether it may be made.

So a client of a closed port, or one that a NetworkPolicy keeps out, completes no handshake.
"""

import time
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from vk.peering.ranges import block_of, moved
from vk.router.protocol import Answer, Attempt, NodeClients
from vk.router.queue import MAX_HELD, Queue
from vk.router.rules import Layout, Marks
from vk.runtime.fairness import Usage

MAX_REMEMBERED = 16_384  # About 4 MiB.
MAX_STRANGERS = 4_096
# A kubelet reports a new pod's address a second or two after its container starts.
UNKNOWN_WAIT = 3.0


class _Unknown(NamedTuple):
    """The packets of a source that may be one of the peering's pods, which is just starting."""

    deadline: float
    packets: list[tuple[bytes, Attempt]]


class Holds:
    """`ask` sends an attempt to the gateway, and returns False if there is none to ask.

    A stranger is any source but the peering's pods. Its packets to a translated block pass
    unchanged, and wait only the first time, and only while one of those pods is starting.
    """

    def __init__(self, queue: Queue, ask: Callable[[Attempt], bool]) -> None:
        self.layout = Layout({}, {})
        self._queue = queue
        self._marks = Marks.of_queue(queue.number)
        self._ask = ask
        self._clients = NodeClients()
        self._strangers: dict[str, None] = {}  # The most recent is last.
        self._unknown: dict[str, _Unknown] = {}
        self._waiting: dict[Attempt, list[bytes]] = {}  # For the gateway's answer.
        self._held: Usage[bytes] = Usage()
        self._allowed: dict[Attempt, float] = {}  # Until when.

    def take(self) -> None:
        """Read the packets of one message, and release or hold each."""
        for packet, attempt in self._queue.read():
            if not attempt:
                self._queue.release(packet, None)
            elif seen := self.layout.captured.get(block_of(attempt.address)):
                self._consider(packet, replace(attempt, address=moved(attempt.address, seen)))
            elif attempt.source in self._clients.addresses:
                self._consider(packet, attempt)
            elif self._clients.starting and attempt.source not in self._strangers:
                self._hold_unknown(packet, attempt)
            else:
                self._pass_stranger(packet, attempt.source)

    def set_clients(self, clients: NodeClients) -> None:
        """Serve these pods from now on, and take up the packets that waited for them."""
        self._clients = clients
        for address in clients.addresses:
            self._strangers.pop(address, None)
        self.settle_unknown()

    def settle_unknown(self) -> None:
        """Take up or pass the packets of each unknown source that need wait no longer."""
        for source, (deadline, packets) in list(self._unknown.items()):
            is_client = source in self._clients.addresses
            if is_client or not self._clients.starting or time.monotonic() > deadline:
                del self._unknown[source]
                for packet, attempt in packets:
                    self._held.release(packet)
                    if is_client:
                        self._consider(packet, attempt)
                    else:
                        self._pass_stranger(packet, source)

    def answered(self, answer: Answer) -> None:
        """Release the packets that wait for this answer, and remember it while it is valid."""
        attempt = answer.attempt
        if answer.allowed and answer.valid_for:
            self._allowed.pop(attempt, None)
            self._allowed[attempt] = time.monotonic() + answer.valid_for
            if len(self._allowed) > MAX_REMEMBERED:
                del self._allowed[next(iter(self._allowed))]
        for packet in self._waiting.pop(attempt, ()):
            self._held.release(packet)
            self._release(packet, attempt, allowed=answer.allowed)

    def forget(self, attempt: Attempt) -> None:
        """Ask about this attempt again next time, as its connection has failed."""
        self._allowed.pop(attempt, None)

    def gateway_changed(self) -> None:
        """Forget every answer, and ask again about the packets that wait."""
        self._allowed.clear()
        for attempt in list(self._waiting):
            if not self._ask(attempt):
                self.answered(Answer(attempt, allowed=False))

    def _consider(self, packet: bytes, attempt: Attempt) -> None:
        """Release a packet by an earlier answer, or else hold it until the gateway answers."""
        if time.monotonic() < self._allowed.get(attempt, 0.0):
            self._release(packet, attempt, allowed=True)
        elif self._has_room(attempt.source) and (attempt in self._waiting or self._ask(attempt)):
            self._waiting.setdefault(attempt, []).append(packet)
            self._held.hold(packet, (attempt.source,))
        else:
            self._release(packet, attempt, allowed=False)

    def _hold_unknown(self, packet: bytes, attempt: Attempt) -> None:
        if not self._has_room(attempt.source):
            self._queue.release(packet, None)
            return
        new = _Unknown(time.monotonic() + UNKNOWN_WAIT, [])
        self._unknown.setdefault(attempt.source, new).packets.append((packet, attempt))
        self._held.hold(packet, (attempt.source,))

    def _has_room(self, source: str) -> bool:
        return self._held.available((source,), MAX_HELD) > 0

    def _pass_stranger(self, packet: bytes, source: str) -> None:
        """Let a packet go on unchanged, and remember that its source need never wait."""
        self._queue.release(packet, None)
        self._strangers.pop(source, None)
        self._strangers[source] = None
        if len(self._strangers) > MAX_STRANGERS:
            del self._strangers[next(iter(self._strangers))]

    def _release(self, packet: bytes, attempt: Attempt, *, allowed: bool) -> None:
        """Let a packet go on, with the mark that has the rules carry it or refuse it."""
        target = self.layout.translated.get(block_of(attempt.address))
        to_itself = target and moved(attempt.address, target) == attempt.source
        mark = self._marks.hairpin if to_itself else self._marks.allow
        self._queue.release(packet, mark if allowed else self._marks.refuse)
