"""Services as one gateway describes them to the other, and the names that the link carries."""

import base64
import contextlib
import functools
import re
import zlib
from typing import NamedTuple, TypeVar

import msgspec

from vk.copies.marks import digest
from vk.gateway.addresses import canonical
from vk.peering.ranges import Blocks, Cidrs

PROTOCOLS = ("TCP", "UDP")
MAX_PORT = 65535
MAX_PACKED = 1_000_000  # A document on the link, like a ConfigMap, holds at most 1 MiB.
MAX_UNPACKED = 8 << 20
MAX_ADDRESSES_EACH = 4  # An endpoint has one of each family, or two while its slices change.
MAX_NAME = 253

_LABEL = re.compile(r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?")

T = TypeVar("T")


class Port(msgspec.Struct, frozen=True):
    name: str
    protocol: str
    port: int


class Endpoint(msgspec.Struct, frozen=True, rename="camel", dict=True):
    name: str  # Unique in its Service. See `endpoint_name`.
    ports: list[Port]  # Where it listens, under the names of the Service's ports.
    ready: bool = True
    serving: bool = True
    terminating: bool = False
    hostname: str = ""
    other_ports: list[Port] = []  # All its pod's ports, if the Service is headless.
    addresses: list[str] = []  # Sent across only if the other cluster may dial them.
    routed: bool = False  # The other cluster reaches `addresses` without a gateway.
    target_ref: dict[str, str] | None = None  # Never sent across.

    @functools.cached_property
    def carried(self) -> list[Port]:
        """The endpoint's distinct TCP and UDP ports that a gateway carries. Empty if routed."""
        ports = {(p.protocol, p.port): p for p in (*self.other_ports, *self.ports)}
        usable = (p for p in ports.values() if p.protocol in PROTOCOLS and 0 < p.port <= MAX_PORT)
        return [] if self.routed else list(usable)


class Service(msgspec.Struct, frozen=True, rename="camel"):
    """A Service of the consumer, with the endpoints that it has in one of the two clusters."""

    namespace: str
    name: str
    ports: list[Port] = []
    endpoints: list[Endpoint] = []
    cluster_ip: str = ""
    external_name: str = ""
    session_affinity: str = "None"
    affinity_seconds: int | msgspec.UnsetType = msgspec.UNSET
    node_local: bool | msgspec.UnsetType = msgspec.UNSET  # True for `internalTrafficPolicy: Local`.

    @property
    def key(self) -> tuple[str, str]:
        return self.namespace, self.name

    @property
    def headless(self) -> bool:
        return self.cluster_ip == "None"


class Directory(msgspec.Struct, frozen=True):
    """All that offloaded pods may reach in the consumer."""

    domain: str = ""
    nameserver: str = ""
    servers: list[str] = []  # The URL of each API server.
    services: list[Service] = []
    # With --pod-ips: the blocks of the consumer's pods, and the provider's that it sees elsewhere.
    blocks: Cidrs | msgspec.UnsetType = msgspec.UNSET
    aliases: Blocks | msgspec.UnsetType = msgspec.UNSET


class _RawDirectory(Directory, frozen=True, kw_only=True):
    """A directory whose Services are not decoded yet, so that a bad one can be left out alone."""

    services: list[msgspec.Raw]  # type: ignore[assignment]


class _ServiceName(msgspec.Struct):
    namespace: str
    name: str


class Target(NamedTuple):
    """One port of one endpoint. As text, it is what a stream on the link asks for.

    A pod that is dialled by its IP has no Service. If it is the consumer's, it has no namespace
    either, and its address in place of the endpoint's name.
    """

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
        """Parse NAMESPACE/SERVICE/ENDPOINT/PORT/PROTOCOL. Raises ValueError if malformed."""
        namespace, service, endpoint, port, protocol = text.split("/")
        if not 0 < int(port) <= MAX_PORT or protocol not in PROTOCOLS:
            raise ValueError("not a port")
        return cls(namespace, service, endpoint, int(port), protocol)

    def __str__(self) -> str:
        return "/".join(map(str, self))


def endpoint_name(identity: str) -> str:
    """Hash a pod's UID in the consumer, or another endpoint's address, into a short name."""
    return digest(identity)[:12]


def flaw(service: Service) -> str | None:
    """Return why a gateway cannot write the Service's objects or serve its names, or None."""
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
    """Encode a Struct as compressed JSON in base64, for a ConfigMap's `binaryData`."""
    return measure(value)[0]


def measure(value: object) -> tuple[str, float]:
    """Return what `pack` returns, and its fraction of the size limit. Over 1 does not fit."""
    text = msgspec.json.encode(value)
    packed = base64.b64encode(zlib.compress(text)).decode()
    return packed, max(len(packed) / MAX_PACKED, len(text) / MAX_UNPACKED)


def unpack(kind: type[T], packed: str | bytes) -> T:
    """Decode what `pack` gave. Raises ValueError if it is damaged, too large or no `kind`."""
    try:
        text = zlib.decompressobj().decompress(base64.b64decode(packed), MAX_UNPACKED)
        return msgspec.json.decode(text, type=kind)
    except (zlib.error, RecursionError) as error:
        raise ValueError(str(error)) from None


def unpack_directory(packed: str) -> tuple[Directory, dict[tuple[str, str], str]]:
    """Unpack a directory, leaving out invalid Services. Also return the flaw of each of those.

    Raises ValueError if the document is not a directory at all.
    """
    raw = unpack(_RawDirectory, packed)
    directory = Directory(raw.domain, raw.nameserver, raw.servers, [], raw.blocks, raw.aliases)
    flaws = {}
    for entry in raw.services:
        try:
            service = msgspec.json.decode(entry, type=Service)
        except (ValueError, RecursionError):
            flaws[_key_of(entry)] = "its description cannot be read"
            continue
        if cause := flaw(service):
            flaws[_key_of(entry)] = cause
        else:
            directory.services.append(service)
    return directory, flaws


def _key_of(entry: msgspec.Raw) -> tuple[str, str]:
    """Return the namespace and name of a bad entry, or question marks if it has none."""
    with contextlib.suppress(ValueError, RecursionError):
        named = msgspec.json.decode(entry, type=_ServiceName)
        return named.namespace[:MAX_NAME], named.name[:MAX_NAME]
    return "?", "?"
