"""Reads pods' CPU and memory from the provider's metrics API, under the consumer's names.

The provider's kubelets know more, but the right to ask them is also the right to exec.
"""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field, replace

from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.quantity import stored
from vk.kube.resources import Json, Resource, seconds
from vk.logs import FaultLog
from vk.peering.names import Peering
from vk.pods import Pods

log = logging.getLogger(__name__)

POD_METRICS = Resource("metrics.k8s.io/v1beta1", "PodMetrics", "pods")
CACHE_SECONDS = 2.0  # Callers within this time share one reading.
TIMEOUT = 8.0  # metrics-server waits for 10 s.
PARALLEL = 8  # Requests to the provider at a time.
BATCH = 100  # Pods to handle before yielding to the event loop, so that streams keep moving.
NANO = 10**9


@dataclass(frozen=True)
class Meter:
    """CPU and memory in use. The provider gives CPU as a rate, which is summed into a total."""

    started: float
    at: float = 0.0
    cores: float = 0.0
    memory: int = 0
    seconds: float = 1 / NANO  # CPU time. It starts above zero, or metrics-server drops the pod.

    def advanced(self, at: float, cores: float, memory: int) -> "Meter":
        """Return the meter updated with a sample taken at `at`. An older sample changes nothing."""
        if at <= self.at:
            return self
        total = self.seconds + cores * max(0.0, at - (self.at or self.started))
        return replace(self, at=at, cores=cores, memory=memory, seconds=total)


@dataclass(frozen=True)
class PodUsage:
    namespace: str
    name: str
    uid: str
    containers: dict[str, Meter] = field(default_factory=dict)
    images: dict[str, str] = field(default_factory=dict)  # By container.

    def total(self) -> Meter:
        meters = self.containers.values()
        return Meter(
            min(meter.started for meter in meters),
            max(meter.at for meter in meters),
            sum(meter.cores for meter in meters),
            sum(meter.memory for meter in meters),
            sum(meter.seconds for meter in meters),
        )


@dataclass(frozen=True)
class Reading:
    """The usage of the node and of its pods at one moment."""

    node_name: str
    node: Meter
    pods: list[PodUsage]
    known: bool  # False if the provider gave no usage. There are no pods then.


class Usage:
    def __init__(self, peering: Peering, pods: Pods, provider: Api) -> None:
        self.node_name = peering.name
        self._peering = peering
        self._pods = pods
        self._provider = provider
        self._node = Meter(time.time())
        self._metered: dict[str, PodUsage] = {}  # By UID.
        self._known = False
        self._lock = asyncio.Lock()
        self._slots = asyncio.Semaphore(PARALLEL)
        self._fresh_until = 0.0
        self._faults = FaultLog(log)

    async def read(self) -> Reading:
        """Return the current usage. If the provider gives none, the result is not `known`."""
        async with self._lock:
            if time.monotonic() >= self._fresh_until:
                await self._refresh()
                self._fresh_until = time.monotonic() + CACHE_SECONDS
        pods = list(self._metered.values()) if self._known else []
        return Reading(self.node_name, self._node, pods, self._known)

    async def bound(self) -> AsyncIterator[Json]:
        """Yield the pods that are bound to the node, letting other tasks run between batches."""
        for count, pod in enumerate(self._pods.bound(), 1):
            yield pod
            if count % BATCH == 0:
                await asyncio.sleep(0)

    async def _refresh(self) -> None:
        """Fetch the copies' PodMetrics from the provider, and update the pods' and node's usage."""
        deadline = time.monotonic() + TIMEOUT
        remotes = self._pods.namespaces_in_use
        answers = await asyncio.gather(*(self._fetch(remote, deadline) for remote in remotes))
        # A node with no pods is known to use nothing.
        self._known = not answers or any(answer is not None for answer in answers)
        if not self._known:
            return
        if answers and None not in answers:
            self._faults.clear("the provider reports usage again")
        metered: dict[str, PodUsage] = {}
        for count, item in enumerate(item for answer in answers for item in answer or []):
            if pod := self._pod_usage(item):
                metered[pod.uid] = pod
            if count % BATCH == 0:
                await asyncio.sleep(0)
        self._metered = metered
        meters = [meter for pod in metered.values() for meter in pod.containers.values()]
        cores, memory = sum(m.cores for m in meters), sum(m.memory for m in meters)
        self._node = self._node.advanced(time.time(), cores, memory)

    async def _fetch(self, remote: str, deadline: float) -> list[Json] | None:
        """Return the PodMetrics of the copies in a provider namespace, or None on failure."""
        query = {"labelSelector": self._peering.selector}
        async with self._slots:
            if (left := deadline - time.monotonic()) <= 0:
                return None
            try:
                answer = await self._provider.get(POD_METRICS.at(remote), query, timeout=left)
            except KubeError as error:
                self._faults.report(
                    f"no usage for `kubectl top`, as {error}. Is metrics-server there?"
                )
                return None
        return answer.get("items") or []

    def _pod_usage(self, item: Json) -> PodUsage | None:
        """Convert a copy's PodMetrics into its pod's usage. None if no container is running."""
        pod = self._pods.original((item["metadata"]["namespace"], item["metadata"]["name"]))
        if not pod:
            return None
        metadata = pod["metadata"]
        result = PodUsage(metadata["namespace"], metadata["name"], metadata["uid"])
        before = self._metered.get(result.uid, result).containers
        running = {
            status["name"]: status
            for status in container_statuses(pod)
            if (status["state"].get("running") or {}).get("startedAt")
        }
        for container in item.get("containers") or []:
            name, usage = container["name"], container["usage"]
            if status := running.get(name):
                started = seconds(status["state"]["running"]["startedAt"])
                meter = before.get(name)
                if not meter or meter.started != started:
                    meter = Meter(started)
                cores, memory = stored(usage.get("cpu", "0")), stored(usage.get("memory", "0"))
                at = seconds(item["timestamp"])
                result.containers[name] = meter.advanced(at, float(cores), int(memory))
                result.images[name] = status.get("image", "")
        return result if result.containers else None


def container_statuses(pod: Json) -> list[Json]:
    kinds = ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
    return [status for kind in kinds for status in pod["status"].get(kind) or []]
