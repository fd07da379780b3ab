"""The state that all of a relay's connections and flows share."""

from collections.abc import Callable
from typing import Protocol

from vk.link.relay.budget import Budget
from vk.link.relay.limits import Limits
from vk.link.yamux import TURN
from vk.runtime.fairness import Usage
from vk.runtime.poller import Poller


class Abortable(Protocol):
    def abort(self) -> None: ...


class Shared:
    def __init__(self, limits: Limits, *, finish_after_reset: bool = False) -> None:
        self.limits = limits
        self.finish_after_reset = finish_after_reset
        # Called with the target of each connection that the other side resets without accepting it.
        self.not_accepted: Callable[[str], None] = lambda target: None
        self.poller = Poller()
        self.budget = Budget()
        self.buffer = memoryview(bytearray(TURN))  # Every read goes here first.
        self.connections: Usage[Abortable] = Usage()
        self.flows: Usage[Abortable] = Usage()
        self.last_datagram: dict[Abortable, float] = {}  # When each flow was last used.
        # For each connect in progress: its deadline, and what to call when that passes.
        self.deadlines: dict[Abortable, tuple[float, Callable[[], None]]] = {}
