"""Names the NetworkPolicies that hold a pod, refuse its traffic, or cut off vk's own pods."""

from collections.abc import Collection, Iterator, Sequence

from vk.copies import marks
from vk.diagnose.findings import Finding
from vk.diagnose.installation import list_if_possible
from vk.errors import listed
from vk.kube.api import Api
from vk.kube.resources import EVENTS, PODS, Json
from vk.kube.status import condition, finished
from vk.peering.layout import full_name, labels_of
from vk.peering.names import PEERING_LABEL
from vk.policies import requests, spec
from vk.policies.selectors import matches
from vk.policies.spec import NETWORK_POLICIES, Policy

NAME = "policies"
MAX_NAMED = 10


def held_pods(pods: Sequence[Json]) -> list[Finding]:
    """Return a problem if some of the node's pods wait for a policy to be written."""
    reasons = {full_name(pod): condition(pod, marks.OFFLOADED) for pod in pods}
    if not (held := {k: v for k, v in reasons.items() if v.get("reason") == requests.HELD}):
        return []
    why = next(iter(held.values())).get("message", "")
    return [Finding(NAME, f"{listed(held)} cannot start without a NetworkPolicy", why)]


def closed_pods(pods: Sequence[Json], policies: Sequence[Json]) -> list[Finding]:
    """Warn of each policy that isolates some of these pods, if no policy allows them anything."""
    by_namespace = _by_namespace(policies)
    closed: dict[tuple[str, str], list[str]] = {}
    for pod in pods:
        namespace = pod["metadata"]["namespace"]
        selecting = [] if finished(pod) else list(_selecting(pod, by_namespace))
        for direction in spec.DIRECTIONS:
            own = [each for each in selecting if each.direction == direction]
            if own and not any(each.rules for each in own):
                key = f"{namespace}/{own[0].name}", "to" if direction == "Ingress" else "from"
                closed.setdefault(key, []).append(pod["metadata"]["name"])
    return [
        Finding(
            NAME,
            f"the NetworkPolicy {policy} allows no connection {way} {listed(names)}",
            "If that is not meant, add a policy that allows it, as you would on real nodes.",
        )
        for (policy, way), names in sorted(closed.items())[:MAX_NAMED]
    ]


def warned_policies(node: str, events: Sequence[Json], policies: Sequence[Json]) -> list[Finding]:
    """Return the peering's last warning of each kind about each policy that still exists."""
    existing = {each["metadata"]["uid"]: full_name(each) for each in policies}
    last = {
        (existing[uid], event.get("reason")): event.get("message", "")
        for event in sorted(events, key=lambda each: each.get("lastTimestamp") or "")
        if (uid := event["involvedObject"].get("uid")) in existing
        and (event.get("source") or {}).get("host") == node
    }
    return [
        Finding(NAME, f"the NetworkPolicy {policy} has had the warning {reason}", message)
        for (policy, reason), message in list(last.items())[-MAX_NAMED:]
    ]


def limiting(role: str, pods: Sequence[Json], policies: Sequence[Json]) -> list[Finding]:
    """Warn of each policy, other than vk's, that limits some of the peering's pods."""
    others = _by_namespace([each for each in policies if PEERING_LABEL not in labels_of(each)])
    limited: dict[str, set[str]] = {}
    for pod in pods:
        selecting = list(_selecting(pod, others))
        open_ways = {each.direction for each in selecting if spec.Rule() in each.rules}
        for each in selecting:
            if each.direction not in open_ways:
                name = f"{pod['metadata']['namespace']}/{each.name}"
                limited.setdefault(name, set()).add(pod["metadata"]["name"])
    return [
        Finding(
            NAME,
            f"the {role}'s NetworkPolicy {policy} limits {listed(sorted(names))}",
            "That may be what breaks the hop. Allow the traffic of those pods.",
        )
        for policy, names in sorted(limited.items())[:MAX_NAMED]
    ]


def _by_namespace(policies: Sequence[Json]) -> dict[str, list[Policy]]:
    found: dict[str, list[Policy]] = {}
    for each in policies:
        found.setdefault(each["metadata"]["namespace"], []).extend(spec.parse_all([each]))
    return found


def _selecting(pod: Json, by_namespace: dict[str, list[Policy]]) -> Iterator[Policy]:
    policies = by_namespace.get(pod["metadata"]["namespace"], ())
    return (each for each in policies if matches(each.selector, labels_of(pod)))


async def examine(
    api: Api, node: str, pods: Sequence[Json], offloaded: Collection[str]
) -> list[Finding]:
    """Return the warnings about the consumer's policies. `pods` are those on the virtual node."""
    if not (policies := await list_if_possible(api, NETWORK_POLICIES)):
        return []
    events = await list_if_possible(
        api, EVENTS, fieldSelector=f"involvedObject.kind={NETWORK_POLICIES.kind}"
    )
    running = [each for each in pods if each["metadata"]["namespace"] in offloaded]
    return closed_pods(running, policies) + warned_policies(node, events, policies)


async def suspects(api: Api, name: str) -> list[Finding]:
    """For a broken hop: warn of the cluster's policies that limit pods of the peering `name`."""
    policies = await list_if_possible(api, NETWORK_POLICIES)
    pods = (
        await list_if_possible(api, PODS, labelSelector=f"{PEERING_LABEL}={name}")
        if policies
        else []
    )
    return limiting(api.role, pods, policies)
