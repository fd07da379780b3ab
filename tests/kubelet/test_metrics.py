from prometheus_client.parser import text_string_to_metric_families

from vk.kubelet import metrics
from vk.kubelet.usage import Meter, PodUsage, Reading

METER = Meter(100).advanced(110, 0.5, 0).advanced(120, 0.1, 4096)
IMAGE = 'odd"image\\\n'
POD = PodUsage("team", "web", "uid", {"main": METER}, {"main": IMAGE})
READING = Reading("edge", METER, [POD], known=True)
LABELS = {"container": "main", "namespace": "team", "pod": "web"}


def samples(page):
    families = text_string_to_metric_families(page.decode())
    return [(s.name, s.labels, round(s.value, 3), s.timestamp) for f in families for s in f.samples]


def pod_with(*states):
    return {"status": {"containerStatuses": [{"state": {state: {}}} for state in states]}}


def test_cpu_is_the_sum_of_the_rates_and_an_old_reading_adds_nothing():
    assert round(METER.seconds, 3) == 6
    assert METER.advanced(120, 9, 9) == METER.advanced(115, 9, 9) == METER


def test_cadvisors_series_have_the_consumers_names_and_the_image():
    labels = LABELS | {"image": IMAGE}
    assert samples(metrics.cadvisor(READING)) == [
        ("container_scrape_error", {}, 0, None),
        ("container_cpu_usage_seconds_total", labels | {"cpu": "total"}, 6, 120),
        ("container_memory_working_set_bytes", labels, 4096, 120),
        ("container_start_time_seconds", labels, 100, None),
    ]


def test_resource_metrics_cover_the_node_each_pod_and_each_container():
    found = samples(metrics.resource(READING))
    pod = {"namespace": "team", "pod": "web"}
    for scope, labels in (("node", {}), ("pod", pod), ("container", LABELS)):
        assert (f"{scope}_cpu_usage_seconds_total", labels, 6, 120) in found
        assert (f"{scope}_memory_working_set_bytes", labels, 4096, 120) in found


def test_with_no_usage_from_the_provider_only_the_error_is_reported():
    unknown = Reading("edge", METER, [], known=False)
    assert samples(metrics.resource(unknown)) == [("resource_scrape_error", {}, 1, None)]
    assert samples(metrics.cadvisor(unknown)) == [("container_scrape_error", {}, 1, None)]


def test_only_pods_with_a_running_container_count_as_running():
    running, placeholder = metrics.RunningCounts(), {"status": {"phase": "Running"}}
    for pod in (pod_with("running", "running"), pod_with("terminated", "waiting"), placeholder):
        running.add(pod)
    assert [sample[:3] for sample in samples(metrics.kubelet("edge", running))] == [
        ("kubelet_node_name", {"node": "edge"}, 1),
        ("kubelet_running_pods", {}, 1),
        ("kubelet_running_containers", {"container_state": "running"}, 2),
        ("kubelet_running_containers", {"container_state": "exited"}, 1),
    ]


def test_no_probe_is_made_up():
    assert samples(metrics.probes()) == []
