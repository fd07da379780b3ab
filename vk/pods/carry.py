"""Writing the provider's copies of what pods use, without ever taking over a stranger's."""

import asyncio
import time
import weakref
from collections.abc import Callable, Hashable

from vk.kube.api import Api
from vk.kube.cache import Key, key_of
from vk.kube.errors import ApiError
from vk.kube.resources import Json, Resource
from vk.pods import marks
from vk.pods.marks import Held
from vk.pods.view import View

# A cache that has not shown a write after this long is believed again.
ECHO_SECONDS = 10.0


def clash(resource: Resource, key: Key) -> Held:
    return Held(
        "NameClash",
        f"The provider has a {resource.kind} {'/'.join(key)} that is not this peering's copy, "
        "and vk leaves it alone. Rename one of the two.",
    )


class Carrier:
    """The copies of one kind. Of the `content` that vk sets in each, only a digest is cached."""

    def __init__(self, view: View, resource: Resource, content: Callable[[Json], Json]) -> None:
        self._content = content
        self.copies = view.follow(resource, self._trim)
        self.copies.listen(self._changed)
        self._view = view
        self._resource = resource
        self._written: dict[Key, tuple[float, Json]] = {}
        self._locks: weakref.WeakValueDictionary[Hashable, asyncio.Lock]
        self._locks = weakref.WeakValueDictionary()

    def lock(self, key: Key) -> asyncio.Lock:
        return self._locks.setdefault(key, asyncio.Lock())

    def known(self, key: Key) -> Json | None:
        """The copy as last seen or written."""
        if (written := self._written.get(key)) and time.monotonic() < written[0]:
            return written[1]
        self._written.pop(key, None)
        return self.copies.get(key)

    async def put(self, key: Key, body: Json, annotations: dict[str, str]) -> None:
        """Make the copy hold `body`. Raises Held if the name is taken."""
        self._view.check_vacated(key[0])
        provider, resource = self._view.provider, self._resource
        meta = {
            "namespace": key[0],
            "name": key[1],
            "labels": self._view.peering.labels,
            "annotations": annotations,
        }
        wanted, stored = resource.new(meta, **body), None
        if not self.known(key):
            stored = await create_if_absent(provider, resource, wanted)
        if not stored and (found := await self.find(key)):
            if _replaceable(found, wanted):
                merged = (found["metadata"].get("annotations") or {}) | annotations
                wanted["metadata"] = found["metadata"] | {"annotations": merged}
                stored = await provider.replace(resource.at(*key), wanted)
            else:
                await provider.delete(resource.at(*key), uid=found["metadata"]["uid"])
        stored = stored or await provider.create(resource.at(key[0]), wanted)
        cached = self.copies.get(key)
        if not cached or _version(cached) != _version(stored):
            stored["metadata"].pop("managedFields", None)
            self._written[key] = time.monotonic() + ECHO_SECONDS, self._trim(stored)

    async def find(self, key: Key) -> Json | None:
        """The copy as it is now. Raises Held if the name is taken."""
        found = await self._view.provider.find(self._resource.at(*key))
        if found and not self._view.peering.owns(found):
            raise clash(self._resource, key)
        return found

    async def remove(self, key: Key) -> None:
        if copy := self.known(key):
            await self._view.provider.delete(self._resource.at(*key), uid=copy["metadata"]["uid"])
            self._written.pop(key, None)

    def holds(self, key: Key, body: Json) -> bool:
        copy = self.known(key)
        return copy is not None and copy["digest"] == marks.digest(body)

    def _trim(self, obj: Json) -> Json:
        return {"metadata": obj["metadata"], "digest": marks.digest(self._content(obj))}

    def _changed(self, old: Json | None, new: Json | None) -> None:
        self._written.pop(key_of(new or old or {}), None)


async def create_if_absent(api: Api, resource: Resource, obj: Json) -> Json | None:
    """None if the name is taken."""
    try:
        return await api.create(resource.at(obj["metadata"]["namespace"]), obj)
    except ApiError as error:
        if error.reason == "AlreadyExists":
            return None
        raise


def _version(obj: Json) -> str:
    return str(obj["metadata"]["resourceVersion"])


def _replaceable(found: Json, wanted: Json) -> bool:
    """A Secret's type cannot change, nor whether a Service is headless."""

    def fixed(obj: Json) -> tuple[object, bool]:
        return obj.get("type"), obj.get("spec", {}).get("clusterIP") == "None"

    return fixed(found) == fixed(wanted) and not found.get("immutable")
