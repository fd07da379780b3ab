"""No kill, outage or restore costs data that somebody still wants."""

import random
import time

import pytest

from tests.e2e.volumes.support import CLAIM, VOLUME, Disks, claim, using, volumes_refused
from tests.lab import holds, storage, wait_for

QUIET = 15  # Longer than any of vk's retries.


@pytest.fixture
def disks(peer):
    return Disks(peer("--volumes"))


def volumes(disks):
    return disks.api.list(VOLUME, labels=f"vk/peering={disks.runtime_class}")


@pytest.mark.parametrize(
    ("seed", "rounds"),
    [(0, 3), *(pytest.param(seed, 8, marks=pytest.mark.soak) for seed in (1, 2, 3))],
)
def test_sigkill_while_claims_come_and_go_neither_loses_nor_leaks_one(disks, seed, rounds):
    chance, edge = random.Random(seed), disks.peering
    kept, passing = ["first"], []
    disks.fill("first")
    for number in range(rounds):
        # vk takes some tens of milliseconds to make or to delete a volume.
        for name in passing:
            disks.delete(name, CLAIM)
        passing = [f"passing-{number}-{each}" for each in range(4)]
        chosen = {"annotations": {"volume.kubernetes.io/selected-node": edge.name}}
        kept.append(name := f"kept-{number}")
        disks.ask(name, f"echo {name} >>/data/file")
        for each in passing:
            disks.apply(claim(each, edge.name, chosen))
        time.sleep(chance.uniform(0, 0.06))
        edge.restart(kill=True)
        for each in (name, *passing):
            disks.volume(each)
    for name in passing:
        disks.delete(name, CLAIM)
    for name in kept[1:]:
        disks.ready(name)
    assert disks.read(*kept) == kept
    wait_for(lambda: len(volumes(disks)) == len(kept))
    assert disks.theirs() == set(map(disks.their_name, kept))


@pytest.mark.soak
def test_a_claim_that_never_got_its_volume_leaves_nothing_even_if_it_goes_while_vk_is_away(disks):
    (kept,) = disks.fill("kept")
    with volumes_refused(disks.api, disks.runtime_class):
        for name in ("watched", "unwatched", "late"):
            disks.ask(name, f"echo {name} >/data/file")
            disks.event(name, "ProvisioningFailed", "no volumes today")
        assert len(disks.theirs()) == 4
        disks.delete("watched"), disks.delete("watched", CLAIM)
        wait_for(lambda: len(disks.theirs()) == 3)
        disks.peering.stop()
        disks.delete("unwatched"), disks.delete("unwatched", CLAIM)
        disks.gone("unwatched", CLAIM)
        disks.peering.start()
        wait_for(lambda: len(disks.theirs()) == 2)
    disks.ready("late")
    late = disks.their_name("late")
    assert "vk/provisioning" not in disks.remote.get(late, CLAIM)["metadata"]["annotations"]
    assert disks.theirs() == {kept, late} and disks.read("kept", "late") == ["kept", "late"]


@pytest.mark.soak
@pytest.mark.parametrize("away", ["consumer", "provider"])
def test_a_release_that_is_taken_back_during_an_outage_deletes_nothing(lab, disks, away):
    names = disks.fill("regretted", "unwanted", "kept")
    volume = disks.volume("regretted")["metadata"]["name"]
    with lab.cut(lab.workstation, getattr(lab, away)):
        for name in ("regretted", "unwanted"):
            disks.delete(name, CLAIM)
        wait_for(lambda: disks.get(volume, VOLUME)["status"]["phase"] == "Released")
        holds(lambda: disks.theirs() == set(names), QUIET)
        disks.patch(volume, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}}, VOLUME)
        disks.ask("late")
    disks.remote.gone(names[1], CLAIM)
    disks.ready("late")
    assert disks.read("kept") == ["kept"]
    assert wait_for(disks.left_over) == {names[0]: "Retained"}


@pytest.mark.soak
def test_a_restored_consumer_deletes_only_what_it_had_released(disks, consumer):
    edge = disks.peering
    kept, _, gone = disks.fill("kept", "reused", "deleted")
    volume = disks.volume("reused")["metadata"]["name"]
    edge.stop()
    disks.delete("reused", CLAIM)
    wait_for(lambda: disks.get(volume, VOLUME)["status"]["phase"] == "Released")
    disks.apply(claim("pending", edge.name))
    snapshot = consumer.snapshot()

    edge.start()
    disks.gone(volume, VOLUME)
    newer = disks.fill("reused", "later")
    disks.start("writer", "echo pending >/data/file", idle=False, **using("pending"))
    disks.phase("writer", "Succeeded")
    pending = disks.their_name("pending")
    disks.delete("deleted", CLAIM)
    disks.remote.gone(gone, CLAIM)
    reached = consumer.revision()
    consumer.restore(snapshot)

    disks.gone(volume, VOLUME)  # It came back Released, under the name of a newer claim.
    assert disks.read("kept", "pending") == ["kept", "pending"]
    wait_for(lambda: disks.left_over() == dict.fromkeys(newer, "NoVolume"))
    disks.start("deleted", **using("deleted"))
    disks.held("deleted", "VolumeLost")
    holds(lambda: disks.theirs() == {kept, pending, *newer}, QUIET)
    consumer.advance_revision(reached)


@pytest.mark.soak
def test_a_restored_provider_gives_no_pod_an_empty_disk(disks, provider):
    kept, revived = disks.fill("kept", "deleted")
    snapshot = provider.snapshot()
    disks.fill("later")
    disks.delete("deleted", CLAIM)
    wait_for(lambda: len(volumes(disks)) == 2)
    reached = provider.revision()
    provider.restore(snapshot)

    disks.start("later", **using("later"))
    disks.held("later", "VolumeLost", "is gone")
    assert disks.read("kept") == ["kept"]
    wait_for(lambda: disks.left_over() == {revived: "NoVolume"})
    holds(lambda: disks.theirs() == {kept, revived}, QUIET)
    provider.advance_revision(reached)


@pytest.mark.soak
@pytest.mark.timeout(1800)  # It may have to build the provisioner.
def test_k3s_own_provisioner_keeps_and_deletes_the_data(peer, provider):
    provider.start_local_path()
    disks = Disks(peer("--volumes", f"--remote-storage-class={storage.LOCAL_PATH}"))
    (name,) = disks.fill("data")
    assert disks.read("data") == ["data"]
    disks.event("data", "ProvisioningSucceeded", "In the provider")
    volume = disks.remote.get(name, CLAIM)["spec"]["volumeName"]
    disks.delete("data", CLAIM)
    provider.wait_gone(VOLUME, volume)
