"""--place sends manifests that know nothing of vk to the node."""

from contextlib import contextmanager, nullcontext

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.doctor import support as doctor
from tests.e2e.peering.support import PEER_SECONDS, Installed, Reused, refusal
from tests.e2e.workloads.support import Side
from tests.lab import Peering, unique, wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import condition

pytestmark = pytest.mark.timeout(900)
SLOT = "example.com/slot"
REAL_SLOTS = 12  # More than a Deployment's spreading would leave on one node.
IN_SLOT = {"container": {"resources": {"limits": {SLOT: "1"}, "requests": {"cpu": "50m"}}}}


@pytest.fixture(
    scope="module", params=["consumer", pytest.param("provider", marks=pytest.mark.soak)]
)
def reused(lab, request):
    @contextmanager
    def installed():
        closed = lab.firewall(lab.consumer, lab.provider) if request.param == "provider" else None
        with closed or nullcontext(), Installed(lab, run_on=request.param, **LIGHT) as edge:
            edge.spill = lab.consumer.create_namespace(unique("spill"))
            flags = ["--yes", f"--place={edge.spill}=overflow", f"--resource={SLOT}=100"]
            edge.peer(*flags, offload=[edge.namespace, edge.spill])
            place = ["vk", "offload", edge.name, edge.namespace, "--place=always"]
            assert "go to it from now on" in lab.run(*place, timeout=PEER_SECONDS).stdout
            yield edge
        lab.consumer.delete("namespace", edge.spill)

    with Reused(installed) as reused:
        yield reused


@pytest.fixture
def edge(reused):
    return reused.get()


def node_of(side, name):
    return wait_for(lambda: side.get(name)["spec"]["nodeName"])


def test_always_takes_every_new_pod_but_those_that_opt_out_or_cannot_come(
    edge, consumer, namespace
):
    side, real = Side(consumer, edge.namespace), consumer.node.name
    side.start("plain")
    assert side.ready("plain")["spec"]["nodeName"] == edge.name and edge.copy_uid("plain")
    side.start("stays", metadata={"labels": {"vk/place": "manual"}})
    side.start("named", nodeName=real)
    side.control("DaemonSet", "agent")
    (agent,) = wait_for(lambda: side.pods("agent"))
    assert {node_of(side, name) for name in ("stays", "named", agent["metadata"]["name"])} == {real}
    assert "vk/virtual-node" not in str(agent["spec"])
    assert "vk/virtual-node" not in str(Side(consumer, namespace).start("elsewhere")["spec"])

    here = {
        "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [real]}]
    }
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}}
    assert side.start("picky", affinity={"nodeAffinity": required})["spec"]["affinity"] == {
        "nodeAffinity": required
    }
    wait_for(lambda: condition(side.get("picky"), "PodScheduled")["reason"] == "Unschedulable")
    side.delete("agent", "daemonset")


def test_overflow_fills_the_real_node_first_even_for_a_deployment_that_spreads(edge, consumer):
    def offer(amount):
        room = {"status": {field: {SLOT: amount} for field in ("capacity", "allocatable")}}
        consumer.patch("node", consumer.node.name, room, subresource="status")

    def on_the_node(replicas):
        side.patch("web", {"spec": {"replicas": replicas}}, "deployment")
        wait_for(lambda: sum("nodeName" in p["spec"] for p in side.pods("web")) == replicas)
        return sum(pod["spec"]["nodeName"] == edge.name for pod in side.pods("web"))

    side = Side(consumer, edge.spill)
    offer(str(REAL_SLOTS))
    try:
        side.control("Deployment", "web", template=IN_SLOT, replicas=0)
        assert on_the_node(REAL_SLOTS) == 0
        assert on_the_node(REAL_SLOTS + 2) == 2
    finally:
        side.delete("web", "deployment")
        offer(None)


def test_while_vk_is_away_overflow_still_starts_pods_and_unpeer_removes_the_webhook_first(
    lab, edge, consumer, reused, request
):
    request.addfinalizer(reused.close)
    always, overflow = Side(consumer, edge.namespace), Side(consumer, edge.spill)
    always.control("Deployment", "moving")
    wait_for(lambda: always.pods("moving")[0]["spec"]["nodeName"] == edge.name)
    home, webhook = edge.homes["consumer"], f"vk-{edge.name}-webhook"
    consumer.patch("deployment", webhook, {"spec": {"replicas": 0}}, home)
    wait_for(lambda: not consumer.list("pod", home, labels="app.kubernetes.io/component=webhook"))

    overflow.start("meanwhile")
    assert overflow.ready("meanwhile")["spec"]["nodeName"] == consumer.node.name
    with pytest.raises(ApiError, match=f"always.{edge.name}.vk"):
        always.start("refused")
    assert [each["name"] for each in doctor.diagnosis(lab, edge.name)["problems"]] == ["webhook"]

    edge.unpeer("--drain")
    (moved,) = always.pods("moving")
    assert always.ready(moved["metadata"]["name"])["spec"]["nodeName"] == consumer.node.name
    wait_for(lambda: edge.traces() == [])


def test_a_vk_run_says_why_it_cannot_place_pods(lab, peering):
    by_hand = Peering(lab, "--place=default=always")
    assert "needs an admission webhook" in refusal(lab.run(*by_hand.command, check=False))
    done = lab.run("vk", "offload", peering.name, peering.namespace, "--place=always", check=False)
    assert "If `vk run` has it" in refusal(done)
