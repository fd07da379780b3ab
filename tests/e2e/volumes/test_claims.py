"""Claims of the peering's class, from their first pod to their deletion."""

import re

import pytest

from tests.e2e.peering.support import acting_as
from tests.e2e.volumes.support import CLAIM, VOLUME, Disks, claim, claim_spec, using
from tests.e2e.workloads.support import mounted, uid
from tests.e2e.workloads.webhooks import webhook
from tests.lab import Peering, apps, storage, unique, wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import resource


@pytest.fixture(scope="module")
def peering(lab):
    with Peering(lab, "--volumes") as shared:
        yield shared


@pytest.fixture
def disks(peering):
    return Disks(peering)


def test_postgresql_keeps_its_rows_through_a_new_pod_scaling_to_zero_and_a_new_vk(lab, disks):
    apps.load(lab)
    server = {
        "image": apps.IMAGE,
        "command": ["start-postgres"],
        "env": [{"name": "PGDATA", "value": "/data/postgres"}],
        "securityContext": {"runAsUser": apps.POSTGRES_UID},
        "volumeMounts": [{"name": "data", "mountPath": "/data"}],
    }
    templates = [{"metadata": {"name": "data"}, "spec": claim_spec(disks.runtime_class)}]
    disks.control(
        "StatefulSet", "db", template={"container": server}, volumeClaimTemplates=templates
    )

    def sql(text):
        psql = ["psql", "--host=127.0.0.1", "--username=postgres", "-At", f"--command={text}"]
        return wait_for(lambda: disks.kubectl("exec", "db-0", "--", *psql), interval=1).strip()

    first = uid(disks.ready("db-0"))
    sql("create table notes as select generate_series(1, 1000) as number")
    disks.delete("db-0")
    wait_for(lambda: uid(disks.get("db-0")) != first)
    assert sql("select sum(number) from notes") == "500500"

    disks.patch("db", {"spec": {"replicas": 0}}, "statefulset")
    disks.gone("db-0")
    disks.peering.restart(kill=True)
    disks.patch("db", {"spec": {"replicas": 1}}, "statefulset")
    assert sql("select sum(number) from notes") == "500500"
    disks.delete("db", "statefulset")


def test_pods_share_a_claim_which_grows_and_goes_with_its_data(disks, consumer, provider):
    disks.ask("work", "echo one >/data/file", accessModes=["ReadWriteMany"], size="3Gi")
    disks.ready("work")
    disks.start("second", **using("work"))
    disks.ready("second")
    assert disks.shell("second", "cat /data/file") == "one\n"
    volume, name = disks.volume("work")["metadata"]["name"], disks.their_name("work")
    theirs = disks.remote.get(name, CLAIM)["spec"]
    assert (theirs["accessModes"], theirs["storageClassName"]) == (["ReadWriteMany"], "standard")
    assert theirs["resources"]["requests"] == {"storage": "3Gi"}
    assert consumer.list("volumeattachment") == []
    disks.event("work", "In the provider: ")

    disks.patch("work", {"spec": {"resources": {"requests": {"storage": "5Gi"}}}}, CLAIM)
    wait_for(lambda: disks.get("work", CLAIM)["status"]["capacity"] == {"storage": "5Gi"})
    assert disks.kubectl("get", CLAIM, "work", "--no-headers").split()[1:4] == [
        "Bound",
        volume,
        "5Gi",
    ]
    assert disks.get(volume, VOLUME)["spec"]["capacity"] == {"storage": "5Gi"}
    assert disks.remote.get(name, CLAIM)["status"]["capacity"] == {"storage": "5Gi"}

    for each in ("work", "second"):
        disks.delete(each)
    disks.delete("work", CLAIM)
    disks.gone(volume, VOLUME)
    assert not disks.remote.find(name, CLAIM)
    provider.wait_gone(VOLUME, theirs["volumeName"])


def test_an_ephemeral_volume_lives_as_long_as_its_pod(disks):
    template = {"volumeClaimTemplate": {"spec": claim_spec(disks.runtime_class)}}
    disks.start("job", "touch /scratch/x", idle=False, **mounted(scratch={"ephemeral": template}))
    disks.phase("job", "Succeeded")
    name = disks.their_name("job-scratch")
    assert name in disks.theirs()
    disks.delete("job")
    disks.remote.gone(name, CLAIM)


def test_a_pod_that_names_the_node_itself_gets_its_volume(disks):
    disks.apply(claim("direct", disks.runtime_class))
    disks.start("direct", nodeName=disks.runtime_class, **using("direct"))
    disks.ready("direct")


def test_retained_data_is_listed_is_not_given_to_a_namesake_and_can_be_bound_again(lab, disks):
    (name,) = disks.fill("kept")
    volume = disks.retain("kept")
    disks.delete("kept", CLAIM)
    disks.gone("kept", CLAIM)
    wait_for(lambda: disks.left_over().get(name) == "Retained")
    assert name in lab.run("vk", "status", disks.runtime_class).stdout

    disks.patch(volume, {"spec": {"claimRef": {"name": "again", "uid": None}}}, VOLUME)
    disks.apply(claim("kept", disks.runtime_class))
    disks.apply(claim("again", disks.runtime_class, volumeName=volume))
    assert disks.read("kept", "again") == ["empty", "kept"]
    namesake = disks.their_name("kept")
    disks.delete("kept", CLAIM)
    disks.remote.gone(namesake, CLAIM)
    assert name in disks.theirs()
    assert name not in disks.left_over()
    again = uid(disks.get("again", CLAIM))
    wait_for(lambda: disks.remote.get(name, CLAIM)["metadata"]["annotations"]["vk/uid"] == again)
    disks.patch(volume, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}}, VOLUME)
    disks.delete("again", CLAIM)
    disks.remote.gone(name, CLAIM)


def test_a_claim_that_vanished_from_the_provider_holds_its_pods_until_it_is_restored(disks):
    (name,) = disks.fill("lost")
    marks = {"labels": disks.remote.get(name, CLAIM)["metadata"]["labels"]}
    disks.remote.delete(name, CLAIM)
    disks.remote.gone(name, CLAIM)
    disks.start("lost", **using("lost"))
    disks.held("lost", "VolumeLost", name, "is gone")
    assert name not in disks.theirs()

    accepted = f"vk/remote-uid={uid(disks.remote.apply(claim(name, metadata=marks)))}"
    disks.held("lost", "VolumeLost", accepted)
    disks.kubectl(
        "annotate", "--overwrite", VOLUME, disks.volume("lost")["metadata"]["name"], accepted
    )
    disks.ready("lost")


def test_a_claim_that_is_restored_with_a_new_uid_keeps_its_data(lab, disks):
    (name,) = disks.fill("restored")
    volume = disks.volume("restored")["metadata"]["name"]
    disks.peering.stop()
    disks.delete("restored", CLAIM)
    disks.gone("restored", CLAIM)
    disks.apply(claim("restored", disks.runtime_class, volumeName=volume))
    disks.peering.start()
    disks.event("restored", "VolumeReleased")
    assert name in disks.theirs()
    events = " ".join(disks.api.events("restored", disks.namespace))
    lab.run("sh", "-c", re.search(r"`(kubectl patch pv .*?)`", events)[1])
    assert disks.read("restored") == ["restored"]


def test_a_volume_that_is_merely_missing_deletes_nothing(disks):
    (name,) = disks.fill("orphan")
    volume = disks.volume("orphan")["metadata"]["name"]
    disks.delete(volume, VOLUME)
    disks.patch(volume, {"metadata": {"finalizers": None}}, VOLUME)
    disks.delete("orphan", CLAIM)
    wait_for(lambda: disks.left_over().get(name) == "NoVolume")

    disks.remote.patch(name, {"metadata": {"labels": {"vk/shared": "read-write"}}}, CLAIM)
    disks.ask("found", metadata={"annotations": {"vk/remote-claim": name}})
    disks.ready("found")
    assert disks.shell("found", "echo again >>/data/file; cat /data/file") == "orphan\nagain\n"


def test_the_providers_claim_is_mounted_only_while_it_is_shared_and_is_never_changed(disks):
    remote = disks.remote
    remote.apply(claim("imagenet"))
    remote.start("loader", "echo cats >/data/file", idle=False, **using("imagenet"))
    remote.phase("loader", "Succeeded")
    remote.delete("loader")
    forged = {"annotations": {"vk/remote-claim": "imagenet"}, "labels": {"vk/shared": "read-write"}}
    disks.ask("set", metadata=forged, size="1")
    disks.held("set", "ClaimNotShared", "vk/shared=true")

    offered = remote.patch("imagenet", {"metadata": {"labels": {"vk/shared": "true"}}}, CLAIM)
    disks.ready("set")
    assert (
        disks.shell("set", "cat /data/file; touch /data/x || echo read-only") == "cats\nread-only\n"
    )
    disks.event("set", "ClaimReadOnly", "vk/shared=read-write")
    wait_for(lambda: disks.get("set", CLAIM)["status"]["capacity"] == {"storage": "1Gi"})
    disks.patch("set", {"spec": {"resources": {"requests": {"storage": "9Gi"}}}}, CLAIM)
    disks.event("set", "VolumeResizeFailed", "only the provider's admin")
    volume = disks.volume("set")["metadata"]["name"]
    disks.delete("set")
    disks.delete("set", CLAIM)
    disks.gone(volume, VOLUME)
    assert remote.get("imagenet", CLAIM) == offered


def test_a_claim_cannot_take_another_claims_volume_by_naming_it(disks):
    disks.ask("victim")
    volume = disks.volume("victim")["metadata"]["name"]
    disks.apply(claim("thief", disks.runtime_class, volumeName=volume))
    disks.start("thief", nodeName=disks.runtime_class, **using("thief"))
    disks.held("thief", "ClaimNotBound", volume)


def test_a_pod_whose_claim_has_another_class_is_told_what_to_write(disks, consumer):
    """With a provisioner, as on k3s, the pod never reaches the node. With a volume it does."""
    dynamic, static = unique("local-path"), unique("static")
    spec = claim_spec(static, capacity={"storage": "1Gi"}, hostPath={"path": "/tmp/none"})
    del spec["resources"]
    consumer.apply(
        storage.storage_class(dynamic, provisioner="example.com/local-path"),
        resource("v1", "PersistentVolume", static, spec=spec),
    )
    for name in (dynamic, static):
        disks.apply(claim(name, name))
        disks.start(name, **using(name))
    advice = f"`storageClassName: {disks.runtime_class}`"
    disks.held(static, "VolumeNotOffloaded", static, advice)
    wait_for(lambda: advice in disks.kubectl("describe", "pod", dynamic), interval=1)
    wait_for(lambda: advice in disks.kubectl("describe", CLAIM, dynamic), interval=1)
    assert not [name for name in disks.theirs() if name.startswith((dynamic, static))]
    consumer.delete("storageclass", dynamic)
    consumer.delete(VOLUME, static)


def test_a_claim_that_asks_for_a_clone_gets_no_empty_disk(disks):
    disks.ask("clone", dataSource={"kind": "PersistentVolumeClaim", "name": "work"})
    disks.event("clone", "ProvisioningFailed", "dataSource")
    assert disks.get("clone", CLAIM)["status"]["phase"] == "Pending"


def test_the_providers_quota_shows_on_the_claim_until_it_is_lifted(disks):
    hard = {"hard": {"requests.storage": "100Gi"}}
    disks.remote.apply(resource("v1", "ResourceQuota", "storage", spec=hard))
    try:
        wait_for(lambda: disks.remote.get("storage", "resourcequota")["status"]["used"])
        disks.ask("small")
        disks.ask("large", size="1Ti")
        disks.event("large", "ProvisioningFailed", "exceeded quota")
        disks.ready("small")
        disks.patch("small", {"spec": {"resources": {"requests": {"storage": "2Ti"}}}}, CLAIM)
        disks.event("small", "VolumeResizeFailed", "exceeded quota")
        assert disks.get("small", CLAIM)["status"]["capacity"] == {"storage": "1Gi"}
    finally:
        disks.remote.delete("storage", "resourcequota")
    disks.ready("large")
    wait_for(lambda: disks.get("small", CLAIM)["status"]["capacity"] == {"storage": "2Ti"})


def test_a_claim_works_and_goes_although_the_providers_admission_strips_its_marks(lab, disks):
    def strip(obj):
        if obj["kind"] == "PersistentVolumeClaim" and obj["metadata"]["name"].startswith("bare-"):
            return [{"op": "add", "path": "/metadata/labels", "value": {}}]
        return None

    with webhook(lab, disks.remote, strip, ["persistentvolumeclaims"], ("CREATE", "UPDATE")):
        (name,) = disks.fill("bare")
        assert "labels" not in disks.remote.get(name, CLAIM)["metadata"]
        disks.delete("bare", CLAIM)
        disks.remote.gone(name, CLAIM)


def test_the_node_may_write_only_its_own_kind_of_volume(peering, consumer):
    node = acting_as(consumer, pem=(peering.state_dir / "client.pem").read_bytes())
    csi = {"driver": f"{peering.name}.vk", "volumeHandle": "a/b"}

    def volume(annotations=None, **spec):
        defaults = {
            "accessModes": ["ReadWriteOnce"],
            "capacity": {"storage": "1Gi"},
            "claimRef": {"namespace": peering.namespace, "name": "none"},
        }
        made = resource("v1", "PersistentVolume", unique("trial"), spec=defaults | spec)
        made["metadata"]["annotations"] = annotations or {}
        return made

    def refused(call, *arguments):
        with pytest.raises(ApiError, match=f"vk-{peering.name}-volumes"):
            call(*arguments)

    secret = {"namespace": "kube-system", "name": "any"}
    refused(node.create, volume(hostPath={"path": "/tmp/none"}))
    refused(node.create, volume(csi=csi | {"driver": "disk.example.com"}))
    refused(node.create, volume(csi=csi | {"nodePublishSecretRef": secret}))
    refused(node.create, volume({"pv.kubernetes.io/provisioned-by": "disk.example.com"}, csi=csi))
    refused(node.create, volume(csi=csi, claimRef=secret))
    refused(node.create, volume(csi=csi, claimRef=None))
    own = node.create(volume(csi=csi))["metadata"]["name"]
    refused(node.patch, VOLUME, own, {"spec": {"persistentVolumeReclaimPolicy": "Delete"}})
    refused(node.patch, VOLUME, own, {"spec": {"claimRef": secret}})
    node.patch(VOLUME, own, {"spec": {"capacity": {"storage": "2Gi"}}})
    node.delete(VOLUME, own)
    real = consumer.create(volume(hostPath={"path": "/tmp/none"}))["metadata"]["name"]
    refused(node.patch, VOLUME, real, {"spec": {"capacity": {"storage": "2Gi"}}})
    refused(node.delete, VOLUME, real)
    consumer.delete(VOLUME, real)
