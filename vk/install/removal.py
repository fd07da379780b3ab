"""The steps of `vk unpeer` in both clusters, in their order."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from vk import layout
from vk.copies.marks import record_on
from vk.errors import VkError, listed
from vk.identity import state
from vk.identity.folders import default_folder
from vk.install import (
    drain,
    finalizers,
    known_providers,
    preflight,
    sweep,
    volume_data,
    volume_setup,
    waiting,
    webhook,
)
from vk.install.guest import GuestSide
from vk.install.plan import Say
from vk.install.teardown import Teardown
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.resources import CSRS, LEASES, NODES, PODS, RUNTIME_CLASSES, Json
from vk.layout import PeeringSide, full_name
from vk.names import (
    FINALIZER,
    Peering,
)

# With --force, every wait is this short, and the provider's whole part has FORCE_BUDGET.
FORCE_WAIT = 10.0
FORCE_BUDGET = 25.0
_STATE_FILES = (state.RECORD, state.CLIENT, state.SERVING, state.CA, state.SERVERS)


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


async def refuse_pods(request: UnpeerRequest, consumer: Api) -> None:
    if (
        not request.drain
        and not request.force
        and (pods := await drain.at_stake(consumer, request.name))
    ):
        raise VkError(
            f"the node {request.name} has pods: {listed(map(full_name, pods))}. "
            "Evict them with --drain, or delete them with --force."
        )


class Removal:
    """`guest` is the provider's name for the consumer, if it has invited it."""

    def __init__(
        self,
        request: UnpeerRequest,
        consumer: PeeringSide,
        node: Json | None,
        provider: PeeringSide | VkError,
        say: Say,
        guest: str | None,
    ) -> None:
        self._guest = guest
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
        await webhook.unregister(consumer)  # First, so that evicted pods can go to real nodes.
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
                if isinstance(provider, GuestSide):
                    await provider.leave()
        if self._guest:
            self._note_guests_remains()
        elif isinstance(self._provider, VkError):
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
        way_out = volume_data.after_unpeer(request.name, deleted=request.delete_volumes)
        self.notes += volume_data.kept_notes(
            data, volume_data.FOR_A_GUEST if self._guest else way_out
        )
        await admin.delete(NODES.named(request.name))
        await sweep.delete(consumer, (LEASES, RUNTIME_CLASSES))
        await self._delete_bound_pods()  # DaemonSets put theirs back while the Node was there.
        self._delete_local_keys()
        if not isinstance(self._provider, VkError) and not data:
            known_providers.forget(request.name, consumer.consumer_id)
        sides = [side for side in (consumer, self._provider) if isinstance(side, PeeringSide)]
        await asyncio.gather(*map(self._teardown.wait_for_namespaces, sides))

    async def _ask_vk_to_strip_finalizers(self) -> bool:
        """The daemon may reach a provider that this command cannot. Returns whether it did."""
        if isinstance(self._provider, PeeringSide) or self._guest or not self._node:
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
                await refuse_pods(self._request, admin)  # A pod may have come since the check.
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

    def _note_guests_remains(self) -> None:
        if isinstance(self._provider, VkError):
            self.notes.append(
                f"warning: the provider was not cleared: {self._provider}".rstrip(".")
            )
        self.notes.append(
            "What the invitation made in the provider stays until its admin has run "
            f"`vk revoke {self._guest}`"
        )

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
