"""Who may use a listener, and the clients that wait until that is known."""

import logging
import time
from collections.abc import Callable
from typing import Protocol

from vk.gateway.fairness import Usage
from vk.gateway.relay import refusal
from vk.gateway.relay.refusal import Refused

log = logging.getLogger(__name__)

PATIENCE = 5.0  # A new pod may connect some seconds before its address is reported.
# Such clients have no known namespace, and strangers may have many addresses. So a newcomer always
# gets a place, and the address that has the most loses its oldest.
MAX_WAITING = 512
MAX_WAITING_PER_SOURCE = 64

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
        self._sources: Usage[Arrival] = Usage()

    def consider(self, arrival: Arrival, source: str, target: str) -> None:
        """Admit or refuse `arrival`, now or in a later `ask_again`."""
        if self._decide(arrival, source, target):
            return
        if self._sources.held_by((source,)) >= MAX_WAITING_PER_SOURCE:
            _refuse(arrival, refusal.TOO_MANY_WAITING)
            return
        self._waiting[arrival] = source, target, time.monotonic() + PATIENCE
        self._sources.hold(arrival, (source,))
        if len(self._waiting) > MAX_WAITING:
            del self._waiting[displaced := self._sources.pop_heaviest()]
            _refuse(displaced, refusal.TOO_MANY_WAITING)

    def ask_again(self, now: float) -> None:
        for arrival, (source, target, deadline) in list(self._waiting.items()):
            if not self._decide(arrival, source, target):
                if now < deadline:
                    continue
                _refuse(arrival, refusal.UNKNOWN_CLIENT)
            del self._waiting[arrival]
            self._sources.release(arrival)

    def close(self) -> None:
        for arrival in self._waiting:
            arrival.refused()
            self._sources.release(arrival)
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
