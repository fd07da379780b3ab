"""Pods that tolerate every taint, and never asked for the node, end up on a real one."""

import pytest

from tests.e2e.workloads.support import Side, sides_of, uid
from tests.lab import holds, wait_for
from tests.lab.manifests import condition

EVERYTHING = {"runtimeClassName": None, "tolerations": [{"operator": "Exists"}]}


def mirror_pods(peering):
    return peering.consumer.list("pod", "kube-system", labels=f"vk/peering={peering.name}")


@pytest.fixture(scope="module", autouse=True)
def _guarded(peering):
    wait_for(lambda: mirror_pods(peering))


def nodes_of(side, app):
    return [each["spec"].get("nodeName") for each in side.pods(app)]


def test_bare_pods_and_jobs_of_other_namespaces_never_come(peering, real):
    for number in range(3):
        real.start(f"bare-{number}", metadata={"labels": {"app": "bare"}}, **EVERYTHING)
    real.control("Job", "once", "true", template=EVERYTHING, backoffLimit=0)
    wait_for(lambda: real.get("once", "job")["status"]["succeeded"] == 1)
    wait_for(lambda: all(nodes_of(real, "bare")))
    assert peering.name not in nodes_of(real, "bare")


@pytest.mark.parametrize("kind", ["Deployment", "StatefulSet"])
def test_workload_that_came_is_kept_off_without_a_loop(peering, side, remote, kind):
    """It wants a node to each pod, so the virtual node is the only one that fits the second."""
    name = kind.lower()
    term = {
        "topologyKey": "kubernetes.io/hostname",
        "labelSelector": {"matchLabels": {"app": name}},
    }
    apart = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [term]}}
    side.control(kind, name, template=EVERYTHING | {"affinity": apart}, replicas=2)

    def settled():
        pods = side.pods(name)
        assert peering.name not in nodes_of(side, name)
        assert sorted(condition(each, "PodScheduled")["status"] for each in pods) == [
            "False",
            "True",
        ]
        return sorted(map(uid, pods))

    pods = wait_for(settled)
    holds(lambda: settled() == pods, 2)
    assert not remote.pods(name)
    wait_for(lambda: len(mirror_pods(peering)) == 1)

    side.start(f"asks-{name}", runtimeClassName=peering.name, metadata={"labels": {"a": "b"}})
    wait_for(lambda: condition(side.get(f"asks-{name}"), "vk/Offloaded"))
    side.delete(name, kind)


def test_mirror_pod_comes_back_and_says_what_it_is(peering):
    system = Side(peering.consumer, "kube-system")
    (before,) = mirror_pods(peering)
    system.delete(before["metadata"]["name"])
    (after,) = wait_for(lambda: [p for p in mirror_pods(peering) if uid(p) != uid(before)])
    system.ready(after["metadata"]["name"])
    assert system.kubectl("logs", after["metadata"]["name"]).startswith("This pod runs nothing.")


def test_daemon_set_that_asks_for_the_node_runs_there(peering, virtual, remote):
    asks = EVERYTHING | {"nodeSelector": {"vk/virtual-node": peering.name}}
    virtual.control("DaemonSet", "wanted", template=asks)
    name = wait_for(lambda: virtual.pods("wanted"))[0]["metadata"]["name"]
    virtual.ready(name)
    assert remote.get(name)["status"]["phase"] == "Running"


@pytest.mark.soak
def test_placeholders_take_no_room_and_roll_on_a_full_node(peer):
    peering = peer("--pods=1", "--cpu=100m")
    virtual, _ = sides_of(peering)
    asks = {"container": {"resources": {"requests": {"cpu": "100m"}}}}
    wait_for(lambda: mirror_pods(peering))
    here = {"nodeSelector": {"kubernetes.io/hostname": peering.name}}
    virtual.control("DaemonSet", "agent", template=EVERYTHING | here | asks)
    wait_for(lambda: virtual.get("agent", "daemonset")["status"]["numberReady"] == 1)
    virtual.start("fills", **asks)
    virtual.ready("fills")
    virtual.kubectl("rollout", "restart", "daemonset/agent")
    virtual.kubectl("rollout", "status", "daemonset/agent", "--timeout=90s")
    virtual.start("extra", **asks)
    virtual.event("extra", "FailedScheduling")
