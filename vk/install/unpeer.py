"""Removing a peering from both clusters. A second run finishes what a first began."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from vk import layout
from vk.copies.marks import record_on
from vk.errors import VkError, listed
from vk.identity import state
from vk.identity.folders import default_folder
from vk.install import drain, finalizers, preflight, sweep, volume_data, volume_setup, waiting
from vk.install.kubeconfigs import Kubeconfigs
from vk.install.plan import Say
from vk.install.rollout import DEPLOYMENTS
from vk.install.teardown import Teardown
from vk.kube import cluster, parallel
from vk.kube.api import Api
from vk.kube.resources import CSRS, LEASES, NAMESPACES, NODES, PODS, RUNTIME_CLASSES, Json
from vk.layout import PeeringSide, annotations_of, full_name, labels_of
from vk.names import (
    CONSUMER_LABEL,
    FINALIZER,
    PEERING_LABEL,
    PROVIDER_ANNOTATION,
    Peering,
    provider_id,
)
from vk.reflect.volumes.objects import CLAIM_OF

# With --force, every wait is this short, and the provider's whole part has FORCE_BUDGET.
FORCE_WAIT = 10.0
FORCE_BUDGET = 25.0
_KINDS = (*sweep.CLUSTER_WIDE, NAMESPACES, PODS, *sweep.NAMESPACED)
_STATE_FILES = (state.RECORD, state.CLIENT, state.SERVING, state.CA, state.SERVERS)
CONSUMER_GONE = "For a consumer that is gone for good, give --force --provider-only."


@dataclass(frozen=True)
class UnpeerRequest:
    """What the user asked of `vk unpeer`."""

    name: str
    drain: bool
    force: bool
    timeout: float
    delete_volumes: bool = False

    @property
    def longest_wait(self) -> float:
        return min(self.timeout, FORCE_WAIT) if self.force else self.timeout


async def remove(request: UnpeerRequest, kubeconfigs: Kubeconfigs, say: Say) -> list[str]:
    """Returns a note on each thing that stays. Raises VkError."""
    try:
        consumer = kubeconfigs.consumer()
    except VkError as error:
        raise VkError(f"{error} {CONSUMER_GONE}") from None
    async with contextlib.AsyncExitStack() as stack:
        admin = await stack.enter_async_context(Api(consumer))
        remote: Api | VkError
        try:
            remote = await stack.enter_async_context(Api(kubeconfigs.provider()))
        except VkError as error:
            remote = error  # The provider may be gone, and its kubeconfig with it.
        return await _remove(request, admin, remote, say)


async def _remove(request: UnpeerRequest, admin: Api, remote: Api | VkError, say: Say) -> list[str]:
    say("Checking both clusters")
    try:
        await cluster.reach(admin)
    except VkError as error:
        raise VkError(f"{error} {CONSUMER_GONE}") from None
    consumer = PeeringSide(admin, request.name, await cluster.cluster_id(admin))
    node = await admin.find(NODES.named(request.name))
    if node and node["spec"].get("providerID") != provider_id(request.name):
        raise VkError(f"the node {request.name} is not vk's. `vk status` lists those that are.")
    await _refuse_pods(request, admin)
    runtime_class = await admin.find(RUNTIME_CLASSES.named(request.name))
    run_on = annotations_of(runtime_class).get(layout.RUN_ON_ANNOTATION)
    provider = await _provider(consumer, node, remote)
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
    removal = _Removal(request, consumer, node, provider, say)
    await removal.check(run_on)
    await removal.run(run_on)
    return removal.notes


async def remove_from_provider(
    request: UnpeerRequest, kubeconfigs: Kubeconfigs, consumer_id: str | None, say: Say
) -> list[str]:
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
        if request.delete_volumes:
            await teardown.stop(provider)
            await teardown.delete_volumes(None, provider)
        await teardown.clear_provider(provider)
        await teardown.wait_for_namespaces(provider)
        kept = await volume_data.find(None, provider, strict=False)
        return teardown.notes + volume_data.kept_notes(
            kept, request.name, after_deleting=request.delete_volumes
        )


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


async def _refuse_pods(request: UnpeerRequest, consumer: Api) -> None:
    if (
        not request.drain
        and not request.force
        and (pods := await drain.at_stake(consumer, request.name))
    ):
        raise VkError(
            f"the node {request.name} has pods: {listed(map(full_name, pods))}. "
            "Evict them with --drain, or delete them with --force."
        )


async def _provider(
    consumer: PeeringSide, node: Json | None, remote: Api | VkError
) -> PeeringSide | VkError:
    if isinstance(remote, VkError):
        return remote
    try:
        await cluster.reach(remote)
        found = await cluster.cluster_id(remote, cluster.REACH_TIMEOUT)
    except VkError as error:
        return error
    known = annotations_of(node).get(PROVIDER_ANNOTATION)
    if found == consumer.consumer_id or known not in (None, found):
        return VkError(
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


class _Removal:
    def __init__(
        self,
        request: UnpeerRequest,
        consumer: PeeringSide,
        node: Json | None,
        provider: PeeringSide | VkError,
        say: Say,
    ) -> None:
        self._teardown = Teardown(request.longest_wait, force=request.force)
        self.notes = self._teardown.notes
        self._request = request
        self._consumer = consumer
        self._node = node
        self._provider = provider
        self._say = say

    async def check(self, run_on: str | None) -> None:
        """Raises VkError, having changed nothing."""
        name = self._request.name
        if run_on:
            await self._teardown.helm()
        elif host := await waiting.running_daemon(self._consumer.api, name):
            problem = f"`vk run {name}` is running on {host}, and would bring the node back"
            if not self._request.force:
                raise VkError(f"{problem}. Stop it, then run this again.")
            self.notes.append(f"{problem}. Stop it, then run this again")

    async def run(self, run_on: str | None) -> None:
        request, consumer, admin = self._request, self._consumer, self._consumer.api
        await self._cordon_and_drain()
        pods = await drain.bound(admin, request.name)
        mapped = preflight.offloaded(self._node)
        stripped = await self._ask_vk_to_strip_finalizers()
        # vk goes first, or it would put back what is removed.
        await self._teardown.stop(consumer)
        data = await volume_data.find(consumer, None, strict=False)
        if isinstance(provider := self._provider, PeeringSide):
            self._say("Removing pods, rights and namespaces from the provider")
            async with self._on_provider():
                if request.delete_volumes:
                    await self._teardown.stop(provider)
                    await self._teardown.delete_volumes(consumer, provider)
                await self._teardown.clear_provider(provider)
                data = await volume_data.find(consumer, provider, strict=False)
        if isinstance(self._provider, VkError):
            self._note_remains(self._provider, run_on, pods, mapped)
            if not stripped:
                self.notes.append(
                    f"warning: vk has not confirmed that it took the finalizer {FINALIZER} off "
                    "the provider's pods. Until that command does, deleting them there may hang"
                )

        self._say("Removing the node and its rights from the consumer")
        await self._teardown.uninstall(consumer)
        # The copies had to stop first, since a controller replaces a pod as soon as it is gone.
        await self._delete_bound_pods()
        await sweep.delete(consumer, (PODS, *sweep.NAMESPACED, *sweep.CLUSTER_WIDE, CSRS))
        await volume_setup.remove(admin, request.name)
        self.notes += await sweep.namespaces(consumer)
        self.notes += volume_data.kept_notes(
            data, request.name, after_deleting=request.delete_volumes
        )
        await admin.delete(NODES.named(request.name))
        await sweep.delete(consumer, (LEASES, RUNTIME_CLASSES))
        await self._delete_bound_pods()  # DaemonSets put theirs back while the Node was there.
        self._delete_local_keys()
        sides = [side for side in (consumer, self._provider) if isinstance(side, PeeringSide)]
        await asyncio.gather(*map(self._teardown.wait_for_namespaces, sides))

    async def _ask_vk_to_strip_finalizers(self) -> bool:
        """The daemon may reach a provider that this command cannot. Returns whether it did."""
        if isinstance(self._provider, PeeringSide) or not self._node:
            return False
        self._say("Asking vk to take its finalizer off the provider's pods")
        return await finalizers.ask_daemon(
            self._consumer.api, self._request.name, self._request.longest_wait
        )

    async def _delete_bound_pods(self) -> None:
        admin = self._consumer.api
        await parallel.each(
            lambda pod: admin.delete(PODS.of(pod), uid=pod["metadata"]["uid"], grace=0),
            await drain.bound(admin, self._request.name),
        )

    async def _cordon_and_drain(self) -> None:
        admin, path = self._consumer.api, NODES.named(self._request.name)
        if self._node and not self._node["spec"].get("unschedulable"):
            await admin.patch(path, layout.cordon(True))
            try:
                await _refuse_pods(self._request, admin)  # A pod may have come since the check.
            except VkError:
                await admin.patch(path, layout.cordon(False))
                raise
        if self._request.drain:
            self._say("Evicting the node's pods")
            await drain.evict(admin, self._request.name, self._request.timeout)

    @contextlib.asynccontextmanager
    async def _on_provider(self) -> AsyncIterator[None]:
        """With --force, a provider that fails or stalls halfway counts as gone."""
        try:
            async with asyncio.timeout(FORCE_BUDGET if self._request.force else None):
                yield
        except (VkError, TimeoutError) as error:
            if not self._request.force:
                raise
            self._provider = VkError(str(error) or "the provider took too long.")

    def _note_remains(
        self, cause: VkError, run_on: str | None, pods: list[Json], mapped: dict[str, str]
    ) -> None:
        name, consumer_id = self._request.name, self._consumer.consumer_id
        remains = [f"namespace {remote}, or vk's objects in it" for remote in mapped.values()]
        remains += [
            f"pod {mapped[pod['metadata']['namespace']]}/{pod['metadata']['name']}"
            for pod in pods
            if pod["metadata"]["namespace"] in mapped and record_on(pod)
        ]
        if run_on:
            namespace = layout.provider_release_namespace(name, consumer_id)
            remains.append(f"Helm release {name} in namespace {namespace}, with its grants")
        if run_on == "provider":
            remains.append("vk itself with the node's keys, which may register the node again")
        self.notes.append(
            f"warning: the provider was not cleared, and its pods keep running: {cause}\n"
            "There remain:\n"
            + "".join(f"  {each}\n" for each in remains or ["any objects of the peering"])
            + f"All are labelled {Peering(name, consumer_id, {}).selector}. "
            f"`vk unpeer {name}` removes them, given a --remote-kubeconfig or --remote-context "
            "that leads there"
        )

    def _delete_local_keys(self) -> None:
        """Delete the keys of a `vk run` on this machine, if they are in the default folder."""
        with contextlib.suppress(OSError):
            folder = default_folder(self._request.name, self._consumer.api.access)
            for name in _STATE_FILES:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
