"""VkError, the error that is shown to the user, and helpers that keep its message short."""

import re
from collections.abc import Iterable

__all__ = ["VkError", "brief", "listed"]

MAX_LISTED = 8
MAX_MESSAGE = 3000  # Characters: about a screen.
# No name, label or everyday path is this long, so such a word is input that a message quotes.
_LONG_WORD = re.compile(r"(\S{60})\S{320,}(\S{20})")


class VkError(Exception):
    """An error shown without a traceback. Its message names the thing, the cause and the fix."""

    def __str__(self) -> str:
        return brief(super().__str__())


def brief(message: str) -> str:
    """Cut the middle out of overlong words and messages, so that no error repeats a huge input."""
    if len(message) > 2 * MAX_MESSAGE:  # Searching for words takes long in megabytes.
        message = f"{message[:MAX_MESSAGE]}...{message[-MAX_MESSAGE:]}"
    message = _LONG_WORD.sub(r"\1...\2", message)
    if len(message) > MAX_MESSAGE:
        message = f"{message[: MAX_MESSAGE // 3]}...{message[-MAX_MESSAGE // 3 :]}"
    return message


def listed(items: Iterable[str]) -> str:
    """Join the first few items with commas, and say how many more there are."""
    names = list(items)
    more = f" and {len(names) - MAX_LISTED} more" if len(names) > MAX_LISTED else ""
    return ", ".join(names[:MAX_LISTED]) + more
