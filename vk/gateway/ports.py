"""Assigns the gateway's ports to endpoints in the other cluster. Pure functions.

Every replica listens on every port of the table, which is kept in a ConfigMap.
"""

import itertools
from collections import Counter, deque
from collections.abc import Collection, Iterable, Iterator

import msgspec

from vk.gateway.directory import Target
from vk.peering.network import GATEWAY_PORTS

PORTS = GATEWAY_PORTS
# A kube-proxy or an Ingress controller that lags may still send traffic to a released port.
QUARANTINE = 600
# A namespace may hold this many ports, in use or in quarantine, for each that is still free. So one
# alone gets about 9,100, and a second that is as greedy still leaves 1,000 to the others.
HELD_PER_FREE = 2.5


class PortTable(msgspec.Struct, frozen=True, rename="camel"):
    ports: dict[str, int] = {}  # By target.
    unused_since: dict[str, int] = {}  # By port, in Unix time.
    last: int = 0  # The search for a free port goes on from here, so reuse comes late.

    def listeners(self) -> dict[tuple[str, int], str]:
        """Return the target of each protocol and port."""
        return {(Target.parse(name).protocol, port): name for name, port in self.ports.items()}


def _namespace(target: str) -> str:
    return target.partition("/")[0]


def allocate(
    table: PortTable, wanted: Collection[str], in_slices: Collection[tuple[str, int]], now: int
) -> PortTable:
    """Return a table with a port for each wanted target, within its namespace's share.

    A port that has been unused for QUARANTINE seconds is released. `in_slices` has the ports that
    the gateway's slices still list, each with the consumer's namespace that could have forged that
    slice, or with "" if none could.
    """
    unused_since = {
        str(port): table.unused_since.get(str(port), now)
        for name, port in table.ports.items()
        if name not in wanted
        if ("", port) not in in_slices and (_namespace(name), port) not in in_slices
    }
    released = {port for port, since in unused_since.items() if now - since >= QUARANTINE}
    ports = {name: port for name, port in table.ports.items() if str(port) not in released}
    taken, listed, last = set(ports.values()), {port for _, port in in_slices}, table.last
    start = PORTS.index(last) + 1 if last in PORTS else 0
    unused = (port for port in itertools.chain(PORTS[start:], PORTS[:start]) if port not in taken)
    # After the loss of the table, slices list ports that it does not have. Those go last.
    new = [name for name in wanted if name not in ports]
    free = deque(sorted(unused, key=listed.__contains__) if new else ())
    held = Counter(map(_namespace, ports))
    for name in _in_turns(new):
        if held[_namespace(name)] < HELD_PER_FREE * len(free):
            held[_namespace(name)] += 1
            ports[name] = last = free.popleft()
    return PortTable(ports, {k: v for k, v in unused_since.items() if k not in released}, last)


def _in_turns(targets: Iterable[str]) -> Iterator[str]:
    """Order the targets round-robin by namespace."""
    groups = [list(group) for _, group in itertools.groupby(sorted(targets), _namespace)]
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*groups)))
