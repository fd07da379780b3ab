"""Judges a connection by one namespace's NetworkPolicies, as Kubernetes specifies. Pure.

A connection passes if the client's egress and the server's ingress both allow it. Where a fact is
not known, a pod counts as isolated and no allowance that depends on the fact applies.
"""

import functools
import ipaddress
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import msgspec

from vk.policies.selectors import EVERYTHING, Constraints, constraints, satisfied
from vk.policies.spec import Direction, Network, Peer, Policy, Port

T = TypeVar("T")
Labels = Mapping[str, str] | None  # None if they are not known.

_address = functools.lru_cache(1 << 12)(ipaddress.ip_address)


class End(NamedTuple):
    """The client or the server of a connection."""

    labels: Labels = None
    namespace_labels: Labels = None
    address: str | None = None  # An offloaded pod has none in the consumer.
    ports: Collection[Sequence[object]] = ()  # Its containers' ports: name, protocol and number.
    is_pod: bool = True


class Connection(NamedTuple):
    client: End
    server: End
    protocol: str
    port: int  # Of the server, or 0 if that is not known.


class Denial(NamedTuple):
    policy: str  # One of the policies that isolate the pod.
    direction: Direction
    # Whether an ipBlock might have allowed the connection, had the peer an address.
    lacks_address: bool = False


class _Index(Generic[T]):
    """Finds the entries that may match some sets of labels, without trying every entry.

    Each entry is filed under one label that it requires: the one with the fewest entries so far.
    """

    def __init__(self, sets: int) -> None:
        self._filed: list[dict[tuple[str, str | None], list[T]]] = [{} for _ in range(sets)]
        self._others: list[T] = []

    def add(self, entry: T, *required: Constraints) -> None:
        """File an entry, which has these constraints on each set of labels."""
        choices = [
            (filed, [(each.key, value) for value in each.values])
            for filed, of_set in zip(self._filed, required, strict=True)
            for each in of_set
            if not each.negated and None not in each.values
        ]
        if not choices:
            self._others.append(entry)
            return
        filed, pairs = min(choices, key=lambda c: sum(len(c[0].get(p, ())) for p in c[1]))
        for pair in pairs:
            filed.setdefault(pair, []).append(entry)

    def candidates(self, *labels: Labels) -> Iterator[T]:
        for filed, of_set in zip(self._filed, labels, strict=False):
            if filed and of_set:
                for pair in of_set.items():
                    if pair in filed:
                        yield from filed[pair]
        yield from self._others


class _Allowance(NamedTuple):
    """One peer of one rule of a policy."""

    selected: Constraints
    ports: tuple[Port, ...]
    pods: Constraints = ()
    namespaces: Constraints | None = None  # Set if the peer names pods.
    block: tuple[Network, list[Network]] | None = None
    has_every_pod: bool = False  # Said of the block.

    def admits(self, peer: End, own: End) -> bool:
        """Whether `peer` is the allowance's peer. `own` is the other end of the connection."""
        if self.namespaces is not None:
            in_namespace = peer.is_pod and satisfied(self.namespaces, peer.namespace_labels)
            return in_namespace and satisfied(self.pods, peer.labels)
        if not self.block:
            return True
        whole, holes = self.block
        if peer.address:
            address = _address(peer.address)
            return address in whole and not any(address in each for each in holes)
        version = _address(own.address).version if own.address else 4
        return self.has_every_pod and whole.version == version

    def covers_port(self, connection: Connection) -> bool:
        _, server, protocol, number = connection
        for each in self.ports:
            if each.protocol == protocol:
                span = each.span()
                if number in span if span else (each.port, protocol, number) in server.ports:
                    return True
        return not self.ports


class Judge:
    """The policies of one namespace in one direction, indexed so that their number costs little."""

    def __init__(self, namespace: str, policies: Iterable[Policy], direction: Direction) -> None:
        self.direction = direction
        self.any_policy: str | None = None  # The name of one of the policies, if there are any.
        self._isolating: _Index[tuple[Constraints, str]] = _Index(1)
        self._allowances: _Index[_Allowance] = _Index(3)
        self._rules: set[tuple[Constraints, bytes]] = set()  # Many policies repeat a rule for DNS.
        for policy in policies:
            if policy.direction == direction:
                self._add(namespace, policy)

    def _add(self, namespace: str, policy: Policy) -> None:
        selected = constraints(policy.selector)
        self.any_policy = self.any_policy or policy.name
        self._isolating.add((selected, policy.name), selected)
        for rule in policy.rules:
            if (key := (selected, msgspec.json.encode(rule))) in self._rules:
                continue
            self._rules.add(key)
            everybody = _Allowance(selected, rule.ports)
            narrowed = (_for_peer(everybody, peer, namespace) for peer in rule.peers)
            for each in filter(None, narrowed) if rule.peers else [everybody]:
                self._allowances.add(each, selected, each.pods, each.namespaces or ())

    def isolating(self, labels: Labels) -> str | None:
        """Return the name of a policy that selects a pod with these labels, or None."""
        if labels is None:
            return self.any_policy
        for selected, name in self._isolating.candidates(labels):
            if satisfied(selected, labels):
                return name
        return None

    def denial(self, connection: Connection) -> Denial | None:
        """Return why the namespace's end of the connection refuses it, or None if it does not."""
        client, server = connection.client, connection.server
        own, peer = (server, client) if self.direction == "Ingress" else (client, server)
        if not (policy := self.isolating(own.labels)):
            return None
        lacks_address = False
        for each in self._allowances.candidates(own.labels, peer.labels, peer.namespace_labels):
            if satisfied(each.selected, own.labels) and each.covers_port(connection):
                if each.admits(peer, own):
                    return None
                lacks_address |= bool(each.block) and not peer.address
        return Denial(policy, self.direction, lacks_address)


def _for_peer(allowance: _Allowance, peer: Peer, namespace: str) -> _Allowance | None:
    """Return the allowance limited to one peer of its rule, or None for an unusable peer."""
    if (namespaces := peer.namespaces(namespace)) is not None:
        pods = constraints(peer.pod_selector or EVERYTHING)
        return allowance._replace(pods=pods, namespaces=constraints(namespaces))
    if not peer.ip_block or not (block := peer.ip_block.networks()):
        return None
    return allowance._replace(block=block, has_every_pod=peer.ip_block.has_every_pod)
