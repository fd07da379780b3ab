"""The consumer's names, by Kubernetes' specification of DNS-based service discovery.

Nothing here does I/O.
"""

import contextlib
import enum
import ipaddress
import itertools
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import dns.exception
import dns.name
import dns.reversename
from dns.name import Name
from dns.rcode import Rcode
from dns.rdata import Rdata
from dns.rdatatype import RdataType
from dns.rrset import RRset, from_rdata, from_rdata_list

from vk.gateway.dns.answer import (
    MAX_DATAGRAM_RECORDS,
    TTL,
    Answer,
    record,
    start_of_authority,
)
from vk.gateway.dns.zone import MAX_RECORDS, Client, Host, Path, Zone

SPECIFICATION = "1.1.0"
TOTAL_WEIGHT = 100  # CoreDNS divides this among the SRV records of an answer.

T = TypeVar("T")


class Unanswered(enum.Enum):
    NOT_YET = enum.auto()  # The zone will soon know.
    OUTSIDE_ZONE = enum.auto()


class _Question(NamedTuple):
    name: Name
    kind: RdataType
    limit: int


@dataclass(frozen=True)
class _Node:
    """The data of one name, as one client sees it."""

    addresses: Sequence[str] = ()
    targets: Sequence[tuple[Host, int]] = ()  # Of SRV records, each with its port.
    alias: Name | None = None
    others: Sequence[Rdata] = ()


def look_up(
    zone: Zone, client: Client, name: Name, kind: RdataType, limit: int = MAX_RECORDS
) -> Answer | Unanswered:
    """Return the zone's answer for this client, in at most `limit` records, or why it has none.

    Raises DNSException if the zone holds a name too long for DNS.
    """
    if not zone.domain:
        return Unanswered.NOT_YET
    domain, question = dns.name.from_text(zone.domain), _Question(name, kind, limit)
    if not name.is_subdomain(domain):
        node = _outside(zone, client, name, domain, limit)
        return _answer(node, question, domain, name) if node else Unanswered.OUTSIDE_ZONE
    path = _path(name, domain)
    if node := _inside(zone, client, path, domain):
        return _answer(node, question, domain, domain)
    if _is_pending(zone, path):
        return Unanswered.NOT_YET
    return Answer(Rcode.NXDOMAIN, authority=(start_of_authority(domain),), authoritative=True)


def _path(name: Name, domain: Name) -> Path:
    """Return the name's labels before `domain`, in lower case."""
    return tuple(label.lower().decode("latin-1") for label in name.labels[: -len(domain)])


def _name(path: Path, domain: Name) -> Name:
    """Return the DNS name that the labels of `path` make under `domain`."""
    return dns.name.from_text(".".join(path), domain)


def _is_pending(zone: Zone, path: Path) -> bool:
    """Whether the name is at or under a Service that the zone marks as pending."""
    match path:
        case (*_, name, namespace, "svc") if service := zone.services.get((namespace, name)):
            return service.pending
    return False


def _own_host(client: Client) -> Host | None:
    """The full name of a pod with a subdomain, which a kubelet would put in its /etc/hosts."""
    path = (client.hostname, client.subdomain, client.namespace, "svc")
    return Host(path, client.addresses) if client.hostname and client.subdomain else None


def _outside(zone: Zone, client: Client, name: Name, domain: Name, limit: int) -> _Node | None:
    """Look up a name outside the cluster domain: the client's hostname, or a reverse name."""
    own = _own_host(client)
    if own and _path(name, dns.name.root) == (client.hostname,):
        return _Node(alias=_name(own.path, domain))
    if not (address := _reversed_address(name)):
        return None
    paths = [own.path] if own and address in own.addresses else zone.pointers.get(address, [])
    pointers = [record(RdataType.PTR, _name(path, domain)) for path in _sample(paths, limit)]
    return _Node(others=pointers) if pointers else None


def _reversed_address(name: Name) -> str | None:
    with contextlib.suppress(dns.exception.DNSException, ValueError):
        address = dns.reversename.to_address(name.canonicalize())
        # dnspython also takes a part of an IPv6 address for the whole.
        if dns.reversename.from_address(address) == name:
            return address
    return None


def _inside(zone: Zone, client: Client, path: Path, domain: Name) -> _Node | None:
    """Look up a name under the cluster domain, including the client's own names."""
    own = _own_host(client)
    if own and client.asks_for_hostname and path == (client.hostname, client.namespace, "svc"):
        # This is how the short hostname arrives. As in /etc/hosts, it hides a Service's name.
        return _Node(alias=_name(own.path, domain))
    node = _shared(zone, client, path, domain)
    if own and path == own.path:
        return replace(node or _Node(), addresses=own.addresses)
    return node


def _shared(zone: Zone, client: Client, path: Path, domain: Name) -> _Node | None:
    """Look up a name under the cluster domain, apart from the client's own names."""
    match path:
        case ():
            return _Node(others=list(start_of_authority(domain)))
        case ("dns-version",):
            return _Node(others=[record(RdataType.TXT, [SPECIFICATION])])
        case ("svc",) | ("pod",):
            return _Node()
        case (namespace, "svc"):
            known = namespace == client.namespace or path in zone.nodes
            return _Node() if known else None
        case (*below, name, namespace, "svc") if service := zone.services.get((namespace, name)):
            if service.external_name:
                return None if below else _Node(alias=dns.name.from_text(service.external_name))
            node = zone.nodes.get(path)
            return _Node(node.addresses, node.targets) if node else None
        case (namespace, "pod"):
            known = namespace == client.namespace or (namespace, "svc") in zone.nodes
            return _Node() if known or zone.routed else None
        case (label, namespace, "pod") if address := _undashed(label):
            # Without routes, a consumer's pod's address leads somewhere else in the provider.
            pod = zone.clients.get(address)
            if zone.routed or (pod and pod.namespace == namespace):
                return _Node(addresses=[address])
    return None


def _undashed(label: str) -> str | None:
    """Return the IP address that a label such as 10-0-0-1 spells, or None."""
    for separator in ".:":
        with contextlib.suppress(ValueError):
            address = str(ipaddress.ip_address(label.replace("-", separator)))
            return None if "%" in address else address  # Python also accepts a scope.
    return None


def _sample(items: Sequence[T], limit: int) -> Sequence[T]:
    """Return at most `limit` items, chosen at random so that every member gets its share."""
    return items if len(items) <= limit else random.sample(items, limit)


def _answer(node: _Node, question: _Question, domain: Name, apex: Name) -> Answer:
    """Return the node's alias, or else its records of the type that the question asks for."""
    name, kind, limit = question
    if node.alias is not None:
        pointer = from_rdata(name, TTL, record(RdataType.CNAME, node.alias))
        alias = None if kind in (RdataType.CNAME, RdataType.ANY) else node.alias
        return Answer(records=(pointer,), authoritative=True, alias=alias)
    found = list(node.others)
    additional: list[RRset] = []
    if kind in (RdataType.A, RdataType.AAAA, RdataType.ANY):
        asked = [each for each in node.addresses if kind in (_kind_of(each), RdataType.ANY)]
        found += _address_records(_sample(asked, limit))
    elif kind is RdataType.SRV:
        weight = max(1, TOTAL_WEIGHT // max(1, len(node.targets)))
        targets = _sample(node.targets, limit)
        names = {host: _name(host.path, domain) for host in dict(targets)}
        found += [record(kind, 0, weight, port, names[host]) for host, port in targets]
        # A client can ask for the addresses that are left out.
        for host, target in itertools.islice(names.items(), MAX_DATAGRAM_RECORDS):
            additional += _sets(target, _address_records(host.addresses))
    if records := _sets(name, [each for each in found if kind in (each.rdtype, RdataType.ANY)]):
        return Answer(records=records, additional=tuple(additional), authoritative=True)
    return Answer(authority=(start_of_authority(apex),), authoritative=True)


def _kind_of(address: str) -> RdataType:
    """Return the record type for an address: AAAA or A."""
    return RdataType.AAAA if ":" in address else RdataType.A


def _address_records(addresses: Iterable[str]) -> list[Rdata]:
    return [record(_kind_of(each), each) for each in addresses]


def _sets(name: Name, records: list[Rdata]) -> tuple[RRset, ...]:
    """Group the records into one RRset for each type."""
    kinds = sorted({each.rdtype for each in records})
    return tuple(
        from_rdata_list(name, TTL, [each for each in records if each.rdtype == kind])
        for kind in kinds
    )
