"""A kubelet's four pages for Prometheus, with only the series that vk can measure."""

from collections import Counter
from collections.abc import Iterable

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from vk.kube.resources import Json
from vk.kubelet.usage import Meter, Reading, container_statuses

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

Series = list[tuple[dict[str, str], Meter]]  # Each meter with its labels.


class _Page(Collector):
    def __init__(self, *families: Metric) -> None:
        self._families = families

    def collect(self) -> Iterable[Metric]:
        return self._families


class RunningCounts:
    """Counts running pods, and containers by state. A placeholder has no container statuses."""

    def __init__(self) -> None:
        self.pods = 0
        self.containers: Counter[str] = Counter()  # By state.

    def add(self, pod: Json) -> None:
        """Count the pod's containers by state, and the pod itself if any container is running."""
        states = [state for status in container_statuses(pod) for state in status["state"]]
        self.pods += "running" in states
        self.containers.update(states)


def kubelet(node_name: str, running: RunningCounts) -> bytes:
    """Render /metrics."""
    name = GaugeMetricFamily("kubelet_node_name", "The node's name. Always 1.", labels=["node"])
    name.add_metric([node_name], 1)
    pods = GaugeMetricFamily("kubelet_running_pods", "Pods with a running container.", running.pods)
    containers = GaugeMetricFamily(
        "kubelet_running_containers", "Containers in each state.", labels=["container_state"]
    )
    containers.add_metric(["running"], running.containers["running"])
    containers.add_metric(["exited"], running.containers["terminated"])
    return generate_latest(_Page(name, pods, containers))


def resource(reading: Reading) -> bytes:
    """Render /metrics/resource for metrics-server.

    Memory is at least 1 byte, as metrics-server drops a pod or a node that uses none.
    """
    node: Series = [({}, reading.node)] if reading.known else []
    pods = [({"namespace": pod.namespace, "pod": pod.name}, pod.total()) for pod in reading.pods]
    containers = [
        ({"container": name, "namespace": pod.namespace, "pod": pod.name}, meter)
        for pod in reading.pods
        for name, meter in pod.containers.items()
    ]
    families = [_scrape_error("resource", reading), _start_times(containers)]
    for scope, series in (("node", node), ("pod", pods), ("container", containers)):
        families += [_cpu(scope, series), _memory(scope, series, at_least=1)]
    return generate_latest(_Page(*families))


def cadvisor(reading: Reading) -> bytes:
    """Render /metrics/cadvisor. Each series names its image, as the usual recording rules need."""
    containers = [
        (
            {"container": n, "image": pod.images[n], "namespace": pod.namespace, "pod": pod.name},
            meter,
        )
        for pod in reading.pods
        for n, meter in pod.containers.items()
    ]
    cpu = _cpu("container", [(labels | {"cpu": "total"}, meter) for labels, meter in containers])
    memory, starts = _memory("container", containers), _start_times(containers)
    return generate_latest(_Page(_scrape_error("container", reading), cpu, memory, starts))


def probes() -> bytes:
    """Render /metrics/probes, which has no samples."""
    about = "Probes that this node ran. It runs none: the provider's kubelets do."
    return generate_latest(_Page(CounterMetricFamily("prober_probe", about)))


def _scrape_error(scope: str, reading: Reading) -> Metric:
    about = "1 if the provider gave no usage."
    return GaugeMetricFamily(f"{scope}_scrape_error", about, int(not reading.known))


def _cpu(scope: str, series: Series) -> Metric:
    about = "CPU time used, added up from the rates that the provider reports."
    family = CounterMetricFamily(f"{scope}_cpu_usage_seconds", about)
    for labels, meter in series:
        family.add_sample(f"{family.name}_total", labels, meter.seconds, meter.at)
    return family


def _memory(scope: str, series: Series, at_least: int = 0) -> Metric:
    family = GaugeMetricFamily(f"{scope}_memory_working_set_bytes", "The working set.")
    for labels, meter in series:
        family.add_sample(family.name, labels, max(meter.memory, at_least), meter.at)
    return family


def _start_times(series: Series) -> Metric:
    family = GaugeMetricFamily("container_start_time_seconds", "When it started, in Unix time.")
    for labels, meter in series:
        family.add_sample(family.name, labels, meter.started)
    return family
