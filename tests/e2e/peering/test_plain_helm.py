"""The chart with helm and kubectl alone, as docs/guide/installing-from-git.md describes it."""

from contextlib import contextmanager

import pytest
import yaml

from tests import manual
from tests.e2e.peering import support
from tests.e2e.peering.charted import Charted, check_every_feature
from tests.e2e.peering.support import Installed, Reused, names
from tests.lab import CommandFailed, pod, tools, unique, wait_for
from tests.lab.manifests import resource
from tests.lab.options import ROOT
from vk.peering.names import FINALIZER

pytestmark = pytest.mark.timeout(900)  # The first may have to build the image.


def test_the_manuals_commands_give_every_feature(lab, tmp_path):
    """With Helm 3, as `vk peer`'s own tests run Helm 4."""
    _, script, *_ = manual.steps("installing-from-git")
    with Charted(lab, 3, name="edge", home="vk-edge") as edge:
        (tmp_path / "edge.yaml").write_text(yaml.safe_dump(edge.every_feature()))
        (tmp_path / "charts").symlink_to(ROOT / "charts")
        path = {"PATH": f"{tools.helm(3).parent}:{lab.environment()['PATH']}"}
        bash = ("bash", "-euo", "pipefail", "-c", script)

        lab.run(*bash, cwd=tmp_path, env=path, timeout=support.PEER_SECONDS)

        check_every_feature(edge)
        assert edge.enrolment_rights() == []


@pytest.fixture(scope="module", params=[3, 4])
def major(request):
    return request.param


@contextmanager
def consumer_first(lab, major):
    with Charted(lab, major) as edge:
        edge.install("consumer", "--wait")
        edge.install("provider", "--wait")
        edge.copy_join()
        edge.consumer.wait_ready("node", edge.name)
        edge.run_pod("hello", "echo hello")
        yield edge


@pytest.fixture(scope="module")
def reused(lab, major):
    with Reused(lambda: consumer_first(lab, major)) as reused:
        yield reused


@pytest.fixture
def edge(reused):
    """A peering that has both releases, and the pod `hello`."""
    return reused.get()


@pytest.fixture
def uninstalled(lab, major):
    with Charted(lab, major) as edge:
        yield edge


@contextmanager
def name_taken(edge):
    edge.consumer.create(resource("v1", "Node", edge.name))
    try:
        yield
    finally:
        edge.consumer.delete("node", edge.name)


@pytest.mark.soak
def test_an_enrolment_that_fails_drops_its_rights_even_with_helm_gone(uninstalled):
    """As under a tool that applies the manifests and knows nothing of hooks."""
    only = "--show-only=templates/enrol.yaml"
    hooks = uninstalled.helm(
        "consumer", "template", "link", "charts/vk", f"--values={uninstalled.values}", only
    )
    uninstalled.consumer.create_namespace(uninstalled.home)
    with name_taken(uninstalled):
        uninstalled.consumer.apply(hooks.stdout)
        job = f"vk-{uninstalled.name}-enrol"
        wait_for(
            lambda: uninstalled.consumer.get("job", job, uninstalled.home)["status"]["failed"],
            timeout=240,
        )
    log = uninstalled.consumer.kubectl("--namespace", uninstalled.home, "logs", f"job/{job}")
    assert "belongs to another node" in log
    assert uninstalled.enrolment_rights() == []


@pytest.mark.soak
def test_an_enrolment_that_never_starts_drops_its_rights(uninstalled):
    with pytest.raises(CommandFailed, match="pre-install"):
        uninstalled.install("consumer", "--set=image=localhost:1/vk:1,enrol.timeoutSeconds=1")
    assert uninstalled.enrolment_rights() == []


@pytest.mark.soak
def test_the_consumers_release_may_come_first_and_leaves_no_right_to_enrol(edge):
    edge.check_streams("hello")
    assert edge.enrolment_rights() == []
    assert not [each for each in edge.traces() if "enrol" in each and " pod " not in each]


@pytest.mark.soak
def test_upgrade_and_rollback_on_either_side_replace_no_pod_and_no_key(edge, namespace):
    def lasting():
        return edge.keys()["client.pem"], edge.copy_uid("hello"), edge.own_pods()

    def cpu():
        return edge.consumer.get("node", edge.name)["status"]["allocatable"]["cpu"]

    def bindings():
        return edge.provider.list("rolebinding", f"{namespace}-{edge.name}")

    before = lasting()
    for side in ("consumer", "provider"):
        edge.install(side, f"--set=capacity.cpu=77,offload={{{edge.namespace},{namespace}}}")
    edge.run_pod("added", namespace=namespace)
    assert cpu() == "77" and bindings()
    edge.consumer.kubectl("--namespace", namespace, "delete", "pod", "added")

    edge.helm("provider", "rollback", "link")
    wait_for(lambda: not bindings())
    edge.run_pod("between")
    edge.helm("consumer", "rollback", "link")
    wait_for(lambda: cpu() != "77")
    edge.run_pod("after")
    assert lasting() == before
    edge.check_streams("hello")


@pytest.mark.soak
def test_pods_start_when_a_rollback_leaves_only_the_consumer_with_a_feature(uninstalled):
    edge, features = uninstalled, ("--set=network=true,volumes=true", "--wait")

    def status():
        return edge.lab.run("vk", "status", edge.name, check=False).stdout

    def new_copy(name):
        edge.run_pod(name, "echo hello")
        return edge.provider.get("pod", name, edge.remote_namespace)["spec"]

    def webhooks():
        found = edge.consumer.get("mutatingwebhookconfiguration", f"vk-{edge.name}")["webhooks"]
        return [
            each["name"].partition(".")[0] for each in found if each["clientConfig"]["caBundle"]
        ]

    edge.install("provider", "--wait")
    edge.copy_join()
    edge.install("provider", *features)
    for mode in ("always", "overflow"):
        edge.install("consumer", *features, f"--set=place.{edge.namespace}={mode}")
        wait_for(lambda mode=mode: webhooks() == [mode])
    assert new_copy("linked")["dnsPolicy"] == "None"

    edge.helm("consumer", "rollback", "link")
    wait_for(lambda: webhooks() == ["always"])
    edge.helm("provider", "rollback", "link", "--wait")
    wait_for(lambda: "the provider's does not" in status())
    copy = new_copy("unlinked")
    assert copy["dnsPolicy"] == "ClusterFirst"
    assert "kubernetes.default.svc.cluster.local" in str(copy["hostAliases"])
    for name in ("linked", "unlinked"):
        edge.check_streams(name)

    edge.helm("provider", "rollback", "link", "--wait")
    wait_for(lambda: edge.lab.run("vk", "doctor", edge.name, *edge.clusters))
    assert new_copy("linked-again")["dnsPolicy"] == "None"


@pytest.mark.soak
def test_peer_leaves_a_release_of_somebody_elses_alone(edge):
    done = edge.lab.run("vk", "peer", edge.name, *edge.clusters, check=False)
    assert f"is the Helm release {edge.home}/link" in support.refusal(done)


@pytest.mark.soak
def test_unpeer_removes_the_releases_and_leaves_their_namespaces(edge, reused, request):
    request.addfinalizer(reused.close)
    edge.unpeer("--drain")
    kept = [f"{side} namespace {edge.home}" for side in ("consumer", "provider")]
    users_own = f"consumer secret vk-{edge.name}-join"
    assert sorted(set(edge.traces()) - {users_own}) == kept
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
@pytest.mark.parametrize("removed", ["release", "namespace"])
def test_nothing_captures_or_blocks_new_pods_once_the_release_has_gone(lab, removed):
    with Charted(lab, 4) as edge:
        edge.install("provider", "--wait")
        edge.copy_join()
        edge.install("consumer", "--wait", f"--set=place.{edge.namespace}=always")

        def node_of_new_pod():
            name = edge.consumer.create(pod(unique("plain")), edge.namespace)["metadata"]["name"]
            return edge.consumer.wait_ready("pod", name, edge.namespace)["spec"]["nodeName"]

        assert wait_for(node_of_new_pod) == edge.name
        if removed == "release":
            edge.helm("consumer", "uninstall", "link", "--wait")
        else:
            edge.consumer.kubectl("delete", "namespace", edge.home)
        assert wait_for(node_of_new_pod) == lab.consumer.node.name
