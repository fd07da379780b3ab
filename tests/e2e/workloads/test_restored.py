"""Work that vk has seen finish is not run again when either cluster forgets it."""

import pytest

from tests.e2e.workloads.support import sides_of
from tests.lab import holds, wait_for


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab() as lab:
        yield lab


@pytest.mark.soak
def test_restored_consumer_is_told_how_its_pods_ended(lab, peer):
    virtual, remote = sides_of(peering := peer())
    virtual.start("ran", "until test -e /done; do sleep 0.2; done", idle=False)
    virtual.ready("ran")
    peering.stop()
    virtual.start("waited", "true", idle=False, nodeName=peering.name)
    snapshot = lab.consumer.snapshot()
    peering.start()
    remote.shell("ran", "(sleep 1; touch /done) > /dev/null 2>&1 &")
    for name in ("ran", "waited"):
        virtual.phase(name, "Succeeded")
        virtual.delete(name)
        remote.gone(name)

    lab.consumer.restore(snapshot)
    for name in ("ran", "waited"):
        virtual.phase(name, "Succeeded")
    assert not remote.api.list("pod", remote.namespace)


@pytest.mark.soak
def test_restored_provider_does_not_start_a_finished_pod_again(lab, peer):
    virtual, remote = sides_of(peering := peer())
    virtual.start("once", "true", idle=False, metadata={"annotations": {"vk/node-selector": "a=b"}})
    wait_for(lambda: virtual.get("once")["status"]["reason"] == "Unschedulable")
    snapshot = lab.provider.snapshot()
    lab.provider.kubectl("label", "node", lab.provider.node.name, "a=b")
    virtual.phase("once", "Succeeded")

    lab.provider.restore(snapshot)
    remote.gone("once")
    holds(lambda: virtual.get("once")["status"]["phase"] == "Succeeded", 1)
    assert "which may not run again" in peering.log()
