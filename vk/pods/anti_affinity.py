"""Keeps pods off the node that tolerate every taint and never asked for the node.

No taint stops such pods, but another pod's anti-affinity does, so the node has one mirror pod for
that. A preferred term steers away the pods of namespaces that are not offloaded. The term cannot be
a required one: a pod there that does ask for the node must arrive, to be told why it cannot run.
When a pod is misscheduled all the same, its workload gets a required term and the pod is deleted,
for its controller to replace.

The preferred term also covers the namespaces of `--place overflow`. Their pods prefer real nodes
themselves, but that alone scores less than spreading a Deployment does.
"""

import asyncio
import contextlib
import dataclasses
import json
import logging
import time
from collections.abc import Collection
from typing import NamedTuple

from vk.copies import marks
from vk.copies.creation import create_if_absent, is_refusal
from vk.copies.eligibility import controller_of
from vk.copies.placeholders import MIRROR_ANNOTATION, idle_container, is_mirror
from vk.copies.view import View
from vk.kube.cache import Key, key_of
from vk.kube.controller import Controller, Keys
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, Json, seconds
from vk.kube.status import deleting, finished
from vk.logs import FaultLog
from vk.peering import dynamic
from vk.peering.names import NODE_LABEL, PEERING_LABEL, Peering
from vk.peering.placement import Place

log = logging.getLogger(__name__)

NAMESPACE = "kube-system"
WORKLOADS_ANNOTATION = "vk/kept-off"
MAX_WORKLOADS = 100
MAX_IN_NAMESPACE = 20  # So that one namespace cannot use up the rest.
MAX_LABEL_BYTES = 2000  # With MAX_WORKLOADS, this keeps within an object's annotations.
# A term also stops a later pod with the same labels that does ask for the node, so it expires.
LIFETIME = 24 * 3600.0
EXPIRY_INTERVAL = 3600.0
SCHEDULER_LAG = 10.0  # For a scheduler to learn of a new mirror pod.
RETRY = 60.0

_KEY = (NAMESPACE, "mirror-pod")
_NOT_OF_A_DAEMON_SET = {"key": "pod-template-generation", "operator": "DoesNotExist"}


class Workload(NamedTuple):
    """The pods of one revision of one controller. A later revision may ask for the node."""

    id: str
    namespace: str
    labels: dict[str, str]
    since: float


def with_workload(workloads: list[Workload], pod: Json, now: float) -> list[Workload] | None:
    """Return `workloads` extended to cover the pod and its replacements, or None if unable."""
    meta = pod["metadata"]
    labels = meta.get("labels") or {}
    owner = (controller_of(pod) or meta)["uid"]
    identity = marks.digest([meta["namespace"], owner, labels.get("controller-revision-hash")])
    if known := next((each for each in workloads if each.id == identity), None):
        # Some labels differ from pod to pod, such as a StatefulSet's index.
        shared = known._replace(labels=dict(known.labels.items() & labels.items()))
        return [shared if each is known else each for each in workloads] if shared.labels else None
    neighbours = sum(each.namespace == meta["namespace"] for each in workloads)
    full = len(workloads) >= MAX_WORKLOADS or neighbours >= MAX_IN_NAMESPACE
    if full or not labels or len(json.dumps(labels)) > MAX_LABEL_BYTES:
        return None
    return [*workloads, Workload(identity, meta["namespace"], labels, now)]


def mirror_pod(
    peering: Peering,
    node_uid: str,
    workloads: list[Workload],
    overflow: Collection[str] = (),
    *,
    is_dynamic: bool = False,
) -> Json:
    """Build the mirror pod whose anti-affinity keeps `workloads` off the node.

    A pod's affinity cannot change, so each new set of terms has a new name. With `is_dynamic`, the
    terms select the labelled namespaces by their label, so those come and go with no new pod.
    """
    name = peering.name
    welcome = sorted(set(peering.namespaces) - set(overflow))
    modes = [Place.MANUAL, Place.ALWAYS] if is_dynamic else []
    others = [
        {"key": key, "operator": "NotIn", "values": values}
        for key, values in (("kubernetes.io/metadata.name", welcome), (dynamic.label(name), modes))
        if values
    ]
    steer = {
        "labelSelector": {},
        "namespaceSelector": {"matchExpressions": others} if others else {},
    }
    terms = {
        "preferredDuringSchedulingIgnoredDuringExecution": [
            {"weight": 100, "podAffinityTerm": steer | {"topologyKey": NODE_LABEL}}
        ],
        "requiredDuringSchedulingIgnoredDuringExecution": [
            {
                "topologyKey": NODE_LABEL,
                "namespaces": [each.namespace],
                "labelSelector": {
                    "matchLabels": each.labels,
                    "matchExpressions": [_NOT_OF_A_DAEMON_SET],
                },
            }
            for each in workloads
        ],
    }
    digest = marks.digest([node_uid, welcome, workloads, *modes])[:10]
    owner = {"apiVersion": "v1", "kind": "Node", "name": name, "uid": node_uid, "controller": True}
    meta = {
        "namespace": NAMESPACE,
        "name": f"vk-{name}-{digest}",
        "labels": {PEERING_LABEL: name},
        "annotations": {MIRROR_ANNOTATION: digest, WORKLOADS_ANNOTATION: json.dumps(workloads)},
        "ownerReferences": [owner],
    }
    spec = {
        "nodeName": name,
        "priorityClassName": "system-node-critical",  # Or another pod could preempt it.
        "tolerations": [{"operator": "Exists"}],
        "affinity": {"podAntiAffinity": terms},
        "containers": [idle_container("none")],
    }
    return PODS.new(meta, spec=spec)


class AntiAffinity:
    """The controller of the node's mirror pod. It has one key."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._mirrors: set[Key] = set()
        self._current: Json | None = None  # The latest mirror pod, which the cache may lack.
        self._lock = asyncio.Lock()
        self._faults = FaultLog(log)
        self.controller = Controller("bystanders", self._reconcile, lambda: [_KEY], view, 1)
        self.controller.watch(view.pods, self._pod_changed)
        view.listen(lambda _: self.controller.resync())

    async def run(self) -> None:
        """Forget the remembered mirror pod, and keep the mirror pod until cancelled."""
        self._current = None
        await self.controller.run()

    async def keep_off(self, pod: Json) -> bool:
        """Add the pod's workload to the mirror pod's terms.

        Returns True if a replacement of the pod is now sure to be scheduled elsewhere.
        """
        async with self._lock:
            before = self._newest()
            workloads = with_workload(_workloads(before), pod, time.time())
            if workloads is None or not (mirror := await self._put(workloads)):
                return False
        # A pod that came in spite of its term has a scheduler that ignores anti-affinity.
        arrived = seconds(pod["metadata"]["creationTimestamp"])
        return arrived < seconds(mirror["metadata"]["creationTimestamp"]) + SCHEDULER_LAG

    async def _reconcile(self, key: Key) -> None:
        """Keep one mirror pod with the current workloads' terms, and queue the next check."""
        async with self._lock:
            stored = await self._put(_workloads(self._newest()))
        self.controller.add(key, EXPIRY_INTERVAL if stored else RETRY)

    def _newest(self) -> Json | None:
        """Return the latest mirror pod that has not ended, if there is one."""
        return self._current or max(
            self._cached(), key=lambda pod: pod["metadata"]["creationTimestamp"], default=None
        )

    def _cached(self) -> list[Json]:
        """Return the cached mirror pods that have not finished and are not being deleted."""
        pods = filter(None, map(self._view.pods.get, self._mirrors))
        return [pod for pod in pods if not deleting(pod) and not finished(pod)]

    async def _put(self, workloads: list[Workload]) -> Json | None:
        """Create the mirror pod for `workloads`, and delete older ones.

        Returns the mirror pod, or None if the consumer does not hold it with all its terms.
        """
        view = self._view
        if not (node := view.node()):
            return None
        overflow = view.live.options.placed(Place.OVERFLOW)
        named = dataclasses.replace(view.peering, namespaces=view.live.named)
        uid, is_dynamic = node["metadata"]["uid"], bool(view.live.options.dynamic_namespaces)
        wanted = mirror_pod(named, uid, workloads, overflow, is_dynamic=is_dynamic)
        stored = self._newest()
        if not stored or key_of(stored) != key_of(wanted):
            try:
                stored = await create_if_absent(view.consumer, PODS, wanted)
            except ApiError as error:
                if not is_refusal(error):
                    raise
                self._faults.report(
                    f"pods that tolerate every taint may get stuck on the node, as {error}. "
                    f"Let the node create its mirror pod in {NAMESPACE}."
                )
                return None
            stored = stored or await view.live_pod(key_of(wanted))
        if not stored or deleting(stored):
            return None
        self._current = stored
        self._faults.clear("the node has its mirror pod")
        for key in self._mirrors - {key_of(stored)}:
            if old := view.pods.get(key):
                await view.consumer.delete(PODS.at(*key), uid=old["metadata"]["uid"], grace=0)
        terms = (stored["spec"].get("affinity") or {}).get("podAntiAffinity") or {}
        kept = terms.get("requiredDuringSchedulingIgnoredDuringExecution") or []
        return stored if len(kept) >= len(workloads) else None  # A webhook may have removed some.

    def _pod_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Track the node's mirror pods, and yield the controller's key when one changes."""
        if key[0] != NAMESPACE or not is_mirror(new or old or {}):
            return
        (self._mirrors.add if new else self._mirrors.discard)(key)
        ended = not new or deleting(new) or finished(new)
        if ended and self._current and key_of(self._current) == key:
            self._current = None
        yield _KEY


def _workloads(mirror: Json | None) -> list[Workload]:
    """Return the workloads that the mirror pod keeps off the node, less those that have expired."""
    with contextlib.suppress(ValueError, TypeError, RecursionError):
        stored = json.loads(marks.annotation(mirror, WORKLOADS_ANNOTATION)) if mirror else []
        workloads = (Workload(*each) for each in stored)
        return [each for each in workloads if time.time() < each.since + LIFETIME]
    return []
