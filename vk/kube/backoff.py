"""Waits between retries."""

import asyncio
import random

MAX_DOUBLINGS = 32  # Enough to reach any `longest`, and too few to overflow a float.
MAX_SPREAD = 3.0


def jitter(seconds: float) -> float:
    """Return a random time from half of `seconds` to all of it, to spread retries out."""
    return seconds * random.uniform(0.5, 1.0)


def at_least(seconds: float) -> float:
    """Return `seconds` plus a little jitter, for a wait that the server asked of many requests."""
    return seconds + jitter(min(seconds, MAX_SPREAD))


class Backoff:
    """A wait that doubles up to `longest`. The default is short, to notice a server's return."""

    def __init__(self, first: float = 0.2, longest: float = 2.0) -> None:
        self._first = first
        self._longest = longest
        self._failures = 0

    def next(self) -> float:
        """Return the next wait in seconds, with jitter, and double the one after."""
        delay = min(self._first * 2.0**self._failures, self._longest)
        self._failures = min(self._failures + 1, MAX_DOUBLINGS)
        return jitter(delay)

    async def wait(self) -> None:
        await asyncio.sleep(self.next())

    def reset(self) -> None:
        self._failures = 0
