"""The commands of each page in docs/guide, as they are written but for the workloads' images."""

import pytest

from tests import manual
from tests.e2e.doctor.support import diagnosis, status
from tests.e2e.labelled.support import refusal
from tests.e2e.peering.support import PEER_SECONDS, acting_as, names
from tests.e2e.private.support import show_logs
from tests.lab import apps, image, unique, wait_for
from tests.lab.manifests import IMAGE, resource
from tests.lab.options import ROOT
from vk.kube.quantity import to_milli

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]

GPU = "nvidia.com/gpu"
# The lab has no registry, and no GPU.
STAND_INS = {
    "busybox:1.36": IMAGE,
    "nvidia/cuda:12.6.3-base-ubuntu24.04": IMAGE,
    "[nvidia-smi]": "[echo, NVIDIA-SMI]",
    "postgres:17": apps.IMAGE,
    "env: [{name: POSTGRES_HOST_AUTH_METHOD, value: trust}]": (
        f"command: [start-postgres]\n      securityContext: {{runAsUser: {apps.POSTGRES_UID}}}"
    ),
}


@pytest.fixture(scope="module")
def lab(new_lab):
    """A lab of its own, since the guides use fixed names."""
    with new_lab(distro="k3s", servers=1) as lab:
        image.load(lab)
        yield lab


@pytest.fixture
def shell(lab, tmp_path):
    """`shell(script, NAME=value)` runs a step beside the charts, and returns its output."""
    (tmp_path / "charts").symlink_to(ROOT / "charts")

    def run(script, **env):
        for written, stand_in in STAND_INS.items():
            script = script.replace(written, stand_in)
        bash = "bash", "-euo", "pipefail", "-c", script
        env = {"VK_IMAGE": image.IMAGE} | env
        return lab.run(*bash, env=env, cwd=tmp_path, timeout=PEER_SECONDS).stdout

    yield run
    show_logs(lab)
    for name in names(lab.consumer.list("node", labels="vk/peering")):
        lab.run("vk", "unpeer", name, "--remote-context=provider", "--force", check=False)
    for cluster in (lab.consumer, lab.provider):
        wait_for(lambda each=cluster: not each.list("namespace", fields="status.phase=Terminating"))


def test_getting_started_gives_logs_and_exec(shell, consumer):
    peer, run, check, remove = manual.steps("getting-started")
    shell(peer)
    said = shell(run)
    assert "hello from the provider\nexec works too\n" in said and "Running" in said
    assert "Ready" in shell(check)
    shell(remove)
    assert not consumer.find("node", "edge")


def test_a_guest_runs_a_job_and_no_admin_has_the_others_kubeconfig(shell, lab, consumer, provider):
    owner, guest = (
        str(cluster.write_kubeconfig(lab.folder / unique("kubeconfig"), "admin"))
        for cluster in (provider, consumer)
    )
    invite, accept, watch, leave, revoke = manual.steps("lending-a-cluster")
    shell(invite, KUBECONFIG=owner)
    assert shell(accept, KUBECONFIG=guest).endswith("hello from a guest\n")
    assert provider.list("pod", "ci-acme")
    assert "Accepted" in shell(watch, KUBECONFIG=owner)
    shell(leave, KUBECONFIG=guest)
    shell(revoke, KUBECONFIG=owner)
    provider.wait_gone("namespace", "ci-acme")


def test_helm_alone_installs_and_changes_a_peering(shell, consumer, provider):
    values, install, change, remove = manual.steps("installing-from-git")
    shell(values, PROVIDER_API=provider.servers[0].url)
    shell(install)
    shell(change)
    assert consumer.get("node", "edge")["metadata"]["labels"]["site"] == "edge"
    shell(remove)
    assert not consumer.find("node", "edge")


def test_a_gpu_pod_in_a_private_provider_gives_its_logs(shell, lab, consumer, provider):
    """The provider reaches only a second address of the consumer, as it would a public one."""
    provider.apply(resource("node.k8s.io/v1", "RuntimeClass", "nvidia", handler="runc"))
    gpus = {"status": {"capacity": {GPU: "1"}, "allocatable": {GPU: "1"}}}
    provider.patch("node", provider.node.name, gpus, subresource="status")
    peer, run, remove = manual.steps("private-gpu-cluster")

    with lab.firewall(consumer, provider), lab.cut(provider, consumer.servers[0].host):
        assert f'"{GPU}":"1"' in shell(peer, CONSUMER_API=f"https://{consumer.vip}:6443")
        assert status(lab, "gpu")["problems"] == []

        no_route = {"type": "NetworkUnavailable", "status": "True", "reason": "NoRouteCreated"}
        patch = {"status": {"conditions": [no_route]}}
        consumer.patch("node", "gpu", patch, subresource="status", type="strategic")
        wait_for(lambda: "network-unavailable" in str(consumer.get("node", "gpu")["spec"]))
        assert shell(run).endswith("NVIDIA-SMI\n")

        copy = provider.get("pod", "smi", "batch-gpu")["spec"]
        assert copy["runtimeClassName"] == "nvidia"
        assert copy["containers"][0]["resources"]["limits"] == {GPU: "1"}
        assert {hop["result"] for hop in diagnosis(lab, "gpu")["hops"]} == {"ok"}
        shell(remove)


def test_a_deployment_bursts_and_its_offloaded_pods_go_first(shell, consumer):
    def pods(node):
        return names(consumer.list("pod", "shop", fields=f"spec.nodeName={node}"))

    peer, scale_out, scale_in, remove = manual.steps("bursting")
    cpu = [to_milli(each["status"]["allocatable"]["cpu"]) for each in consumer.list("node")]
    shell(peer)
    shell(scale_out, REPLICAS=str(sum(cpu) // 500 + 1))
    local = next(name for node in consumer.nodes for name in pods(node.name))
    fetch = "-n", "shop", "exec", local, "--", "wget", "-qO-", "web:8080"
    assert pods("edge")
    wait_for(lambda: consumer.kubectl(*fetch).strip() in pods("edge"))
    shell(scale_in)
    wait_for(lambda: len(consumer.list("pod", "shop")) == 1)
    assert not pods("edge")
    shell(remove)


def test_a_ci_run_tests_postgresql_in_a_namespace_of_its_own(shell, lab, consumer, provider):
    apps.load(lab)
    peer, account, run, watch = manual.steps("ci-namespaces")
    with lab.firewall(consumer, provider):
        shell(peer)
        shell(account)
        runner = acting_as(consumer, token=consumer.token("ci"))
        outside = resource("v1", "Namespace", "other")
        wait_for(lambda: "denied" in refusal(runner, "POST", "/api/v1/namespaces", outside))
        said = shell(run, RUN="17", KUBECONFIG=str(runner.kubeconfig))
        assert "number of transactions actually processed: 100/100" in said
        assert not consumer.find("namespace", "ci-17")
        agents = "app.kubernetes.io/component=agent"
        home = provider.list("pod", labels=agents)[0]["metadata"]["namespace"]
        log = provider.kubectl("logs", "-n", home, "--tail=-1", f"--selector={agents}")
        assert "created the provider's namespace ci-17-edge-" in log
        wait_for(lambda: not provider.list("namespace", labels="vk/dynamic"))
        assert "Ready" in shell(watch)
