"""The rules by which labelled namespaces get their counterparts."""

import json

import pytest
from msgspec.structs import replace

from tests.install.rendering import render, template
from vk.agent.counterparts import assign
from vk.copies import labelled
from vk.install import guest_quota
from vk.node.labelled import state_of
from vk.peering import dynamic
from vk.peering.config import Options
from vk.peering.dynamic import Counterpart, Listing, State
from vk.peering.live import LiveOptions
from vk.peering.names import MAX_NAME, Peering, check_label

PEERING = Peering("edge", "0123abcd", {})


def entry(local, state=State.LABELLED, uid="1", **fields):
    return Counterpart(dynamic.counterpart_name(PEERING, local, uid), local, uid, state, **fields)


def by_name(*entries):
    return {each.name: each for each in entries}


def namespace(name="ci", uid="1", mode="always", **metadata):
    labels = {"offload.vk/edge": mode} if mode is not None else {}
    return {"metadata": {"name": name, "uid": uid, "labels": labels, **metadata}}


@pytest.mark.parametrize("name", ["edge", "e" * MAX_NAME])
def test_long_names_map_to_different_valid_ones_with_the_same_beginning(name):
    peering = Peering(name, "0123abcd", {})
    for start in ("a" * 62, "a-" * 31, "ab-" * 20):
        one, other = (dynamic.counterpart_name(peering, start + end, "1") for end in "xy")
        assert one != other and one.startswith(start[:10]) and check_label(one, "namespace")
        assert dynamic.is_counterpart_name(name, one) and not dynamic.is_counterpart_name("b", one)


def test_a_namespace_that_is_made_again_gets_another_counterpart_and_its_pods_wait_for_that():
    old = entry("ci")
    mapped = Peering("edge", "0123abcd", {"ci": old.name})
    assert labelled.judge(namespace(), mapped) is None
    assert labelled.judge(namespace(uid="2"), mapped).reason == labelled.WAITING
    for closed in (namespace(mode=None), namespace(mode="yes")):
        assert labelled.judge(closed, mapped).reason == "NamespaceNotOffloaded"


@pytest.mark.parametrize("name", ["kube-system", "kube", "openshift-dns", "vk-other", "home"])
def test_no_label_offloads_a_namespace_of_the_system_or_of_vk(name):
    assert dynamic.refusal(namespace(name), "edge", ["home"])
    assert not dynamic.refusal(namespace("kubeflow"), "edge", ["home"])


def test_the_other_cluster_cannot_choose_a_counterparts_name():
    named, good = entry("named"), entry("ci")
    listed = [replace(good, name="default"), replace(good, uid="2"), entry("kube-x"), named, good]
    assert dynamic.genuine(Peering("edge", "0123abcd", {"x": named.name}), listed) == by_name(good)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"limit": -1}', json.dumps({"counterparts": [{"name": "a/b"}]}), "[" * 9999]
)
def test_a_damaged_list_is_no_list(text):
    assert dynamic.read({"data": {"listing": text}}) is None


def test_the_longest_list_fits_a_config_map():
    longest = entry("a" * 63, State.VOLUMES_LEFT, "1" * 36, ready=True, note="n" * dynamic.MAX_NOTE)
    waiting = replace(longest, note="all 1000 places of --dynamic-namespaces are taken")
    listing = Listing(1000, (longest, waiting) * (dynamic.MAX_LISTED // 2))
    stored = dynamic.config_map({}, listing)
    assert len(stored["data"]["listing"]) < 1 << 20 and dynamic.read(stored) == listing


def test_places_go_in_the_order_of_asking_and_are_not_taken_away():
    held, first, second = entry("held", ready=True), entry("b", ready=True), entry("a")
    asked = by_name(entry("gone", State.DELETED), first, second)
    assert assign(by_name(held), asked, 2) == by_name(held, replace(first, ready=False))
    assert assign(by_name(held), {}, 0) == by_name(held)
    released = replace(held, state=State.DELETED)
    assert assign(by_name(held), by_name(released, first), 1) == by_name(released)


@pytest.mark.parametrize(
    ("found", "pods", "volumes", "state"),
    [
        (namespace(mode=None), True, False, State.DRAINING),
        (namespace(mode=None), False, True, State.DRAINING),
        (namespace(mode=None), False, False, State.UNLABELLED),
        (namespace(deletionTimestamp="now"), True, False, State.DRAINING),
        (namespace(deletionTimestamp="now"), False, False, State.DELETED),
        (namespace(uid="2"), False, True, State.VOLUMES_LEFT),
        (None, False, False, State.DELETED),
    ],
)
def test_a_counterpart_is_released_only_after_its_pods_and_volumes(found, pods, volumes, state):
    assert state_of(found, "1", has_pods=pods, has_volumes=volumes) is state


def test_only_ready_counterparts_are_mapped_and_only_with_the_flag():
    ready = entry("ci", ready=True)
    others = entry("new"), entry("old", State.DELETED, ready=True), entry("shop", ready=True)
    live, listing = LiveOptions(Options(), {}), Listing(5, (ready, *others))
    live.update(Options(dynamic_namespaces=5), {"shop": "store"}, "", listing)
    assert live.namespaces == {"ci": ready.name, "shop": "store"}
    live.update(Options(), {"shop": "store"}, "", listing)
    assert live.namespaces == {"shop": "store"}


def test_the_total_of_a_guests_namespaces_says_what_has_no_limit():
    total = guest_quota.total({"cpu": "1500m", "count/pods": "5"}, 4)
    assert total.startswith("cpu=6, count/pods=20, ") and "requests.storage=2000Gi" in total
    assert total.endswith("any amount of memory") and "amount of cpu" not in total


@pytest.mark.parametrize("side", ["consumer", "provider"])
def test_the_rights_come_only_with_the_flag_which_can_take_the_place_of_offload(side):
    given = {"side": side, "remoteServer": "https://provider"}
    assert "counterparts" not in str(render("Role", "ClusterRole", **given))
    assert "counterparts" in str(render("Role", dynamicNamespaces=1, offload=[], **given))
    assert "Set offload or dynamicNamespaces" in template(offload=[], **given).stderr


def test_the_charts_policies_reserve_the_same_names():
    names = "|".join(each.rstrip("-") for each in dynamic.RESERVED_PREFIXES)
    for kind in ("ValidatingAdmissionPolicy", "MutatingWebhookConfiguration"):
        assert f"^({names})(-|$)" in str(render(kind, dynamicNamespaces=1))
