"""Lists a provider's guests and peerings, for `vk invitations` and `vk revoke`."""

import time
from collections import Counter, defaultdict
from dataclasses import replace
from enum import StrEnum

import msgspec

from vk.copies import marks
from vk.install import invitation, join, sweep
from vk.kube import cluster, parallel, quantity
from vk.kube.api import Api
from vk.kube.resources import (
    CLAIMS,
    CONFIG_MAPS,
    NAMESPACES,
    PODS,
    POLICIES,
    QUOTAS,
    ROLE_BINDINGS,
    SECRETS,
    SERVICE_ACCOUNTS,
    SERVICES,
    Json,
    seconds,
)
from vk.kube.status import finished
from vk.node.capacity import quantities
from vk.node.usage import pod_requests
from vk.peering.join import ACCEPTED_AS, ACCEPTED_BY, EXPIRES_ANNOTATION
from vk.peering.layout import APP_LABELS, PeeringSide, annotations_of, full_name, labels_of
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL, guest_id
from vk.reflect.volumes.objects import CLAIM_OF, request_of

_NAMESPACE_NAME = "kubernetes.io/metadata.name"


class State(StrEnum):
    OPEN = "Open"  # The invitation has not been accepted yet.
    EXPIRED = "Expired"  # The invitation was not accepted in time.
    ACCEPTED = "Accepted"  # A consumer has accepted it, and has not unpeered.
    ENDED = "Ended"  # The guest has unpeered, or was revoked and has left volumes.
    NOT_INVITED = "NoInvitation"  # An admin of both clusters made the peering.


class Guest(msgspec.Struct, frozen=True):
    """One entry of `vk invitations`. Scripts read these fields, so none may change."""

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
    """List every peering that has something in the provider. Raises VkError."""
    await cluster.reach(api)
    query = {"labelSelector": PEERING_LABEL}
    # A guest can write any label on the objects that it makes, so only the admin's count
    # as a sign of whose a namespace is.
    admins = (NAMESPACES, ROLE_BINDINGS, sweep.POLICIES, *sweep.CLUSTER_WIDE)
    marked = [obj for each in admins for obj in await api.items(each.at(), query)]
    marked += await sweep.if_served(api.items(POLICIES.at(), query))
    copied = (PODS, CLAIMS, CONFIG_MAPS, SECRETS, SERVICES)
    tenants = [obj for each in copied for obj in await api.items(each.at(), query)]
    admins_places, tenants_places = _places(api, marked), _places(api, tenants)
    # Helm alone may have put a release in any namespace.
    accounts = await api.items(SERVICE_ACCOUNTS.at(), query)
    homes = {_side_of(api, each): each["metadata"]["namespace"] for each in accounts}
    known = {replace(side, home=homes.get(side)) for side in (*admins_places, *tenants_places)}
    guests_own = {
        name: side for side, names in admins_places.items() if is_guest(side) for name in names
    }
    places = {
        side: sorted(
            name
            for name in admins_places[side] | tenants_places[side]
            if name != side.release_namespace
            and (name in admins_places[side] or name not in guests_own)
        )
        for side in sorted(known, key=lambda s: (s.name, s.consumer_id))
    }
    # Rights and policies outlive the namespaces, so a peering with none is still there to revoke.
    present = {_side_of(api, obj) for obj in marked}
    sides = [side for side, names in places.items() if names or side in present]
    found = await parallel.each(lambda side: _describe(side, places[side]), sides)
    return list(zip(sides, found, strict=True))


def _side_of(api: Api, obj: Json) -> PeeringSide | None:
    """Return the peering that an object's labels name, unless this cluster is its consumer."""
    labels = labels_of(obj)
    whose = labels.get(CONSUMER_LABEL) or labels.get(CLAIM_OF)
    return PeeringSide(api, labels[PEERING_LABEL], whose) if whose else None


def _places(api: Api, objects: list[Json]) -> dict[PeeringSide, set[str]]:
    """Group the objects by peering, and return the namespaces that they are or are in."""
    places: dict[PeeringSide, set[str]] = defaultdict(set)
    for obj in objects:
        if side := _side_of(api, obj):
            # An item of a list has no kind. Only a Namespace has this label.
            name = obj["metadata"].get("namespace") or labels_of(obj).get(_NAMESPACE_NAME)
            places[side] |= {name} if name else set()
    return places


def is_guest(side: PeeringSide) -> bool:
    """Whether the peering came from an invitation, so that its id derives from its name."""
    return side.consumer_id == guest_id(side.name)


async def is_dedicated(side: PeeringSide, namespace: str) -> bool:
    """Whether vk made the namespace for this guest, so that every pod there is the guest's.

    If the namespace has lost its own labels, the guest's NetworkPolicy still selects every pod.
    """
    found = await side.api.find(NAMESPACES.named(namespace))
    if not is_guest(side) or not found:
        return False
    if CONSUMER_LABEL in labels_of(found) and PEERING_LABEL in labels_of(found):
        return side.owns(found)
    policy = await side.api.find(sweep.POLICIES.at(namespace, side.deployment))
    return policy is not None and side.owns(policy) and not policy["spec"].get("podSelector")


async def workloads(side: PeeringSide, namespaces: list[str]) -> list[Json]:
    """Return the peering's pods: those with its labels, and all in a guest's own namespaces."""
    pods = []
    for name in namespaces:
        whole = await is_dedicated(side, name)
        found = await side.api.items(PODS.at(name))
        pods += [pod for pod in found if whole or (side.owns(pod) and not _is_vk_itself(side, pod))]
    return pods


def _is_vk_itself(side: PeeringSide, pod: Json) -> bool:
    """Whether the pod is one of vk's own, such as a gateway, and no offloaded work."""
    if is_guest(side):  # Its gateway is in no mapped namespace, and it could copy the labels.
        return False
    return APP_LABELS.items() <= labels_of(pod).items() and not marks.annotation(pod, marks.UID)


async def _describe(side: PeeringSide, namespaces: list[str]) -> Guest:
    """Add up what the peering runs and uses in these namespaces."""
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
    """Return the fields `state`, `expires`, `consumer` and `node` of a Guest."""
    said = await join.acceptance(side)
    consumer, node = (said or {}).get(ACCEPTED_BY), (said or {}).get(ACCEPTED_AS)
    if not is_guest(side):
        return State.NOT_INVITED, None, consumer or side.consumer_id, node or side.name
    if said is not None:
        return State.ACCEPTED, None, consumer, node
    # A provider that has not been upgraded keeps the time on a binding.
    binding = ROLE_BINDINGS.at(side.release_namespace, invitation.object_name(side.name))
    for path in (join.join_path(side), binding):
        if expires := annotations_of(await side.api.metadata(path)).get(EXPIRES_ANNOTATION):
            state = State.OPEN if seconds(expires) > time.time() else State.EXPIRED
            return state, expires, None, None
    return State.ENDED, None, None, None
