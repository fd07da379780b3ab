"""`vk unpeer`: empty the node, then remove the peering from the provider and from the consumer."""

import asyncio
import contextlib
import re
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass, replace

from vk.errors import VkError, listed
from vk.identity import state
from vk.identity.folders import default_folder
from vk.install import drain, guest, join, preflight, sweep, volume_data, waiting
from vk.install.guest import GuestSide
from vk.install.kubeconfigs import Kubeconfigs, forget_provider, recall_provider
from vk.install.release import Say
from vk.install.removal import Outcome, Remaining, Removal, stop_copies
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.resources import (
    CONFIG_MAPS,
    NAMESPACES,
    NODES,
    PODS,
    RUNTIME_CLASSES,
    SECRETS,
    SERVICE_ACCOUNTS,
    WEBHOOKS,
    Json,
)
from vk.peering import config, layout
from vk.peering.join import ACCEPTED_AS, ACCEPTED_BY, accepted_name
from vk.peering.layout import PeeringSide, annotations_of, full_name, labels_of
from vk.peering.names import (
    CONSUMER_LABEL,
    FINALIZER,
    PEERING_LABEL,
    PROVIDER_ANNOTATION,
    UNPEERING_ANNOTATION,
    Peering,
    provider_id,
)
from vk.peering.release import read_options
from vk.peering.report import DaemonReport, read_report

# With --force, once the copies have stopped, every wait is this short, and the provider's whole
# part has FORCE_BUDGET.
FORCE_WAIT = 10.0
FORCE_BUDGET = 40.0
_LEFT = re.compile(r"left:([-a-z0-9]{1,63})")  # The value that `_mark_as_left` writes.
_STATE_FILES = (state.RECORD, state.CLIENT, state.SERVING, state.CA, state.SERVERS)


@dataclass(frozen=True)
class UnpeerRequest:
    """What the user asked of `vk unpeer`."""

    name: str
    drain: bool
    force: bool
    timeout: int
    delete_volumes: bool = False


@dataclass(frozen=True)
class InConsumer:
    """What the consumer has of a peering. Any of it may have been deleted."""

    side: PeeringSide  # Its `home` is None unless the chart installed the peering.
    node: Json | None
    guest: str | None  # The provider's name for the consumer, if it has invited it.
    is_dialled: bool  # Whether the provider dials the consumer.
    has_left: bool  # Whether an earlier run has finished a guest's part in the provider.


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
        found = await _find_in_consumer(admin, request.name)
        await _refuse_pods(request, admin)
        provider: PeeringSide | VkError
        try:
            provider = await _connect_provider(found, kubeconfigs, stack, try_all=request.force)
        except VkError as error:
            provider = error  # It may be gone, and its kubeconfig with it.
            if not request.force:
                await _refuse_without_provider(found, kubeconfigs, error)
        wait = min(request.timeout, FORCE_WAIT) if request.force else request.timeout
        removal = Removal(wait, force=request.force)
        removal.notes += await _check(request, found, provider)
        await _close_node(request, found, say)
        # Otherwise the removal raises unless every copy has gone.
        remaining = Remaining([], seen=True)
        if not found.has_left and (request.force or isinstance(provider, VkError)):
            say("Stopping the pods in the provider")
            ways = _ways_to_provider(found, provider, stack)
            remaining = await stop_copies(found.side, found.node, ways, request.timeout)
        await _remove(request, removal, found, provider, say, remaining)
        return Outcome(removal.notes, remaining.describe(_selector(found)))


async def _refuse_without_provider(
    found: InConsumer, kubeconfigs: Kubeconfigs, error: VkError
) -> None:
    """Raise VkError, unless the peering can be removed safely without reaching its provider."""
    # Only the running vk leads to a private provider that somebody else runs.
    if found.has_left or (found.is_dialled and found.guest and not kubeconfigs.names_provider):
        return
    if found.node or kubeconfigs.names_provider or await sweep.find(found.side, RUNTIME_CLASSES):
        raise VkError(f"{error} If it is gone for good, --force removes the consumer's part.")
    raise VkError(
        f"there is no peering {found.side.name} in the consumer. `vk status` lists those that "
        "there are. To clear its provider, give --remote-kubeconfig or --remote-context."
    )


async def _check(
    request: UnpeerRequest, found: InConsumer, provider: PeeringSide | VkError
) -> list[str]:
    """Check that the peering exists and no `vk run` would bring it back. Returns warnings."""
    name, consumer = request.name, found.side
    reached = [consumer, provider] if isinstance(provider, PeeringSide) else [consumer]
    if found.node is None and not any([await _has_objects(side) for side in reached]):
        raise VkError(f"there is no peering {name}. `vk status` lists those that there are.")
    if not consumer.home and (host := await waiting.running_daemon(consumer.api, name)):
        problem = f"`vk run {name}` is running on {host}, and would bring the node back"
        if not request.force:
            raise VkError(f"{problem}. Stop it, then run this again.")
        return [f"{problem}. Stop it, then run this again"]
    return []


async def _refuse_pods(request: UnpeerRequest, consumer: Api) -> None:
    """Raise VkError if the node has working pods, and neither --drain nor --force is given."""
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

    The second way is vk's own credential. For a guest, `provider` has used that already.
    """
    if isinstance(provider, PeeringSide):
        yield provider, [None]
    if not found.guest:
        with contextlib.suppress(VkError):
            as_vk = await stack.enter_async_context(join.connect(found.side))
            await _check_provider(found, as_vk.api)
            if mapped := read_report(DaemonReport, found.node).offloaded():
                yield as_vk, mapped.values()


async def _remove(
    request: UnpeerRequest,
    removal: Removal,
    found: InConsumer,
    provider: PeeringSide | VkError,
    say: Say,
    remaining: Remaining,
) -> None:
    """Clear the provider, if it was reached, and then the consumer."""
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
                    await guest.release_counterparts(provider)
                    await _mark_as_left(found, remaining)
                    await join.leave(provider)
        except (VkError, TimeoutError) as error:
            if not request.force:
                raise
            provider = VkError(str(error) or "the provider took too long.")  # It counts as gone.
    elif found.guest:
        await _mark_as_left(found, remaining)
    removal.notes += _provider_notes(found, provider, confirmed=remaining.seen)
    _delete_local_keys(consumer)
    say("Removing the node and its rights from the consumer")
    await removal.clear_consumer(consumer)
    way_out = volume_data.after_unpeer(request.name, deleted=request.delete_volumes)
    removal.notes += volume_data.kept_notes(
        data, volume_data.FOR_A_GUEST if found.guest else way_out
    )
    if isinstance(provider, PeeringSide) and not data:
        forget_provider(request.name, consumer.consumer_id)
    reached = [side for side in (consumer, provider) if isinstance(side, PeeringSide)]
    await asyncio.gather(*map(removal.wait_for_namespaces, reached))


async def _mark_as_left(found: InConsumer, remaining: Remaining) -> None:
    """Record on the Node that a guest's copies have stopped, before it loses its way there.

    A second run then needs no provider. No vk makes a copy while the Node has this annotation.
    """
    if found.node and remaining.seen and not remaining.pods:
        mark = {"annotations": {UNPEERING_ANNOTATION: f"left:{found.guest}"}}
        await found.side.api.patch(NODES.of(found.node), {"metadata": mark})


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
        is_done = found.has_left or (found.is_dialled and confirmed)
        is_fault = isinstance(provider, VkError) and not is_done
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


async def _find_in_consumer(admin: Api, name: str) -> InConsumer:
    """Read the peering `name` from the consumer. Raises VkError if its Node is not vk's."""
    side = PeeringSide(admin, name, await cluster.cluster_id(admin))
    node = await admin.find(NODES.named(name))
    if node and node["spec"].get("providerID") != provider_id(name):
        raise VkError(f"the node {name} is not vk's. `vk status` lists those that are.")
    runtime_class = await admin.find(RUNTIME_CLASSES.named(name))
    home = layout.release_namespace_of(runtime_class)
    for account in () if home else await sweep.find(side, SERVICE_ACCOUNTS):
        home = account["metadata"]["namespace"]
    options = config.DEFAULTS
    if home and (declared := await admin.find(CONFIG_MAPS.at(home, layout.options_name(name)))):
        with contextlib.suppress(VkError):  # A damaged peering must be removable too.
            options, _ = read_options(name, declared)
    invited = annotations_of(runtime_class).get(layout.GUEST_ANNOTATION) or options.guest
    side = replace(side, home=home)
    left = _LEFT.fullmatch(annotations_of(node).get(UNPEERING_ANNOTATION, ""))
    is_dialled = options.dial_from == "provider"
    return InConsumer(side, node, invited or (left[1] if left else None), is_dialled, bool(left))


async def _connect_provider(
    found: InConsumer, given: Kubeconfigs, stack: contextlib.AsyncExitStack, *, try_all: bool
) -> PeeringSide:
    """Connect to the provider as a guest, or by the kubeconfig that is named or remembered.

    With `try_all`, the other kubeconfigs are tried if that one fails. Raises VkError.
    """
    consumer = found.side
    if found.guest and not found.is_dialled:
        return await stack.enter_async_context(guest.connect(consumer, found.guest, None))

    def recall(kubeconfigs: Kubeconfigs) -> Kubeconfigs:
        return recall_provider(consumer.name, consumer.consumer_id, kubeconfigs)

    unnamed = replace(given, remote_file=None, remote_context=None)
    errors = []
    for each in dict.fromkeys([recall(given), *([recall(unnamed), given] * try_all)]):
        try:
            remote = await stack.enter_async_context(Api(each.provider()))
            await _check_provider(found, remote)
            provider = await _accepted_side(consumer, remote)
            # With no Node to say which cluster the provider is, the current context may be any.
            is_guess = try_all and found.node is None and not each.names_provider
            if not is_guess or await _has_objects(provider):
                return provider
            raise VkError(f"the cluster at {remote.server} has nothing of {consumer.name}.")
        except VkError as error:
            errors.append(error)
    raise errors[0]


async def _check_provider(found: InConsumer, remote: Api) -> None:
    """Raise VkError unless `remote` answers, and is the cluster that the Node stands for."""
    await cluster.reach(remote)
    uid = await cluster.cluster_id(remote, cluster.REACH_TIMEOUT)
    known = annotations_of(found.node).get(PROVIDER_ANNOTATION)
    if uid == found.side.consumer_id or known not in (None, uid):
        raise VkError(
            f"the cluster at {remote.server} is not the provider of {found.side.name}. "
            "Choose that with --remote-kubeconfig or --remote-context."
        )


async def _accepted_side(consumer: PeeringSide, remote: Api) -> PeeringSide:
    """Return the provider's side of the peering, which Helm alone may have named otherwise.

    It is the release that records this consumer's acceptance. The Node's report is not
    used, as a stolen node's key could then point an admin's command at another tenant.
    """
    usual = PeeringSide(remote, consumer.name, consumer.consumer_id)
    query = {"labelSelector": f"{PEERING_LABEL},{CONSUMER_LABEL}"}
    sides = {}
    # A guest can make no ServiceAccount, so these are the charts' own.
    for account in await sweep.if_served(remote.items(SERVICE_ACCOUNTS.at(), query)):
        labels, home = labels_of(account), account["metadata"]["namespace"]
        side = PeeringSide(remote, labels[PEERING_LABEL], labels[CONSUMER_LABEL], home=home)
        sides[side] = side
    if usual in sides:
        return sides[usual]
    for side in sides:
        path = SECRETS.at(side.release_namespace, accepted_name(side.name))
        said = annotations_of(await remote.metadata(path))
        if (said.get(ACCEPTED_BY), said.get(ACCEPTED_AS)) == (consumer.consumer_id, consumer.name):
            return side
    return usual


async def _has_objects(side: PeeringSide) -> bool:
    """Whether the cluster has anything of the peering, volumes included."""
    for resource in (RUNTIME_CLASSES, *sweep.CLUSTER_WIDE, NAMESPACES, PODS, *sweep.NAMESPACED):
        if await sweep.find(side, resource):
            return True
    sides = (None, side) if side.is_provider else (side, None)
    return bool(await volume_data.find(*sides, strict=False))
