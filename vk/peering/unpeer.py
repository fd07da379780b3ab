"""Removing a peering from both clusters. A second run finishes what a first began."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from vk.errors import VkError
from vk.identity import state
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import (
    CLUSTER_ROLE_BINDINGS,
    CLUSTER_ROLES,
    CSRS,
    LEASES,
    NAMESPACES,
    NODES,
    PODS,
    RUNTIME_CLASSES,
    Json,
)
from vk.names import CREATED_LABEL, PROVIDER_ANNOTATION, Peering, provider_id
from vk.peering import checks, drain, layout, standalone, sweep, waiting
from vk.peering.helm import Helm, revisions
from vk.peering.layout import Side, annotations_of, full_name, labels_of
from vk.peering.plan import Say
from vk.peering.rollout import DEPLOYMENTS
from vk.pods.marks import record_on

# With --force, every wait is this short, and the provider's whole part has FORCE_BUDGET.
FORCE_WAIT = 10.0
FORCE_BUDGET = 25.0
NAMESPACE_WAIT = 60.0
_CLUSTER_WIDE = (CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES)
_TRACES = (*_CLUSTER_WIDE, NAMESPACES, PODS, *sweep.NAMESPACED)
_STATE_FILES = (state.RECORD, state.CLIENT, state.SERVING, state.CA, state.SERVERS)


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
    await checks.reach(admin)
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


async def _refuse_pods(wish: Wish, consumer: Api) -> None:
    if not wish.drain and not wish.force and (pods := await drain.at_stake(consumer, wish.name)):
        raise VkError(
            f"the node {wish.name} has pods: {checks.listed(map(full_name, pods))}. "
            "Evict them with --drain, or delete them with --force."
        )


async def _provider(consumer: Side, node: Json | None, remote: Api | VkError) -> Side | VkError:
    if isinstance(remote, VkError):
        return remote
    try:
        await checks.reach(remote)
        found = await cluster.cluster_id(remote, checks.REACH_TIMEOUT)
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
        self.notes: list[str] = []
        self._wish = wish
        self._consumer = consumer
        self._node = node
        self._provider = provider
        self._say = say
        self._helm: Helm | None = None

    async def check(self, run_on: str | None) -> None:
        """Raises VkError, having changed nothing."""
        name = self._wish.name
        if run_on:
            self._helm = await Helm.find()
        elif host := await waiting.running_daemon(self._consumer.api, name):
            problem = f"`vk run {name}` is running on {host}, and would bring the node back"
            if not self._wish.force:
                raise VkError(f"{problem}. Stop it, then run this again.")
            self.notes.append(f"{problem}. Stop it, then run this again")

    async def run(self, run_on: str | None) -> None:
        wish, consumer, admin = self._wish, self._consumer, self._consumer.api
        await self._close_node()
        pods = await drain.bound(admin, wish.name)
        mapped = await standalone.offloaded(admin, wish.name)
        # vk goes first, or it would put back what is removed.
        await self._stop(consumer)
        if isinstance(provider := self._provider, Side):
            async with self._on_provider():
                await self._clear_provider(provider)
        if isinstance(self._provider, VkError):
            self._note_remains(self._provider, run_on, pods, mapped)

        self._say("Removing the node and its rights from the consumer")
        await self._uninstall(consumer)
        # Only now: a controller may start a pod's replacement as soon as it is gone.
        for pod in await drain.bound(admin, wish.name):
            await admin.delete(PODS.of(pod), uid=pod["metadata"]["uid"], grace=0)
        await sweep.delete(consumer, (PODS, *sweep.NAMESPACED, *_CLUSTER_WIDE, CSRS))
        self.notes += await sweep.namespaces(consumer)
        await admin.delete(NODES.named(wish.name))
        await sweep.delete(consumer, (LEASES, RUNTIME_CLASSES))
        self._forget_keys()
        waits = [self._await_namespaces(consumer)]
        if isinstance(self._provider, Side):
            waits.append(self._await_namespaces(self._provider))
        await asyncio.gather(*waits)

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

    async def _clear_provider(self, provider: Side) -> None:
        self._say("Removing pods, rights and namespaces from the provider")
        await self._uninstall(provider)
        await sweep.delete(provider, [PODS])
        if left := await waiting.until_none(
            lambda: sweep.find(provider, PODS), self._wish.patience
        ):
            problem = f"the provider is still stopping {checks.listed(map(full_name, left))}"
            if not self._wish.force:
                raise VkError(f"{problem}. Run this again later, or use --force.")
            self.notes.append(f"warning: {problem}")
        await sweep.delete(provider, (*sweep.NAMESPACED, *_CLUSTER_WIDE))
        self.notes += await sweep.namespaces(provider)

    async def _uninstall(self, side: Side) -> None:
        """Remove the side's releases, wherever they were put."""
        await self._stop(side)
        places = set()
        for obj in await sweep.find(side, CLUSTER_ROLES):
            if layout.HELM_NAME in (marks := annotations_of(obj)):
                places.add((marks[layout.HELM_NAMESPACE], marks[layout.HELM_NAME]))
        # An interrupted install may have left a release with no objects to point at it.
        for place in places | {(side.home, side.name)}:
            if await revisions(side.api, *place):
                self._helm = self._helm or await Helm.find()
                release = self._helm.release(side.api, *place)
                if place in places or side.made(await release.values() or {}):
                    await release.uninstall()

    async def _stop(self, side: Side) -> None:
        """Returns once no replica of vk runs on that side."""
        await sweep.delete(side, [DEPLOYMENTS])

        async def replicas() -> list[Json]:
            pods = await side.replicas(None)
            for pod in pods:  # There is nobody to hand over to, so no reason to linger.
                await side.api.delete(PODS.of(pod), grace=1)
            return pods

        if await waiting.until_none(replicas, self._wish.patience) and not self._wish.force:
            raise VkError(
                f"vk's pods in the {side.api.role} have not stopped. "
                "Check the nodes that they are on, or use --force."
            )

    async def _await_namespaces(self, side: Side) -> None:
        async def leaving() -> list[str]:
            found = await sweep.find(side, NAMESPACES)
            return [full_name(each) for each in found if CREATED_LABEL in labels_of(each)]

        with contextlib.suppress(KubeError):  # They go by themselves.
            if left := await waiting.until_none(leaving, min(self._wish.patience, NAMESPACE_WAIT)):
                self.notes.append(f"The {side.api.role} is still deleting {checks.listed(left)}")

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
            folder = standalone.default_folder(self._wish.name, self._consumer.api.access)
            for name in _STATE_FILES:
                (folder / name).unlink(missing_ok=True)
            folder.rmdir()
