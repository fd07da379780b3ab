"""Labelled namespaces with two replicas, --network, overflow, volumes and enforced policies."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.labelled.support import Labelled, counterparts, show_logs
from tests.e2e.peering.support import Installed, names
from tests.e2e.volumes.support import claim, using, volumes_refused
from tests.e2e.workloads.support import uid
from tests.lab import holds, pod, wait_for
from tests.lab.manifests import resource
from tests.policies.support import policy
from vk.pods.moving import DELETION_COST

pytestmark = [pytest.mark.timeout(900), pytest.mark.soak]
PLACES = 6
SLOT = "example.com/slot"
SERVE = "hostname >/tmp/index.html; httpd -p 8080 -h /tmp"


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(policies=True) as lab:
        yield lab


@pytest.fixture(scope="module")
def installed(lab):
    flags = "--network", "--volumes", f"--dynamic-namespaces={PLACES}", f"--resource={SLOT}=10"
    with Installed(lab, *flags, lingerSeconds=0, gateway={"replicas": 1}) as edge:
        edge.peer()
        yield edge


@pytest.fixture
def edge(installed):
    yield installed
    show_logs(installed, installed.homes.values())
    for name in names(installed.consumer.list("namespace", labels=f"offload.vk/{installed.name}")):
        installed.consumer.delete("namespace", name)


def test_overflow_by_label_fills_the_real_node_first_and_scales_in_on_the_virtual(edge, consumer):
    def offer(amount):
        room = {"status": {field: {SLOT: amount} for field in ("capacity", "allocatable")}}
        for cluster in (consumer, edge.provider):
            cluster.patch("node", cluster.node.name, room, subresource="status")

    def runs_on(*virtual):
        found = [
            (p["spec"].get("nodeName") == edge.name, p["status"]["phase"]) for p in run.pods("web")
        ]
        assert sorted(found) == [(each, "Running") for each in virtual], run.warnings()
        return True

    def in_slot(name, **fields):
        return pod(name, container={"resources": {"limits": {SLOT: "1"}}}, **fields)

    labels = {"app": "web"}
    template = {"metadata": {"labels": labels}, "spec": in_slot("web")["spec"]}
    spec = {"replicas": 3, "selector": {"matchLabels": labels}, "template": template}
    offer("2")
    try:
        run = Labelled(edge, mode="overflow")
        run.make(resource("apps/v1", "Deployment", "web", spec=spec))
        wait_for(lambda: runs_on(False, False, True))
        (overflowed,) = (each for each in run.pods("web") if each["spec"]["nodeName"] == edge.name)
        run.ready(overflowed["metadata"]["name"])
        assert overflowed["metadata"]["annotations"][DELETION_COST] == "-1"

        unconfined = {"seccompProfile": {"type": "Unconfined"}}
        refused = run.api.create(in_slot("refused", securityContext=unconfined), run.namespace)
        assert "PodSecurity" in refused["metadata"]["annotations"]["vk/not-overflowing"]
        run.patch("web", {"spec": {"replicas": 2}}, "deployment")
        wait_for(lambda: runs_on(False, False))
        assert "nodeName" not in run.get("refused")["spec"]
    finally:
        offer(None)


def test_a_policy_of_the_same_apply_protects_the_first_pod_from_clients_on_both_sides(edge):
    def client(name, place=None, **labels):
        return pod(name, metadata={"labels": labels | ({"vk/place": place} if place else {})})

    def reaches(name):
        return run.shell(name, "timeout 3 wget -qO- web:8080 || true") == "web\n"

    friends = [{"from": [{"podSelector": {"matchLabels": {"role": "friend"}}}]}]
    run = Labelled(edge).make(
        policy("web", podSelector={"matchLabels": {"app": "web"}}, ingress=friends),
        resource(
            "v1", "Service", "web", spec={"selector": {"app": "web"}, "ports": [{"port": 8080}]}
        ),
        pod("web", SERVE, metadata={"labels": {"app": "web"}}),
        client("far-friend", role="friend"),
        client("near-friend", "manual", role="friend"),
        client("far-stranger"),
        client("near-stranger", "manual"),
    )
    counterpart = run.counterpart("web")
    made = edge.provider.get("pod", "web", counterpart)["metadata"]["creationTimestamp"]
    copies = edge.provider.list("networkpolicy", counterpart)
    assert copies and min(each["metadata"]["creationTimestamp"] for each in copies) <= made
    for side in ("far", "near"):
        for role in ("friend", "stranger"):
            is_far = run.ready(f"{side}-{role}")["spec"]["nodeName"] == edge.name
            assert is_far == (side == "far")
        wait_for(lambda s=side: reaches(f"{s}-friend"))
        assert not reaches(f"{side}-stranger")

    run.label(None)  # Its pods stay, and so must their protection.
    wait_for(lambda: "Draining" in edge.lab.run("vk", "status", edge.name, check=False).stdout)
    holds(lambda: not reaches("far-stranger") and not reaches("near-stranger"), 3)
    assert reaches("far-friend") and reaches("near-friend")
    run.delete("web", "networkpolicy")
    wait_for(lambda: reaches("far-stranger") and reaches("near-stranger"))

    run.apply(policy("closed", ingress=[]))
    wait_for(lambda: not reaches("far-friend"))
    for name in ("web", "far-friend", "far-stranger"):
        run.delete(name)
    edge.provider.wait_gone("namespace", counterpart)  # The policy's copy does not keep it.
    run.remove()


def test_a_namespace_that_is_deleted_while_its_claim_is_provisioned_frees_its_place(edge):
    with volumes_refused(edge.consumer, edge.name):
        run = Labelled(edge).with_a_file("true")
        run.event("data", "ProvisioningFailed", "no volumes today")
        (counterpart,) = (each for each in counterparts(edge) if each.startswith(run.namespace))
        assert edge.provider.list("pvc", counterpart)
        run.remove()
        edge.provider.wait_gone("namespace", counterpart)


def test_a_failover_amid_namespaces_that_come_and_go_loses_and_leaves_nothing(edge, consumer):
    def come_and_go(number):
        script = "echo ran >>/data/file; cat /data/file"
        once = pod("one", script, idle=False, **using("data"))
        run = Labelled(edge).make(claim("data"), once)
        if number in (2, 7):
            holder = consumer.get("lease", edge.name, "kube-node-lease")["spec"]["holderIdentity"]
            (leader,) = (each for each in names(edge.replicas()) if each in holder)
            consumer.delete("pod", leader, edge.home, grace=0 if number == 2 else None)
        consumer.wait_phase("one", "Succeeded", run.namespace, timeout=240)
        assert wait_for(lambda: run.logs("one")) == "ran\n"
        run.remove()

    stays = Labelled(edge).with_a_file("echo kept >/data/file")
    kept = stays.counterpart()
    copy, replicas = uid(edge.provider.get("pod", "one", kept)), names(edge.replicas())
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(come_and_go, range(10)))
    assert len(replicas) == 2 and replicas != names(edge.replicas())
    wait_for(lambda: counterparts(edge) == {kept}, timeout=240)
    assert len(consumer.list("pv", labels=f"vk/peering={edge.name}")) == 1
    assert uid(edge.provider.get("pod", "one", kept)) == copy
    assert stays.shell("one", "cat /data/file") == "kept\n"
