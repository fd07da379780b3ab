"""Holds a node's tunnels, one to each server, since servers share no sessions."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from msgspec import UNSET
from prometheus_client import Gauge

from vk.kube.api import PROBE_TIMEOUT, Api
from vk.kube.backoff import Backoff
from vk.kube.dial import join_host, split_url
from vk.kube.errors import KubeError
from vk.peering.report import TunnelState
from vk.supervisors.discovery import Servers
from vk.supervisors.reconnect import ATTEMPTS, POLL_INTERVAL, ReconnectingTunnel, TunnelConfig

RKE2_PORT = 9345  # k3s serves its supervisor on the API's own port.
# How many connections go to a load balancer for each server behind it. If it spreads them at
# random, a given server is left with none about one time in a hundred.
TRIES_PER_SERVER = 4

WANTED = Gauge("vk_tunnels_wanted", "Servers that need a tunnel.", ["node"])
CONNECTED = Gauge("vk_tunnels_connected", "Servers that have a tunnel.", ["node"])


class _Key(NamedTuple):
    """Identifies one tunnel to hold."""

    url: str
    fallback: int = 0  # Numbers the tunnels to the shared address from 1. 0 for a server's own.
    # When the list of servers changes, so does the key. The tunnel is then opened anew, which
    # gives a load balancer the chance to send it to a new server.
    servers: tuple[str, ...] = ()


def supervisor_url(api_url: str, distro: str) -> str:
    host, port = split_url(api_url)
    return f"https://{join_host(host, RKE2_PORT if distro == 'rke2' else port)}"


class Tunnels:
    """Holds a tunnel to each of the `given` supervisors, or else to each discovered one.

    While a discovered server has no tunnel, a fallback tunnel goes to the shared address, which
    is the one that vk was configured with. A floating IP or a port forward there may lead to a
    server whose own address is out of reach. If the shared address is a load balancer, several
    fallback tunnels go there, since a connection cannot choose its server.
    """

    def __init__(self, config: TunnelConfig, servers: Servers, given: Sequence[str] = ()) -> None:
        self.settled = asyncio.Event()  # Each server has been tried once.
        self._config = config
        self._servers = servers
        self._given = given
        self._shared = supervisor_url(config.access.server, config.distro)
        self._first_fallback = _Key(self._shared, 1)
        self._behind_shared: set[str] = set()  # The servers that answer at the shared address.
        self._identified_session = 0.0  # The fallback session during which they were found.
        self._tunnels: dict[_Key, ReconnectingTunnel] = {}
        self._wake = asyncio.Event()

    def states(self) -> list[TunnelState]:
        """Return the state of the tunnel to each server."""
        return [self._state(url) for url in self._targets()]

    async def run(self) -> None:
        """Open a tunnel to each server as the list of servers changes, until cancelled."""
        node = self._config.node
        WANTED.labels(node).set_function(lambda: len(self._targets()))
        CONNECTED.labels(node).set_function(lambda: sum(s.connected for s in self.states()))
        stop_listening = self._servers.listen(self._wake.set)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._identify_shared())
                while True:
                    self._wake.clear()
                    for key in self._wanted() - self._tunnels.keys():
                        self._tunnels[key] = ReconnectingTunnel(
                            self._config, key.url, self._wake.set
                        )
                        group.create_task(self._hold(key))
                    if self._tunnels and all(tunnel.tried for tunnel in self._tunnels.values()):
                        self.settled.set()
                    await self._wake.wait()
        finally:
            stop_listening()
            self._tunnels.clear()  # So that `run` can be called again.
            WANTED.remove(node)
            CONNECTED.remove(node)
            for result in ("connected", "failed"):
                with contextlib.suppress(KeyError):
                    ATTEMPTS.remove(node, result)

    def _targets(self) -> list[str]:
        """Return the supervisors' URLs: those given, else those discovered, else the shared one."""
        found = [supervisor_url(url, self._config.distro) for url in self._servers.urls]
        return list(self._given) or found or [self._shared]

    def _wanted(self) -> set[_Key]:
        """Return the tunnels to hold: one to each server, and fallbacks while any is failing."""
        targets = tuple(self._targets())
        direct = set(map(_Key, targets))
        failing = any(tunnel.error for key, tunnel in self._tunnels.items() if key in direct)
        if not failing or self._given or self._shared in targets:
            return direct
        count = TRIES_PER_SERVER * len(targets) if len(self._behind_shared) > 1 else 1
        more = (_Key(self._shared, number + 1, targets) for number in range(1, count))
        return {*direct, self._first_fallback, *more}

    async def _hold(self, key: _Key) -> None:
        """Keep one tunnel up while it is wanted, and then remove it."""
        # A fallback closes as soon as it can. If the shared address moved to another server, the
        # first one would go on sending dials to the dead session.
        await self._tunnels[key].run(lambda: key in self._wanted(), fallback=bool(key.fallback))
        del self._tunnels[key]
        self._wake.set()

    def _state(self, url: str) -> TunnelState:
        """Return a server's tunnel state. A fallback that is known to reach it counts as up."""
        address = url.removeprefix("https://")
        tunnel, shared = self._tunnels.get(_Key(url)), self._tunnels.get(self._first_fallback)
        if tunnel and tunnel.connected:
            return TunnelState(address, True)
        error = tunnel.error if tunnel and tunnel.error else "connecting"
        if shared and shared.connected:
            identified = self._identified_session == shared.connected_at
            known = self._behind_shared if identified else set()
            if known == {split_url(url)[0]} or len(self._targets()) == 1:
                return TunnelState(address, True, via=shared.address)
            if len(known) > 1:
                error += f" (a tunnel through the balancer at {shared.address} may reach it)"
        reason = tunnel.reason if tunnel else None
        return TunnelState(address, False, error, reason=reason or UNSET)

    async def _identify_shared(self) -> None:
        """Find out which servers answer at the shared address.

        This is repeated for each new session there, and whenever the list of servers changes.
        """
        backoff, asked = Backoff(1.0, 60.0), None
        while True:
            await asyncio.sleep(POLL_INTERVAL)
            tunnel = self._tunnels.get(self._first_fallback)
            if not tunnel or not tunnel.connected:
                continue
            if (now := (tunnel.connected_at, self._targets())) == asked:
                continue
            try:
                self._behind_shared = await self._ask_shared()
            except (KubeError, LookupError):
                await backoff.wait()
                continue
            asked, self._identified_session = now, now[0]
            backoff.reset()
            self._wake.set()

    async def _ask_shared(self) -> set[str]:
        """Return the servers that answer new connections to the shared address. Stops at two."""
        hosts: set[str] = set()
        for _ in range(TRIES_PER_SERVER * len(self._targets())):
            async with Api(replace(self._config.access)) as fresh:
                reply = await fresh.get("/api", timeout=PROBE_TIMEOUT)
            address = reply["serverAddressByClientCIDRs"][0]["serverAddress"]
            hosts.add(split_url(f"https://{address}")[0])
            if len(hosts) > 1:
                break
        return hosts
