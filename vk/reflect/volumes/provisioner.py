"""Provisions a consumer's claim: creates the provider's claim, and then the PersistentVolume.

Both have fixed names, so a second try finds what the first one made.
"""

import logging

from vk.copies import labelled, marks
from vk.copies.creation import create_if_absent, is_refusal
from vk.copies.events import Events
from vk.copies.marks import Held
from vk.copies.view import View
from vk.copies.warnings import REPEAT_AFTER
from vk.kube.cache import Key, key_of
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError
from vk.kube.resources import CLAIMS, STORAGE_CLASSES, VOLUMES, Json
from vk.kube.status import deleting
from vk.peering.layout import full_name
from vk.reflect.volumes import objects, rules
from vk.reflect.volumes.inventory import Inventory
from vk.reflect.volumes.objects import Backing

log = logging.getLogger(__name__)

WORKERS = 4
RETRY = 10.0  # After a refusal, as for a held pod.


class Provisioner:
    """The controller of the consumer's claims that are waiting for a volume of this peering."""

    def __init__(self, view: View, events: Events, inventory: Inventory) -> None:
        self.refused: dict[Key, Held] = {}  # Why each of these claims has no volume yet.
        self._view = view
        self._events = events
        self._inventory = inventory
        self.controller = Controller("claims", self._reconcile, self._all_keys, view, WORKERS)
        self.controller.watch(inventory.claims, self._claim_changed)
        self.controller.watch(inventory.classes, lambda *_: self._all_keys())
        view.listen(lambda _: self._retry_refused())
        view.watches.listen(lambda _: self._retry_refused())

    def _retry_refused(self) -> None:
        for key in self.refused:
            self.controller.add(key)

    async def provision(self, claim: Json) -> None:
        """Create the volume for a claim that a live read shows to be unbound.

        Raises Held if vk cannot serve the claim, or if either cluster refuses.
        """
        view, name = self._view, self._view.peering.name
        used = objects.class_of(claim)
        storage_class = await view.consumer.find(STORAGE_CLASSES.named(used)) if used else None
        if not storage_class or not rules.is_own_class(storage_class, name):
            raise rules.foreign_claim_error(claim, view.peering)
        if await view.consumer.find(VOLUMES.named(objects.volume_name(claim))):
            return
        if closed := await labelled.obstacle(view, key_of(claim)[0]):
            raise closed
        rules.check_request(claim, view.peering)
        remote = view.peering.namespaces[key_of(claim)[0]]
        try:
            backing = await self._backing(claim, storage_class)
            volume = objects.new_volume(claim, storage_class, backing, name)
            await view.consumer.create(VOLUMES.at(), volume)
        except ApiError as error:
            if error.reason == "AlreadyExists":
                return
            if not is_refusal(error):
                raise
            view.watches.refused(remote)
            what = "claim" if error.role == "provider" else "volume for the claim"
            message = f"The {error.role} refused the {what} {key_of(claim)[1]}: {error.message}"
            raise Held(f"{error.role.title()}Refused", message) from None
        log.info("the claim %s is %s", full_name(claim), volume["spec"]["csi"]["volumeHandle"])

    async def _backing(self, claim: Json, storage_class: Json) -> Backing:
        """Return which provider's claim will hold the data, and create it unless it is shared."""
        view = self._view
        if shared := marks.annotation(claim, objects.REMOTE_CLAIM):
            # SHARED is checked later, for each pod: once on the node, a pod can show a refusal.
            return Backing((view.peering.namespaces[key_of(claim)[0]], shared), True, "")
        remote_class = objects.remote_class(storage_class, view.live.options.remote_storage_class)
        wanted = objects.new_claim(claim, view.peering, remote_class)
        # Read first, since a full quota refuses even a claim that exists.
        remote_claim = await view.provider.find(CLAIMS.of(wanted))
        remote_claim = remote_claim or await create_if_absent(view.provider, CLAIMS, wanted)
        remote_claim = remote_claim or await view.provider.get(CLAIMS.of(wanted))
        if deleting(remote_claim):
            raise Held(
                "ClaimNotBound", f"The provider is still deleting {full_name(remote_claim)}."
            )
        return Backing(key_of(remote_claim), False, remote_claim["metadata"]["uid"])

    async def _reconcile(self, key: Key) -> None:
        """Provision a claim that a live read shows to be due. If held, warn and retry later."""
        claim = self._inventory.claims.get(key)
        if self._is_due(claim):
            claim = await self._view.consumer.find(CLAIMS.at(*key))
        try:
            if claim and self._is_due(claim):
                await self.provision(claim)
            self.refused.pop(key, None)
        except Held as why:
            self.refused[key] = why
            if why.reason != labelled.WAITING:  # That is usual at first, and the namespace is told.
                self._events.warn(claim or {}, "ProvisioningFailed", str(why), CLAIMS)
            self.controller.add(key, REPEAT_AFTER if why.final else RETRY)

    def _is_due(self, claim: Json | None) -> bool:
        """Whether the claim is waiting for this peering to provision its volume."""
        name = self._view.peering.name
        return claim is not None and rules.is_due(claim, self._inventory.storage_class(claim), name)

    def _claim_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Yield the claim's key if it is waiting for a volume, or was refused one."""
        if key in self.refused or self._is_due(new):
            yield key

    def _all_keys(self) -> Keys:
        """Yield the key of each claim that is waiting for a volume, or was refused one."""
        for claim in self._inventory.claims.values():
            yield from self._claim_changed(key_of(claim), None, claim)
