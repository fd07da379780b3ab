"""What keeps pods off the node, what other controllers see of it, and the remedies for both."""

import asyncio
import re
import shlex

import pytest

from tests.e2e.doctor.support import diagnosis, status
from tests.lab import pod, unique, wait_for
from tests.lab.manifests import condition, resource
from vk.kube import kubeconfig
from vk.kube.api import Api
from vk.node import objects
from vk.node.registration import Registration

ARCH = "kubernetes.io/arch"


def quoted(finding, start):
    """The part of a remedy that a user would paste."""
    return re.search(f"`({start}[^`]*)`", finding["remedy"])[1]


def test_taints_and_a_cordon_are_named_and_their_remedies_work_when_pasted(lab, consumer, peering):
    name = peering.name
    older = {
        "scheduling": {"tolerations": objects.runtime_class(name)["scheduling"]["tolerations"][:1]}
    }
    consumer.patch("runtimeclass", name, older)
    cilium = "node.cilium.io/agent-not-ready:NoExecute"
    consumer.kubectl("taint", "node", name, cilium, "example.com/team=a:NoSchedule")
    consumer.kubectl("cordon", name)

    problems = diagnosis(lab, name)["problems"]
    assert [each["name"] for each in problems] == ["cordon", "taint", "taint"]
    assert status(lab, name)["problems"] == ["{detail}. {remedy}".format_map(p) for p in problems]
    text = lab.run("vk", "doctor", name, check=False).stdout
    assert "pods may not run: cordon, taint" in text and "example.com/team=a:NoSchedule" in text

    for each in problems:
        lab.run("sh", "-c", quoted(each, "kubectl"))
    # As a cloud's route controller does. Kubernetes then adds the taint.
    no_route = {"type": "NetworkUnavailable", "status": "True", "reason": "NoRouteCreated"}
    patch = {"status": {"conditions": [no_route]}}
    consumer.patch("node", name, patch, subresource="status", type="strategic")
    wait_for(lambda: "network-unavailable" in str(consumer.get("node", name)["spec"]["taints"]))
    peering.run_pod("hello")
    assert diagnosis(lab, name)["problems"] == []


def test_a_missing_runtime_class_is_named_and_a_restart_brings_it_back(lab, consumer, peering):
    consumer.delete("runtimeclass", peering.name)
    (problem,) = diagnosis(lab, peering.name)["problems"]
    assert f"Restart `vk run {peering.name}`" in problem["remedy"]
    peering.restart(wait=False)
    wait_for(lambda: status(lab, peering.name)["problems"] == [])


def test_held_pods_are_counted_by_reason(lab, consumer, peering):
    missing = {"envFrom": [{"configMapRef": {"name": "absent"}}]}
    consumer.apply(
        peering.pod("first", container=missing),
        peering.pod("second", container=missing),
        peering.pod("nowhere", metadata={"annotations": {"vk/node-selector": "no=such"}}),
    )
    wait_for(lambda: status(lab, peering.name)["held"] == {"MissingConfig": 2, "Unschedulable": 1})
    rows = [line.split() for line in lab.run("vk", "status", peering.name).stdout.splitlines()]
    assert [peering.name, "MissingConfig", "2"] in rows


def test_room_that_a_placeholder_asks_for_is_given_back(consumer, peer):
    peering = peer("--cpu=1")
    template = pod(
        "agent",
        container={"resources": {"requests": {"cpu": "300m"}}},
        nodeSelector={"kubernetes.io/hostname": peering.name},
        tolerations=[{"operator": "Exists"}],
    )
    labels = {"app": "agent"}
    spec = {
        "selector": {"matchLabels": labels},
        "template": {"metadata": {"labels": labels}, "spec": template["spec"]},
    }
    consumer.apply(resource("apps/v1", "DaemonSet", "agent", peering.namespace, spec=spec))

    def cpu(field):
        return consumer.get("node", peering.name)["status"][field]["cpu"]

    wait_for(lambda: cpu("allocatable") == "1300m")
    assert cpu("capacity") == "1300m"


@pytest.fixture
def pool(provider):
    """A label that only a tainted node of the provider has, as its control plane might."""
    name = unique("pool")
    node = resource("v1", "Node", name, spec={"taints": [{"key": name, "effect": "NoSchedule"}]})
    node["metadata"]["labels"] = {name: "yes"}
    provider.create(node)
    yield name
    provider.delete("node", name)


@pytest.mark.soak
def test_provider_with_no_usable_node_sees_a_pending_pod_once_room_is_offered(
    lab, consumer, provider, peer, pool
):
    peering = peer(f"--remote-node-selector={pool}=yes")
    (problem,) = wait_for(lambda: diagnosis(lab, peering.name)["problems"])
    assert problem["detail"].startswith("the node offers no cpu, no memory, no pods")
    assert ARCH not in consumer.get("node", peering.name)["metadata"]["labels"]

    provider.delete("node", pool)
    peering.flags += shlex.split(quoted(problem, "--cpu"))
    peering.restart()
    consumer.apply(peering.pod("work", container={"resources": {"requests": {"cpu": "10m"}}}))

    def pending():
        copy = provider.get("pod", "work", peering.remote_namespace)
        return condition(copy, "PodScheduled").get("reason") == "Unschedulable"

    wait_for(pending, "the pod that an autoscaler looks for")
    assert diagnosis(lab, peering.name)["problems"] == []
    real = provider.list("node", labels="kubernetes.io/os=linux")[0]["metadata"]
    provider.kubectl("label", "node", real["name"], f"{pool}=yes")  # The pool has grown.
    try:
        consumer.wait_ready("pod", "work", peering.namespace)
        wait_for(lambda: ARCH in consumer.get("node", peering.name)["metadata"]["labels"])
    finally:
        provider.kubectl("label", "node", real["name"], f"{pool}-")

    peering.restart()  # With the pool at zero again.
    consumer.apply(peering.pod("later"))
    later = wait_for(lambda: provider.get("pod", "later", peering.remote_namespace))
    assert later["spec"]["nodeSelector"][ARCH] == real["labels"][ARCH]


@pytest.fixture
def plan(consumer):
    """The agent plan from the documentation of k3s, with no controller behind it."""
    schema = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "upgrade.cattle.io",
        "scope": "Namespaced",
        "names": {"kind": "Plan", "plural": "plans"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": schema}],
    }
    kind, name = "CustomResourceDefinition", "plans.upgrade.cattle.io"
    consumer.create(resource("apiextensions.k8s.io/v1", kind, name, spec=spec))
    agents = {"key": "node-role.kubernetes.io/control-plane", "operator": "DoesNotExist"}
    spec = {"nodeSelector": {"matchExpressions": [agents]}}
    manifest = resource("upgrade.cattle.io/v1", "Plan", "agent-plan", spec=spec)
    path = "/apis/upgrade.cattle.io/v1/namespaces/default/plans"
    wait_for(lambda: consumer.request("POST", path, manifest))
    yield
    consumer.kubectl("delete", "crd", name)


@pytest.mark.soak
def test_the_label_that_stops_an_upgrade_plan_lasts_as_long_as_it_is_given(
    lab, consumer, peer, plan
):
    peering = peer()
    name, key = peering.name, "plan.upgrade.cattle.io/agent-plan"

    def labels():
        return consumer.get("node", name)["metadata"]["labels"]

    (warning,) = diagnosis(lab, name)["warnings"]
    assert "default/agent-plan" in warning["detail"]
    peering.flags = shlex.split(quoted(warning, "--node-label"))
    peering.restart()
    wait_for(lambda: diagnosis(lab, name)["warnings"] == [])
    consumer.delete("node", name)
    assert wait_for(labels)[key] == "disabled"

    consumer.kubectl("label", "node", name, "admin=mine")
    peering.flags = []
    peering.restart()
    wait_for(lambda: key not in labels())
    assert labels().items() >= {"admin": "mine", "cattle.rancher.io/node-status": "ignore"}.items()


def test_the_node_is_written_though_its_own_cache_has_stopped(lab, consumer):
    name, report = unique("edge"), {}

    def facts():
        return objects.DesiredNode(None, 10250, None, "", None, [], dict(report))

    def written():
        node = consumer.get("node", name)
        return "stale" in node["metadata"]["annotations"]["vk/report"]

    async def scenario():
        access = kubeconfig.load("consumer", None, "consumer")
        async with Api(access) as api, asyncio.TaskGroup() as group:
            registration = Registration(api, name)
            following = group.create_task(registration.cache.run())
            writing = group.create_task(registration.run(facts))
            await asyncio.to_thread(wait_for, lambda: registration.node)
            following.cancel()
            await asyncio.to_thread(consumer.kubectl, "label", "node", name, "unseen=yes")
            report["stale"] = ["the consumer's nodes"]
            await asyncio.to_thread(wait_for, written)
            writing.cancel()

    try:
        asyncio.run(scenario())
        assert consumer.get("node", name)["metadata"]["labels"]["unseen"] == "yes"
    finally:
        consumer.delete("node", name)
