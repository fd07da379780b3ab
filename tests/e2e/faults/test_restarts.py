"""vk itself is killed, stopped, frozen or replaced."""

import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.error import HTTPError

import pytest

from tests.e2e.faults.scene import open_stream
from tests.lab import wait_for
from tests.lab.manifests import resource
from tests.lab.waiting import PATIENCE

pytestmark = [pytest.mark.usefixtures("overlapping"), pytest.mark.timeout(1800)]


@pytest.mark.parametrize(
    ("seed", "kills"),
    [(0, 4), *(pytest.param(seed, 10, marks=pytest.mark.soak) for seed in range(1, 6))],
)
def test_sigkill_at_random_moments_loses_no_pod_and_repeats_no_job(scene, seed, kills):
    site, consumer, dice = scene.start(), scene.consumer, random.Random(seed)
    passing, jobs = [], []
    for turn in range(kills):
        name = f"passing{turn}"
        jobs.append(site.start_job(f"job{turn}", f"sleep {dice.randrange(3)}"))
        consumer.apply(resource("v1", "ConfigMap", name, site.namespace))
        consumer.apply(site.pod(name, **site.mounting(name)))
        passing.append(name)
        if len(passing) > 2:
            leaving = passing.pop(dice.randrange(len(passing)))
            consumer.delete("pod", leaving, site.namespace, grace=dice.choice([None, 0]))
        time.sleep(dice.expovariate(3))  # Mostly while the new pods are half made.
        site.kill()
        with scene.timed("vk killed and started: logs work"):
            site.start(wait=False)
            site.wait_for_logs()
        wait_for(lambda: site.metric("vk_leader"))
    for job in jobs:
        site.wait_for_job(job)
    for name in passing:
        consumer.wait_ready("pod", name, site.namespace)
    site.check()


def test_sigterm_closes_the_tunnels_and_frees_the_lease(scene):
    site, consumer = scene.start(), scene.consumer
    stream = open_stream(scene, site)
    with scene.timed("SIGTERM under an open stream: vk has exited"):
        assert site.stop() == 0
    assert not consumer.get("lease", site.name, "kube-node-lease")["spec"].get("holderIdentity")
    for server in filter(lambda server: server.supervisor_port, consumer.servers):
        wait_for(lambda: site.name not in server.sessions())  # noqa: B023
    stream.stdin.close()
    stream.wait(PATIENCE)
    site.start()
    assert site.logs_work(consumer)
    site.check()


def start_standby(scene, site):
    standby = scene.replica_of(site).start(wait=False)
    wait_for(lambda: standby.monitor("readyz"))
    return standby


def test_a_replica_is_not_ready_until_its_provider_has_answered(scene):
    site = scene.start()
    replica = scene.replica_of(site)
    with scene.lab.cut(replica.machine, scene.provider):
        replica.start(wait=False)
        wait_for(lambda: "cannot reach the provider" in replica.log())
        with pytest.raises(HTTPError, match="503"):
            replica.monitor("readyz")
    wait_for(lambda: replica.monitor("readyz"))
    site.check()


@pytest.mark.parametrize(
    ("clients", "pause"),
    [(1, 0.05), *(pytest.param(*each, marks=pytest.mark.soak) for each in [(1, 0.5), (3, 0)])],
)
def test_replicas_hand_over_with_no_failed_logs_request_and_no_notready(scene, clients, pause):
    old = scene.start("--linger", "2")
    ready, done = old.condition(), threading.Event()

    def ask_for_logs():
        answers = []
        while not done.wait(pause):
            answers.append(old.logs_work(scene.consumer))
        return answers

    new = start_standby(scene, old)
    old.wait_for_job(old.start_job("beside"))
    assert (old.metric("vk_leader"), new.metric("vk_leader")) == (1, 0)
    assert not new.metric("vk_reconcile_seconds_count"), "a standby must write nothing"
    with ThreadPoolExecutor() as pool:
        asking = [pool.submit(ask_for_logs) for _ in range(clients)]
        try:
            wait_for(lambda: asking[0].done() or old.metric("vk_streams_total") > 3)
            with scene.timed("SIGTERM to the Lease's holder: the other replica writes"):
                old.process.terminate()
                wait_for(lambda: new.metric("vk_leader"))
            assert old.process.wait(PATIENCE) == 0
            wait_for(lambda: asking[0].done() or new.metric("vk_streams_total") > 3)
        finally:
            done.set()
    assert {answer for each in asking for answer in each.result()} == {True}
    assert new.condition() == ready
    new.check()


@pytest.mark.soak
def test_a_standby_serves_streams_and_takes_over_from_a_killed_holder(scene):
    old = scene.start()
    new = start_standby(scene, old)
    ready = new.condition()
    old.kill()
    since = time.monotonic()
    new.wait_for_logs()
    scene.record("SIGKILL to the Lease's holder: logs work", since)
    wait_for(lambda: new.metric("vk_leader"))
    scene.record("SIGKILL to the Lease's holder: the other replica writes", since)
    new.check()
    assert new.condition() == ready


@pytest.mark.soak
def test_a_frozen_holder_that_wakes_gives_way_and_repeats_nothing(scene):
    old = scene.start()
    new = start_standby(scene, old)
    old.process.send_signal(signal.SIGSTOP)
    with scene.timed("the Lease's holder frozen: the other replica writes"):
        wait_for(lambda: new.metric("vk_leader"))
    new.wait_for_job(new.start_job("meanwhile"))
    old.process.send_signal(signal.SIGCONT)
    wait_for(lambda: not old.metric("vk_leader"))
    new.check()
    old.check()
    assert (old.metric("vk_leader"), new.metric("vk_leader")) == (0, 1)
