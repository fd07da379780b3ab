"""`vk revoke`: ending a guest's invitation, or any other peering, from the provider alone."""

from vk.copies import marks
from vk.errors import VkError, listed
from vk.install import guests, invitation, volume_data
from vk.install.plan import Say
from vk.install.teardown import Teardown
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess
from vk.kube.resources import PODS, SECRETS, SERVICE_ACCOUNTS, Json
from vk.kube.status import finished
from vk.layout import PeeringSide, full_name

POD_WAIT = 120.0  # Pods get their grace period, and any that outlasts this is named.


def at_stake(pods: list[Json]) -> list[str]:
    """Pods that run, and finished ones whose consumer would run them again for want of a result."""
    return [full_name(pod) for pod in pods if not finished(pod) or marks.has_finalizer(pod)]


async def revoke(
    name: str, access: ClusterAccess, say: Say, *, consumer_id: str | None, force: bool
) -> list[str]:
    """Returns a note on each thing that stays. Raises VkError."""
    async with Api(access) as api:
        say("Checking the provider")
        side, guest = _choose(name, await guests.find(api), consumer_id)
        if not force and (pods := at_stake(await guests.workloads(side, guest.namespaces))):
            raise VkError(
                f"{name} has pods: {listed(pods)}. Have them moved, or delete them with --force."
            )
        teardown = Teardown(POD_WAIT, force=True)
        await teardown.helm()
        say(f"Withdrawing the credentials of {name}")
        home = side.release_namespace
        # These go first, so that nothing starts while the rest is removed.
        for account in (invitation.object_name(name), side.deployment):
            await api.delete(SERVICE_ACCOUNTS.at(home, account))
        await api.delete(SECRETS.at(home, side.token_secret))
        left = await guests.workloads(side, guest.namespaces)
        if not force and (pods := at_stake(left)):
            raise VkError(
                f"{name} has lost its credentials, but had just started {listed(pods)}. "
                "Delete them with --force."
            )
        say("Removing its pods, rights and namespaces")
        await parallel.each(lambda pod: api.delete(PODS.of(pod), uid=pod["metadata"]["uid"]), left)
        await teardown.clear_provider(side)
        await teardown.wait_for_namespaces(side)
        kept = await volume_data.find(None, side, strict=False)
        way_out = volume_data.FOR_A_GUEST if guests.is_guest(side) else "They are yours to delete"
        return teardown.notes + volume_data.kept_notes(kept, way_out)


def _choose(
    name: str, found: list[tuple[PeeringSide, guests.Guest]], consumer_id: str | None
) -> tuple[PeeringSide, guests.Guest]:
    named = [(side, guest) for side, guest in found if guest.name == name]
    if not named:
        others = f"It has: {listed(g.name for _, g in found)}." if found else "It has none."
        raise VkError(f"the provider has no guest or peering {name}. {others}")
    chosen = [each for each in named if consumer_id in (None, each[0].consumer_id)]
    if len(chosen) != 1:
        known = listed(f"{side.consumer_id} ({guest.state})" for side, guest in named)
        raise VkError(f"the name {name} belongs to: {known}. Choose one with --consumer-id.")
    return chosen[0]
