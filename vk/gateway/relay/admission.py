"""Who may use a listener, and the clients that wait until that is known."""

import logging
import time
from collections.abc import Callable
from typing import Protocol

from vk.gateway.fairness import Usage
from vk.gateway.relay import refusal
from vk.gateway.relay.refusal import Refused

log = logging.getLogger(__name__)

ADMISSION_TIMEOUT = 5.0  # A new pod may connect some seconds before its address is reported.
# Such clients have no known namespace, and strangers may have many addresses. So a newcomer always
# gets a place, and the address that has the most loses its oldest.
MAX_WAITING = 512
MAX_WAITING_PER_SOURCE = 64

Admit = Callable[[str, str], str | None]


class PendingClient(Protocol):
    """A connection, or a flow's first datagrams."""

    def admitted(self, client: str) -> None:
        """Raises Refused."""

    def refused(self) -> None: ...


class Admission:
    def __init__(self, admit: Admit) -> None:
        self._admit = admit
        self._waiting: dict[PendingClient, tuple[str, str, float]] = {}  # Source, target, deadline.
        self._sources: Usage[PendingClient] = Usage()

    def consider(self, pending: PendingClient, source: str, target: str) -> None:
        """Admit or refuse `arrival`, now or in a later `ask_again`."""
        if self._decide(pending, source, target):
            return
        if self._sources.held_by((source,)) >= MAX_WAITING_PER_SOURCE:
            _refuse(pending, refusal.TOO_MANY_WAITING)
            return
        self._waiting[pending] = source, target, time.monotonic() + ADMISSION_TIMEOUT
        self._sources.hold(pending, (source,))
        if len(self._waiting) > MAX_WAITING:
            del self._waiting[displaced := self._sources.pop_heaviest()]
            _refuse(displaced, refusal.TOO_MANY_WAITING)

    def ask_again(self, now: float) -> None:
        for pending, (source, target, deadline) in list(self._waiting.items()):
            if not self._decide(pending, source, target):
                if now < deadline:
                    continue
                _refuse(pending, refusal.UNKNOWN_CLIENT)
            del self._waiting[pending]
            self._sources.release(pending)

    def close(self) -> None:
        for pending in self._waiting:
            pending.refused()
            self._sources.release(pending)
        self._waiting.clear()

    def _decide(self, pending: PendingClient, source: str, target: str) -> bool:
        try:
            if (client := self._admit(source, target)) is None:
                return False
            pending.admitted(client)
        except Refused as error:
            _refuse(pending, error.reason)
        except Exception:
            log.exception("Cannot decide whether %s may reach %s.", source, target)
            _refuse(pending, refusal.INTERNAL_ERROR)
        return True


def _refuse(pending: PendingClient, reason: str) -> None:
    refusal.count(reason)
    pending.refused()
