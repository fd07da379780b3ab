"""Ports for tests that must name one before anything listens on it."""

import itertools
import os
import socket
from contextlib import suppress
from socket import SOCK_DGRAM

# Below the ephemeral range, so no outgoing connection and no bind to port 0 takes one meanwhile.
FIRST, SHARES, SHARE = 12000, 18, 1000
# Each worker goes through a share of its own. Its start varies, for runs side by side.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_offsets = itertools.count(int.from_bytes(os.urandom(2)))


def free_port():
    """One that is free for TCP and UDP on every IPv4 address of this thread's network."""
    for offset in itertools.islice(_offsets, SHARE):
        address = "", FIRST + _worker % SHARES * SHARE + offset % SHARE
        with suppress(OSError), socket.socket() as tcp, socket.socket(type=SOCK_DGRAM) as udp:
            tcp.bind(address)
            udp.bind(address)
            return address[1]
    raise OSError("Every port of this worker's share is taken.")
