"""Admits or refuses a listener's clients, and holds those whose address is not known yet."""

import logging
import time
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

from vk.link.relay import refusal
from vk.link.relay.refusal import Refused
from vk.runtime.fairness import Usage

log = logging.getLogger(__name__)

# A new pod may connect some seconds before its address is reported. If it ends at once, its kubelet
# first takes its sandbox down.
ADMISSION_TIMEOUT = 10.0
# Waiting clients have no known namespace, and an attacker may have many addresses. So a new client
# always gets a place, and the oldest client of the address that has the most is refused.
MAX_WAITING = 512
MAX_WAITING_PER_SOURCE = 64

Admit = Callable[[str, str], str | None]
Target = TypeVar("Target")  # What a client asks for.
Client = TypeVar("Client", contravariant=True)  # What it is known as, once it is admitted.


class PendingClient(Protocol[Client]):
    """A TCP connection, or a UDP flow's first datagrams, waiting to be admitted."""

    def admitted(self, client: Client, /) -> None:
        """Open a stream for the client. Raises Refused if the relay cannot take it."""

    def refused(self) -> None:
        """Close the client's connection, or drop its datagrams."""


class Admission(Generic[Target, Client]):
    def __init__(self, admit: Callable[[str, Target], Client | None]) -> None:
        self._admit = admit
        # Each with its source, its target and its deadline.
        self._waiting: dict[PendingClient[Client], tuple[str, Target, float]] = {}
        self._sources: Usage[PendingClient[Client]] = Usage()

    def consider(self, pending: PendingClient[Client], source: str, target: Target) -> None:
        """Admit or refuse the client, now or in a later `ask_again`."""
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
        """Retry every waiting client, and refuse those that are unknown past their deadline."""
        for pending, (source, target, deadline) in list(self._waiting.items()):
            if not self._decide(pending, source, target):
                if now < deadline:
                    continue
                _refuse(pending, refusal.UNKNOWN_CLIENT)
            del self._waiting[pending]
            self._sources.release(pending)

    def close(self) -> None:
        """Refuse every client that is still waiting."""
        for pending in self._waiting:
            pending.refused()
            self._sources.release(pending)
        self._waiting.clear()

    def _decide(self, pending: PendingClient[Client], source: str, target: Target) -> bool:
        """Admit or refuse the client and return True, or return False if it is not known yet."""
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


def _refuse(pending: PendingClient[Client], reason: str) -> None:
    refusal.count(reason)
    pending.refused()
