"""Admits or refuses each new stream, and counts the memory that open streams hold."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import h11

import tunnel
from vk.kubelet.connection import Connection
from vk.kubelet.routes import PodCall, Refusal

REFUSE_ABOVE = 0.5  # The share of the budget past which new streams may be refused.
ORDINARY_HEAD = 4096  # A URL and headers up to this size do not count towards the budget.
HEAD_COPIES = 8  # A long command line stays in memory in each of its parsed and encoded forms.


@dataclass(eq=False)
class OpenStream:
    """An admitted stream's entry in the budget."""

    call: PodCall
    head_cost: int
    client: Connection
    provider: Connection | None = None

    def measure(self) -> int:
        """Return the bytes that the stream holds: its request's head, and both ends' buffers."""
        return self.head_cost + self.client.held() + (self.provider.held() if self.provider else 0)

    def evict(self) -> None:
        """Abort the stream's connections to the client and the provider, to free their memory."""
        self.client.transport.abort()
        if self.provider:
            self.provider.transport.abort()


def is_alike(one: PodCall, other: PodCall) -> bool:
    """Whether both calls are in one namespace, and both or neither take input.

    A stalled stream counts only against calls like it, so that stalled uploads do not keep out logs
    or the streams of another namespace.
    """
    return one.namespace == other.namespace and one.takes_input == other.takes_input


class Admission:
    def __init__(self, limit: int, budget: tunnel.Budget) -> None:
        self._limit = limit
        self._budget = budget
        self._streams: set[OpenStream] = set()

    @contextlib.contextmanager
    def admit(
        self, call: PodCall, request: h11.Request, client: Connection
    ) -> Iterator[OpenStream]:
        """Count the stream against the stream limit and the memory budget until the block ends.

        Raises Refusal (429) at the stream limit, or if memory is short and similar streams stall.
        """
        head = len(request.target) + sum(len(name) + len(value) for name, value in request.headers)
        stream = OpenStream(call, HEAD_COPIES * max(head - ORDINARY_HEAD, 0), client)
        self._check_limits(call)
        self._streams.add(stream)
        self._budget.add(stream)
        try:
            self._budget.update(stream, stream.head_cost)
            yield stream
        finally:
            self._budget.remove(stream)
            self._streams.remove(stream)

    def _check_limits(self, call: PodCall) -> None:
        """Raise a 429 at the stream limit, or if memory is short and similar streams stall."""
        if len(self._streams) >= self._limit:
            raise Refusal(429, f"this node is serving its limit of {self._limit} streams")
        budget = self._budget
        if budget.used <= budget.size * REFUSE_ABOVE:
            return
        stalled = sum(budget.is_stalled(t) and is_alike(t.call, call) for t in self._streams)
        if stalled:
            raise Refusal(
                429,
                f"this node is short of memory for streams, and {stalled} like this one in the "
                f"namespace {call.namespace} are stalled on data that nobody reads. "
                "End those, or try again later",
            )
