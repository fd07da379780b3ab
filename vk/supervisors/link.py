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
from vk.kube.backoff import Backoff
from vk.kube.credentials import ClusterAccess
from vk.kube.dial import open_socket
from vk.kube.errors import ApiError, KubeError, explain
from vk.logs import FaultLog
from vk.stream_memory import BUDGET

log = logging.getLogger(__name__)

LOOK_INTERVAL = 1.0  # Looking costs no request.
STABLE = 5.0  # A session that ends sooner counts as a failure, so that retries slow down.
# A real node lets a killed kubectl's stalled stream go soon after the container next writes.
LIMITS = tunnel.Limits(budget=BUDGET, unheard_timeout=3.0)

ATTEMPTS = Counter("vk_tunnel_connects_total", "Attempts to open a tunnel.", ["node", "result"])


@dataclass(frozen=True)
class Caller:
    """Who opens tunnels, and what they lead to."""

    node: str
    distro: str  # "k3s" or "rke2".
    access: ClusterAccess  # Holding the node's certificate.
    dial: tunnel.Dialer
    tls_name: str | None = None
    shed: Callable[[], None] | None = None  # Closes connections that wait for a next request.


class Link:
    def __init__(self, caller: Caller, url: str, changed: Callable[[], None]) -> None:
        self.url = url
        self.address = url.removeprefix("https://")
        self.connected = False
        self.opened = 0.0  # Tells its sessions apart.
        self.error: str | None = None
        self._caller = caller
        self._changed = changed
        self._last: socket.socket | None = None  # The latest session's connection.

    @property
    def tried(self) -> bool:
        return self.connected or self.error is not None

    async def run(self, wanted: Callable[[], bool], *, spare: bool = False) -> None:
        """Returns once it is down and not `wanted`. Only an idle `spare` is closed for that."""
        try:
            await self._run(wanted, spare)
        finally:
            if self._last:
                self._last.close()

    async def _run(self, wanted: Callable[[], bool], spare: bool) -> None:
        what = f"tunnel of {self._caller.node} to {self.address}"
        backoff, faults = Backoff(), FaultLog(log)
        while wanted():
            try:
                session = await self._connect()
            except (OSError, tunnel.TunnelError, KubeError) as error:
                ATTEMPTS.labels(self._caller.node, "failed").inc()
                self._set(_cause(error))
            else:
                ATTEMPTS.labels(self._caller.node, "connected").inc()
                log.info("%s is up", what)
                faults, self.opened = FaultLog(log), time.monotonic()
                self._set(None)
                # Leaving closes it cleanly: a stale session would swallow the next one's dials.
                async with session:
                    reason = await self._end_of(session, wanted if spare else None)
                    if reason is None:
                        log.info("%s is no longer needed", what)
                        self._set("closed")
                        return
                    self._set(reason)
                if time.monotonic() - self.opened > STABLE:
                    backoff.reset()
            faults.report(f"{what} is down: {self.error}")
            await backoff.wait()

    async def _connect(self) -> tunnel.Session:
        caller = self._caller
        context, _ = await caller.access.present(caller.tls_name)
        sock = await open_socket(self.url, caller.access.proxy_url)
        with contextlib.ExitStack() as on_failure:
            on_failure.enter_context(sock)
            kept = on_failure.enter_context(sock.dup())
            url = f"wss://{self.address}/v1-{caller.distro}/connect"
            session = await tunnel.connect(url, caller.dial, ssl=context, sock=sock, limits=LIMITS)
            on_failure.pop_all()
        # A supervisor that was cut off never heard its last session end, and would give it
        # every dial for up to a minute. That connection was kept, to be reset now that it hears.
        if self._last:
            with self._last:
                reset_on_close(self._last)
        self._last = kept
        return session

    async def _end_of(
        self, session: tunnel.Session, wanted: Callable[[], bool] | None
    ) -> str | None:
        """Why the session ended, or None once it is idle and not `wanted`."""
        if wanted is None:
            return await session.wait_closed()
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(LOOK_INTERVAL):
                    return await session.wait_closed()
            if not wanted():
                if not session.connections:
                    return None
                if self._caller.shed:
                    self._caller.shed()

    def _set(self, error: str | None) -> None:
        self.connected, self.error = error is None, error
        self._changed()


def _cause(error: Exception) -> str:
    if isinstance(error, tunnel.HandshakeError):
        return str(ApiError("supervisor", error.status, error.body.encode()))
    return explain(error)
