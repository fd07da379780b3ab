"""Asks the provider's DNS, which the gateway's own resolv.conf names."""

import asyncio
import ipaddress
import itertools
import logging
from dataclasses import dataclass
from pathlib import Path

import dns.asyncquery
import dns.exception
import dns.message
from dns.message import Message
from dns.name import Name
from dns.rdatatype import RdataType
from prometheus_client import Counter

from vk.errors import VkError
from vk.gateway.dns.forwarding import is_final
from vk.gateway.dns.messages import MAX_DATAGRAM

ATTEMPTS = 3  # As many as resolv.conf has servers. A lone one is asked again: datagrams get lost.
ATTEMPT_SECONDS = 1.5

ASKED = Counter(
    "vk_gateway_dns_upstream_queries_total", "Queries sent to the provider's DNS.", ["result"]
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ResolvConf:
    nameservers: tuple[str, ...]
    domain: str  # The cluster domain.


def read_resolv_conf(path: str = "/etc/resolv.conf") -> ResolvConf:
    """Read the nameservers and the cluster domain that a kubelet gave this pod.

    Raises VkError if the file is unreadable, or lacks either.
    """
    advice = "The gateway must run in a pod with dnsPolicy ClusterFirst, in a cluster with DNS."
    try:
        text = Path(path).read_text(errors="replace")
    except OSError as error:
        raise VkError(f"cannot read {path}: {error.strerror}. {advice}") from None
    nameservers: list[str] = []
    search: list[str] = []
    for line in text.splitlines():
        match line.split():
            case ["nameserver", address, *_] if _is_address(address):
                nameservers.append(address)
            case ["search", *names]:
                search = [name.lower().rstrip(".") for name in names]
    if not nameservers:
        raise VkError(f"{path} names no nameserver. {advice}")
    # A kubelet writes NAMESPACE.svc.DOMAIN, svc.DOMAIN and DOMAIN. The namespace may be `svc` too.
    for first, second in itertools.pairwise(search):
        if second.startswith("svc.") and first.partition(".")[2] == second:
            return ResolvConf(tuple(nameservers), second.removeprefix("svc."))
    for name in search:
        if name.startswith("svc."):
            return ResolvConf(tuple(nameservers), name.removeprefix("svc."))
    raise VkError(f"the search path in {path} has no entry svc.DOMAIN. {advice}")


def _is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


class Upstream:
    def __init__(self, nameservers: tuple[str, ...], port: int) -> None:
        self._nameservers = nameservers
        self._port = port
        self._preferred = 0  # The last to answer, so that a dead server delays few queries.

    async def ask(self, name: Name, kind: RdataType) -> Message | None:
        """A reply that says NOERROR or NXDOMAIN, or None if no server gives one."""
        first, declined = self._preferred, set()
        for attempt in range(ATTEMPTS):
            index = (first + attempt) % len(self._nameservers)
            if index in declined:
                continue
            reply = await self._ask_one(self._nameservers[index], name, kind)
            if reply is None:
                ASKED.labels("unreachable").inc()
            elif is_final(reply):
                ASKED.labels("answered").inc()
                self._preferred = index
                return reply
            else:
                ASKED.labels("failed").inc()
                declined.add(index)
        return None

    async def _ask_one(self, server: str, name: Name, kind: RdataType) -> Message | None:
        query = dns.message.make_query(name, kind, use_edns=0, payload=MAX_DATAGRAM)
        try:
            async with asyncio.timeout(ATTEMPT_SECONDS):
                reply, _ = await dns.asyncquery.udp_with_fallback(
                    query, server, port=self._port, ignore_unexpected=True, ignore_errors=True
                )
        except (OSError, EOFError, dns.exception.DNSException) as error:
            log.debug("the nameserver %s did not answer for %s: %r", server, name, error)
            return None
        return reply
