"""What --volumes installs, and what removing a peering does with its data."""

import pytest

from tests.install.rendering import render, template
from tests.install.test_rights import ROLES, rights_of
from tests.volumes.support import PEERING, bound
from vk.errors import VkError
from vk.install import sweep, volume_data
from vk.kube.permissions import rights_in
from vk.kube.resources import CLAIMS
from vk.peering import config
from vk.peering.layout import PeeringSide
from vk.peering.rights import provider_rules
from vk.reflect.volumes.objects import backing_of


def test_the_provider_grants_claims_only_with_the_flag():
    off, on = (rights_of(render(*ROLES, side="provider", volumes=each)) for each in (False, True))
    assert {right for _, right in on - off} >= set(rights_in(provider_rules("volumes")))
    assert not any(right.resource == "persistentvolumeclaims" for _, right in off)


def test_a_remote_class_needs_volumes():
    with pytest.raises(VkError, match="without --volumes"):
        config.Options(remote_storage_class="fast")
    assert "without volumes: true" in template(remote={"storageClass": "fast"}).stderr
    with pytest.raises(VkError, match="not the name of a StorageClass"):
        config.from_values({"remote": {"storageClass": "No Such"}})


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
