"""However a peering ends or shrinks, its data stays unless --delete-volumes is given."""

import pytest

from tests.e2e.peering.support import Installed, refusal
from tests.e2e.volumes.support import CLAIM, VOLUME, Disks, claim, using
from tests.lab import Peering, storage, unique, wait_for
from tests.lab.release import FIRST_COMMIT, Release


def unpeer(lab, peering, *flags, program="vk"):
    return lab.run(program, "unpeer", peering.name, "--remote-context=provider", *flags).stdout


def check_kept(disks, names, said=None):
    namespace = disks.remote.get(disks.remote.namespace, "namespace")
    assert "deletionTimestamp" not in namespace["metadata"]
    assert disks.theirs() == set(names)
    assert said is None or all(f"{disks.remote.namespace}/{name}" in said for name in names)


def test_every_unpeer_keeps_the_data_and_peering_again_finds_it(lab, peer, consumer, tmp_path):
    edge = peer("--volumes")
    disks = Disks(edge)
    names = disks.fill("plain", "precious")
    disks.delete(disks.retain("precious"), VOLUME)  # It stays, as its claim is bound to it.
    disks.start("running", **using("plain"))
    disks.ready("running")
    edge.stop()
    check_kept(disks, names, unpeer(lab, edge, "--force"))
    assert not consumer.find("storageclass", edge.name)
    check_kept(disks, names, unpeer(lab, edge))
    check_kept(disks, names, unpeer(lab, edge, "--force", "--provider-only"))
    intruder = [f"--offload={edge.namespace}={edge.remote_namespace}", f"--state-dir={tmp_path}"]
    done = lab.run(
        "vk", "run", unique("other"), "--remote-context=provider", *intruder, check=False
    )
    assert f"belongs to the peering {edge.name}" in refusal(done)

    edge.start()
    assert disks.read("plain", "precious") == ["plain", "precious"]
    edge.stop()
    check_kept(disks, names[1:], unpeer(lab, edge, "--delete-volumes"))
    disks.gone("plain", CLAIM)
    assert disks.get("precious", CLAIM)["status"]["phase"] == "Bound"
    unpeer(lab, edge, "--force", "--provider-only", "--delete-volumes")
    disks.remote.gone(edge.remote_namespace, "namespace")


@pytest.mark.soak
def test_the_first_releases_unpeer_keeps_the_data_too(lab, peer, tmp_path):
    edge = peer("--volumes")
    disks = Disks(edge)
    names = disks.fill("data")
    edge.stop()
    unpeer(lab, edge, "--force", program=Release(tmp_path, FIRST_COMMIT).command)
    check_kept(disks, names)
    lab.provider.delete("namespace", edge.remote_namespace)  # It has lost vk's labels.


@pytest.mark.soak
def test_vk_run_without_the_flag_gives_up_the_rights_and_keeps_the_data(peer, consumer, provider):
    fixed = provider.apply(storage.storage_class(unique("fixed")))["metadata"]["name"]
    edge = peer("--volumes", f"--remote-storage-class={fixed}")
    disks = Disks(edge)
    names = disks.fill("data")
    assert disks.remote.get(names[0], CLAIM)["spec"]["storageClassName"] == fixed
    disks.patch("data", {"spec": {"resources": {"requests": {"storage": "2Gi"}}}}, CLAIM)
    disks.event("data", "VolumeResizeFailed", "support resize")

    flags, edge.flags = edge.flags, []
    edge.restart()
    check_kept(disks, names, edge.log().partition("no new pod can mount")[2])
    assert not consumer.find("storageclass", edge.name)
    assert "persistentvolumes" not in str(consumer.get("clusterrole", f"vk:{edge.name}"))
    wait_for(lambda: len(consumer.list("rolebinding", edge.namespace)) == 1)
    assert consumer.find("rolebinding", f"vk:{edge.name}:offloaded:autonomy", edge.namespace)
    disks.start("waiting", **using("data"))
    disks.held("waiting", "VolumeNotOffloaded", "--volumes")

    edge.flags = flags
    edge.restart()
    disks.ready("waiting")
    assert disks.shell("waiting", "cat /data/file") == "data\n"

    policy = f"vk-{edge.name}-volumes"
    guards = {"storageclass": edge.name, "validatingadmissionpolicybinding": policy}
    for kind, name in guards.items():
        consumer.delete(kind, name)
    edge.restart()
    wait_for(lambda: all(consumer.find(kind, name) for kind, name in guards.items()))
    provider.delete("storageclass", fixed)


@pytest.mark.soak
def test_a_further_class_has_its_own_in_the_provider_and_its_data_outlives_it(
    peer, consumer, provider
):
    fast = provider.apply(storage.storage_class(unique("fast")))["metadata"]["name"]
    edge = peer("--volumes", "--remote-storage-class=", f"--remote-storage-class={fast}")
    disks, further = Disks(edge), f"{edge.name}-{fast}"
    disks.api.create(claim("quick", further), edge.namespace)
    disks.start("quick", "echo quick >/data/file", idle=False, **using("quick"))
    disks.fill("plain")
    disks.phase("quick", "Succeeded")
    made = (disks.remote.get(disks.their_name(name), CLAIM) for name in ("plain", "quick"))
    assert [each["spec"]["storageClassName"] for each in made] == [storage.DEFAULT_CLASS, fast]

    edge.flags = ["--volumes"]
    edge.restart()
    assert not consumer.find("storageclass", further)
    assert disks.read("plain", "quick") == ["plain", "quick"]
    provider.delete("storageclass", fast)


def test_a_class_that_is_not_vks_or_does_not_exist_is_refused(lab, consumer, namespace):
    edge = Peering(lab, "--volumes", namespace=namespace)
    done = lab.run(*edge.command, "--remote-storage-class=gold", check=False)
    assert "has no StorageClass gold. Choose one of" in refusal(done)
    theirs = consumer.apply(storage.storage_class(edge.name))
    assert "that vk did not make" in refusal(lab.run(*edge.command, check=False))
    assert not consumer.find("clusterrole", f"vk:{edge.name}")
    with Peering(lab, name=edge.name, namespace=namespace) as plain:
        plain.stop()
        unpeer(lab, plain)
    assert consumer.get("storageclass", edge.name) == theirs
    consumer.delete("storageclass", edge.name)


@pytest.mark.soak
def test_two_peerings_keep_to_their_own_claims(peer, namespace):
    first, second = (Disks(peer("--volumes", namespace=namespace)) for _ in range(2))
    ours, theirs = first.fill("one"), second.fill("two")
    second.start("stray", nodeName=second.runtime_class, **using("one"))
    second.held("stray", "VolumeNotOffloaded", f"`storageClassName: {second.runtime_class}`")
    second.peering.stop()
    unpeer(first.api.lab, second.peering, "--force", "--delete-volumes")
    check_kept(first, ours)
    assert not second.remote.find(theirs[0], CLAIM)
    assert first.read("one") == ["one"]


@pytest.mark.soak
def test_an_installed_peering_has_the_rights_and_loses_no_data_as_it_changes(lab, namespace):
    with Installed(lab, replicas=1, lingerSeconds=0) as edge:
        edge.peer("--volumes")
        disks = Disks(edge)
        names = disks.fill("data", "spare")
        disks.patch("data", {"spec": {"resources": {"requests": {"storage": "2Gi"}}}}, CLAIM)
        wait_for(lambda: disks.get("data", CLAIM)["status"]["capacity"] == {"storage": "2Gi"})
        volume = disks.volume("spare")["metadata"]["name"]
        disks.delete("spare", CLAIM)
        disks.gone(volume, VOLUME)

        check_kept(disks, names[:1], edge.peer(offload=[namespace]).stderr)
        assert not lab.consumer.find("storageclass", edge.name)
        for side, home in edge.homes.items():
            lab.run("helm", f"--kube-context={side}", "uninstall", edge.name, f"--namespace={home}")
        check_kept(disks, names[:1])
        edge.peer("--volumes")
        assert disks.read("data") == ["data"]
        edge.unpeer("--delete-volumes")
        wait_for(lambda: edge.traces() == [])


@pytest.mark.soak
def test_vk_peer_takes_over_the_volumes_of_vk_run(lab):
    with Installed(lab, "--volumes", replicas=1, lingerSeconds=0) as edge:
        with Peering(lab, "--volumes", name=edge.name, namespace=edge.namespace) as by_hand:
            Disks(by_hand).fill("data")
            by_hand.stop()
            edge.peer()
            assert Disks(edge).read("data") == ["data"]
            edge.unpeer("--delete-volumes")
        wait_for(lambda: edge.traces() == [])
