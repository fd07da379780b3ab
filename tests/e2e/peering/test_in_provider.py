"""vk in a provider that the consumer cannot reach. The tests follow on from each other."""

import os
import pty
import subprocess

import pytest

from tests.e2e.peering.promises import check_repair
from tests.e2e.peering.support import Installed, refusal
from tests.lab import wait_for

pytestmark = pytest.mark.timeout(900)  # The first may have to build the image.


@pytest.fixture(scope="module")
def edge(lab):
    with (
        lab.firewall(lab.consumer, lab.provider),
        Installed(lab, run_on="provider", replicas=1, lingerSeconds=0) as edge,
    ):
        yield edge


def test_the_trust_is_explained_and_nothing_is_made_without_consent(edge):
    done = edge.peer(check=False)
    assert "--yes" in refusal(done)
    assert "cluster-admin" in done.stderr

    keyboard, terminal = pty.openpty()
    with edge.lab.popen(*edge.command(), stdin=terminal, stderr=subprocess.PIPE) as process:
        os.write(keyboard, b"n\n")
        assert b"Give the provider this trust?" in process.communicate()[1]
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 1
    assert edge.traces() == []


def test_an_image_that_cannot_be_pulled_is_reported_at_once(edge):
    message = refusal(edge.peer("--yes", "--image=localhost:1/vk:1", check=False))
    assert "the provider cannot pull the image localhost:1/vk:1" in message


def test_offloading_logs_and_exec_work_with_no_connection_into_the_provider(edge):
    edge.peer("--yes")
    edge.run_pod("hello", "echo hello")
    edge.check_streams("hello")
    assert edge.consumer.list("pod", edge.homes["consumer"]) == []
    dial = ["busybox", "nc", "-w", "1", edge.provider.servers[0].ip, "6443"]
    assert edge.lab.run(*dial, host=edge.consumer.node.name, check=False).returncode


def test_the_command_that_vk_prints_repairs_its_keys(edge):
    check_repair(edge, "hello")


def test_unpeer_by_force_leaves_nothing(edge):
    edge.unpeer("--force")
    wait_for(lambda: edge.traces() == [], "the last namespace to go")
    assert edge.consumer.list("pod", edge.namespace) == []
