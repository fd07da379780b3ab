"""Finds the consumer's NetworkPolicies that a gateway would bypass. Pure functions.

A policy sees the gateway in place of the pod at the far end, so it cannot judge the connection.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from vk.gateway.directory import endpoint_name
from vk.kube.resources import Json, Resource
from vk.reflect.budgets import selects

NETWORK_POLICIES = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")

MAX_COMPARISONS = 10_000_000  # In one namespace: 3,000 pods and 1,000 policies. It takes seconds.

Direction = Literal["Ingress", "Egress"]


def deny_all(name: str) -> Json:
    """Return a policy that isolates every pod, to stand for policies that cannot be read."""
    return {"metadata": {"name": name}, "spec": {"policyTypes": ["Ingress", "Egress"]}}


def isolating(policies: Iterable[Json], pod: Json | None, direction: Direction) -> str | None:
    """Return the name of a policy that limits the pod's traffic in that direction, or None.

    `policies` are those of the pod's namespace. If `pod` is None, it may have any labels.
    """
    found = None
    for policy in policies:
        spec = policy["spec"]
        selector = spec.get("podSelector") or {}
        if direction not in (spec.get("policyTypes") or []):
            continue
        certain = selects(selector, pod["metadata"]["labels"]) if pod else not selector
        # Policies add up, so a rule with no peers and no ports allows everything.
        if certain and any(not any(rule.values()) for rule in spec.get(direction.lower()) or []):
            return None
        if certain or not pod:
            found = found or policy["metadata"]["name"]
    return found


def _terms(policy: Json) -> int:
    """Estimate how many comparisons it takes to try the policy on one pod."""
    spec = policy["spec"]
    selector = spec.get("podSelector") or {}
    values = sum(
        1 + len(each.get("values") or []) for each in selector.get("matchExpressions") or []
    )
    rules = len(spec.get("ingress") or []) + len(spec.get("egress") or [])
    return 1 + len(selector.get("matchLabels") or {}) + values + rules


@dataclass(frozen=True)
class Isolation:
    """The policy that limits each pod of one namespace in one direction."""

    by_name: Mapping[str, str | None] = field(default_factory=dict)
    by_endpoint: Mapping[str, str | None] = field(default_factory=dict)
    if_unknown: str | None = None

    def of_name(self, pod: str) -> str | None:
        """Return the policy that limits the named pod, or `if_unknown` for an unknown pod."""
        return self.by_name.get(pod, self.if_unknown)

    def of_endpoint(self, endpoint: str) -> str | None:
        """The policy that limits a pod, given the `endpoint_name` of the pod's UID."""
        return self.by_endpoint.get(endpoint, self.if_unknown)


def isolation(policies: Sequence[Json], pods: Sequence[Json], direction: Direction) -> Isolation:
    """Find the policy that limits each pod in that direction.

    If the policies are too many to try on every pod, all the pods count as isolated.
    """
    if not (if_unknown := isolating(policies, None, direction)):
        return Isolation()
    if len(pods) * sum(map(_terms, policies)) > MAX_COMPARISONS:
        return Isolation(if_unknown=f"{if_unknown}, one of too many to try on each pod,")
    found = [(pod["metadata"], isolating(policies, pod, direction)) for pod in pods]
    return Isolation(
        {meta["name"]: policy for meta, policy in found},
        {endpoint_name(meta["uid"]): policy for meta, policy in found},
        if_unknown,
    )
