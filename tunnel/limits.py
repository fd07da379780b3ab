"""The bounds on what a peer can make a session hold or wait for."""

import math
from dataclasses import dataclass

from tunnel.budget import Budget

MIB = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Sizes are in bytes, times in seconds."""

    message_size: int = 4 * MIB
    """A larger message ends the session. Go peers send 32 KiB at a time, and we 128 KiB."""

    streams: int = 4096
    """Open streams in a session. One more is refused."""

    stream_buffer: int = 32 * MIB
    """Bytes held for a stream's slow reader before that stream is ended.

    The peer is paused at a sixteenth of this. The rest is room for what is then still on its way.
    """

    budget: Budget | None = None
    """Bounds what all streams hold together, in every session that is given this same object."""

    handshake_timeout: float = 10.0
    """For TCP, TLS and the WebSocket upgrade together."""

    dial_timeout: float = 60.0
    """For the client's dialer."""

    drain_timeout: float = 60.0
    """How long a closed stream's last bytes wait for a reader that takes none of them."""

    unheard_timeout: float = math.inf
    """A shorter `drain_timeout` for a reader that writes after the close. TCP would reset it."""

    close_timeout: float = 2.0
    """How long `Session.close` waits for the peer and for local readers."""

    ping_interval: float = 5.0
    """Between a client's pings. Three intervals with no sign of life end its session."""

    ping_timeout: float = 60.0
    """A server ends a session after this long with no ping or pong, even if data arrives."""

    sync_interval: float = 60.0
    """Between a client's lists of open streams, by which the server drops stale ones."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "budget" and not value > 0:
                raise ValueError(f"the tunnel limit {name} must be above zero, not {value}")
