"""Claims in a provider with two nodes. The lab's volumes, like cloud disks, belong to neither."""

import pytest

from tests.e2e.volumes.support import Disks, claim, using
from tests.e2e.workloads.support import mounted
from tests.lab import Peering, wait_for

pytestmark = pytest.mark.soak


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(nodes=2) as lab:
        yield lab


@pytest.fixture(scope="module")
def disks(lab):
    with Peering(lab, "--volumes") as peering:
        yield Disks(peering)


def on(node):
    return {"annotations": {"vk/node-selector": f"kubernetes.io/hostname={node.name}"}}


def nodes_of(disks, *names):
    return {wait_for(lambda n=n: disks.remote.get(n)["spec"]["nodeName"]) for n in names}


def test_pods_that_start_together_on_a_new_claim_get_one_node(disks):
    names = [f"together-{number}" for number in range(6)]
    disks.apply(claim("together", disks.runtime_class))
    for number, name in enumerate(names):
        # Each but the first also has a claim of its own, whose name comes first.
        claims = ["together", f"own-{number}"] if number else ["together"]
        disks.apply(claim(f"own-{number}", disks.runtime_class))
        volumes = {each: {"persistentVolumeClaim": {"claimName": each}} for each in claims}
        disks.start(name, **mounted(**volumes))
    assert len(nodes_of(disks, *names)) == 1


def test_a_pod_follows_the_claims_running_pod_or_says_why_it_cannot(disks, provider):
    first, second = provider.nodes
    disks.apply(claim("held", disks.runtime_class))
    disks.start("holder", metadata=on(first), **using("held"))
    disks.ready("holder")
    disks.start("job", "true", idle=False, **using("held"))
    assert nodes_of(disks, "job") == {first.name}
    disks.start("elsewhere", metadata=on(second), **using("held"))
    disks.event("elsewhere", "pod affinity")


def test_a_replacement_does_not_follow_a_pod_that_is_stopping(disks, provider):
    first, second = provider.nodes
    disks.apply(claim("moving", disks.runtime_class))
    slow = {"terminationGracePeriodSeconds": 300, **using("moving")}
    script = "trap '' TERM; until [ -e /data/taken ]; do sleep 0.2; done; exit"
    disks.start("leaving", script, metadata=on(first), **slow)
    disks.ready("leaving")
    disks.delete("leaving")
    disks.start("successor", "touch /data/taken", metadata=on(second), **using("moving"))
    assert nodes_of(disks, "successor") == {second.name}
    disks.gone("leaving")


def test_a_claim_for_many_nodes_holds_no_pod_back(disks, provider):
    disks.apply(claim("many", disks.runtime_class, accessModes=["ReadWriteMany"]))
    for node in provider.nodes:
        disks.start(node.name, metadata=on(node), **using("many"))
        assert nodes_of(disks, node.name) == {node.name}
