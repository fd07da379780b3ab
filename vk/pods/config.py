"""Copies of the ConfigMaps and Secrets that offloaded pods use.

A node may read them by name only, so they are polled.
"""

import time
from collections import Counter
from dataclasses import dataclass, field

from vk.kube.backoff import jitter
from vk.kube.cache import Key, key_of
from vk.kube.errors import ApiError
from vk.kube.queue import WorkQueue
from vk.kube.resources import CONFIG_MAPS, PODS, SECRETS, Json
from vk.kube.status import finished
from vk.pods import marks
from vk.pods.carry import Carrier
from vk.pods.marks import Held
from vk.pods.references import CONFIG_MAP, ROOT_CA, SECRET, TOKEN_PREFIX, references, remote_name
from vk.pods.translate import check
from vk.pods.view import View

WORKERS = 4
SHORTEST_POLL = 10.0
LONGEST_POLL = 50.0  # Changes must arrive within a minute.
POLLS_PER_SECOND = 20  # Between those two, the interval grows with the number of objects.
LINGER = 3.0  # A rollout's next pod often wants what its last one left.

_RESOURCES = {CONFIG_MAP: CONFIG_MAPS, SECRET: SECRETS}
# Any other type, a service account's token above all, would set the provider's controllers off.
_PULL_TYPES = ("kubernetes.io/dockerconfigjson", "kubernetes.io/dockercfg")
_KEPT_TYPES = (*_PULL_TYPES, *(f"kubernetes.io/{t}" for t in ("tls", "basic-auth", "ssh-auth")))

Item = tuple[str, str, str]  # Kind, and the namespace and name in the provider.


@dataclass
class _Source:
    name: str  # On the consumer.
    pods: int = 0
    unfinished: int = 0
    read_at: float = field(default=float("-inf"))
    exists: bool = False


def content(obj: Json) -> Json:
    """What is copied. Labels and annotations are not, as the provider's operators obey them."""
    body: Json = {key: obj[key] for key in ("data", "binaryData") if key in obj}
    if "type" in obj:
        body["type"] = obj["type"] if obj["type"] in _KEPT_TYPES else "Opaque"
    return body


class Config:
    def __init__(self, view: View, secrets: Carrier) -> None:
        self._view = view
        self._carriers = {CONFIG_MAP: Carrier(view, CONFIG_MAPS, content), SECRET: secrets}
        self._queue: WorkQueue[Item] = WorkQueue("config")
        self._sources: dict[Item, _Source] = {}
        self._wanted_by: dict[Key, tuple[dict[Item, str], bool]] = {}
        self._mounted: Counter[Item] = Counter()  # By copies, which can outlive their pods.
        self._mounted_by: dict[Key, list[Item]] = {}
        self._unused_since: dict[Item, float] = {}
        view.pods.listen(self._pod_changed)
        view.copies.listen(self._copy_changed)
        self._carriers[CONFIG_MAP].copies.listen(lambda *both: self._changed(CONFIG_MAP, *both))
        secrets.copies.listen(lambda *both: self._changed(SECRET, *both))

    async def run(self) -> None:
        self._unused_since.clear()
        for item in self._sources:
            self._queue.add(item)
        for kind, carrier in self._carriers.items():
            for remote, name in carrier.copies.everything():
                if not name.startswith(TOKEN_PREFIX):
                    self._queue.add((kind, remote, name))
        await self._queue.run(self._reconcile, WORKERS)

    async def provide(self, pod: Json, spec: Json) -> None:
        """Copy what `spec` names, as it is now. Raises Held."""
        remote, asked = (
            self._view.peering.namespaces[pod["metadata"]["namespace"]],
            time.monotonic(),
        )
        for reference in references(spec):
            item = reference.kind, remote, remote_name(reference.kind, reference.name)
            source = self._sources.get(item) or _Source(reference.name)
            # Every pod names the CA, which hardly ever changes.
            fresh = asked - (SHORTEST_POLL if source.name == ROOT_CA and source.exists else 0)
            await self._copy(item, source, fresh)
            if source.exists:
                continue
            if not reference.optional:
                raise Held(
                    "MissingConfig",
                    f'{reference.kind} "{reference.name}" not found. The pod waits for it.',
                )
            # Or the pod would get a stranger's object of that name.
            await self._carriers[reference.kind].find(item[1:])

    async def _copy(self, item: Item, source: _Source, fresh: float) -> None:
        """Bring the copy up to date, unless that was done since `fresh`."""
        kind, key = item[0], item[1:]
        carrier, local = self._carriers[kind], self._view.local[key[0]]
        async with carrier.lock(key):
            if source.read_at >= fresh and source.exists == bool(carrier.known(key)):
                return
            started = time.monotonic()
            obj = await self._view.consumer.find(_RESOURCES[kind].at(local, source.name))
            if obj is None:
                await carrier.remove(key)
            elif not carrier.holds(key, body := content(obj)):
                await carrier.put(key, body, marks.origin_marks(obj))
            source.read_at, source.exists = started, obj is not None

    async def _reconcile(self, item: Item) -> None:
        source = self._sources.get(item)
        if not source:
            await self._collect(item)
            return
        self._unused_since.pop(item, None)
        if not source.unfinished:
            return
        interval = min(max(len(self._sources) / POLLS_PER_SECOND, SHORTEST_POLL), LONGEST_POLL)
        self._queue.add_after(item, jitter(interval))
        try:
            await self._copy(item, source, time.monotonic() - SHORTEST_POLL / 2)
        except Held:
            pass  # The pod that is held says so.
        except ApiError as error:
            # The Node authorizer lags behind a pod that was just bound or deleted.
            if (error.role, error.status) != ("consumer", 403):
                raise

    async def _collect(self, item: Item) -> None:
        kind, key = item[0], item[1:]
        carrier = self._carriers[kind]
        copy = carrier.known(key)
        if not copy or self._mounted[item]:
            self._unused_since.pop(item, None)
            return
        since = self._unused_since.setdefault(item, time.monotonic())
        if time.monotonic() - since < LINGER or not self._view.copies.knows(key[0]):
            self._queue.add_after(item, LINGER)
        elif await self._still_used(kind, marks.origin(copy)):
            self._queue.add_after(item, LONGEST_POLL)
        else:
            async with carrier.lock(key):
                if item not in self._sources:
                    await carrier.remove(key)
            self._unused_since.pop(item, None)

    async def _still_used(self, kind: str, origin: Key) -> bool:
        """Ask the consumer. It refuses a node whatever none of the node's pods names."""
        consumer, (namespace, name) = self._view.consumer, origin
        if not namespace or not name:
            return True  # vk did not write it.
        try:
            await consumer.find(_RESOURCES[kind].at(namespace, name))
        except ApiError as error:
            if error.status == 403:
                return False
            raise
        async for page in consumer.pages(PODS.at(namespace), {"fieldSelector": self._view.bound}):
            for pod in page["items"] or []:
                if (kind, name) in ((r.kind, r.name) for r in references(pod["spec"])):
                    return True
        return False

    def _wants(self, pod: Json) -> dict[Item, str]:
        try:
            check(pod, self._view.peering)
        except Held:
            return {}  # Its Secrets have no business in the provider.
        remote = self._view.peering.namespaces[pod["metadata"]["namespace"]]
        return {
            (r.kind, remote, remote_name(r.kind, r.name)): r.name for r in references(pod["spec"])
        }

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        key = key_of(new or old or {})
        if old and new and old["spec"] == new["spec"] and finished(old) == finished(new):
            return
        before, was_unfinished = self._wanted_by.pop(key, ({}, False))
        if new:
            wants, unfinished = self._wanted_by[key] = self._wants(new), not finished(new)
            for item, name in wants.items():
                source = self._sources.setdefault(item, _Source(name))
                source.pods += 1
                source.unfinished += unfinished
                if unfinished and source.unfinished == 1:
                    self._view.enqueue(self._queue, item)
        for item in before:
            source = self._sources[item]
            source.pods -= 1
            source.unfinished -= was_unfinished
            if not source.pods:
                del self._sources[item]
                self._view.enqueue(self._queue, item)

    def _copy_changed(self, old: Json | None, new: Json | None) -> None:
        key = key_of(new or old or {})
        before = self._mounted_by.pop(key, [])
        if new:
            uses = [use for use in new["uses"] if not use[1].startswith(TOKEN_PREFIX)]
            self._mounted_by[key] = [(kind, key[0], name) for kind, name in uses]
            self._mounted.update(self._mounted_by[key])
        for item in before:
            self._mounted[item] -= 1
            if not self._mounted[item]:
                del self._mounted[item]
                self._view.enqueue(self._queue, item)

    def _changed(self, kind: str, old: Json | None, new: Json | None) -> None:
        remote, name = key_of(new or old or {})
        if not name.startswith(TOKEN_PREFIX):
            self._view.enqueue(self._queue, (kind, remote, name))
