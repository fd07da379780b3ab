"""The base of the kinds that vk watches in the consumer and copies a namespace at a time."""

from abc import abstractmethod
from collections.abc import Collection

from vk.copies import marks
from vk.copies.marks import Held
from vk.copies.watches import wait_synced
from vk.kube.cache import Cache, Key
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
    originals, pods or no pods. The controller's keys are those of the originals.
    """

    disposable = True
    without_pods: Collection[str] = ()  # The namespaces that get their copies before any pod.

    def __init__(self, context: Context, store: CopyStore, *, labels: str = "") -> None:
        """Watch the originals that match the selector `labels`, and their copies in `store`."""
        super().__init__(context)
        view, (resource,) = self.view, self.resources
        self.store = store
        self.names: dict[str, set[str]] = {local: set() for local in view.peering.namespaces}
        self._resource = resource
        self._labels = labels
        self._unsynced: dict[str, set[str]] = {local: set() for local in self.names}
        self.originals = Cache(view.consumer, resource, labels=labels, trim=self._trim)
        view.caches.append(self.originals)
        self.controller = Controller(
            resource.plural, self._reconcile, self._all_keys, view, WORKERS
        )
        self.controller.watch(self.originals, self._original_changed)
        self.controller.watch(store.copies, self._copy_changed, REPAIR_DELAY)
        view.watches.listen(self._namespace_watched)

    @abstractmethod
    def copy_of(self, original: Json) -> Json | None:
        """Return the content of the original's copy, or None if there should be no copy."""

    def can_decide(self, remote: str) -> bool:
        """Whether the caches that `copy_of` reads have been filled. Until then copies stay."""
        return True

    def original(self, key: Key) -> Json | None:
        return self.originals.get(key)

    def place(self, key: Key) -> Key:
        """Return the key in the provider of the copy of the original `key`."""
        return self.view.peering.namespaces[key[0]], key[1]

    async def provide(self, pod: Json, copy: Json) -> None:
        """Sync the copies of the pod's namespace. A refused copy does not hold the pod."""
        if not self.cost_of_lacking:
            await wait_synced([self.originals])
        await self.catch_up(pod["metadata"]["namespace"])

    async def catch_up(self, namespace: str) -> None:
        """Write those of the namespace's copies that are still waiting in the queue."""
        for name in sorted(self._unsynced[namespace]):
            if name in self._unsynced[namespace]:
                await self._reconcile((namespace, name))

    async def _reconcile(self, key: Key) -> None:
        """Sync one copy, if its namespace is in use or the copy may already exist."""
        place, watches = self.place(key), self.view.watches
        is_wanted = key[0] in self.without_pods or place[0] in watches.users
        if not (is_wanted or self._may_have_copy(place)):
            if key[1] not in self.names[key[0]]:
                self._unsynced[key[0]].discard(key[1])
            return
        await watches.ready(place[0])
        if not self.can_decide(place[0]):
            self.controller.add(key, RECHECK)
            return
        async with self.store.lock(place):
            original = self.original(key)
            try:
                await self._sync(key, original)
            except (Held, ApiError) as error:
                if isinstance(error, ApiError) and error.status in (409, 429):
                    raise
                self.controller.add(key, RETRY)
                self._warn_refused(original, error)
            if self.original(key) == original:
                self._unsynced[key[0]].discard(key[1])

    def _may_have_copy(self, place: Key) -> bool:
        return place[0] in self.store.copies.left_in or bool(self.store.known(place))

    async def _sync(self, key: Key, original: Json | None) -> None:
        """Write or delete one copy. A missing original is first confirmed with the consumer."""
        place = self.place(key)
        if original and (body := self.copy_of(original)):
            if self.is_outdated(place, body, original):
                await self.put(place, body, original)
        elif self.store.known(place):
            if original or not await self._exists(key):
                await self.store.remove(place)
            else:
                self.controller.add(key, RETRY)  # The cache is behind.

    def is_outdated(self, place: Key, body: Json, original: Json) -> bool:
        return self.store.digest(place) != marks.digest(body)

    async def put(self, place: Key, body: Json, original: Json) -> None:
        await self.store.put(place, body, marks.origin_marks(original))

    async def _exists(self, key: Key) -> bool:
        query = {"fieldSelector": f"metadata.name={key[1]}", "labelSelector": self._labels}
        return bool(await self.view.consumer.items(self._resource.at(key[0]), query))

    def _warn_refused(self, original: Json | None, error: Exception) -> None:
        if original:
            kind = self._resource.kind
            message = f"This {kind} does not follow its namespace's pods to the provider: {error}"
            self.events.warn(original, f"{kind}NotOffloaded", message, self._resource)

    def _trim(self, obj: Json) -> Json:
        meta = obj["metadata"]
        if meta["namespace"] not in self.names:
            return {
                "metadata": {key: meta[key] for key in ("namespace", "name", "resourceVersion")}
            }
        meta.pop("annotations", None)
        return obj

    def _original_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        namespace, name = key
        if namespace in self.names:
            (self.names[namespace].add if new else self.names[namespace].discard)(name)
            if new or self.view.leading:
                self._unsynced[namespace].add(name)
            else:  # A replica that takes over finds the copies of deleted originals by itself.
                self._unsynced[namespace].discard(name)
            self.changed(key, new)
            yield key

    def changed(self, key: Key, original: Json | None) -> None:
        """Called when an original in an offloaded namespace has changed or gone."""

    def _all_keys(self) -> Keys:
        return [key for remote in self.view.watches.watched() for key in self._outdate(remote)]

    def _namespace_watched(self, remote: str) -> None:
        for key in self._outdate(remote):
            self.controller.add(key)

    def _outdate(self, remote: str) -> list[Key]:
        """Mark each original and copy of a namespace as not yet synced, and return their keys."""
        local = self.view.local[remote]
        names = self.names[local].union(name for _, name in self.store.copies.keys_in(remote))
        self._unsynced[local] |= names
        return [(local, name) for name in names]

    def _copy_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        local, name = self.view.local[key[0]], key[1]
        if not new and name in self.names[local]:
            self._unsynced[local].add(name)
        yield local, name
