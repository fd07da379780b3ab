"""Who may use a listener, and the clients that wait until that is known."""

import logging
import time
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from vk.gateway.relay import refusal
from vk.gateway.relay.refusal import Refused

log = logging.getLogger(__name__)

PATIENCE = 5.0  # A new pod may connect some seconds before its address is reported.
MAX_WAITING = 512
MAX_WAITING_PER_SOURCE = 64  # So that one stranger cannot take every place.

Admit = Callable[[str, str], str | None]


class Arrival(Protocol):
    """A connection, or a flow's first datagrams."""

    def admitted(self, client: str) -> None:
        """Raises Refused."""

    def refused(self) -> None: ...


class Admission:
    def __init__(self, admit: Admit) -> None:
        self._admit = admit
        self._waiting: dict[Arrival, tuple[str, str, float]] = {}  # Source, target, deadline.
        self._sources: Counter[str] = Counter()

    def consider(self, arrival: Arrival, source: str, target: str) -> None:
        """Admit or refuse `arrival`, now or in a later `ask_again`."""
        if self._decide(arrival, source, target):
            return
        if len(self._waiting) >= MAX_WAITING or self._sources[source] >= MAX_WAITING_PER_SOURCE:
            _refuse(arrival, refusal.TOO_MANY_WAITING)
        else:
            self._waiting[arrival] = source, target, time.monotonic() + PATIENCE
            self._sources[source] += 1

    def ask_again(self, now: float) -> None:
        for arrival, (source, target, deadline) in list(self._waiting.items()):
            if not self._decide(arrival, source, target):
                if now < deadline:
                    continue
                _refuse(arrival, refusal.UNKNOWN_CLIENT)
            del self._waiting[arrival]
        self._sources = Counter(source for source, _, _ in self._waiting.values())

    def close(self) -> None:
        for arrival in self._waiting:
            arrival.refused()
        self._waiting.clear()

    def _decide(self, arrival: Arrival, source: str, target: str) -> bool:
        try:
            if (client := self._admit(source, target)) is None:
                return False
            arrival.admitted(client)
        except Refused as error:
            _refuse(arrival, error.reason)
        except Exception:
            log.exception("Cannot decide whether %s may reach %s.", source, target)
            _refuse(arrival, refusal.INTERNAL_ERROR)
        return True


def _refuse(arrival: Arrival, reason: str) -> None:
    refusal.count(reason)
    arrival.refused()
