"""Stale caches, lost answers and changed mappings harm no pod.

`Pods` runs in this process against the lab's clusters, so that a test can hold back its watches.
"""

import contextlib

import pytest

from tests.e2e.workloads.replicas import World
from tests.e2e.workloads.support import config_map, mounted, uid
from tests.lab import holds, wait_for

SETTLE = 1.5


@pytest.fixture
def world(lab, namespace):
    with contextlib.ExitStack() as stack:
        yield World(lab, stack, namespace)


def test_new_leader_with_stale_caches_neither_fails_nor_deletes_a_pod(world):
    world.start("old", restartPolicy="Never")
    first = world.replica()
    world.local.ready("old")
    blind_to_copies, blind_to_pods = world.replica(lead=False), world.replica(lead=False)
    for standby in (blind_to_copies, blind_to_pods):
        wait_for(lambda standby=standby: standby.pods.count and list(standby.pods.bound()))
    blind_to_copies.provider.stalled = blind_to_pods.consumer.stalled = True
    world.local.apply(config_map("settings", key="1"))
    world.start("new", restartPolicy="Never", **mounted(c={"configMap": {"name": "settings"}}))
    world.local.ready("new")
    first.stop()

    def state():
        kinds = ("pod", "secret", "configmap")
        copies = [world.remote.api.list(kind, world.remote.namespace) for kind in kinds]
        objects = [(uid(o), "deletionTimestamp" in o["metadata"]) for each in copies for o in each]
        return objects, world.local.get("new")["status"]["phase"]

    before = state()
    for standby in (blind_to_copies, blind_to_pods):
        standby.leading.set()
    holds(lambda: state() == before, 5)  # Past the time for which unused config lingers.


@pytest.mark.parametrize("policy", ["Never", "Always"])
def test_leader_that_missed_a_pods_whole_life_does_not_run_it_again(world, policy):
    local, remote = world.local.namespace, world.remote.namespace
    world.start("once", restartPolicy=policy)
    stale = world.replica(lead=False)
    wait_for(lambda: list(stale.pods.bound()))
    stale.consumer.stalled = True
    first = world.replica()
    world.local.ready("once")
    world.remote.delete("once", grace=0)
    world.local.phase("once", "Failed")
    world.remote.gone("once")  # Its finalizer outlasts the pod's last status.
    wait_for(lambda: not stale.pods.count)
    first.stop()
    stale.leading.set()
    if policy == "Never":
        wait_for(lambda: ("POST", f"/api/v1/namespaces/{remote}/pods") in stale.provider.writes)
    else:  # With no gate to hold a copy, it asks the consumer before it makes one.
        wait_for(lambda: f"/api/v1/namespaces/{local}/pods/once" in stale.consumer.reads)
    holds(lambda: "nodeName" not in (world.remote.find("once") or {}).get("spec", {}), SETTLE)
    stale.consumer.stalled = False
    world.remote.gone("once")
    assert world.local.get("once")["status"]["phase"] == "Failed"


def test_lost_answers_neither_fail_a_pod_nor_copy_it_twice(world):
    replica = world.replica(lead=False)
    replica.consumer.lossy = replica.provider.lossy = True
    replica.leading.set()
    world.start("job", "true", idle=False)
    world.local.phase("job", "Succeeded")
    creates = ("POST", f"/api/v1/namespaces/{world.remote.namespace}/pods")
    assert replica.provider.writes.count(creates) == 1
    world.local.delete("job")
    world.remote.gone("job")


def test_a_pod_that_the_consumer_has_yet_to_see_starts_with_no_warning(world):
    replica = world.replica(lead=False)
    replica.consumer.token_refusals = [(404, 'pod "new" not found'), (403, "no relationship")] * 2
    replica.leading.set()
    world.start("new")
    world.local.ready("new")
    events = world.local.api.events("new", world.local.namespace)
    assert not replica.consumer.token_refusals
    assert not [each for each in events if "not found" in each or "no relationship" in each]


def test_pod_keeps_its_copy_when_its_namespace_is_mapped_elsewhere(world, real):
    local, remote, moved = world.local, world.remote, world.new_remote()
    world.start("stray", restartPolicy="Never")
    first = world.replica()
    local.ready("stray")
    first.stop()
    before = uid(remote.get("stray"))
    world.replica(namespaces={local.namespace: moved.namespace, real.namespace: remote.namespace})
    real.start("heir", nodeName=world.node)
    local.event("stray", "NamespaceNotOffloaded", remote.namespace)
    real.event("heir", "NameClash", "stray")
    assert uid(remote.get("stray")) == before
    assert local.get("stray")["status"]["phase"] == "Running"
    assert not moved.find("stray")
    local.delete("stray")
    local.gone("stray")
    remote.gone("stray")
    real.ready("heir")


def test_another_consumers_copy_under_the_same_peering_name_is_left_alone(world):
    world.start("web")
    first = world.replica()
    world.local.ready("web")
    first.stop()
    theirs = uid(world.remote.get("web"))
    world.local.delete("web", grace=0)
    world.start("web")
    second = world.replica(consumer_id="two")
    world.local.event("web", "NameClash")
    assert uid(world.remote.get("web")) == theirs
    assert {method for method, _ in second.provider.writes} <= {"POST"}  # Only objects of its own.
