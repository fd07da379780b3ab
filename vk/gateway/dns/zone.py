"""What the server answers from. Addresses are in canonical form, as Kubernetes writes them."""

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Port:
    name: str  # May be empty.
    protocol: str  # "TCP", "UDP" or "SCTP".
    port: int


@dataclass(frozen=True)
class Member:
    """A ready endpoint of a headless Service."""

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


@dataclass(frozen=True)
class Zone:
    domain: str  # The consumer's cluster domain. Empty until it is known.
    services: Mapping[tuple[str, str], Service]  # By namespace and name.
    clients: Mapping[str, Client]  # By address.
    routed: bool = False  # Pods' addresses mean the same in both clusters.
