"""What the provider's quotas leave for the node to offer."""

import pytest

from tests.lab import pod
from vk.diagnose import allocation
from vk.node.quotas import node_resource, remaining_in, total_remaining


def quota(hard, used=None, **spec):
    return {"spec": {"hard": hard, **spec}, "status": {"used": used or {}}}


@pytest.mark.parametrize(
    ("key", "resource"),
    [
        *((key, "cpu") for key in ("cpu", "requests.cpu", "limits.cpu")),
        *((key, "pods") for key in ("pods", "count/pods")),
        ("requests.nvidia.com/gpu", "nvidia.com/gpu"),
        ("hugepages-2Mi", "hugepages-2Mi"),
        ("requests.ephemeral-storage", "ephemeral-storage"),
        *((key, None) for key in ("requests.storage", "count/jobs.batch", "nvidia.com/gpu")),
        ("gold.storageclass.storage.k8s.io/requests.storage", None),
    ],
)
def test_a_quotas_key_names_a_resource_of_the_node_or_none(key, resource):
    assert node_resource(key) == resource


@pytest.mark.parametrize(
    ("used", "requested", "left"),
    [
        pytest.param("0", 0, 300, id="empty"),
        pytest.param("250m", 250, 300, id="the scheduler subtracts our pods itself"),
        pytest.param("250m", 100, 150, id="others' pods count"),
        pytest.param("0", 250, 300, id="the quota's status lags"),
        pytest.param("500m", 100, 0, id="lowered below its use"),
    ],
)
def test_what_remains_is_the_limit_less_what_others_use(used, requested, left):
    found = remaining_in(
        [quota({"requests.cpu": "300m"}, {"requests.cpu": used})], {"cpu": requested}
    )
    assert found == {"cpu": left}


def test_the_tightest_quota_counts_and_a_scoped_one_does_not():
    quotas = [
        quota({"cpu": "2", "pods": "5"}),
        quota({"limits.cpu": "1"}),
        quota({"pods": "0"}, scopes=["BestEffort"]),
    ]
    assert remaining_in(quotas, {}) == {"cpu": 1000, "pods": 5000}


def test_namespaces_add_up_and_one_without_a_limit_lifts_it():
    assert total_remaining([{"cpu": 1, "pods": 5}, {"cpu": 2}]) == {"cpu": 3}


def test_status_counts_the_pods_that_have_not_finished():
    def asking(cpu, phase):
        made = pod("p", container={"resources": {"requests": {"cpu": cpu}}})
        return made | {"status": {"phase": phase}}

    node = {"status": {"allocatable": {"cpu": "2", "pods": "10", "hugepages-1Gi": "0"}}}
    pods = [asking("250m", "Running"), asking("500m", "Pending"), asking("1", "Succeeded")]
    assert allocation.by_resource(node, pods) == {
        "cpu": allocation.Allocation("2", "750m", "1250m"),
        "pods": allocation.Allocation("10", "2", "8"),
    }
