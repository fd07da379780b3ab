"""The objects of one kind that a gateway follows, by namespace."""

from collections.abc import Callable, Iterable, Iterator

from vk.kube.api import Api
from vk.kube.cache import Cache, Key, key_of
from vk.kube.resources import Json, Resource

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


class Objects:
    """One cache for each of `namespaces`, where None stands for the whole cluster.

    Another thread may call `get` and `in_namespace`.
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
        self.caches = {
            each: Cache(api, resource, each, labels=labels, trim=trim) for each in namespaces
        }
        self._names: dict[str, set[str]] = {}
        self._listeners: list[Callable[[Key], None]] = []
        for cache in self.caches.values():
            cache.listen(self._changed)

    def listen(self, listener: Callable[[Key], None]) -> None:
        """Call `listener` when the part of an object that `trim` keeps has changed."""
        self._listeners.append(listener)

    def get(self, key: Key) -> Json | None:
        cache = self.caches.get(key[0], self.caches.get(None))
        return None if cache is None else cache.get(key)

    def in_namespace(self, namespace: str) -> list[Json]:
        names = sorted(self._names.get(namespace, ()))
        return list(filter(None, (self.get((namespace, name)) for name in names)))

    def any_in(self, namespace: str) -> bool:
        return namespace in self._names

    def everything(self) -> Iterator[Json]:
        for cache in self.caches.values():
            yield from cache.values()

    def _changed(self, old: Json | None, new: Json | None) -> None:
        namespace, name = key = key_of(new or old or {})
        names = self._names.setdefault(namespace, set())
        (names.add if new else names.discard)(name)
        if not names:
            del self._names[namespace]
        if _without_version(old) != _without_version(new):
            for listener in self._listeners:
                listener(key)


def _without_version(obj: Json | None) -> Json | None:
    return obj and obj | {"metadata": obj["metadata"] | {"resourceVersion": ""}}
