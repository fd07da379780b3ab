"""Which copies the provider's scheduler is told to keep on one node."""

import pytest

from vk.reflect.volumes import affinity


def copy(*claims):
    volumes = [{"name": each, "persistentVolumeClaim": {"claimName": each}} for each in claims]
    return {"spec": {"volumes": [*volumes, {"name": "scratch", "emptyDir": {}}]}}


def test_the_term_selects_just_the_copies_that_mount_the_claim():
    long = "c" * 253
    ((term,),) = affinity.beside_users_of(long)["podAffinity"].values()
    wanted = term["labelSelector"]["matchLabels"].items()
    assert wanted <= affinity.labels(copy("other", long)).items()
    assert not wanted <= affinity.labels(copy("other")).items()
    assert all(len(key.partition("/")[2]) <= 63 for key, _ in wanted)


@pytest.mark.parametrize(
    ("modes", "expected"),
    [
        (["ReadWriteOnce"], True),
        (["ReadWriteOncePod"], False),
        (["ReadWriteOnce", "ReadOnlyMany"], False),
        (["ReadWriteMany"], False),
    ],
)
def test_only_a_claim_for_one_node_holds_its_pods_together(modes, expected):
    assert affinity.attaches_to_one_node({"spec": {"accessModes": modes}}) is expected


def test_a_pod_with_several_claims_follows_the_one_that_it_shares():
    assert affinity.most_shared(["own", "shared"], ["theirs", "shared"]) == "shared"
    assert affinity.most_shared(["b", "a"], []) == affinity.most_shared(["a", "b"], []) == "a"
