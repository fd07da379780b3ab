"""Watch caches for one kind of object, with a limit on how much of a namespace is read."""

import asyncio
import functools
import marshal
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from vk.kube.api import Api
from vk.kube.cache import Cache, Key, key_of
from vk.kube.resources import Json, Resource
from vk.peering.network import API_SERVICE

# Bytes of one kind in one namespace, as a cache packs them: about 20,000 pods. Unpacked, objects
# take up to ten times as much.
MAX_READ = 8 << 20

_METADATA = (
    *("namespace", "name", "uid", "resourceVersion"),
    *("labels", "creationTimestamp", "deletionTimestamp"),
)


def pick(obj: Json, *keys: str) -> Json:
    return {key: obj[key] for key in keys if key in obj}


def metadata(obj: Json, *annotations: str) -> Json:
    """The part of an object's metadata that a gateway uses."""
    meta = obj["metadata"]
    kept = pick(meta.get("annotations") or {}, *annotations)
    return {"labels": {}} | pick(meta, *_METADATA) | {"annotations": kept}


class Read(NamedTuple):
    objects: list[Json]
    unread: list[str]  # The names of the objects that did not fit.


def smallest_first(
    sizes: dict[str, int], load: Callable[[str], Json | None], limit: int = MAX_READ
) -> Read:
    """Load objects, smallest first, up to a total size of `limit`.

    An object that loads as None does not count.
    """
    loaded, unread = {}, []
    for name in sorted(sizes, key=lambda each: (sizes[each], each)):
        if found := load(name):
            limit -= sizes[name]
            if limit >= 0:
                loaded[name] = found
            else:
                unread.append(name)
    return Read([loaded[name] for name in sorted(loaded)], unread)


class Objects:
    """One cache for each of `namespaces`, where None stands for the whole cluster.

    Another thread may call `get`, `in_namespace` and `read`.
    """

    def __init__(
        self,
        api: Api,
        resource: Resource,
        namespaces: Iterable[str | None],
        trim: Callable[[Json], Json],
        *,
        labels: str = "",
    ) -> None:
        self.resource = resource
        self.caches: dict[str | None, Cache] = {}
        self._new_cache = functools.partial(Cache, api, resource, labels=labels, trim=trim)
        self._sizes: dict[str, dict[str, int]] = {}  # By namespace and name.
        self._listeners: list[Callable[[Key], None]] = []
        self._restart = asyncio.Event()  # Set when `run` has caches to start or stop.
        self._must_relist = False
        self.add(namespaces)

    def add(self, namespaces: Iterable[str | None]) -> None:
        """Watch these namespaces too."""
        for namespace in namespaces:
            cache = self.caches[namespace] = self._new_cache(namespace)
            cache.listen(functools.partial(self._changed, cache))
            self._restart.set()

    def drop(self, namespaces: Iterable[str]) -> None:
        """Stop watching these namespaces. To the listeners, their objects are deleted."""
        for namespace in namespaces:
            del self.caches[namespace]
            self._restart.set()
            for name in self._sizes.pop(namespace, {}):
                self._notify((namespace, name))

    def relist(self) -> None:
        """Read every object again, because `trim` now keeps more of some."""
        self._must_relist = True
        self._restart.set()

    async def run(self) -> None:
        """Run the caches until cancelled."""
        tasks: dict[Cache, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as group:
            while True:
                await self._restart.wait()
                self._restart.clear()
                relisting, self._must_relist = self._must_relist, False
                for cache in tasks.keys() - set(() if relisting else self.caches.values()):
                    tasks[cache].cancel()
                    await asyncio.wait([tasks.pop(cache)])
                for cache in set(self.caches.values()) - tasks.keys():
                    tasks[cache] = group.create_task(cache.run())
                    if relisting:  # Frequent changes must not keep a long list from ending.
                        cache.synced.clear()
                        await cache.synced.wait()

    def listen(self, listener: Callable[[Key], None]) -> None:
        """Call `listener` when the part of an object that `trim` keeps has changed."""
        self._listeners.append(listener)

    def get(self, key: Key) -> Json | None:
        cache = self.caches.get(key[0], self.caches.get(None))
        return None if cache is None else cache.get(key)

    def in_namespace(self, namespace: str) -> list[Json]:
        names = sorted(self._sizes.get(namespace, ()))
        return list(filter(None, (self.get((namespace, name)) for name in names)))

    def read(self, namespace: str, wanted: Callable[[Json], bool] = bool) -> Read:
        """Return the `wanted` objects of a tenant's namespace, as many as fit in MAX_READ."""

        def load(name: str) -> Json | None:
            found = self.get((namespace, name))
            return found if found and wanted(found) else None

        sizes = dict(self._sizes.get(namespace, {}))
        if namespace == API_SERVICE[0] and API_SERVICE[1] in sizes:
            sizes[API_SERVICE[1]] = 0  # Every pod needs the API, whatever else `default` holds.
        return smallest_first(sizes, load)

    def any_in(self, namespace: str) -> bool:
        return namespace in self._sizes

    def namespaces(self) -> list[str]:
        """Return the namespaces that have any of the objects."""
        return list(self._sizes)

    def everything(self) -> Iterator[Json]:
        for cache in list(self.caches.values()):
            yield from cache.values()

    def _changed(self, cache: Cache, old: Json | None, new: Json | None) -> None:
        """Record the object's size, and call the listeners unless only its version changed."""
        namespace, name = key = key_of(new or old or {})
        if cache is not self.caches.get(namespace, self.caches.get(None)):
            return  # The cache was dropped, and has yet to stop.
        sizes = self._sizes.setdefault(namespace, {})
        if new:
            sizes[name] = len(marshal.dumps(new))
        else:
            sizes.pop(name, None)
        if not sizes:
            del self._sizes[namespace]
        if _without_version(old) != _without_version(new):
            self._notify(key)

    def _notify(self, key: Key) -> None:
        for listener in self._listeners:
            listener(key)


def _without_version(obj: Json | None) -> Json | None:
    return obj and obj | {"metadata": obj["metadata"] | {"resourceVersion": ""}}
