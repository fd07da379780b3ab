"""Reads this node's pods and their copies in the provider, from caches or from the clusters."""

import asyncio
import contextlib
from collections import ChainMap
from collections.abc import Callable

from vk.copies import marks
from vk.copies.placeholders import is_placeholder
from vk.copies.references import SECRET, references, token_secret
from vk.copies.watches import Watches, wait_answered
from vk.kube.api import Api
from vk.kube.cache import Cache, Key, key_of
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import NAMESPACES, NODES, PODS, Json
from vk.kube.status import condition
from vk.peering.live import LiveOptions
from vk.peering.names import NODE_LABELS_ANNOTATION, UNPEERING_ANNOTATION, Peering

# After this, a provider that cannot be listed no longer holds up the pods.
SYNC_TIMEOUT = 15.0
MAX_DIGITS = 9  # Of a grace period. `int` raises on a very long number.
NO_NAMESPACE = "-"  # What a retired counterpart stands for. No namespace has this name.
AUTHORED = "authored"  # vk's own key in a cached pod. See `trim_pod`.


class View:
    """What the pod controllers share: both clusters' clients, their caches, and `leading`.

    A "cached" object may be out of date. A "live" one was read from its cluster just now.

    A provider's namespace is "mapped" while the options name it. It is "former" from then until
    its last pod has gone: it takes no new pod, but those that it has are served as before.
    A counterpart that its labelled namespace has left is "retired": it is former, and vk only
    deletes its copies and reclaims its volumes.
    """

    def __init__(
        self,
        peering: Peering,
        consumer: Api,
        provider: Api,
        live: LiveOptions,
        node: Callable[[], Json | None],
    ) -> None:
        self.peering = peering
        self.consumer = consumer
        self.provider = provider
        self.live = live
        self.node = node
        # These three give the consumer's namespace for a provider's.
        self.mapped = {remote: local for local, remote in peering.namespaces.items()}
        self.former: dict[str, str] = {}
        self.retired: set[str] = set()
        self.local = ChainMap(self.mapped, self.former)
        self.leading = False
        self.bound = f"spec.nodeName={peering.name}"
        self.pods = Cache(consumer, PODS, fields=self.bound, trim=trim_pod, managed_fields=True)
        self.namespaces = Cache(consumer, NAMESPACES, trim=_trim_namespace)
        self.caches = [self.pods, self.namespaces]  # The consumer's, which always run.
        self.watches = Watches(provider, self._namespace_idle)
        self.copies = self.watches.add(PODS, _trim_copy, labels=peering.selector)
        self.unmarked: set[str] = set()  # UIDs of pods whose copies have lost vk's marks.
        self._options = live.options
        self._listeners: list[Callable[[set[str]], None]] = []
        self._handed_over_at: int | None = None
        self._counted: dict[Key, str] = {}  # The provider's namespace that each pod keeps watched.
        self._foreign: dict[str, set[str]] = {}  # By provider namespace. See `check_vacated`.
        self.pods.listen(self._pod_changed)
        self.copies.listen(self._copy_changed)
        live.listen(self._options_changed)
        self._follow_retired()

    def listen(self, listener: Callable[[set[str]], None]) -> None:
        """Call `listener(remotes)` after each change of options, or of what is mapped or former.

        `remotes` are the provider's namespaces that have changed. The pods that are concerned are
        then announced to the listeners of `pods` too.
        """
        self._listeners.append(listener)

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
        in_use = list(self.watches.users)
        await asyncio.gather(
            wait_answered([self.copies.caches[remote] for remote in in_use], SYNC_TIMEOUT),
            *map(self.watches.ready, in_use),
        )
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

    def _options_changed(self) -> None:
        """Update the namespace mapping, and replay the affected pods and copies to listeners."""
        before = dict(self.mapped)
        self.mapped.clear()
        self.mapped.update((remote, local) for local, remote in self.peering.namespaces.items())
        moved = before.items() ^ self.mapped.items()
        for remote, local in moved:
            if remote in self.mapped:
                self.former.pop(remote, None)
            elif self.watches.is_watched(remote):
                self.former[remote] = local
            else:
                self.watches.forget(remote)
        remotes, namespaces = {remote for remote, _ in moved}, {local for _, local in moved}
        remotes |= self._follow_retired()
        for remote in remotes & self.copies.caches.keys():
            self.copies.caches[remote].replay(self.copies.keys_in(remote))
            namespaces |= {key[0] for key, counted in self._counted.items() if counted == remote}
        self._announce(remotes)
        for_all, self._options = self._options != self.live.options, self.live.options
        keys = self.pods.keys()
        self.pods.replay(key for key in keys if for_all or key[0] in namespaces)

    def _follow_retired(self) -> set[str]:
        """Update `retired`, and list each new one's objects. Returns those that have changed."""
        counterparts = self.live.counterparts.counterparts
        before = self.retired
        self.retired = {each.name for each in counterparts if not each.is_served} - {*self.mapped}
        for remote in self.retired - before:
            self.former[remote] = NO_NAMESPACE
            self.watches.use(remote, briefly=True)
        for remote in before - self.retired - self.mapped.keys():
            if not self.watches.is_watched(remote):
                del self.former[remote]
                self.watches.forget(remote)
        return before ^ self.retired

    def has_pods_in(self, remote: str, namespace: str) -> bool:
        """Whether a pod of the consumer's `namespace` has its copy in the provider's `remote`."""
        keys = [key for key, counted in self._counted.items() if counted == remote]
        keys += (marks.origin(c) for c in map(self.copies.get, self.copies.keys_in(remote)) if c)
        for pod in (self.pods.get(key) for key in keys if key[0] == namespace):
            if pod and (record := marks.record_on(pod)) and record.namespace == remote:
                return True
            place = remote, marks.copy_name(remote, key_of(pod)[1]) if pod else ""
            if pod and marks.is_copy_of(self.copies.get(place), pod):
                return True
        return False

    def _namespace_idle(self, remote: str) -> None:
        """Forget a provider's namespace that has gone idle, unless it is mapped or retired."""
        if remote not in self.mapped and remote not in self.retired:
            self.former.pop(remote, None)
            self.watches.forget(remote)
            self._announce({remote})

    def _announce(self, remotes: set[str]) -> None:
        """Call each listener with the provider's namespaces whose mapping has changed."""
        for listener in self._listeners:
            listener(remotes)

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        """Keep the provider's namespace of each pod watched, even one that is not mapped."""
        key = key_of(new or old or {})
        place = self.place(new) if new and not is_placeholder(new) else None
        before, remote = self._counted.pop(key, None), place[0] if place else None
        if remote:
            self._counted[key] = remote
        if remote and remote != before:
            self.watches.count(remote, 1)
            if remote not in self.local:
                self.former[remote] = key[0]
                self._announce({remote})
        if before and before != remote:
            self.watches.count(before, -1)

    def _copy_changed(self, old: Json | None, new: Json | None) -> None:
        """Note which copies come from another namespace than the one that is now mapped there."""
        remote, name = key_of(new or old or {})
        if new and marks.origin(new)[0] not in ("", self.local.get(remote)):
            self._foreign.setdefault(remote, set()).add(name)
        elif remote in self._foreign:
            self._foreign[remote].discard(name)
            if not self._foreign[remote]:
                del self._foreign[remote]

    def remotes(self, namespace: str) -> list[str]:
        """Return the provider's namespaces that stand for a consumer's, the mapped one last."""
        found = [remote for remote, local in self.former.items() if local == namespace]
        mapped = self.peering.namespaces.get(namespace)
        return [*found, mapped] if mapped else found

    def place(self, pod: Json) -> Key | None:
        """Return the key of the pod's copy, or None if it has none and is not to get one.

        A copy stays where it was made, whatever has become of the options since.
        """
        if record := marks.record_on(pod):
            return record.namespace, record.name
        namespace, name = key_of(pod)
        for remote in self.remotes(namespace):
            place = remote, marks.copy_name(remote, name)
            if remote in self.mapped or marks.is_copy_of(self.copies.get(place), pod):
                return place
        return None

    def is_in_mapped_namespace(self, pod: Json, remote: str) -> bool:
        """Whether `remote` is where the options now send the pod's namespace."""
        return self.mapped.get(remote) == key_of(pod)[0]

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


def trim_pod(pod: Json) -> Json:
    """Replace a pod's `managedFields` with AUTHORED: what the pod's creator wrote.

    It lists `tolerations` and `nodeName`, unless they came from admission or the scheduler.
    """
    entries = pod["metadata"].pop("managedFields", None) or []
    specs = ((entry.get("fieldsV1") or {}).get("f:spec") for entry in entries)
    created = (spec for spec in specs if isinstance(spec, dict) and "f:containers" in spec)
    written = {field for spec in created for field in spec}
    pod[AUTHORED] = [field for field in ("tolerations", "nodeName") if f"f:{field}" in written]
    return pod


def _trim_namespace(namespace: Json) -> Json:
    """Keep a namespace's identity, its labels, and when it was made and deleted."""
    kept = ("name", "uid", "resourceVersion", "labels", "creationTimestamp", "deletionTimestamp")
    meta = namespace["metadata"]
    return {"metadata": {key: meta[key] for key in kept if key in meta}}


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
