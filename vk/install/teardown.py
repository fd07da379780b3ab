"""The steps of `vk unpeer` that need only one cluster."""

import contextlib

from vk.errors import VkError, listed
from vk.install import finalizers, pod_security, sweep, volume_data, waiting
from vk.install.guest import GuestSide
from vk.install.helm import Helm, revisions
from vk.install.rollout import DEPLOYMENTS
from vk.kube.errors import KubeError
from vk.kube.resources import CLUSTER_ROLES, NAMESPACES, PODS, Json
from vk.kube.status import deleting
from vk.peering import layout
from vk.peering.layout import PeeringSide, annotations_of, full_name, labels_of
from vk.peering.names import CREATED_LABEL

NAMESPACE_WAIT = 60.0


class Teardown:
    """Each wait lasts up to `timeout` seconds. Then it raises VkError, unless `force` is set."""

    def __init__(self, timeout: float, *, force: bool) -> None:
        self.notes: list[str] = []  # A note for the user on each thing that stays.
        self._timeout = timeout
        self._force = force
        self._helm: Helm | None = None

    async def helm(self) -> Helm:
        self._helm = self._helm or await Helm.find()
        return self._helm

    async def delete_volumes(self, consumer: PeeringSide | None, provider: PeeringSide) -> None:
        """For --delete-volumes. vk must have stopped, or it would make new ones."""
        doomed = (await volume_data.find(consumer, provider, strict=True)).doomed()
        await volume_data.delete(doomed, consumer.api if consumer else None, provider.api)
        self.notes += volume_data.deleted_notes(doomed)

    async def clear_provider(self, provider: PeeringSide) -> None:
        is_guest = isinstance(provider, GuestSide)  # Then the release is the provider's admin's.
        if not is_guest:
            await self.uninstall(provider)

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
        await sweep.delete(provider, (*sweep.NAMESPACED, *sweep.CLUSTER_WIDE, *sweep.OPTIONAL))
        self.notes += await sweep.namespaces(provider)
        if not is_guest:
            await pod_security.remove_probes(provider.api, provider.name, provider.consumer_id)

    async def uninstall(self, side: PeeringSide) -> None:
        """Remove the side's releases, wherever they were put."""
        await self.stop(side)
        places = set()
        for obj in await sweep.find(side, CLUSTER_ROLES):
            if layout.HELM_NAME in (marks := annotations_of(obj)):
                places.add((marks[layout.HELM_NAMESPACE], marks[layout.HELM_NAME]))
        # An interrupted install may have left a release with no objects to point at it.
        for place in places | {(side.release_namespace, side.name)}:
            if await revisions(side.api, *place):
                release = (await self.helm()).release(side.api, *place)
                if place in places or side.is_own_release(await release.values() or {}):
                    await release.uninstall()

    async def stop(self, side: PeeringSide) -> None:
        """Returns once no replica of vk runs on that side."""
        await sweep.delete(side, [DEPLOYMENTS])

        async def replicas() -> list[Json]:
            pods = await side.replicas(None)
            for pod in pods:  # No replica will take over, so cut the grace period short.
                await side.api.delete(PODS.of(pod), grace=1)
            return pods

        if await waiting.until_none(replicas, self._timeout) and not self._force:
            raise VkError(
                f"vk's pods in the {side.api.role} have not stopped. "
                "Check the nodes that they are on, or use --force."
            )

    async def wait_for_namespaces(self, side: PeeringSide) -> None:
        async def terminating() -> list[str]:
            found = await sweep.find(side, NAMESPACES)
            made = (each for each in found if CREATED_LABEL in labels_of(each))
            return [full_name(each) for each in made if deleting(each)]

        with contextlib.suppress(KubeError):  # The cluster finishes deleting them anyway.
            if left := await waiting.until_none(terminating, min(self._timeout, NAMESPACE_WAIT)):
                self.notes.append(f"The {side.api.role} is still deleting {listed(left)}")
