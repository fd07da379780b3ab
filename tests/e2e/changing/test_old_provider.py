"""A provider before Kubernetes 1.33, which deletes a namespace's RoleBindings with its pods."""

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import Installed
from tests.e2e.workloads.support import uid
from tests.lab import wait_for

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(provider_kube="1.30") as lab:
        yield lab


def test_a_namespace_that_is_deleted_under_a_job_comes_back(lab, consumer, provider):
    with Installed(lab, **LIGHT) as edge:
        edge.peer()
        edge.run_pod("job", restartPolicy="Never")
        before = uid(provider.get("namespace", edge.remote_namespace))

        provider.delete("namespace", edge.remote_namespace)

        consumer.wait_phase("job", "Failed", edge.namespace)
        wait_for(lambda: uid(provider.get("namespace", edge.remote_namespace)) != before)
        edge.run_pod("next")
        assert not provider.find("pod", "job", edge.remote_namespace)
