"""Reads this node's pods and their copies in the provider, from caches or from the clusters."""

import asyncio
import contextlib
from collections.abc import Callable

from vk.copies import marks
from vk.copies.placeholders import is_placeholder
from vk.copies.references import SECRET, references, token_secret
from vk.copies.watches import Watches
from vk.kube.api import Api
from vk.kube.cache import Cache, Key, Listener, key_of
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import NODES, PODS, Json
from vk.kube.status import condition
from vk.peering.names import NODE_LABELS_ANNOTATION, UNPEERING_ANNOTATION, Peering

# After this, a provider that cannot be listed no longer holds up the pods.
SYNC_TIMEOUT = 15.0
MAX_DIGITS = 9  # Of a grace period. `int` raises on a very long number.


class PodCopies:
    """Caches this peering's pods in the provider's mapped namespaces.

    One watch across the provider gives them all. A guest needs one watch in each namespace.
    """

    def __init__(self, provider: Api, peering: Peering) -> None:
        self._mapped = set(peering.namespaces.values())
        self._by_scope = {
            scope: Cache(provider, PODS, scope, labels=peering.selector, trim=_trim_copy)
            for scope in peering.watch_scopes
        }
        self.caches = list(self._by_scope.values())

    @property
    def lists(self) -> int:
        """How many lists the caches have begun. See `Cache.lists`."""
        return sum(cache.lists for cache in self.caches)

    def _cache(self, remote: str) -> Cache:
        return self._by_scope[remote if remote in self._by_scope else None]

    def covers(self, remote: str) -> bool:
        """Whether the provider's namespace `remote` is mapped, and its pods have been listed."""
        return remote in self._mapped and self._cache(remote).synced.is_set()

    def get(self, key: Key) -> Json | None:
        return self._cache(key[0]).get(key) if key[0] in self._mapped else None

    def everything(self) -> list[Key]:
        """Return the key of every cached copy."""
        return [key for each in self.caches for key in list(each.keys()) if key[0] in self._mapped]

    def listen(self, listener: Listener) -> None:
        """Call `listener(old, new)` after each change to a copy in a mapped namespace."""

        def if_mapped(old: Json | None, new: Json | None) -> None:
            if key_of(new or old or {})[0] in self._mapped:
                listener(old, new)

        for cache in self.caches:
            cache.listen(if_mapped)


class View:
    """What the pod controllers share: both clusters' clients, their caches, and `leading`.

    A "cached" object may be out of date. A "live" one was read from its cluster just now.
    """

    def __init__(
        self, peering: Peering, consumer: Api, provider: Api, node: Callable[[], Json | None]
    ) -> None:
        self.peering = peering
        self.consumer = consumer
        self.provider = provider
        self.node = node
        self.local = {remote: local for local, remote in peering.namespaces.items()}
        self.leading = False
        self.bound = f"spec.nodeName={peering.name}"
        self.pods = Cache(consumer, PODS, fields=self.bound)
        self.copies = PodCopies(provider, peering)
        self.caches = [self.pods, *self.copies.caches]
        self.watches = Watches(provider, self.local)
        self.with_finalizer: set[Key] = set()  # The copies that still have vk's finalizer.
        self.unmarked: set[str] = set()  # UIDs of pods whose copies have lost vk's marks.
        self._handed_over_at: int | None = None
        self._counted: set[Key] = set()
        self._foreign: dict[str, set[str]] = {remote: set() for remote in self.local}
        self.pods.listen(self._pod_changed)
        self.copies.listen(self._copy_changed)

    @property
    def unpeering(self) -> bool:
        """Whether `vk unpeer` has marked the Node to say that the peering is ending."""
        node = self.node()
        return bool(node and marks.annotation(node, UNPEERING_ANNOTATION))

    @property
    def stop_within(self) -> int | None:
        """A copy's longest grace period, if `vk unpeer --force` has asked to stop them all."""
        node = self.node()
        asked = marks.annotation(node, marks.STOP_WITHIN) if node and self.unpeering else ""
        return int(asked) if asked.isdecimal() and len(asked) <= MAX_DIGITS else None

    @property
    def node_labels(self) -> list[str]:
        """The keys of the labels from --node-label."""
        node = self.node()
        return marks.annotation(node, NODE_LABELS_ANNOTATION).split(",") if node else []

    @property
    def host_ip(self) -> str | None:
        """The Node's InternalIP, if the Node has one yet."""
        addresses = (self.node() or {}).get("status", {}).get("addresses") or []
        return next((each["address"] for each in addresses if each["type"] == "InternalIP"), None)

    async def take_over(self) -> None:
        """Start to lead, once the caches are filled.

        This also notes the consumer's resourceVersion, for `is_since_take_over`.
        """
        await self.pods.synced.wait()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SYNC_TIMEOUT):
                for cache in self.copies.caches:
                    await cache.synced.wait()
                for remote in list(self.watches.users):
                    await self.watches.ready(remote)
        self._handed_over_at = None
        with contextlib.suppress(KubeError, ValueError):
            # No pod has this name: only the list's version matters.
            query = {"fieldSelector": f"{self.bound},metadata.name=-"}
            listed = await self.consumer.get(PODS.at(), query)
            self._handed_over_at = int(listed["metadata"]["resourceVersion"])
        self.leading = True

    def is_since_take_over(self, pod: Json) -> bool:
        """Whether the pod changed after this replica took over, and so shows all earlier writes."""
        version, since = pod["metadata"]["resourceVersion"], self._handed_over_at
        return since is not None and version.isdecimal() and int(version) > since

    def check_vacated(self, remote: str) -> None:
        """Raise Held while `remote` has copies from a namespace that was mapped to it before.

        Those pods would get the new namespace's Secrets in place of their own.
        """
        if name := next(iter(self._foreign.get(remote, ())), None):
            raise marks.Held(
                "NameClash",
                f"The provider's namespace {remote} still has pods of another namespace that was "
                f"offloaded to it, such as {name}. Delete them, or offload to another.",
            )

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        """Count the pods of each namespace, so that the provider's namespace stays watched."""
        key = key_of(new or old or {})
        if remote := self.peering.namespaces.get(key[0]):
            counts = new is not None and not is_placeholder(new)
            if counts != (key in self._counted):
                (self._counted.add if counts else self._counted.remove)(key)
                self.watches.count(remote, 1 if counts else -1)

    def _copy_changed(self, old: Json | None, new: Json | None) -> None:
        """Count the copies, and note which have vk's finalizer or come from another namespace."""
        remote, name = key = key_of(new or old or {})
        if not old or not new:
            self.watches.count(remote, 1 if new else -1)
        if new and marks.has_finalizer(new):
            self.with_finalizer.add(key)
        else:
            self.with_finalizer.discard(key)
        if new and marks.origin(new)[0] not in ("", self.local[remote]):
            self._foreign[remote].add(name)
        else:
            self._foreign[remote].discard(name)

    def place(self, pod: Json) -> Key | None:
        """Return the key of the pod's copy, or None if the pod's namespace is not offloaded.

        The key that is recorded on the pod comes first, as --offload may have changed since.
        """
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
        """Read the pod's copy from the provider, even if the copy has lost vk's marks."""
        place = self.place(pod)
        found = await self.live_at(place) if place else None
        return found if found and was_made_for(found, pod) else None

    async def live_at(self, place: Key) -> Json | None:
        """Read the provider's pod with the key `place`, whether or not it is a copy."""
        return await read_pod(self.provider, place)

    async def live_pod(self, key: Key) -> Json | None:
        """Read a pod from the consumer. Returns None unless the pod is bound to this node."""
        pod = await read_pod(self.consumer, key, self.bound)
        return pod if pod and pod["spec"].get("nodeName") == self.peering.name else None

    async def has_ready_node(self, live_copy: Json) -> bool:
        """Ask the provider whether the node that runs the copy is Ready."""
        if not (name := live_copy["spec"].get("nodeName")):
            return False
        nodes = await self.provider.items(NODES.at(), {"fieldSelector": f"metadata.name={name}"})
        return any(condition(node, "Ready").get("status") == "True" for node in nodes)


def was_made_for(found: Json, pod: Json) -> bool:
    """Whether `found` is the pod's copy, by its annotation, its UID or the token that it mounts."""
    if marks.is_copy_of(found, pod) or marks.record_on(pod) == marks.record_of(found):
        return True
    token = SECRET, token_secret(pod["metadata"]["uid"])
    return any((each.kind, each.name) == token for each in references(found["spec"]))


async def read_pod(api: Api, key: Key, *fields: str) -> Json | None:
    """Read one pod, with a list if the GET is forbidden.

    The consumer refuses a node's GET of a pod that is gone, and the provider's grants in a
    namespace go with the namespace.
    """
    try:
        return await api.find(PODS.at(*key))
    except ApiError as error:
        if error.status != 403:
            raise
    query = {"fieldSelector": ",".join([*fields, f"metadata.name={key[1]}"])}
    listed = await api.items(PODS.at(key[0]), query)
    return next((pod for pod in listed if key_of(pod) == key), None)


def _trim_copy(copy: Json) -> Json:
    """Drop most of a copy's spec, and list the ConfigMaps and Secrets that it names in `uses`."""
    spec = copy["spec"]
    copy["uses"] = sorted({(reference.kind, reference.name) for reference in references(spec)})
    copy["spec"] = {
        "nodeName": spec.get("nodeName"),
        "schedulingGates": spec.get("schedulingGates"),
        "ephemeralContainers": [{"name": c["name"]} for c in spec.get("ephemeralContainers") or []],
    }
    return copy
