"""Answers one question, from the zone and from the provider's DNS, following CNAMEs across both."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace

import dns.exception
import dns.name
from dns.message import Message
from dns.name import Name
from dns.rdatatype import RdataType

from vk.gateway.dns.answer import FAILURE, MAX_DATAGRAM_RECORDS, Answer
from vk.gateway.dns.forwarding import MAX_ALIASES, Domains, answer_from_reply
from vk.gateway.dns.rules import Unanswered, look_up
from vk.gateway.dns.slots import Full, Slots
from vk.gateway.dns.zone import MAX_RECORDS, Client, Zone

DEADLINE = 4.0  # A client's resolver gives up after 5 s.
PENDING_SECONDS = 2.0  # A new Service's copy has its address within a round trip or two.
POLL_SECONDS = 0.1
# Only pending and forwarded queries wait, so names that the zone holds are always answered at once.
MAX_PENDING, MAX_PENDING_EACH = 256, 64
MAX_FORWARDED, MAX_FORWARDED_EACH = 512, 128  # Each holds a socket.

Ask = Callable[[Name, RdataType], Awaitable[Message | None]]

log = logging.getLogger(__name__)


class Resolver:
    def __init__(self, zone: Callable[[], Zone], provider_domain: str, ask: Ask) -> None:
        self._zone = zone
        self._provider_domain = dns.name.from_text(provider_domain)
        self._ask = ask
        self._pending = Slots("pending", MAX_PENDING, MAX_PENDING_EACH)
        self._forwarded = Slots("forwarded", MAX_FORWARDED, MAX_FORWARDED_EACH)

    async def resolve(
        self, source: str, client: Client, name: Name, kind: RdataType, *, datagram: bool = False
    ) -> Answer:
        """Answer a question, following CNAMEs.

        A timeout or a failure gives SERVFAIL, so that no client concludes that the name is absent.
        """
        limit = MAX_DATAGRAM_RECORDS if datagram else MAX_RECORDS
        try:
            async with asyncio.timeout(DEADLINE):
                answer = await self._step(source, client, name, kind, limit)
                while answer.alias is not None:
                    if len(answer.records) > MAX_ALIASES:
                        return FAILURE
                    rest = await self._step(source, client, answer.alias, kind, limit)
                    records = answer.records + rest.records
                    answer = replace(rest, records=records, authoritative=answer.authoritative)
                return answer
        except (TimeoutError, Full, dns.exception.DNSException) as error:
            log.debug("no answer to %s for %s: %r", source, name, error)
            return FAILURE

    async def _step(
        self, source: str, client: Client, name: Name, kind: RdataType, limit: int
    ) -> Answer:
        """Look up one name: in the zone, waiting if it is pending, or else in the provider."""
        zone = self._zone()
        found = look_up(zone, client, name, kind, limit)
        if found is Unanswered.NOT_YET:
            with self._pending.take(source, client.namespace):
                async with asyncio.timeout(PENDING_SECONDS):
                    while found is Unanswered.NOT_YET:
                        await asyncio.sleep(POLL_SECONDS)
                        zone = self._zone()
                        found = look_up(zone, client, name, kind, limit)
        if isinstance(found, Answer):
            return found
        domains = Domains(dns.name.from_text(zone.domain), self._provider_domain)
        with self._forwarded.take(source, client.namespace):
            reply = await self._ask(domains.to_provider(name), kind)
        return FAILURE if reply is None else answer_from_reply(reply, name, kind, domains, limit)
