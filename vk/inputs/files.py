"""Reads the files that a user names, with limits on their size and on the wait for a pipe."""

import json
import os
import select
import stat
import time
from pathlib import Path

from vk.errors import VkError

__all__ = ["PastLimit", "in_units", "read_bytes", "read_text"]

# Seconds for a pipe, such as `<(sops -d values.yaml)`, to end. At a terminal its writer may first
# ask for a passphrase.
PIPE_WAIT = 10
ATTENDED_PIPE_WAIT = 60


class PastLimit(VkError):
    """The file is too large, or does not end."""


def read_text(path: Path, what: str, limit: int, *, wait: bool = True) -> str:
    """Return the text of a file in UTF-8 or, as PowerShell saves it, UTF-16.

    The arguments are those of `read_bytes`. Every failure is a VkError.
    """
    try:
        data = read_bytes(path, what, limit, wait=wait)
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise VkError(f"the {what} {path} is not UTF-8 text. Save it as UTF-8.") from None
    except (OSError, ValueError) as error:  # A path with a NUL gives ValueError.
        cause = getattr(error, "strerror", error)
        raise VkError(f"cannot read the {what} {path}: {cause}. Check the path.") from None


def read_bytes(path: Path, what: str, limit: int, *, wait: bool = True) -> bytes:
    """Return the file's content. `what`, such as "kubeconfig", names it in an error.

    Raises OSError, or PastLimit if it has over `limit` bytes or is a pipe that does not end in
    time. Code on a running vk's event loop passes `wait=False`, so that a pipe gets no time at all.
    """
    seconds = 0 if not wait else ATTENDED_PIPE_WAIT if os.isatty(0) else PIPE_WAIT
    descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
    try:
        data = _read(descriptor, limit + 1, time.monotonic() + seconds)
    except TimeoutError:
        cause = f"did not end within {seconds} s" if wait else "is a pipe or a terminal"
        raise PastLimit(f"the {what} {path} {cause}. Give an ordinary file.") from None
    finally:
        os.close(descriptor)
    if len(data) > limit:
        raise PastLimit(f"the {what} {path} is over {in_units(limit)}. Check the path.")
    return data


def in_units(size: int) -> str:
    """Format a number of bytes in MiB or, if that leaves a fraction, KiB."""
    return f"{size >> 10} KiB" if size % (1 << 20) else f"{size >> 20} MiB"


def _read(descriptor: int, most: int, deadline: float) -> bytes:
    """Read to the end, or `most` bytes. Raises TimeoutError rather than wait past `deadline`."""
    if stat.S_ISFIFO(os.fstat(descriptor).st_mode):
        _wait_for_data(descriptor, deadline)  # A pipe with no writer yet would read as empty.
    data = bytearray()
    while len(data) < most:
        try:
            chunk = os.read(descriptor, most - len(data))
        except BlockingIOError:
            _wait_for_data(descriptor, deadline)
            continue
        if not chunk:
            break
        data += chunk
    return bytes(data)


def _wait_for_data(descriptor: int, deadline: float) -> None:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    left = deadline - time.monotonic()
    if left <= 0 or not poller.poll(left * 1000):
        raise TimeoutError
