"""Mounts the provider's claims in a pod's copy, and runs the controllers of volumes."""

import asyncio
from collections.abc import Mapping

from vk.copies import marks
from vk.copies.creation import is_refusal
from vk.copies.eligibility import controller_of
from vk.copies.marks import Held
from vk.copies.references import is_object_name
from vk.kube.cache import key_of
from vk.kube.errors import ApiError
from vk.kube.resources import CLAIMS, PODS, VOLUMES, Json
from vk.kube.status import deleting, finished
from vk.reflect.kind import Context, Kind
from vk.reflect.volumes import affinity, migration, objects, rules
from vk.reflect.volumes.abandoned import Abandoned, finish_provisioning
from vk.reflect.volumes.controller import VolumeController
from vk.reflect.volumes.inventory import Inventory
from vk.reflect.volumes.provisioner import Provisioner
from vk.reflect.volumes.unscheduled import Unscheduled


class Claims(Kind):
    """The kind for PersistentVolumeClaims. It is not in KINDS, as only --volumes turns it on."""

    resources = (CLAIMS,)
    disposable = False

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        view, events = self.view, self.events
        self.inventory = inventory = Inventory(view)
        self._provisioner = Provisioner(view, events, inventory)
        self._volumes = VolumeController(view, events, inventory)
        self._abandoned = Abandoned(view, inventory)
        self._unscheduled = Unscheduled(view, events, inventory, self._provisioner.refused)

    async def run(self) -> None:
        """Wait for the inventory's caches, then run the volume controllers until cancelled."""
        await self.inventory.wait_synced()
        async with asyncio.TaskGroup() as group:
            for part in (self._provisioner, self._volumes, self._abandoned, self._unscheduled):
                group.create_task(part.controller.run())

    async def provide(self, pod: Json, copy: Json) -> None:
        """Add a volume to `copy` for each claim that the pod mounts, from live objects."""
        on_one_node: dict[str, str] = {}  # The provider's name for each such claim.
        for source, name in rules.claim_names(pod, mounted_only=True):
            claim = await self._claim(pod, source, name)
            remote_claim = await self._remote_claim(claim)
            mount: Json = {"claimName": remote_claim["metadata"]["name"]}
            if not rules.wants_to_write(source, claim):
                mount["readOnly"] = True
            elif objects.is_offered_read_only(remote_claim):
                mount["readOnly"] = True
                self.events.warn(pod, "ClaimReadOnly", rules.read_only_message(remote_claim))
            copy["spec"]["volumes"].append({"name": source["name"], "persistentVolumeClaim": mount})
            if "ephemeral" not in source and affinity.attaches_to_one_node(remote_claim):
                on_one_node[name] = mount["claimName"]
        copy["metadata"]["labels"] = copy["metadata"]["labels"] | affinity.labels(copy)
        if on_one_node:
            others = self._claims_of_others(pod) if len(on_one_node) > 1 else []
            followed = on_one_node[affinity.most_shared(on_one_node, others)]
            await self._unlabel_stopping(copy["metadata"]["namespace"], affinity.label(followed))
            wanted = affinity.beside_users_of(followed)
            copy["spec"]["affinity"] = copy["spec"].get("affinity", {}) | wanted

    async def resume(self, pod: Json) -> None:
        """Label a copy that an earlier release made, so that new pods of its claims find it."""
        cached = self.view.cached_copy(pod)
        if not cached or deleting(cached) or affinity.is_labelled(cached):
            return
        if rules.claim_names(pod, mounted_only=True) and (copy := await self.view.live_copy(pod)):
            await self._set_labels(copy, affinity.labels(copy))

    async def _unlabel_stopping(self, remote: str, label: str) -> None:
        """Take a claim's label off the copies that are stopping, so that no new pod follows them.

        Their node may be drained or dead. A scheduler that has turned a pod down for its affinity
        tries again only after five minutes, even if the pods that it should follow have gone.
        """
        for other in list(self.view.copies.caches[remote].values()):
            if label in (other["metadata"].get("labels") or {}):
                original = self.view.pods.get(marks.origin(other))
                if deleting(other) or not original or deleting(original):
                    await self._set_labels(other, {label: None})

    async def _set_labels(self, copy: Json, labels: Mapping[str, str | None]) -> None:
        """Patch the copy's labels. A refusal, as for a copy that has gone, holds up no pod."""
        meta = {"uid": copy["metadata"]["uid"], "labels": labels}
        try:
            await self.view.provider.patch(PODS.of(copy), {"metadata": meta})
        except ApiError as error:
            if not is_refusal(error):
                raise

    def _claims_of_others(self, pod: Json) -> list[str]:
        """Return the claims of the namespace's other unfinished pods, once for each use."""
        namespace, own = key_of(pod)
        return [
            name
            for other in self.view.pods.values()
            if key_of(other)[0] == namespace and key_of(other)[1] != own and not finished(other)
            for _, name in rules.claim_names(other, mounted_only=True)
        ]

    async def _claim(self, pod: Json, source: Json, name: str) -> Json:
        """Read the consumer's claim for the pod's volume `source`. Raises Held if unusable."""
        path = CLAIMS.at(pod["metadata"]["namespace"], name) if is_object_name(name) else None
        claim = await self.view.consumer.find(path) if path else None
        if not claim or deleting(claim):
            state = "is being deleted" if claim else "does not exist"
            raise Held("ClaimNotBound", f"The claim {name} {state}.")
        owner = (controller_of(claim) or {}).get("uid")
        if "ephemeral" in source and owner != pod["metadata"]["uid"]:
            raise Held(
                "ClaimNotBound",
                f"The claim {name} was not made for this pod's ephemeral volume. Rename the pod "
                "or the volume, or wait until that claim is gone.",
            )
        return claim

    async def _remote_claim(self, claim: Json) -> Json:
        """Read the provider's claim that holds `claim`'s data. Raises Held if it is unusable."""
        view, name = self.view, claim["metadata"]["name"]
        if rules.is_unbound(claim):  # The pod has a nodeName, so no scheduler chose the node.
            await self._provisioner.provision(claim)
            raise Held("ClaimNotBound", f"The claim {name} is not bound yet.")
        wanted = claim["spec"]["volumeName"]
        volume = await view.consumer.find(VOLUMES.named(wanted)) if is_object_name(wanted) else None
        if not volume:
            raise Held(
                "VolumeLost",
                f"The PersistentVolume {wanted} of the claim {name} does not exist. `vk status` "
                "lists the provider's claims that have none.",
            )
        if not (backing := self.inventory.backing(volume)):
            raise rules.foreign_claim_error(claim, view.peering)
        if not objects.is_bound(volume, claim):
            raise Held("ClaimNotBound", f"The volume {wanted} is not bound to the claim {name}.")
        rules.check_place(claim, backing, view.peering)
        await migration.migrate(view, self.events, volume, backing)
        remote_claim = await view.provider.find(CLAIMS.at(*backing.place))
        remote_claim = rules.check_mountable(volume, backing, remote_claim, view.peering)
        if not backing.shared:
            await finish_provisioning(view, remote_claim)
        return remote_claim
