"""What --place adds to a pod, and which pods the API server sends to it."""

import copy

import pytest

from tests.install.rendering import render, template
from tests.lab import pod
from vk.node.objects import runtime_class
from vk.peering.placement import Place
from vk.webhook import rules

TOLERATIONS = runtime_class("edge")["scheduling"]["tolerations"]
REQUIRED = "requiredDuringSchedulingIgnoredDuringExecution"
PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"


def patch_for(made, place):
    if place is Place.ALWAYS:
        return rules.always(made, "edge", volumes=True)
    return rules.overflow(made, "edge") if rules.may_overflow(made) else []


def patched(made, patch):
    made = copy.deepcopy(made)
    for each in patch:
        *parents, key = each["path"].split("/")[1:]
        holder = made
        for parent in parents:
            holder = holder[int(parent) if parent.isdecimal() else parent]
        holder[key] = each["value"]
    return made


def placed(place, **fields):
    made = pod("p", **fields)
    return patched(made, patch_for(made, place))["spec"]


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
    assert patch_for({"metadata": {}, "spec": spec}, place) == []


def test_always_selects_the_node_and_overflow_only_prefers_the_others():
    assert placed(Place.ALWAYS)["nodeSelector"] == {"vk/virtual-node": "edge"}
    spec = placed(Place.OVERFLOW)
    (term,) = spec["affinity"]["nodeAffinity"][PREFERRED]
    assert term["preference"]["matchExpressions"][0]["operator"] == "DoesNotExist"
    assert "nodeSelector" not in spec


@pytest.mark.parametrize("place", [Place.ALWAYS, Place.OVERFLOW])
def test_a_pod_that_asks_for_another_virtual_node_is_left_alone(place):
    assert patch_for(pod("p", nodeSelector={"vk/virtual-node": "other"}), place) == []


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


@pytest.mark.parametrize(
    ("owner", "policy", "may_return"),
    [("ReplicaSet", "Always", True), ("Job", "OnFailure", False), (None, "Always", False)],
)
def test_only_a_pod_that_is_replaced_and_repeats_no_work_may_return(owner, policy, may_return):
    owners = [{"kind": owner, "controller": True}] if owner else []
    meta = {"ownerReferences": owners, "labels": {"app": "web"}}
    made = pod("p", restartPolicy=policy, metadata=meta)
    labels = patched(made, rules.overflow(made, "edge"))["metadata"]["labels"]
    assert labels == {"app": "web"} | ({"vk/may-return": "true"} if may_return else {})


def test_a_refused_pod_is_told_why_and_its_spec_stays_as_it_is():
    made = pod("p", metadata={"annotations": {"a": "b"}})
    kept = patched(made, rules.keep_off(made, "edge", "No."))
    assert kept["metadata"]["annotations"] == {"a": "b", "vk/not-overflowing": "No."}
    assert kept["spec"] == made["spec"]


@pytest.mark.parametrize("tolerations", [TOLERATIONS, [{"operator": "Exists"}]])
def test_a_refused_pod_that_tolerates_the_node_is_kept_off_in_each_of_its_terms(tolerations):
    def terms_of(**fields):
        made = pod("p", tolerations=tolerations, **fields)
        kept = patched(made, rules.keep_off(made, "edge", "No."))
        assert rules.keep_off(kept, "edge", "No.") == []
        return kept["spec"]["affinity"]["nodeAffinity"][REQUIRED]["nodeSelectorTerms"]

    elsewhere = {"key": "vk/virtual-node", "operator": "NotIn", "values": ["edge"]}
    zone = {"key": "zone", "operator": "Exists"}
    own = [{"matchExpressions": [zone]}, {"matchFields": [zone]}]
    assert terms_of() == [{"matchExpressions": [elsewhere]}]
    assert terms_of(affinity={"nodeAffinity": {REQUIRED: {"nodeSelectorTerms": own}}}) == [
        {"matchExpressions": [zone, elsewhere]},
        {"matchFields": [zone], "matchExpressions": [elsewhere]},
    ]


def test_a_pod_is_tried_again_whatever_a_later_webhook_has_added():
    made = pod("p")
    made = patched(made, rules.overflow(made, "edge"))
    made["spec"]["hostNetwork"] = True
    assert rules.may_overflow(made)


@pytest.mark.parametrize(
    ("own", "wanted"),
    [
        ({}, "edge"),
        ({"storageClassName": "local"}, "local"),
        ({"storageClassName": ""}, ""),
        ({"dataSource": {"name": "snapshot"}}, None),
    ],
)
def test_under_always_an_ephemeral_volume_that_chose_no_storage_gets_the_class(own, wanted):
    ephemeral = {"name": "v", "ephemeral": {"volumeClaimTemplate": {"spec": own}}}
    volumes = [{"name": "first", "emptyDir": {}}, ephemeral]
    for asks in ({}, {"vk/virtual-node": "edge"}):
        made = placed(Place.ALWAYS, volumes=volumes, nodeSelector=asks)["volumes"][1]["ephemeral"]
        assert made["volumeClaimTemplate"]["spec"].get("storageClassName") == wanted
    assert "storageClassName" not in str(
        rules.always(pod("p", volumes=volumes), "edge", volumes=False)
    )


@pytest.mark.parametrize(
    ("claim", "fields", "elsewhere"),
    [
        ("data-db-0", {}, False),
        ("data-db-12", {"metadata": {"labels": {"vk/place": "manual"}}}, True),
        ("data-db-0", {"nodeName": "real"}, True),
        ("data-db-0", {"nodeSelector": {"vk/virtual-node": "other"}}, True),
        ("data-db-0", {"nodeSelector": {"vk/virtual-node": "edge"}}, False),
        ("data-db-1-0", {"nodeName": "real"}, False),
    ],
)
def test_a_stateful_set_whose_pods_are_left_alone_keeps_its_claims(claim, fields, elsewhere):
    spec = {
        "template": pod("p", **fields),
        "volumeClaimTemplates": [{"metadata": {"name": "data"}}],
    }
    stateful_set, made = {"metadata": {"name": "db"}, "spec": spec}, {"metadata": {"name": claim}}
    assert rules.may_be_of_a_stateful_set(made)
    assert rules.is_for_pods_elsewhere(made, stateful_set, "edge") is elsewhere


@pytest.mark.parametrize("volumes", [False, True])
def test_the_webhook_sees_claims_only_under_always_and_with_volumes(volumes):
    given = {"offload": ["a", "b"], "place": {"a": "always", "b": "overflow"}, "volumes": volumes}
    (configuration,) = render("MutatingWebhookConfiguration", **given)
    seen = [
        (each["namespaceSelector"]["matchExpressions"][0]["values"], each["failurePolicy"])
        for each in configuration["webhooks"]
        if each["rules"][0]["resources"] == ["persistentvolumeclaims"]
    ]
    assert seen == [(["a"], "Fail")] * volumes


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
