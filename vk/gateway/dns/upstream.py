"""Asks the provider's DNS, which the gateway's own resolv.conf names."""

import asyncio
import logging

import dns.asyncquery
import dns.exception
import dns.message
from dns.message import Message
from dns.name import Name
from dns.rdatatype import RdataType
from prometheus_client import Counter

from vk.gateway.dns.forwarding import is_final
from vk.gateway.dns.messages import MAX_DATAGRAM

ATTEMPTS = 3  # As many as resolv.conf has servers. A lone one is asked again: datagrams get lost.
ATTEMPT_SECONDS = 1.5

ASKED = Counter(
    "vk_gateway_dns_upstream_queries_total", "Queries sent to the provider's DNS.", ["result"]
)

log = logging.getLogger(__name__)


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
