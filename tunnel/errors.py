"""What the tunnel raises."""

BODY_SHOWN = 200  # Enough for a Status object's message; a proxy's HTML page is cut short.


class TunnelError(Exception):
    """The base of this library's errors."""


class HandshakeError(TunnelError):
    """The WebSocket upgrade was refused with this HTTP `status` and `body`."""

    def __init__(self, status: int, body: str) -> None:
        super().__init__(status, body)
        self.status = status
        self.body = body

    def __str__(self) -> str:
        detail = " ".join(self.body.split())[:BODY_SHOWN]
        return f"the tunnel was refused with HTTP {self.status}" + (f": {detail}" if detail else "")


class NoSession(TunnelError):
    """No client with that key is connected."""


class DialRefused(TunnelError, OSError):
    """A dial that is not allowed. The session stays up."""


class MalformedMessage(TunnelError):
    """The peer broke the protocol, which ends its session."""
