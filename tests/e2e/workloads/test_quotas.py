"""The node offers no more than the provider's quotas leave."""

from tests.e2e.doctor import support as doctor
from tests.e2e.workloads.support import sides_of
from tests.lab import wait_for
from tests.lab.manifests import condition, resource

QUARTER = {"container": {"resources": {"requests": {"cpu": "250m"}}}}


def test_pods_beyond_a_quota_stay_off_the_node(lab, peer, consumer):
    edge = peer("--cpu=8")
    virtual, remote = sides_of(edge)

    def limit(cpu, offered):
        remote.apply(resource("v1", "ResourceQuota", "cap", spec={"hard": {"requests.cpu": cpu}}))
        wait_for(lambda: consumer.get("node", edge.name)["status"]["allocatable"]["cpu"] == offered)

    def states():
        found = (
            condition(pod, "PodScheduled").get("reason") or pod["status"]["phase"]
            for pod in virtual.pods("q")
        )
        return sorted(found)

    limit("300m", "300m")
    virtual.control("Deployment", "q", template=QUARTER, replicas=3)
    wait_for(lambda: states() == ["Running", "Unschedulable", "Unschedulable"])
    limit("550m", "550m")
    wait_for(lambda: states() == ["Running", "Running", "Unschedulable"])

    remote.start("the-providers-own", container={"resources": {"requests": {"cpu": "50m"}}})
    limit("550m", "500m")
    virtual.delete("q", "deployment")
    limit("50m", "0")
    assert "quotas leave no cpu" in wait_for(lambda: doctor.status(lab, edge.name)["problems"])[0]
    remote.delete("cap", "resourcequota")
    wait_for(lambda: consumer.get("node", edge.name)["status"]["allocatable"]["cpu"] == "8")
