"""`vk invite`: the provider's half of a peering, for a consumer that somebody else runs.

Whatever can fail is done before anything that cannot be undone, so a failure leaves the guest as
it was.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from typing import TypeVar

from vk.errors import VkError
from vk.install import (
    invitation,
    join_request,
    namespaces,
    release,
    revoke,
    rollback,
    sweep,
)
from vk.install.invitation import Invitation, Issued
from vk.install.invite_plan import InvitePlan, refuse_stranded
from vk.install.release import Say, SideRelease
from vk.kube.api import Api
from vk.kube.resources import CLAIMS, Json
from vk.peering.dynamic import NamespaceSet
from vk.reflect.volumes.objects import READ_ONLY, READ_WRITE, SHARED

T = TypeVar("T")


async def apply(
    plan: InvitePlan, write: Callable[[Invitation], None] | None, say: Say
) -> Issued | None:
    """Install the terms, and then `write` the invitation or accept the request.

    If that fails or is interrupted, the guest's earlier terms are put back. Raises VkError.
    """
    provider = plan.provider
    is_new = False
    try:
        async with release.prepared([plan.target], say):
            is_new = not plan.target.old
            async with _rolled_back_on_failure(plan, say):
                await _set_terms(plan, say)
                issued = await _let_in(plan, write, say)
            is_new = False
            await _remove_unmapped(provider, provider.namespaces.values(), say)
    except BaseException as error:
        if is_new:  # This is outside the lock, which lives in a namespace that goes.
            access, consumer_id = provider.api.access, provider.consumer_id
            removal = revoke.revoke(
                provider.name, access, say, consumer_id=consumer_id, force=False
            )
            await _undo(error, removal)
        raise
    return issued


async def _let_in(
    plan: InvitePlan, write: Callable[[Invitation], None] | None, say: Say
) -> Issued | None:
    """Take the step that cannot be undone: accept the request, or issue the invitation."""
    provider, lifetime, reissue = plan.provider, plan.request.lifetime, plan.request.reissue
    if plan.offer:
        say(f"Dialling the consumer at {plan.offer.server}")
        await join_request.accept(provider, plan.offer)
    if not (plan.endpoint and write):
        return None
    expires = await invitation.rehearse(provider, lifetime, reissue=reissue)
    return await _uninterrupted(
        invitation.issue(provider, plan.endpoint, lifetime, expires, write, reissue=reissue)
    )


async def _set_terms(plan: InvitePlan, say: Say) -> None:
    """Install the provider's release, and wait until its agent has applied the terms."""
    provider = plan.provider
    await namespaces.wait_for_deletions(provider, provider.namespaces.values())
    for claim in plan.writable:
        await _label(provider.api, claim, READ_WRITE)
    if not plan.request.options.pod_security:
        await namespaces.drop_stored_level(provider)
    await release.install(plan.target, say, partial=True)  # The terms hold without a link.
    # The guest could start a pod there until the agent took its rights away.
    await refuse_stranded(provider, plan.earlier_namespaces, plan.request.options)


@contextlib.asynccontextmanager
async def _rolled_back_on_failure(plan: InvitePlan, say: Say) -> AsyncIterator[None]:
    """Put the earlier terms back if the block fails or is interrupted."""
    provider = plan.provider
    earlier = await rollback.checkpoint(provider)

    async def roll_back() -> None:
        """Label the writable claims read-only, and restore any earlier release's terms."""
        for claim in plan.writable:
            await _label(provider.api, claim, READ_ONLY)
        if earlier.revision:
            say("Putting the earlier terms back")
            await rollback.restore(provider, earlier)
            await _remove_unmapped(provider, plan.earlier_namespaces, say)

    try:
        yield
    except BaseException as error:
        await _undo(error, roll_back())
        raise


async def _undo(error: BaseException, undoing: Awaitable[object]) -> None:
    """Await `undoing`. If that fails too, raise a VkError with both causes."""
    try:
        await undoing
    except VkError as problem:
        cause = str(error) or "the command was interrupted."
        raise VkError(f"{cause}\nNot all could be put back: {problem}\nRun this again.") from None


async def _uninterrupted(work: Awaitable[T]) -> T:
    """Await a few requests that must not stop halfway, and ignore the first interrupt."""
    task = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(task)
    except asyncio.CancelledError:
        return await task


async def _label(api: Api, claim: Json, access: str) -> None:
    """Set the label that shares a PersistentVolumeClaim with the guest to `access`."""
    metadata = {"uid": claim["metadata"]["uid"], "labels": {SHARED: access}}
    await api.patch(CLAIMS.of(claim), {"metadata": metadata})


async def _remove_unmapped(provider: SideRelease, mapped: Collection[str], say: Say) -> None:
    """Clear the namespaces that the terms no longer name. A failure is only a warning."""
    try:
        places = (await provider.installed_values()).get("dynamicNamespaces") or 0
        notes = await sweep.unmapped(provider, NamespaceSet(set(mapped), places, provider.name))
    except VkError as error:
        notes = [f"warning: not all of the earlier terms is removed, so run this again: {error}"]
    for note in notes:
        say(note)
