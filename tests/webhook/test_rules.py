"""What --place adds to a pod, and which pods the API server sends to it."""

import pytest

from tests.install.rendering import render, template
from tests.lab import pod
from vk.node.objects import runtime_class
from vk.peering.placement import Place
from vk.webhook import rules

TOLERATIONS = runtime_class("edge")["scheduling"]["tolerations"]
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def placed(place, **fields):
    spec = pod("p", **fields)["spec"]
    patch = rules.patch(spec, "edge", place)
    return spec | {each["path"].removeprefix("/spec/"): each["value"] for each in patch}


@pytest.mark.parametrize("place", [Place.ALWAYS, Place.OVERFLOW])
def test_a_pod_keeps_all_that_it_asked_for_and_a_second_pass_adds_nothing(place):
    term = {"matchExpressions": [{"key": "zone", "operator": "In", "values": ["a"]}]}
    own = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
    liked, toleration = {"weight": 5, "preference": term}, {"key": "gpu", "operator": "Exists"}
    affinity = {"nodeAffinity": own | {PREFERRED: [liked]}, "podAntiAffinity": {PREFERRED: []}}
    spec = placed(place, affinity=affinity, nodeSelector={"disk": "ssd"}, tolerations=[toleration])
    assert spec["tolerations"] == [toleration, *TOLERATIONS]
    assert spec["nodeSelector"]["disk"] == "ssd"
    assert own.items() <= spec["affinity"]["nodeAffinity"].items()
    assert spec["affinity"]["nodeAffinity"][PREFERRED][0] == liked
    assert spec["affinity"]["podAntiAffinity"] == affinity["podAntiAffinity"]
    assert rules.patch(spec, "edge", place) == []


def test_always_selects_the_node_and_overflow_only_prefers_the_others():
    assert placed(Place.ALWAYS)["nodeSelector"] == {"vk/virtual-node": "edge"}
    spec = placed(Place.OVERFLOW)
    (term,) = spec["affinity"]["nodeAffinity"][PREFERRED]
    assert term["preference"]["matchExpressions"][0]["operator"] == "DoesNotExist"
    assert "nodeSelector" not in spec


@pytest.mark.parametrize("place", [Place.ALWAYS, Place.OVERFLOW])
def test_a_pod_that_asks_for_another_virtual_node_is_left_alone(place):
    spec = pod("p", nodeSelector={"vk/virtual-node": "other"})["spec"]
    assert rules.patch(spec, "edge", place) == []


@pytest.mark.parametrize(
    "fields",
    [
        {"hostNetwork": True},
        {"resourceClaims": [{"name": "gpu"}]},
        {"volumes": [{"name": "v", "hostPath": {"path": "/var/log"}}]},
        {"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "data"}}]},
        {"volumes": [{"name": "v", "csi": {"driver": "secrets"}}]},
    ],
)
def test_a_pod_that_could_be_held_there_does_not_overflow(fields):
    assert "tolerations" not in placed(Place.OVERFLOW, **fields)


def test_the_webhook_sees_only_its_namespaces_and_overflow_does_not_wait_for_it():
    given = {
        "offload": ["a", "b", "c", "d"],
        "place": {"a": "always", "b": "overflow", "c": "manual"},
    }
    (configuration,) = render("MutatingWebhookConfiguration", **given)
    seen = {
        each["clientConfig"]["service"]["path"]: (
            each["namespaceSelector"]["matchExpressions"][0]["values"],
            each["failurePolicy"],
        )
        for each in configuration["webhooks"]
    }
    assert seen == {"/always": (["a"], "Fail"), "/overflow": (["b"], "Ignore")}


def test_place_changes_no_pod_and_no_right_of_the_release():
    kinds = ("Deployment", "Role", "ClusterRole", "ValidatingAdmissionPolicy")
    assert render(*kinds, place={"ci": "always"}) == render(*kinds)
    assert not render("MutatingWebhookConfiguration")
    assert not render("MutatingWebhookConfiguration", side="provider", place={"ci": "always"})


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"place": {"other": "always"}}, "not offloaded"),
        ({"place": {"kube-system": "always"}, "offload": ["kube-system"]}, "cannot take"),
    ],
)
def test_the_chart_refuses_a_place_that_cannot_work(given, message):
    assert message in template(**given).stderr
