"""The steps of `vk unpeer` in both clusters, in their order."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from vk.errors import VkError, listed
from vk.identity import state
from vk.identity.folders import default_folder
from vk.install import (
    copies,
    drain,
    finalizers,
    known_providers,
    policies,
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
from vk.peering import layout
from vk.peering.layout import PeeringSide, full_name
from vk.peering.names import FINALIZER, Peering

# With --force, once the copies have stopped, every wait is this short, and the provider's whole
# part has FORCE_BUDGET.
FORCE_WAIT = 10.0
FORCE_BUDGET = 25.0
_STATE_FILES = (state.RECORD, state.CLIENT, state.SERVING, state.CA, state.SERVERS)


@dataclass(frozen=True)
class UnpeerRequest:
    """What the user asked of `vk unpeer`."""

    name: str
    drain: bool
    force: bool
    timeout: int
    delete_volumes: bool = False

    @property
    def longest_wait(self) -> float:
        return min(self.timeout, FORCE_WAIT) if self.force else self.timeout


@dataclass(frozen=True)
class Outcome:
    """What stays after `vk unpeer`."""

    notes: list[str]  # One on each thing that stays.
    may_still_run: str | None  # An error's text, unless every copy is known to have stopped.


def may_still_run(remaining: copies.Remaining, selector: str) -> str | None:
    """Tell the user what may still run in the provider, and what to do. None if nothing does."""
    if remaining.is_nothing:
        return None
    pods = "".join(f"  pod {each}\n" for each in remaining.pods)
    if remaining.seen:
        return (
            f"the provider has not confirmed that these have stopped:\n{pods}"
            "They may still run beside their replacements. Check the nodes that they are on."
        )
    return (
        "neither this command nor a running vk could reach the provider, so these may still run "
        f"there, beside their replacements:\n{pods}  any other pod labelled {selector}\n"
        "Delete them in the provider, unless it is gone for good."
    )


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
        # Without --force, `Teardown` raises unless every copy has gone.
        self._remaining = copies.Remaining([], seen=True)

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

    async def stop_copies(self, ways: AsyncIterator[PeeringSide]) -> None:
        """For --force, before `run`, as the running vk may be the only way to the provider."""
        await self._close_node()
        self._say("Stopping the pods in the provider")
        self._remaining = await copies.stop(self._consumer, self._node, ways, self._request.timeout)

    async def run(self, run_on: str | None) -> Outcome:
        request, consumer, admin = self._request, self._consumer, self._consumer.api
        if not request.force:
            await self._close_node()
        mapped = preflight.offloaded(self._node)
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
            self._note_remains(self._provider, run_on, mapped)
            if not self._remaining.seen:
                self.notes.append(
                    f"warning: vk has not confirmed that it took the finalizer {FINALIZER} off "
                    "the provider's pods. Until that command does, deleting them there may hang"
                )

        self._say("Removing the node and its rights from the consumer")
        await self._teardown.uninstall(consumer)
        # The copies had to stop first, since a controller replaces a pod as soon as it is gone.
        await self._delete_bound_pods()
        kinds = (PODS, *sweep.NAMESPACED, *sweep.CLUSTER_WIDE, CSRS, *sweep.OPTIONAL)
        await sweep.delete(consumer, kinds)
        await policies.remove(admin, volume_setup.objects_of(request.name))
        self.notes += await sweep.namespaces(consumer)
        way_out = volume_data.after_unpeer(request.name, deleted=request.delete_volumes)
        self.notes += volume_data.kept_notes(
            data, volume_data.FOR_A_GUEST if self._guest else way_out
        )
        await admin.delete(NODES.named(request.name))
        await finalizers.strip_node(admin, request.name)
        await sweep.delete(consumer, (LEASES, RUNTIME_CLASSES))
        await self._delete_bound_pods()  # DaemonSets put theirs back while the Node was there.
        self._delete_local_keys()
        if not isinstance(self._provider, VkError) and not data:
            known_providers.forget(request.name, consumer.consumer_id)
        sides = [side for side in (consumer, self._provider) if isinstance(side, PeeringSide)]
        await asyncio.gather(*map(self._teardown.wait_for_namespaces, sides))
        peering = Peering(request.name, consumer.consumer_id, {}, guest=self._guest)
        return Outcome(self.notes, may_still_run(self._remaining, peering.selector))

    async def _delete_bound_pods(self) -> None:
        admin = self._consumer.api
        await parallel.each(
            lambda pod: admin.delete(PODS.of(pod), uid=pod["metadata"]["uid"], grace=0),
            await drain.bound(admin, self._request.name),
        )

    async def _close_node(self) -> None:
        """Keep new pods off the node and, with --drain, evict those that it has."""
        await webhook.unregister(self._consumer)  # So that replacements can go to real nodes.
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

    def _note_remains(self, cause: VkError, run_on: str | None, mapped: dict[str, str]) -> None:
        name, consumer_id = self._request.name, self._consumer.consumer_id
        remains = [f"namespace {remote}, or vk's objects in it" for remote in mapped.values()]
        if run_on:
            namespace = layout.provider_release_namespace(name, consumer_id)
            remains.append(f"Helm release {name} in namespace {namespace}, with its grants")
        if run_on == "provider":
            remains.append("vk itself with the node's keys, which may register the node again")
        self.notes.append(
            f"warning: the provider was not cleared: {cause}\n"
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
