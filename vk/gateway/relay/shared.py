"""What all of a relay's connections and flows have in common."""

from collections.abc import Callable
from typing import Protocol

from vk.gateway.fairness import Usage
from vk.gateway.link.yamux import TURN
from vk.gateway.relay.budget import Budget
from vk.gateway.relay.limits import Limits
from vk.gateway.relay.poller import Poller


class Abortable(Protocol):
    def abort(self) -> None: ...


class Shared:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.poller = Poller()
        self.budget = Budget()
        self.buffer = memoryview(bytearray(TURN))  # Every read goes here first.
        self.connections: Usage[Abortable] = Usage()
        self.flows: Usage[Abortable] = Usage()
        self.last_datagram: dict[Abortable, float] = {}  # Its time, for each flow.
        # Connections being made: until when, and what to do then.
        self.deadlines: dict[Abortable, tuple[float, Callable[[], None]]] = {}
