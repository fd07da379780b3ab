"""The data that the DNS server answers from. Addresses are canonical, as in Kubernetes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

# Each record of an answer costs time on the loop. About this many SRV records fill a message.
MAX_RECORDS = 1000

Path = tuple[str, ...]  # A name's labels below the cluster domain, in lower case.


@dataclass(frozen=True)
class Port:
    name: str  # May be empty.
    protocol: str  # "TCP", "UDP" or "SCTP".
    port: int


@dataclass(frozen=True)
class Member:
    """A ready endpoint that has a name of its own below its Service's."""

    hostname: str  # If empty, it is named by its address, with dashes.
    addresses: tuple[str, ...]
    ports: tuple[Port, ...]


@dataclass(frozen=True)
class Service:
    addresses: tuple[str, ...] = ()
    ports: tuple[Port, ...] = ()
    members: tuple[Member, ...] = ()
    external_name: str = ""
    pending: bool = False  # It exists in the consumer, but has no address here yet.


@dataclass(frozen=True)
class Client:
    """An offloaded pod. Its namespace is the consumer's."""

    namespace: str
    hostname: str
    subdomain: str
    addresses: tuple[str, ...]
    asks_for_hostname: bool = False  # Its /etc/hosts lacks its own name.


@dataclass(frozen=True)
class Host:
    """What an SRV or a PTR record can point at."""

    path: Path
    addresses: tuple[str, ...]


@dataclass
class Node:
    """The records of one name. A name that only has others below it exists, with no records."""

    addresses: list[str] = field(default_factory=list)
    targets: list[tuple[Host, int]] = field(default_factory=list)  # Of SRV records, with the port.


@dataclass(frozen=True)
class Zone:
    """The consumer's Services and the clients. Services are indexed by name and address here.

    The indexes are built once, so that no query has to scan the Services.
    """

    domain: str  # The consumer's cluster domain. Empty until it is known.
    services: Mapping[tuple[str, str], Service]  # By namespace and name.
    clients: Mapping[str, Client]  # By address.
    routed: bool = False  # Pods' addresses mean the same in both clusters.
    nodes: dict[Path, Node] = field(init=False, default_factory=dict)
    pointers: dict[str, list[Path]] = field(init=False, default_factory=dict)  # By address.

    def __post_init__(self) -> None:
        for (namespace, name), service in self.services.items():
            self.nodes.setdefault((namespace, "svc"), Node())
            for host, ports in _hosts((name, namespace, "svc"), service):
                # The name of a Service with a ClusterIP does not stand for its members.
                alone = bool(service.addresses) and host.path != (name, namespace, "svc")
                self._add(host, ports, alone=alone)

    def _add(self, host: Host, ports: tuple[Port, ...], *, alone: bool) -> None:
        """Add a host's address, SRV and PTR records to the zone.

        Unless `alone`, the name of the host's Service gets the address and SRV records too.
        """
        service = host.path[-3:]
        # The specification has no SRV records at these names, but CoreDNS does, and databases
        # find their peers by them.
        for path in {host.path} if alone else {service, host.path}:
            node = self.nodes.setdefault(path, Node())
            node.addresses += host.addresses
            node.targets += [(host, port.port) for port in ports]
        for port in ports:
            if port.name and not alone:
                protocol = (f"_{port.protocol.lower()}", *service)
                self.nodes.setdefault(protocol, Node())
                named = self.nodes.setdefault((f"_{port.name}", *protocol), Node())
                named.targets.append((host, port.port))
        for address in host.addresses:
            self.pointers.setdefault(address, []).append(host.path)


def _hosts(path: Path, service: Service) -> Iterator[tuple[Host, tuple[Port, ...]]]:
    """Yield each host of a Service with its ports: the ClusterIPs, and each member."""
    if service.addresses:
        yield Host(path, service.addresses), service.ports
    for member in service.members:
        if member.hostname and member.addresses:
            yield Host((member.hostname, *path), member.addresses), member.ports
            continue
        for each in member.addresses:
            yield Host((each.replace(".", "-").replace(":", "-"), *path), (each,)), member.ports
