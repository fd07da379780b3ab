"""Translates a namespace's policies into those that apply to its pods' copies. Pure functions.

The provider's CNI judges a connection between two copies, and one that leaves both clusters. Any
other passes a gateway, and the consumer's gateway judges it.
"""

import functools
import ipaddress
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from vk.copies.marks import PREFIX
from vk.peering.network import DNS_HIGH_PORT, DNS_PORT, GATEWAY_PORTS
from vk.peering.ranges import POOL
from vk.policies.selectors import (
    EVERYTHING,
    NAMESPACE_NAME,
    Selector,
    both,
    constraints,
    matches,
    namespaces_named,
)
from vk.policies.spec import Block, Peer, Policy, Port, Rule

Labels = Mapping[str, str]

NODE_LOCAL_DNS = ("169.254.20.10", "169.254.25.10")  # Where a cache on the node usually listens.
# Where clusters run their DNS: the namespace, and the port of its pods.
DNS_PLACES = {"kube-system": 53, "openshift-dns": 5353}
DNS_LABELS = {"k8s-app": "kube-dns"}
_DNS_PORT_NAMES = {"UDP": "dns", "TCP": "dns-tcp"}
_PRIVATE = ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16", "fc00::/7")
_INTERNAL = [ipaddress.ip_network(each) for each in (*_PRIVATE, "169.254.0.0/16")]
# A node's range is a part of its cluster's, which usually has this prefix length.
_CLUSTER_PREFIX = {4: 16, 6: 56}


class LocalPod(NamedTuple):
    """A pod on one of the consumer's real nodes."""

    namespace: str
    labels: Labels
    addresses: Sequence[str]
    ports: Sequence[Sequence[object]] = ()  # Its containers' ports: name, protocol and number.


@dataclass(frozen=True)
class Clusters:
    """All that the copies' policies depend on, besides the consumer's policies."""

    namespaces: Mapping[str, str]  # The consumer's name for each of the provider's namespaces.
    namespace_labels: Mapping[str, Labels]  # Of the consumer's namespaces.
    copy_labels: Labels  # What every copy has.
    pod_ranges: Sequence[str]  # The provider's.
    gateway: Peer | None = None
    routed_pods: Sequence[LocalPod] = ()  # Those that reach the copies without a gateway.
    pod_ips: bool = False
    dns_addresses: Sequence[str] = ()  # Of the consumer's DNS pods.


@dataclass
class Translation:
    policies: list[Policy] = field(default_factory=list)
    # By NetworkPolicy: why its copy allows less than the policy itself might.
    doubts: dict[str, str] = field(default_factory=dict)


@functools.lru_cache(1)
def pod_ranges(node_ranges: frozenset[str]) -> list[str]:
    """Return the ranges of a cluster's pods, from its nodes' podCIDRs.

    Where the nodes state none, any private address may be a pod's.
    """
    networks = (ipaddress.ip_network(each, strict=False) for each in node_ranges)
    widened = {
        str(each.supernet(new_prefix=min(each.prefixlen, _CLUSTER_PREFIX[each.version])))
        for each in networks
    }
    return sorted(widened or _PRIVATE)


def translate(namespace: str, policies: Iterable[Policy], clusters: Clusters) -> Translation:
    """Return the policies for the copies of the pods of the consumer's `namespace`."""
    translator = _Translator(namespace, clusters)
    return Translation(list(map(translator.policy, policies)), translator.doubts)


def copied_selector(selector: Selector) -> Selector:
    """Return the selector without its terms on labels under vk/, which a copy does not keep."""
    return Selector(
        {k: v for k, v in selector.match_labels.items() if not k.startswith(PREFIX)},
        tuple(each for each in selector.match_expressions if not each.key.startswith(PREFIX)),
    )


class _Translator:
    def __init__(self, namespace: str, clusters: Clusters) -> None:
        self.doubts: dict[str, str] = {}
        self._namespace = namespace
        self._clusters = clusters
        self._copies = Selector(dict(clusters.copy_labels))

    def policy(self, policy: Policy) -> Policy:
        """Return the copy of one policy, with the allowances for the gateway and for DNS."""
        own = policy.rules if self._keeps_labels(policy, policy.selector) else ()
        rules = [copied for rule in own for copied in self._rules(policy, rule)]
        is_egress, gateway = policy.direction == "Egress", self._clusters.gateway
        if gateway:
            rules.append(Rule((gateway,), gateway_ports() if is_egress else ()))
        if is_egress and self._clusters.pod_ips:  # A router takes these to the gateway.
            rules.append(Rule((Peer(ip_block=Block(POOL)),)))
        if is_egress and (protocols := [p for p in _DNS_PORT_NAMES if self._allows_dns(own, p)]):
            rules += dns_rules(protocols)
            if gateway:
                ports = (Port(p, n) for p in protocols for n in (DNS_PORT, DNS_HIGH_PORT))
                rules.append(Rule((gateway,), tuple(ports)))
        return Policy(policy.name, policy.direction, copied_selector(policy.selector), tuple(rules))

    def _keeps_labels(self, policy: Policy, selector: Selector) -> bool:
        """Whether a copy has every label that the selector asks about. If not, note that."""
        if selector == copied_selector(selector):
            return True
        self.doubts[policy.name] = (
            f"It selects pods by a label under {PREFIX}, which their copies in the provider lack. "
            "There it isolates every pod that it could select, and allows nothing by that label. "
            "Use another label."
        )
        return False

    def _rules(self, policy: Policy, rule: Rule) -> Iterator[Rule]:
        """Yield the rule's copies. A rule whose peers have none has none, or it would allow all."""
        if not rule.peers:
            yield rule
        elif peers := tuple(each for peer in rule.peers for each in self._peers(policy, peer)):
            yield Rule(peers, rule.ports)
        # A CNI looks a named port up in its own pods, so a routed server's is given as a number.
        by_ports: dict[tuple[Port, ...], list[Peer]] = {}
        for pod in self._clusters.routed_pods:
            ports = _numbered(rule.ports, pod) if policy.direction == "Egress" else rule.ports
            is_needed = any(self._selects(peer, pod) for peer in rule.peers) or (
                not rule.peers and ports != rule.ports
            )
            if is_needed and (ports or not rule.ports):
                by_ports.setdefault(ports, []).extend(map(_only, pod.addresses))
        yield from (Rule(tuple(each), ports) for ports, each in by_ports.items() if each)

    def _selects(self, peer: Peer, pod: LocalPod) -> bool:
        """Whether the peer's selectors match one of the consumer's own pods."""
        in_namespace = self._has_namespace(peer, pod.namespace)
        return in_namespace and matches(peer.pod_selector or EVERYTHING, pod.labels)

    def _has_namespace(self, peer: Peer, name: str) -> bool:
        """Whether the peer names pods of the consumer's namespace `name`."""
        selector = peer.namespaces(self._namespace)
        labels = self._clusters.namespace_labels.get(name)
        if labels is None and selector is not None:  # Only its name is known.
            by_name = all(each.key == NAMESPACE_NAME for each in constraints(selector))
            return by_name and matches(selector, {NAMESPACE_NAME: name})
        return selector is not None and matches(selector, labels or {})

    def _peers(self, policy: Policy, peer: Peer) -> Iterator[Peer]:
        """Yield the provider's peers for one of the consumer's."""
        if peer.ip_block:
            yield from self._blocks(policy, peer.ip_block)
            return
        remotes = [r for r, n in self._clusters.namespaces.items() if self._has_namespace(peer, n)]
        if remotes and self._keeps_labels(policy, pods := peer.pod_selector or EVERYTHING):
            # A list of all the namespaces would change whenever one is added.
            is_all = peer.namespace_selector == EVERYTHING
            yield Peer(
                both(self._copies, pods), EVERYTHING if is_all else namespaces_named(remotes)
            )

    def _blocks(self, policy: Policy, block: Block) -> Iterator[Peer]:
        """Yield the peers for an ipBlock, without the addresses of the provider's pods.

        The block's author meant the consumer's pods, which may have the same addresses.
        """
        if block.has_every_pod:
            yield Peer(ip_block=block)
            if ":" not in block.cidr:
                yield Peer(self._copies, EVERYTHING)
            return
        ranges = tuple(each for each in self._clusters.pod_ranges if block.within(Block(each)))
        if ranges:
            self.doubts[policy.name] = (
                f"Its ipBlock {block.cidr} has addresses that may be pods' in the provider "
                f"({', '.join(ranges)}). vk cannot know which pods it would name on real nodes, so "
                "for offloaded pods it names none of those. Name pods with a podSelector."
            )
        if rest := block.within(Block(block.cidr, ranges)):
            yield Peer(ip_block=rest)

    def _allows_dns(self, rules: Iterable[Rule], protocol: str) -> bool:
        """Whether some egress rule lets a pod ask the consumer's DNS by this protocol."""
        return any(
            self._leads_to_dns(rule, protocol, namespace, number)
            for rule in rules
            for namespace, number in DNS_PLACES.items()
            if namespace in self._clusters.namespace_labels
        )

    def _leads_to_dns(self, rule: Rule, protocol: str, namespace: str, number: int) -> bool:
        """Whether the rule covers DNS pods in that namespace, which listen on that port.

        vk sees only those pods' addresses. A rule that names their very port is taken to mean them,
        if it names any pods of their namespace, or a private block that may be a cache's.
        """
        ports = [each for each in rule.ports if each.protocol == protocol]
        is_named = any(each.port in (number, _DNS_PORT_NAMES[protocol]) for each in ports)
        if rule.ports and not is_named and not any(number in (p.span() or ()) for p in ports):
            return False
        for peer in rule.peers:
            if block := peer.ip_block:
                has_dns = block.has_every_pod or any(map(block.has, self._clusters.dns_addresses))
                if has_dns or (is_named and _is_internal(block)):
                    return True
            elif self._has_namespace(peer, namespace) and (
                is_named or matches(peer.pod_selector or EVERYTHING, DNS_LABELS)
            ):
                return True
        return not rule.peers


def _is_internal(block: Block) -> bool:
    """Whether all of the block's range is private or link-local."""
    if not (found := Block(block.cidr).networks()):
        return False
    whole = found[0]
    return any(whole[0] in each and whole[-1] in each for each in _INTERNAL)


def grants_dns(policy: Policy) -> bool:
    """Whether a translated egress policy lets its pods look up names, which takes UDP."""
    return any(dns_rules(each)[0] in policy.rules for each in (["UDP"], list(_DNS_PORT_NAMES)))


def gateway_ports() -> tuple[Port, ...]:
    """Return the ports of a gateway that stand for endpoints in the other cluster."""
    return tuple(Port(each, GATEWAY_PORTS[0], GATEWAY_PORTS[-1]) for each in ("TCP", "UDP"))


def dns_rules(protocols: Sequence[str]) -> list[Rule]:
    """Return the egress rules for the provider's own DNS."""
    rules = [
        Rule((Peer(None, namespaces_named([name])),), tuple(Port(p, number) for p in protocols))
        for name, number in DNS_PLACES.items()
    ]
    caches = tuple(map(_only, NODE_LOCAL_DNS))
    return [*rules, msgspec.structs.replace(rules[0], peers=caches)]


def _only(address: str) -> Peer:
    return Peer(ip_block=Block(str(ipaddress.ip_network(address))))


def _numbered(ports: Iterable[Port], server: LocalPod) -> tuple[Port, ...]:
    """Return the ports, with the server's number for each that has a name."""
    found = []
    for each in ports:
        if each.span():
            found.append(each)
        numbers = (
            n for name, proto, n in server.ports if (name, proto) == (each.port, each.protocol)
        )
        found += [Port(each.protocol, n) for n in numbers if isinstance(n, int)]
    return tuple(found)
