"""A node's tunnels. Servers share no sessions, so each needs its own."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace

from prometheus_client import Gauge

from vk.kube.api import PROBE_TIMEOUT, Api
from vk.kube.dial import join_host, split_url
from vk.kube.errors import KubeError
from vk.supervisors.discovery import Servers
from vk.supervisors.link import ATTEMPTS, Caller, Link

RKE2_PORT = 9345  # k3s serves its supervisor on the API's own port.
PROBES_PER_SERVER = 2

WANTED = Gauge("vk_tunnels_wanted", "Servers that need a tunnel.", ["node"])
CONNECTED = Gauge("vk_tunnels_connected", "Servers that have a tunnel.", ["node"])


@dataclass(frozen=True)
class TunnelState:
    server: str
    connected: bool
    error: str | None = None
    via: str | None = None  # The shared address, when the server's own cannot be reached.


def supervisor_url(api_url: str, distro: str) -> str:
    host, port = split_url(api_url)
    return f"https://{join_host(host, RKE2_PORT if distro == 'rke2' else port)}"


class Tunnels:
    """To the `given` supervisors, or else to each discovered one.

    While a discovered server has no tunnel, one more goes to the configured address: a
    floating IP or a port forward may reach a server whose own address does not.
    """

    def __init__(self, caller: Caller, servers: Servers, given: Sequence[str] = ()) -> None:
        self.settled = asyncio.Event()  # Each server has been tried once.
        self._caller = caller
        self._servers = servers
        self._given = given
        self._shared = supervisor_url(caller.access.server, caller.distro)
        self._behind_shared: str | None = None
        self._links: dict[str, Link] = {}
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
                while True:
                    self._wake.clear()
                    for url in self._wanted() - self._links.keys():
                        self._links[url] = Link(self._caller, url, self._wake.set)
                        group.create_task(self._hold(url))
                    await self._identify_shared()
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

    def _wanted(self) -> set[str]:
        targets = set(self._targets())
        failing = any(link.error for url, link in self._links.items() if url in targets)
        return targets | {self._shared} if failing and not self._given else targets

    async def _hold(self, url: str) -> None:
        await self._links[url].run(lambda: url in self._wanted())
        del self._links[url]
        self._wake.set()

    def _state(self, url: str) -> TunnelState:
        address = url.removeprefix("https://")
        link, shared = self._links.get(url), self._links.get(self._shared)
        if link and link.connected:
            return TunnelState(address, True)
        if shared and shared.connected and self._behind_shared == url:
            return TunnelState(address, True, via=shared.address)
        return TunnelState(address, False, link.error if link and link.error else "connecting")

    async def _identify_shared(self) -> None:
        """Learn which server the shared address leads to, once for each session there."""
        link = self._links.get(self._shared)
        if link is None or not link.connected or self._shared in self._targets():
            self._behind_shared = None
        elif self._behind_shared is None:
            self._behind_shared = await self._ask_shared()

    async def _ask_shared(self) -> str:
        """The server's URL, or "" if a balancer spreads connections and nobody can tell."""
        targets = self._targets()
        if len(targets) == 1:
            return targets[0]
        answers = set()
        with contextlib.suppress(KubeError, KeyError, IndexError):
            for _ in range(PROBES_PER_SERVER * len(targets)):
                async with Api(replace(self._caller.access)) as fresh:
                    reply = await fresh.get("/api", timeout=PROBE_TIMEOUT)
                answers.add(reply["serverAddressByClientCIDRs"][0]["serverAddress"])
            if len(answers) == 1:
                return supervisor_url(f"https://{answers.pop()}", self._caller.distro)
        return ""
