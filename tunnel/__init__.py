"""Both ends of remotedialer: the client opens a WebSocket, and the server dials back through it."""

from tunnel.budget import Budget
from tunnel.client import connect
from tunnel.errors import DialRefused, HandshakeError, NoSession, TunnelError
from tunnel.limits import Limits
from tunnel.server import Authorizer, Server
from tunnel.session import Dialer, Session

__all__ = [
    "Authorizer",
    "Budget",
    "DialRefused",
    "Dialer",
    "HandshakeError",
    "Limits",
    "NoSession",
    "Server",
    "Session",
    "TunnelError",
    "connect",
]
