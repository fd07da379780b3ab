"""A whole cluster goes out of vk's reach, and comes back."""

import time

import pytest

from tests.e2e.faults.scene import deleting
from tests.lab import holds, wait_for
from tests.lab.manifests import condition

pytestmark = [pytest.mark.usefixtures("overlapping"), pytest.mark.timeout(900)]

EVICTION_SECONDS = 300  # The toleration that Kubernetes gives every pod.


@pytest.mark.soak
def test_only_pods_that_can_run_elsewhere_are_evicted_after_five_minutes(scene):
    machine = scene.machine()
    kept, plain = scene.start("--autonomy", machine=machine), scene.start(machine=machine)
    for site in (kept, plain):
        preferred = {"key": "vk/virtual-node", "operator": "In", "values": [site.name]}
        terms = [{"weight": 100, "preference": {"matchExpressions": [preferred]}}]
        site.run_pod(
            "free",
            runtimeClassName=None,
            tolerations=[{"key": "vk/virtual-node", "value": site.name}],
            affinity={"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": terms}},
        )
    kept.wait_for_autonomy()

    def evicted(site):
        return [name for name, pod in site.pods().items() if deleting(pod)]

    with scene.lab.cut(machine, scene.consumer):
        wait_for(lambda: evicted(plain), timeout=2 * EVICTION_SECONDS)
        holds(lambda: (evicted(kept), evicted(plain)) == ([], ["free"]), 30)
        assert plain.copies()["free"]["status"]["phase"] == "Running"
    with scene.timed("consumer back after 6 minutes: Node Ready"):
        wait_for(lambda: kept.condition()["status"] == "True")
    kept.check()
    wait_for(lambda: "free" not in plain.pods() | plain.copies())
    plain.check()


def test_vk_restarted_without_its_consumer_deletes_nothing_and_then_catches_up(scene):
    site, consumer = scene.start(), scene.consumer
    site.run_pod("unwanted")
    with scene.lab.cut(site.machine, consumer):
        consumer.delete("pod", "unwanted", site.namespace, grace=0)
        site.restart(wait=False)
        wait_for(lambda: site.log().rpartition("stopping")[2].count("leaving running pods alone"))
        site.finish_busy_job()
        holds(lambda: not any(map(deleting, site.copies().values())), 3)
        assert "unwanted" in site.copies()
        assert site.monitor("livez") == "ok"
    with scene.timed("consumer back, vk restarted meanwhile: status caught up"):
        site.wait_for_job("busy")
    site.check()


def test_a_silent_cut_from_the_consumer_is_noticed_and_heals(scene):
    site = scene.start()
    with scene.lab.cut(site.machine, scene.consumer):
        since = time.monotonic()
        wait_for(lambda: "cannot reach the consumer" in site.log())
        scene.record("consumer cut off: noticed by requests", since)
        wait_for(lambda: not site.metric("vk_tunnels_connected"))
        scene.record("consumer cut off: noticed by tunnels", since)
        wait_for(lambda: not site.metric("vk_leader"))
        site.finish_busy_job()
    since = time.monotonic()
    site.wait_for_logs()
    scene.record("consumer back: logs work", since)
    site.wait_for_job("busy")
    scene.record("consumer back: status caught up", since)
    site.check()


def test_a_long_cut_from_the_provider_says_why_and_deletions_wait_for_its_end(scene):
    site, consumer = scene.start(), scene.consumer
    site.run_pod("deleted")
    site.run_pod("forced")
    with scene.lab.cut(site.machine, scene.provider):
        with scene.timed("provider cut off: Node NotReady"):
            consumer.delete("pod", "deleted", site.namespace)
            consumer.delete("pod", "forced", site.namespace, grace=0)
            wait_for(lambda: site.condition()["reason"] == "ProviderUnreachable")
        assert site.condition()["status"] == "False"
        assert scene.provider.servers[0].url in site.condition()["message"]
        assert "deleted" in site.pods(), "it must not be reported gone while it runs"
    since = time.monotonic()
    wait_for(lambda: site.condition()["status"] == "True")
    scene.record("provider back: Node Ready", since)
    wait_for(lambda: not {"deleted", "forced"} & (site.pods() | site.copies()).keys())
    scene.record("provider back: deletions carried out", since)
    wait_for(lambda: condition(site.pods()["steady"])["status"] == "True")
    site.check()


def test_a_short_cut_from_the_provider_changes_nothing(scene):
    site = scene.start()
    before = site.condition(), site.pods()["steady"]["status"]
    with scene.lab.cut(site.machine, scene.provider), scene.timed("provider cut off: noticed"):
        wait_for(lambda: not site.metric("vk_provider_reachable"))
    site.check()
    assert (site.condition(), site.pods()["steady"]["status"]) == before


@pytest.mark.soak
def test_vk_restarted_without_its_provider_fails_no_pod(scene):
    site = scene.start()
    with scene.lab.cut(site.machine, scene.provider):
        site.restart(kill=True, wait=False)
        wait_for(lambda: site.condition()["reason"] == "ProviderUnreachable")
        assert {pod["status"]["phase"] for pod in site.pods().values()} == {"Running"}
    site.check()


def test_a_deleted_node_comes_back_with_its_taint(scene):
    site, consumer = scene.start(), scene.consumer
    old = consumer.get("node", site.name)
    with scene.timed("Node deleted: back and Ready"):
        consumer.delete("node", site.name)
        wait_for(
            lambda: consumer.get("node", site.name)["metadata"]["uid"] != old["metadata"]["uid"]
        )
        site.wait_until_ready()
    assert consumer.get("node", site.name)["spec"]["taints"] == old["spec"]["taints"]
    site.check()
