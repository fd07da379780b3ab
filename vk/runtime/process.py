"""The settings of a long-running vk process: its signals, its open files and its allocator."""

import asyncio
import contextlib
import ctypes
import gc
import resource
import signal

OPEN_FILES = 65536  # Each stream takes three descriptors, and the default limit is often 1,024.
# By default glibc returns each stream buffer to the kernel, and faults it in again for the next.
# It also gives each thread a heap of its own, although Python's threads only take turns.
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8
MALLOC_OPTIONS = {M_TRIM_THRESHOLD: 32 << 20, M_MMAP_THRESHOLD: 4 << 20, M_ARENA_MAX: 1}
# Python looks for cycles after 700 new objects, which decoding a few pods exceeds.
GC_THRESHOLDS = (7000, 5, 2)


def stop_signal() -> asyncio.Event:
    """Return an event that SIGTERM or Ctrl-C sets."""
    stop = asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        asyncio.get_running_loop().add_signal_handler(number, stop.set)
    return stop


def allow_many_files() -> int:
    """Raise the limit on open files as near to OPEN_FILES as allowed, and return the new limit."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def tune_allocator() -> None:
    """Set the garbage collector and glibc's malloc to spend less time on short-lived memory."""
    gc.freeze()  # What the imports made stays, so the collector need never walk it.
    gc.set_threshold(*GC_THRESHOLDS)
    with contextlib.suppress(AttributeError):  # Not glibc.
        for option, value in MALLOC_OPTIONS.items():
            ctypes.CDLL(None).mallopt(option, value)
