"""Narrows the policies that a consumer asks for to what the provider allows. Pure functions.

Policies only add allowances. So a policy that was written as the consumer sent it would widen the
provider's own, and the provider's would cancel a deny-all.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import msgspec

from vk.copies.marks import digest
from vk.policies import selectors
from vk.policies.selectors import EVERYTHING, Selector, TooComplex, both
from vk.policies.spec import DIRECTIONS, Direction, Peer, Policy, Port, Rule, size

MAX_NAME = 120  # Of a policy's name, the part that its copy's name keeps.
MAX_POLICIES = 2_500  # In one namespace: both directions of 1,000, and the parts around them.
MAX_BYTES_EACH = 1_000_000  # etcd stores no object of over 1.5 MB.
MAX_WRITTEN = 500_000  # The sum of their sizes.
MAX_WORK = 10_000_000  # The size of a guest's policies times that of its terms. It takes seconds.
_OF_OTHERS = "-of-others."


@dataclass
class Narrowed:
    """The policies to write in one of the provider's namespaces, in the order to write them."""

    # Each has a name that is unique here, and comes with the policy that it was made from, if any.
    policies: list[tuple[Policy, Policy | None]] = field(default_factory=list)
    problem: str = ""  # Why pods are allowed less than they should be.
    _size: int = 0

    def add(self, policy: Policy, source: Policy | None) -> None:
        """Add a policy. Raises TooComplex if there are too many, or they are too large."""
        self._size += size(policy)
        if self._size > MAX_WRITTEN or len(self.policies) >= MAX_POLICIES:
            raise TooComplex
        if len(msgspec.json.encode(policy)) > MAX_BYTES_EACH:
            raise TooComplex
        self.policies.append((policy, source))


def for_guest(namespace: str, asked: Sequence[Policy], terms: Sequence[Policy]) -> Narrowed:
    """Return the policies that allow what both the guest's policies and its terms allow.

    They take the place of the rules of the terms' own policy, which goes on isolating every pod.
    """
    found = Narrowed()
    if sum(map(size, asked)) * sum(map(size, terms)) > MAX_WORK:
        return _closed(terms[0].selector)
    try:
        for allowed in terms:
            own = [each for each in asked if each.direction == allowed.direction]
            for part in selectors.surely_outside(each.selector for each in own):
                name = f"{allowed.direction.lower()}{_OF_OTHERS}{digest(repr(part))[:10]}"
                scope = both(allowed.selector, part)
                found.add(Policy(name, allowed.direction, scope, allowed.rules), None)
            for each in own:
                rules = tuple(_common_rules(each.rules, allowed.rules, namespace))
                scope = both(allowed.selector, each.selector)
                found.add(Policy(_name(each), each.direction, scope, rules), each)
    except TooComplex:
        return _closed(terms[0].selector)
    found.policies.sort(key=lambda each: each[1] is not None)
    return found


def beside_providers(
    asked: Sequence[Policy], others: Sequence[Policy], copies: Selector
) -> Narrowed:
    """Return the policies for the pods that `copies` selects, where there are no terms.

    `others` are the provider's own policies in the namespace. A pod that one of those isolates gets
    no further allowance in that direction. It is still isolated, as that policy may be deleted.
    """
    found = Narrowed()
    try:
        free = {direction: _not_isolated(others, direction) for direction in DIRECTIONS}
        for each in asked:
            for part in free[each.direction]:
                name = _name(each) + ("" if part == EVERYTHING else f".{digest(repr(part))[:10]}")
                scope = both(both(copies, each.selector), part)
                found.add(Policy(name, each.direction, scope, each.rules), each)
            if free[each.direction] != [EVERYTHING]:
                found.add(Policy(_name(each), each.direction, both(copies, each.selector)), each)
    except TooComplex:
        return _closed(copies)
    return found


def asked_for(written: Iterable[Policy]) -> list[Policy]:
    """Return a request that keeps these narrowed policies as they are, while the terms stay."""
    return [
        msgspec.structs.replace(each, name=each.name.removeprefix(f"{each.direction.lower()}."))
        for each in written
        if not each.name.startswith(each.direction.lower() + _OF_OTHERS)
    ]


def _not_isolated(policies: Sequence[Policy], direction: Direction) -> list[Selector]:
    return selectors.surely_outside(
        each.selector for each in policies if each.direction == direction
    )


def _closed(pods: Selector) -> Narrowed:
    """Return policies that isolate these pods, in place of others that cannot be worked out."""
    return Narrowed(
        [(Policy(f"{each.lower()}-closed", each, pods), None) for each in DIRECTIONS],
        "the namespace's policies are too large, or select by too many different labels, to be "
        "combined with the provider's. All its offloaded pods are isolated",
    )


def _name(policy: Policy) -> str:
    """Return a name for the policy's copy that no other policy's copy has."""
    name = policy.name
    if len(name) >= MAX_NAME:
        name = name[:MAX_NAME].rstrip(".-").ljust(MAX_NAME, "0") + digest(name)
    return f"{policy.direction.lower()}.{name}"


def _common_rules(first: Sequence[Rule], second: Sequence[Rule], namespace: str) -> Iterator[Rule]:
    """Yield rules for what both lists of rules allow, in policies of this namespace."""
    for one in first:
        for other in second:
            ports = one.ports or other.ports
            if one.ports and other.ports:
                pairs = (common_port(a, b) for a in one.ports for b in other.ports)
                if not (ports := tuple(dict.fromkeys(filter(None, pairs)))):
                    continue
            peers = one.peers or other.peers
            if one.peers and other.peers:
                common = (_common_peer(a, b, namespace) for a in one.peers for b in other.peers)
                if not (peers := tuple(filter(None, common))):
                    continue
            yield Rule(peers, ports)


def common_port(first: Port, second: Port) -> Port | None:
    """Return the ports that are in both, or None. A name has nothing in common with a number."""
    if first.protocol != second.protocol:
        return None
    if first.port is None or second.port is None or first == second:
        return second if first.port is None else first
    spans = first.span() or range(0), second.span() or range(0)
    if not (common := range(max(s.start for s in spans), min(s.stop for s in spans))):
        return None
    return Port(first.protocol, common[0], common[-1] if len(common) > 1 else None)


def _common_peer(first: Peer, second: Peer, namespace: str) -> Peer | None:
    """Return the peer for what both match, or None. A block has nothing in common with pods."""
    if first.ip_block and second.ip_block:
        block = first.ip_block.within(second.ip_block)
        return Peer(ip_block=block) if block else None
    spaces = first.namespaces(namespace), second.namespaces(namespace)
    if spaces[0] is None or spaces[1] is None:
        return None
    common = both(spaces[0], spaces[1])
    if _names_no_namespace(common):
        return None
    return Peer(both(first.pod_selector or EVERYTHING, second.pod_selector or EVERYTHING), common)


def _names_no_namespace(selector: Selector) -> bool:
    """Whether the selector's terms on a namespace's name contradict each other."""
    on_name = tuple(c for c in selectors.constraints(selector) if c.key == selectors.NAMESPACE_NAME)
    listed = next((each.values for each in on_name if not each.negated), None)
    return listed is not None and not any(
        selectors.satisfied(on_name, {selectors.NAMESPACE_NAME: name or ""}) for name in listed
    )
