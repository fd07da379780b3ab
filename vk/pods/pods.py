"""`Pods` builds and runs the pod controllers, and answers the rest of vk's questions about pods."""

import asyncio
from collections.abc import Callable, Iterator, Mapping

from vk.copies import marks, placeholders
from vk.copies.events import Events
from vk.copies.references import is_object_name
from vk.copies.sweep import Sweep
from vk.copies.view import AUTHORED, View
from vk.errors import VkError
from vk.kube.api import Api
from vk.kube.cache import Key, key_of
from vk.kube.resources import Json, Resource
from vk.kube.status import condition, finished
from vk.peering.live import LiveOptions
from vk.peering.names import Peering
from vk.peering.report import LeftOverClaim
from vk.pods.anti_affinity import AntiAffinity
from vk.pods.autonomy import Autonomy
from vk.pods.copier import Copier, Platform
from vk.pods.lifecycle import Lifecycle
from vk.pods.orphans import Orphans
from vk.pods.placeholder_requests import PlaceholderRequests
from vk.pods.requested import Requested
from vk.pods.status import refused_containers
from vk.pods.stopper import Stopper
from vk.reflect import KINDS, Claims, Context

NODE_INTERVAL = 1.0  # Looking at the cached Node costs no request.

_EPHEMERAL = "ephemeralContainers"


class NoSuchPod(VkError):
    """The named pod has no copy in the provider to send a request to."""


class NotStarted(NoSuchPod):
    """The pod is this node's, but its copy is yet to be made, or is gone."""


class RunsNothing(NotStarted):
    """The pod is a placeholder, with no copy. The error's message is served as the pod's log."""


class Pods:
    """Runs the pods that are bound to the node in the provider.

    `platform` gives the node selector that keeps a copy on the node's architecture, and `node`
    the Node as last seen. `pod_ranges` gives the podCIDRs of the provider's nodes.
    `peering.namespaces` must be `live.namespaces`.
    """

    def __init__(
        self,
        peering: Peering,
        consumer: Api,
        provider: Api,
        live: LiveOptions,
        platform: Platform = dict,
        node: Callable[[], Json | None] = lambda: None,
        pod_ranges: Callable[[], set[str] | None] = set,
    ) -> None:
        self._view = view = View(peering, consumer, provider, live, node)
        self.namespaces = view.namespaces  # The consumer's.
        self._events = events = Events(view)
        context = Context(view, events, pod_ranges)
        kinds = [kind(context) for kind in KINDS]
        self._claims = Claims(context) if peering.volumes else None
        kinds += filter(None, [self._claims])
        copier = Copier(view, platform, events, kinds)
        anti_affinity, orphans, autonomy = AntiAffinity(view), Orphans(view), Autonomy(view, events)
        lifecycle = Lifecycle(view, copier, anti_affinity, events)
        self._stopper = Stopper(view, copier)
        self._placeholder_requests = PlaceholderRequests(view.pods)
        self.requested = Requested(view)
        self._working: set[Key] = set()  # The pods that are neither finished nor placeholders.
        view.pods.listen(self._pod_changed)
        self._node_listeners = [lifecycle.controller.resync, anti_affinity.controller.resync]
        self._node_listeners += [orphans.controller.resync, autonomy.reconsider]
        self._loops = [lifecycle.controller.run, orphans.controller.run, anti_affinity.run]
        self._loops += [events.controller.run, events.run, Sweep(view).run, autonomy.controller.run]
        self._loops += [self._watch_node, self._stopper.run, *(kind.run for kind in kinds)]

    @property
    def count(self) -> int:
        """How many pods have a copy."""
        return len(self._view.copies.everything())

    @property
    def still_running(self) -> list[str] | None:
        """The copies that `vk unpeer --force` waits for, or None if that is not known just now."""
        return self._stopper.running if self._view.stop_within is not None else None

    @property
    def has_work(self) -> bool | None:
        """Whether any pod on the node may have a running copy. None until the pods are listed."""
        return bool(self._working) if self._view.pods.synced.is_set() else None

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        """Track for `has_work` which pods are unfinished and not placeholders. Queues nothing."""
        works = new and not finished(new) and not placeholders.is_placeholder(new)
        (self._working.add if works else self._working.discard)(key_of(new or old or {}))

    @property
    def namespaces_in_use(self) -> set[str]:
        """The provider's namespaces that have a copy, or are about to."""
        return set(self._view.watches.users)

    @property
    def left_over_claims(self) -> list[LeftOverClaim] | None:
        """The provider's claims that vk made and no pod can use. None without --volumes."""
        return self._claims.inventory.left_over() if self._claims else None

    async def listed(self) -> None:
        """Wait until the consumer's pods and volumes are known."""
        await self._view.pods.synced.wait()
        if self._claims:
            await self._claims.inventory.wait_synced()

    def is_on_node(self, pod: Key) -> bool:
        return pod in self._view.pods

    def has_pods_in(self, remote: str, namespace: str) -> bool:
        """Whether a pod of the consumer's `namespace` has its copy in the provider's `remote`."""
        return self._view.has_pods_in(remote, namespace)

    def has_volumes_in(self, remote: str) -> bool:
        """Whether a PersistentVolume has its data in the provider's namespace."""
        return bool(self._claims and self._claims.inventory.has_volumes_in(remote))

    def warn(self, obj: Json, reason: str, message: str, resource: Resource) -> None:
        """Queue a Warning event in the consumer."""
        self._events.warn(obj, reason, message, resource)

    def allocatable(self, offered: Mapping[str, str]) -> dict[str, str]:
        """Return the Node's allocatable: `offered`, plus what placeholder pods request."""
        return self._placeholder_requests.allocatable(offered)

    async def watch(self) -> None:
        """Keep the caches current until cancelled. Writes nothing, so every replica runs it."""
        async with asyncio.TaskGroup() as group:
            for cache in self._view.caches:
                group.create_task(cache.run())
            group.create_task(self._view.watches.run())

    async def reconcile(self) -> None:
        """Run the controllers until cancelled. Call it each time this replica starts to lead."""
        await self._view.take_over()
        try:
            async with asyncio.TaskGroup() as group:
                for loop in self._loops:
                    group.create_task(loop())
        finally:
            self._view.leading = False

    async def _watch_node(self) -> None:
        """Tell the controllers when the Node's UID, address, labels or unpeering mark change."""
        view = self._view

        def facts() -> object:
            uid = (view.node() or {}).get("metadata", {}).get("uid")
            return uid, view.host_ip, view.node_labels, view.unpeering

        known = facts()
        while True:
            await asyncio.sleep(NODE_INTERVAL)
            before, known = known, facts()
            if known != before:
                for listener in self._node_listeners:
                    listener()

    async def locate(self, namespace: str, name: str, container: str = "") -> Key:
        """Return the key of a pod's copy. Raises NoSuchPod if there is none, or KubeError."""
        view, key = self._view, (namespace, name)
        pod = view.pods.get(key)
        # Only the consumer itself knows at once of a container that the provider refused.
        debugged = pod and any(c["name"] == container for c in pod["spec"].get(_EPHEMERAL) or [])
        if pod and not debugged and (copy := view.cached_copy(pod)):
            return key_of(copy)
        pod = await view.live_pod(key) if all(map(is_object_name, key)) else None
        if not pod:
            raise NoSuchPod(f"the node {view.peering.name} has no pod {'/'.join(key)!r}.")
        if placeholders.is_placeholder(pod):
            raise RunsNothing(placeholders.explanation(pod)[1])
        if refusal := refused_containers(pod).get(container):
            raise NotStarted(refusal)
        if copy := await view.live_copy(pod):
            return key_of(copy)
        if marks.record_on(pod):
            raise NotStarted(f"the pod {namespace}/{name} is gone from the provider, logs too.")
        why = condition(pod, marks.OFFLOADED).get("message", "Try again in a moment.")
        raise NotStarted(f"the pod {namespace}/{name} has not started in the provider. {why}")

    def bound(self) -> Iterator[Json]:
        """Iterate over the cached pods that are bound to the node."""
        for pod in self._view.pods.values():
            del pod[AUTHORED]
            yield pod

    def original(self, place: Key) -> Json | None:
        """Return the cached pod whose copy has the key `place` in the provider, or None."""
        copy = self._view.copies.get(place)
        pod = self._view.pods.get(marks.origin(copy)) if copy else None
        return pod if marks.is_copy_of(copy, pod) else None
