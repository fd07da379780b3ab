"""Which port of the gateways stands for which endpoint in the other cluster. Pure functions.

Every replica listens on every port of the table, which is kept in a ConfigMap.
"""

import itertools
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field

from vk.gateway.directory import Target

PORTS = range(20000, 32768)  # Below the ports of outgoing connections.
# A kube-proxy or an Ingress controller that lags may still send traffic to a released port.
QUARANTINE = 600
# By one namespace, in use or in quarantine. Otherwise replacing its pods could use up every port.
MAX_HELD = 9000


@dataclass(frozen=True)
class PortTable:
    ports: dict[str, int] = field(default_factory=dict)  # By target.
    unused_since: dict[str, int] = field(default_factory=dict)  # By target, in Unix time.
    last: int = 0  # The search for a free port goes on from here, so reuse comes late.

    def listeners(self) -> dict[tuple[str, int], str]:
        return {(Target.parse(name).protocol, port): name for name, port in self.ports.items()}


def _namespace(target: str) -> str:
    return target.partition("/")[0]


def allocate(
    table: PortTable, wanted: Collection[str], in_slices: Collection[int], now: int
) -> PortTable:
    """Give each wanted target a port, as far as there are any, and release unused ones."""
    unused_since = {
        name: table.unused_since.get(name, now)
        for name, port in table.ports.items()
        if name not in wanted and port not in in_slices
    }
    released = {name for name, since in unused_since.items() if now - since >= QUARANTINE}
    ports = {name: port for name, port in table.ports.items() if name not in released}
    taken, last = {*ports.values(), *in_slices}, table.last
    start = PORTS.index(last) + 1 if last in PORTS else 0
    free = (port for port in itertools.chain(PORTS[start:], PORTS[:start]) if port not in taken)
    held, new = Counter(map(_namespace, ports)), []
    for name in sorted(name for name in wanted if name not in ports):
        held[_namespace(name)] += 1
        if held[_namespace(name)] <= MAX_HELD:
            new.append(name)
    for name, last in zip(new, free, strict=False):
        ports[name] = last
    return PortTable(ports, {k: v for k, v in unused_since.items() if k not in released}, last)
