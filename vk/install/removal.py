"""The one removal of a peering from a cluster, which `vk unpeer` and `vk revoke` share.

Each step finds its objects by their labels, so it also serves a peering that Helm alone, a GitOps
tool or `vk run` made, and a second run finishes what a first one began.
"""

import contextlib
from dataclasses import dataclass

from vk.agent import pod_security
from vk.daemon import finalizers
from vk.errors import VkError, listed
from vk.install import drain, sweep, volume_data, waiting
from vk.install.guest import GuestSide
from vk.install.helm import Helm, revisions
from vk.kube import parallel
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
    Json,
)
from vk.kube.status import deleting
from vk.peering import layout
from vk.peering.layout import PeeringSide, annotations_of, full_name, labels_of
from vk.peering.names import CREATED_LABEL

NAMESPACE_WAIT = 60.0


@dataclass(frozen=True)
class Outcome:
    """What stays after a removal."""

    notes: list[str]  # One on each thing that stays.
    may_still_run: str | None  # An error's text, unless every copy is known to have stopped.


class Removal:
    """Each wait lasts up to `timeout` seconds. Then it raises VkError, unless `force` is set."""

    def __init__(self, timeout: float, *, force: bool) -> None:
        self.notes: list[str] = []  # A note for the user on each thing that stays.
        self._timeout = timeout
        self._force = force

    async def stop_controllers(self, side: PeeringSide) -> None:
        """Stop vk or the agent in one cluster, as either would put back what is removed."""
        await sweep.delete(side, [DEPLOYMENTS])

        async def running() -> list[Json]:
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

        async def copies() -> list[Json]:
            found = await sweep.find(provider, PODS)
            await finalizers.strip(provider.api, found)
            return found

        await sweep.delete(provider, [PODS])
        if left := await waiting.until_none(copies, self._timeout):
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
        await admin.delete(NODES.named(name))
        await finalizers.strip_node(admin, name)
        await sweep.delete(consumer, [RUNTIME_CLASSES])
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
        await sweep.delete(side, (*sweep.CLUSTER_WIDE, *sweep.NAMESPACED, *sweep.OPTIONAL))
        self.notes += await sweep.namespaces(side)

    async def _uninstall(self, side: PeeringSide) -> None:
        """Remove the side's releases, wherever they were put, and a join Secret copied there."""
        places = set()
        for obj in await sweep.find(side, CLUSTER_ROLES):
            if layout.HELM_NAME in (marks := annotations_of(obj)):
                places.add((marks[layout.HELM_NAMESPACE], marks[layout.HELM_NAME]))
        # Without its rights the agent is harmless at once, even on a node that does not answer.
        await sweep.delete(side, [CLUSTER_ROLE_BINDINGS])
        await self.stop_controllers(side)
        # An interrupted install may have left a release with no objects to point at it.
        for place in places | {(side.release_namespace, side.name)}:
            if await revisions(side.api, *place):
                release = (await Helm.find()).release(side.api, *place)
                if place in places or side.is_own_release(await release.values() or {}):
                    # Helm fails on a damaged release, whose objects are then swept by label.
                    with contextlib.suppress(VkError):
                        await release.uninstall()
                    left = await revisions(side.api, *place)
                    await parallel.each(side.api.delete, map(SECRETS.of, left))
        if places or side.home:
            for namespace in {side.release_namespace, *(namespace for namespace, _ in places)}:
                await side.api.delete(SECRETS.at(namespace, layout.join_name(side.name)))


async def _delete_bound_pods(consumer: PeeringSide) -> None:
    await parallel.each(
        lambda pod: consumer.api.delete(PODS.of(pod), uid=pod["metadata"]["uid"], grace=0),
        await drain.bound(consumer.api, consumer.name),
    )
