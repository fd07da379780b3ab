"""Copies of the ConfigMaps and Secrets that offloaded pods use.

A node may read them by name only, so they are polled. A copy has its original's name or, where
the provider has an object of that name, an alias.
"""

import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from vk.copies import marks
from vk.copies.eligibility import may_be_copied
from vk.copies.marks import Held
from vk.copies.references import (
    CONFIG_MAP,
    POLICIES_PREFIX,
    ROOT_CA,
    SECRET,
    TOKEN_PREFIX,
    alias,
    blocks_all_containers,
    is_object_name,
    needed,
    references,
    remote_name,
)
from vk.kube.backoff import jitter
from vk.kube.cache import Key, key_of
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError
from vk.kube.resources import CONFIG_MAPS, PODS, SECRETS, Json
from vk.kube.status import finished
from vk.reflect import environment
from vk.reflect.kind import Context, Kind
from vk.reflect.store import REPAIR_DELAY, CopyStore

WORKERS = 4
SHORTEST_POLL = 10.0
LONGEST_POLL = 50.0  # Changes must arrive within a minute.
POLLS_PER_SECOND = 20  # Between those two, the interval grows with the number of objects.
MAX_REPAIRS = 3  # Of one copy. Then vk leaves the name to whoever changes it, and uses an alias.
LINGER = 3.0  # An unused copy stays this long, as a rollout's next pod often needs it too.

_RESOURCES = {CONFIG_MAP: CONFIG_MAPS, SECRET: SECRETS}
# Other types become Opaque, or the provider's controllers would act on them, as on a token's.
_PULL_TYPES = ("kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg")
_KEPT_TYPES = (*_PULL_TYPES, *(f"kubernetes.io/{t}" for t in ("tls", "basic-auth", "ssh-auth")))

Item = tuple[str, str, str]  # The namespace and name in the provider, and the kind.


@dataclass(eq=False)
class _Source:
    """A ConfigMap or Secret of the consumer's that pods name, and what vk last read of it."""

    remote: str
    name: str
    kind: str
    pods: int = 0
    unfinished: int = 0
    aliased: bool = False  # The provider has an object of its name, or keeps writing to it.
    repairs: int = 0
    read_at: float = float("-inf")
    version: tuple[str, str] | None = None  # Its UID and resourceVersion; None if it is missing.
    digest: str | None = None
    api_keys: frozenset[str] = frozenset()  # Its keys that could set a KUBERNETES_* variable.

    def __post_init__(self) -> None:
        self.plain: Item = self.remote, remote_name(self.kind, self.name), self.kind
        self.alias: Item = self.remote, alias(self.name), self.kind


class _Wants(NamedTuple):
    """What one pod counts for."""

    remote: str | None = None
    sources: Sequence[_Source] = ()
    unfinished: bool = False


def content(obj: Json) -> Json:
    """Return the fields of a ConfigMap or Secret that are copied.

    Labels and annotations are left out, as the provider's operators would obey them.
    """
    body: Json = {key: obj[key] for key in ("data", "binaryData") if key in obj}
    if "type" in obj:
        body["type"] = obj["type"] if obj["type"] in _KEPT_TYPES else "Opaque"
    return body


class Config(Kind):
    """Copies, polls and deletes ConfigMaps and Secrets. The controller's keys are `Item`s."""

    resources = (CONFIG_MAPS, SECRETS)
    disposable = True

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        view = self.view
        self._stores = {kind: CopyStore(view, each, content) for kind, each in _RESOURCES.items()}
        context.stores.update({each: self._stores[kind] for kind, each in _RESOURCES.items()})
        self._sources: dict[Item, _Source] = {}  # Under both names that a copy may have.
        self._wanted_by: dict[Key, _Wants] = {}
        self._mounted: Counter[Item] = Counter()  # By copies, which can outlive their pods.
        self._mounted_by: dict[Key, list[Item]] = {}
        self._unused_since: dict[Item, float] = {}
        self.controller = Controller("config", self._reconcile, self._all_keys, view, WORKERS)
        self.controller.watch(view.pods, self._pod_changed)
        self.controller.watch(view.copies, self._copy_changed)
        for kind, store in self._stores.items():
            self.controller.watch(store.copies, partial(_items_for, kind), REPAIR_DELAY)

    async def run(self) -> None:
        """Forget since when each copy has been unused, and run the controller until cancelled."""
        self._unused_since.clear()
        await super().run()

    def _all_keys(self) -> Keys:
        """Yield the items for each object that a pod names, and for each copy in the provider."""
        yield from (source.plain for source in self._sources.values())
        for kind, store in self._stores.items():
            for key in store.copies.everything():
                yield from _items_for(kind, key)

    async def provide(self, pod: Json, copy: Json) -> None:
        """Copy the pod's ConfigMaps and Secrets as they are now, and point `copy` at the copies.

        Raises Held if a required object is missing or cannot be copied.
        """
        remote, asked = copy["metadata"]["namespace"], time.monotonic()
        sources: dict[Item, _Source] = {}
        missing = []
        for reference in needed(pod["spec"]):
            source = self._source(remote, reference.name, reference.kind)
            if (source := sources.setdefault(source.plain, source)).read_at < asked:
                # Every pod names the CA, which hardly ever changes.
                patience = SHORTEST_POLL if source.name == ROOT_CA and source.version else 0
                await self._sync(source, asked - patience)
            if not source.version and not reference.optional:
                missing.append(reference)
                if blocks_all_containers(pod["spec"], missing):
                    raise Held(
                        "MissingConfig",
                        f'{reference.kind} "{reference.name}" not found. The pod waits for it.',
                    )
        for source in sources.values():
            if not source.version:
                await self._alias_if_name_is_taken(source)
            elif not self._stores[source.kind].known(self._chosen(source)[:2]):
                await self._sync(source, asked)  # It has only just been given its alias.
        api_keys = {}
        for reference in references(copy["spec"]):
            if used := sources.get((remote, reference.name, reference.kind)):
                reference.holder[reference.field] = self._chosen(used)[1]
                api_keys[reference.kind, reference.name] = used.api_keys
        environment.drop_overridden_by_env_from(pod["spec"], copy["spec"], api_keys)

    def _source(self, remote: str, name: str, kind: str) -> _Source:
        """Return the tracked _Source of a ConfigMap or Secret, or else a new, untracked one."""
        known = self._sources.get((remote, remote_name(kind, name), kind))
        return known or _Source(remote, name, kind)

    def _exists_or_is_mounted(self, item: Item) -> bool:
        return bool(self._mounted[item] or self._stores[item[2]].known(item[:2]))

    def _chosen(self, source: _Source) -> Item:
        """Return the copy that new pods get: the alias once one is needed, else the plain name."""
        aliased = source.aliased or self._exists_or_is_mounted(source.alias)
        return source.alias if aliased else source.plain

    def _copies_of(self, source: _Source) -> list[Item]:
        """Return the copies to keep up to date: the chosen one, and any that older pods use."""
        used = filter(self._exists_or_is_mounted, (source.plain, source.alias))
        return list(dict.fromkeys([*used, self._chosen(source)]))

    async def _alias_if_name_is_taken(self, source: _Source) -> None:
        """Give a missing object an alias, if a pod would otherwise get the provider's own."""
        while True:
            item = self._chosen(source)
            try:
                await self._stores[source.kind].find(item[:2])
            except Held:
                if item == source.alias:
                    raise
                source.aliased = True
            else:
                return

    async def _sync(self, source: _Source, fresh: float) -> None:
        """Bring the source's copies up to date, unless they match a read made since `fresh`."""
        if not is_object_name(source.name) or source.remote not in self.view.local:
            return
        consumer, store = self.view.consumer, self._stores[source.kind]
        path = _RESOURCES[source.kind].at(self.view.local[source.remote], source.name)
        async with store.lock(source.plain[:2]):
            started = time.monotonic()
            if all(store.digest(each[:2]) == source.digest for each in self._copies_of(source)):
                if source.read_at >= fresh:
                    return
                # A body may have 1 MB, and its version says whether it has changed.
                if source.version and source.version == _version(await consumer.metadata(path)):
                    source.read_at = started
                    return
            obj = await consumer.find(path)
            self.view.check_vacated(source.remote)
            digest = marks.digest(content(obj)) if obj else None
            for item in self._copies_of(source):
                if obj is None:
                    await store.remove(item[:2])
                elif (stored := store.digest(item[:2])) != digest:
                    if stored and digest == source.digest:
                        source.repairs += 1
                        source.aliased |= source.repairs >= MAX_REPAIRS
                    await self._put(source, item, obj)
            source.read_at, source.version, source.digest = started, _version(obj), digest
            source.api_keys = environment.api_keys((obj or {}).get("data") or {})

    async def _put(self, source: _Source, item: Item, obj: Json) -> None:
        """Write one copy of `obj`. If the provider has an object of that name, write the alias."""
        store = self._stores[source.kind]
        try:
            await store.put(item[:2], content(obj), marks.origin_marks(obj))
        except Held as why:
            if why.reason != "NameClash" or item == source.alias:
                raise
            if store.digest(source.alias[:2]) != marks.digest(content(obj)):
                await self._put(source, source.alias, obj)
            source.aliased = True

    async def _reconcile(self, item: Item) -> None:
        """Poll an object that an unfinished pod names, or clean up a copy that no pod names."""
        source = self._sources.get(item)
        if not source:
            await self._collect(item)
            return
        self._unused_since.pop(item, None)
        if not source.unfinished:
            return
        objects = len(self._sources) / 2  # Each is there under two names.
        interval = min(max(objects / POLLS_PER_SECOND, SHORTEST_POLL), LONGEST_POLL)
        self.controller.add(source.plain, jitter(interval))
        # A labelled namespace may have lost its label, or have been made again, and its held pods'
        # Secrets must not go there. So only `provide` makes the first copy.
        is_labelled = self.view.local.get(source.remote) not in self.view.live.named
        is_mounted = self._mounted[source.plain] or self._mounted[source.alias]
        if is_labelled and self.view.live.options.dynamic_namespaces and not is_mounted:
            return
        try:
            await self.view.watches.ready(source.remote)
            await self._sync(source, time.monotonic() - SHORTEST_POLL / 2)
        except Held:
            pass  # The pod that is held says so.
        except ApiError as error:
            # The Node authorizer lags behind a pod that was just bound or deleted.
            if (error.role, error.status) != ("consumer", 403):
                raise

    async def _collect(self, item: Item) -> None:
        """Delete a copy that has been unused for LINGER seconds, once the consumer agrees."""
        key, kind = item[:2], item[2]
        store = self._stores[kind]
        copy = store.known(key)
        if not copy or self._mounted[item]:
            self._unused_since.pop(item, None)
            return
        since = self._unused_since.setdefault(item, time.monotonic())
        if time.monotonic() - since < LINGER or not self.view.copies.covers(key[0]):
            self.controller.add(item, LINGER)
        elif await self._still_used(kind, marks.origin(copy), key[0]):
            self.controller.add(item, LONGEST_POLL)
        else:
            async with store.lock(key):
                if item not in self._sources:
                    await store.remove(key)
            self._unused_since.pop(item, None)

    async def _still_used(self, kind: str, origin: Key, remote: str) -> bool:
        """Ask the consumer whether any pod that runs in `remote` names the object.

        The consumer answers 403 to a node that reads an object which none of its pods names.
        """
        consumer, (namespace, name) = self.view.consumer, origin
        if not namespace or not name:
            return True  # vk did not write it.
        try:
            await consumer.metadata(_RESOURCES[kind].at(namespace, name))
        except ApiError as error:
            if error.status == 403:
                return False
            raise
        async for page in consumer.pages(PODS.at(namespace), {"fieldSelector": self.view.bound}):
            for pod in page["items"] or []:
                named = ((each.kind, each.name) for each in needed(pod["spec"]))
                if (kind, name) in named and (self.view.place(pod) or ("",))[0] == remote:
                    return True
        return False

    def _remote_of(self, pod: Json) -> str | None:
        """Return the provider's namespace for the pod's ConfigMaps and Secrets, if it has one."""
        place = self.view.place(pod)
        return place[0] if place and self.view.local.get(place[0]) == key_of(pod)[0] else None

    def _sources_of(self, pod: Json, remote: str) -> list[_Source]:
        """Return the ConfigMaps and Secrets to copy for the pod."""
        # A pod is placed in a former namespace only if it has a copy there.
        if remote in self.view.mapped and not may_be_copied(pod, self.view.peering):
            return []  # The pod will not run in the provider, so its Secrets must not go there.
        names = {(reference.name, reference.kind) for reference in needed(pod["spec"])}
        return [self._source(remote, *each) for each in sorted(names)]

    def _pod_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Count the pods that name each object, and yield those newly needed or now unused."""
        before = self._wanted_by.get(key, _Wants())
        remote, unfinished = (self._remote_of(new), not finished(new)) if new else (None, False)
        same = old and new and not marks.replaced(old, new) and old["spec"] == new["spec"]
        if same and (remote, unfinished) == (before.remote, before.unfinished):
            return
        self._wanted_by.pop(key, None)
        if new and remote:
            self._wanted_by[key] = _Wants(remote, self._sources_of(new, remote), unfinished)
            for source in self._wanted_by[key].sources:
                self._sources[source.plain] = self._sources[source.alias] = source
                source.pods += 1
                source.unfinished += unfinished
                if unfinished and source.unfinished == 1:
                    yield source.plain
        for source in before.sources:
            source.pods -= 1
            source.unfinished -= before.unfinished
            for item in {source.plain, source.alias} if not source.pods else ():
                del self._sources[item]
                yield item

    def _copy_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Count the pod copies that mount each object, and yield those no longer mounted."""
        if old and new and old["uses"] == new["uses"]:
            return
        before = self._mounted_by.pop(key, [])
        if new:
            uses = [use for use in new["uses"] if not use[1].startswith(TOKEN_PREFIX)]
            self._mounted_by[key] = [(key[0], name, kind) for kind, name in uses]
            self._mounted.update(self._mounted_by[key])
        for item in before:
            self._mounted[item] -= 1
            if not self._mounted[item]:
                del self._mounted[item]
                yield item


def _items_for(kind: str, key: Key, *_: Json | None) -> Keys:
    """Yield the item for a copied ConfigMap or Secret, unless another kind looks after it."""
    if not key[1].startswith((TOKEN_PREFIX, POLICIES_PREFIX)):
        yield *key, kind


def _version(obj: Json | None) -> tuple[str, str] | None:
    """Return the object's UID and resourceVersion, or None if there is no object."""
    return (obj["metadata"]["uid"], obj["metadata"]["resourceVersion"]) if obj else None
