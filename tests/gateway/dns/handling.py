"""What must hold for any query, and any reply from the provider's DNS. Fuzzers call `check`."""

from dataclasses import replace

import dns.message
import dns.name
from dns.rdatatype import RdataType

from tests.gateway.dns.support import STATEFUL, ZONE, reply_to
from vk.gateway.dns import messages
from vk.gateway.dns.answer import TTL, Answer
from vk.gateway.dns.forwarding import is_final
from vk.gateway.dns.resolver import Resolver

DOMAIN = dns.name.from_text(ZONE.domain)
PROVIDERS_ADDRESS = "10.43.6.6"


def samples():
    """Pairs of a query and a reply, for a fuzzer to start from."""
    shop = "shop.svc.cluster.local."
    records = (
        f"www.example.test. CNAME db.{shop}",
        f"db.{shop} A {PROVIDERS_ADDRESS}",
        f"db.{shop} SRV 0 100 5432 db.{shop}",
        f"6.6.43.10.in-addr.arpa. PTR db.{shop}",
    )
    for number, (name, kind) in enumerate(
        [
            (f"outside.{shop}", "A"),
            (f"_peer._tcp.peers.{shop}", "SRV"),
            (f"web-2.{shop}", "AAAA"),
            ("10-42-0-21.shop.pod.cluster.local", "A"),
            ("db.shop.svc.provider.vk", "SRV"),
            ("6.6.43.10.in-addr.arpa", "PTR"),
            ("6.0." + "0." * 26 + "3.4.d.f.ip6.arpa", "PTR"),
        ]
    ):
        query = dns.message.make_query(name, kind, use_edns=bool(number % 2), id=number)
        yield query.to_wire(), reply_to(query, *records).to_wire()


async def check(wire, reply_wire):
    if not (query := messages.parse(wire)):
        assert len(wire) < messages.HEADER or wire[2] & 0x80
        return

    async def ask(name, kind):
        assert not name.is_subdomain(DOMAIN) or name.labels[-4].lower() == b"svc"
        try:
            reply = dns.message.from_wire(reply_wire)
        except Exception:  # dnspython's client ignores such a datagram too.
            return None
        return reply if is_final(reply) else None

    if query.rejection is None:
        settled = {key: each for key, each in ZONE.services.items() if not each.pending}
        zone = replace(ZONE, services=settled)
        resolver = Resolver(lambda: zone, ZONE.domain, ask)
        answer = await resolver.resolve("pod", STATEFUL, query.question.name, query.question.kind)
    else:
        answer = Answer(query.rejection)
    for records in answer.records + answer.authority + answer.additional:
        if records.name.is_subdomain(DOMAIN):
            assert records.ttl == TTL
            assert records.rdtype != RdataType.A or PROVIDERS_ADDRESS not in records.to_text()
    response = messages.render(query, answer, datagram=True)
    assert len(response) <= max(query.payload or 0, messages.PLAIN_DATAGRAM)
    assert response[:2] == wire[:2] and response[2] & 0x80
    if query.question:
        assert dns.message.from_wire(response, question_only=True).question[0].name.labels == (
            query.question.name.labels
        )
