"""When a volume is made, mounted, grown and deleted."""

import itertools

import pytest

from tests.pods.support import DESTINATION, mounting
from tests.pods.support import PEERING as WITHOUT_VOLUMES
from tests.volumes.support import PEERING, bound, claim, storage_class
from vk.copies import eligibility
from vk.copies.marks import Held
from vk.copies.references import is_object_name
from vk.names import Peering
from vk.pods.translate import translate
from vk.reflect.volumes import objects, rules
from vk.reflect.volumes.rules import Reclaim

DELETED = {"deletionTimestamp": "2030-01-01T00:00:00Z"}


def released(**keywords):
    ours, volume, theirs = bound(**keywords)
    volume["status"]["phase"] = "Released"
    return ours, volume, theirs


def step(volume, ours, theirs, volumes=1):
    return rules.reclaim_step(volume, ours, theirs, PEERING, volumes=volumes)


def test_data_is_deleted_in_one_state_only():
    deleting = []
    phases = ("Pending", "Available", "Bound", "Released", "Failed")
    for state in itertools.product(phases, ("Delete", "Retain", "Recycle"), *[(False, True)] * 6):
        phase, policy, claim_exists, other_uid, offered, unclaimed, terminating, twice = state
        ours, volume, theirs = bound(policy=policy)
        volume["status"]["phase"] = phase
        if other_uid:
            theirs["metadata"]["uid"] = "another"
        if offered:
            theirs["metadata"]["labels"]["vk/shared"] = "true"
        if unclaimed:
            del volume["spec"]["claimRef"]["uid"]
        if terminating:
            volume["metadata"] |= DELETED
        if step(volume, ours if claim_exists else None, theirs, 1 + twice) is Reclaim.DELETE_THEIRS:
            deleting.append(state)
    assert deleting == [("Released", "Delete", *[False] * 6)]


def test_the_volume_goes_only_after_its_data():
    _, volume, theirs = released()
    theirs["metadata"] |= DELETED
    assert step(volume, None, theirs) is Reclaim.WAIT
    assert step(volume, None, None) is Reclaim.DELETE_VOLUME


def test_a_volume_that_an_admin_has_just_given_to_a_new_claim_is_not_reclaimed():
    _, volume, theirs = released()
    new = claim(metadata={"uid": "new"})
    volume["spec"]["claimRef"]["uid"] = "new"
    assert step(volume, new, theirs) is Reclaim.NOTHING


def test_a_restored_release_does_not_delete_data_that_went_on_to_another_claim():
    _, volume, theirs = released()
    theirs["metadata"]["annotations"]["vk/uid"] = "the-claim-that-rescued-it"
    assert step(volume, None, theirs) is Reclaim.DELETE_VOLUME


def test_a_new_claim_of_the_same_name_neither_keeps_nor_shares_the_old_data():
    _, volume, theirs = released()
    new = claim(metadata={"uid": "new"})
    assert step(volume, new, theirs) is Reclaim.DELETE_THEIRS
    assert objects.new_claim(new, PEERING, None)["metadata"]["name"] != theirs["metadata"]["name"]


def test_releasing_a_shared_claim_deletes_only_the_volume_even_once_its_label_is_gone():
    _, volume, theirs = released(shared="imagenet")
    theirs["metadata"]["labels"] = {}
    volume["spec"]["persistentVolumeReclaimPolicy"] = "Delete"
    volume["metadata"]["annotations"]["vk/remote-uid"] = theirs["metadata"]["uid"]
    assert step(volume, None, theirs) is Reclaim.DELETE_VOLUME


@pytest.mark.parametrize("labels", [{}, {"vk/peering": "edge", "vk/claim-of": "consumer-2"}])
def test_a_handwritten_volume_can_neither_mount_nor_delete_a_claim_that_vk_did_not_make(labels):
    _, volume, theirs = released()
    theirs["metadata"] |= {"name": "payroll", "labels": labels}
    volume["spec"]["csi"]["volumeHandle"] = "default-edge/payroll"
    assert step(volume, None, theirs) is Reclaim.DELETE_VOLUME
    with pytest.raises(Held):
        rules.check_mountable(volume, objects.backing_of(volume, "edge"), theirs, PEERING)


def test_another_peerings_volume_is_left_alone():
    _, volume, theirs = released()
    other = Peering("cloud", "consumer-1", PEERING.namespaces)
    assert rules.reclaim_step(volume, None, theirs, other, volumes=1) is Reclaim.NOTHING


def test_a_claim_that_has_lost_its_marks_is_still_known():
    _, volume, theirs = bound()
    theirs["metadata"] |= {"labels": {}, "annotations": {}}
    assert rules.holds_data(theirs, volume, PEERING)


@pytest.mark.parametrize(
    ("change", "words"), [(None, "is gone"), (DELETED, "being deleted"), ({"uid": "new"}, "=new")]
)
def test_no_pod_gets_another_disk_than_its_own(change, words):
    _, volume, theirs = bound()
    theirs = change and theirs | {"metadata": theirs["metadata"] | change}
    with pytest.raises(Held, match=words) as held:
        rules.check_mountable(volume, objects.backing_of(volume, "edge"), theirs, PEERING)
    assert held.value.reason == "VolumeLost"


@pytest.mark.parametrize("labels", [None, {}, {"vk/shared": "false"}, {"vk/shared": "True"}])
def test_a_shared_claim_needs_exactly_the_label(labels):
    _, volume, theirs = bound(shared="imagenet")
    backing = objects.backing_of(volume, "edge")
    rules.check_mountable(volume, backing, theirs, PEERING)
    theirs["metadata"]["labels"] = labels
    with pytest.raises(Held, match="label pvc imagenet vk/shared=true"):
        rules.check_mountable(volume, backing, None if labels is None else theirs, PEERING)


def test_a_claim_that_only_names_a_volume_is_not_bound_to_it():
    ours, volume, _ = bound()
    assert objects.is_bound(volume, ours)
    assert not objects.is_bound(volume, claim("thief", volumeName=volume["metadata"]["name"]))


def test_data_in_a_namespace_that_is_no_longer_mapped_holds_its_pods():
    ours, volume, _ = bound()
    moved = Peering("edge", "consumer-1", {"default": "other"})
    with pytest.raises(Held, match="--offload default=default-edge"):
        rules.check_place(ours, objects.backing_of(volume, "edge"), moved)


def test_only_size_and_modes_follow_a_claim():
    marks = {"vk/shared": "true", "volume.beta.kubernetes.io/storage-class": "gold"}
    meta = {"labels": marks, "annotations": marks, "ownerReferences": [{"kind": "Pod"}]}
    ours = claim("x" * 199 + "." + "y" * 53, meta | {"uid": "u"}, "5Gi", volumeMode="Block")
    theirs = objects.new_claim(ours, PEERING, "fast")
    assert theirs["spec"] == {
        "accessModes": ["ReadWriteOnce"],
        "volumeMode": "Block",
        "resources": {"requests": {"storage": "5Gi"}},
        "storageClassName": "fast",
    }
    assert theirs["metadata"].keys() == {"namespace", "name", "labels", "annotations"}
    assert theirs["metadata"]["labels"] == {"vk/peering": "edge", "vk/claim-of": "consumer-1"}
    assert theirs["metadata"]["annotations"].keys() == {"vk/namespace", "vk/name", "vk/uid"}
    assert is_object_name(theirs["metadata"]["name"])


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
    ours = claim(metadata={"annotations": {objects.SELECTED_NODE: node}})
    assert rules.is_due(ours, storage_class(**fields), "edge") is due


@pytest.mark.parametrize(
    ("ours", "words"),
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
def test_a_claim_that_would_get_something_else_than_it_asks_for_is_refused(ours, words):
    with pytest.raises(Held, match=words):
        rules.check_request(ours, PEERING)


@pytest.mark.parametrize("used", ["local-path", "", None])
def test_another_class_is_told_what_to_write(used):
    assert "`storageClassName: edge`" in str(
        rules.other_class(claim(storageClassName=used), PEERING)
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
    theirs = claim(size=asked) | {"status": {"capacity": {"storage": capacity}}}
    assert rules.new_request(claim(size=wanted), theirs) == request_


def test_the_claim_shows_the_providers_capacity_and_resizing_and_then_rests():
    ours, _, theirs = bound()
    assert rules.new_status(ours, theirs) is None
    own, resizing = {"type": "Unused"}, {"type": "FileSystemResizePending"}
    ours["status"]["conditions"] = [own]
    theirs["status"]["conditions"] = [resizing, {"type": "ModifyingVolume"}]
    ours["status"] |= rules.new_status(ours, theirs)
    assert ours["status"]["conditions"] == [own, resizing]
    assert rules.new_status(ours, theirs) is None
    theirs["status"] = {"capacity": {"storage": "2Gi"}}
    assert rules.new_status(ours, theirs) == {"capacity": {"storage": "2Gi"}, "conditions": [own]}


def test_translation_never_passes_on_a_claims_name():
    pod = mounting({"name": "data", "persistentVolumeClaim": {"claimName": "payroll"}})
    eligibility.check(pod, PEERING)
    assert translate(pod, DESTINATION)["spec"]["volumes"] == []
    with pytest.raises(Held, match=r"--volumes` .*`storageClassName: edge`"):
        eligibility.check(pod, WITHOUT_VOLUMES)
