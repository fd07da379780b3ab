"""What --volumes installs, and what removing a peering does with its data."""

import msgspec
import pytest

from tests.install.rendering import render, template
from tests.install.test_rights import ROLES, rights_of
from tests.volumes.support import PEERING, bound
from vk.errors import VkError
from vk.install import changes, guest, sweep, volume_data
from vk.install.invitation import Terms
from vk.kube.permissions import rights_in
from vk.kube.resources import CLAIMS
from vk.peering import config
from vk.peering.layout import PeeringSide
from vk.peering.rights import provider_rules, storage_classes
from vk.reflect.volumes.objects import backing_of, remote_class


def test_the_provider_grants_claims_only_with_the_flag():
    off, on = (rights_of(render(*ROLES, side="provider", volumes=each)) for each in (False, True))
    assert {right for _, right in on - off} >= set(rights_in(provider_rules("volumes")))
    assert not any(right.resource == "persistentvolumeclaims" for _, right in off)


def test_a_remote_class_needs_volumes():
    with pytest.raises(VkError, match="without --volumes"):
        config.Options(remote_storage_class=("fast",))
    assert "without volumes: true" in template(remote={"storageClass": "fast"}).stderr
    with pytest.raises(VkError, match="not the name of a StorageClass"):
        config.from_values({"remote": {"storageClass": "No Such"}})


@pytest.mark.parametrize("major", [3, 4])
@pytest.mark.parametrize(
    ("value", "behind"),
    [
        ("", {"edge": ""}),
        ("fast", {"edge": "fast"}),
        (["slow", "fast", "fast"], {"edge": "slow", "edge-fast": "fast"}),
        (["", "1", "a.b"], {"edge": "", "edge-1": "1", "edge-a.b": "a.b"}),
    ],
)
def test_each_further_remote_class_gets_a_class_from_helm_and_vk_run_alike(value, behind, major):
    remote = {"storageClass": value}
    given = config.Options(volumes=True, **config.from_values({"remote": remote}))
    classes = given.remote_storage_class
    rendered = render("StorageClass", volumes=True, remote=remote, major=major)
    for made in (rendered, storage_classes("edge", classes)):
        assert {each["metadata"]["name"]: remote_class(each, classes) for each in made} == behind
        assert {each["provisioner"] for each in made} == {"edge.vk"}
        # Parameters cannot change, and the last release made this class with none.
        assert not next(c for c in made if c["metadata"]["name"] == "edge").get("parameters")


@pytest.mark.parametrize(
    ("value", "problem"),
    [(["a", ""], "only the first"), (["a", "b" * 250], "too long"), (7, "a list of texts")],
)
def test_a_list_of_classes_that_cannot_work_is_refused(value, problem):
    with pytest.raises(VkError, match=problem):
        config.from_values({"remote": {"storageClass": value}})


def test_with_reuse_values_the_flag_replaces_the_classes_and_turning_volumes_off_drops_them():
    def classes(**given):
        flags = changes.Flags(name="edge", reuse=True, given=given)
        old = {"volumes": True, "remote": {"storageClass": "slow"}}
        return changes.choose_values(flags, {}, old)[1].remote_storage_class

    assert classes() == ("slow",)
    assert classes(remote_storage_class=("fast",)) == ("fast",)
    assert classes(volumes=False) == ()


def test_a_guest_is_told_of_a_class_that_its_terms_do_not_allow():
    terms = {
        "enabled": True,
        "allow": {"storageClasses": ["fast"]},
        "provider": {"defaultStorageClasses": ["standard"]},
    }
    published = render("ConfigMap", side="provider", volumes=True, invitation=terms)
    (text,) = (each["data"]["terms"] for each in published if "terms" in each["data"])
    offered = msgspec.json.decode(text, type=Terms)

    def check(terms, *classes):
        guest.check(terms, {}, config.Options(volumes=True, remote_storage_class=classes))

    check(offered, "", "standard", "fast")
    with pytest.raises(VkError, match=r"allows standard.*fast.*--allow storage-class=gold"):
        check(offered, "fast", "gold")
    check(Terms({}, network=False, volumes=True), "gold")  # An earlier provider publishes none.


def test_no_sweep_takes_a_claim_for_its_own_not_even_the_first_releases():
    """That release deletes a namespace unless it holds something without both these labels."""
    _, _, theirs = bound()
    assert not PEERING.owns(theirs)
    assert CLAIMS not in sweep.NAMESPACED
    assert not theirs["metadata"].get("ownerReferences")


def data(*triples):
    volumes = [(volume, backing_of(volume, "edge")) for _, volume, _ in triples if volume]
    return volume_data.Data(volumes, [theirs for _, _, theirs in triples if theirs])


def test_delete_volumes_spares_what_is_retained_shared_or_not_found():
    plain, orphan = bound("plain"), (None, None, bound("orphan")[2])
    retained, offered = bound("retained", policy="Retain"), bound("offered")
    offered[2]["metadata"]["labels"]["vk/shared"] = "true"
    elsewhere, dataset = (*bound("elsewhere")[:2], None), (*bound("set", shared="x")[:2], None)
    doomed = data(plain, orphan, retained, offered, elsewhere, dataset).deletable()
    assert doomed.claims == [plain[2], orphan[2]]
    assert [volume for volume, _ in doomed.volumes] == [plain[1], dataset[1]]


def test_another_consumers_claim_is_not_this_peerings():
    theirs = bound()[2]
    assert volume_data._was_made_for(theirs, PeeringSide(None, "edge", "consumer-1"))
    assert not volume_data._was_made_for(theirs, PeeringSide(None, "edge", "consumer-2"))
    assert not volume_data._was_made_for(theirs, PeeringSide(None, "cloud", "consumer-1"))


def test_every_kept_claim_is_listed_however_many_there_are():
    triples = [bound(f"data-{number}") for number in range(30)]
    (note,) = volume_data.kept_notes(
        data(*triples), volume_data.after_unpeer("edge", deleted=False)
    )
    assert all(theirs["metadata"]["name"] in note for _, _, theirs in triples)
    assert "--delete-volumes" in note
