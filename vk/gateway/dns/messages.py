"""Reads a query and writes its response. Nothing here does I/O."""

import random
from dataclasses import dataclass

import dns.exception
import dns.flags
import dns.message
import dns.opcode
import dns.rrset
import dns.wire
from dns.name import Name
from dns.rcode import Rcode
from dns.rdataclass import RdataClass
from dns.rdatatype import RdataType

from vk.gateway.dns.answer import Answer

HEADER = 12
PLAIN_DATAGRAM = 512  # All that a client without EDNS accepts.
MAX_DATAGRAM = 1232  # Not fragmented even at IPv6's smallest MTU.
MAX_MESSAGE = 65535


@dataclass(frozen=True)
class Question:
    name: Name
    kind: RdataType
    rdclass: RdataClass


@dataclass(frozen=True)
class Query:
    id: int
    flags: int
    question: Question | None = None
    payload: int | None = None  # The largest datagram that the client takes, if it speaks EDNS.
    rejection: Rcode | None = None  # Why it cannot be served. Otherwise there is a question.


def parse(wire: bytes) -> Query | None:
    """Parse a query. Return None for a message that must get no response.

    That is one too short for a header, or a response, since answering a response could start a
    loop.

    dnspython's own reader would decode any record that a client adds, and cache a class for each
    new type. Only the question and the EDNS header are needed.
    """
    if len(wire) < HEADER:
        return None
    parser = dns.wire.Parser(wire)
    number, flags, questions, answers, authorities, additions = parser.get_struct("!6H")
    if flags & dns.flags.QR:
        return None
    if dns.opcode.from_flags(flags) != dns.opcode.QUERY:
        return Query(number, flags, rejection=Rcode.NOTIMP)
    malformed = Query(number, flags, rejection=Rcode.FORMERR)
    if (questions, answers, authorities) != (1, 0, 0) or additions > 1:
        return malformed
    payload, version = None, 0
    try:
        name, (kind, rdclass) = parser.get_name(), parser.get_struct("!HH")
        if additions:
            root, added, payload, _, version, _ = parser.get_struct("!BHHBBH")
            parser.get_counted_bytes(2)
            if (root, added) != (0, RdataType.OPT):
                return malformed
    except dns.exception.DNSException:
        return malformed
    question = Question(name, RdataType.make(kind), RdataClass.make(rdclass))
    return Query(number, flags, question, payload, _rejection(question, version))


def _rejection(question: Question, edns_version: int) -> Rcode | None:
    """Return the DNS error code for a query that is not supported, or None if it is."""
    if edns_version:
        return Rcode.BADVERS
    if question.rdclass != RdataClass.IN or question.kind in (RdataType.AXFR, RdataType.IXFR):
        return Rcode.REFUSED
    return None


def render(query: Query, answer: Answer, *, datagram: bool) -> bytes:
    """Encode the response to `query`, truncated to the size that the client accepts."""
    response = dns.message.Message(query.id)
    response.flags = dns.flags.QR | dns.flags.RA | (query.flags & (dns.flags.RD | dns.flags.CD))
    if answer.authoritative:
        response.flags |= dns.flags.AA
    response.set_opcode(dns.opcode.from_flags(query.flags))
    if query.payload is not None:
        response.use_edns(0, payload=MAX_DATAGRAM)
    response.set_rcode(answer.rcode)
    if asked := query.question:
        response.question = [dns.rrset.RRset(asked.name, asked.rdclass, asked.kind)]
    # One by one, so that a truncated answer keeps what fits: older musl never asks again over TCP.
    response.answer = [
        dns.rrset.from_rdata(records.name, records.ttl, record)
        for records in answer.records
        for record in random.sample(list(records), len(records))
    ]
    response.authority = list(answer.authority)
    response.additional = list(answer.additional)
    accepted = min(max(query.payload or 0, PLAIN_DATAGRAM), MAX_DATAGRAM)
    return response.to_wire(max_size=accepted if datagram else MAX_MESSAGE, prefer_truncation=True)
