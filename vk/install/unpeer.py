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
from vk.install import batch, drain, finalizers, preflight, sweep, waiting
from vk.install.plan import Say
from vk.install.rollout import DEPLOYMENTS
from vk.install.teardown import Teardown
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.resources import CSRS, LEASES, NAMESPACES, NODES, PODS, RUNTIME_CLASSES, Json
from vk.layout import Side, annotations_of, full_name, labels_of
from vk.names import (
    CONSUMER_LABEL,
    FINALIZER,
    PEERING_LABEL,
    PROVIDER_ANNOTATION,
    Peering,
    provider_id,
)

# With --force, every wait is this short, and the provider's whole part has FORCE_BUDGET.
FORCE_WAIT = 10.0
FORCE_BUDGET = 25.0
_TRACES = (*sweep.CLUSTER_WIDE, NAMESPACES, PODS, *sweep.NAMESPACED)
_STATE_FILES = (state.RECORD, state.CLIENT, state.SERVING, state.CA, state.SERVERS)
CONSUMER_GONE = "For a consumer that is gone for good, give --force --provider-only."


@dataclass(frozen=True)
class Wish:
    name: str
    drain: bool
    force: bool
    timeout: float

    @property
    def patience(self) -> float:
        return min(self.timeout, FORCE_WAIT) if self.force else self.timeout


async def remove(wish: Wish, admin: Api, remote: Api | VkError, say: Say) -> list[str]:
    """Returns a note on each thing that stays. `remote` may be why there is no provider."""
    say("Checking both clusters")
    try:
        await cluster.reach(admin)
    except VkError as error:
        raise VkError(f"{error} {CONSUMER_GONE}") from None
    consumer = Side(admin, wish.name, await cluster.cluster_id(admin))
    node = await admin.find(NODES.named(wish.name))
    if node and node["spec"].get("providerID") != provider_id(wish.name):
        raise VkError(f"the node {wish.name} is not vk's. `vk status` lists those that are.")
    await _refuse_pods(wish, admin)
    runtime_class = await admin.find(RUNTIME_CLASSES.named(wish.name))
    run_on = annotations_of(runtime_class).get(layout.RUN_ON_ANNOTATION)
    provider = await _provider(consumer, node, remote)
    if isinstance(provider, VkError) and not wish.force:
        raise VkError(f"{provider} If it is gone for good, --force removes the consumer's part.")
    sides = [consumer, provider] if isinstance(provider, Side) else [consumer]
    if node is None and not any([await _has_traces(side) for side in sides]):
        raise VkError(f"there is no peering {wish.name}. `vk status` lists those that there are.")
    for side in sides:  # Somebody may have deleted the RuntimeClass.
        if await sweep.find(side, DEPLOYMENTS):
            run_on = side.api.role
    removal = _Removal(wish, consumer, node, provider, say)
    await removal.check(run_on)
    await removal.run(run_on)
    return removal.notes


async def remove_from_provider(
    wish: Wish, remote: Api, consumer_id: str | None, say: Say
) -> list[str]:
    """As `remove`, for a consumer that is gone. `consumer_id` chooses among several."""
    say("Checking the provider")
    await cluster.reach(remote)
    query = {"labelSelector": f"{PEERING_LABEL}={wish.name},{CONSUMER_LABEL}"}
    lists = await batch.each(lambda resource: remote.items(resource.at(), query), _TRACES)
    marked = [each for found in lists for each in found]
    provider = Side(remote, wish.name, choose_consumer(wish.name, marked, consumer_id))
    teardown = Teardown(wish.patience, force=True)
    if any(layout.HELM_NAME in annotations_of(each) for each in marked if provider.owns(each)):
        await teardown.helm()
    say(f"Removing the pods, rights and namespaces of the consumer {provider.consumer_id}")
    await teardown.clear_provider(provider)
    await teardown.await_namespaces(provider)
    return teardown.notes


def choose_consumer(name: str, marked: list[Json], given: str | None) -> str:
    """Whose peering to remove, going by the provider's objects that bear its name."""
    places: dict[str, set[str]] = {}
    for each in marked:
        namespace = each["metadata"].get("namespace") or full_name(each)
        places.setdefault(labels_of(each)[CONSUMER_LABEL], set()).add(namespace)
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


async def _refuse_pods(wish: Wish, consumer: Api) -> None:
    if not wish.drain and not wish.force and (pods := await drain.at_stake(consumer, wish.name)):
        raise VkError(
            f"the node {wish.name} has pods: {listed(map(full_name, pods))}. "
            "Evict them with --drain, or delete them with --force."
        )


async def _provider(consumer: Side, node: Json | None, remote: Api | VkError) -> Side | VkError:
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
    return Side(remote, consumer.name, consumer.consumer_id)


async def _has_traces(side: Side) -> bool:
    for resource in (RUNTIME_CLASSES, *_TRACES):
        if await sweep.find(side, resource):
            return True
    return False


class _Removal:
    def __init__(
        self, wish: Wish, consumer: Side, node: Json | None, provider: Side | VkError, say: Say
    ) -> None:
        self._teardown = Teardown(wish.patience, force=wish.force)
        self.notes = self._teardown.notes
        self._wish = wish
        self._consumer = consumer
        self._node = node
        self._provider = provider
        self._say = say

    async def check(self, run_on: str | None) -> None:
        """Raises VkError, having changed nothing."""
        name = self._wish.name
        if run_on:
            await self._teardown.helm()
        elif host := await waiting.running_daemon(self._consumer.api, name):
            problem = f"`vk run {name}` is running on {host}, and would bring the node back"
            if not self._wish.force:
                raise VkError(f"{problem}. Stop it, then run this again.")
            self.notes.append(f"{problem}. Stop it, then run this again")

    async def run(self, run_on: str | None) -> None:
        wish, consumer, admin = self._wish, self._consumer, self._consumer.api
        await self._close_node()
        pods = await drain.bound(admin, wish.name)
        mapped = preflight.offloaded(self._node)
        released = await self._release_copies()
        # vk goes first, or it would put back what is removed.
        await self._teardown.stop(consumer)
        if isinstance(provider := self._provider, Side):
            self._say("Removing pods, rights and namespaces from the provider")
            async with self._on_provider():
                await self._teardown.clear_provider(provider)
        if isinstance(self._provider, VkError):
            self._note_remains(self._provider, run_on, pods, mapped)
            if not released:
                self.notes.append(
                    f"warning: vk has not confirmed that it took the finalizer {FINALIZER} off "
                    "the provider's pods. Until that command does, deleting them there may hang"
                )

        self._say("Removing the node and its rights from the consumer")
        await self._teardown.uninstall(consumer)
        # Only now: a controller may start a pod's replacement as soon as it is gone.
        await self._delete_bound_pods()
        await sweep.delete(consumer, (PODS, *sweep.NAMESPACED, *sweep.CLUSTER_WIDE, CSRS))
        self.notes += await sweep.namespaces(consumer)
        await admin.delete(NODES.named(wish.name))
        await sweep.delete(consumer, (LEASES, RUNTIME_CLASSES))
        await self._delete_bound_pods()  # DaemonSets put theirs back while the Node was there.
        self._forget_keys()
        sides = [side for side in (consumer, self._provider) if isinstance(side, Side)]
        await asyncio.gather(*map(self._teardown.await_namespaces, sides))

    async def _release_copies(self) -> bool:
        """With the provider out of our reach, vk may still reach it. Returns whether it did."""
        if isinstance(self._provider, Side) or not self._node:
            return False
        self._say("Asking vk to take its finalizer off the provider's pods")
        return await finalizers.ask_daemon(self._consumer.api, self._wish.name, self._wish.patience)

    async def _delete_bound_pods(self) -> None:
        admin = self._consumer.api
        await batch.each(
            lambda pod: admin.delete(PODS.of(pod), uid=pod["metadata"]["uid"], grace=0),
            await drain.bound(admin, self._wish.name),
        )

    async def _close_node(self) -> None:
        admin, path = self._consumer.api, NODES.named(self._wish.name)
        if self._node and not self._node["spec"].get("unschedulable"):
            await admin.patch(path, layout.cordon(True))
            try:
                await _refuse_pods(self._wish, admin)  # One may have come since the check.
            except VkError:
                await admin.patch(path, layout.cordon(False))
                raise
        if self._wish.drain:
            self._say("Evicting the node's pods")
            await drain.evict(admin, self._wish.name, self._wish.timeout)

    @contextlib.asynccontextmanager
    async def _on_provider(self) -> AsyncIterator[None]:
        """With --force, a provider that fails or stalls halfway counts as gone."""
        try:
            async with asyncio.timeout(FORCE_BUDGET if self._wish.force else None):
                yield
        except (VkError, TimeoutError) as error:
            if not self._wish.force:
                raise
            self._provider = VkError(str(error) or "the provider took too long.")

    def _note_remains(
        self, cause: VkError, run_on: str | None, pods: list[Json], mapped: dict[str, str]
    ) -> None:
        name, consumer_id = self._wish.name, self._consumer.consumer_id
        remains = [f"namespace {remote}, or vk's objects in it" for remote in mapped.values()]
        remains += [
            f"pod {mapped[pod['metadata']['namespace']]}/{pod['metadata']['name']}"
            for pod in pods
            if pod["metadata"]["namespace"] in mapped and record_on(pod)
        ]
        if run_on:
            home = layout.provider_home(name, consumer_id)
            remains.append(f"Helm release {name} in namespace {home}, with its grants")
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

    def _forget_keys(self) -> None:
        """Those of a `vk run` on this machine, unless it was given a folder of the user's."""
        with contextlib.suppress(OSError):
            folder = default_folder(self._wish.name, self._consumer.api.access)
            for name in _STATE_FILES:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
