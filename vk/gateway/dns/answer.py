"""The content of a response, apart from its wire format."""

from dataclasses import dataclass

from dns.name import Name
from dns.rcode import Rcode
from dns.rdata import Rdata, get_rdata_class
from dns.rdataclass import IN
from dns.rdatatype import RdataType
from dns.rrset import RRset, from_rdata

TTL = 5  # CoreDNS's default for a cluster's names.
# More than a datagram holds, so that an answer that was cut is also marked as truncated.
MAX_DATAGRAM_RECORDS = 80


@dataclass(frozen=True)
class Answer:
    rcode: Rcode = Rcode.NOERROR
    records: tuple[RRset, ...] = ()
    authority: tuple[RRset, ...] = ()
    additional: tuple[RRset, ...] = ()
    authoritative: bool = False
    alias: Name | None = None  # The records end in a CNAME to this name, which is yet to be asked.


FAILURE = Answer(Rcode.SERVFAIL)


def record(kind: RdataType, *fields: object) -> Rdata:
    """A record's data, from its fields in the order of a zone file."""
    made: Rdata = get_rdata_class(IN, kind)(IN, kind, *fields)  # type: ignore[no-untyped-call]
    return made


def start_of_authority(apex: Name) -> RRset:
    """The SOA record. Nobody transfers the zone, so only its last field, a TTL, has any effect."""
    server, mailbox = Name((b"ns", b"dns", *apex.labels)), Name((b"hostmaster", *apex.labels))
    return from_rdata(apex, TTL, record(RdataType.SOA, server, mailbox, 1, 7200, 1800, 86400, TTL))
