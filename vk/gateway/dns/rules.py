"""The consumer's names, by Kubernetes' specification of DNS-based service discovery.

Nothing here does I/O. A path is a name's labels below the cluster domain, in lower case.
"""

import contextlib
import enum
import ipaddress
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import dns.exception
import dns.name
import dns.reversename
from dns.name import Name
from dns.rcode import Rcode
from dns.rdata import Rdata
from dns.rdatatype import RdataType
from dns.rrset import RRset, from_rdata, from_rdata_list

from vk.gateway.dns.answer import TTL, Answer, record, start_of_authority
from vk.gateway.dns.zone import Client, Member, Port, Service, Zone

SPECIFICATION = "1.1.0"
TOTAL_WEIGHT = 100  # CoreDNS divides this among the SRV records of an answer.

Path = tuple[str, ...]


class Unanswered(enum.Enum):
    NOT_YET = enum.auto()  # The zone will soon know.
    NOT_OURS = enum.auto()


@dataclass(frozen=True)
class _Host:
    """What an SRV or a PTR record can point at."""

    path: Path
    addresses: tuple[str, ...]
    ports: tuple[Port, ...] = ()


@dataclass(frozen=True)
class _Node:
    """What one name has. A name that only has others below it has nothing, but still exists."""

    addresses: Sequence[str] = ()
    targets: Sequence[tuple[_Host, int]] = ()  # Of SRV records, each with its port.
    alias: Name | None = None
    others: Sequence[Rdata] = ()


def look_up(zone: Zone, client: Client, name: Name, kind: RdataType) -> Answer | Unanswered:
    """What the zone tells this client. Raises DNSException if it holds a name too long for DNS."""
    if not zone.domain:
        return Unanswered.NOT_YET
    domain = dns.name.from_text(zone.domain)
    if not name.is_subdomain(domain):
        node = _outside(zone, client, name, domain)
        return _answer(node, name, kind, domain, name) if node else Unanswered.NOT_OURS
    path = _path(name, domain)
    if node := _inside(zone, client, path, domain):
        return _answer(node, name, kind, domain, domain)
    if _is_pending(zone, path):
        return Unanswered.NOT_YET
    return Answer(Rcode.NXDOMAIN, authority=(start_of_authority(domain),), authoritative=True)


def _path(name: Name, domain: Name) -> Path:
    return tuple(label.lower().decode("latin-1") for label in name.labels[: -len(domain)])


def _name(path: Path, domain: Name) -> Name:
    return dns.name.from_text(".".join(path), domain)


def _is_pending(zone: Zone, path: Path) -> bool:
    match path:
        case (*_, name, namespace, "svc") if service := zone.services.get((namespace, name)):
            return service.pending
    return False


def _own_host(client: Client) -> _Host | None:
    """The full name of a pod with a subdomain, which a kubelet would put in its /etc/hosts."""
    path = (client.hostname, client.subdomain, client.namespace, "svc")
    return _Host(path, client.addresses) if client.hostname and client.subdomain else None


def _outside(zone: Zone, client: Client, name: Name, domain: Name) -> _Node | None:
    """The client's bare hostname, or the reverse name of an address in the zone."""
    own = _own_host(client)
    if own and _path(name, dns.name.root) == (client.hostname,):
        return _Node(alias=_name(own.path, domain))
    if not (address := _reversed_address(name)):
        return None
    if own and address in own.addresses:
        paths = [own.path]
    else:
        hosts = (host for key, service in zone.services.items() for host in _hosts(*key, service))
        paths = [host.path for host in hosts if address in host.addresses]
    pointers = [record(RdataType.PTR, _name(path, domain)) for path in paths]
    return _Node(others=pointers) if pointers else None


def _reversed_address(name: Name) -> str | None:
    with contextlib.suppress(dns.exception.DNSException, ValueError):
        address = dns.reversename.to_address(name.canonicalize())
        # dnspython also takes a part of an IPv6 address for the whole.
        if dns.reversename.from_address(address) == name:
            return address
    return None


def _inside(zone: Zone, client: Client, path: Path, domain: Name) -> _Node | None:
    own = _own_host(client)
    if own and path == (client.hostname, client.namespace, "svc"):
        # This is how the short hostname arrives. As in /etc/hosts, it hides a Service's name.
        return _Node(alias=_name(own.path, domain))
    node = _shared(zone, client, path, domain)
    if own and path == own.path:
        return replace(node or _Node(), addresses=own.addresses)
    return node


def _shared(zone: Zone, client: Client, path: Path, domain: Name) -> _Node | None:
    match path:
        case ():
            return _Node(others=list(start_of_authority(domain)))
        case ("dns-version",):
            return _Node(others=[record(RdataType.TXT, [SPECIFICATION])])
        case ("svc",) | ("pod",):
            return _Node()
        case (namespace, "svc"):
            known = namespace == client.namespace or any(namespace == n for n, _ in zone.services)
            return _Node() if known else None
        case (*below, name, namespace, "svc") if service := zone.services.get((namespace, name)):
            if service.external_name:
                return None if below else _Node(alias=dns.name.from_text(service.external_name))
            return _of_service(list(_hosts(namespace, name, service)), below)
        case (namespace, "pod"):
            known = zone.routed or any(namespace == pod.namespace for pod in zone.clients.values())
            return _Node() if known else None
        case (label, namespace, "pod") if address := _undashed(label):
            # Without routes, a consumer's pod's address leads to a stranger in the provider.
            pod = zone.clients.get(address)
            if zone.routed or (pod and pod.namespace == namespace):
                return _Node(addresses=[address])
    return None


def _hosts(namespace: str, name: str, service: Service) -> Iterator[_Host]:
    path = (name, namespace, "svc")
    if service.addresses:
        yield _Host(path, service.addresses, service.ports)
    for member in service.members:
        for hostname, addresses in _hostnames(member):
            yield _Host((hostname, *path), addresses, member.ports)


def _hostnames(member: Member) -> list[tuple[str, tuple[str, ...]]]:
    if member.hostname and member.addresses:
        return [(member.hostname, member.addresses)]
    return [(each.replace(".", "-").replace(":", "-"), (each,)) for each in member.addresses]


def _undashed(label: str) -> str | None:
    for separator in ".:":
        with contextlib.suppress(ValueError):
            address = str(ipaddress.ip_address(label.replace("-", separator)))
            return None if "%" in address else address  # Python also accepts a scope.
    return None


def _of_service(hosts: list[_Host], below: Sequence[str]) -> _Node | None:
    """The Service's own name, or the one with these labels before it."""
    ports = [(host, port) for host in hosts for port in host.ports if port.name]
    match below:
        case []:
            return _of_hosts(hosts)
        case [protocol] if protocol.startswith("_"):
            return _Node() if any(protocol == _labels(port)[1] for _, port in ports) else None
        case [hostname]:
            return _of_hosts([host for host in hosts if host.path[:-3] == (hostname,)])
    targets = [(host, port.port) for host, port in ports if _labels(port) == tuple(below)]
    return _Node(targets=targets) if targets else None


def _labels(port: Port) -> tuple[str, str]:
    return f"_{port.name}", f"_{port.protocol.lower()}"


def _of_hosts(hosts: list[_Host]) -> _Node | None:
    # The specification has no SRV records here, but CoreDNS does, and databases find peers by them.
    targets = [(host, port.port) for host in hosts for port in host.ports]
    addresses = [address for host in hosts for address in host.addresses]
    return _Node(addresses, targets) if hosts else None


def _answer(node: _Node, name: Name, kind: RdataType, domain: Name, apex: Name) -> Answer:
    if node.alias is not None:
        pointer = from_rdata(name, TTL, record(RdataType.CNAME, node.alias))
        alias = None if kind in (RdataType.CNAME, RdataType.ANY) else node.alias
        return Answer(records=(pointer,), authoritative=True, alias=alias)
    found = [*node.others, *_address_records(node.addresses)]
    additional: list[RRset] = []
    if kind is RdataType.SRV:
        weight = max(1, TOTAL_WEIGHT // max(1, len(node.targets)))
        names = {host: _name(host.path, domain) for host, _ in node.targets}
        found += [record(kind, 0, weight, port, names[host]) for host, port in node.targets]
        for host, target in names.items():
            additional += _sets(target, _address_records(host.addresses))
    if records := _sets(name, [each for each in found if kind in (each.rdtype, RdataType.ANY)]):
        return Answer(records=records, additional=tuple(additional), authoritative=True)
    return Answer(authority=(start_of_authority(apex),), authoritative=True)


def _address_records(addresses: Iterable[str]) -> list[Rdata]:
    return [record(RdataType.AAAA if ":" in each else RdataType.A, each) for each in addresses]


def _sets(name: Name, records: list[Rdata]) -> tuple[RRset, ...]:
    kinds = sorted({each.rdtype for each in records})
    return tuple(
        from_rdata_list(name, TTL, [each for each in records if each.rdtype == kind])
        for kind in kinds
    )
