"""The error that a person is meant to read."""

from collections.abc import Iterable

__all__ = ["VkError", "listed"]

MAX_LISTED = 8


class VkError(Exception):
    """Names the thing, the cause and the way out. Shown without a traceback."""


def listed(items: Iterable[str]) -> str:
    """The first few, and how many more there are."""
    names = list(items)
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more
