"""Services as one gateway describes them to the other, and the names that the link carries."""

import base64
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import orjson

from vk.copies.marks import digest
from vk.typed_json import from_json, to_json

PROTOCOLS = ("TCP", "UDP")
MAX_PORT = 65535
MAX_PACKED = 1_000_000  # A document on the link, like a ConfigMap, holds at most 1 MiB.
MAX_UNPACKED = 8 << 20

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

    @property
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
        text = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_UNPACKED)
        return from_json(kind, orjson.loads(text))
    except (zlib.error, TypeError) as error:
        raise ValueError(str(error)) from None
