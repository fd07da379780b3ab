"""One `vk peer --reuse-values` upgrades a peering that was made with two kubeconfigs."""

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.doctor import support as doctor
from tests.e2e.peering.support import Installed, refusal, secret_data
from tests.e2e.upgrade.support import (
    EveryFeature,
    Workloads,
    as_released,
    dns_ports,
    every_feature,
    upgrade_by_vk_peer,
)
from tests.e2e.volumes.support import CLAIM, Disks, claim, using
from tests.lab import wait_for
from vk.pods.moving import SAFE_TO_EVICT

pytestmark = pytest.mark.timeout(900)  # It may have to build both images.


def keys(edge):
    """The node's certificate, and the link's."""
    home = edge.homes["consumer"]
    link = secret_data(edge.consumer, f"vk-{edge.name}-link", home)
    return edge.keys()["client.pem"], link["tls.crt"], link["peer.crt"]


def test_every_feature_comes_through_and_no_pod_restarts(lab, release):
    with Installed(lab, "--cpu=7", **LIGHT) as edge:
        with as_released(edge, release):
            edge.peer(*every_feature(edge))
        workloads, before = EveryFeature(edge), keys(edge)

        upgrade_by_vk_peer(edge, *edge.clusters)

        running = ("pod", "once", edge.remote_namespace)
        wait_for(lambda: SAFE_TO_EVICT in edge.provider.get(*running)["metadata"]["annotations"])
        workloads.check_all_follows()
        workloads.check_rights_were_handed_over()  # The soak waits for the old tokens to go.
        workloads.check_it_is_as_a_new_peering()
        assert keys(edge) == before
        wait_for(lambda: dns_ports(edge) == {53})
        assert edge.consumer.get("node", edge.name)["status"]["capacity"]["cpu"] == "7"
        # An invitation's default terms would refuse this pod.
        beyond = {"annotations": {"vk/tolerations": "gpu"}}
        edge.run_pod("unlimited", metadata=beyond, terminationGracePeriodSeconds=7200)
        assert not edge.provider.list("resourcequota", edge.remote_namespace)
        assert not edge.provider.list("networkpolicy", edge.remote_namespace)
        workloads.check_they_finish_and_can_be_deleted()
        edge.unpeer("--delete-volumes", "--force")
        wait_for(lambda: edge.traces() == [], "the last namespace to go")


@pytest.mark.soak
def test_what_only_the_consumer_has_and_a_loose_level_in_the_provider_stay(lab, release):
    """Before that, today's commands must serve the peering as it is, or refuse and do no harm."""
    only_here = {"kubernetes.io/hostname": lab.consumer.node.name}
    with Installed(lab, "--pod-security=privileged", nodeSelector=only_here, **LIGHT) as edge:
        with as_released(edge, release):
            edge.peer()
        workloads = Workloads(edge)
        assert doctor.status(lab, edge.name)["problems"] == []
        doctor.healthy(lab, edge.name, *edge.clusters)
        assert "--image" in refusal(lab.run("vk", "offload", edge.name, "more", check=False))

        upgrade_by_vk_peer(edge)

        workloads.check_all_follows()
        workloads.check_rights_were_handed_over()
        assert [each["spec"]["nodeSelector"] for each in edge.replicas()] == [only_here]
        edge.run_pod("privileged", container={"securityContext": {"privileged": True}})


@pytest.mark.soak
def test_the_first_release_upgrades_too(lab, first_release):
    with Installed(lab, replicas=1, lingerSeconds=0) as edge:
        with as_released(edge, first_release):
            edge.peer()
        workloads, before = Workloads(edge), edge.keys()["client.pem"]

        edge.peer()

        workloads.check_all_follows()
        workloads.check_it_is_as_a_new_peering()
        assert edge.keys()["client.pem"] == before
        workloads.check_they_finish_and_can_be_deleted()
        edge.unpeer()
        wait_for(lambda: edge.traces() == [], "the last namespace to go")


@pytest.mark.soak
def test_claims_that_were_bound_writable_stay_so_and_no_other_becomes_so(lab, release):
    """In the release, `vk/shared=true` allowed writing."""
    with Installed(lab, "--volumes", **LIGHT) as edge:
        with as_released(edge, release):
            edge.peer()
        disks = Disks(edge)
        for name, mode in (("recovered", "ReadWriteOnce"), ("dataset", "ReadOnlyMany")):
            disks.remote.apply(claim(name, metadata={"labels": {"vk/shared": "true"}}))
            disks.ask(name, metadata={"annotations": {"vk/remote-claim": name}}, accessModes=[mode])
        before = [disks.ready(name)["metadata"]["uid"] for name in ("recovered", "dataset")]

        def label(name):
            return disks.remote.get(name, CLAIM)["metadata"]["labels"]["vk/shared"]

        def writes(pod):
            disks.start(pod, **using("recovered"))
            disks.ready(pod)
            return disks.shell(pod, "touch /data/x && echo yes || echo no") == "yes\n"

        said = edge.peer().stderr
        assert f"{edge.remote_namespace}/recovered vk/shared=read-write" in said
        assert "dataset" not in said
        wait_for(lambda: label("recovered") == "read-write")
        disks.event("recovered", "ClaimRelabelled")
        assert writes("after") and label("dataset") == "true"
        assert [disks.ready(name)["metadata"]["uid"] for name in ("recovered", "dataset")] == before

        disks.remote.patch("recovered", {"metadata": {"labels": {"vk/shared": "true"}}}, CLAIM)
        assert "relabel" not in edge.peer().stderr
        assert not writes("later")
