"""Waiting on conditions, with failures that say what was awaited and what was seen."""

import inspect
import time

PATIENCE = 90.0  # Generous: several labs may share two cores. A passing test never waits it out.


def wait_for(condition, what=None, *, timeout=PATIENCE, interval=0.1):
    """Call `condition` until it returns something true, and return that.

    A failed assertion or command, an API or network error and a missing field mean "not yet".
    """
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout
    while True:
        cause = None
        try:
            if last := condition():
                return last
        except (AssertionError, LookupError, OSError) as error:
            last = cause = error
        if time.monotonic() > deadline:
            raise AssertionError(
                f"waited {timeout:g} s for {what or _source(condition)}\n"
                f"last seen: {cause or repr(last)}"
            ) from cause
        time.sleep(interval)
        interval = max(interval, min(interval * 1.2, 0.5))


def holds(condition, seconds, what=None):
    """Check that `condition` stays true, for promises that something does not happen."""
    __tracebackhide__ = True
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        assert condition(), f"stopped being true: {what or _source(condition)}"
        time.sleep(0.2)


def _source(condition):
    try:
        return inspect.getsource(condition).strip()
    except (OSError, TypeError):
        return repr(condition)
