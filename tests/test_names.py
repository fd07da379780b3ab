import pytest

from vk.errors import VkError
from vk.kube.resources import PODS
from vk.peering import names


def test_namespaces_map_to_a_suffixed_name_or_the_one_given():
    mapped = names.parse_offload("edge", ["default", "ci=builds", "default"])
    assert mapped == {"default": "default-edge", "ci": "builds"}


@pytest.mark.parametrize(
    ("items", "says"),
    [
        (["Default"], "not a valid namespace"),
        (["a="], "not a valid provider namespace"),
        (["a\n"], "not a valid namespace"),
        (["a=b", "a=c"], "both b and c"),
        (["a=c", "b=c"], "two namespaces to c"),
        (["a" * 60], "=REMOTE"),
    ],
)
def test_a_bad_mapping_is_refused(items, says):
    with pytest.raises(VkError, match=says):
        names.parse_offload("edge", items)


def test_a_peering_owns_only_what_carries_both_its_labels():
    peering = names.Peering("edge", "uid-1", {})
    labels = {"vk/peering": "edge", "vk/consumer": "uid-1"}
    assert peering.owns({"metadata": {"labels": labels | {"app": "x"}}})
    assert not peering.owns({"metadata": {"labels": labels | {"vk/consumer": "uid-2"}}})
    assert not peering.owns({"metadata": {}})


def test_a_name_cannot_leave_its_place_in_a_path():
    assert PODS.at("a", "../b?c", "log") == "/api/v1/namespaces/a/pods/..%2Fb%3Fc/log"
    with pytest.raises(VkError):
        PODS.at("a", "..")
