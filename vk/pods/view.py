"""This node's pods and their copies: as last seen, and as they are now."""

import asyncio
import contextlib
from collections.abc import Callable, Hashable
from typing import TypeVar

from vk.kube.api import Api
from vk.kube.cache import Cache, Key, Listener, key_of
from vk.kube.errors import ApiError, KubeError
from vk.kube.queue import WorkQueue
from vk.kube.resources import NODES, PODS, Json, Resource
from vk.kube.status import condition
from vk.names import FINALIZER, Peering
from vk.pods import marks
from vk.pods.references import references

# After this, a provider namespace that cannot be listed no longer holds up the others.
SYNC_PATIENCE = 15.0

K = TypeVar("K", bound=Hashable)


class Copies:
    """This peering's objects of one kind. It has rights by namespace, so each has a cache."""

    def __init__(
        self,
        provider: Api,
        peering: Peering,
        resource: Resource,
        trim: Callable[[Json], Json],
        *,
        fields: str = "",
    ) -> None:
        labels = "" if fields else peering.selector
        self.caches = {
            remote: Cache(provider, resource, remote, labels=labels, fields=fields, trim=trim)
            for remote in peering.namespaces.values()
        }

    def __len__(self) -> int:
        return sum(map(len, self.caches.values()))

    def knows(self, remote: str) -> bool:
        return remote in self.caches and self.caches[remote].synced.is_set()

    def get(self, key: Key) -> Json | None:
        return self.caches[key[0]].get(key) if key[0] in self.caches else None

    def everything(self) -> list[Key]:
        return [key for cache in self.caches.values() for key in list(cache.keys())]

    def listen(self, listener: Listener) -> None:
        for cache in self.caches.values():
            cache.listen(listener)


class View:
    def __init__(
        self, peering: Peering, consumer: Api, provider: Api, node: Callable[[], Json | None]
    ) -> None:
        self.node = node
        self.finalized: set[Key] = set()
        self.peering = peering
        self.consumer = consumer
        self.provider = provider
        self.local = {remote: local for local, remote in peering.namespaces.items()}
        self.leading = False
        self._handed_over_at: int | None = None
        self.bound = f"spec.nodeName={peering.name}"
        self.pods = Cache(consumer, PODS, fields=self.bound)
        self.caches = [self.pods]
        self.copies = self.follow(PODS, _trim_copy)
        self.copies.listen(self._copy_changed)
        self._strangers: dict[str, set[str]] = {remote: set() for remote in self.local}

    def follow(
        self, resource: Resource, trim: Callable[[Json], Json], *, fields: str = ""
    ) -> Copies:
        """Cache this peering's objects in the provider or, given `fields`, all that match."""
        copies = Copies(self.provider, self.peering, resource, trim, fields=fields)
        self.caches += copies.caches.values()
        return copies

    async def take_over(self) -> None:
        """Wait for the caches, and note how far earlier leaders can have come."""
        await self.pods.synced.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SYNC_PATIENCE):
                for cache in self.caches:
                    await cache.synced.wait()
        self._handed_over_at = None
        with contextlib.suppress(KubeError, ValueError):
            # No pod has this name: only the list's version matters.
            query = {"fieldSelector": f"{self.bound},metadata.name=-"}
            listed = await self.consumer.get(PODS.at(), query)
            self._handed_over_at = int(listed["metadata"]["resourceVersion"])
        self.leading = True

    def is_recent(self, pod: Json) -> bool:
        """Whether this state of the pod shows all that earlier leaders did to it."""
        version, since = pod["metadata"]["resourceVersion"], self._handed_over_at
        return since is not None and version.isdecimal() and int(version) > since

    def enqueue(self, queue: WorkQueue[K], key: K) -> None:
        """A standby queues nothing: it looks at everything once it leads."""
        if self.leading:
            queue.add(key)

    def check_vacated(self, remote: str) -> None:
        """Raise Held while pods of the namespace that was mapped there before still run.

        They would get the new namespace's Secrets in place of their own.
        """
        if name := next(iter(self._strangers.get(remote, ())), None):
            raise marks.Held(
                "NameClash",
                f"The provider's namespace {remote} still has pods of another namespace that was "
                f"offloaded to it, such as {name}. Delete them, or offload to another.",
            )

    def _copy_changed(self, old: Json | None, new: Json | None) -> None:
        remote, name = key = key_of(new or old or {})
        if new and FINALIZER in (new["metadata"].get("finalizers") or []):
            self.finalized.add(key)
        else:
            self.finalized.discard(key)
        if new and marks.origin(new)[0] not in ("", self.local[remote]):
            self._strangers[remote].add(name)
        else:
            self._strangers[remote].discard(name)

    def place(self, pod: Json) -> Key | None:
        """Where the pod's copy is or would go. The record outlasts a change of --offload."""
        if record := marks.record_on(pod):
            return record.namespace, record.name
        namespace, name = key_of(pod)
        remote = self.peering.namespaces.get(namespace)
        return (remote, marks.copy_name(remote, name)) if remote else None

    def cached_copy(self, pod: Json) -> Json | None:
        place = self.place(pod)
        copy = self.copies.get(place) if place else None
        return copy if marks.is_copy_of(copy, pod) else None

    async def live_copy(self, pod: Json) -> Json | None:
        place = self.place(pod)
        copy = await self.live_at(place) if place else None
        return copy if copy and self.peering.owns(copy) and marks.is_copy_of(copy, pod) else None

    async def live_at(self, place: Key) -> Json | None:
        """Whichever pod the provider has there."""
        return await _read(self.provider, place)

    async def live_pod(self, key: Key) -> Json | None:
        """The pod of that name, if it is bound to this node."""
        pod = await _read(self.consumer, key, self.bound)
        return pod if pod and pod["spec"].get("nodeName") == self.peering.name else None

    async def has_ready_node(self, live_copy: Json) -> bool:
        if not (name := live_copy["spec"].get("nodeName")):
            return False
        nodes = await self.provider.items(NODES.at(), {"fieldSelector": f"metadata.name={name}"})
        return any(condition(node, "Ready").get("status") == "True" for node in nodes)


async def _read(api: Api, key: Key, *fields: str) -> Json | None:
    """A refused GET proves nothing, and a list may still be allowed.

    The consumer refuses a node's GET of a pod that is gone, and the provider's grants in a
    namespace go with the namespace.
    """
    try:
        return await api.find(PODS.at(*key))
    except ApiError as error:
        if error.status != 403:
            raise
    query = {"fieldSelector": ",".join([*fields, f"metadata.name={key[1]}"])}
    listed = await api.get(PODS.at(key[0]), query)
    return next((pod for pod in listed["items"] or [] if key_of(pod) == key), None)


def _trim_copy(copy: Json) -> Json:
    spec = copy["spec"]
    copy["uses"] = sorted({(reference.kind, reference.name) for reference in references(spec)})
    copy["spec"] = {
        "schedulingGates": spec.get("schedulingGates"),
        "ephemeralContainers": [{"name": c["name"]} for c in spec.get("ephemeralContainers") or []],
    }
    return copy
