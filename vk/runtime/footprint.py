"""Makes a process start sooner, and keeps its memory small while it mostly waits on watches."""

import asyncio
import asyncio.sslproto
import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

TLS_BUFFER = 16 << 10  # One TLS record. asyncio gives each connection 256 KiB.
TRIM_INTERVAL = 5.0
COLLECT_INTERVAL = 20.0  # A full collection holds up the event loop for a moment.
# Libraries load these if they can. An API server compresses only with gzip.
_CODECS = ("bz2", "lzma", "compression.zstd")


@contextlib.contextmanager
def quick_imports() -> Iterator[None]:
    """Make a daemon's imports quicker and smaller.

    They make many objects for the collector and little garbage, so it is off meanwhile.
    """
    gc.disable()
    hidden = [name for name in _CODECS if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        gc.freeze()
        gc.enable()


def shrink_tls_buffers() -> None:
    asyncio.sslproto.SSLProtocol.max_size = TLS_BUFFER


async def return_free_memory() -> None:
    """Have glibc give back what a large list has left free, until cancelled."""
    with contextlib.suppress(AttributeError):  # Not glibc.
        trim = ctypes.CDLL(None).malloc_trim
        while True:
            await asyncio.sleep(TRIM_INTERVAL)
            trim(0)


async def collect_garbage() -> None:
    """Collect garbage regularly, until cancelled.

    Closed watches leave reference cycles, and Python looks for those only while it allocates.
    """
    while True:
        await asyncio.sleep(COLLECT_INTERVAL)
        gc.collect()
