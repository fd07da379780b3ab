"""NetworkPolicies as typed values, one direction at a time, and the API's form of them. Pure."""

import functools
import ipaddress
from collections.abc import Iterable, Sequence
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct, field

from vk.kube.resources import Json, Resource
from vk.peering.network import GATEWAY_LABEL, GATEWAY_MANAGER, MANAGER_LABEL
from vk.policies import selectors
from vk.policies.selectors import EVERYTHING, Selector

NETWORK_POLICIES = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
# Of one namespace's policies, as `size` counts. A policy that a chart ships has about 20.
MAX_SIZE = 50_000

Direction = Literal["Ingress", "Egress"]
DIRECTIONS: tuple[Direction, ...] = ("Ingress", "Egress")
Network = ipaddress.IPv4Network | ipaddress.IPv6Network

_PEERS = {"Ingress": "from", "Egress": "to"}
_Number = Annotated[int, Meta(ge=1, le=65535)]


class Port(Struct, frozen=True, omit_defaults=True, rename="camel"):
    protocol: str
    port: _Number | str | None = None  # A number, a container port's name, or every port.
    end_port: _Number | None = None

    def span(self) -> range | None:
        """Return the port numbers, or None for a named port."""
        if isinstance(self.port, str):
            return None
        return range(self.port, (self.end_port or self.port) + 1) if self.port else range(1 << 16)


class Block(Struct, frozen=True, omit_defaults=True):
    cidr: str
    excepted: tuple[str, ...] = field(default=(), name="except")

    @property
    def has_every_pod(self) -> bool:
        """Whether the block has every address of its family that a pod can have.

        No pod has a link-local address, which policies often except for a cloud's metadata service.
        """
        found = self.networks() if self.cidr.endswith("/0") else None
        return found is not None and all(each.is_link_local for each in found[1])

    def has(self, address: str) -> bool:
        """Whether the IP address is in the block."""
        return self.within(Block(address)) is not None

    def networks(self) -> tuple[Network, list[Network]] | None:
        """Return the range and its exceptions, or None if one of them cannot be read."""
        return _networks(self.cidr, *self.excepted)

    def within(self, other: "Block") -> "Block | None":
        """Return the addresses that are in both blocks, or None if there are none."""
        own, others = self.networks(), other.networks()
        if not own or not others or not _overlap(own[0], others[0]):
            return None
        whole = max(own[0], others[0], key=lambda each: each.prefixlen)
        holes = [each for each in (*own[1], *others[1]) if _overlap(each, whole)]
        if any(each.prefixlen <= whole.prefixlen for each in holes):
            return None
        return Block(str(whole), tuple(dict.fromkeys(map(str, holes))))


@functools.lru_cache(256)
def _networks(*texts: str) -> tuple[Network, list[Network]] | None:
    try:
        whole, *holes = (ipaddress.ip_network(each, strict=False) for each in texts)
    except ValueError:
        return None
    return whole, holes


def _overlap(first: Network, second: Network) -> bool:
    """Whether two ranges share an address. Then the one with the longer prefix is in the other."""
    return first.version == second.version and first.overlaps(second)


class Peer(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A peer with no field is of a kind that is newer than vk, and matches nothing."""

    pod_selector: Selector | None = None
    namespace_selector: Selector | None = None
    ip_block: Block | None = None

    def namespaces(self, own: str) -> Selector | None:
        """Return the selector of the peer's namespaces, or None if the peer names no pods.

        `own` is the namespace of the policy.
        """
        if self.pod_selector is not None and self.namespace_selector is None:
            return selectors.namespaces_named([own])
        return self.namespace_selector


class Rule(Struct, frozen=True, omit_defaults=True):
    peers: tuple[Peer, ...] = ()  # With none, everybody.
    ports: tuple[Port, ...] = ()  # With none, every port.


class Policy(Struct, frozen=True, omit_defaults=True):
    """One direction of a NetworkPolicy. It isolates the pods that it selects, but for its rules."""

    name: str
    direction: Direction
    selector: Selector = EVERYTHING
    rules: tuple[Rule, ...] = ()

    def spec(self) -> Json:
        """Return the `spec` of a NetworkPolicy that says just this."""
        names = _PEERS[self.direction], "ports"
        rules = [
            {
                name: items
                for name, items in zip(names, (rule.peers, rule.ports), strict=True)
                if items
            }
            for rule in self.rules
        ]
        spec = {"podSelector": self.selector, "policyTypes": [self.direction]}
        encoded = msgspec.json.encode(spec | {self.direction.lower(): rules})
        return dict(msgspec.json.decode(encoded))


def parse(name: str, spec: Json) -> list[Policy]:
    """Return a NetworkPolicy's directions. One that cannot be read isolates every pod."""
    try:
        selector = msgspec.convert(spec.get("podSelector") or {}, Selector)
        return [
            Policy(name, direction, selector, _rules(spec, direction))
            for direction in DIRECTIONS
            if direction in spec["policyTypes"]
        ]
    except msgspec.ValidationError:
        return deny_all(name)


def _rules(spec: Json, direction: Direction) -> tuple[Rule, ...]:
    listed = [
        {"peers": each.get(_PEERS[direction]) or (), "ports": each.get("ports") or ()}
        for each in spec.get(direction.lower()) or []
    ]
    return msgspec.convert(listed, tuple[Rule, ...])


def parse_all(objects: Iterable[Json]) -> list[Policy]:
    """Return the policies among one namespace's NetworkPolicies, without any gateway's own."""
    return [
        policy
        for each in objects
        if (each["metadata"].get("labels") or {}).get(MANAGER_LABEL) != GATEWAY_MANAGER
        for policy in parse(each["metadata"]["name"], each["spec"])
    ]


def deny_all(name: str) -> list[Policy]:
    """Return policies that isolate every pod, to stand for others that cannot be used."""
    return [Policy(name, direction) for direction in DIRECTIONS]


def size(policy: Policy) -> int:
    """Estimate how many comparisons it takes to try the policy on one connection."""
    own = 1 + selectors.size(policy.selector)
    return own + sum(
        own
        + len(rule.ports)
        + selectors.size(peer.pod_selector)
        + selectors.size(peer.namespace_selector)
        + len(peer.ip_block.excepted if peer.ip_block else ())
        for rule in policy.rules
        for peer in rule.peers or [Peer()]
    )


def too_large(policies: Sequence[Policy]) -> str | None:
    """Return the name of the largest policy if together they are over MAX_SIZE, or else None."""
    return max(policies, key=size).name if sum(map(size, policies)) > MAX_SIZE else None


def gateway_peer(namespace: str, name: str) -> Peer:
    """Return the peer for the gateway of the peering `name`, which runs in `namespace`."""
    return Peer(Selector({GATEWAY_LABEL: name}), Selector({selectors.NAMESPACE_NAME: namespace}))
