"""`vk peer` and `vk unpeer` after interruptions, over leftovers and with a cluster gone."""

import os
import signal
import subprocess
import time

import pytest

from tests.e2e.doctor import support as doctor
from tests.e2e.peering.promises import check_repair
from tests.e2e.peering.support import PEER_SECONDS, Installed, names, refusal
from tests.lab import Peering, wait_for
from tests.lab.manifests import resource
from vk.pods.tolerations import stays_bound

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]


@pytest.fixture
def edge(lab):
    with Installed(lab, replicas=1, lingerSeconds=0) as edge:
        yield edge


def interrupt(lab, command, step, ready=lambda: True):
    """Kill the command and its helm, once it has begun `step` and `ready()` holds."""
    with lab.popen(*command, stderr=subprocess.PIPE, text=True, process_group=0) as process:
        assert any(line.startswith(step) for line in process.stderr), f"never got to {step}"
        wait_for(ready, interval=0.005)
        os.killpg(process.pid, signal.SIGKILL)


def test_both_commands_converge_after_a_kill_at_each_step(lab, edge):
    def helm_has_begun(side):
        return lambda: getattr(lab, side).list("secret", edge.homes[side], labels="owner=helm")

    interrupt(lab, edge.command(), "Trying")
    interrupt(lab, edge.command(), "Installing the release in the pro", helm_has_begun("provider"))
    interrupt(lab, edge.command(), "Enrolling")
    interrupt(lab, edge.command(), "Installing the release in the con", helm_has_begun("consumer"))
    assert "is pending-install, so a command" in lab.run("vk", "status", edge.name).stdout
    edge.peer()
    edge.run_pod("hello", "echo hello")
    edge.check_streams("hello")

    def is_upgrading():
        return lab.consumer.list("secret", edge.home, labels="status=pending-upgrade")

    offload = ["vk", "offload", edge.name, "default"]
    interrupt(lab, offload, "Installing", is_upgrading)
    assert "is pending-upgrade, so a command" in lab.run("vk", "status", edge.name).stdout
    lab.run(*offload, timeout=PEER_SECONDS)
    assert "default" in doctor.status(lab, edge.name)["namespaces"]

    unpeer = ["vk", "unpeer", edge.name, *edge.clusters, "--drain"]
    interrupt(lab, unpeer, "Removing pods")
    edge.peer()
    edge.run_pod("again", "echo hello")  # So the node is no longer cordoned.
    for step in ("Removing pods", "Removing the node"):
        interrupt(lab, unpeer, step)
    edge.unpeer("--drain")
    assert edge.traces() == []


def test_peer_takes_over_from_vk_run_with_its_pods_running(lab, edge):
    with Peering(lab, name=edge.name, namespace=edge.namespace) as by_hand:
        by_hand.run_pod("hello", "echo hello")
        copy = edge.copy_uid("hello")
        by_hand.kill()
        edge.peer()
        edge.check_streams("hello")
        assert edge.copy_uid("hello") == copy
        edge.unpeer("--drain")
        assert edge.traces() == []


def test_a_namespace_may_be_made_after_the_peering(lab, edge):
    later = f"later-{edge.name}"
    said = edge.peer("--volumes", f"--place={later}=always", offload=[edge.namespace, later]).stderr
    assert f"has no namespace {later} yet" in said
    lab.consumer.create_namespace(later)
    edge.run_pod("late", namespace=later)
    wait_for(lambda: stays_bound(lab.consumer.get("pod", "late", later)))
    lab.consumer.delete("namespace", later)


def test_keys_and_a_revoked_token_can_be_replaced(lab, edge):
    edge.peer()
    edge.run_pod("hello", "echo hello")
    check_repair(edge, "hello")
    lab.provider.delete("secret", f"vk-{edge.name}-accepted", edge.homes["provider"])
    edge.peer()
    edge.check_streams("hello")


def test_two_peerings_live_side_by_side(lab, edge):
    with Installed(lab, replicas=1) as other:
        for each in (edge, other):
            each.peer()
            each.run_pod("hello", "echo hello")
        other.unpeer("--drain")
        assert other.traces() == []
    edge.check_streams("hello")


def test_a_pod_that_cannot_get_through_is_reported_with_the_way_out(lab, edge):
    with lab.firewall(lab.consumer, lab.provider):
        message = refusal(edge.peer("--dial-from=consumer", check=False))
        assert "cannot reach the provider" in message
        assert "--dial-from provider" in message
    edge.peer()


def test_a_pod_that_no_node_takes_is_reported(lab):
    with Installed(lab, nodeSelector={"disk": "none"}) as edge:
        assert "no node of the" in refusal(edge.peer(check=False))


def test_drain_keeps_to_a_disruption_budget(lab, edge):
    edge.peer()
    edge.run_pod("kept", "echo hello", metadata={"labels": {"app": "kept"}})
    spec = {"minAvailable": 1, "selector": {"matchLabels": {"app": "kept"}}}
    lab.consumer.apply(resource("policy/v1", "PodDisruptionBudget", "b", edge.namespace, spec=spec))
    message = refusal(edge.unpeer("--drain", "--timeout=2", check=False))
    assert f"a disruption budget still keeps {edge.namespace}/kept" in message
    edge.check_streams("kept")


def test_force_finishes_with_the_provider_dead_and_lists_what_remains(lab, edge):
    edge.peer()
    edge.run_pod("hello")
    with lab.cut(lab.workstation, lab.provider), lab.cut(lab.consumer, lab.provider):
        assert "--force" in refusal(edge.unpeer("--drain", check=False))
        began = time.monotonic()
        done = edge.unpeer("--force", check=False)
        print(f"vk unpeer --force with the provider dead: {time.monotonic() - began:.0f} s")
    output = done.stdout
    assert done.returncode == 3
    assert "may still run" in done.stderr and f"pod {edge.remote_namespace}/hello" in done.stderr
    assert f"Helm release {edge.name} in namespace {edge.homes['provider']}" in output
    wait_for(lambda: all(each.startswith("provider") for each in edge.traces()))
    assert names(lab.provider.list("pod", edge.remote_namespace)) == {"hello"}

    edge.unpeer()
    assert edge.traces() == []
