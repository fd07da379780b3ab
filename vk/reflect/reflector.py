"""The base of the kinds that vk watches in the consumer and copies a namespace at a time."""

from abc import abstractmethod

from vk.copies import marks
from vk.copies.marks import Held
from vk.copies.watches import wait_answered
from vk.kube.cache import Cache, Key, key_of
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError
from vk.kube.resources import Json
from vk.reflect.kind import Context, Kind
from vk.reflect.store import REPAIR_DELAY, CopyStore

WORKERS = 2
RETRY = 10.0
RECHECK = 1.0


class Reflector(Kind):
    """Keeps a copy in the provider of each object of one kind. A subclass defines `copy_of`.

    Copies are first made when the namespace has a pod on the node. From then on they follow their
    originals, pods or no pods. The controller's keys are those of the copies.
    """

    disposable = True

    def __init__(self, context: Context, store: CopyStore, *, labels: str = "") -> None:
        """Watch the originals that match the selector `labels`, and their copies in `store`."""
        super().__init__(context)
        view, (resource,) = self.view, self.resources
        self.store = store
        self._names: dict[str, set[str]] = {}  # The originals, by consumer namespace.
        self._resource = resource
        self._labels = labels
        self._unsynced: dict[str, set[str]] = {}  # By provider namespace.
        self.originals = Cache(view.consumer, resource, labels=labels, trim=_trim)
        view.caches.append(self.originals)
        self.controller = Controller(
            resource.plural, self._reconcile, self._all_keys, view, WORKERS
        )
        self.controller.watch(self.originals, self._original_changed)
        self.controller.watch(store.copies, self._copy_changed, REPAIR_DELAY)
        view.watches.listen(self._namespace_watched)
        view.listen(self.namespaces_changed)

    @abstractmethod
    def copy_of(self, original: Json, remote: str) -> Json | None:
        """Return the content of the original's copy in `remote`, or None if it is to have none."""

    def needs_no_pod(self, remote: str) -> bool:
        """Whether the provider's namespace gets its copies before it has any pod."""
        return False

    def can_decide(self, remote: str) -> bool:
        """Whether the caches that `copy_of` reads have been filled. Until then copies stay."""
        return not self.view.copies.is_forbidden(remote)

    def places_in(self, remote: str) -> list[Key]:
        """Return the key in the provider's namespace `remote` of each original's copy."""
        return [(remote, name) for name in self._names.get(self.view.local.get(remote, ""), ())]

    def places_of(self, key: Key) -> list[Key]:
        """Return the keys in the provider of the copies of the original `key`."""
        return [(remote, key[1]) for remote in self.view.remotes(key[0])]

    async def provide(self, pod: Json, copy: Json) -> None:
        """Sync the copies of the pod's namespace. A refused copy does not hold the pod."""
        await wait_answered([self.originals])
        await self.catch_up(key_of(copy)[0])

    async def catch_up(self, remote: str) -> None:
        """Write those copies in a provider's namespace that are still waiting in the queue."""
        for name in sorted(self._unsynced.get(remote, ())):
            if name in self._unsynced.get(remote, ()):
                await self._reconcile((remote, name))

    def behind(self) -> list[str]:
        """Return the provider's namespaces in which some copy may be out of date."""
        return list(self._unsynced)

    async def _reconcile(self, place: Key) -> None:
        """Sync one copy, if its namespace is in use or the copy may already exist."""
        view, (remote, name) = self.view, place
        key = view.local.get(remote, ""), name
        if not self._is_wanted(place):
            if key not in self.originals:
                self._mark_synced(place)
            return
        await view.watches.ready(remote)
        if not self.can_decide(remote) or not self.originals.synced.is_set():
            self.controller.add(place, RECHECK)
            return
        async with self.store.lock(place):
            original = self.originals.get(key)
            try:
                view.check_vacated(remote)
                await self._sync(place, key, original)
            except (Held, ApiError) as error:
                if isinstance(error, ApiError):
                    if error.status in (409, 429):
                        raise
                    view.watches.refused(remote)
                self.controller.add(place, RETRY)
                self._warn_refused(original, error)
            if self.originals.get(key) == original:
                self._mark_synced(place)

    def _is_wanted(self, place: Key) -> bool:
        """Whether to keep up the copy at `place`. In a former namespace, only pods need copies."""
        view, remote = self.view, place[0]
        if remote in view.watches.users:
            return True
        may_exist = remote in self.store.copies.left_in or bool(self.store.known(place))
        if remote in view.mapped:
            return may_exist or self.needs_no_pod(remote)
        return may_exist and remote in view.former and not view.copies.is_forbidden(remote)

    async def _sync(self, place: Key, key: Key, original: Json | None) -> None:
        """Write or delete one copy. A missing original is first confirmed with the consumer."""
        if original and (body := self.copy_of(original, place[0])):
            if self.is_outdated(place, body, original):
                await self.put(place, body, original)
        elif self.store.known(place):
            if original or not await self._exists(key):
                await self.store.remove(place)
            else:
                self.controller.add(place, RETRY)  # The cache is behind.

    def is_outdated(self, place: Key, body: Json, original: Json) -> bool:
        """Whether the copy at `place` is missing, or has other content than `body`."""
        return self.store.digest(place) != marks.digest(body)

    async def put(self, place: Key, body: Json, original: Json) -> None:
        """Create or update the copy at `place`, with marks that name its original."""
        await self.store.put(place, body, marks.origin_marks(original))

    async def _exists(self, key: Key) -> bool:
        """Ask the consumer, not the cache, whether the original exists with the watched labels."""
        query = {"fieldSelector": f"metadata.name={key[1]}", "labelSelector": self._labels}
        return bool(await self.view.consumer.items(self._resource.at(key[0]), query))

    def _warn_refused(self, original: Json | None, error: Exception) -> None:
        if original:
            kind = self._resource.kind
            message = f"This {kind} does not follow its namespace's pods to the provider: {error}"
            self.events.warn(original, f"{kind}NotOffloaded", message, self._resource)

    def _mark_unsynced(self, place: Key) -> None:
        self._unsynced.setdefault(place[0], set()).add(place[1])

    def _mark_synced(self, place: Key) -> None:
        _discard(self._unsynced, place)

    def _original_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Index the consumer's changed object, call `changed`, and yield its copies' keys."""
        if new:
            self._names.setdefault(key[0], set()).add(key[1])
        else:
            _discard(self._names, key)
        self.changed(key, new)
        for place in self.places_of(key):
            if new or self.view.leading:
                self._mark_unsynced(place)
            else:  # A replica that takes over finds the copies of deleted originals by itself.
                self._mark_synced(place)
            yield place

    def changed(self, key: Key, original: Json | None) -> None:
        """Called when an original, in any namespace, has changed or gone."""

    def namespaces_changed(self, remotes: set[str]) -> None:
        """Called with the provider's namespaces that have become mapped, former or neither."""
        for remote in remotes:
            self._unsynced.pop(remote, None)
            places = self._outdate(remote)
            for place in places if self.view.watches.is_watched(remote) else ():
                self.controller.add(place)

    def _all_keys(self) -> Keys:
        """Mark the copies of every watched namespace as unsynced, and return their keys."""
        return [place for remote in self.view.watches.watched() for place in self._outdate(remote)]

    def _namespace_watched(self, remote: str) -> None:
        """Queue every copy that a newly listed namespace of the provider has or should have."""
        for place in self._outdate(remote):
            self.controller.add(place)

    def _outdate(self, remote: str) -> set[Key]:
        """Mark each copy that a namespace has or should have as not yet synced, and return them."""
        places = {*self.places_in(remote), *self.store.copies.keys_in(remote)}
        for place in places:
            self._mark_unsynced(place)
        return places

    def _copy_changed(self, place: Key, old: Json | None, new: Json | None) -> Keys:
        """Yield the copy's key. Mark a deleted copy as unsynced if its original still exists."""
        if not new and (self.view.local.get(place[0], ""), place[1]) in self.originals:
            self._mark_unsynced(place)
        yield place


def _trim(obj: Json) -> Json:
    """Remove the object's annotations in place, and return the object."""
    obj["metadata"].pop("annotations", None)
    return obj


def _discard(names: dict[str, set[str]], key: Key) -> None:
    """Take `key` out of an index of names by namespace, and drop a namespace that has none left."""
    names.get(key[0], set()).discard(key[1])
    if not names.get(key[0]):
        names.pop(key[0], None)
