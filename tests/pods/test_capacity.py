"""Quantities, requests and usage."""

import pytest

from vk.kube.quantity import from_milli, to_milli
from vk.kubelet.usage import Meter
from vk.node.capacity import choose_platform, with_allocatable
from vk.node.usage import pod_requests


@pytest.mark.parametrize(
    ("text", "binary", "stored"),
    [
        ("0.5", False, "500m"),
        ("2000m", False, "2"),
        ("5000", False, "5k"),
        ("1e3", False, "1k"),
        ("1n", False, "1m"),
        ("1.5Gi", True, "1536Mi"),
        ("1E", False, "1E"),
        ("1025", True, "1025"),
        ("0", True, "0"),
        ("1e102", False, str(2**63 - 1)),
        ("1e999999999", False, str(2**63 - 1)),
        pytest.param("9" * 5000, False, str(2**63 - 1), id="5000 digits"),
        ("1e-400", False, "0"),
        ("-1", False, "0"),
    ],
)
def test_any_quantity_is_read_and_spelled_as_the_api_server_stores_it(text, binary, stored):
    assert from_milli(to_milli(text), binary=binary) == stored


def test_requests_are_counted_as_the_scheduler_counts_them():
    def asks(cpu, **more):
        return {"resources": {"requests": {"cpu": cpu}}, **more}

    spec = {"containers": [asks("1"), asks("1"), {}], "overhead": {"cpu": "100m"}}
    spec["initContainers"] = [asks("1", restartPolicy="Always"), asks("1")]
    assert pod_requests(spec) == {"cpu": 3100, "pods": 1000}
    spec["initContainers"].append(asks("4"))
    assert pod_requests(spec)["cpu"] == 5100
    assert pod_requests(spec | asks("8"))["cpu"] == 8100


def test_architecture_does_not_change_while_its_nodes_are_only_unwell():
    def node(arch, cpu, usable):
        room = {"cpu": cpu}
        return {
            "platform": ("linux", arch),
            "selected": True,
            "usable": usable,
            "allocatable": room,
        }

    nodes = [node("arm64", 8, False), node("amd64", 1, True)]
    assert choose_platform(nodes, None) == ("linux", "amd64")
    assert choose_platform(nodes, ("linux", "arm64")) == ("linux", "arm64")
    assert choose_platform(nodes[1:], ("linux", "arm64")) == ("linux", "amd64")


def test_capacity_is_raised_to_an_allocatable_that_exceeds_it():
    status = {"capacity": {"cpu": "4", "pods": "10"}, "allocatable": {"cpu": "1", "pods": "10"}}
    assert with_allocatable(status, {"cpu": "1500m", "pods": "12", "memory": "1Gi"}) == {
        "capacity": {"cpu": "4", "pods": "12"},
        "allocatable": {"cpu": "1500m", "pods": "12"},
    }


def test_cpu_total_grows_at_the_providers_rate_and_counts_a_sample_once():
    meter = Meter(started=100)
    for at, cores in ((110, 0.5), (110, 0.5), (130, 2.0)):
        meter = meter.advanced(at, cores, 1)
    assert meter.seconds == pytest.approx(45)
