"""How a request to a cluster fails."""

import contextlib
import json
import os
import socket
import ssl
import time

from vk.errors import Code, Reason, VkError, parse_role

MAX_TEXT = 1000  # How much is kept of a body that is not a Status, such as a proxy's error page.
MAX_RETRY_AFTER = 600.0  # One wrong header must not stop vk's requests for ever.
MAX_NAMED = 5


class KubeError(VkError):
    """A request failed. Only a 404 says anything about whether the object exists."""

    code = Code(Reason.OTHER)


class Unreachable(KubeError):
    """No answer came. If `sent` is false, the request was not carried out, or is safe to repeat."""

    def __init__(self, role: str, server: str, cause: BaseException, *, sent: bool = True) -> None:
        self.cause = explain(cause)
        self.sent = sent
        self.code = Code(network_reason(cause), parse_role(role), server)
        self.untrusted = self.code.reason is Reason.UNTRUSTED
        super().__init__(f"cannot reach the {role} at {server}: {self.cause}")


class ApiError(KubeError):
    """The server answered with an error. `retry_after` is the wait that it asked for, or 0."""

    def __init__(self, role: str, status: int, body: bytes, retry_after: str = "") -> None:
        self.role = role
        self.status = status
        self.reason = ""  # The API server's own, such as NotFound.
        denied = status in (401, 403)
        self.code = Code(Reason.DENIED if denied else Reason.BAD_RESPONSE, parse_role(role))
        # If encoding a list fails half-way, the Status follows the objects, which may be Secrets.
        body = body[max(body.rfind(b'{"kind":"Status"'), 0) :]
        self.message = body.decode(errors="replace").strip()[:MAX_TEXT]
        with contextlib.suppress(ValueError, KeyError, TypeError, RecursionError):
            parsed = json.loads(body)
            self.message, self.reason = str(parsed["message"]), str(parsed.get("reason", ""))
            # An error in the middle of a watch has no headers.
            retry_after = retry_after or str(parsed["details"]["retryAfterSeconds"])
        self.retry_after: float = min(_seconds(retry_after), MAX_RETRY_AFTER)
        super().__init__(f"the {role} answered {status}: {self.message}")


class Unreadable(KubeError):
    """The server answered, but its answer cannot be decoded. The object may well exist."""


class IncompleteList(Unreadable):
    """Some objects of a list cannot be read. `names` has their names, without namespaces."""

    def __init__(self, role: str, path: str, names: list[str]) -> None:
        self.names = names
        more = f" and {len(names) - MAX_NAMED} more" * (len(names) > MAX_NAMED)
        super().__init__(
            f"cannot read {', '.join(names[:MAX_NAMED])}{more} among the {role}'s {path}. "
            "Repair or delete what is named."
        )


def _seconds(retry_after: str) -> float:
    """Convert a Retry-After header, which holds seconds or a date, into seconds from now."""
    if not retry_after or retry_after.isdecimal():
        return float(retry_after or 0)
    from email.utils import parsedate_to_datetime  # Only here, to save memory.

    try:
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    except (ValueError, OverflowError):
        return 0.0


def _innermost(error: BaseException) -> BaseException:
    """Follow the chain of causes while they are OSErrors, and return the last error."""
    while isinstance(error.__cause__, OSError):
        error = error.__cause__
    return error


def network_reason(error: BaseException) -> Reason:
    """Return UNTRUSTED if a certificate failed verification, and otherwise UNREACHABLE."""
    untrusted = isinstance(_innermost(error), ssl.SSLCertVerificationError)
    return Reason.UNTRUSTED if untrusted else Reason.UNREACHABLE


def explain(error: BaseException) -> str:
    """Describe a network failure in a few words, without the libraries' wrapping."""
    error = _innermost(error)
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"its certificate is not trusted ({error.verify_message.rstrip('.')})"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or error})"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, socket.gaierror):
        return "its name does not resolve"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error) or "the connection was closed"
