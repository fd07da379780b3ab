"""Moving the calling thread between network namespaces.

Sockets stay in the namespace they were made in; threads and processes start in their maker's.
"""

import ctypes
import os
from contextlib import contextmanager
from functools import cache

CLONE_NEWNET = 0x40000000
CURRENT = "/proc/thread-self/ns/net"
OUTSIDE_VARIABLE = "VK_LAB_OUTSIDE"


@cache
def _host():
    return os.environ.get(OUTSIDE_VARIABLE) or f"/proc/self/fd/{os.open(CURRENT, os.O_RDONLY)}"


def _setns(file):
    # os.setns needs Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(file.fileno(), CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {file.name}")


@contextmanager
def inside(path):
    """Be in the namespace at `path` for the length of the block. None stays put."""
    if path is None or os.path.samefile(path, CURRENT):
        yield
        return
    _host()  # Remember the way back before leaving for the first time.
    with open(CURRENT) as previous:
        with open(path) as wanted:
            _setns(wanted)
        try:
            yield
        finally:
            _setns(previous)


def outside():
    """Be on the host's network, where packages can be fetched."""
    return inside(_host() if os.path.exists(CURRENT) else None)
