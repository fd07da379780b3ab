"""Finds where a provider's own policies allow what the consumer's do not. Pure functions.

Policies only add allowances, so no copy can take back what a policy of the provider allows. vk
therefore starts no pod under such an allowance. One that names only the provider's own pods, such
as its DNS or its monitoring, does not count: the provider's admins are trusted with the pod anyway.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

import msgspec
from msgspec import Struct

from vk.policies.narrowing import common_port
from vk.policies.selectors import (
    EVERYTHING,
    NAMESPACE_NAME,
    Constraints,
    Selector,
    constraints,
    matches,
    satisfied,
)
from vk.policies.spec import Direction, Peer, Policy, Port, Rule

MAX_BYTES = 100_000  # They go in an annotation, and an object's may have 256 KiB in all.

Labels = Mapping[str, str]
# For each namespaceSelector, the mapped namespaces that it matches.
Matching = Mapping[Constraints, Collection[str]]


class Override(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """An allowance in one of the provider's own policies."""

    policy: str
    direction: Direction
    selector: Selector = EVERYTHING
    allowed_by: tuple[str, ...] = ()  # The consumer's policies that allow the same.

    def cancelled(self, asked: Iterable[Policy], labels: Labels) -> list[str]:
        """Return the consumer's policies that this allowance defeats for a copy with `labels`."""
        if not matches(self.selector, labels):
            return []
        same_way = (each for each in asked if each.direction == self.direction)
        isolating = [each.name for each in same_way if matches(each.selector, labels)]
        return isolating if set(self.allowed_by).isdisjoint(isolating) else []


def namespace_selectors(namespace: str, others: Iterable[Policy]) -> set[Constraints]:
    """Return the selectors for which `find` must be told the matching namespaces."""
    peers = (peer for policy in others for rule in policy.rules for peer in rule.peers)
    selectors = (peer.namespaces(namespace) for peer in peers)
    return {constraints(each) for each in selectors if each is not None}


def find(
    namespace: str,
    asked: Sequence[Policy],
    others: Iterable[Policy],
    copy_labels: Labels,
    matching: Matching,
) -> list[Override]:
    """Return the allowances in `others`, the provider's policies, that may defeat one in `asked`.

    `copy_labels` are the labels that every copy has.
    """
    peers, found = _Peers(namespace, copy_labels, matching), []
    for policy in others:
        same_way = [each for each in asked if each.direction == policy.direction]
        if not same_way or not peers.may_be_copy(policy.selector):
            continue
        for peer, port in _allowances(policy):
            if peers.is_providers(peer):
                continue
            allowing = [p for p in same_way if any(peers.allows(r, peer, port) for r in p.rules)]
            names = tuple(each.name for each in allowing)
            override = Override(policy.name, policy.direction, policy.selector, names)
            if override not in found and all(each.selector != EVERYTHING for each in allowing):
                found.append(override)
    if len(msgspec.json.encode(found)) > MAX_BYTES:
        return list({e.direction: Override(e.policy, e.direction) for e in found}.values())
    return found


def _allowances(policy: Policy) -> Iterator[tuple[Peer | None, Port | None]]:
    """Yield each peer that the policy allows with each port. None stands for all."""
    for rule in policy.rules:
        for peer in rule.peers or [None]:
            for port in rule.ports or [None]:
                yield peer, port


class _Peers:
    """Compares the provider's peers with the consumer's, as far as they name copies."""

    def __init__(self, namespace: str, copy_labels: Labels, matching: Matching) -> None:
        self._namespace = namespace
        self._copy_labels = copy_labels
        self._matching = matching

    def may_be_copy(self, pods: Selector) -> bool:
        """Whether the podSelector can match a copy."""
        on_marks = tuple(each for each in constraints(pods) if each.key in self._copy_labels)
        return satisfied(on_marks, self._copy_labels)

    def is_providers(self, peer: Peer | None) -> bool:
        """Whether the peer names nothing but pods that are not the peering's."""
        if peer is None or peer.ip_block:
            return False
        return not self._mapped(peer) or not self.may_be_copy(peer.pod_selector or EVERYTHING)

    def allows(self, rule: Rule, peer: Peer | None, port: Port | None) -> bool:
        """Whether the consumer's rule allows all of this peer on all of this port."""
        if rule.ports and not (port and any(common_port(p, port) == port for p in rule.ports)):
            return False
        return not rule.peers or bool(peer and any(self._has(each, peer) for each in rule.peers))

    def _mapped(self, peer: Peer) -> Collection[str]:
        selector = peer.namespaces(self._namespace)
        return () if selector is None else self._matching[constraints(selector)]

    def _has(self, whole: Peer, part: Peer) -> bool:
        """Whether the consumer's peer `whole` names each address or copy that `part` does."""
        if part.ip_block:
            common = whole.ip_block and part.ip_block.within(whole.ip_block)
            return bool(common and common == part.ip_block.within(part.ip_block))
        if (namespaces := whole.namespaces(self._namespace)) is None:
            return False
        known = constraints(part.pod_selector or EVERYTHING)
        known += constraints(Selector(dict(self._copy_labels)))
        has_pods = set(constraints(whole.pod_selector or EVERYTHING)) <= set(known)
        return has_pods and all(
            matches(namespaces, {NAMESPACE_NAME: name}) for name in self._mapped(part)
        )
