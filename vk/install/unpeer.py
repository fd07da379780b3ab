"""Removing a peering from both clusters. A second run finishes what a first began."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator

from vk.errors import VkError, listed
from vk.install import accounts, copies, guest, known_providers, sweep, volume_data
from vk.install.kubeconfigs import Kubeconfigs
from vk.install.plan import Say
from vk.install.removal import Outcome, Removal, UnpeerRequest, may_still_run, refuse_pods
from vk.install.rollout import DEPLOYMENTS
from vk.install.teardown import Teardown
from vk.kube import cluster, parallel
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.resources import NAMESPACES, NODES, PODS, RUNTIME_CLASSES, Json
from vk.peering import layout
from vk.peering.layout import PeeringSide, annotations_of, full_name, labels_of
from vk.peering.names import (
    CONSUMER_LABEL,
    PEERING_LABEL,
    PROVIDER_ANNOTATION,
    provider_id,
)
from vk.reflect.volumes.objects import CLAIM_OF

_KINDS = (*sweep.CLUSTER_WIDE, NAMESPACES, PODS, *sweep.NAMESPACED)
CONSUMER_GONE = "For a consumer that is gone for good, give --force --provider-only."


async def remove(request: UnpeerRequest, kubeconfigs: Kubeconfigs, say: Say) -> Outcome:
    """Remove the peering from both clusters. Raises VkError."""
    try:
        consumer = kubeconfigs.consumer()
    except VkError as error:
        raise VkError(f"{error} {CONSUMER_GONE}") from None
    async with contextlib.AsyncExitStack() as stack:
        admin = await stack.enter_async_context(Api(consumer))
        return await _remove(request, admin, kubeconfigs, stack, say)


async def _remove(
    request: UnpeerRequest,
    admin: Api,
    kubeconfigs: Kubeconfigs,
    stack: contextlib.AsyncExitStack,
    say: Say,
) -> Outcome:
    say("Checking both clusters")
    try:
        await cluster.reach(admin)
    except VkError as error:
        raise VkError(f"{error} {CONSUMER_GONE}") from None
    consumer = PeeringSide(admin, request.name, await cluster.cluster_id(admin))
    node = await admin.find(NODES.named(request.name))
    if node and node["spec"].get("providerID") != provider_id(request.name):
        raise VkError(f"the node {request.name} is not vk's. `vk status` lists those that are.")
    await refuse_pods(request, admin)
    runtime_class = await admin.find(RUNTIME_CLASSES.named(request.name))
    run_on = annotations_of(runtime_class).get(layout.RUN_ON_ANNOTATION)
    provider: PeeringSide | VkError
    try:
        if invited := annotations_of(runtime_class).get(layout.GUEST_ANNOTATION):
            provider = await stack.enter_async_context(guest.connect(consumer, invited, None))
        else:
            provider = await _as_admin(request, consumer, node, kubeconfigs, stack)
    except VkError as error:
        provider = error  # It may be gone, and its kubeconfig with it.
    if isinstance(provider, VkError) and not request.force:
        raise VkError(f"{provider} If it is gone for good, --force removes the consumer's part.")
    sides = [consumer, provider] if isinstance(provider, PeeringSide) else [consumer]
    if node is None and not any([await _has_objects(side) for side in sides]):
        raise VkError(
            f"there is no peering {request.name}. `vk status` lists those that there are."
        )
    for side in sides:  # Somebody may have deleted the RuntimeClass.
        deployments = await sweep.find(side, DEPLOYMENTS)
        if any(each["metadata"]["name"] == side.deployment for each in deployments):
            run_on = side.api.role
    removal = Removal(request, consumer, node, provider, say, invited)
    await removal.check(run_on)
    if request.force:
        await removal.stop_copies(_ways(provider, consumer, node, runtime_class, stack))
    return await removal.run(run_on)


async def _as_admin(
    request: UnpeerRequest,
    consumer: PeeringSide,
    node: Json | None,
    given: Kubeconfigs,
    stack: contextlib.AsyncExitStack,
) -> PeeringSide:
    """The provider, by the kubeconfig that is named, or else remembered. Raises VkError.

    --force would go on without a provider, so it also tries the other kubeconfigs.
    """

    def recall(kubeconfigs: Kubeconfigs) -> Kubeconfigs:
        return known_providers.recall(request.name, consumer.consumer_id, kubeconfigs)

    unnamed = dataclasses.replace(given, remote_file=None, remote_context=None)
    errors = []
    for each in dict.fromkeys([recall(given), *([recall(unnamed), given] * request.force)]):
        try:
            remote = await stack.enter_async_context(Api(each.provider()))
            provider = await _check_provider(consumer, node, remote)
            # With no Node to say which cluster the provider is, the current context may be any.
            is_guess = request.force and node is None and not each.names_provider
            if not is_guess or await _has_objects(provider):
                return provider
            raise VkError(f"the cluster at {remote.server} has nothing of {request.name}.")
        except VkError as error:
            errors.append(error)
    raise errors[0]


async def _ways(
    provider: PeeringSide | VkError,
    consumer: PeeringSide,
    node: Json | None,
    runtime_class: Json | None,
    stack: contextlib.AsyncExitStack,
) -> AsyncIterator[PeeringSide]:
    """The ways to the provider. The last is vk's own token, which can stop the copies too."""
    if isinstance(provider, PeeringSide):
        yield provider
    if layout.GUEST_ANNOTATION in annotations_of(runtime_class):
        return  # That token is all that a guest has, so it has been tried.
    with contextlib.suppress(VkError):
        if stored := await accounts.stored(consumer, layout.release_namespace_of(runtime_class)):
            at, token = stored
            access = ClusterAccess("provider", at.server, Credential(token), at.ca, at.tls_name)
            access.proxy_url = at.proxy_url
            remote = await stack.enter_async_context(Api(access))
            yield await _check_provider(consumer, node, remote)


async def remove_from_provider(
    request: UnpeerRequest, kubeconfigs: Kubeconfigs, consumer_id: str | None, say: Say
) -> Outcome:
    """As `remove`, for a consumer that is gone. `consumer_id` chooses among several."""
    async with Api(kubeconfigs.provider()) as remote:
        say("Checking the provider")
        await cluster.reach(remote)
        query = {"labelSelector": f"{PEERING_LABEL}={request.name},{CONSUMER_LABEL}"}
        lists = await parallel.each(lambda resource: remote.items(resource.at(), query), _KINDS)
        marked = [each for found in lists for each in found]
        marked += await volume_data.claims_named(remote, request.name)
        provider = PeeringSide(
            remote, request.name, choose_consumer(request.name, marked, consumer_id)
        )
        teardown = Teardown(request.longest_wait, force=True)
        if any(layout.HELM_NAME in annotations_of(each) for each in marked if provider.owns(each)):
            await teardown.helm()
        say(f"Removing the pods, rights and namespaces of the consumer {provider.consumer_id}")
        await teardown.stop(provider)
        left = await copies.stop_directly(provider, [], request.timeout)
        if request.delete_volumes:
            await teardown.delete_volumes(None, provider)
        await teardown.clear_provider(provider)
        await teardown.wait_for_namespaces(provider)
        kept = await volume_data.find(None, provider, strict=False)
        way_out = volume_data.after_unpeer(request.name, deleted=request.delete_volumes)
        notes = teardown.notes + volume_data.kept_notes(kept, way_out)
        return Outcome(notes, may_still_run(copies.Remaining(left, seen=True), provider.selector))


def choose_consumer(name: str, marked: list[Json], given: str | None) -> str:
    """Whose peering to remove, judging by the provider's objects that have its label."""
    places: dict[str, set[str]] = {}
    for each in marked:
        namespace = each["metadata"].get("namespace") or full_name(each)
        whose = labels_of(each).get(CONSUMER_LABEL) or labels_of(each)[CLAIM_OF]
        places.setdefault(whose, set()).add(namespace)
    if not places:
        raise VkError(
            f"the provider holds nothing of a peering {name}. "
            "Check --remote-kubeconfig and --remote-context."
        )
    if given in places or (given is None and len(places) == 1):
        return given or next(iter(places))
    problem = (
        f"no peering {name} with the consumer {given}" if given else f"several peerings {name}"
    )
    known = "; ".join(f"{uid} ({listed(sorted(places[uid]))})" for uid in sorted(places))
    raise VkError(f"the provider has {problem}. Choose with --consumer-id: {known}.")


async def _check_provider(consumer: PeeringSide, node: Json | None, remote: Api) -> PeeringSide:
    await cluster.reach(remote)
    found = await cluster.cluster_id(remote, cluster.REACH_TIMEOUT)
    known = annotations_of(node).get(PROVIDER_ANNOTATION)
    if found == consumer.consumer_id or known not in (None, found):
        raise VkError(
            f"the cluster at {remote.server} is not the provider of {consumer.name}. "
            "Choose that with --remote-kubeconfig or --remote-context."
        )
    return PeeringSide(remote, consumer.name, consumer.consumer_id)


async def _has_objects(side: PeeringSide) -> bool:
    for resource in (RUNTIME_CLASSES, *_KINDS):
        if await sweep.find(side, resource):
            return True
    sides = (None, side) if side.is_provider else (side, None)
    return bool(await volume_data.find(*sides, strict=False))
