"""A local copy of some objects, kept current by list and watch.

After a restore of etcd, a watch from a version of the old history gives no error. It is silent
until the new history reaches that number, and then skips all that came before. No request tells the
two histories apart. But a restore stops the API servers, and so ends every watch. A watch is
therefore resumed only if the last one ran its full time and the next one opens at once. After any
other break the cache lists again, and its listeners hear only of objects that differ.
"""

import asyncio
import contextlib
import json
import logging
import marshal
import time
from collections.abc import Callable, Iterable, Iterator

from prometheus_client import Gauge

from vk.errors import PeeringRole
from vk.kube.api import OPENED, Api
from vk.kube.backoff import Backoff, at_least, jitter
from vk.kube.errors import ApiError, IncompleteList, KubeError, Unreachable
from vk.kube.resources import Json, Resource
from vk.logs import FaultLog

log = logging.getLogger(__name__)

WATCH_SECONDS = 120  # Bounds how long a frozen server can hold a watch that nothing else notices.
MIN_WATCH_SECONDS = 20
WATCH_GRACE = 10.0
SHORT_WATCH = 1.0  # A watch that ends sooner counts as failed, so that retries back off.
MAX_GAP = 5.0  # Between two watches. No cluster is restored and started again this quickly.
STALE_AFTER = 20.0  # Longer than an API server takes to restart.
FORBIDDEN_RETRY = 10.0  # The longest wait between tries after a 403.
OPTIONAL_RETRY = 120.0  # The same for an optional cache, whose right may never be granted.

STALE = Gauge("vk_stale_caches", "Caches that are not following their cluster.", ["cluster"])

Key = tuple[str, str]  # Namespace ("" for none) and name.
Listener = Callable[[Json | None, Json | None], None]

_running: set["Cache"] = set()


def key_of(obj: Json) -> Key:
    """Return the object's (namespace, name). The namespace is "" if it is cluster-scoped."""
    return obj["metadata"].get("namespace", ""), obj["metadata"]["name"]


def next_watch_timeout(seconds: float, lasted: float, *, cut: bool) -> float:
    """Return the timeout for the next watch, after one whose timeout was `seconds`.

    `cut` means that the last watch ended early. Each cut costs a new list, so the timeout drops
    below that of a load balancer that cuts watches.
    """
    if cut and lasted > MIN_WATCH_SECONDS:
        return max(MIN_WATCH_SECONDS, min(seconds, lasted * 0.8))
    return min(seconds + 1, WATCH_SECONDS)


def stale(role: PeeringRole | None = None) -> list[str]:
    """Describe each running cache that is stale, in words such as "the provider's pods in x"."""
    caches = [cache for cache in list(_running) if role in (None, cache.role)]
    return sorted({str(cache) for cache in caches if cache.stale})


class Cache:
    """The objects of one kind, as last seen by list and watch.

    The cache may lag, so ask the server before acting on an object's absence.
    Objects are stored packed, at a fifth of the memory, so each read returns a private copy.
    `trim` picks what to keep of an object, and must keep the name, namespace and resourceVersion.
    With `managed_fields`, `trim` is given those too, and must drop them.
    An object that cannot be read keeps its last readable state, if it had one.
    An `optional` cache is one that vk may have no right to: being forbidden is no fault.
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
        optional: bool = False,
        managed_fields: bool = False,
    ) -> None:
        self.synced = asyncio.Event()  # Set once the first list is complete.
        self.answered = asyncio.Event()  # Set once a list is complete, or has been forbidden.
        # Goes up as each list begins to replace the contents. Versions from before and after
        # cannot be compared, as the cluster may have been restored in between.
        self.lists = 0
        self.forbidden = False  # Whether the last answer was a 403.
        self.unreadable: set[Key] = set()  # Each has been logged. Its namespace may be unknown.
        self.role = api.role
        self._api = api
        self._resource = resource
        self._namespace = namespace or ""
        self._path = resource.at(namespace)
        self._what = f"the {api.role}'s {resource.plural}" + (f" in {namespace}" * bool(namespace))
        selectors = {"labelSelector": labels, "fieldSelector": fields}
        self._params = {key: value for key, value in selectors.items() if value}
        self._trim = trim
        self._objects: dict[Key, tuple[str, bytes]] = {}
        self._listeners: list[Listener] = []
        self._optional = optional
        self._managed_fields = managed_fields
        self._retry = asyncio.Event()
        self._version = ""
        self._must_list = True
        self._restored = False  # A list is under way whose resourceVersion went backwards.
        self._watching = False
        self._current_at = 0.0  # When the cache was last known to be complete.
        self._latency = 0.0  # Of the last list. A slow server opens watches slowly too.
        self._watch_seconds: float = WATCH_SECONDS
        self._faults = FaultLog(log)

    def __str__(self) -> str:
        return self._what

    @property
    def stale(self) -> bool:
        """Whether the contents are out of date: long unwatched, or from before an etcd restore."""
        if self._watching or (self._optional and self.forbidden):
            return False
        return self._restored or time.monotonic() - self._current_at > STALE_AFTER

    def __len__(self) -> int:
        return len(self._objects)

    def __contains__(self, key: Key) -> bool:
        return key in self._objects

    def keys(self) -> list[Key]:
        return list(self._objects)

    def get(self, key: Key) -> Json | None:
        """Return a fresh copy of the cached object, which the caller may edit, or None."""
        stored = self._objects.get(key)
        return marshal.loads(stored[1]) if stored else None

    def values(self) -> Iterator[Json]:
        """Iterate over fresh copies of the objects that are cached at the time of the call."""
        return (marshal.loads(packed) for _, packed in list(self._objects.values()))

    def listen(self, listener: Listener) -> None:
        """Call `listener(old, new)` after each change. None stands for absent.

        When a deletion is watched, `old` is the object's final state. After a relist, `old`
        and `new` may be different objects of one name.
        """
        self._listeners.append(listener)

    def replay(self, keys: Iterable[Key]) -> None:
        """Announce these objects as changed, because something that they depend on has."""
        for key in keys:
            if obj := self.get(key):
                self._notify(key, obj, obj)

    def clear(self) -> None:
        """Empty a cache that has stopped, and announce each object as gone."""
        for key in self.keys():
            self._remove(key, None)

    def retry_if_forbidden(self) -> None:
        """List again at once if the last answer was a 403. `answered` is clear until the next."""
        if self.forbidden:
            self._must_list = True
            self.answered.clear()
            self._retry.set()

    async def count_live(self) -> int:
        """Ask the server how many objects the cache would hold. The cache need not be running."""
        return len(await self._api.items(self._path, self._params))

    async def run(self, may_watch: asyncio.Event | None = None) -> None:
        """List and watch until cancelled. With `may_watch`, the first watch waits for that."""
        role = self.role
        STALE.labels(role).set_function(lambda: len(stale(role)))
        self._must_list, self._current_at = True, time.monotonic()
        _running.add(self)
        try:
            await self._list_and_watch(may_watch)
        finally:
            _running.discard(self)

    async def _list_and_watch(self, may_watch: asyncio.Event | None) -> None:
        backoff = Backoff()
        refusals = Backoff(longest=OPTIONAL_RETRY if self._optional else FORBIDDEN_RETRY)
        while True:
            wait = 0.0
            self._retry.clear()
            try:
                if self._must_list:
                    await self._list()
                if may_watch:
                    await may_watch.wait()
                if await self._watch() > SHORT_WATCH:
                    backoff.reset()
                    refusals.reset()
                    if not self._must_list:
                        continue
            except Unreachable as error:
                log.debug("cannot follow %s: %s", self._what, error)  # Lease and probe report it.
            except ApiError as error:
                self._handle_api_error(error)
                wait = refusals.next() if error.status == 403 else at_least(error.retry_after)
            except KubeError as error:
                self._faults.report(f"cannot follow {self._what}: {error}", error.code)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(max(wait, backoff.next())):
                    await self._retry.wait()

    def _handle_api_error(self, error: ApiError) -> None:
        """Ask for a relist after a bad resourceVersion, or else log. A 403 sets `forbidden`."""
        if error.status == 410 or "resource version" in error.message.lower():
            self._must_list = True  # The cache's resourceVersion is too old or too new.
        elif error.status != 403 or not self._optional:
            self._faults.report(f"cannot follow {self._what}: {error}", error.code)
        elif not self.forbidden:
            log.info("doing without a watch of %s: %s", self._what, error)
        if error.status == 403:
            self.forbidden = True
            self.answered.set()

    async def _list(self) -> None:
        """List the objects, store each, remove those that are gone, and mark the cache synced."""
        unseen, version = {*self._objects, *self.unreadable}, None
        asked = time.monotonic()
        try:
            async for page in self._api.pages(self._path, self._params, self._managed_fields):
                if version is None:
                    version = page["metadata"]["resourceVersion"]
                    self._latency = time.monotonic() - asked
                    self._begin_list(version)
                unseen.difference_update(map(self._store, page["items"] or []))
                del page  # Otherwise it stays in memory while the next page is awaited.
        except IncompleteList as error:
            for name in error.names:
                self._cannot_read((self._namespace, name), "it does not arrive as valid JSON")
            namesakes = [key for key in unseen if key[1] in error.names]
            unseen -= {key for key in namesakes if await self._exists(key)}
        for key in unseen:
            self._remove(key, None)
        self._must_list = self._restored = False
        self._current_at = time.monotonic()
        self.synced.set()
        self.answered.set()

    async def _exists(self, key: Key) -> bool:
        """Ask the server whether the cache should hold `key`, even if it cannot be read.

        A list names an unreadable object without its namespace, so a namesake may be gone.
        """
        fields = filter(None, [self._params.get("fieldSelector"), f"metadata.name={key[1]}"])
        params = self._params | {"fieldSelector": ",".join(fields)}
        try:
            return bool(await self._api.items(self._resource.at(key[0] or None), params))
        except IncompleteList:
            return True

    def _begin_list(self, version: str) -> None:
        """Take a new list's resourceVersion, and notice an etcd restore if it has gone back."""
        if (version + self._version).isdecimal() and int(version or 0) < int(self._version or 0):
            log.info("%s went back to an older version, as after a restore", self._what)
            self._restored = True
        if self.forbidden and self._optional:
            self._current_at = time.monotonic()
        self.forbidden = False
        self.lists += 1
        self._version = version

    async def _watch(self) -> float:
        """Run one watch to its end, and return how many seconds it lasted."""
        seconds = round(jitter(self._watch_seconds))
        params = {
            **self._params,
            "resourceVersion": self._version,
            "allowWatchBookmarks": "true",
            "timeoutSeconds": str(seconds),
        }
        asked = opened = time.monotonic()
        events = self._api.watch(self._path, params, seconds + WATCH_GRACE, self._managed_fields)
        try:
            async with contextlib.aclosing(events):
                async for event in events:
                    if event["type"] != OPENED:
                        self._apply(event["type"], event["object"])
                        del event  # Otherwise each idle watch would keep its last object.
                        continue
                    opened, self.forbidden = time.monotonic(), False
                    self._must_list = True  # Unless this watch runs its full time.
                    if opened - self._current_at > MAX_GAP + min(self._latency, MAX_GAP):
                        return 0.0  # The gap was long enough for a restore.
                    self._watching = True
            if time.monotonic() - asked > seconds - SHORT_WATCH:
                self._must_list = False
                self._faults.clear(f"following {self._what} again")
        finally:
            lasted = time.monotonic() - opened
            if self._watching:
                self._watching = False
                self._current_at = opened + min(lasted, seconds)
                self._watch_seconds = next_watch_timeout(
                    self._watch_seconds, lasted, cut=self._must_list
                )
        return lasted

    def _apply(self, kind: str, obj: Json) -> None:
        """Apply one watch event to the cache. Raises ApiError for an ERROR event."""
        if kind == "ERROR":
            raise ApiError(self.role, obj.get("code", 500), json.dumps(obj).encode())
        self._version = obj["metadata"]["resourceVersion"]
        self._faults.clear(f"following {self._what} again")
        if kind == "DELETED":
            key, last = key_of(obj), None
            with contextlib.suppress(Exception):  # Fall back on its last readable state.
                last = self._trimmed(obj)
            self._remove(key, last)
        elif kind != "BOOKMARK":
            self._store(obj)

    def _trimmed(self, obj: Json) -> Json:
        """Strip apiVersion and kind from the object, and return what `trim` keeps of the rest."""
        # Items of a list lack these two fields, and must compare equal to those from a watch.
        obj.pop("apiVersion", None)
        obj.pop("kind", None)
        return self._trim(obj) if self._trim else obj

    def _store(self, obj: Json) -> Key:
        """Cache the trimmed object, call the listeners if it has changed, and return its key."""
        key, version = key_of(obj), obj["metadata"]["resourceVersion"]
        try:
            new = self._trimmed(obj)
            packed = marshal.dumps(new)
        except Exception as error:  # Only its type is logged: its text could quote a Secret.
            self._cannot_read(key, type(error).__name__)
            return key
        self.unreadable.discard(key)
        same_version = key in self._objects and self._objects[key][0] == version
        old = self.get(key) if self._listeners or same_version else None
        # After a restore, one version can stand for two different states.
        if not same_version or old != new:
            self._objects[key] = version, packed
            self._notify(key, old, new)
        return key

    def _cannot_read(self, key: Key, cause: str) -> None:
        if key not in self.unreadable:
            self.unreadable.add(key)
            name = "/".join(filter(None, key))
            log.warning("cannot read %s among %s (%s); going on with the rest", name, self, cause)

    def _remove(self, key: Key, last: Json | None) -> None:
        self.unreadable.discard(key)
        if stored := self._objects.pop(key, None):
            self._notify(key, last or marshal.loads(stored[1]), None)

    def _notify(self, key: Key, old: Json | None, new: Json | None) -> None:
        """Call each listener with the change. A listener's error is logged, not raised."""
        for listener in self._listeners:
            try:
                listener(old, new)
            except Exception:  # A restart would meet the same object, and never get past it.
                log.exception("cannot handle a change to %s of %s", key[1], self._what)
