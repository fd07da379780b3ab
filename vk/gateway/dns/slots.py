"""Limits the DNS queries and connections in progress, and shares them among namespaces and pods."""

import asyncio
import contextlib
from collections.abc import Iterator
from typing import Any

from prometheus_client import Counter, Gauge

from vk.runtime.fairness import Tenant, Usage

TAKEN = Gauge("vk_gateway_dns_in_progress", "Waiting queries and open connections.", ["kind"])
SHED = Counter("vk_gateway_dns_shed_total", "Queries and connections over a limit.", ["kind"])


class Full(Exception):
    """No slot is left for this source."""


class Slots:
    """Slots for known pods. Each pod gets its share of `total`, and at most `each`."""

    def __init__(self, kind: str, total: int, each: int) -> None:
        self._total, self._each = total, each
        self._taken: Usage[asyncio.Task[Any]] = Usage()
        self._gauge, self._shed = TAKEN.labels(kind), SHED.labels(kind)

    def check(self, source: str, namespace: str = "") -> None:
        """Raise Full if `take` would."""
        tenant = namespace, source
        if self._taken.held_by(tenant) >= self._each or not self._has_free_slot(tenant):
            self._shed.inc()
            raise Full

    @contextlib.contextmanager
    def take(self, source: str, namespace: str = "") -> Iterator[None]:
        """Hold a slot during the `with` block. Raises Full if the source has no slot left.

        A task may hold only one slot of each kind.
        """
        self.check(source, namespace)
        task = asyncio.current_task()
        assert task
        self._taken.hold(task, (namespace, source))
        if len(self._taken) > self._total:
            self._shed.inc()
            self._taken.pop_heaviest().cancel()
        self._gauge.set(len(self._taken))
        try:
            yield
        finally:
            self._taken.release(task)
            self._gauge.set(len(self._taken))

    def _has_free_slot(self, tenant: Tenant) -> bool:
        return self._taken.available(tenant, self._total) > 0


class UnknownSourceSlots(Slots):
    """Slots for addresses of no known pod, of which an attacker may have many.

    Only `each` refuses a source. Over `total`, the oldest task of the address that has the most is
    cancelled.
    """

    def _has_free_slot(self, tenant: Tenant) -> bool:
        """Always True: when the slots are full, `take` cancels a task of the heaviest source."""
        return True
