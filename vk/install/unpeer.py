"""`vk unpeer`: empty the node, then remove the peering from the provider and from the consumer."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass

from vk.errors import VkError, listed
from vk.identity import state
from vk.identity.folders import default_folder
from vk.install import copies, drain, join, preflight, sides, sweep, volume_data, waiting
from vk.install.guest import GuestSide
from vk.install.helm import Helm
from vk.install.kubeconfigs import Kubeconfigs, forget_provider
from vk.install.release import Say
from vk.install.removal import Outcome, Removal
from vk.install.sides import InConsumer
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.resources import NODES, WEBHOOKS
from vk.peering import layout
from vk.peering.layout import PeeringSide, full_name
from vk.peering.names import FINALIZER, Peering
from vk.peering.report import DaemonReport, read_report

# With --force, once the copies have stopped, every wait is this short, and the provider's whole
# part has FORCE_BUDGET.
FORCE_WAIT = 10.0
FORCE_BUDGET = 40.0
_STATE_FILES = (state.RECORD, state.CLIENT, state.SERVING, state.CA, state.SERVERS)


@dataclass(frozen=True)
class UnpeerRequest:
    """What the user asked of `vk unpeer`."""

    name: str
    drain: bool
    force: bool
    timeout: int
    delete_volumes: bool = False


async def remove(request: UnpeerRequest, kubeconfigs: Kubeconfigs, say: Say) -> Outcome:
    """Remove the peering from both clusters. Raises VkError."""
    async with contextlib.AsyncExitStack() as stack:
        say("Checking both clusters")
        try:
            admin = await stack.enter_async_context(Api(kubeconfigs.consumer()))
            await cluster.reach(admin)
        except VkError as error:
            raise VkError(
                f"{error} For a consumer that is gone for good, give --force --provider-only."
            ) from None
        found = await sides.in_consumer(admin, request.name)
        await _refuse_pods(request, admin)
        provider: PeeringSide | VkError
        try:
            provider = await sides.in_provider(found, kubeconfigs, stack, try_all=request.force)
        except VkError as error:
            provider = error  # It may be gone, and its kubeconfig with it.
            # Only the running vk leads to a private provider that somebody else runs.
            only_through_vk = found.is_dialled and found.guest and not kubeconfigs.names_provider
            if not request.force and not only_through_vk:
                raise VkError(
                    f"{error} If it is gone for good, --force removes the consumer's part."
                ) from None
        wait = min(request.timeout, FORCE_WAIT) if request.force else request.timeout
        removal = Removal(wait, force=request.force)
        removal.notes += await _check(request, found, provider)
        await _close_node(request, found, say)
        # Otherwise the removal raises unless every copy has gone.
        remaining = copies.Remaining([], seen=True)
        if request.force or isinstance(provider, VkError):
            say("Stopping the pods in the provider")
            ways = _ways_to_provider(found, provider, stack)
            remaining = await copies.stop(found.side, found.node, ways, request.timeout)
        await _remove(request, removal, found, provider, say, confirmed=remaining.seen)
        return Outcome(removal.notes, remaining.describe(_selector(found)))


async def _check(
    request: UnpeerRequest, found: InConsumer, provider: PeeringSide | VkError
) -> list[str]:
    """Raise VkError unless the peering exists and can be removed now. Returns warnings."""
    name, consumer = request.name, found.side
    reached = [consumer, provider] if isinstance(provider, PeeringSide) else [consumer]
    if found.node is None and not any([await sides.has_objects(side) for side in reached]):
        raise VkError(f"there is no peering {name}. `vk status` lists those that there are.")
    if consumer.home:
        await Helm.find()
    elif host := await waiting.running_daemon(consumer.api, name):
        problem = f"`vk run {name}` is running on {host}, and would bring the node back"
        if not request.force:
            raise VkError(f"{problem}. Stop it, then run this again.")
        return [f"{problem}. Stop it, then run this again"]
    return []


async def _refuse_pods(request: UnpeerRequest, consumer: Api) -> None:
    if request.drain or request.force:
        return
    if pods := await drain.at_stake(consumer, request.name):
        raise VkError(
            f"the node {request.name} has pods: {listed(map(full_name, pods))}. "
            "Evict them with --drain, or delete them with --force."
        )


async def _close_node(request: UnpeerRequest, found: InConsumer, say: Say) -> None:
    """Keep new pods off the node and, with --drain, evict those that it has."""
    admin, path = found.side.api, NODES.named(request.name)
    if found.node and not found.node["spec"].get("unschedulable"):
        await admin.patch(path, layout.cordon(True))
        try:
            await _refuse_pods(request, admin)  # A pod may have come since the check.
        except VkError:
            await admin.patch(path, layout.cordon(False))
            raise
    await sweep.delete(found.side, [WEBHOOKS])  # So that replacements can go to real nodes.
    if request.drain:
        say("Evicting the node's pods")
        await drain.evict(admin, request.name, request.timeout)


async def _ways_to_provider(
    found: InConsumer, provider: PeeringSide | VkError, stack: contextlib.AsyncExitStack
) -> AsyncIterator[tuple[PeeringSide, Collection[str | None]]]:
    """Yield each way to stop the copies, with the namespaces to look in. None is all of them.

    The last is vk's own credential, unless that is all that a guest has and so has been tried.
    """
    if isinstance(provider, PeeringSide):
        yield provider, [None]
    if not found.guest:
        with contextlib.suppress(VkError):
            as_vk = await stack.enter_async_context(join.connect(found.side))
            await sides.check_provider(found, as_vk.api)
            if mapped := preflight.offloaded(found.node):
                yield as_vk, mapped.values()


async def _remove(
    request: UnpeerRequest,
    removal: Removal,
    found: InConsumer,
    provider: PeeringSide | VkError,
    say: Say,
    *,
    confirmed: bool,
) -> None:
    """Clear both clusters. `confirmed` is false if nothing could stop the copies."""
    consumer = found.side
    await removal.stop_controllers(consumer)
    data = await volume_data.find(consumer, None, strict=False)
    if isinstance(provider, PeeringSide):
        say("Removing pods, rights and namespaces from the provider")
        try:
            async with asyncio.timeout(FORCE_BUDGET if request.force else None):
                if request.delete_volumes:
                    await removal.stop_controllers(provider)
                    await removal.delete_volumes(consumer, provider)
                await removal.clear_provider(provider)
                data = await volume_data.find(consumer, provider, strict=False)
                if isinstance(provider, GuestSide):
                    await provider.leave()
        except (VkError, TimeoutError) as error:
            if not request.force:
                raise
            provider = VkError(str(error) or "the provider took too long.")  # It counts as gone.
    removal.notes += _provider_notes(found, provider, confirmed=confirmed)
    say("Removing the node and its rights from the consumer")
    await removal.clear_consumer(consumer)
    way_out = volume_data.after_unpeer(request.name, deleted=request.delete_volumes)
    removal.notes += volume_data.kept_notes(
        data, volume_data.FOR_A_GUEST if found.guest else way_out
    )
    _delete_local_keys(consumer)
    if isinstance(provider, PeeringSide) and not data:
        forget_provider(request.name, consumer.consumer_id)
    reached = [side for side in (consumer, provider) if isinstance(side, PeeringSide)]
    await asyncio.gather(*map(removal.wait_for_namespaces, reached))


def _selector(found: InConsumer) -> str:
    """Return the labels of the peering's objects in the provider, for a message."""
    remote = read_report(DaemonReport, found.node).remote
    known_as = (remote.name, remote.id) if remote else None
    side = found.side
    return Peering(side.name, side.consumer_id, {}, guest=found.guest, known_as=known_as).selector


def _provider_notes(
    found: InConsumer, provider: PeeringSide | VkError, *, confirmed: bool
) -> list[str]:
    """Tell the user what stays in the provider, and how to remove that."""
    failed = f"warning: the provider was not cleared: {provider}"
    if found.guest:
        stays = (
            "What the invitation made in the provider stays until its admin has run "
            f"`vk revoke {found.guest}`"
        )
        is_fault = isinstance(provider, VkError) and not (found.is_dialled and confirmed)
        return [failed.rstrip("."), stays] if is_fault else [stays]
    if isinstance(provider, PeeringSide):
        return []
    name, mapped = found.side.name, preflight.offloaded(found.node)
    remains = [f"namespace {remote}, or vk's objects in it" for remote in mapped.values()]
    if found.side.home:
        remote = read_report(DaemonReport, found.node).remote
        usual = layout.provider_release_namespace(name, found.side.consumer_id)
        namespace = remote.namespace if remote else usual
        remains.append(f"Helm release {name} in namespace {namespace}, with its agent and grants")
    notes = [
        f"{failed}\nThere remain:\n"
        + "".join(f"  {each}\n" for each in remains or ["any objects of the peering"])
        + f"All are labelled {_selector(found)}. `vk unpeer {name}` removes them, given a "
        "--remote-kubeconfig or --remote-context that leads there"
    ]
    if not confirmed:
        notes.append(
            f"warning: vk has not confirmed that it took the finalizer {FINALIZER} off "
            "the provider's pods. Until that command does, deleting them there may hang"
        )
    return notes


def _delete_local_keys(consumer: PeeringSide) -> None:
    """Delete the keys of a `vk run` on this machine, if they are in the default folder."""
    with contextlib.suppress(OSError):
        folder = default_folder(consumer.name, consumer.api.access)
        for name in _STATE_FILES:
            (folder / name).unlink(missing_ok=True)
        folder.rmdir()
