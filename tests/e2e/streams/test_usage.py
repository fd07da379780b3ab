"""What the node reports of its pods' use, and what it asks the provider for that."""

from contextlib import closing

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.streams.calls import Kubelet
from tests.lab import Peering, unique, wait_for


def scrape(consumer, peering, path):
    admin = consumer.client_ca.issue("someone", ["system:masters"])
    with closing(Kubelet(peering, admin, ("127.0.0.1", peering.port))) as kubelet:
        text = kubelet.ask(f"/{path}").read().decode()
    return {s.name: s for family in text_string_to_metric_families(text) for s in family.samples}


def test_an_idle_node_reports_its_use_with_no_help_from_the_provider(peer, consumer):
    idle = peer()
    first = scrape(consumer, idle, "metrics/resource")
    assert first["resource_scrape_error"].value == 0
    # metrics-server needs values above zero, and two readings.
    cpu = "node_cpu_usage_seconds_total"
    assert first[cpu].value > 0 and first["node_memory_working_set_bytes"].value > 0
    wait_for(
        lambda: scrape(consumer, idle, "metrics/resource")[cpu].timestamp > first[cpu].timestamp
    )
    assert scrape(consumer, idle, "metrics")["kubelet_running_pods"].value == 0
    idle.run_pod("one")
    wait_for(lambda: scrape(consumer, idle, "metrics")["kubelet_running_pods"].value == 1)


@pytest.mark.soak
@pytest.mark.timeout(2400)  # metrics-server may have to be built first.
def test_an_idle_node_is_in_top_and_only_namespaces_with_pods_are_asked_for(new_lab):
    spare = [unique("idle") for _ in range(5)]
    with new_lab(audit=True) as lab:
        consumer, provider = lab.consumer, lab.provider
        provider.start_metrics_server()
        consumer.start_metrics_server()
        for name in spare:
            consumer.create_namespace(name)
        flags = (f"--offload={name}" for name in spare)
        with Peering(lab, "--node-ip", lab.workstation_ip, *flags) as peering:
            top = wait_for(lambda: consumer.kubectl("top", "node", peering.name, "--no-headers"))
            assert top.split()[:2] == [peering.name, "0m"]
            peering.run_pod("busy", "while :; do sleep 0.05; done &")
            memory = "container_memory_working_set_bytes"
            sample = wait_for(lambda: scrape(consumer, peering, "metrics/cadvisor").get(memory))
            assert (sample.labels["namespace"], sample.labels["pod"]) == (peering.namespace, "busy")
            assert sample.value > 0 and "busybox" in sample.labels["image"]
            assert wait_for(lambda: peering.kubectl("top", "pod", "--no-headers")).startswith(
                "busy"
            )
            targets = (event.get("objectRef", {}) for event in provider.audit_events())
            asked = {t.get("namespace") for t in targets if t.get("apiGroup") == "metrics.k8s.io"}
            assert asked - {None} == {peering.remote_namespace}
