"""Writes the provider's copies of what pods use, never taking over the provider's own objects."""

import asyncio
import time
import weakref
from collections.abc import Callable, Hashable, Mapping

from vk.copies import marks
from vk.copies.creation import Creator, clash
from vk.copies.view import View
from vk.kube.cache import Key, key_of
from vk.kube.resources import Json, Resource
from vk.peering.names import CONSUMER_LABEL

# The answer to a write stands in for the cache's entry until the watch shows it, or this long.
WATCH_LAG = 10.0
# A changed copy is put right after this long, in case a controller changes it straight back.
REPAIR_DELAY = 3.0


class CopyStore:
    """Reads and writes the copies of one kind, and caches their metadata and a content digest.

    `content` picks the fields that vk sets. A copy that cannot be changed is deleted and made
    again, so this is not for kinds that hold data of their own. `labels` go on every copy, and
    `Watches.add` describes `lasting`.
    """

    def __init__(
        self,
        view: View,
        resource: Resource,
        content: Callable[[Json], Json],
        *,
        labels: Mapping[str, str] | None = None,
        lasting: bool = False,
    ) -> None:
        self._view = view
        self._resource = resource
        self._content = content
        self._labels = view.peering.labels | dict(labels or {})
        self._creator = Creator(view.provider, resource)
        self._written: dict[Key, tuple[float, Json]] = {}
        self._locks: weakref.WeakValueDictionary[Hashable, asyncio.Lock]
        self._locks = weakref.WeakValueDictionary()
        selector = ",".join(map("=".join, self._labels.items()))
        self.copies = view.watches.add(resource, self._trim, labels=selector, lasting=lasting)
        self.copies.listen(self._changed)

    def lock(self, key: Key) -> asyncio.Lock:
        """Return the asyncio.Lock for the copy `key`, without acquiring it."""
        return self._locks.setdefault(key, asyncio.Lock())

    def known(self, key: Key) -> Json | None:
        """Return the copy's metadata and digest as last cached or written, or None."""
        if (written := self._written.get(key)) and time.monotonic() < written[0]:
            return written[1]
        self._written.pop(key, None)
        return self.copies.get(key)

    def digest(self, key: Key) -> str | None:
        """Return the `marks.digest` of the copy's content, or None if there is no copy."""
        return (self.known(key) or {}).get("digest")

    async def put(self, key: Key, body: Json, annotations: dict[str, str]) -> None:
        """Create or update the copy so that it holds `body`.

        Raises Held if the name is taken, or if the provider's admission removes vk's marks.
        """
        provider, resource = self._view.provider, self._resource
        labels = body.get("metadata", {}).get("labels", {}) | self._labels
        meta = {"namespace": key[0], "name": key[1], "labels": labels, "annotations": annotations}
        wanted, stored = resource.new({}) | body | {"metadata": meta}, None
        if not self.known(key):
            stored = await self._creator.create(wanted)
        if not stored and (found := await self.find(key)):
            if _replaceable(found, wanted):
                current = found["metadata"]
                merged = {k: (current.get(k) or {}) | meta[k] for k in ("labels", "annotations")}
                changed = wanted | {"metadata": current | merged}
                stored = await provider.replace(resource.at(*key), changed)
                stored = await self._creator.keep_marked(stored, wanted)
            else:
                await provider.delete(resource.at(*key), uid=found["metadata"]["uid"])
        if not (stored := stored or await self._creator.create(wanted)):
            raise clash(resource, key)
        cached = self.copies.get(key)
        if not cached or _version(cached) != _version(stored):
            stored["metadata"].pop("managedFields", None)
            self._written[key] = time.monotonic() + WATCH_LAG, self._trim(stored)

    async def find(self, key: Key) -> Json | None:
        """Read the copy from the provider. Raises Held if the object there is not vk's."""
        found = await self._view.provider.find(self._resource.at(*key))
        if found and not self._view.peering.owns(found) and not self._lost_its_labels(found):
            raise clash(self._resource, key)
        return found

    async def remove(self, key: Key) -> None:
        if copy := self.known(key):
            await self._view.provider.delete(self._resource.at(*key), uid=copy["metadata"]["uid"])
            self._written.pop(key, None)

    def _lost_its_labels(self, found: Json) -> bool:
        """Whether `found` lacks vk's consumer label, but its annotations show it to be a copy."""
        meta = found["metadata"]
        unclaimed = CONSUMER_LABEL not in (meta.get("labels") or {})
        return unclaimed and marks.origin(found)[0] == self._view.local.get(meta["namespace"])

    def _trim(self, obj: Json) -> Json:
        """Return what the cache keeps of a copy: its metadata, and a digest of its content."""
        # A copy that has lost its annotations counts as outdated, so that they are put back.
        digest = marks.digest(self._content(obj)) if all(marks.origin(obj)) else ""
        return {"metadata": obj["metadata"], "digest": digest}

    def _changed(self, old: Json | None, new: Json | None) -> None:
        """Forget vk's last write to the copy, now that the cache has news of the copy."""
        self._written.pop(key_of(new or old or {}), None)


def _version(obj: Json) -> str:
    return str(obj["metadata"]["resourceVersion"])


def _replaceable(found: Json, wanted: Json) -> bool:
    """Whether `found` can be updated to `wanted` in place.

    An immutable object cannot. Nor can a Secret's type change, or a slice's address type, or
    whether a Service is headless.
    """

    def fixed(obj: Json) -> tuple[object, ...]:
        """Return the fields that no update can change: type, addressType and being headless."""
        headless = obj.get("spec", {}).get("clusterIP") == "None"
        return obj.get("type"), obj.get("addressType"), headless

    return fixed(found) == fixed(wanted) and not found.get("immutable")
