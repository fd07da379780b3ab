"""Ends a peering from the provider alone, for `vk revoke` and `vk unpeer --provider-only`."""

import functools

from vk.copies import marks
from vk.copies.eligibility import controller_of
from vk.copies.stopping import grace_within
from vk.errors import VkError, listed
from vk.install import guests, sweep, volume_data, waiting
from vk.install.release import Say
from vk.install.removal import Outcome, Remaining, Removal, stop_in_provider
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess
from vk.kube.resources import (
    BUDGETS,
    CLAIMS,
    CLUSTER_ROLE_BINDINGS,
    CONFIG_MAPS,
    ENDPOINT_SLICES,
    PODS,
    ROLE_BINDINGS,
    SECRETS,
    SERVICE_ACCOUNTS,
    SERVICES,
    Json,
    Resource,
)
from vk.kube.status import deleting, finished
from vk.peering.layout import PeeringSide, full_name

LONGEST_GRACE = 60  # Seconds that a pod gets to stop, however many it asks for.
POD_WAIT = 120.0  # A pod that outlasts this is on a node that does not answer.
CLEARING_WAIT = 30.0  # For the agent to stop, and for empty namespaces to go.
FINALIZER_WAIT = 10.0  # For the provider's controllers to finish with an object that is deleted.
# These hold no data, and go on steering traffic and drains whoever's labels they have.
_WITHOUT_DATA = (SERVICES, ENDPOINT_SLICES, BUDGETS)
_CLAIM_IN_USE = "kubernetes.io/pvc-protection"


def at_stake(pods: list[Json]) -> list[str]:
    """Name the pods that run, and finished ones whose result the consumer does not have yet."""
    return [full_name(pod) for pod in pods if not finished(pod) or marks.has_finalizer(pod)]


async def revoke(
    name: str,
    access: ClusterAccess,
    say: Say,
    *,
    consumer_id: str | None,
    force: bool,
    grace: int = LONGEST_GRACE,
    delete_volumes: bool = False,
) -> Outcome:
    """Remove the peering from the provider. `grace` is the longest that a copy gets to stop.

    Raises VkError if it has pods and `force` is not set, or if a guest's pods do not stop.
    """
    async with Api(access) as api:
        say("Checking the provider")
        side, guest = choose(name, await guests.find(api), consumer_id)
        if not force and (pods := at_stake(await guests.workloads(side, guest.namespaces))):
            raise VkError(
                f"{name} has pods: {listed(pods)}. Have them moved, or delete them with --force."
            )
        say(f"Withdrawing the credentials of {name}")
        await _withdraw(side)
        if not force and (pods := at_stake(await guests.workloads(side, guest.namespaces))):
            raise VkError(
                f"{name} has lost its credentials, but had just started {listed(pods)}. "
                "Delete them with --force."
            )
        say("Removing its pods, rights and namespaces")
        removal = Removal(CLEARING_WAIT, force=True)
        await removal.stop_controllers(side)
        existing, running = [], []
        if guests.is_guest(side):
            dedicated = [name for name in guest.namespaces if await guests.is_dedicated(side, name)]
            existing = [name for name in guest.namespaces if name not in dedicated]
            # Its policies and limits stay until its pods have stopped.
            await _stop_pods(side, guest.namespaces)
            await _delete_objects(side, guest.namespaces, dedicated)
        else:
            running = await stop_in_provider(side, [], grace)
        if delete_volumes:
            await removal.delete_volumes(None, side)
        await removal.clear_provider(side)
        await removal.wait_for_namespaces(side)
        kept = await volume_data.find(None, side, strict=False)
        way_out = volume_data.after_unpeer(name, deleted=delete_volumes)
        notes = [
            *removal.notes,
            *await _unlabelled_pods_note(side, existing),
            *volume_data.kept_notes(
                kept, volume_data.FOR_A_GUEST if guests.is_guest(side) else way_out
            ),
        ]
        return Outcome(notes, Remaining(running, seen=True).describe(side.selector))


async def _withdraw(side: PeeringSide) -> None:
    """Take away every credential and right, so that nothing starts while the rest is removed.

    The agent's rights go first, or it would grant the others again. A deleted account's token
    works for some seconds more, and a deleted binding does not.
    """
    await sweep.delete(side, (CLUSTER_ROLE_BINDINGS, SERVICE_ACCOUNTS, ROLE_BINDINGS))


async def _stop_pods(side: PeeringSide, namespaces: list[str]) -> None:
    """Delete the guest's pods, whatever finalizers and grace periods they have.

    Raises VkError unless they all stop.
    """
    api, deleted = side.api, set[str]()

    async def delete(pod: Json) -> None:
        grace = grace_within(pod, LONGEST_GRACE)
        await api.delete(PODS.of(pod), uid=pod["metadata"]["uid"], grace=grace)
        await sweep.release_finalizers(api, PODS.of(pod))
        deleted.add(pod["metadata"]["uid"])

    async def running() -> list[Json]:
        """Delete the guest's pods that are not deleted yet, and return those still there."""
        pods = await guests.workloads(side, namespaces)
        # A later round catches a pod whose creation was under way as the rights went. It leaves
        # out the replacements that the admin's controllers make, or the wait would never end.
        if deleted:
            pods = [
                e for e in pods if e["metadata"]["uid"] in deleted or not _has_admins_controller(e)
            ]
        await parallel.each(delete, [e for e in pods if e["metadata"]["uid"] not in deleted])
        return pods

    if left := await waiting.until_none(running, POD_WAIT):
        raise VkError(
            f"{side.name} has lost its credentials and rights, but the provider has not stopped "
            f"{listed(map(full_name, left))}. Its policies stay until then. Bring back or delete "
            "the nodes of those pods, and run this again with --force."
        )


def _has_admins_controller(pod: Json) -> bool:
    """Whether one of the admin's controllers made the pod. A guest can create no controller."""
    return (controller_of(pod) or {}).get("kind") not in (None, "Namespace", "RoleBinding")


async def _delete_objects(side: PeeringSide, namespaces: list[str], dedicated: list[str]) -> None:
    """Delete the guest's other objects, and remove the finalizers that would keep them for ever.

    `dedicated` are those of its namespaces that vk made.
    """
    api, home = side.api, side.release_namespace

    async def of_guest(kind: Resource, namespace: str) -> list[tuple[Resource, Json]]:
        found = await api.items(kind.at(namespace))
        return [(kind, e) for e in found if namespace in (*dedicated, home) or side.owns(e)]

    async def objects() -> list[tuple[Resource, Json]]:
        found = []
        for kind in (*_WITHOUT_DATA, SECRETS, CONFIG_MAPS, CLAIMS):
            lists = await parallel.each(functools.partial(of_guest, kind), (*namespaces, home))
            found += [each for listing in lists for each in listing]
        return found

    async def held() -> list[str]:
        """Return the paths of the guest's deleted objects that a finalizer still holds."""
        return [
            kind.of(obj)
            for kind, obj in await objects()
            if deleting(obj) and set(obj["metadata"].get("finalizers", ())) - {_CLAIM_IN_USE}
        ]

    doomed = [
        kind.of(obj)
        for kind, obj in await objects()
        if (kind in _WITHOUT_DATA and obj["metadata"]["namespace"] in dedicated)
        or (kind is not CLAIMS and side.owns(obj))
    ]
    await parallel.each(api.delete, doomed)
    for path in await waiting.until_none(held, FINALIZER_WAIT):
        await sweep.release_finalizers(api, path, keep=[_CLAIM_IN_USE])


async def _unlabelled_pods_note(side: PeeringSide, existing: list[str]) -> list[str]:
    """Return a note that lists the pods with no controller in the admin's own namespaces.

    Under earlier terms a guest could leave its labels off, so some of them may be the guest's.
    """
    pods = [pod for name in existing for pod in await side.api.items(PODS.at(name))]
    names = [
        full_name(pod) for pod in pods if not finished(pod) and not _has_admins_controller(pod)
    ]
    if not names:
        return []
    return [f"These pods lack the guest's labels, and stay as yours: {listed(names)}"]


def choose(
    name: str, found: list[tuple[PeeringSide, guests.Guest]], consumer_id: str | None
) -> tuple[PeeringSide, guests.Guest]:
    """Return the peering of this name among `found`. `consumer_id` chooses among several."""
    named = [(side, guest) for side, guest in found if guest.name == name]
    if not named:
        others = f"It has: {listed(g.name for _, g in found)}." if found else "It has none."
        raise VkError(f"the provider has no guest or peering {name}. {others}")
    chosen = [each for each in named if consumer_id in (None, each[0].consumer_id)]
    if len(chosen) != 1:
        known = listed(
            f"{side.consumer_id} ({listed([guest.state, *guest.namespaces])})"
            for side, guest in named
        )
        raise VkError(f"the name {name} belongs to: {known}. Choose one with --consumer-id.")
    return chosen[0]
