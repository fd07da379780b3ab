"""Which pods stay bound through an outage, and whose time limits are kept."""

import pytest

from tests.pods.support import mounting, pod
from vk.copies.view import trim_pod
from vk.node.objects import runtime_class
from vk.pods.tolerations import (
    USUAL_DEFAULTS,
    is_pinned,
    stays_bound,
    without_default_limits,
    without_time_limits,
)
from vk.webhook import rules

NOT_READY, UNREACHABLE = USUAL_DEFAULTS
OTHER = {"key": "other", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}


def term(key, operator="In", *values, field="matchExpressions"):
    return {field: [{"key": key, "operator": operator, "values": list(values)}]}


def requiring(*terms):
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    return pod(affinity={"nodeAffinity": required})


def placed(added):
    return pod(**{each["path"].removeprefix("/spec/"): each["value"] for each in added})


HERE = term("vk/virtual-node", "In", "edge")
CLAIM = {"name": "data", "persistentVolumeClaim": {"claimName": "data"}}
PINNED = {
    "runtime class": pod(**runtime_class("edge")["scheduling"]),
    "always": placed(rules.always(pod(), "edge", volumes=False)),
    "host name": pod(nodeSelector={"kubernetes.io/hostname": "edge"}),
    "any virtual node": pod(nodeSelector={"type": "virtual-kubelet"}),
    "--node-label": pod(nodeSelector={"example.com/gpu": "a100"}),
    "affinity": requiring(HERE),
    "node's name": requiring(term("metadata.name", "In", "edge", field="matchFields")),
    "every term": requiring(HERE, term("vk/peering", "Exists"), {}),
    "claim": mounting(CLAIM),
    "ephemeral claim": mounting({"name": "data", "ephemeral": {}}),
}
FREE = {
    "plain": pod(),
    "overflow": placed(rules.overflow(pod(), "edge")),
    "OS": pod(nodeSelector={"kubernetes.io/os": "linux"}),
    "zone": pod(nodeSelector={"topology.kubernetes.io/zone": "a"}),
    "two nodes": requiring(term("vk/virtual-node", "In", "edge", "cloud")),
    "one term of two": requiring(HERE, term("disk", "In", "ssd")),
    "any host": requiring(term("kubernetes.io/hostname", "Exists")),
    "not another": requiring(term("vk/virtual-node", "NotIn", "cloud")),
    "scratch": mounting({"name": "data", "emptyDir": {}}),
}


@pytest.mark.parametrize("case", PINNED | FREE)
def test_pod_is_pinned_only_if_no_other_node_could_take_it(case):
    labels = ["example.com/gpu", "topology.kubernetes.io/zone"]
    assert is_pinned((PINNED | FREE)[case]["spec"], "edge", labels) is (case in PINNED)


def after(seconds, toleration):
    return toleration | {"tolerationSeconds": seconds}


@pytest.mark.parametrize(
    ("present", "author", "limits"),
    [
        ([NOT_READY, UNREACHABLE], False, [None, None]),
        ([], False, [None, None]),
        ([OTHER, NOT_READY, UNREACHABLE], True, [5, None, None]),
        ([NOT_READY, UNREACHABLE], True, [300, 300]),
        ([after(60, UNREACHABLE), NOT_READY], True, [60, None]),
        ([after(0, NOT_READY), after(900, UNREACHABLE)], True, [0, 900]),
        ([{"operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 300}], True, [300]),
    ],
)
def test_only_the_limits_that_admission_gave_are_lifted(present, author, limits):
    result = without_default_limits(present, USUAL_DEFAULTS, authored=author)
    assert [each.get("tolerationSeconds") for each in result] == limits
    if result != present:  # vk's patch makes the list vk's, and the answer must not change then.
        assert without_default_limits(result, USUAL_DEFAULTS, authored=False) == result


def test_the_default_is_the_clusters_own():
    defaults = [after(30, each) for each in USUAL_DEFAULTS]
    result = without_default_limits([OTHER, NOT_READY, defaults[1]], defaults, authored=True)
    assert [each.get("tolerationSeconds") for each in result] == [5, 300, None]


def test_only_the_creators_fields_count_as_authored():
    def entry(*fields):
        return {"fieldsV1": {"f:spec": {f"f:{field}": {} for field in fields}}}

    def authored(*entries):
        return trim_pod(pod({"managedFields": list(entries)}))["authored"]

    assert authored(entry("containers"), entry("tolerations"), {}) == []
    assert authored(entry("containers", "tolerations", "nodeName")) == ["tolerations", "nodeName"]


def test_autonomy_lifts_time_limits_on_outages_only():
    result = without_time_limits([OTHER, after(5, NOT_READY)])
    assert [(t["key"].rpartition("/")[2], t.get("tolerationSeconds")) for t in result] == [
        ("other", 5),
        ("not-ready", None),
        ("unreachable", None),
    ]
    assert stays_bound(pod(tolerations=result))
    assert not stays_bound(pod(tolerations=USUAL_DEFAULTS))
