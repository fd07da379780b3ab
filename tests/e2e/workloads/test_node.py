"""What the node offers and reports, and the flags that shape its pods."""

import pytest

from tests.e2e.workloads.support import Side, sides_of
from tests.lab import Peering, unique, wait_for
from tests.lab.manifests import resource

GPU = "example.com/gpu"


@pytest.fixture(scope="module")
def pool(lab):
    """Provider nodes with no kubelet, which only a peering that asks for them counts."""
    name = unique("pool")

    def add(suffix, arch, cpu, *, taints=(), **spec):
        node = resource("v1", "Node", f"{name}-{suffix}")
        node["metadata"]["labels"] = {"pool": name, "kubernetes.io/arch": arch}
        node["spec"] = {"taints": [{"key": k, "effect": "NoSchedule"} for k in (name, *taints)]}
        node["spec"] |= spec
        room = {"cpu": cpu, "memory": "8Gi", "pods": "10", GPU: "2"}
        ready = [{"type": "Ready", "status": "True"}]
        node["status"] = {"capacity": room, "allocatable": room, "conditions": ready}
        lab.provider.create(node)

    yield name, add
    for node in lab.provider.list("node", labels=f"pool={name}"):
        lab.provider.delete("node", node["metadata"]["name"])


@pytest.fixture(scope="module")
def peering(lab):
    flags = "--routed-pod-network", "--autonomy", "--pod-api-server=https://api.example:8443"
    flags += "--cpu=1500m", "--memory=1024Mi", "--pods=7", f"--resource={GPU}=3"
    with Peering(lab, *flags, "--node-ip", lab.workstation_ip) as shared:
        own = [{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 60}]
        shared.run_pod("busy", "while :; do sleep 0.05; done &", tolerations=own)
        yield shared


def test_allocatable_is_what_usable_nodes_of_one_architecture_have_free(peer, pool, provider):
    name, add = pool
    provider.apply(resource("node.k8s.io/v1", "RuntimeClass", name, handler="runc"))
    add("a", "arm64", "4")
    add("b", "arm64", "2")
    add("cordoned", "arm64", "64", unschedulable=True)
    add("tainted", "arm64", "64", taints=["other"])
    add("small", "amd64", "1")
    placed = f"--remote-node-selector=pool={name}", f"--remote-toleration={name}"
    peering = peer(*placed, f"--remote-runtime-class={name}")
    virtual, remote = sides_of(peering)

    def allocatable():
        return virtual.get(peering.name, "node")["status"]["allocatable"]

    wait_for(lambda: allocatable() == {"cpu": "6", "memory": "16Gi", "pods": "20", GPU: "4"})
    node = virtual.get(peering.name, "node")
    assert node["status"]["nodeInfo"]["architecture"] == "arm64"
    assert node["metadata"]["labels"]["kubernetes.io/arch"] == "arm64"

    asks = {"resources": {"limits": {"cpu": "500m", GPU: "1"}}}
    virtual.start("ours", container=asks)
    spec = wait_for(lambda: remote.get("ours"))["spec"]
    assert spec["nodeSelector"].items() >= {"pool": name, "kubernetes.io/arch": "arm64"}.items()
    assert spec["runtimeClassName"] == name
    Side(provider, remote.namespace).start("theirs", container=asks, nodeName=f"{name}-a")
    wait_for(lambda: allocatable() == {"cpu": "5500m", "memory": "16Gi", "pods": "19", GPU: "3"})
    remote.delete("theirs", grace=0)
    wait_for(lambda: allocatable()["cpu"] == "6")
    absurd = {"resources": {"requests": {"memory": "1e102"}}}
    remote.start("absurd", container=absurd, nodeName=f"{name}-a")
    wait_for(lambda: allocatable()["memory"] == "8Gi")
    remote.delete("absurd", grace=0)


def test_flags_override_what_the_provider_has(peering, virtual):
    wanted = {"cpu": "1500m", "memory": "1Gi", "pods": "7", GPU: "3"}
    assert virtual.get(peering.name, "node")["status"]["allocatable"].items() >= wanted.items()


def test_routed_pod_network_reports_the_pod_ip(virtual, remote):
    assert virtual.get("busy")["status"]["podIP"] == remote.get("busy")["status"]["podIP"]


def test_host_ip_is_the_nodes_address(lab, virtual):
    assert virtual.get("busy")["status"]["hostIP"] == lab.workstation_ip


def test_flag_sets_the_api_address(virtual):
    seen = virtual.shell("busy", "echo $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT")
    assert seen == "api.example 8443\n"


def test_autonomy_lifts_even_a_pods_own_time_limit(virtual):
    def outages():
        tolerations = virtual.get("busy")["spec"]["tolerations"]
        return [t.get("tolerationSeconds") for t in tolerations if t.get("effect") == "NoExecute"]

    wait_for(lambda: outages() == [None])


def test_kubelet_lists_pods_under_consumer_names(peering, consumer):
    listed = consumer.request("GET", f"/api/v1/nodes/{peering.name}/proxy/pods")["items"]
    assert (peering.namespace, "busy") in [
        (each["metadata"]["namespace"], each["metadata"]["name"]) for each in listed
    ]


@pytest.mark.soak
@pytest.mark.timeout(2400)  # It may have to be built first.
def test_kubectl_top_works_with_the_real_metrics_server(peering, virtual, consumer, provider):
    proxy = f"/api/v1/nodes/{peering.name}/proxy"
    assert consumer.request("GET", f"{proxy}/stats/summary")["node"]["nodeName"] == peering.name
    provider.start_metrics_server()
    consumer.start_metrics_server()
    name, cpu, _ = wait_for(lambda: virtual.kubectl("top", "pod", "--no-headers")).split()
    assert name == "busy"
    assert 0 < int(cpu.removesuffix("m")) < 1000
    wait_for(lambda: virtual.kubectl("top", "node", peering.name))
    (usage,) = consumer.request("GET", f"{proxy}/stats/summary")["pods"]
    assert (usage["podRef"]["namespace"], usage["podRef"]["name"]) == (peering.namespace, "busy")
    assert usage["memory"]["workingSetBytes"] > 0
