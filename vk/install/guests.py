"""Who uses a provider, for `vk invitations` and `vk revoke`. Scripts read these fields."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass
from enum import StrEnum

from vk.copies import marks
from vk.install import invitation
from vk.install.invitation import ACCEPTED_AS, ACCEPTED_BY, EXPIRES_ANNOTATION
from vk.kube import cluster, parallel
from vk.kube.api import Api
from vk.kube.resources import (
    CLAIMS,
    NAMESPACES,
    PODS,
    QUOTAS,
    ROLE_BINDINGS,
    SECRETS,
    Json,
    seconds,
)
from vk.kube.status import deleting, finished
from vk.layout import APP_LABELS, PeeringSide, annotations_of, full_name, labels_of
from vk.names import CONSUMER_LABEL, PEERING_LABEL, guest_id
from vk.node import quantity
from vk.node.capacity import pod_requests, quantities
from vk.reflect.volumes.objects import CLAIM_OF, request_of


class State(StrEnum):
    OPEN = "Open"
    EXPIRED = "Expired"
    ACCEPTED = "Accepted"
    ENDED = "Ended"  # The guest has unpeered, or was revoked and has left volumes.
    NOT_INVITED = "NoInvitation"  # An admin of both clusters made the peering.


@dataclass(frozen=True)
class Guest:
    name: str
    state: State
    expires: str | None  # Until it is accepted.
    consumer: str | None  # Its UID. A guest's is known once it accepts, and is its own word.
    node: str | None  # The consumer's name for the peering.
    namespaces: list[str]
    pods: list[str]  # Those that have not finished, as NAMESPACE/NAME.
    claims: list[str]
    requests: dict[str, str]  # Of those pods and claims.
    quota: dict[str, dict[str, str]]  # By namespace.


async def find(api: Api) -> list[tuple[PeeringSide, Guest]]:
    """Every peering that has something in the provider. Raises VkError."""
    await cluster.reach(api)
    query = {"labelSelector": PEERING_LABEL}
    resources = (NAMESPACES, ROLE_BINDINGS, PODS, CLAIMS)
    lists = await parallel.each(lambda resource: api.items(resource.at(), query), resources)
    used: dict[tuple[str, str], set[str]] = defaultdict(set)
    for obj in (each for found in lists for each in found if not deleting(each)):
        labels = labels_of(obj)
        if whose := labels.get(CONSUMER_LABEL) or labels.get(CLAIM_OF):
            namespace = obj["metadata"].get("namespace") or obj["metadata"]["name"]
            used[labels[PEERING_LABEL], whose].add(namespace)
    sides = [PeeringSide(api, *key) for key in sorted(used)]
    # A guest can write any label on its own pods and claims, so only the admin's objects count
    # as a sign of whose a namespace is.
    guests_own = {
        obj["metadata"].get("namespace") or obj["metadata"]["name"]: side
        for side in filter(is_guest, sides)
        for obj in (*lists[0], *lists[1])
        if side.owns(obj)
    }
    places = {
        side: sorted(
            each
            for each in used[side.name, side.consumer_id] - {side.release_namespace}
            if guests_own.get(each, side) == side
        )
        for side in sides
    }
    sides = [side for side in sides if places[side]]
    found = await parallel.each(lambda side: _describe(side, places[side]), sides)
    return list(zip(sides, found, strict=True))


def is_guest(side: PeeringSide) -> bool:
    return side.consumer_id == guest_id(side.name)


async def workloads(side: PeeringSide, namespaces: list[str]) -> list[Json]:
    """The peering's pods. A guest could leave the labels off, so its own namespaces count whole."""
    pods = []
    for name in namespaces:
        whole = is_guest(side) and side.owns(await side.api.find(NAMESPACES.named(name)) or {})
        found = await side.api.items(PODS.at(name))
        pods += [pod for pod in found if whole or (side.owns(pod) and not _is_vk_itself(pod))]
    return pods


def _is_vk_itself(pod: Json) -> bool:
    return APP_LABELS.items() <= labels_of(pod).items() and not marks.annotation(pod, marks.UID)


async def _describe(side: PeeringSide, namespaces: list[str]) -> Guest:
    api = side.api
    pods = [pod for pod in await workloads(side, namespaces) if not finished(pod)]
    claims: list[Json] = []
    quota: dict[str, dict[str, str]] = {}
    for namespace in namespaces:
        query = {} if is_guest(side) else {"labelSelector": f"{CLAIM_OF}={side.consumer_id}"}
        claims += await api.items(CLAIMS.at(namespace), query)
        for each in await api.items(QUOTAS.at(namespace)):
            quota[namespace] = quota.get(namespace, {}) | (each["spec"].get("hard") or {})
    requests = sum((pod_requests(pod["spec"]) for pod in pods), Counter[str]())
    requests += Counter(storage=sum(quantity.to_milli(request_of(each)) for each in claims))
    state, expires, consumer, node = await _state(side)
    return Guest(
        name=side.name,
        state=state,
        expires=expires,
        consumer=consumer,
        node=node,
        namespaces=namespaces,
        pods=list(map(full_name, pods)),
        claims=list(map(full_name, claims)),
        requests=quantities(requests),
        quota=quota,
    )


async def _state(side: PeeringSide) -> tuple[State, str | None, str | None, str | None]:
    if not is_guest(side):
        return State.NOT_INVITED, None, side.consumer_id, side.name
    home = side.release_namespace
    if token := await side.api.metadata(SECRETS.at(home, side.token_secret)):
        said = annotations_of(token)
        return State.ACCEPTED, None, said.get(ACCEPTED_BY), said.get(ACCEPTED_AS)
    binding = await side.api.find(ROLE_BINDINGS.at(home, invitation.object_name(side.name)))
    if expires := annotations_of(binding).get(EXPIRES_ANNOTATION):
        return State.OPEN if seconds(expires) > time.time() else State.EXPIRED, expires, None, None
    return State.ENDED, None, None, None
