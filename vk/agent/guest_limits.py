"""Builds the ResourceQuota, LimitRange and NetworkPolicy of a guest's namespace from its terms."""

import functools
from collections.abc import Collection, Mapping
from typing import Any

import msgspec

from vk.kube.resources import QUOTAS, Json, Resource
from vk.peering import layout
from vk.peering.names import CONSUMER_LABEL, Peering
from vk.peering.ranges import POOL
from vk.peering.rights import documents
from vk.peering.terms import Terms
from vk.policies.selectors import NAMESPACE_NAME
from vk.policies.spec import NETWORK_POLICIES, Block
from vk.policies.translate import NODE_LOCAL_DNS

LIMIT_RANGES = Resource("v1", "LimitRange", "limitranges")
KINDS = (QUOTAS, LIMIT_RANGES, NETWORK_POLICIES)

API_PORT = 6443
_DISK = "ephemeral-storage"
# Under a quota on requests, a pod that states none would be refused.
_DEFAULT_REQUESTS = {"cpu": "10m", "memory": "32Mi", _DISK: "1Mi"}


@functools.cache
def chart_data(file: str) -> Mapping[str, Any]:
    """Return one of the chart's data files, such as guest-quota.yaml."""
    return dict(documents(layout.CHART, file)[0])


def specs(
    namespace: str, peering: Peering, terms: Terms, *, pod_ips: bool = False
) -> dict[Resource, Json]:
    """Return the `spec` of each limit that a mapped namespace should have. Only guests have any."""
    if not terms.enabled:
        return {}
    defaults = chart_data("guest-quota.yaml")["namespace"]
    hard = {**defaults, **terms.quota, **terms.namespace_quota.get(namespace, {})}
    policy = network_policy(namespace, peering, terms)
    if pod_ips:
        policy["egress"] += _router_rules(terms)
    wanted = {QUOTAS: {"hard": hard}, NETWORK_POLICIES: policy}
    if limit := container_limit(terms):
        wanted[LIMIT_RANGES] = {"limits": [limit]}
    return wanted


def container_limit(terms: Terms) -> Json | None:
    """Return the LimitRange's entry for containers, or None if there is nothing to set."""
    requests = {
        name: amount
        for name, amount in _DEFAULT_REQUESTS.items()
        if name in terms.quota or f"requests.{name}" in terms.quota
    }
    limit: Json = {"type": "Container", "defaultRequest": requests}
    if f"limits.{_DISK}" not in terms.quota:
        requests.setdefault(_DISK, "0")  # Or each container would reserve its whole limit.
        limit["max"] = limit["default"] = {_DISK: terms.allow.ephemeral_storage}
    return limit if requests else None


def network_policy(namespace: str, peering: Peering, terms: Terms) -> Json:
    """Return the spec that confines a guest's pods to each other, DNS, its API and the internet."""
    home, guests_pods = str(peering.remote_namespace), {CONSUMER_LABEL: peering.remote_id}
    shared = sorted(set(terms.existing_namespaces) & set(peering.namespaces.values()))
    # By label, so that no policy changes when a namespace is added, or opens one that is refused.
    not_home = {"key": NAMESPACE_NAME, "operator": "NotIn", "values": [home]}
    own = {"namespaceSelector": {"matchLabels": peering.labels, "matchExpressions": [not_home]}}
    peers = [own, _pods_in([home], {"app.kubernetes.io/component": "gateway"})]
    if terms.allow.namespaces:
        peers.append(_pods_in(terms.allow.namespaces))
    if shared:
        peers.append(_pods_in(shared, guests_pods))
    return {
        "podSelector": {"matchLabels": guests_pods} if namespace in shared else {},
        "policyTypes": ["Ingress", "Egress"],
        "ingress": [{"from": [own, _pods_in([*shared, home])]}],
        "egress": [{"to": peers}, *_dns_rules(terms), *_address_rules(terms)],
    }


def _dns_rules(terms: Terms) -> list[Json]:
    addresses = dict.fromkeys((*terms.provider.dns, *NODE_LOCAL_DNS))
    servers = [{"ipBlock": {"cidr": f"{ip}/{128 if ':' in ip else 32}"}} for ip in addresses]
    return [
        {"to": [_pods_in(["kube-system"]), *servers], "ports": _ports(53, "UDP", "TCP")},
        {"to": [_pods_in(["openshift-dns"])], "ports": _ports(5353, "UDP", "TCP")},
    ]


def _router_rules(terms: Terms) -> list[Json]:
    """Return the egress rule for the spare blocks, in which routers take a pod's connections."""
    closed = (*terms.provider.ranges, *terms.deny_egress)
    block = Block(POOL).within(Block("0.0.0.0/0", tuple(c for c in closed if ":" not in c)))
    return [{"to": [{"ipBlock": msgspec.to_builtins(block)}]}] if block else []


def _address_rules(terms: Terms) -> list[Json]:
    """Return the egress rules for the internet, the consumer's API, and what the terms allow."""
    ranges = chart_data("guest-ranges.yaml")
    closed = [*ranges["special"], *terms.provider.ranges, *terms.deny_egress]
    rules: list[Json] = []
    if internet := _all_but([*ranges["private"], *closed]):  # A rule with no peer allows all.
        # The guest's word cannot open the address of its API, so the usual port is open instead.
        rules += [{"to": internet}, {"to": _all_but(closed), "ports": _ports(API_PORT, "TCP")}]
    for each in terms.allow.egress:
        ports = {"ports": _ports(each.port, "TCP", "UDP")} if each.port else {}
        rules.append({"to": [{"ipBlock": {"cidr": each.cidr}}], **ports})
    return rules


def _all_but(ranges: Collection[str]) -> list[Json]:
    """Return the peers for every address outside these ranges."""
    peers = []
    for everything in ("0.0.0.0/0", "::/0"):
        closed = [each for each in dict.fromkeys(ranges) if (":" in each) == (":" in everything)]
        if everything not in closed:
            peers.append({"ipBlock": {"cidr": everything, "except": closed}})
    return peers


def _pods_in(namespaces: Collection[str], labels: Mapping[str, str] | None = None) -> Json:
    """Return the peer for the pods of these namespaces, or for those of them with these labels."""
    named = {"key": NAMESPACE_NAME, "operator": "In", "values": list(namespaces)}
    pods = {"podSelector": {"matchLabels": labels}} if labels else {}
    return {"namespaceSelector": {"matchExpressions": [named]}, **pods}


def _ports(port: int, *protocols: str) -> list[Json]:
    return [{"port": port, "protocol": protocol} for protocol in protocols]
