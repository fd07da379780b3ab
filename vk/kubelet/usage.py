"""CPU and memory under the consumer's names, from the provider's metrics API.

The provider's kubelets know more, but the right to ask them is also the right to exec.
"""

import asyncio
import logging
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import Json, Resource, timestamp
from vk.logs import Trouble
from vk.names import Peering
from vk.node.quantity import stored
from vk.pods import Pods

log = logging.getLogger(__name__)

POD_METRICS = Resource("metrics.k8s.io/v1beta1", "PodMetrics", "pods")
FRESH = 2.0  # Callers within this time share one reading.
TIMEOUT = 8.0  # metrics-server waits for 10 s.
BATCH = 100  # Pods to handle before streams get a turn.
NANO = 10**9


@dataclass
class Meter:
    """The provider gives CPU as a rate, and a kubelet as a total, so the rate is integrated."""

    started: float
    at: float = 0.0
    cores: float = 0.0
    memory: int = 0
    seconds: float = 1 / NANO  # metrics-server drops a pod with a zero.

    def read(self, at: float, cores: float, memory: int) -> None:
        if at > self.at:
            self.seconds += cores * max(0.0, at - (self.at or self.started))
            self.at, self.cores, self.memory = at, cores, memory

    def stats(self) -> Json:
        moment = _text(self.at)
        return {
            "startTime": _text(self.started),
            "cpu": {
                "time": moment,
                "usageNanoCores": round(self.cores * NANO),
                "usageCoreNanoSeconds": round(self.seconds * NANO),
            },
            "memory": {"time": moment, "workingSetBytes": self.memory},
        }


@dataclass
class _Pod:
    reference: dict[str, str]
    containers: dict[str, Meter] = field(default_factory=dict)

    def total(self) -> Meter:
        meters = self.containers.values()
        return Meter(
            min(meter.started for meter in meters),
            max(meter.at for meter in meters),
            sum(meter.cores for meter in meters),
            sum(meter.memory for meter in meters),
            sum(meter.seconds for meter in meters),
        )


class Usage:
    """A provider with no metrics gives answers with no pods in them, never an error."""

    def __init__(self, peering: Peering, pods: Pods, provider: Api) -> None:
        self._peering = peering
        self._pods = pods
        self._provider = provider
        self._node = Meter(time.time())
        self._metered: dict[str, _Pod] = {}  # By UID.
        self._known = False
        self._lock = asyncio.Lock()
        self._fresh_until = 0.0
        self._trouble = Trouble(log)

    async def resource_metrics(self) -> bytes:
        """/metrics/resource, in Prometheus's text format."""
        await self._refresh()
        pods = list(self._metered.values()) if self._known else []
        scopes: dict[str, list[tuple[str, Meter]]] = {
            "node": [("", self._node)] if self._known else [],
            "pod": [(f"{{{_labels(pod)}}}", pod.total()) for pod in pods],
            "container": [
                (f'{{container="{name}",{_labels(pod)}}}', meter)
                for pod in pods
                for name, meter in pod.containers.items()
            ],
        }
        lines = [
            "# TYPE resource_scrape_error gauge",
            f"resource_scrape_error {int(not self._known)}",
        ]
        for scope, meters in scopes.items():
            cpu, memory = f"{scope}_cpu_usage_seconds_total", f"{scope}_memory_working_set_bytes"
            lines.append(f"# TYPE {cpu} counter")
            lines += (f"{cpu}{labels} {m.seconds:.9f} {m.at * 1000:.0f}" for labels, m in meters)
            lines.append(f"# TYPE {memory} gauge")
            lines += (
                f"{memory}{labels} {max(m.memory, 1)} {m.at * 1000:.0f}" for labels, m in meters
            )
        start = "container_start_time_seconds"
        lines.append(f"# TYPE {start} gauge")
        lines += (f"{start}{labels} {m.started:.0f}" for labels, m in scopes["container"])
        return "\n".join([*lines, ""]).encode()

    async def summary(self) -> Json:
        """/stats/summary."""
        await self._refresh()
        node = {"nodeName": self._peering.name, "startTime": _text(self._node.started)}
        if not self._known:
            return {"node": node, "pods": []}
        pods = [
            {
                "podRef": pod.reference,
                "containers": [{"name": n, **meter.stats()} for n, meter in pod.containers.items()],
                **pod.total().stats(),
            }
            for pod in self._metered.values()
        ]
        return {"node": node | self._node.stats(), "pods": pods}

    async def pod_list(self) -> Json:
        """/pods."""
        items = []
        for pod in self._pods.bound():
            items.append(pod)
            if len(items) % BATCH == 0:
                await asyncio.sleep(0)
        return {"kind": "PodList", "apiVersion": "v1", "metadata": {}, "items": items}

    async def _refresh(self) -> None:
        async with self._lock:
            if time.monotonic() < self._fresh_until:
                return
            answers = await asyncio.gather(*map(self._ask, self._peering.namespaces.values()))
            self._known = any(answer is not None for answer in answers)
            self._fresh_until = time.monotonic() + FRESH
            if not self._known:
                return
            if None not in answers:
                self._trouble.clear("the provider reports usage again")
            metered: dict[str, _Pod] = {}
            for count, item in enumerate(item for answer in answers for item in answer or []):
                if pod := self._meter(item):
                    metered[pod.reference["uid"]] = pod
                if count % BATCH == 0:
                    await asyncio.sleep(0)
            self._metered = metered
            meters = [meter for pod in metered.values() for meter in pod.containers.values()]
            cores, memory = sum(m.cores for m in meters), sum(m.memory for m in meters)
            self._node.read(time.time(), cores, memory)

    async def _ask(self, remote: str) -> list[Json] | None:
        query = {"labelSelector": self._peering.selector}
        try:
            answer = await self._provider.get(POD_METRICS.at(remote), query, timeout=TIMEOUT)
        except KubeError as error:
            self._trouble.report(
                f"no usage for `kubectl top`, as {error}. Is metrics-server there?"
            )
            return None
        return answer.get("items") or []

    def _meter(self, item: Json) -> _Pod | None:
        pod = self._pods.original((item["metadata"]["namespace"], item["metadata"]["name"]))
        if not pod:
            return None
        result = _Pod({key: pod["metadata"][key] for key in ("name", "namespace", "uid")})
        before = self._metered.get(result.reference["uid"], result).containers
        starts = {
            container["name"]: _seconds(running["startedAt"])
            for kind in ("initContainerStatuses", "containerStatuses", "ephemeralContainerStatuses")
            for container in pod["status"].get(kind) or []
            if (running := container["state"].get("running")) and running.get("startedAt")
        }
        for container in item.get("containers") or []:
            name, usage = container["name"], container["usage"]
            if name in starts:
                meter = before.get(name)
                if not meter or meter.started != starts[name]:
                    meter = Meter(starts[name])
                cores, memory = stored(usage.get("cpu", "0")), stored(usage.get("memory", "0"))
                meter.read(_seconds(item["timestamp"]), float(cores), int(memory))
                result.containers[name] = meter
        return result if result.containers else None


def _labels(pod: _Pod) -> str:
    return f'namespace="{pod.reference["namespace"]}",pod="{pod.reference["name"]}"'


def _seconds(text: str) -> float:
    return datetime.fromisoformat(text).timestamp()


def _text(seconds: float) -> str:
    return timestamp(datetime.fromtimestamp(seconds, UTC))
