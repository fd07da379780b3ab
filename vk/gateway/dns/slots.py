"""A bound on what waits, in all and for each source address."""

import collections
import contextlib
from collections.abc import Iterator

from prometheus_client import Counter, Gauge

TAKEN = Gauge("vk_gateway_dns_in_progress", "Waiting queries and open connections.", ["kind"])
SHED = Counter("vk_gateway_dns_shed_total", "Queries and connections over a limit.", ["kind"])


class Full(Exception):
    """No slot is left for this source."""


class Slots:
    def __init__(self, kind: str, total: int, each: int) -> None:
        self._total, self._each = total, each
        self._taken = 0
        self._by_source: collections.Counter[str] = collections.Counter()
        self._gauge, self._shed = TAKEN.labels(kind), SHED.labels(kind)

    @contextlib.contextmanager
    def take(self, source: str) -> Iterator[None]:
        """Hold a slot for the block. Raises Full."""
        if self._taken >= self._total or self._by_source[source] >= self._each:
            self._shed.inc()
            raise Full
        self._count(source, 1)
        try:
            yield
        finally:
            self._count(source, -1)

    def _count(self, source: str, change: int) -> None:
        self._taken += change
        self._gauge.inc(change)
        self._by_source[source] += change
        if not self._by_source[source]:
            del self._by_source[source]
