"""Services as one gateway describes them to the other, and the names that the link carries."""

import base64
import functools
import re
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import orjson

from vk.copies.marks import digest
from vk.gateway.addresses import canonical
from vk.typed_json import from_json, to_json

PROTOCOLS = ("TCP", "UDP")
MAX_PORT = 65535
MAX_PACKED = 1_000_000  # A document on the link, like a ConfigMap, holds at most 1 MiB.
MAX_UNPACKED = 8 << 20
MAX_ADDRESSES_EACH = 4  # An endpoint has one of each family, or two while its slices change.
MAX_NAME = 253

_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")

T = TypeVar("T")


@dataclass(frozen=True)
class Port:
    name: str
    protocol: str
    port: int


@dataclass(frozen=True)
class Endpoint:
    name: str  # Unique in its Service. See `endpoint_name`.
    ports: list[Port]  # Where it listens, under the names of the Service's ports.
    ready: bool = True
    serving: bool = True
    terminating: bool = False
    hostname: str = ""
    other_ports: list[Port] = field(default_factory=list)  # Its pod's, if the Service is headless.
    addresses: list[str] = field(default_factory=list)  # Sent across only if `routed`.
    routed: bool = False  # The other cluster reaches `addresses` without a gateway.
    target_ref: dict[str, str] | None = None  # Never sent across.

    @functools.cached_property
    def carried(self) -> list[Port]:
        """Each port that a gateway carries, once."""
        ports = {(p.protocol, p.port): p for p in (*self.other_ports, *self.ports)}
        usable = (p for p in ports.values() if p.protocol in PROTOCOLS and 0 < p.port <= MAX_PORT)
        return [] if self.routed else list(usable)


@dataclass(frozen=True)
class Service:
    """A Service of the consumer, with the endpoints that it has in one of the two clusters."""

    namespace: str
    name: str
    ports: list[Port] = field(default_factory=list)
    endpoints: list[Endpoint] = field(default_factory=list)
    cluster_ip: str = ""
    external_name: str = ""
    session_affinity: str = "None"

    @property
    def key(self) -> tuple[str, str]:
        return self.namespace, self.name

    @property
    def headless(self) -> bool:
        return self.cluster_ip == "None"


@dataclass(frozen=True)
class Directory:
    """All that offloaded pods may reach in the consumer."""

    domain: str = ""
    nameserver: str = ""
    servers: list[str] = field(default_factory=list)  # The URL of each API server.
    services: list[Service] = field(default_factory=list)


class Target(NamedTuple):
    """One port of one endpoint. As text, it is what a stream on the link asks for."""

    namespace: str
    service: str
    endpoint: str
    port: int
    protocol: str

    @classmethod
    def of(cls, service: Service, endpoint: Endpoint, port: Port) -> "Target":
        return cls(service.namespace, service.name, endpoint.name, port.port, port.protocol)

    @classmethod
    def parse(cls, text: str) -> "Target":
        """Raises ValueError."""
        namespace, service, endpoint, port, protocol = text.split("/")
        if not 0 < int(port) <= MAX_PORT or protocol not in PROTOCOLS:
            raise ValueError("not a port")
        return cls(namespace, service, endpoint, int(port), protocol)

    def __str__(self) -> str:
        return "/".join(map(str, self))


def endpoint_name(identity: str) -> str:
    """From a pod's UID in the consumer, or from the address of an endpoint that is no pod."""
    return digest(identity)[:12]


def flaw(service: Service) -> str | None:
    """What keeps a gateway from writing the Service's objects or serving its names, if anything."""
    alias, endpoints = service.external_name.removesuffix("."), service.endpoints
    ports = {*service.ports, *(port for each in endpoints for port in each.ports)}
    labels = {
        *service.key,
        *(each.name for each in endpoints),
        *(each.hostname for each in endpoints if each.hostname),
        *(each.name for each in ports if each.name),
        *(alias.split(".") if service.external_name else ()),
    }
    if len(alias) > MAX_NAME or not all(map(_LABEL.fullmatch, labels)):
        return "it has a name that DNS does not allow"
    if not all(p.protocol in (*PROTOCOLS, "SCTP") and 0 < p.port <= MAX_PORT for p in ports):
        return "it has a port that is not valid"
    addresses = {address for each in endpoints for address in each.addresses}
    crowded = any(len(each.addresses) > MAX_ADDRESSES_EACH for each in endpoints)
    if crowded or any(canonical(each) != each for each in addresses):
        return "it has an address that is not valid"
    return None


def pack(value: object) -> str:
    """A dataclass, compressed, as a ConfigMap's `binaryData` holds it."""
    return measure(value)[0]


def measure(value: object) -> tuple[str, float]:
    """What `pack` gives, and how much of one document that takes. Over 1, it does not fit."""
    text = orjson.dumps(to_json(value))
    packed = base64.b64encode(zlib.compress(text)).decode()
    return packed, max(len(packed) / MAX_PACKED, len(text) / MAX_UNPACKED)


def unpack(kind: type[T], packed: str | bytes) -> T:
    """Raises ValueError."""
    try:
        return from_json(kind, _inflate(packed))
    except TypeError as error:
        raise ValueError(str(error)) from None


def unpack_directory(packed: str) -> tuple[Directory, dict[tuple[str, str], str]]:
    """The directory, and the flaw of each Service that is left out of it.

    Raises ValueError if the document is no directory at all.
    """
    document = _inflate(packed)
    if not isinstance(document, dict) or not isinstance(
        entries := document.pop("services", 0), list
    ):
        raise ValueError("it has no list of Services")
    directory, flaws = from_json(Directory, document), {}
    for entry in entries:
        try:
            service = from_json(Service, entry)
            # A list with one bad item is read as empty.
            lists = {"ports": service.ports, "endpoints": service.endpoints}
            whole = all(items or not entry.get(name) for name, items in lists.items())
        except TypeError:
            service, whole = Service("?", "?"), False
        if cause := flaw(service) if whole else "its description cannot be read":
            flaws[service.namespace[:MAX_NAME], service.name[:MAX_NAME]] = cause
        else:
            directory.services.append(service)
    return directory, flaws


def _inflate(packed: str | bytes) -> object:
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_UNPACKED)
    except zlib.error as error:
        raise ValueError(str(error)) from None
    return orjson.loads(text)
