"""How many sockets of each kind a relay may have. Pure functions."""

from typing import NamedTuple

# Both directions together. An idle one costs about 1 KiB here and 4 KiB in the kernel.
MAX_CONNECTIONS = 10_000
MAX_FLOWS = 4_096
# For all else: 512 clients that wait, 1,100 sockets of DNS, 400 of handshakes, and the watches.
RESERVED_DESCRIPTORS = 2_500
LISTENERS_PART = 0.75  # Of the other descriptors, so that listeners leave some for connections.


class Limits(NamedTuple):
    listeners: int
    connections: int
    flows: int


def within(descriptors: int, listeners: int) -> Limits:
    """The limits for a process that may open `descriptors` files, and wants that many listeners.

    Shares of a limit that the process cannot reach would protect nobody.
    """
    usable = descriptors - min(RESERVED_DESCRIPTORS, descriptors // 2)
    most_listeners = int(usable * LISTENERS_PART)
    scale = min(1.0, (usable - min(listeners, most_listeners)) / (MAX_CONNECTIONS + MAX_FLOWS))
    return Limits(most_listeners, int(MAX_CONNECTIONS * scale), int(MAX_FLOWS * scale))
