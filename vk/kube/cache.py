"""A local copy of some objects, kept current by list and watch."""

import asyncio
import contextlib
import json
import logging
import marshal
import time
from collections.abc import Callable, Iterator

from vk.kube.api import Api
from vk.kube.backoff import Backoff, jitter
from vk.kube.errors import ApiError, KubeError, Unreachable
from vk.kube.resources import Json, Resource
from vk.logs import Trouble

log = logging.getLogger(__name__)

WATCH_SECONDS = 120  # Bounds how long a frozen server can hold a watch that nothing else notices.
WATCH_GRACE = 10.0
SHORT_WATCH = 1.0  # One that ends sooner is a failure, or the loop would spin.

Key = tuple[str, str]  # Namespace ("" for none) and name.
Listener = Callable[[Json | None, Json | None], None]


def key_of(obj: Json) -> Key:
    return obj["metadata"].get("namespace", ""), obj["metadata"]["name"]


class Cache:
    """Absence here proves nothing: the cache may lag. Ask the server before acting on it.

    Objects are stored packed, at a fifth of the memory, so each read returns a private copy.
    `trim` picks what to keep of each; it must keep the name, namespace and resourceVersion.
    """

    def __init__(
        self,
        api: Api,
        resource: Resource,
        namespace: str | None = None,
        *,
        labels: str = "",
        fields: str = "",
        trim: Callable[[Json], Json] | None = None,
    ) -> None:
        self.synced = asyncio.Event()  # Set once the first list is complete.
        self._api = api
        self._path = resource.at(namespace)
        self._what = f"the {api.role}'s {resource.plural}" + (f" in {namespace}" * bool(namespace))
        selectors = {"labelSelector": labels, "fieldSelector": fields}
        self._params = {key: value for key, value in selectors.items() if value}
        self._trim = trim
        self._objects: dict[Key, tuple[str, bytes]] = {}
        self._listeners: list[Listener] = []
        self._version: str | None = None
        self._trouble = Trouble(log)

    def __len__(self) -> int:
        return len(self._objects)

    def __contains__(self, key: Key) -> bool:
        return key in self._objects

    def keys(self) -> list[Key]:
        return list(self._objects)

    def get(self, key: Key) -> Json | None:
        stored = self._objects.get(key)
        return marshal.loads(stored[1]) if stored else None

    def values(self) -> Iterator[Json]:
        return (marshal.loads(packed) for _, packed in list(self._objects.values()))

    def listen(self, listener: Listener) -> None:
        """Call `listener(old, new)` after each change. None stands for absent.

        When a deletion is watched, `old` is the object's final state. After a relist, `old`
        and `new` may be different objects of one name.
        """
        self._listeners.append(listener)

    async def run(self) -> None:
        backoff = Backoff()
        while True:
            started = time.monotonic()
            try:
                if self._version is None:
                    await self._list()
                await self._watch()
            except Unreachable as error:
                log.debug("cannot follow %s: %s", self._what, error)  # The heartbeat says it.
            except ApiError as error:
                if error.status == 410 or "resource version" in error.message.lower():
                    self._version = None  # Too old or, after a restore of etcd, too new.
                else:
                    self._trouble.report(f"cannot follow {self._what}: {error}")
            except KubeError as error:
                self._trouble.report(f"cannot follow {self._what}: {error}")
            else:
                if time.monotonic() - started > SHORT_WATCH:
                    backoff.reset()
                    continue
            await backoff.wait()

    async def _list(self) -> None:
        unseen = set(self._objects)
        async for page in self._api.pages(self._path, self._params):
            version = page["metadata"]["resourceVersion"]
            for obj in page["items"] or []:
                unseen.discard(key_of(obj))
                self._store(obj)
        for key in unseen:
            self._remove(key, self.get(key))
        self._version = version
        self.synced.set()

    async def _watch(self) -> None:
        seconds = round(jitter(WATCH_SECONDS))
        params = {
            **self._params,
            "resourceVersion": self._version or "",
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        events = self._api.watch(self._path, params, seconds + WATCH_GRACE)
        async with contextlib.aclosing(events):
            async for event in events:
                kind, obj = event["type"], event["object"]
                if kind == "ERROR":
                    raise ApiError(self._api.role, obj.get("code", 500), json.dumps(obj).encode())
                self._version = obj["metadata"]["resourceVersion"]
                self._trouble.clear(f"following {self._what} again")
                if kind == "DELETED":
                    self._remove(key_of(obj), self._slim(obj))
                elif kind != "BOOKMARK":
                    self._store(obj)

    def _slim(self, obj: Json) -> Json:
        obj["metadata"].pop("managedFields", None)
        # Listed items lack these two, and an object must read the same however it came.
        obj.pop("apiVersion", None)
        obj.pop("kind", None)
        return self._trim(obj) if self._trim else obj

    def _store(self, obj: Json) -> None:
        key, version = key_of(obj), obj["metadata"]["resourceVersion"]
        if key in self._objects and self._objects[key][0] == version:
            return
        old, new = self.get(key) if self._listeners else None, self._slim(obj)
        self._objects[key] = version, marshal.dumps(new)
        self._announce(key, old, new)

    def _remove(self, key: Key, last: Json | None) -> None:
        if self._objects.pop(key, None):
            self._announce(key, last, None)

    def _announce(self, key: Key, old: Json | None, new: Json | None) -> None:
        for listener in self._listeners:
            try:
                listener(old, new)
            except Exception:  # A restart would meet the same object, and never get past it.
                log.exception("cannot handle a change to %s of %s", key[1], self._what)
