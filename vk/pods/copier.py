"""Creates copies, with all that they need, and passes later changes on to them."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from vk.copies import eligibility, marks
from vk.copies.creation import Creator, clash, is_refusal
from vk.copies.events import Events
from vk.copies.marks import Held
from vk.copies.view import View, was_made_for
from vk.kube.api import STRATEGIC
from vk.kube.cache import key_of
from vk.kube.errors import ApiError
from vk.kube.resources import NAMESPACES, PODS, Json
from vk.kube.status import deleting
from vk.peering import remedies
from vk.peering.names import FINALIZER, Peering
from vk.pods import changes, translate
from vk.pods.api_address import ApiAddress
from vk.pods.moving import runs_once
from vk.pods.steps import Step, next_step
from vk.reflect import Kind

# The garbage collector deletes a pod that names a Namespace by an old UID. Deleting a Namespace
# takes longer than this.
NAMESPACE_FRESH = 2.0

Platform = Callable[[], Mapping[str, str]]


@dataclass
class Update:
    """The outcome of sending a pod's changes to its copy."""

    complete: bool = True  # Otherwise it should be tried again.
    refused: dict[str, str] = field(default_factory=dict)  # Why, by ephemeral container.


def refusal(error: ApiError, remote: str, peering: Peering) -> Held | None:
    """Turn the provider's refusal into a reason to hold the pod. Returns None for other errors."""
    if error.role != "provider" or not is_refusal(error):
        return None
    message = f"The provider refused the pod: {error.message}"
    if error.status == 404 or "being terminated" in error.message or " cannot " in error.message:
        message += (
            f". The pod starts once the namespace {remote} is there, with vk's rights in it. "
            f"If that takes long, `vk doctor {peering.name}` says why."
        )
    return Held("ProviderRefused", message)


class Copier:
    def __init__(
        self,
        view: View,
        platform: Platform,
        events: Events,
        kinds: Sequence[Kind],
    ) -> None:
        self.creating: set[str] = set()  # The copies that are being created, as NAMESPACE/NAME.
        self._view = view
        self._platform = platform
        self._events = events
        self._kinds = kinds
        self._address = ApiAddress(view.consumer, view.live)
        self._creator = Creator(view.provider, PODS)
        self._namespace_owners: dict[str, tuple[float, list[Json]]] = {}

    async def create(self, pod: Json) -> None:
        """Create the pod's copy and all that it needs. Raises Held if the pod cannot start.

        Calling this twice starts no work twice, as a run-once copy is created with a scheduling
        gate.
        """
        view = self._view
        address = await self._address.get()
        eligibility.check(pod, view.peering)
        placement = view.live.options.placement
        destination = translate.Destination(view.peering, address, placement, self._platform())
        copy = translate.translate(pod, destination)
        remote = copy["metadata"]["namespace"]
        try:
            await view.watches.ready(remote)
            view.check_vacated(remote)
            await self._provide(pod, copy)
            # A copy with no gate starts at once, so check that the pod still needs one.
            if not marks.gated(copy) and not view.is_since_take_over(pod):
                live = await view.live_pod(key_of(pod))
                if not live or not marks.is_copy_of(copy, live):
                    return
                if next_step(live, None, 0) is not Step.CREATE:
                    return
            copy["metadata"] |= await self._protection(pod, remote)
            # A change of options has queued the pod again.
            if view.is_in_mapped_namespace(pod, remote):
                await self._store(pod, copy)
        except ApiError as error:
            raise refusal(error, remote, self._view.peering) or error from None

    async def _store(self, pod: Json, copy: Json) -> None:
        """Send the copy to the provider. Raises Held while `vk unpeer --force` is running."""
        if self._view.stop_within is not None:
            again = remedies.repair(self._view.peering.name, installed=self._view.peering.installed)
            message = f"`vk unpeer --force` is removing the node. {again} to keep it."
            raise Held("PeeringEnding", message)
        name = "/".join(key_of(copy))
        self.creating.add(name)
        try:
            if not await self._creator.create(copy):
                await self._handle_taken_name(pod, copy)
        finally:
            self.creating.discard(name)

    async def _provide(self, pod: Json, copy: Json) -> None:
        """Have each kind, such as ConfigMaps and tokens, provide what the pod's copy needs."""
        for kind in self._kinds:
            await kind.provide(pod, copy)

    async def resume(self, pod: Json, copy: Json) -> None:
        """Take up a running pod whose copy another replica, or an earlier process, made."""
        await self._protect(pod, copy)
        for kind in self._kinds:
            await kind.resume(pod)

    async def _handle_taken_name(self, pod: Json, copy: Json) -> None:
        """Accept the pod that has the copy's name if it is this pod's copy, or else raise Held."""
        found = await self._view.provider.find(PODS.of(copy))
        if found and was_made_for(found, pod):
            await self._creator.keep_marked(found, copy)  # An earlier request made it.
        elif found and not (self._view.peering.owns(found) and marks.origin(found) == key_of(pod)):
            raise clash(PODS, key_of(copy))
        else:
            raise earlier_copy()

    async def _protection(self, pod: Json, remote: str) -> Json:
        """Return the copy's finalizer and owner reference, as far as the pod needs them.

        The finalizer keeps a run-once copy's result, and the owner lets `kubectl drain` evict the
        copy.
        """
        meta: Json = {}
        if runs_once(pod) and not self._view.unpeering:
            meta["finalizers"] = [FINALIZER]
        if eligibility.controller_of(pod) and (owners := await self._namespace_owner(remote)):
            meta["ownerReferences"] = owners
        return meta

    async def _namespace_owner(self, remote: str) -> list[Json]:
        """Return owner references that name the Namespace, or [] if vk cannot read it.

        `kubectl drain` refuses pods with no controller. Any other owner could be deleted by
        mistake, and take the copy with it.
        """
        until, owners = self._namespace_owners.get(remote, (0.0, []))
        if (asked := time.monotonic()) > until:
            try:
                uid = (await self._view.provider.get(NAMESPACES.named(remote)))["metadata"]["uid"]
                owner = {"apiVersion": "v1", "kind": "Namespace", "name": remote, "uid": uid}
                owners = [owner | {"controller": True}]
            except ApiError as error:
                if error.status not in (403, 404):
                    raise
                owners = []
            fresh = {name: each for name, each in self._namespace_owners.items() if each[0] > asked}
            self._namespace_owners = fresh
            self._namespace_owners[remote] = asked + NAMESPACE_FRESH, owners
        return owners

    async def _protect(self, pod: Json, copy: Json) -> None:
        """Give a running copy the finalizer and the owner that it lacks.

        A copy has no owner if vk could not read its namespace at the time, and has neither if the
        first release made it.
        """
        meta = copy["metadata"]
        owned = eligibility.controller_of(copy) or not eligibility.controller_of(pod)
        kept = marks.has_finalizer(copy) or not runs_once(pod)
        if deleting(copy) or (owned and kept):
            return
        wanted = await self._protection(pod, meta["namespace"])
        if owned:
            wanted.pop("ownerReferences", None)
        if wanted:
            await self._send(copy, "", {"metadata": {"uid": meta["uid"], **wanted}})

    async def mark(self, pod: Json, copy: Json) -> bool:
        """Put vk's labels and annotations back on the copy, and return whether they stayed."""
        wanted = {"labels": self._view.peering.labels, "annotations": marks.origin_marks(pod)}
        stored = await self._creator.mark(copy, {"metadata": wanted})
        return not marks.lacking(stored, {"metadata": wanted})

    async def ungate(self, copy: Json) -> str | None:
        """Remove vk's scheduling gate from the copy. Returns a message if the provider refused."""
        lifted = {"schedulingGates": [{"name": marks.GATE, "$patch": "delete"}]}
        error = await self._send(copy, "", changes.spec_patch(copy, lifted))
        if error is None or error.status == 404:
            return None
        return f"The provider refused to lift the pod's scheduling gate: {error.message}"

    async def update(self, cached: Json) -> Update:
        """Read the pod and its copy afresh, and send the pod's changes to the copy."""
        # A stale pod would put an old image back, and restart the container.
        pod = await self._view.live_pod(key_of(cached))
        copy = await self._view.live_copy(pod) if pod else None
        update = Update()
        if not pod or not copy:
            return update
        resized = await self._change(pod, copy, "resize", changes.resize_patch(pod, copy))
        await self._add_ephemeral(pod, copy, update)
        updated = await self._change(
            pod, copy, "", changes.update_patch(pod, copy, resized=resized)
        )
        update.complete &= resized and updated
        return update

    async def _add_ephemeral(self, pod: Json, copy: Json, update: Update) -> None:
        """Add the pod's new ephemeral containers to the copy, and note failures in `update`."""
        # One at a time: none can be taken back, so a refused one must not block the next.
        for own in translate.lacking_ephemeral(pod, copy):
            added = translate.ephemeral_container(own, pod, await self._address.get())
            try:
                await self._provide(
                    pod | {"spec": {"ephemeralContainers": [own]}}, copy | {"spec": added}
                )
            except Held as why:
                self._events.warn(pod, why.reason, str(why))
                update.complete = False
                continue
            grown = copy["spec"].get("ephemeralContainers", []) + added["ephemeralContainers"]
            after = copy | {"spec": copy["spec"] | {"ephemeralContainers": grown}}
            error = await self._send(copy, "ephemeralcontainers", changes.spec_patch(after, added))
            if error is None:
                copy = after
            else:
                message = f"The provider refused the container {own['name']}: {error.message}"
                self._events.warn(pod, "ProviderRefused", message)
                update.refused[own["name"]] = message

    async def _change(self, pod: Json, copy: Json, sub: str, patch: Json | None) -> bool:
        """Patch the copy, and return False if the provider refused. An empty patch succeeds."""
        if not patch or (error := await self._send(copy, sub, patch)) is None:
            return True
        if error.status == 404 and sub == "resize":  # Before 1.32 there is no subresource.
            return await self._change(pod, copy, "", patch)
        if error.status != 404:
            message = f"The provider refused a change to the pod: {error.message}"
            self._events.warn(pod, "ProviderRefused", message)
        return False

    async def _send(self, copy: Json, sub: str, patch: Json) -> ApiError | None:
        """Patch the copy, or its subresource `sub`. Returns a refusal, and raises other errors."""
        try:
            await self._view.provider.patch(PODS.of(copy, sub), patch, STRATEGIC)
        except ApiError as error:
            if not is_refusal(error):
                raise
            return error
        return None


def earlier_copy() -> Held:
    """Build the error for a pod whose name is still taken by an earlier pod's copy."""
    return Held(
        "EarlierPodStopping", "An earlier pod of this name is still stopping in the provider."
    )
