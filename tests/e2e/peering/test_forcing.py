"""`vk unpeer --force` stops the copies by any way to the provider, or says that it has not."""

import subprocess

import pytest

from tests.e2e.peering.support import PEER_SECONDS, Installed, names
from tests.lab import wait_for
from tests.lab.manifests import resource

pytestmark = pytest.mark.timeout(900)

SLOW = "trap 'sleep 3; exit 0' TERM; sleep 86400 & wait"


def start_job(edge):
    """A Job that prefers the node, so that its replacement can start on a real one."""
    here = [{"key": "vk/virtual-node", "operator": "In", "values": [edge.name]}]
    preferred = [{"weight": 100, "preference": {"matchExpressions": here}}]
    spec = {
        "restartPolicy": "Never",
        "tolerations": [{"key": "vk/virtual-node", "value": edge.name}],
        "affinity": {
            "nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}
        },
        "containers": [{"name": "main", "image": "busybox:lab", "command": ["sh", "-c", SLOW]}],
    }
    job = resource("batch/v1", "Job", "work", edge.namespace, spec={"template": {"spec": spec}})
    edge.consumer.create(job)
    return wait_for(lambda: running_copies(edge))


def running_copies(edge):
    return names(edge.provider.list("pod", edge.remote_namespace, fields="status.phase=Running"))


def force(edge, **keywords):
    command = "vk", "unpeer", edge.name, "--force"
    return edge.lab.run(*command, timeout=PEER_SECONDS, **keywords)


def check_force_never_overlaps(edge, *flags, **keywords):
    """Returns what the command printed, having seen no replacement beside a running copy."""
    first = start_job(edge)

    def replaced():
        return names(edge.consumer.list("pod", edge.namespace)) - first

    command = "vk", "unpeer", edge.name, "--force", *flags
    with edge.lab.popen(*command, stdout=subprocess.PIPE, text=True, **keywords) as process:
        wait_for(replaced, timeout=PEER_SECONDS, interval=0.05)
        assert not running_copies(edge) & first
        said = process.communicate(timeout=PEER_SECONDS)[0]
    assert process.returncode == 0
    assert not edge.consumer.find("runtimeclass", edge.name)
    # Only the first copy: a `vk run` that is not stopped brings the node back, for the replacement.
    edge.provider.wait_gone("pod", *first, edge.remote_namespace)
    return said


def test_a_running_vk_stops_the_copies_for_a_command_that_cannot_reach_the_provider(peer):
    peering = peer()
    said = check_force_never_overlaps(peering, "--remote-kubeconfig=/missing")
    assert "the provider was not cleared" in said and "has not confirmed" not in said


@pytest.mark.soak
def test_with_no_way_to_the_provider_it_names_what_may_still_run(peer):
    peering = peer()
    (name,) = start_job(peering)
    peering.kill()
    done = force(peering, check=False)
    assert done.returncode == 3
    assert f"pod {peering.remote_namespace}/{name}" in done.stderr
    assert not peering.consumer.find("node", peering.name)


@pytest.mark.soak
@pytest.mark.parametrize("way", ["remembered kubeconfig", "stored token"])
def test_each_way_to_the_provider_is_enough_by_itself(lab, tmp_path, way):
    with Installed(lab, replicas=1, lingerSeconds=0) as edge:
        edge.peer()
        if way == "remembered kubeconfig":
            check_force_never_overlaps(edge)
            wait_for(lambda: edge.traces() == [])
            return
        another_machine = {"XDG_STATE_HOME": str(tmp_path)}
        start_job(edge)
        edge.consumer.delete("deployment", f"vk-{edge.name}", edge.home)
        wait_for(lambda: not edge.replicas())
        force(edge, env=another_machine)
        assert not running_copies(edge)
        edge.unpeer("--force")
        wait_for(lambda: edge.traces() == [])
