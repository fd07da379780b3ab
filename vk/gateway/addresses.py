"""What an IP address leads to in the gateway's own cluster. Nothing here does I/O."""

import functools
import ipaddress
import itertools
import re
import time
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping
from typing import Generic, NamedTuple, TypeVar

from vk.kube.cache import Key
from vk.kube.resources import Json
from vk.link.relay.admission import ADMISSION_TIMEOUT
from vk.peering.ranges import block_of
from vk.policies.spec import Network

T = TypeVar("T")

_LONGEST = 64  # Characters in an address, allowing for leading zeros.
_REMEMBERED = 1 << 14  # Parsed addresses. Twice as many as the endpoints that are carried.
_EVERY_ADDRESS = ("0.0.0.0", "::")
_LEADING_ZEROS = re.compile(r"\b0+(?=\d)")
# A pod that ends at once is first reported with an address when it has finished. For this long
# after that, the address is still the pod's, so that the connections that wait for it are its own.
LAST_WORD = 2.0

Ports = frozenset[tuple[str, int]]  # Each with its protocol.


@functools.lru_cache(_REMEMBERED)
def _parse(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Parse an IP address as Kubernetes does, unmapping IPv4 in IPv6. None if it is invalid."""
    head, colon, tail = text.rpartition(":")
    if "." in tail:
        # Kubernetes reads 010 as ten, while the C library would dial eight.
        tail = _LEADING_ZEROS.sub("", tail)
    try:
        address = ipaddress.ip_address(head + colon + tail)
    except ValueError:
        return None
    return getattr(address, "ipv4_mapped", None) or address


def canonical(text: str) -> str | None:
    """Return the one spelling in which an address is compared and dialled. None if invalid."""
    address = _parse(text) if len(text) <= _LONGEST and "%" not in text else None
    return str(address) if address else None


def all_canonical(texts: Iterable[str]) -> list[str]:
    return list(filter(None, map(canonical, texts)))


def is_special(text: str) -> bool:
    """True for a loopback, link-local, unspecified, multicast or invalid address."""
    if not (address := _parse(text)):
        return True
    local = address.is_loopback or address.is_link_local
    return local or address.is_unspecified or address.is_multicast


class Claims(Generic[T]):
    """Which objects claim each place, such as an address. Several may claim the same one.

    Another thread may call `at` while the loop calls `set`.
    """

    def __init__(self) -> None:
        self._by_owner: dict[Key, Mapping[Hashable, T]] = {}
        self._by_place: dict[Hashable, tuple[T, ...]] = {}

    def set(self, owner: Key, claims: Mapping[Hashable, T]) -> None:
        """Replace all the claims of one object."""
        before = self._by_owner.pop(owner, {})
        if claims:
            self._by_owner[owner] = claims
        for place in {*before, *claims}:
            held = list(self.at(place))
            if place in before:
                held.remove(before[place])
            if place in claims:
                held.append(claims[place])
            if held:
                self._by_place[place] = tuple(held)
            else:
                del self._by_place[place]

    def __len__(self) -> int:
        return len(self._by_owner)

    def __contains__(self, owner: Key) -> bool:
        return owner in self._by_owner

    def at(self, place: Hashable) -> tuple[T, ...]:
        """Return what each object that claims the place has recorded there."""
        return self._by_place.get(place, ())


class JustEnded(Generic[T]):
    """Remembers for a moment the address of each pod that reported one only as it finished."""

    def __init__(self) -> None:
        self._holders: dict[str, tuple[T, float]] = {}  # Each with the time until which it counts.

    def note(self, pod: Json, holder: T) -> None:
        """Keep the last addresses of a pod that was starting, if it has just finished."""
        # If the news is late, as after an outage, another pod may have the address by now.
        if time.time() - pod.get("endedAt", 0) < ADMISSION_TIMEOUT:
            recent = {address: self._holders[address] for address in self.addresses()}
            last = holder, time.monotonic() + LAST_WORD
            self._holders = recent | dict.fromkeys(pod["lastAddresses"], last)

    def at(self, address: str) -> T | None:
        """Return the pod that has just ended at this address, or None."""
        last = self._holders.get(address)
        return last[0] if last and time.monotonic() < last[1] else None

    def addresses(self) -> list[str]:
        return [address for address in self._holders if self.at(address)]


class Uses:
    """The blocks of /16 that hold the IPv4 addresses of some objects."""

    def __init__(self) -> None:
        self._by_owner: dict[Hashable, frozenset[str]] = {}
        self._counts: Counter[str] = Counter()

    def set(self, owner: Hashable, addresses: Iterable[str]) -> None:
        """Replace all the addresses of one object."""
        self._counts.subtract(self._by_owner.pop(owner, ()))
        if blocks := frozenset(filter(None, map(block_of, addresses))):
            self._by_owner[owner] = blocks
            self._counts.update(blocks)

    def blocks(self) -> list[str]:
        """Return the blocks, those of the most objects first."""
        self._counts = +self._counts
        return [block for block, _ in self._counts.most_common()]


class Pod(NamedTuple):
    namespace: str
    name: str
    uid: str


class Destination(NamedTuple):
    """Where a connection may arrive. With no field set, that is a host and not a pod."""

    pods: tuple[Pod, ...] = ()  # More than one while an address passes from pod to pod.
    service_namespace: str | None = None  # Set if kube-proxy or a balancer picks the pod.
    unknown_pod: bool = False  # The address is for pods, and no pod reports it.


class Addresses:
    """The consumer's addresses, from its trimmed pods, Services and nodes."""

    def __init__(self) -> None:
        self._pods: Claims[Pod] = Claims()
        self._host_ports: Claims[tuple[Pod, Ports]] = Claims()  # By node and host IP.
        self._starting: Claims[Pod] = Claims()  # Those that report no address yet, by node.
        self._just_ended: JustEnded[Pod] = JustEnded()
        self._services: Claims[tuple[str, Ports | None]] = Claims()  # None is every port.
        self._node_ports: Claims[str] = Claims()
        self._nodes: Claims[str] = Claims()  # By address, and by range of pod addresses.
        self._prefix_lengths: frozenset[tuple[int, int]] = frozenset()  # Each with its IP version.

    def set_pod(self, key: Key, pod: Json | None) -> None:
        """Index the pod's addresses and host ports, or drop them if `pod` is None."""
        if not pod:
            self._pods.set(key, {})
            self._host_ports.set(key, {})
            self._starting.set(key, {})
            return
        holder = Pod(*key, pod["metadata"]["uid"])
        if key in self._starting:
            self._just_ended.note(pod, holder)
        is_starting = not any(pod[each] for each in ("addresses", "ready", "finished", "offloaded"))
        self._starting.set(
            key, {pod["nodeName"]: holder} if is_starting and "nodeName" in pod else {}
        )
        self._pods.set(key, dict.fromkeys(pod["addresses"], holder))
        opened: dict[Hashable, set[tuple[str, int]]] = {}
        for host, protocol, port in pod["hostPorts"] if pod.get("nodeName") else ():
            address = canonical(host)
            place = pod["nodeName"], None if address in _EVERY_ADDRESS else address
            opened.setdefault(place, set()).add((protocol, port))
        self._host_ports.set(key, {at: (holder, frozenset(ports)) for at, ports in opened.items()})

    def set_service(self, key: Key, service: Json | None) -> None:
        """Index the Service's IPs and node ports, or drop them if `service` is None."""
        spec = service["spec"] if service else {}
        ports = spec.get("ports") or []
        # A balancer may have a node's address, whose other ports are the node's own.
        balanced = frozenset((each["protocol"], each["port"]) for each in ports)
        claims: dict[Hashable, tuple[str, Ports | None]] = {}
        claims |= dict.fromkeys(service["external"] if service else (), (key[0], balanced))
        claims |= dict.fromkeys(all_canonical(spec.get("clusterIPs") or []), (key[0], None))
        self._services.set(key, claims)
        opened = ((each["protocol"], each["nodePort"]) for each in ports if each.get("nodePort"))
        self._node_ports.set(key, dict.fromkeys(opened, key[0]))

    def set_node(self, key: Key, node: Json | None) -> None:
        """Index the node's addresses and pod CIDRs, or drop them if `node` is None."""
        ranges = (
            [ipaddress.ip_network(each, strict=False) for each in node["ranges"]] if node else []
        )
        self._prefix_lengths |= {(each.version, each.prefixlen) for each in ranges}
        self._nodes.set(key, dict.fromkeys([*node["addresses"], *ranges] if node else (), key[1]))

    def pods_at(self, address: str) -> tuple[Pod, ...]:
        return self._pods.at(address)

    def clients_at(self, address: str) -> tuple[Pod, ...]:
        """Return the pods that a connection from this address may be from, even one just ended."""
        if pods := self._pods.at(address):
            return pods
        ended = self._just_ended.at(address)
        return (ended,) if ended else ()

    def starting_at(self, address: str) -> list[Pod]:
        """Return the pods that may have this address, although none of them reports it yet."""
        if not self._starting:
            return []
        return [
            pod
            for network, node in self._ranges_of(address)
            # A node takes the first two addresses of its range for itself.
            if address not in map(str, itertools.islice(network, 2))
            for pod in self._starting.at(node)
        ]

    def behind(self, address: str, protocol: str, port: int) -> Destination:
        """Return where a connection to this canonical address and port arrives."""
        # kube-proxy acts first, even on an external IP that is also a pod's address.
        for namespace, ports in self._services.at(address):
            if ports is None or (protocol, port) in ports:
                return Destination(service_namespace=namespace)
        nodes = self._nodes.at(address)
        if nodes and (namespaces := self._node_ports.at((protocol, port))):
            return Destination(service_namespace=namespaces[0])
        published = (
            pod
            for place in itertools.product(nodes, (address, None))
            for pod, ports in self._host_ports.at(place)
            if (protocol, port) in ports
        )
        if pods := (*self._pods.at(address), *published):
            return Destination(pods)
        return Destination(unknown_pod=not nodes and any(self._ranges_of(address)))

    def _ranges_of(self, address: str) -> Iterator[tuple[Network, str]]:
        """Yield each pod CIDR that has the address, with the name of its node."""
        version = 6 if ":" in address else 4
        for of_version, length in self._prefix_lengths:
            if of_version == version:
                network = ipaddress.ip_network((address, length), strict=False)
                yield from ((network, node) for node in self._nodes.at(network))
