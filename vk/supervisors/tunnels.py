"""A node's tunnels. Servers share no sessions, so each needs its own."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from prometheus_client import Gauge

from vk.kube.api import PROBE_TIMEOUT, Api
from vk.kube.backoff import Backoff
from vk.kube.dial import join_host, split_url
from vk.kube.errors import KubeError
from vk.supervisors.discovery import Servers
from vk.supervisors.link import ATTEMPTS, LOOK_INTERVAL, Caller, Link

RKE2_PORT = 9345  # k3s serves its supervisor on the API's own port.
# Connections to the shared address. If a balancer deals them at random, each server is left
# with none about one time in a hundred.
TRIES_PER_SERVER = 4

WANTED = Gauge("vk_tunnels_wanted", "Servers that need a tunnel.", ["node"])
CONNECTED = Gauge("vk_tunnels_connected", "Servers that have a tunnel.", ["node"])


@dataclass(frozen=True)
class TunnelState:
    server: str
    connected: bool
    error: str | None = None
    via: str | None = None  # The shared address, when the server's own cannot be reached.


class _Slot(NamedTuple):
    """A tunnel to hold."""

    url: str
    spare: int = 0  # Counts those to the shared address.
    servers: tuple[str, ...] = ()  # A balancer must deal afresh when these change.


def supervisor_url(api_url: str, distro: str) -> str:
    host, port = split_url(api_url)
    return f"https://{join_host(host, RKE2_PORT if distro == 'rke2' else port)}"


class Tunnels:
    """To the `given` supervisors, or else to each discovered one.

    While a discovered server has no tunnel, one more goes to the configured address: a
    floating IP or a port forward may reach a server whose own address does not. If a
    balancer is there, several go, since none can choose its server.
    """

    def __init__(self, caller: Caller, servers: Servers, given: Sequence[str] = ()) -> None:
        self.settled = asyncio.Event()  # Each server has been tried once.
        self._caller = caller
        self._servers = servers
        self._given = given
        self._shared = supervisor_url(caller.access.server, caller.distro)
        self._first_spare = _Slot(self._shared, 1)
        self._behind_shared: set[str] = set()  # The hosts that answer there,
        self._asked_for = 0.0  # as of this session.
        self._links: dict[_Slot, Link] = {}
        self._wake = asyncio.Event()

    def states(self) -> list[TunnelState]:
        """One for each server."""
        return [self._state(url) for url in self._targets()]

    async def run(self) -> None:
        node = self._caller.node
        WANTED.labels(node).set_function(lambda: len(self._targets()))
        CONNECTED.labels(node).set_function(lambda: sum(s.connected for s in self.states()))
        stop_listening = self._servers.listen(self._wake.set)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._identify_shared())
                while True:
                    self._wake.clear()
                    for slot in self._wanted() - self._links.keys():
                        self._links[slot] = Link(self._caller, slot.url, self._wake.set)
                        group.create_task(self._hold(slot))
                    if self._links and all(link.tried for link in self._links.values()):
                        self.settled.set()
                    await self._wake.wait()
        finally:
            stop_listening()
            WANTED.remove(node)
            CONNECTED.remove(node)
            for result in ("connected", "failed"):
                with contextlib.suppress(KeyError):
                    ATTEMPTS.remove(node, result)

    def _targets(self) -> list[str]:
        found = [supervisor_url(url, self._caller.distro) for url in self._servers.urls]
        return list(self._given) or found or [self._shared]

    def _wanted(self) -> set[_Slot]:
        targets = tuple(self._targets())
        own = set(map(_Slot, targets))
        failing = any(link.error for slot, link in self._links.items() if slot in own)
        if not failing or self._given or self._shared in targets:
            return own
        spares = TRIES_PER_SERVER * len(targets) if len(self._behind_shared) > 1 else 1
        more = (_Slot(self._shared, number + 1, targets) for number in range(1, spares))
        return {*own, self._first_spare, *more}

    async def _hold(self, slot: _Slot) -> None:
        # A spare goes once it can: if its address moved, its stale session would swallow dials.
        await self._links[slot].run(lambda: slot in self._wanted(), spare=bool(slot.spare))
        del self._links[slot]
        self._wake.set()

    def _state(self, url: str) -> TunnelState:
        address = url.removeprefix("https://")
        link, shared = self._links.get(_Slot(url)), self._links.get(self._first_spare)
        if link and link.connected:
            return TunnelState(address, True)
        error = link.error if link and link.error else "connecting"
        if shared and shared.connected:
            known = self._behind_shared if self._asked_for == shared.opened else set()
            if known == {split_url(url)[0]} or len(self._targets()) == 1:
                return TunnelState(address, True, via=shared.address)
            if len(known) > 1:
                error += f" (a tunnel through the balancer at {shared.address} may reach it)"
        return TunnelState(address, False, error)

    async def _identify_shared(self) -> None:
        """Learn where the shared address leads, for each session there and each list of servers."""
        backoff, asked = Backoff(1.0, 60.0), None
        while True:
            await asyncio.sleep(LOOK_INTERVAL)
            link = self._links.get(self._first_spare)
            if not link or not link.connected or asked == (now := (link.opened, self._targets())):
                continue
            try:
                self._behind_shared = await self._ask_shared()
            except (KubeError, LookupError):
                await backoff.wait()
                continue
            asked, self._asked_for = now, now[0]
            backoff.reset()
            self._wake.set()

    async def _ask_shared(self) -> set[str]:
        hosts: set[str] = set()
        for _ in range(TRIES_PER_SERVER * len(self._targets())):
            async with Api(replace(self._caller.access)) as fresh:
                reply = await fresh.get("/api", timeout=PROBE_TIMEOUT)
            address = reply["serverAddressByClientCIDRs"][0]["serverAddress"]
            hosts.add(split_url(f"https://{address}")[0])
            if len(hosts) > 1:
                break
        return hosts
