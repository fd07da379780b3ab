"""A cluster goes back to a snapshot. `make soak` also runs these on kine."""

import asyncio
import signal
import time

import pytest

from tests.e2e.caches import changes, connect, running, until
from tests.lab import wait_for
from tests.lab.manifests import resource
from vk.kube import cache as caching
from vk.kube.cache import Cache, stale
from vk.kube.resources import SECRETS

LOST_WRITES = 400  # More than a cluster makes while it starts again.


@pytest.mark.soak
async def test_a_cache_that_slept_through_a_restore_ends_up_right_though_versions_repeat(
    provider, monkeypatch
):
    namespace = provider.create_namespace("restored")

    def write(name, text):
        made = provider.apply(resource("v1", "Secret", name, namespace, type="", data={text: ""}))
        return int(made["metadata"]["resourceVersion"])

    def contents(objects):
        return {each["metadata"]["name"]: each["data"] for each in objects}

    twins = [f"twin-{number}" for number in range(8)]
    for name in ("steady", "deleted", *twins):
        write(name, "first")
    snapshot = provider.snapshot()
    provider.advance_revision(provider.revision() + LOST_WRITES)
    provider.delete("secret", "deleted", namespace)
    write("made", "lost")
    versions = {}
    for name in twins:
        # With gaps, so that a controller's write after the restore spoils one twin and not all.
        provider.advance_revision(provider.revision() + 10)
        versions[name] = write(name, "lost")
    async with connect(provider) as api:
        cache = Cache(api, SECRETS, namespace)
        async with running(cache):
            await cache.synced.wait()
            heard = changes(cache)
            write("watched", "lost")
            await until(lambda: heard)
            # Nothing awaits from here on, so the cache sees no outage, and no revision go back.
            reached = provider.revision()
            provider.restore(snapshot)
            assert provider.revision() < min(versions.values())
            write("new", "second")
            repeated = []
            for name, version in versions.items():
                if provider.revision() < version - 1:
                    provider.advance_revision(version - 1)
                repeated.append(write(name, "second") == version)
            provider.advance_revision(reached + 1)
            assert any(repeated)
            truth = contents(provider.list("secret", namespace))
            await until(lambda: contents(cache.values()) == truth)
            assert set(heard) == {"watched", "made", "deleted", "new", *twins}

            heard.clear()
            monkeypatch.setattr(caching, "STALE_AFTER", 1)
            lists, server = cache.lists, provider.servers[0]
            server.kill()
            try:
                await until(lambda: stale() == ["the provider's secrets in restored"])
            finally:
                await asyncio.to_thread(server.start)
            await until(lambda: cache.lists > lists and not stale())
            assert heard == [], "an ordinary restart changes nothing"
    provider.delete("namespace", namespace)


@pytest.mark.parametrize(
    ("role", "unseen"),
    [
        ("consumer", False),
        pytest.param("provider", False, marks=pytest.mark.soak),
        pytest.param("consumer", True, marks=pytest.mark.soak),
        pytest.param("provider", True, marks=pytest.mark.soak),
    ],
)
def test_pods_come_and_go_after_a_restore(lab, peer, consumer, record_property, role, unseen):
    """If `unseen`, vk is stopped until the revision has caught up."""
    cluster, peering = getattr(lab, role), peer()
    for name in ("kept", "unwanted"):
        consumer.apply(peering.pod(name))
    for name in ("kept", "unwanted"):
        consumer.wait_ready("pod", name, peering.namespace)
    kept = lab.provider.get("pod", "kept", peering.remote_namespace)["metadata"]["uid"]
    snapshot = cluster.snapshot()
    cluster.advance_revision(cluster.revision() + LOST_WRITES)
    peering.run_pod("lost")
    reached = cluster.revision()
    if unseen:
        peering.process.send_signal(signal.SIGSTOP)
    cluster.restore(snapshot)
    consumer.apply(peering.pod("new", nodeName=peering.name))
    consumer.delete("pod", "unwanted", peering.namespace)
    if unseen:
        cluster.advance_revision(reached + 1)
        peering.process.send_signal(signal.SIGCONT)
    since = time.monotonic()
    consumer.wait_ready("pod", "new", peering.namespace)
    consumer.wait_gone("pod", "unwanted", peering.namespace)
    what = f"{role} restored{', caught up unseen' * unseen}: pods followed"
    record_property("recovery", (what, time.monotonic() - since))
    assert lab.provider.get("pod", "kept", peering.remote_namespace)["metadata"]["uid"] == kept
    wait_for(lambda: "vk_stale_caches" in peering.monitor("metrics"))
    wait_for(lambda: peering.metric("vk_stale_caches") == 0)
    cluster.advance_revision(reached)  # For whatever else in this lab still watches from there.
