"""Changing an installed peering: nothing goes unannounced, and each remedy can be pasted."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.e2e.changing.support import LIGHT, on_terminal
from tests.e2e.doctor import support as doctor
from tests.e2e.peering.support import PEER_SECONDS, Installed, Reused, paste, refusal
from tests.e2e.workloads.support import Side
from tests.lab import shells, unique, wait_for
from tests.lab.manifests import condition, resource
from vk import __version__

pytestmark = pytest.mark.timeout(900)
FLAGS = ["--cpu=1500m", "--node-label=example.com/rack=7", "--autonomy"]
PROVIDER = "--remote-context=provider"


@pytest.fixture(scope="module")
def reused(lab):
    @contextmanager
    def installed():
        with Installed(lab, *FLAGS, "--pod-security=privileged", **LIGHT) as edge:
            edge.peer()
            edge.run_pod("steady", container={"resources": {"requests": {"cpu": "100m"}}})
            yield edge

    with Reused(installed) as reused:
        yield reused


@pytest.fixture
def edge(reused):
    """Whatever a test changes, the pod runs on and the other options stay."""
    edge = reused.get()
    copy = edge.copy_uid("steady")
    yield edge
    assert edge.copy_uid("steady") == copy
    assert set(FLAGS) <= set(doctor.status(edge.lab, edge.name)["options"])


def test_status_shows_the_namespaces_options_version_and_room(lab, edge):
    found = doctor.status(lab, edge.name)
    assert (found["version"], found["runOn"]) == (__version__, "consumer")
    assert found["namespaces"] == {edge.namespace: edge.remote_namespace}
    assert found["capacity"]["cpu"] == {"offered": "1500m", "used": "100m", "free": "1400m"}
    table = lab.run("vk", "status", edge.name).stdout
    assert re.search(rf"{__version__} +consumer +{edge.namespace}=\S+ +.*--autonomy", table)
    assert re.search(r"cpu +1\.5 +100m +1\.4\n", table)
    assert re.search(r"memory +[\d.]{1,6}[GT]i ", table)


def test_the_options_that_status_shows_can_be_pasted_and_change_nothing(lab, edge):
    (flags,) = re.findall(r"--offload=.*", lab.run("vk", "status", edge.name).stdout)
    pasted = f"vk peer {edge.name} {PROVIDER} --values={edge.values} --dry-run {flags}"
    assert "This run changes no option" in lab.run("sh", "-c", pasted).stderr


def test_version_shows_both_sides(lab, edge):
    sides = {"consumer": __version__, "provider": __version__}
    assert json.loads(lab.run("vk", "version", edge.name, "-o", "json").stdout) == {
        "client": __version__,
        "peerings": [{"name": edge.name, "kind": "vk", "running": True, **sides}],
    }


@pytest.mark.soak
def test_tab_completes_what_the_clusters_have(lab, edge, tmp_path):
    name, namespace = edge.name, edge.namespace
    with shells.shell("bash", lab.environment(), tmp_path) as tab:
        for line, word in (
            (f"vk status {name[:-1]}", name),
            (f"vk offload {name} {namespace[:-1]}", namespace),
            (f"vk revoke {PROVIDER} {name[:-1]}", name),
        ):
            # A busy machine can miss the deadline.
            wait_for(lambda line=line, word=word: tab(line)[-1] == word, line)


def test_a_pasted_remedy_offloads_a_namespace_and_removing_it_spares_the_admins_objects(
    lab, edge, consumer, provider, namespace
):
    ops, remote = Side(consumer, namespace, edge.name), f"{namespace}-{edge.name}"
    ops.start("waiting")
    held = wait_for(lambda: condition(ops.get("waiting"), "vk/Offloaded")["message"])
    own_pods = edge.own_pods()
    done = paste(lab, held)
    assert re.findall(r"^  (\w+) +(\S+)", done.stderr, re.M) == [
        ("add", f"--offload={namespace}={remote}")
    ]
    ops.ready("waiting")
    labels = provider.get("namespace", remote)["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "privileged"

    remove = ["vk", "offload", edge.name, namespace, "--remove"]
    assert "has offloaded pods: waiting" in refusal(lab.run(*remove, check=False))
    ops.delete("waiting")
    ops.gone("waiting")
    admins = [
        resource("v1", "ResourceQuota", "cap", spec={"hard": {"pods": "5"}}),
        resource("networking.k8s.io/v1", "NetworkPolicy", "closed", spec={"podSelector": {}}),
    ]
    provider.apply(*admins, namespace=remote)
    code, shown = on_terminal(lab, *remove, answer="y")
    assert code == 0 and "ResourceQuota cap" in shown and "NetworkPolicy closed" in shown, shown
    assert "0:00:0" in shown  # The running time of a step.
    assert "deletionTimestamp" not in provider.get("namespace", remote)["metadata"]
    assert (
        provider.get("resourcequota", "cap", remote) and provider.list("rolebinding", remote) == []
    )
    assert list(doctor.status(lab, edge.name)["namespaces"]) == [edge.namespace]
    assert edge.own_pods() == own_pods
    provider.delete("namespace", remote)


@pytest.mark.soak
def test_commands_that_overlap_lose_no_change(lab, edge):
    old, new, *together = (unique("later") for _ in range(4))

    def offload(*words):
        return lab.run("vk", "offload", edge.name, *words, timeout=PEER_SECONDS)

    offload(old)
    remove = ["vk", "offload", edge.name, old, "--remove"]
    code, shown = on_terminal(lab, *remove, answer="y", meanwhile=lambda: offload(new))
    assert (code, shown.count("[y/N]")) == (0, 1), shown
    with ThreadPoolExecutor() as pool:
        list(pool.map(offload, together))
    assert doctor.status(lab, edge.name)["namespaces"].keys() == {edge.namespace, new, *together}

    # A run without --reuse-values never planned to undo the other's change, and so is refused.
    code, shown = on_terminal(lab, *edge.command(), answer="y", meanwhile=lambda: offload(old))
    assert code == 1 and "another command has just changed" in shown
    edge.peer()


@pytest.mark.soak
def test_on_a_terminal_a_flag_that_is_left_out_is_named_and_can_be_kept(lab, edge):
    command = [each for each in edge.command() if each != "--autonomy"]
    code, shown = on_terminal(lab, *command, answer="n")
    assert code == 1 and "remove  --autonomy" in shown and "--reuse-values" in shown
    assert "changes no option" in edge.peer("--dry-run").stderr
    assert (
        "changes no option"
        in lab.run("vk", "peer", edge.name, "--reuse-values", "--dry-run").stderr
    )


@pytest.mark.soak
def test_doctor_finds_a_lost_object_of_the_chart_and_its_remedy_mends_it(lab, edge, provider):
    doctor.healthy(lab, edge.name, PROVIDER)
    wrong = lab.run("vk", "doctor", edge.name, "--remote-context=consumer", check=False)
    assert "is not the provider of" in refusal(wrong)

    lost = f"vk-{edge.name}-options"
    provider.delete("configmap", lost, edge.homes["provider"])
    said = lab.run("vk", "doctor", edge.name, PROVIDER, check=False).stdout
    assert lost in said
    paste(lab, said[said.index("`vk peer") :])
    wait_for(lambda: doctor.healthy(lab, edge.name, PROVIDER))


def test_what_cannot_be_reused_is_refused_with_the_way_out(lab, edge, tmp_path):
    def refused(*words, **keywords):
        return refusal(lab.run("vk", *words, check=False, **keywords))

    assert "there is no peering" in refused("offload", unique("none"), "ops")
    assert "--reuse-values" in refused("peer", edge.name)
    assert "vk unpeer" in refused("offload", edge.name, edge.namespace, "--remove")
    assert "cannot take kube-system" in refused(
        "offload", edge.name, "kube-system", "--place=always"
    )
    another_machine = {"XDG_STATE_HOME": str(tmp_path)}
    assert "--remote-context" in refused("offload", edge.name, "ops", env=another_machine)


@pytest.mark.soak
def test_an_image_that_cannot_run_changes_neither_cluster(lab, edge):
    with Installed(lab, imagePullPolicy="Never") as new:
        assert "cannot pull the image" in refusal(new.peer("--image=vk.invalid/vk:1", check=False))
        wait_for(lambda: new.traces() == [])

    before = [pod["metadata"]["uid"] for pod in edge.replicas()]
    not_vk = ["vk", "peer", edge.name, "--reuse-values", "--image=busybox:lab"]
    assert "Nothing was changed" in refusal(lab.run(*not_vk, check=False, timeout=PEER_SECONDS))
    assert [pod["metadata"]["uid"] for pod in edge.replicas()] == before
