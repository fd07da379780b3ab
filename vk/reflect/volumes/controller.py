"""Keeps each volume in step with the provider's claim, and deletes both once it is released."""

import json
import logging

from vk.copies import marks
from vk.copies.creation import is_refusal
from vk.copies.events import Events, trim_event
from vk.copies.marks import Held
from vk.copies.view import View
from vk.copies.warnings import REPEAT_AFTER
from vk.kube import quantity
from vk.kube.cache import Key, key_of
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError
from vk.kube.resources import CLAIMS, EVENTS, VOLUMES, Json
from vk.peering.layout import full_name
from vk.reflect.volumes import migration, objects, rules
from vk.reflect.volumes.inventory import Inventory
from vk.reflect.volumes.objects import Backing
from vk.reflect.volumes.rules import Reclaim

log = logging.getLogger(__name__)

WORKERS = 4
RETRY = 10.0  # After a refusal, as for a held pod.
SETTLE = 1.0  # Changes in the provider wait this long, in case a controller undoes each of vk's.


class VolumeController:
    """The controller of this peering's PersistentVolumes.

    A key is the namespace of the provider's claim and the name of the volume. `remote_claim` is
    always the provider's claim, and `claim` the consumer's.
    """

    def __init__(self, view: View, events: Events, inventory: Inventory) -> None:
        self._view = view
        self._events = events
        self._inventory = inventory
        self._remote_events = view.watches.add(
            EVENTS, trim_event, fields=f"involvedObject.kind={CLAIMS.kind}", lasting=True
        )
        # By the provider's claim: each event's name, and the UIDs of the claims that have it.
        self._forwarded: dict[Key, dict[str, set[str]]] = {}
        self.controller = Controller("volumes", self._reconcile, self._all_keys, view, WORKERS)
        self.controller.watch(self._remote_events, self._event_changed, SETTLE)
        self.controller.watch(inventory.volumes, lambda key, old, new: self._keys_for_volume(new))
        self.controller.watch(inventory.claims, self._claim_changed)
        self.controller.watch(
            inventory.remote_claims, lambda key, *_: self._keys_for_place(key), SETTLE
        )
        view.listen(self._namespaces_changed)

    def _namespaces_changed(self, remotes: set[str]) -> None:
        """Queue the volumes whose provider's claims are in these namespaces."""
        for key in self._all_keys():
            if key[0] in remotes:
                self.controller.add(key)

    def _all_keys(self) -> Keys:
        for volume in self._inventory.volumes.values():
            yield from self._keys_for_volume(volume)

    async def _reconcile(self, key: Key) -> None:
        """Reclaim a released volume, or sync a bound one with the provider's claim."""
        volume = self._inventory.volumes.get(("", key[1]))
        backing = self._inventory.backing(volume)
        if not volume or not backing:
            return
        if backing.place[0] not in self._view.mapped and backing.place[0] not in self._view.retired:
            return
        await migration.migrate(self._view, self._events, volume, backing)
        if rules.may_reclaim(volume, backing):
            await self._reclaim(key, backing)
        elif claim := self._inventory.claim_of(volume):
            try:
                await self._sync(key, volume, backing, claim)
            except Held as why:
                self._events.warn(claim, why.reason, str(why), CLAIMS)
                self.controller.add(key, REPEAT_AFTER)  # Any change queues it sooner.

    async def _reclaim(self, key: Key, backing: Backing) -> None:
        """Take the next step in deleting a released volume and the provider's claim.

        Everything is read live, and the consumer is asked last, just before the deletion.
        """
        view = self._view
        remote_claim = (
            None if backing.shared else await view.provider.find(CLAIMS.at(*backing.place))
        )
        volume = await view.consumer.find(VOLUMES.named(key[1]))
        if not volume or self._inventory.backing(volume) != backing:
            return
        holder = objects.holder_of(volume)[0]
        claim = await view.consumer.find(CLAIMS.at(*holder)) if all(holder) else None
        volumes = len(self._inventory.volumes_for(backing.place) | {key[1]})
        step = rules.reclaim_step(volume, claim, remote_claim, view.peering, volumes=volumes)
        if step is Reclaim.DELETE_VOLUME:
            await view.consumer.delete(VOLUMES.of(volume), uid=volume["metadata"]["uid"])
            return
        if claim and rules.refers_to_volume(claim, volume) and not objects.is_bound(volume, claim):
            patch = json.dumps({"spec": {"claimRef": {"uid": claim["metadata"]["uid"]}}})
            message = (
                f"The volume {key[1]} was bound to an earlier claim of this name. Its data stays "
                f"while this one exists. To use it, run `kubectl patch pv {key[1]} -p '{patch}'`."
            )
            self._events.warn(claim, "VolumeReleased", message, CLAIMS)
        if step is Reclaim.DELETE_REMOTE_CLAIM:
            log.info("deleting the provider's claim %s, as %s is released", backing, key[1])
            await view.provider.delete(CLAIMS.at(*backing.place), uid=backing.uid)
        self.controller.add(key, RETRY)

    async def _sync(self, key: Key, volume: Json, backing: Backing, claim: Json) -> None:
        """Sync size, events and marks between the two claims of a bound volume.

        Raises Held if the claim's pods could not mount the volume.
        """
        view = self._view
        rules.check_place(claim, backing, view.peering)
        await view.watches.ready(backing.place[0])
        remote_claim = self._inventory.remote_claims.get(backing.place)
        try:
            remote_claim = rules.check_mountable(volume, backing, remote_claim, view.peering)
        except Held:  # The cache may be behind.
            remote_claim = await view.provider.find(CLAIMS.at(*backing.place))
            remote_claim = rules.check_mountable(volume, backing, remote_claim, view.peering)
        self._warn_of_new_annotation(claim, backing)
        await self._forward_events(remote_claim, claim)
        if size := rules.new_request(claim, remote_claim):
            await self._resize(key, claim, remote_claim, size)
        await self._show_capacity(volume, claim, remote_claim)
        await self._mark(remote_claim, claim)

    async def _mark(self, remote_claim: Json, claim: Json) -> None:
        """Put vk's marks back on the provider's claim, naming the claim that now has the volume."""
        # With two volumes for one claim, each would undo the other's annotations.
        if (
            objects.is_shared(remote_claim)
            or len(self._inventory.volumes_for(key_of(remote_claim))) > 1
        ):
            return
        labels, annotations = objects.labels(self._view.peering), marks.origin_marks(claim)
        wanted = {"metadata": {"labels": labels, "annotations": annotations}}
        if lacking := marks.lacking(remote_claim, wanted):
            await self._change(remote_claim, dict(lacking))

    def _warn_of_new_annotation(self, claim: Json, backing: Backing) -> None:
        """Warn if the bound claim's REMOTE_CLAIM annotation names a claim other than its own."""
        named = marks.annotation(claim, objects.REMOTE_CLAIM)
        if named and named != backing.place[1]:
            message = (
                f"This claim stays bound to the provider's {backing}. "
                f"{objects.REMOTE_CLAIM} counts only on a new claim."
            )
            self._events.warn(claim, "RemoteClaimIgnored", message, CLAIMS)

    async def _resize(self, key: Key, claim: Json, remote_claim: Json, size: str) -> None:
        """Expand the provider's claim to `size`, or tell the consumer's claim why that failed."""
        if objects.is_shared(remote_claim):
            message = (
                f"The provider's claim {full_name(remote_claim)} has "
                f"{objects.capacity_of(remote_claim)}, not {size}. It is shared, so only the "
                "provider's admin can expand it."
            )
        elif error := await self._change(
            remote_claim, {}, resources={"requests": {"storage": size}}
        ):
            message = f"The provider refused to expand the claim to {size}: {error.message}"
            self.controller.add(key, RETRY)
        else:
            return
        self._events.warn(claim, "VolumeResizeFailed", message, CLAIMS)

    async def _change(self, remote_claim: Json, metadata: Json, **spec: Json) -> ApiError | None:
        """Patch the provider's claim, unless it has changed. Returns the provider's refusal."""
        patch = {"metadata": _unchanged(remote_claim) | metadata, "spec": spec}
        try:
            await self._view.provider.patch(CLAIMS.of(remote_claim), patch)
        except ApiError as error:
            if not is_refusal(error):
                raise
            return error
        return None

    async def _show_capacity(self, volume: Json, claim: Json, remote_claim: Json) -> None:
        """Copy the capacity of the provider's claim to the consumer's volume and claim."""
        if not (capacity := objects.capacity_of(remote_claim)) or not objects.capacity_of(claim):
            return
        consumer = self._view.consumer
        if quantity.stored(capacity) != quantity.stored(volume["spec"]["capacity"]["storage"]):
            patch = {"metadata": _unchanged(volume), "spec": {"capacity": {"storage": capacity}}}
            await consumer.patch(VOLUMES.of(volume), patch)
        # Kubernetes copies a volume's capacity to its claim only when it binds them.
        if status := rules.new_status(claim, remote_claim):
            patch = {"metadata": _unchanged(claim), "status": status}
            await consumer.patch(CLAIMS.of(claim, "status"), patch)

    async def _forward_events(self, remote_claim: Json, claim: Json) -> None:
        """Record each new event of the provider's claim on the consumer's claim."""
        place, uid = key_of(remote_claim), claim["metadata"]["uid"]
        for name, told in list(self._forwarded.get(place, {}).items()):
            event = self._remote_events.get((place[0], name))
            if not event:  # It expired while the namespace was not watched.
                self._forget_event(place, name)
            elif uid not in told and event["about"].get("uid") == remote_claim["metadata"]["uid"]:
                event["message"] = f"In the provider: {event['message']}"
                await self._events.repeat(event, claim, CLAIMS)
                told.add(uid)

    def _event_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Track an Event about a provider's claim, and yield the keys of the claim's volumes."""
        remote, name = key
        place = remote, (new or old or {})["about"].get("name", "")
        if new:
            self._forwarded.setdefault(place, {})[name] = set()
            yield from self._keys_for_place(place)
        else:
            self._forget_event(place, name)

    def _forget_event(self, place: Key, name: str) -> None:
        self._forwarded.get(place, {}).pop(name, None)
        if not self._forwarded.get(place):
            self._forwarded.pop(place, None)

    def _keys_for_place(self, place: Key) -> Keys:
        """Return the keys of the volumes that stand for the provider's claim at `place`."""
        return [(place[0], name) for name in self._inventory.volumes_for(place)]

    def _keys_for_volume(self, volume: Json | None) -> Keys:
        """Yield the volume's key, if the volume is this peering's."""
        if volume and (backing := self._inventory.backing(volume)):
            yield backing.place[0], volume["metadata"]["name"]

    def _claim_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Return the key of the volume that a consumer's claim names, if it is this peering's."""
        name = (new or old or {})["spec"].get("volumeName", "")
        return self._keys_for_volume(self._inventory.volumes.get(("", name)))


def _unchanged(obj: Json) -> Json:
    """Return metadata that makes a patch fail unless the object is still as it was seen."""
    return {key: obj["metadata"][key] for key in ("uid", "resourceVersion")}
