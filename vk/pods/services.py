"""Copies of the Services that select offloaded pods, so that those pods find each other."""

import itertools
import time
from collections.abc import Iterator, Mapping

from vk.kube.cache import Cache, Key, key_of
from vk.kube.errors import ApiError
from vk.kube.queue import WorkQueue
from vk.kube.resources import PODS, SERVICES, Json
from vk.kube.status import finished
from vk.names import Peering
from vk.pods import marks
from vk.pods.carry import Carrier
from vk.pods.events import Events
from vk.pods.marks import Held
from vk.pods.translate import check
from vk.pods.view import View

WORKERS = 2
LINGER = 15.0  # A pod that is being replaced should not cost its Service its address.
RETRY = 10.0
MAX_WARNED_PODS = 20

_COPIED = ("publishNotReadyAddresses", "sessionAffinity", "sessionAffinityConfig")


def content(service: Json) -> Json:
    """Only known fields are copied, so that none, however new, opens a Service to the outside."""
    spec = service["spec"]
    ports = [{k: v for k, v in port.items() if k != "nodePort"} for port in spec.get("ports") or []]
    headless = {"clusterIP": "None"} if spec.get("clusterIP") == "None" else {}
    kept = {key: spec[key] for key in ("type", "selector", *_COPIED) if key in spec}
    return {"spec": kept | headless | {"ports": ports}}


def copy_of(service: Json, peering: Peering) -> Json:
    body = content(service)
    selector = marks.users_own(body["spec"]["selector"]) | peering.labels
    return {"spec": body["spec"] | {"type": "ClusterIP", "selector": selector}}


class LabelIndex:
    """Sets of labels, searchable by each pair, so that no lookup reads a whole namespace."""

    def __init__(self) -> None:
        self._labels: dict[Key, Mapping[str, str]] = {}
        self._names: dict[tuple[str, str, str], set[str]] = {}

    def get(self, key: Key) -> Mapping[str, str]:
        return self._labels.get(key, {})

    def set(self, key: Key, labels: Mapping[str, str]) -> None:
        namespace, name = key
        for pair in self._labels.pop(key, {}).items():
            names = self._names[namespace, *pair]
            names.remove(name)
            if not names:
                del self._names[namespace, *pair]
        if labels:
            self._labels[key] = labels
        for pair in labels.items():
            self._names.setdefault((namespace, *pair), set()).add(name)

    def selected_by(self, namespace: str, selector: Mapping[str, str]) -> Iterator[Key]:
        """The entries that have all of `selector`. An empty one selects nothing."""
        sets = (self._names.get((namespace, *pair), ()) for pair in selector.items())
        for name in min(sets, key=len, default=()):
            if selector.items() <= self._labels[namespace, name].items():
                yield namespace, name

    def selecting(self, namespace: str, labels: Mapping[str, str]) -> list[Key]:
        """The entries that `labels` has all of."""
        names = {n for pair in labels.items() for n in self._names.get((namespace, *pair), ())}
        keys = ((namespace, name) for name in sorted(names))
        return [key for key in keys if self._labels[key].items() <= labels.items()]


class Services:
    def __init__(self, view: View, events: Events, *, routed: bool) -> None:
        self._view = view
        self._events = events
        self._routed = routed
        self._carrier = Carrier(view, SERVICES, content)
        self._queue: WorkQueue[Key] = WorkQueue("services")
        self._pods, self._selectors = LabelIndex(), LabelIndex()
        self._unused_since: dict[Key, float] = {}
        self._services = {
            local: Cache(view.consumer, SERVICES, local, trim=_trim)
            for local in view.peering.namespaces
        }
        for cache in self._services.values():
            cache.listen(self._service_changed)
            view.caches.append(cache)
        view.pods.listen(self._pod_changed)
        self._carrier.copies.listen(self._copy_changed)

    async def run(self) -> None:
        self._unused_since.clear()
        copied = [(self._view.local[ns], name) for ns, name in self._carrier.copies.everything()]
        for key in itertools.chain(copied, *(cache.keys() for cache in self._services.values())):
            self._queue.add(key)
        await self._queue.run(self._reconcile, WORKERS)

    async def provide(self, pod: Json) -> None:
        """Copy the pod's Services ahead of it, so that they are in its environment."""
        key = key_of(pod)
        for selecting in self._selectors.selecting(key[0], self._pods.get(key)):
            if (service := self._services[key[0]].get(selecting)) and _selector(service):
                await self._copy(service)
                self._warn_pod(pod, service)

    async def _reconcile(self, key: Key) -> None:
        service = self._services[key[0]].get(key)
        if service and any(self._pods.selected_by(key[0], self._selectors.get(key))):
            self._unused_since.pop(key, None)
            await self._copy(service)
            return
        place = self._place(key)
        if not self._carrier.known(place):
            self._unused_since.pop(key, None)
            return
        waited = time.monotonic() - self._unused_since.setdefault(key, time.monotonic())
        if service and waited < LINGER:
            self._queue.add_after(key, LINGER - waited)
        elif await self._still_selects(key):
            self._queue.add_after(key, RETRY)
        else:
            async with self._carrier.lock(place):
                await self._carrier.remove(place)
            self._unused_since.pop(key, None)

    async def _copy(self, service: Json) -> None:
        key = key_of(service)
        place, body = self._place(key), copy_of(service, self._view.peering)
        async with self._carrier.lock(place):
            if self._carrier.holds(place, body):
                return
            self._warn(service)
            try:
                await self._carrier.put(place, body, marks.origin_marks(service))
            except (Held, ApiError) as error:
                # Pods run without their Service, on a real node too.
                self._queue.add_after(key, RETRY)
                message = f"Offloaded pods cannot use this Service: {error}"
                self._events.warn(service, "ServiceNotOffloaded", message, "Service")

    async def _still_selects(self, key: Key) -> bool:
        consumer = self._view.consumer
        service = await consumer.find(SERVICES.at(*key))
        if not service or not (selector := _selector(service)):
            return False
        labels = ",".join(f"{label}={value}" for label, value in selector.items())
        query = {"fieldSelector": self._view.bound, "labelSelector": labels}
        return any(map(self._labels, await consumer.items(PODS.at(key[0]), query)))

    def _warn(self, service: Json) -> None:
        if self._routed:
            return
        key, node = key_of(service), self._view.peering.name
        message = (
            f"This Service selects pods on the virtual node {node}, which the consumer's network "
            "cannot reach. Only other offloaded pods can use them."
        )
        self._events.warn(service, "UnreachableFromConsumer", message, "Service")
        selected = self._pods.selected_by(key[0], self._selectors.get(key))
        for pod_key in itertools.islice(selected, MAX_WARNED_PODS):
            if pod := self._view.pods.get(pod_key):
                self._warn_pod(pod, service)

    def _warn_pod(self, pod: Json, service: Json) -> None:
        if not self._routed:
            message = (
                f"The Service {service['metadata']['name']} selects this pod, which the "
                "consumer's network cannot reach. Only other offloaded pods can use it."
            )
            self._events.warn(pod, "UnreachableFromConsumer", message)

    def _place(self, key: Key) -> Key:
        return self._view.peering.namespaces[key[0]], key[1]

    def _labels(self, pod: Json | None) -> dict[str, str]:
        """Those by which the pod counts for a Service."""
        if not pod or finished(pod):
            return {}
        try:
            check(pod, self._view.peering)
        except Held:
            return {}
        return marks.users_own(pod["metadata"].get("labels"))

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        key = key_of(new or old or {})
        before, after = self._pods.get(key), self._labels(new)
        if before != after:
            self._pods.set(key, after)
            for labels in (before, after):
                for service in self._selectors.selecting(key[0], labels):
                    self._view.enqueue(self._queue, service)

    def _service_changed(self, old: Json | None, new: Json | None) -> None:
        key = key_of(new or old or {})
        self._selectors.set(key, _selector(new) if new else {})
        self._view.enqueue(self._queue, key)

    def _copy_changed(self, old: Json | None, new: Json | None) -> None:
        remote, name = key_of(new or old or {})
        self._view.enqueue(self._queue, (self._view.local[remote], name))


def _selector(service: Json) -> dict[str, str]:
    spec = service["spec"]
    return {} if spec.get("type") == "ExternalName" else spec.get("selector") or {}


def _trim(service: Json) -> Json:
    service["metadata"].pop("annotations", None)
    return {"metadata": service["metadata"], "spec": service["spec"]}
