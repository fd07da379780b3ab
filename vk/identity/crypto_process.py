"""Calls the functions of `crypto.py`: in this process, or in a child that soon ends.

The cryptography package takes 9 MiB and cannot be unloaded. A replica needs it only as it starts
and when a certificate changes. A call blocks, the first until the child has started.
"""

import asyncio
import contextlib
import importlib
import logging
import pickle
import select
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

log = logging.getLogger(__name__)

LINGER = 15.0  # The child stays for this long, so that one serves all the calls of a start.
TIMEOUT = 10.0  # For one answer. Well within the Lease's 40 s.


class _Child:
    """A process that answers calls on its standard streams. It starts when it is first asked."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, name: str, arguments: tuple[object, ...]) -> Any:
        """Return the function's result, or its ValueError. Any other error is the child's own."""
        if not self._process:
            command, pipe = [sys.executable, "-P", "-m", __name__], subprocess.PIPE
            # In its own session, so that a Ctrl-C does not reach it.
            self._process = subprocess.Popen(
                command, stdin=pipe, stdout=pipe, start_new_session=True
            )
            asyncio.get_running_loop().call_later(LINGER, self.stop)
        questions, answers = self._process.stdin, self._process.stdout
        assert questions and answers
        pickle.dump((name, arguments), questions)
        questions.flush()
        poller = select.poll()
        poller.register(answers, select.POLLIN)
        if not poller.poll(TIMEOUT * 1000):
            raise TimeoutError("no answer in time")
        return pickle.load(answers)

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(BrokenPipeError), process:
                process.kill()


_child: _Child | None = None


@contextlib.contextmanager
def in_a_child() -> Iterator[None]:
    """Send the calls to a child process. They must all come from the running event loop."""
    global _child
    _child = child = _Child()
    try:
        yield
    finally:
        _child = None
        child.stop()


def call(name: str, *arguments: object) -> Any:
    """Return the result of that function of `crypto.py`, or raise its ValueError."""
    if _child and "vk.identity.crypto" not in sys.modules:
        try:
            answer = _child.ask(name, arguments)
        except (OSError, EOFError, pickle.PickleError) as error:
            # A child that fails says nothing about the certificate, so this process takes over.
            log.info("reading certificates in this process, as a child cannot: %r", error)
            _child.stop()
        else:
            if isinstance(answer, ValueError):
                raise answer
            return answer
    return getattr(importlib.import_module("vk.identity.crypto"), name)(*arguments)


def _serve() -> None:
    """Answer the parent's calls until it closes the pipe."""
    with contextlib.suppress(EOFError):
        while True:
            name, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = call(name, *arguments)
            except ValueError as error:
                answer = ValueError(str(error))
            pickle.dump(answer, sys.stdout.buffer)
            sys.stdout.buffer.flush()


if __name__ == "__main__":
    _serve()
