"""The chart with helm and kubectl alone, as docs/peering.md describes it."""

import base64
import json
import re
from contextlib import contextmanager

import pytest

from tests.e2e.peering import support
from tests.e2e.peering.support import Installed, Reused, names, secret_data
from tests.lab import CommandFailed, image, pod, tools, wait_for
from tests.lab.manifests import resource
from tests.lab.options import ROOT
from tests.lab.pki import write_json
from vk.peering.names import FINALIZER

pytestmark = pytest.mark.timeout(900)  # The first may have to build the image.
# `vk peer`'s own tests run helm 4.
MAJORS = [3, pytest.param(4, marks=pytest.mark.soak)]


class Charted(Installed):
    def __init__(self, lab, major, run_on="consumer"):
        super().__init__(lab, run_on=run_on)
        self.program = tools.helm(major)
        self.homes = dict.fromkeys(self.homes, f"gitops-{self.name}")
        values = {"name": self.name, "image": self.image, "offload": [self.namespace]}
        values |= {"consumerId": self.consumer_id, "runOn": run_on, "replicas": 1}
        write_json(self.values, values | {"lingerSeconds": 0, "networkPolicy": {"enabled": True}})
        self.provider.create_namespace(self.remote_namespace)
        for cluster in (self.consumer, self.provider):
            home = resource("v1", "Namespace", self.home)
            home["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
            cluster.apply(home)

    def __exit__(self, *error):
        super().__exit__(*error)
        self.provider.delete("namespace", self.remote_namespace)
        for cluster in (self.consumer, self.provider):
            cluster.delete("namespace", self.home)

    def helm(self, side, *arguments):
        place = (f"--kube-context={side}", f"--namespace={self.home}")
        return self.lab.run(self.program, *arguments, *place, timeout=support.PEER_SECONDS)

    def install(self, side, *flags):
        chart = ("link", "charts/vk", f"--values={self.values}", f"--set=side={side}")
        return self.helm(side, "upgrade", "--install", *chart, *flags)

    def enrolment_rights(self):
        bindings = self.consumer.list("clusterrolebinding", labels=f"vk/peering={self.name}")
        return [name for name in names(bindings) if "enrol" in name]


@contextmanager
def with_providers_release(lab, major):
    with Charted(lab, major) as edge:
        edge.install("provider")
        token = wait_for(lambda: secret_data(lab.provider, f"vk-{edge.name}-token", edge.home))
        cluster = {
            "server": lab.provider.servers[0].url,
            "certificate-authority-data": base64.b64encode(token["ca.crt"]).decode(),
        }
        config = json.dumps(support.kubeconfig(cluster, {"token": token["token"].decode()}))
        name = f"vk-{edge.name}-provider"
        lab.consumer.apply(
            resource("v1", "Secret", name, edge.home, stringData={"kubeconfig": config})
        )
        yield edge


@pytest.fixture(scope="module", params=MAJORS)
def reused(lab, request):
    with Reused(lambda: with_providers_release(lab, request.param)) as reused:
        yield reused


@pytest.fixture
def half(reused):
    """A peering that has the provider's release, and not yet the consumer's."""
    if reused.get().consumer.find("runtimeclass", reused.get().name):
        reused.close()
    return reused.get()


@pytest.fixture
def edge(reused):
    """A peering that has both releases, and the pod `hello`."""
    edge = reused.get()
    if not edge.consumer.find("runtimeclass", edge.name):
        edge.install("consumer", "--wait")
        edge.consumer.wait_ready("node", edge.name)
        edge.run_pod("hello", "echo hello")
    return edge


@contextmanager
def name_taken(edge):
    edge.consumer.create(resource("v1", "Node", edge.name))
    try:
        yield
    finally:
        edge.consumer.delete("node", edge.name)


@pytest.mark.soak
def test_an_enrolment_that_fails_drops_its_rights_even_with_helm_gone(half):
    """As under a tool that applies the manifests and knows nothing of hooks."""
    only = "--show-only=templates/enrol.yaml"
    hooks = half.helm("consumer", "template", "link", "charts/vk", f"--values={half.values}", only)
    with name_taken(half):
        half.consumer.apply(hooks.stdout)
        job = f"vk-{half.name}-enrol"
        wait_for(lambda: half.consumer.get("job", job, half.home)["status"]["failed"], timeout=240)
    log = half.consumer.kubectl("--namespace", half.home, "logs", f"job/{job}")
    assert "belongs to another node" in log
    assert half.enrolment_rights() == []


@pytest.mark.soak
def test_an_enrolment_that_never_starts_drops_its_rights(half):
    with pytest.raises(CommandFailed, match="pre-install"):
        half.install("consumer", "--set=image=localhost:1/vk:1,enrol.timeoutSeconds=1")
    assert half.enrolment_rights() == []


@pytest.mark.soak
def test_helm_alone_gives_a_working_node_and_leaves_no_right_to_enrol(edge):
    edge.check_streams("hello")
    assert edge.enrolment_rights() == []
    assert not [each for each in edge.traces() if "enrol" in each and " pod " not in each]


@pytest.mark.soak
def test_upgrade_and_rollback_keep_the_nodes_keys(edge):
    keys, copy = edge.keys()["client.pem"], edge.copy_uid("hello")

    def cpu():
        return edge.consumer.get("node", edge.name)["status"]["allocatable"]["cpu"]

    granted = support.granted(edge.consumer, edge.name)
    support.make_as_released(edge.consumer, edge.name)
    edge.install("consumer", "--set=capacity.cpu=77")
    assert support.granted(edge.consumer, edge.name) == granted
    wait_for(lambda: cpu() == "77")
    edge.helm("consumer", "rollback", "link")
    wait_for(lambda: cpu() != "77" and len(edge.replicas()) == 1)
    assert (edge.keys()["client.pem"], edge.copy_uid("hello")) == (keys, copy)
    edge.check_streams("hello")


@pytest.mark.soak
def test_peer_leaves_a_release_of_somebody_elses_alone(edge):
    done = edge.lab.run("vk", "peer", edge.name, *edge.clusters, check=False)
    assert f"is the Helm release {edge.home}/link" in support.refusal(done)


@pytest.mark.soak
def test_unpeer_removes_the_releases_and_leaves_their_namespaces(edge, reused, request):
    request.addfinalizer(reused.close)
    edge.unpeer("--drain")
    assert sorted(edge.traces()) == [
        f"consumer namespace {edge.home}",
        f"consumer secret vk-{edge.name}-provider",  # The user's own.
        f"provider namespace {edge.home}",
        f"provider namespace {edge.remote_namespace}",
    ]
    for side in ("consumer", "provider"):
        assert edge.helm(side, "list", "--short").stdout.strip() == ""


@pytest.mark.soak
def test_uninstalling_the_consumers_release_frees_the_copies_and_a_restart_does_not(lab):
    with Installed(lab, replicas=1, lingerSeconds=2) as edge:
        edge.peer()
        edge.run_pod("once", restartPolicy="Never")
        where = (lab.provider, "once", edge.remote_namespace)
        assert support.finalizers(*where) == [FINALIZER]
        (old,) = names(edge.replicas())
        lab.consumer.delete("pod", old, edge.home)
        lab.consumer.wait_gone("pod", old, edge.home)
        assert support.finalizers(*where) == [FINALIZER]
        lab.consumer.wait_ready("pod", *names(edge.replicas()), edge.home)

        lab.run("helm", "uninstall", edge.name, "--namespace", edge.home)

        wait_for(lambda: support.finalizers(*where) == [])
        assert lab.provider.get("pod", *where[1:])["status"]["phase"] == "Running"
        edge.unpeer("--force")


@pytest.mark.soak
def test_helm_alone_runs_vk_in_the_provider(lab):
    with Charted(lab, 4, "provider") as edge:
        server = f"--set=server={lab.consumer.servers[0].url}"
        edge.install("consumer", server)
        name = f"vk-{edge.name}-keys"
        data = lab.consumer.get("secret", name, edge.home)["data"]
        lab.provider.apply(resource("v1", "Secret", name, edge.home, data=data))
        edge.install("provider", server, "--wait")
        lab.consumer.wait_ready("node", edge.name)
        edge.run_pod("hello", "echo hello")
        edge.check_streams("hello")


@pytest.mark.soak
def test_the_manuals_commands_work_as_printed(lab, tmp_path):
    section = (ROOT / "docs/peering.md").read_text().partition("## With Helm alone")[2]
    values, *scripts = re.findall(r"```\w*\n(.*?)```", section, re.DOTALL)
    uid = lab.consumer.get("namespace", "kube-system")["metadata"]["uid"]
    values = values.replace("registry.example/vk:1", image.load(lab)).replace("6f1c…", uid)
    (tmp_path / "edge.yaml").write_text(values)
    (tmp_path / "charts").symlink_to(ROOT / "charts")
    script = "".join(scripts).replace("https://203.0.113.7:6443", lab.provider.servers[0].url)

    lab.run("bash", "-euo", "pipefail", "-c", script, cwd=tmp_path, timeout=support.PEER_SECONDS)

    lab.consumer.wait_ready("node", "edge")
    lab.consumer.apply(pod("by-the-book", "echo hello", runtimeClassName="edge"))
    wait_for(lambda: lab.consumer.kubectl("logs", "by-the-book") == "hello\n")
    lab.run("vk", "unpeer", "edge", "--remote-context=provider", "--force")
    lab.consumer.delete("namespace", "vk-edge")
    for namespace in ("vk-edge-6f1c", "default-edge"):
        lab.provider.delete("namespace", namespace)
