"""One tunnel to one address, reconnected while it is wanted."""

import asyncio
import contextlib
import logging
import socket
import time
from collections.abc import Callable
from dataclasses import dataclass

from prometheus_client import Counter

import tunnel
from tunnel.sockets import reset_on_close
from vk.errors import Reason
from vk.kube.backoff import Backoff
from vk.kube.credentials import ClusterAccess
from vk.kube.dial import open_socket
from vk.kube.errors import ApiError, KubeError, explain, network_reason
from vk.logs import FaultLog
from vk.runtime.stream_memory import BUDGET

log = logging.getLogger(__name__)

POLL_INTERVAL = 1.0  # Only local state is polled, so this costs no request.
STABLE_SECONDS = 5.0  # A shorter session counts as a failure, so that retries slow down.
# When kubectl is killed during a stalled stream, a real node ends the stream soon after the
# container next writes. The short `unheard_timeout` makes vk do the same.
LIMITS = tunnel.Limits(budget=BUDGET, unheard_timeout=3.0)

ATTEMPTS = Counter("vk_tunnel_connects_total", "Attempts to open a tunnel.", ["node", "result"])


@dataclass(frozen=True)
class TunnelConfig:
    """The node that opens the tunnels, and what answers the dials that come through them."""

    node: str
    distro: str  # "k3s" or "rke2".
    access: ClusterAccess  # Its credential is the node's certificate.
    dial: tunnel.Dialer
    tls_name: str | None = None
    close_idle: Callable[[], None] | None = None  # Closes kept-alive connections.


class ReconnectingTunnel:
    def __init__(self, config: TunnelConfig, url: str, changed: Callable[[], None]) -> None:
        self.url = url
        self.address = url.removeprefix("https://")
        self.connected = False
        self.connected_at = 0.0  # Also identifies the current session.
        self.error: str | None = None
        self.reason: Reason | None = None
        self._config = config
        self._changed = changed
        self._last_socket: socket.socket | None = None  # The latest session's connection.

    @property
    def tried(self) -> bool:
        """Whether the first attempt to connect has ended, in success or failure."""
        return self.connected or self.error is not None

    async def run(self, wanted: Callable[[], bool], *, fallback: bool = False) -> None:
        """Keep the tunnel up, and return once it is down and no longer `wanted`.

        An unwanted tunnel stays open until it breaks, except that a `fallback` closes when idle.
        """
        try:
            await self._run(wanted, fallback)
        finally:
            if self._last_socket:
                self._last_socket.close()

    async def _run(self, wanted: Callable[[], bool], fallback: bool) -> None:
        """Connect, and reconnect with backoff while `wanted`. A fallback closes once unwanted."""
        what = f"tunnel of {self._config.node} to {self.address}"
        backoff, faults = Backoff(), FaultLog(log)
        while wanted():
            try:
                session = await self._connect()
            except (OSError, tunnel.TunnelError, KubeError) as error:
                ATTEMPTS.labels(self._config.node, "failed").inc()
                self._set_state(*describe_failure(error))
            else:
                ATTEMPTS.labels(self._config.node, "connected").inc()
                log.info("%s is up", what)
                faults, self.connected_at = FaultLog(log), time.monotonic()
                self._set_state(None)
                # Close it cleanly, or the supervisor would send it the next session's dials.
                async with session:
                    ended = await self._wait_for_end(session, wanted if fallback else None)
                    if ended is None:
                        log.info("%s is no longer needed", what)
                        self._set_state("closed")
                        return
                    self._set_state(ended)
                if time.monotonic() - self.connected_at > STABLE_SECONDS:
                    backoff.reset()
            faults.report(f"{what} is down: {self.error}")
            await backoff.wait()

    async def _connect(self) -> tunnel.Session:
        """Open a remotedialer session to the supervisor, and reset the last session's socket."""
        config = self._config
        context, _ = await config.access.present(config.tls_name)
        sock = await open_socket(self.url, config.access.proxy_url)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(sock)
            kept = on_failure.enter_context(sock.dup())
            url = f"wss://{self.address}/v1-{config.distro}/connect"
            session = await tunnel.connect(url, config.dial, ssl=context, sock=sock, limits=LIMITS)
            on_failure.pop_all()
        # After a network outage the supervisor does not know that the last session has ended, and
        # would send it every dial for up to a minute. That session's socket was kept open in order
        # to reset it now, when the reset will arrive.
        if self._last_socket:
            with self._last_socket:
                reset_on_close(self._last_socket)
        self._last_socket = kept
        return session

    async def _wait_for_end(
        self, session: tunnel.Session, wanted: Callable[[], bool] | None
    ) -> str | None:
        """Wait for the session to end, and return why. Return None once it is idle and unwanted."""
        if wanted is None:
            return await session.wait_closed()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_INTERVAL):
                    return await session.wait_closed()
            if not wanted():
                if not session.connections:
                    return None
                if self._config.close_idle:
                    self._config.close_idle()

    def _set_state(self, error: str | None, reason: Reason = Reason.UNREACHABLE) -> None:
        """Record the tunnel as up if `error` is None, or else as down, and report the change."""
        self.connected, self.error = error is None, error
        self.reason = None if self.connected else reason
        self._changed()


def describe_failure(error: Exception) -> tuple[str, Reason]:
    if isinstance(error, tunnel.HandshakeError):
        error = ApiError("supervisor", error.status, error.body.encode())
    if isinstance(error, KubeError):
        return str(error), error.code.reason
    return explain(error), network_reason(error)
