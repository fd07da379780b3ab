"""Serves one node: gets its certificate, holds its tunnels and relays dials to its kubelet."""

import asyncio
import dataclasses
import logging
import socket
from collections.abc import Sequence
from dataclasses import dataclass

from prometheus_client import Counter

import tunnel
from vk.errors import VkError
from vk.identity import csr, state
from vk.identity.renewal import CHECK_INTERVAL, Renewal
from vk.identity.store import Memory
from vk.kube import dial
from vk.kube.api import Api
from vk.kube.backoff import Backoff, jitter
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.errors import Unreachable, explain
from vk.kube.resources import timestamp
from vk.liqo.nodes import Kubelet
from vk.logs import FaultLog
from vk.peering.names import HOOK_LABELS
from vk.peering.report import Certificates, RelayReport
from vk.runtime.stream_memory import BUDGET
from vk.supervisors.discovery import Servers
from vk.supervisors.reconnect import TunnelConfig
from vk.supervisors.tunnels import Tunnels

log = logging.getLogger(__name__)

FIRST_RETRY = 2.0
LONGEST_RETRY = 300.0  # Each refused request leaves a CSR behind for an hour.
REFUSE_ABOVE = 0.75  # A share of the memory budget. The rest is left for open streams.
TOO_FULL = (
    "the hook is refusing new streams, as its memory for streams is full of bytes that nobody "
    "reads. End the stalled kubectl cp, exec, logs or port-forward commands"
)

DIALS = Counter("vk_liqo_dials_total", "Dials that supervisors asked the hook for.", ["result"])


@dataclass
class HookContext:
    """What all the relays of one hook share. The hook keeps its two CA bundles up to date."""

    api: Api  # With the hook's own credentials, which never go to a tunnel.
    servers: Servers
    supervisor_access: ClusterAccess  # Has no credentials: each relay adds its node's.
    client_ca: bytes
    distro: str
    supervisors: Sequence[str]
    supervisor_tls_name: str | None
    lifetime: int


class Relay:
    """Serves one node. The node's key stays in memory only, and is dropped when the relay stops."""

    def __init__(self, name: str, uid: str, kubelet: Kubelet, context: HookContext) -> None:
        self.uid = uid
        self._name = name
        self._kubelet = kubelet
        self._context = context
        request = csr.Request(name, lifetime=context.lifetime, labels=HOOK_LABELS)
        self._renewal = Renewal(request, Memory(), state.CLIENT)
        self._certified = asyncio.Event()
        self._access = dataclasses.replace(context.supervisor_access)
        config = TunnelConfig(
            name, context.distro, self._access, self._dial, context.supervisor_tls_name
        )
        self._tunnels = Tunnels(config, context.servers, context.supervisors)
        self._renewal_faults = FaultLog(log)
        self._dial_faults = FaultLog(log)
        self._memory_faults = FaultLog(log)

    @property
    def settled(self) -> bool:
        """Whether the relay has tried every server once, or has failed to get a certificate."""
        return self._tunnels.settled.is_set() or self._renewal_faults.message is not None

    def set_kubelet(self, kubelet: Kubelet) -> None:
        if kubelet != self._kubelet:
            log.info("the kubelet of %s has moved to %s", self._name, kubelet)
            self._kubelet, self._dial_faults = kubelet, FaultLog(log)

    def report(self) -> RelayReport:
        current = self._renewal.current
        return RelayReport(
            self._tunnels.states(),
            Certificates(client=timestamp(current.expires) if current else None),
            certificate_error=self._renewal_faults.message,
            kubelet_error=TOO_FULL if _is_full() else self._dial_faults.message,
        )

    async def run(self) -> None:
        """Get the node's certificate, then hold its tunnels and renew it, until cancelled."""
        log.info("serving %s, whose kubelet is at %s", self._name, self._kubelet)
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(self._renew())
                await self._certified.wait()
                await self._tunnels.run()
        finally:
            self._renewal.forget()

    async def _renew(self) -> None:
        context, backoff = self._context, Backoff(FIRST_RETRY, LONGEST_RETRY)
        while True:
            try:
                await self._renewal.renew(context.api, context.client_ca)
            except Unreachable as error:
                log.debug("cannot get a certificate for %s: %s", self._name, error)
                wait = jitter(FIRST_RETRY)
            except VkError as error:
                self._renewal_faults.report(f"cannot get a certificate for {self._name}: {error}")
                wait = backoff.next()
            else:
                assert self._renewal.current
                self._access.credentials = Credential(pem=self._renewal.current.pem)
                self._certified.set()
                self._renewal_faults.clear(f"the certificate of {self._name} is up to date")
                backoff.reset()
                wait = jitter(CHECK_INTERVAL)
            self._access.ca = context.supervisor_access.ca
            await asyncio.sleep(wait)

    async def _dial(self, network: str, address: str) -> socket.socket:
        """Dial the kubelet at the Node's address, when a supervisor asks for it on loopback."""
        kubelet = self._kubelet
        host, _, port = address.rpartition(":")
        if network != "tcp" or port != str(kubelet.port) or not dial.is_loopback(host.strip("[]")):
            DIALS.labels("refused").inc()
            raise tunnel.DialRefused("the hook's tunnel reaches only the node's kubelet API")
        if _is_full():
            DIALS.labels("full").inc()
            self._memory_faults.report(TOO_FULL)
            raise tunnel.DialRefused(TOO_FULL)
        self._memory_faults.clear(f"the hook takes new streams for {self._name} again")
        try:
            async with asyncio.timeout(dial.CONNECT_TIMEOUT):
                sock = await dial.connect(kubelet.ip, kubelet.port)
        except OSError as error:
            DIALS.labels("failed").inc()
            if kubelet == self._kubelet:
                self._dial_faults.report(
                    f"the hook cannot reach the kubelet of {self._name} at {kubelet}: "
                    f"{explain(error)}"
                )
            raise
        DIALS.labels("relayed").inc()
        self._dial_faults.clear(f"the kubelet of {self._name} answers again")
        return sock


def _is_full() -> bool:
    """Whether streams use so much of the memory budget that new ones are refused."""
    return BUDGET.used > BUDGET.size * REFUSE_ABOVE
