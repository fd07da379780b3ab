"""vk in a provider that the consumer cannot reach."""

import os
import pty
import subprocess
from contextlib import contextmanager

import pytest

from tests.e2e.peering.promises import check_repair
from tests.e2e.peering.support import Installed, Reused, refusal
from tests.lab import wait_for

pytestmark = pytest.mark.timeout(900)  # The first may have to build the image.


@pytest.fixture(scope="module", autouse=True)
def _no_way_into_the_provider(lab):
    with lab.firewall(lab.consumer, lab.provider):
        yield


def in_provider(lab):
    return Installed(lab, run_on="provider", replicas=1, lingerSeconds=0)


@contextmanager
def installed(lab):
    with in_provider(lab) as edge:
        # An attempt that fails leaves a release behind, which the next one has to put right.
        edge.first_attempt = edge.peer("--yes", "--image=localhost:1/vk:1", check=False)
        edge.peer("--yes")
        edge.run_pod("hello", "echo hello")
        yield edge


@pytest.fixture(scope="module")
def reused(lab):
    with Reused(lambda: installed(lab)) as reused:
        yield reused


@pytest.fixture
def edge(reused):
    return reused.get()


@pytest.fixture
def planned(lab):
    with in_provider(lab) as edge:
        yield edge


def test_the_trust_is_explained_and_nothing_is_made_without_consent(planned):
    done = planned.peer(check=False)
    assert "--yes" in refusal(done)
    assert "cluster-admin" in done.stderr

    keyboard, terminal = pty.openpty()
    with planned.lab.popen(*planned.command(), stdin=terminal, stderr=subprocess.PIPE) as process:
        os.write(keyboard, b"n\n")
        assert b"Give the provider this trust?" in process.communicate()[1]
    os.close(keyboard)
    os.close(terminal)
    assert process.returncode == 1
    assert planned.traces() == []


def test_an_image_that_cannot_be_pulled_is_reported_at_once(edge):
    assert "the provider cannot pull the image localhost:1/vk:1" in refusal(edge.first_attempt)


def test_offloading_logs_and_exec_work_with_no_connection_into_the_provider(edge):
    edge.check_streams("hello")
    assert edge.consumer.list("pod", edge.homes["consumer"]) == []
    dial = ["busybox", "nc", "-w", "1", edge.provider.servers[0].ip, "6443"]
    assert edge.lab.run(*dial, host=edge.consumer.node.name, check=False).returncode


def test_the_command_that_vk_prints_repairs_its_keys(edge):
    check_repair(edge, "hello")


def test_unpeer_by_force_leaves_nothing(edge, reused, request):
    request.addfinalizer(reused.close)
    edge.unpeer("--force")
    wait_for(lambda: edge.traces() == [], "the last namespace to go")
    assert edge.consumer.list("pod", edge.namespace) == []
