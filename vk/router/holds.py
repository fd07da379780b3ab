"""Holds the first packet of each connection until the gateway has said whether it may be made.

So a client of a closed port, or one that a NetworkPolicy keeps out, completes no handshake.
"""

import time
from collections.abc import Callable

from msgspec.structs import replace

from vk.peering.ranges import block_of, moved
from vk.router.protocol import Answer, Attempt, Verdict
from vk.router.queue import MAX_HELD, Queue
from vk.router.rules import Layout, Marks
from vk.runtime.fairness import Usage

MAX_REMEMBERED = 16_384  # About 4 MiB.


class Holds:
    """`ask` sends an attempt to the gateway, and returns False if there is none to ask."""

    def __init__(self, queue: Queue, ask: Callable[[Attempt], bool]) -> None:
        self.layout = Layout({}, {})
        self._queue = queue
        self._marks = Marks.of_queue(queue.number)
        self._ask = ask
        self._waiting: dict[Attempt, list[tuple[bytes, bool]]] = {}  # Packets, and if captured.
        self._held: Usage[bytes] = Usage()
        # By attempt, or for IGNORE by client: each verdict, and until when it holds.
        self._remembered: dict[Attempt | str, tuple[Verdict, float]] = {}

    def take(self) -> None:
        """Read the packets of one message, and release each or ask about it."""
        for packet, attempt in self._queue.read():
            if not attempt:
                self._queue.release(packet, None)
                continue
            if seen := self.layout.captured.get(block_of(attempt.address)):
                attempt = replace(attempt, address=moved(attempt.address, seen))
            self._consider(packet, attempt, is_captured=bool(seen))

    def answered(self, answer: Answer) -> None:
        """Release the packets that wait for this answer, and remember it while it is valid."""
        attempt, verdict = answer.attempt, answer.verdict
        if answer.valid_for:
            key = attempt.source if verdict is Verdict.IGNORE else attempt
            self._remembered.pop(key, None)
            self._remembered[key] = verdict, time.monotonic() + answer.valid_for
            if len(self._remembered) > MAX_REMEMBERED:
                del self._remembered[next(iter(self._remembered))]
        for packet, is_captured in self._waiting.pop(attempt, ()):
            self._held.release(packet)
            self._release(packet, attempt, verdict, is_captured=is_captured)

    def forget(self, attempt: Attempt) -> None:
        """Ask about this attempt again next time, as its connection has failed."""
        self._remembered.pop(attempt, None)

    def gateway_changed(self) -> None:
        """Forget every answer, and ask again about the packets that wait."""
        self._remembered.clear()
        for attempt in list(self._waiting):
            if not self._ask(attempt):
                self.answered(Answer(attempt, Verdict.IGNORE))

    def _consider(self, packet: bytes, attempt: Attempt, *, is_captured: bool) -> None:
        """Release a packet by an earlier answer, or else hold it until the gateway answers."""
        for key in (attempt, attempt.source):
            if (known := self._remembered.get(key)) and time.monotonic() < known[1]:
                self._release(packet, attempt, known[0], is_captured=is_captured)
                return
        client = (attempt.source,)
        if self._held.available(client, MAX_HELD) <= 0:
            self._queue.release(packet, None)  # As when the whole queue is full.
        elif attempt in self._waiting or self._ask(attempt):
            self._waiting.setdefault(attempt, []).append((packet, is_captured))
            self._held.hold(packet, client)
        else:
            self._release(packet, attempt, Verdict.IGNORE, is_captured=is_captured)

    def _release(
        self, packet: bytes, attempt: Attempt, verdict: Verdict, *, is_captured: bool
    ) -> None:
        """Let a packet go on, with the mark that has the rules carry out the verdict."""
        mark: int | None = self._marks.refuse
        if verdict is Verdict.ALLOW:
            target = self.layout.translated.get(block_of(attempt.address))
            to_itself = target and moved(attempt.address, target) == attempt.source
            mark = self._marks.hairpin if to_itself else self._marks.allow
        elif verdict is Verdict.IGNORE and not is_captured:
            mark = None
        self._queue.release(packet, mark)
