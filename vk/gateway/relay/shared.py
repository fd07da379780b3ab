"""What all of a relay's connections and flows have in common."""

from collections.abc import Callable
from typing import Protocol

from vk.gateway.link.yamux import TURN
from vk.gateway.relay.budget import Budget
from vk.gateway.relay.poller import Poller


class Carried(Protocol):
    def abort(self) -> None: ...


class Shared:
    def __init__(self) -> None:
        self.poller = Poller()
        self.budget = Budget()
        self.buffer = memoryview(bytearray(TURN))  # Every read goes here first.
        self.connections: set[Carried] = set()
        self.flows: dict[Carried, float] = {}  # With the time of the last datagram.
        # Connections being made: until when, and what to do then.
        self.deadlines: dict[Carried, tuple[float, Callable[[], None]]] = {}
