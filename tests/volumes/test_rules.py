"""When a volume is made, mounted, grown and deleted."""

import itertools

import pytest

from tests.pods.support import DESTINATION, mounting
from tests.pods.support import PEERING as WITHOUT_VOLUMES
from tests.volumes.support import PEERING, bound, claim, storage_class
from vk.copies import eligibility
from vk.copies.marks import Held
from vk.copies.references import is_object_name
from vk.peering.names import Peering
from vk.pods.translate import translate
from vk.reflect.volumes import objects, rules
from vk.reflect.volumes.rules import Reclaim

DELETED = {"deletionTimestamp": "2030-01-01T00:00:00Z"}


def released(**keywords):
    local_claim, volume, remote_claim = bound(**keywords)
    volume["status"]["phase"] = "Released"
    return local_claim, volume, remote_claim


def step(volume, local_claim, remote_claim, volumes=1):
    return rules.reclaim_step(volume, local_claim, remote_claim, PEERING, volumes=volumes)


def test_data_is_deleted_in_one_state_only():
    deleting = []
    phases = ("Pending", "Available", "Bound", "Released", "Failed")
    for state in itertools.product(phases, ("Delete", "Retain", "Recycle"), *[(False, True)] * 6):
        phase, policy, claim_exists, other_uid, offered, unclaimed, terminating, twice = state
        local_claim, volume, remote_claim = bound(policy=policy)
        volume["status"]["phase"] = phase
        if other_uid:
            remote_claim["metadata"]["uid"] = "another"
        if offered:
            remote_claim["metadata"]["labels"]["vk/shared"] = "true"
        if unclaimed:
            del volume["spec"]["claimRef"]["uid"]
        if terminating:
            volume["metadata"] |= DELETED
        if (
            step(volume, local_claim if claim_exists else None, remote_claim, 1 + twice)
            is Reclaim.DELETE_REMOTE_CLAIM
        ):
            deleting.append(state)
    assert deleting == [("Released", "Delete", *[False] * 6)]


def test_only_a_claim_of_this_peerings_that_no_pod_could_mount_counts_as_unused():
    def is_unused(**metadata):
        remote_claim = objects.new_claim(claim(), PEERING, None)
        remote_claim["metadata"] |= metadata
        return rules.is_own_and_unused(remote_claim, PEERING)

    assert is_unused()
    assert not rules.is_own_and_unused(bound()[2], PEERING)
    assert not is_unused(name="a-clone-by-the-providers-admin")
    assert not is_unused(labels={"vk/shared": "read-write"})
    assert not is_unused(annotations={objects.PROVISIONING: "true"})
    assert not is_unused(**DELETED)
    other = Peering("edge", "consumer-2", PEERING.namespaces, volumes=True)
    assert not rules.is_own_and_unused(objects.new_claim(claim(), other, None), PEERING)


def test_an_old_bound_claim_may_hold_data_whatever_its_annotation_says():
    def is_doubtful(age, **spec):
        made = {"metadata": {"creationTimestamp": "1970-01-01T00:00:00Z"}, "spec": spec}
        return rules.may_have_been_mounted(made, age)

    assert is_doubtful(7200, volumeName="disk")
    assert not is_doubtful(60, volumeName="disk") and not is_doubtful(7200)


def test_an_unused_claim_is_awaited_until_its_original_has_gone_or_is_bound_elsewhere():
    remote_claim = objects.new_claim(claim(), PEERING, None)
    for local_claim in (claim(), claim(metadata=DELETED), claim(volumeName="vk-uid-data")):
        assert rules.is_awaited(remote_claim, local_claim)
    for local_claim in (None, claim(metadata={"uid": "again"}), claim(volumeName="local")):
        assert not rules.is_awaited(remote_claim, local_claim)


def test_the_volume_goes_only_after_its_data():
    _, volume, remote_claim = released()
    remote_claim["metadata"] |= DELETED
    assert step(volume, None, remote_claim) is Reclaim.WAIT
    assert step(volume, None, None) is Reclaim.DELETE_VOLUME


def test_a_volume_that_an_admin_has_just_given_to_a_new_claim_is_not_reclaimed():
    _, volume, remote_claim = released()
    new = claim(metadata={"uid": "new"})
    volume["spec"]["claimRef"]["uid"] = "new"
    assert step(volume, new, remote_claim) is Reclaim.NOTHING


def test_a_restored_release_does_not_delete_data_that_went_on_to_another_claim():
    _, volume, remote_claim = released()
    remote_claim["metadata"]["annotations"]["vk/uid"] = "the-claim-that-rescued-it"
    assert step(volume, None, remote_claim) is Reclaim.DELETE_VOLUME


def test_a_new_claim_of_the_same_name_neither_keeps_nor_shares_the_old_data():
    _, volume, remote_claim = released()
    new = claim(metadata={"uid": "new"})
    assert step(volume, new, remote_claim) is Reclaim.DELETE_REMOTE_CLAIM
    assert (
        objects.new_claim(new, PEERING, None)["metadata"]["name"]
        != remote_claim["metadata"]["name"]
    )


def test_releasing_a_shared_claim_deletes_only_the_volume_even_once_its_label_is_gone():
    _, volume, remote_claim = released(shared="imagenet")
    remote_claim["metadata"]["labels"] = {}
    volume["spec"]["persistentVolumeReclaimPolicy"] = "Delete"
    volume["metadata"]["annotations"]["vk/remote-uid"] = remote_claim["metadata"]["uid"]
    assert step(volume, None, remote_claim) is Reclaim.DELETE_VOLUME


@pytest.mark.parametrize("labels", [{}, {"vk/peering": "edge", "vk/claim-of": "consumer-2"}])
def test_a_handwritten_volume_can_neither_mount_nor_delete_a_claim_that_vk_did_not_make(labels):
    _, volume, remote_claim = released()
    remote_claim["metadata"] |= {"name": "payroll", "labels": labels}
    volume["spec"]["csi"]["volumeHandle"] = "default-edge/payroll"
    assert step(volume, None, remote_claim) is Reclaim.DELETE_VOLUME
    with pytest.raises(Held):
        rules.check_mountable(volume, objects.backing_of(volume, "edge"), remote_claim, PEERING)


def test_another_peerings_volume_is_left_alone():
    _, volume, remote_claim = released()
    other = Peering("cloud", "consumer-1", PEERING.namespaces)
    assert rules.reclaim_step(volume, None, remote_claim, other, volumes=1) is Reclaim.NOTHING


def test_a_claim_that_has_lost_its_marks_is_still_known():
    _, volume, remote_claim = bound()
    remote_claim["metadata"] |= {"labels": {}, "annotations": {}}
    assert rules.holds_data(remote_claim, volume, PEERING)


@pytest.mark.parametrize(
    ("change", "words"), [(None, "is gone"), (DELETED, "being deleted"), ({"uid": "new"}, "=new")]
)
def test_no_pod_gets_another_disk_than_its_own(change, words):
    _, volume, remote_claim = bound()
    remote_claim = change and remote_claim | {"metadata": remote_claim["metadata"] | change}
    with pytest.raises(Held, match=words) as held:
        rules.check_mountable(volume, objects.backing_of(volume, "edge"), remote_claim, PEERING)
    assert held.value.reason == "VolumeLost"


@pytest.mark.parametrize("labels", [None, {}, {"vk/shared": "false"}, {"vk/shared": "True"}])
def test_a_shared_claim_needs_exactly_the_label(labels):
    _, volume, remote_claim = bound(shared="imagenet")
    backing = objects.backing_of(volume, "edge")
    rules.check_mountable(volume, backing, remote_claim, PEERING)
    remote_claim["metadata"]["labels"] = labels
    with pytest.raises(Held, match="label pvc imagenet vk/shared=true"):
        rules.check_mountable(volume, backing, None if labels is None else remote_claim, PEERING)


def test_a_claim_that_only_names_a_volume_is_not_bound_to_it():
    local_claim, volume, _ = bound()
    assert objects.is_bound(volume, local_claim)
    assert not objects.is_bound(volume, claim("thief", volumeName=volume["metadata"]["name"]))


def test_data_in_a_namespace_that_is_no_longer_mapped_holds_its_pods():
    local_claim, volume, _ = bound()
    moved = Peering("edge", "consumer-1", {"default": "other"})
    with pytest.raises(Held, match="--offload default=default-edge"):
        rules.check_place(local_claim, objects.backing_of(volume, "edge"), moved)


def test_only_size_and_modes_follow_a_claim():
    marks = {"vk/shared": "true", "volume.beta.kubernetes.io/storage-class": "gold"}
    meta = {"labels": marks, "annotations": marks, "ownerReferences": [{"kind": "Pod"}]}
    local_claim = claim("x" * 199 + "." + "y" * 53, meta | {"uid": "u"}, "5Gi", volumeMode="Block")
    remote_claim = objects.new_claim(local_claim, PEERING, "fast")
    assert remote_claim["spec"] == {
        "accessModes": ["ReadWriteOnce"],
        "volumeMode": "Block",
        "resources": {"requests": {"storage": "5Gi"}},
        "storageClassName": "fast",
    }
    assert remote_claim["metadata"].keys() == {"namespace", "name", "labels", "annotations"}
    assert remote_claim["metadata"]["labels"] == {"vk/peering": "edge", "vk/claim-of": "consumer-1"}
    assert remote_claim["metadata"]["annotations"].keys() == {
        "vk/namespace",
        "vk/name",
        "vk/uid",
        "vk/provisioning",
    }
    assert is_object_name(remote_claim["metadata"]["name"])


def test_the_stored_name_of_the_providers_claim_never_changes():
    assert bound()[2]["metadata"]["name"] == "data-fe22004dcc0c"


@pytest.mark.parametrize(
    ("node", "fields", "due"),
    [
        ("edge", {}, True),
        ("real", {}, False),
        ("", {}, False),
        ("", {"volumeBindingMode": "Immediate"}, True),
        ("edge", {"provisioner": "rancher.io/local-path"}, False),
        ("edge", {"provisioner": "cloud.vk"}, False),
    ],
)
def test_a_claim_is_due_once_the_scheduler_has_chosen_the_node_for_vks_class(node, fields, due):
    local_claim = claim(metadata={"annotations": {objects.SELECTED_NODE: node}})
    assert rules.is_due(local_claim, storage_class(**fields), "edge") is due


@pytest.mark.parametrize(
    ("local_claim", "words"),
    [
        (claim(dataSource={"name": "snapshot"}), "has a dataSource"),
        (claim(selector={"matchLabels": {"a": "b"}}), "has a selector"),
        (claim(metadata={"namespace": "other"}), "--offload other"),
        *(
            (claim(metadata={"annotations": {"vk/remote-claim": text}}), "not a claim's name")
            for text in ("", "..", "kube-system/data", "a?b")
        ),
    ],
)
def test_a_claim_that_would_get_something_else_than_it_asks_for_is_refused(local_claim, words):
    with pytest.raises(Held, match=words):
        rules.check_request(local_claim, PEERING)


@pytest.mark.parametrize("used", ["local-path", "", None])
def test_another_class_is_told_what_to_write(used):
    assert "`storageClassName: edge`" in str(
        rules.foreign_claim_error(claim(storageClassName=used), PEERING)
    )


@pytest.mark.parametrize(
    ("wanted", "asked", "capacity", "request_"),
    [
        ("2Gi", "1Gi", "1Gi", "2Gi"),
        ("2Gi", "2048Mi", "1Gi", None),  # It is under way.
        ("2Gi", "1Gi", "10Gi", None),  # The provider had rounded up.
        ("1Gi", "5Gi", "5Gi", None),  # Its admin has expanded it.
        ("2Gi", "9Ti", "1Gi", "2Gi"),  # A failed expansion is taken back.
        ("2Gi", "1Gi", None, None),
    ],
)
def test_the_provider_is_asked_for_more_only_when_it_has_too_little(
    wanted, asked, capacity, request_
):
    remote_claim = claim(size=asked) | {"status": {"capacity": {"storage": capacity}}}
    assert rules.new_request(claim(size=wanted), remote_claim) == request_


def test_the_claim_shows_the_providers_capacity_and_resizing_and_then_rests():
    local_claim, _, remote_claim = bound()
    assert rules.new_status(local_claim, remote_claim) is None
    own, resizing = {"type": "Unused"}, {"type": "FileSystemResizePending"}
    local_claim["status"]["conditions"] = [own]
    remote_claim["status"]["conditions"] = [resizing, {"type": "ModifyingVolume"}]
    local_claim["status"] |= rules.new_status(local_claim, remote_claim)
    assert local_claim["status"]["conditions"] == [own, resizing]
    assert rules.new_status(local_claim, remote_claim) is None
    remote_claim["status"] = {"capacity": {"storage": "2Gi"}}
    assert rules.new_status(local_claim, remote_claim) == {
        "capacity": {"storage": "2Gi"},
        "conditions": [own],
    }


def test_translation_never_passes_on_a_claims_name():
    pod = mounting({"name": "data", "persistentVolumeClaim": {"claimName": "payroll"}})
    eligibility.check(pod, PEERING)
    assert translate(pod, DESTINATION)["spec"]["volumes"] == []
    with pytest.raises(Held, match=r"--volumes` .*`storageClassName: edge`"):
        eligibility.check(pod, WITHOUT_VOLUMES)
