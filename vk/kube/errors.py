"""How a request to a cluster fails."""

import json
import os
import socket
import ssl

from vk.errors import VkError

MAX_TEXT = 1000  # Of a body that is no Status, such as a proxy's error page.
_UNTRUSTED = "its certificate is not trusted"


class KubeError(VkError):
    """A request failed. It says nothing about whether the object exists, unless it is a 404."""


class Unreachable(KubeError):
    """No answer came. A write may still have been carried out, unless `sent` is false."""

    def __init__(self, role: str, server: str, cause: BaseException, *, sent: bool = True) -> None:
        self.cause = explain(cause)
        self.sent = sent
        self.untrusted = self.cause.startswith(_UNTRUSTED)
        super().__init__(f"cannot reach the {role} at {server}: {self.cause}")


class ApiError(KubeError):
    """The server answered with an error."""

    def __init__(self, role: str, status: int, body: bytes) -> None:
        self.role = role
        self.status = status
        self.reason = ""
        self.message = body.decode(errors="replace").strip()[:MAX_TEXT]
        try:
            parsed = json.loads(body)
            self.message, self.reason = str(parsed["message"]), str(parsed.get("reason", ""))
        except (ValueError, KeyError, TypeError):
            pass
        super().__init__(f"the {role} answered {status}: {self.message}")


def explain(error: BaseException) -> str:
    """A network failure in a few words, without the libraries' wrapping."""
    while (inner := error.__cause__) is not None and isinstance(inner, OSError):
        error = inner
    if isinstance(error, ssl.SSLCertVerificationError):
        return f"{_UNTRUSTED} ({error.verify_message.rstrip('.')})"
    if isinstance(error, ssl.SSLError):
        return f"TLS failed ({error.reason or error})"
    if isinstance(error, TimeoutError):
        return "no answer in time"
    if isinstance(error, socket.gaierror):
        return "its name does not resolve"
    if isinstance(error, OSError) and error.errno:
        return os.strerror(error.errno).lower()
    return str(error) or "the connection was closed"
