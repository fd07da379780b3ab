"""Gives a key or a token a path, for code that reads them only from files."""

import contextlib
import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator

_MFD_CLOEXEC = 1


@contextlib.contextmanager
def private_file(content: bytes) -> Iterator[tuple[str, list[int]]]:
    """Yield the path of a private file, and the descriptors that a child needs to read it.

    On Linux the file is in memory, so it never touches a disk and needs no writable folder.
    """
    if sys.platform == "linux":
        with open(_memfd_create(), "wb", buffering=0) as memory:
            os.fchmod(memory.fileno(), 0o600)
            memory.write(content)
            yield f"/proc/self/fd/{memory.fileno()}", [memory.fileno()]
    else:
        with tempfile.NamedTemporaryFile(buffering=0) as file:
            file.write(content)
            yield file.name, []


def _memfd_create() -> int:
    """Return the descriptor of a new file in memory. conda's Python lacks `os.memfd_create`."""
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"vk", _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
