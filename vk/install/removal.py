"""The one removal of a peering from a cluster, which `vk unpeer` and `vk revoke` share.

Each step finds its objects by their labels, so it also serves a peering that Helm alone, a GitOps
tool or `vk run` made, and needs no Helm. The objects by which a command finds the peering go last,
so a second run finishes what a first one began.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass

from msgspec import UNSET

from vk.agent import pod_security
from vk.copies import stopping
from vk.copies.marks import STOP_WITHIN, copy_name, record_on
from vk.copies.placeholders import is_placeholder
from vk.daemon import finalizers
from vk.errors import VkError, listed
from vk.install import drain, helm, sweep, volume_data, waiting
from vk.install.guest import GuestSide
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import (
    CLUSTER_ROLE_BINDINGS,
    CLUSTER_ROLES,
    CSRS,
    DEPLOYMENTS,
    NAMESPACES,
    NODES,
    PODS,
    RUNTIME_CLASSES,
    SECRETS,
    SERVICE_ACCOUNTS,
    Json,
)
from vk.kube.status import deleting, finished
from vk.peering import layout
from vk.peering.layout import (
    HELM_NAME,
    HELM_NAMESPACE,
    PeeringSide,
    annotations_of,
    full_name,
    labels_of,
)
from vk.peering.names import CREATED_LABEL, UNPEERING_ANNOTATION
from vk.peering.report import DaemonReport, read_report

NAMESPACE_WAIT = 60.0
KUBELET_WAIT = 30.0  # Past the grace period, for a kubelet to kill a copy and report that.
ANSWER_WAIT = 15.0  # For the running vk, which needs about 3 s to act and report.


@dataclass(frozen=True)
class Outcome:
    """What stays after a removal."""

    notes: list[str]  # One on each thing that stays.
    may_still_run: str | None  # An error's text, unless every copy is known to have stopped.


class Removal:
    """The steps that remove a peering.

    Each wait lasts up to `timeout` seconds. Then it raises VkError, unless `force` is set.
    """

    def __init__(self, timeout: float, *, force: bool) -> None:
        self.notes: list[str] = []  # A note for the user on each thing that stays.
        self._timeout = timeout
        self._force = force

    async def stop_controllers(self, side: PeeringSide) -> None:
        """Stop vk or the agent in one cluster, as either would put back what is removed."""
        await sweep.delete(side, [DEPLOYMENTS])

        async def running() -> list[Json]:
            """Delete the controllers' pods with a grace period of 1 s, and return those found."""
            pods = await side.controllers()
            for pod in pods:  # No replica will take over, so cut the grace period short.
                await side.api.delete(PODS.of(pod), grace=1)
            return pods

        if await waiting.until_none(running, self._timeout) and not self._force:
            raise VkError(
                f"vk's pods in the {side.api.role} have not stopped. "
                "Check the nodes that they are on, or use --force."
            )

    async def delete_volumes(self, consumer: PeeringSide | None, provider: PeeringSide) -> None:
        """Delete the peering's claims with their data. vk must have stopped, or it makes more."""
        doomed = (await volume_data.find(consumer, provider, strict=True)).deletable()
        await volume_data.delete(doomed, consumer.api if consumer else None, provider.api)
        self.notes += volume_data.deleted_notes(doomed)

    async def clear_provider(self, provider: PeeringSide) -> None:
        """Remove the copies and, unless the caller is a guest, the release and the namespaces."""
        if not isinstance(provider, GuestSide):
            await self._uninstall(provider)
            await pod_security.remove_probes(provider.api, provider.name, provider.consumer_id)

        async def running() -> list[Json]:
            found = await sweep.find(provider, PODS)
            await finalizers.strip(provider.api, found)
            # Another controller's finalizer may keep a pod that has stopped for any length of time.
            return [pod for pod in found if stopping.may_run(pod)]

        await sweep.delete(provider, [PODS])
        if left := await waiting.until_none(running, self._timeout):
            problem = f"the provider is still stopping {listed(map(full_name, left))}"
            if not self._force:
                raise VkError(f"{problem}. Run this again later, or use --force.")
            self.notes.append(f"warning: {problem}")
        await self._sweep(provider)

    async def clear_consumer(self, consumer: PeeringSide) -> None:
        """Remove the release, the Node and its pods.

        The copies must have stopped, since a controller replaces a pod as soon as it is gone.
        """
        admin, name = consumer.api, consumer.name
        await self._uninstall(consumer)
        await _delete_bound_pods(consumer)
        await sweep.delete(consumer, (PODS, CSRS))
        await self._sweep(consumer)
        await sweep.delete(consumer, [RUNTIME_CLASSES])
        await admin.delete(NODES.named(name))
        await finalizers.strip_node(admin, name)
        await _delete_bound_pods(consumer)  # DaemonSets put theirs back while the Node was there.

    async def wait_for_namespaces(self, side: PeeringSide) -> None:
        """Wait until the namespaces that were deleted are gone, or note those that are not."""

        async def terminating() -> list[str]:
            found = await sweep.find(side, NAMESPACES)
            made = (each for each in found if CREATED_LABEL in labels_of(each))
            return [full_name(each) for each in made if deleting(each)]

        with contextlib.suppress(KubeError):  # The cluster finishes deleting them anyway.
            if left := await waiting.until_none(terminating, min(self._timeout, NAMESPACE_WAIT)):
                self.notes.append(f"The {side.api.role} is still deleting {listed(left)}")

    async def _sweep(self, side: PeeringSide) -> None:
        """Delete the peering's remaining objects, and the namespaces that it made."""
        # `vk unpeer` finds a provider's release by its accounts and the record of the acceptance.
        last = (SECRETS, SERVICE_ACCOUNTS)
        kinds = (*sweep.CLUSTER_WIDE, *sweep.NAMESPACED, *sweep.OPTIONAL)
        await sweep.delete(side, [kind for kind in kinds if kind not in last])
        self.notes += await sweep.namespaces(side)
        await sweep.delete(side, last)

    async def _uninstall(self, side: PeeringSide) -> None:
        """Stop the side's controllers, and delete Helm's records and a hand-copied join Secret."""
        # Without its rights the agent is harmless at once, even on a node that does not answer.
        await sweep.delete(side, [CLUSTER_ROLE_BINDINGS])
        await self.stop_controllers(side)
        marks = map(annotations_of, await sweep.find(side, CLUSTER_ROLES))
        releases = {(e[HELM_NAMESPACE], e[HELM_NAME]) for e in marks if HELM_NAME in e}
        for namespace, name in releases:
            await helm.forget(side.api, namespace, name, layout.CHART)
        # An interrupted install may have left a release with no objects to point at it.
        usual = side.release_namespace, side.name
        await helm.forget(side.api, *usual, layout.CHART, side.is_own_release)
        if releases or side.home:
            for namespace, _ in {usual, *releases}:
                await side.api.delete(SECRETS.at(namespace, layout.join_name(side.name)))


async def _delete_bound_pods(consumer: PeeringSide) -> None:
    """Delete every pod that is bound to the node, with no grace period."""
    await parallel.each(
        lambda pod: consumer.api.delete(PODS.of(pod), uid=pod["metadata"]["uid"], grace=0),
        await drain.bound(consumer.api, consumer.name),
    )


@dataclass(frozen=True)
class Remaining:
    """What may still run in the provider."""

    pods: list[str]  # As NAMESPACE/NAME there.
    seen: bool  # False if nothing reached the provider, so that `pods` is the consumer's guess.

    def describe(self, selector: str) -> str | None:
        """Tell the user what may still run, and what to do. Returns None if nothing does."""
        pods = "".join(f"  pod {each}\n" for each in self.pods)
        if not self.seen:
            return (
                "neither this command nor a running vk could reach the provider, so these may "
                f"still run there, beside their replacements:\n{pods}  any other pod labelled "
                f"{selector}\nDelete them in the provider, unless it is gone for good."
            )
        if self.pods:
            return (
                f"the provider has not confirmed that these have stopped:\n{pods}"
                "They may still run beside their replacements. Check the nodes that they are on."
            )
        return None


def _expected_copies(pods: Sequence[Json], mapped: dict[str, str]) -> list[str]:
    """Return the copies that the node's pods may have. A copy is made before its pod records it."""
    names = []
    for pod in (each for each in pods if not finished(each) and not is_placeholder(each)):
        if record := record_on(pod):
            names.append(f"{record.namespace}/{record.name}")
        elif remote := mapped.get(pod["metadata"]["namespace"]):
            names.append(f"{remote}/{copy_name(remote, pod['metadata']['name'])}")
    return sorted(names)


async def stop_copies(
    consumer: PeeringSide,
    node: Json | None,
    ways: AsyncIterator[tuple[PeeringSide, Collection[str | None]]],
    limit: int,
) -> Remaining:
    """Stop the copies through the first of `ways` that works, or else through the running vk.

    Each copy gets its grace period, but at most `limit` seconds. Call this before the consumer's
    pods are deleted, as a controller replaces a pod at once.
    """
    admin, name = consumer.api, consumer.name
    pods = await drain.bound(admin, name)
    if node:  # From now on vk makes no copy either.
        request = {UNPEERING_ANNOTATION: "true", STOP_WITHIN: str(limit)}
        await admin.patch(NODES.named(name), {"metadata": {"annotations": request}})
    async for provider, scopes in ways:
        with contextlib.suppress(VkError):
            return Remaining(await stop_in_provider(provider, pods, limit, scopes), seen=True)
    left = await _wait_for_vk(admin, name, _longest_wait(pods, limit)) if node else None
    if left is None:
        return Remaining(
            _expected_copies(pods, read_report(DaemonReport, node).offloaded()), seen=False
        )
    return Remaining(left, seen=True)


async def stop_in_provider(
    provider: PeeringSide,
    pods: Sequence[Json],
    limit: int,
    scopes: Collection[str | None] = (None,),
) -> list[str]:
    """Stop the copies in the namespaces `scopes`, where None is all, and wait for that.

    Returns those that have not stopped. Raises VkError.
    """

    async def in_scope(scope: str | None) -> list[Json]:
        if scope is None:
            return await sweep.find(provider, PODS)
        return await provider.api.items(PODS.at(scope), {"labelSelector": provider.selector})

    async def find() -> list[Json]:
        labelled = [pod for each in await parallel.each(in_scope, scopes) for pod in each]
        return await stopping.with_recorded(provider.api, labelled, pods)

    async def running() -> list[str]:
        """Stop the copies, and name those that may still run."""
        return await stopping.stop(provider.api, await find(), limit)

    return await waiting.until_none(running, _longest_wait(await find(), limit))


def _longest_wait(pods: Sequence[Json], limit: int) -> float:
    """Return the seconds within which all these pods should have stopped."""
    return max((stopping.grace_within(pod, limit) for pod in pods), default=0) + KUBELET_WAIT


async def _wait_for_vk(admin: Api, name: str, timeout: float) -> list[str] | None:
    """Wait for the running vk to stop the copies. Returns those left, or None if it is silent."""
    clock = asyncio.get_running_loop().time
    began = heard = clock()
    while True:
        left = read_report(DaemonReport, await admin.find(NODES.named(name))).running
        if left is not UNSET:
            heard = clock()
        if left == [] or clock() > min(heard + ANSWER_WAIT, began + timeout):
            return None if left is UNSET else left
        await asyncio.sleep(waiting.LONGEST_PAUSE)
