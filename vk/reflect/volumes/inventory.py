"""Caches the claims and volumes of both clusters, and finds the provider's unused claims."""

from collections.abc import Iterator

from vk.copies import marks
from vk.copies.view import View
from vk.kube.cache import Cache, Key, key_of
from vk.kube.resources import CLAIMS, STORAGE_CLASSES, VOLUMES, Json
from vk.kube.status import deleting
from vk.peering.layout import annotations_of
from vk.peering.report import LeftOver, LeftOverClaim
from vk.reflect.volumes import objects, rules
from vk.reflect.volumes.objects import Backing

_READ = (objects.SELECTED_NODE, objects.BETA_CLASS, objects.REMOTE_CLAIM)


class Inventory:
    def __init__(self, view: View) -> None:
        self._view = view
        self.classes = Cache(view.consumer, STORAGE_CLASSES)
        self.claims = Cache(view.consumer, CLAIMS, trim=_trim_claim)
        self.volumes = Cache(view.consumer, VOLUMES, trim=self._trim_volume)
        # No selector: shared claims lack vk's labels, and the claims that vk made may lose them.
        self.remote_claims = view.watches.add(CLAIMS, lambda claim: claim)
        self._caches = [self.classes, self.claims, self.volumes]
        view.caches += self._caches
        self._volume_names: dict[Key, set[str]] = {}  # Volumes' names, by the provider's claim.
        self._left_over: list[LeftOverClaim] | None = None
        self.volumes.listen(self._volume_changed)
        for cache in (self.claims, self.volumes, self.remote_claims):
            cache.listen(self._forget_left_over)
        view.listen(self._forget_left_over)

    async def wait_synced(self) -> None:
        for cache in self._caches:
            await cache.synced.wait()

    def storage_class(self, claim: Json) -> Json | None:
        return self.classes.get(("", objects.class_of(claim)))

    def backing(self, volume: Json | None) -> Backing | None:
        """Return which provider's claim holds the volume's data, or None if not this peering's."""
        return objects.backing_of(volume, self._view.peering.name)

    def volumes_for(self, place: Key) -> set[str]:
        """Return the names of the volumes that point at the provider's claim `place`."""
        return self._volume_names.get(place, set())

    def has_volumes_in(self, remote: str) -> bool:
        """Whether any volume points at a claim in the provider's namespace."""
        return any(place[0] == remote for place in self._volume_names)

    def claim_of(self, volume: Json) -> Json | None:
        """Return the consumer's claim that is bound to the volume, if there is one."""
        claim = self.claims.get(objects.holder_of(volume)[0])
        return claim if claim and objects.is_bound(volume, claim) else None

    def is_foreign(self, claim: Json) -> bool:
        """Whether the claim is, or will be, bound to a volume that is not this peering's."""
        if name := claim["spec"].get("volumeName"):
            volume = self.volumes.get(("", name))
            return volume is not None and not self.backing(volume)
        return not rules.is_own_class(self.storage_class(claim), self._view.peering.name)

    def left_over(self) -> list[LeftOverClaim]:
        """Return the provider's claims that vk made, and that no pod can use at present."""
        if self._left_over is None and all(cache.synced.is_set() for cache in self._caches):
            self._left_over = [
                LeftOverClaim("/".join(place), reason) for place, reason in sorted(self._unused())
            ]
        return self._left_over or []

    def _unused(self) -> Iterator[tuple[Key, LeftOver]]:
        """Yield the key of each left-over claim in the provider, with the reason."""
        for place in self._volume_names:
            owned = any(not backing.shared for _, backing in self._volumes(place))
            # In a retired counterpart, vk is reclaiming the volumes that it may.
            going = place[0] in self._view.retired and all(
                rules.may_reclaim(*each) for each in self._volumes(place)
            )
            if place[0] not in self._view.mapped and owned and not going:
                yield place, LeftOver.NAMESPACE_NOT_OFFLOADED
        for place in self.remote_claims.everything():
            remote_claim = self.remote_claims.get(place) if place[0] in self._view.mapped else None
            if remote_claim and (reason := self._why_unused(remote_claim)):
                yield place, reason

    def _why_unused(self, remote_claim: Json) -> LeftOver | None:
        """Return why a claim that vk made in the provider is left over, or None if it is not."""
        peering = self._view.peering
        if deleting(remote_claim) or objects.is_shared(remote_claim):
            return None
        volumes = [
            each
            for each in self._volumes(key_of(remote_claim))
            if rules.holds_data(remote_claim, each[0], peering)
        ]
        if volumes:
            # A volume that is about to be bound or deleted does not count as retained.
            waiting = (
                volume["status"]["phase"] in ("Released", "Available", "Failed")
                and not rules.may_reclaim(volume, backing)
                for volume, backing in volumes
            )
            return LeftOver.RETAINED if all(waiting) else None
        claim = self.claims.get(marks.origin(remote_claim))
        being_made = claim and marks.is_copy_of(remote_claim, claim) and rules.is_unbound(claim)
        labelled = objects.is_labelled(remote_claim, peering)
        return LeftOver.NO_VOLUME if labelled and not being_made else None

    def _volumes(self, place: Key) -> Iterator[tuple[Json, Backing]]:
        """Yield each volume that points at the provider's claim `place`, with its Backing."""
        for name in self.volumes_for(place):
            if (volume := self.volumes.get(("", name))) and (backing := self.backing(volume)):
                yield volume, backing

    def _forget_left_over(self, *_: object) -> None:
        self._left_over = None

    def _volume_changed(self, old: Json | None, new: Json | None) -> None:
        """Update the index from each provider's claim to the volumes that point at it."""
        name = key_of(new or old or {})[1]
        if before := self.backing(old):
            self._volume_names[before.place].discard(name)
            if not self._volume_names[before.place]:
                del self._volume_names[before.place]
        if after := self.backing(new):
            self._volume_names.setdefault(after.place, set()).add(name)

    def _trim_volume(self, volume: Json) -> Json:
        """Keep this peering's volumes whole, and of any other only the name and resourceVersion."""
        if self.backing(volume):
            return volume
        return {"metadata": {key: volume["metadata"][key] for key in ("name", "resourceVersion")}}


def _trim_claim(claim: Json) -> Json:
    """Remove in place the claim's annotations that vk does not read, and return the claim."""
    claim["metadata"]["annotations"] = {
        key: value for key, value in annotations_of(claim).items() if key in _READ
    }
    return claim
