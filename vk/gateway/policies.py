"""Which of the consumer's NetworkPolicies a gateway would defeat. Pure functions.

A policy sees the gateway in place of the pod at the far end, so it cannot judge the connection.
"""

from collections.abc import Iterable
from typing import Literal

from vk.kube.resources import Json, Resource
from vk.reflect.budgets import selects

NETWORK_POLICIES = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")

Direction = Literal["Ingress", "Egress"]


def isolating(policies: Iterable[Json], pod: Json | None, direction: Direction) -> str | None:
    """The name of a policy that limits the pod's traffic in that direction, if any does.

    `policies` are those of its namespace. A pod that is not known may have any labels.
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
