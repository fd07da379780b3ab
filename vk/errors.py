"""The errors that vk shows to users, their codes for programs, and helpers that keep them short."""

import re
from collections.abc import Iterable
from enum import StrEnum
from typing import Literal, NamedTuple, get_args

MAX_LISTED = 8
MAX_MESSAGE = 3000  # Characters: about a screen.
# No name, label or everyday path is this long, so such a word is input that a message quotes.
_LONG_WORD = re.compile(r"(\S{60})\S{320,}(\S{20})")

PeeringRole = Literal["consumer", "provider"]


class VkError(Exception):
    """An error shown without a traceback. Its message names the thing, the cause and the fix."""

    def __str__(self) -> str:
        return brief(super().__str__())


def first_in(error: BaseException) -> BaseException:
    """Return the first error in a group, however deep, or the error itself if it is no group."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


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


class Reason(StrEnum):
    UNREACHABLE = "Unreachable"  # No answer came.
    UNTRUSTED = "Untrusted"  # vk does not trust the server's certificate.
    DENIED = "Denied"  # The server answered 401 or 403.
    BAD_RESPONSE = "BadResponse"  # The server answered with any other error.
    OTHER = "Other"  # For example, a credential plugin failed.
    CONNECTED = "Connected"  # Only in logs, where it ends that cluster's earlier errors.

    @classmethod
    def _missing_(cls, value: object) -> "Reason | None":
        """Read a reason that a later vk has added as OTHER, so that its error is still shown."""
        return cls.OTHER if isinstance(value, str) else None


NOT_REACHED = (Reason.UNREACHABLE, Reason.UNTRUSTED)


class Code(NamedTuple):  # Not a dataclass, whose imports would slow `vk --help` down.
    """The machine-readable part of an error or a log line."""

    reason: Reason
    cluster: PeeringRole | None = None
    server: str | None = None  # The URL that could not be reached.


def parse_role(text: object) -> PeeringRole | None:
    return next((role for role in get_args(PeeringRole) if role == text), None)


def flag_prefix(role: PeeringRole) -> str:
    """Return the prefix of the flags that choose this cluster, as in --remote-kubeconfig."""
    return "--remote-" if role == "provider" else "--"
