"""Starts and stops the parts of one node's router."""

import asyncio
import contextlib
import faulthandler
import itertools
import logging
from collections.abc import Iterator
from pathlib import Path

from vk import __version__
from vk.errors import PeeringRole, VkError
from vk.peering.network import gateway_name
from vk.peering.ranges import TRIAL_BLOCK
from vk.router import protocol, rules
from vk.router.holds import Holds
from vk.router.nftables import Table
from vk.router.proxy import Proxy
from vk.router.queue import Queue
from vk.router.routes import Routes
from vk.router.session import Session
from vk.runtime import process

log = logging.getLogger(__name__)

TICK = 0.5
ROUTES_TICKS = 10
STUCK_SECONDS = 30.0  # A router that does nothing for this long exits, which frees its packets.
TOKEN = Path("/run/vk/token")


async def run(name: str, namespace: str, side: PeeringRole, node: str, addresses: str) -> None:
    """Serve until SIGTERM. `addresses` are the node's, with commas. Raises VkError."""
    process.tune_allocator()
    process.allow_many_files()
    stop = process.stop_signal()
    log.info("vk %s: router of %s on the %s's node %s", __version__, name, side, node)
    if not (address := next((each for each in addresses.split(",") if "." in each), None)):
        raise VkError(f"--pod-ips needs IPv4, and the node {node} has no such address.")
    with contextlib.closing(_Router(name, namespace, side, node, address)) as router:
        async with asyncio.TaskGroup() as group:
            running = group.create_task(router.run())
            await stop.wait()
            running.cancel()


@contextlib.contextmanager
def _needing(what: str) -> Iterator[None]:
    """Turn the kernel's refusal into a VkError that says `what` the node must have."""
    try:
        yield
    except OSError as error:
        raise VkError(f"--pod-ips needs {what} on each node: {error.strerror}.") from None


def _own_domain(namespace: str) -> str:
    """Return NAMESPACE.svc.DOMAIN. A shorter name could be found in somebody else's domain."""
    words = Path("/etc/resolv.conf").read_text().split()
    if not (domain := next((each for each in words if each.startswith(f"{namespace}.svc.")), "")):
        raise VkError("--pod-ips needs the cluster's DNS, which this node's kubelet does not name.")
    return domain.rstrip(".")


class _Router:
    def __init__(self, name: str, namespace: str, side: str, node: str, address: str) -> None:
        self._side = side
        self._state: protocol.State | None = None  # The last that a gateway has sent.
        host = f"{gateway_name(name)}.{_own_domain(namespace)}."
        self._session = session = Session(
            host, node, TOKEN, self._gateway_changed, lambda answer: self._holds.answered(answer)
        )
        with _needing("the device /dev/net/tun"):
            self._routes = Routes(address)
        with _needing("NET_ADMIN, NET_RAW and the kernel's module nfnetlink_queue"):
            self._queue = Queue()
            self._holds: Holds = Holds(self._queue, session.ask)
            self._proxy = Proxy(self._holds, lambda: session.state)
        with _needing("Linux 5.13 or later with nftables, and only one router of a peering"):
            self._table = Table(f"vk.{name}.{namespace}", rules.CHAINS)
        with _needing("the kernel's modules nft_tproxy, nft_nat, nft_compat and xt_NFQUEUE"):
            self._set_rules(rules.Layout({TRIAL_BLOCK: TRIAL_BLOCK}, {TRIAL_BLOCK: "0.0.0.0/16"}))
            self._set_rules(self._holds.layout)
        self._update()

    async def run(self) -> None:
        """Serve the held packets, the connections and the gateway, until cancelled."""
        asyncio.get_running_loop().add_reader(self._queue.sock, self._holds.take)
        async with asyncio.TaskGroup() as group:
            group.create_task(self._proxy.run())
            group.create_task(self._session.run())
            for tick in itertools.count():
                if tick % ROUTES_TICKS == 0:
                    faulthandler.dump_traceback_later(STUCK_SECONDS, exit=True)
                    self._update()
                await asyncio.sleep(TICK)
                self._holds.settle_unknown()

    def close(self) -> None:
        """Remove the routes before the rules, or the node's own servers could answer for a pod."""
        self._proxy.close()
        self._routes.close()
        self._table.close()

    def _gateway_changed(self, is_other: bool) -> None:
        """Apply the gateway's blocks. While there is no gateway, the last ones stay."""
        before, state = self._state, self._session.state or self._state
        self._state = state
        if state and (
            not before or (before.blocks, before.aliases) != (state.blocks, state.aliases)
        ):
            self._update()
        if is_other:
            self._holds.gateway_changed()
            self._proxy.gateway_changed()
        if state:
            self._holds.set_clients(state.clients)

    def _update(self) -> None:
        """Read the node's routes, and bring the router's own routes and rules up to date."""
        try:
            others, own = self._routes.read()
            self._session.routes = protocol.Routes(sorted(others))
            blocks, aliases = (self._state.blocks, self._state.aliases) if self._state else ([], [])
            wanted = rules.layout(blocks, aliases, others, self._side)
            self._routes.remove(own - wanted.captured.keys())
            if wanted != self._holds.layout:
                self._set_rules(wanted)
                self._holds.layout = wanted
                log.info(
                    "taking %s", ", ".join([*wanted.captured, *wanted.translated]) or "nothing"
                )
            self._routes.add(wanted.captured.keys() - own)
        except OSError as error:
            log.warning("cannot change the node's routes or rules, and will try again: %s", error)

    def _set_rules(self, wanted: rules.Layout) -> None:
        found = rules.rules(wanted, self._queue.number, self._proxy.tcp, self._proxy.udp)
        self._table.set_rules(found)
