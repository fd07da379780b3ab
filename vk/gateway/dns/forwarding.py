"""What to ask the provider's DNS, and how much of its reply to pass on. Nothing here does I/O.

Both clusters may have the same domain. So the provider's Services are spelt with `svc.provider.vk`,
and no record under the consumer's domain is ever taken from the provider.
"""

from dataclasses import dataclass

import dns.name
from dns.message import Message
from dns.name import Name
from dns.rcode import Rcode
from dns.rdataclass import IN
from dns.rdatatype import RdataType
from dns.rrset import RRset, from_rdata_list

from vk.gateway.dns.answer import FAILURE, Answer, start_of_authority
from vk.gateway.dns.zone import MAX_RECORDS

PROVIDER_SERVICES = dns.name.from_text("svc.provider.vk")
MAX_ALIASES = 16  # In one answer. Content networks use up to about eight.
_POINTING = (RdataType.CNAME, RdataType.PTR, RdataType.SRV)


@dataclass(frozen=True)
class Domains:
    consumer: Name
    provider: Name

    def to_provider(self, name: Name) -> Name:
        """Return the name as the provider's DNS knows it. Raises NameTooLong if it does not fit."""
        return _replace_suffix(name, PROVIDER_SERVICES, Name((b"svc", *self.provider.labels)))

    def from_provider(self, name: Name) -> Name:
        """Replace the suffix svc.PROVIDER-DOMAIN with svc.provider.vk. Other names stay."""
        return _replace_suffix(name, Name((b"svc", *self.provider.labels)), PROVIDER_SERVICES)


def _replace_suffix(name: Name, old: Name, new: Name) -> Name:
    return name.relativize(old).concatenate(new) if name.is_subdomain(old) else name


def answer_from_reply(
    reply: Message, name: Name, kind: RdataType, domains: Domains, limit: int = MAX_RECORDS
) -> Answer:
    """The part of the provider's reply that answers the question, under the name that was asked."""
    records: list[RRset] = []
    for _ in range(MAX_ALIASES):
        owner = domains.to_provider(name)
        here = [each for each in reply.answer if each.name == owner and each.rdclass == IN]
        wanted = [each for each in here if kind in (each.rdtype, RdataType.ANY)]
        aliases = [each for each in here if each.rdtype == RdataType.CNAME]
        remaining = limit
        for each in wanted or aliases[:1]:
            if remaining > 0:
                records.append(_renamed(each, name, domains, remaining))
                remaining -= len(each)
        if wanted:
            return Answer(records=tuple(records))
        if not aliases:
            return Answer(reply.rcode(), tuple(records), _authority(reply, name))
        name = records[-1][0].target
        if name.is_subdomain(domains.consumer):
            return Answer(records=tuple(records), alias=name)
    return FAILURE


def _renamed(records: RRset, name: Name, domains: Domains, limit: int) -> RRset:
    """Return at most `limit` records under `name`, with targets as offloaded pods spell them."""
    rdatas = list(records)[:limit]
    # Only these two kinds of answer come from the provider's own zone. Elsewhere, a name that ends
    # in the shared domain means the asker's cluster, as it would to a pod in the consumer.
    from_cluster = name.is_subdomain(PROVIDER_SERVICES) or records.rdtype == RdataType.PTR
    if from_cluster and records.rdtype in _POINTING:
        rdatas = [each.replace(target=domains.from_provider(each.target)) for each in rdatas]
    return from_rdata_list(name, records.ttl, rdatas)


def _authority(reply: Message, name: Name) -> tuple[RRset, ...]:
    """The SOA record that lets a client cache the absence of `name`."""
    if name.is_subdomain(PROVIDER_SERVICES):
        return (start_of_authority(PROVIDER_SERVICES),)
    starts = (each for each in reply.authority if each.rdtype == RdataType.SOA)
    return tuple(each for each in starts if name.is_subdomain(each.name))[:1]


def is_final(reply: Message) -> bool:
    """True for NOERROR and NXDOMAIN. After any other code, another nameserver may do better."""
    return reply.rcode() in (Rcode.NOERROR, Rcode.NXDOMAIN)
