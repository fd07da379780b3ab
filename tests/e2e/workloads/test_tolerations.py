"""Pods that can run only on the node stay bound through an outage, by a right that does no more."""

import pytest

from tests.e2e.peering.support import acting_as
from tests.e2e.workloads.support import Side
from tests.lab import Peering, holds, unique, wait_for
from tests.lab.api import ApiError
from vk.pods.tolerations import USUAL_DEFAULTS

FOREVER, DEFAULT = [None, None], [300, 300]


@pytest.fixture(scope="module")
def later():
    """An offloaded namespace that does not exist when the peering is made."""
    return unique("later")


@pytest.fixture(scope="module")
def peering(lab, later):
    with Peering(lab, f"--offload={later}") as shared:
        yield shared
    lab.consumer.delete("namespace", later)


def limits(side, name):
    tolerations = side.get(name)["spec"]["tolerations"]
    return [t.get("tolerationSeconds") for t in tolerations if t.get("effect") == "NoExecute"]


def test_only_pinned_pods_lose_their_limit_and_never_one_of_their_own(peering, virtual):
    plain = Side(virtual.api, virtual.namespace)
    allowed = [{"key": "vk/virtual-node", "value": peering.name}]
    here = [{"key": "kubernetes.io/hostname", "operator": "In", "values": [peering.name]}]
    preferred = [{"weight": 100, "preference": {"matchExpressions": here}}]
    plain.start(
        "free",
        tolerations=allowed,
        affinity={"nodeAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred}},
    )
    virtual.start("own-300", tolerations=USUAL_DEFAULTS)
    virtual.start("own-60", tolerations=[USUAL_DEFAULTS[0] | {"tolerationSeconds": 60}])
    virtual.start("by-class")
    plain.start("by-name", nodeName=peering.name)
    plain.start("by-label", tolerations=allowed, nodeSelector={"vk/peering": peering.name})
    wanted = dict.fromkeys(("by-class", "by-name", "by-label"), FOREVER)
    wanted |= {"own-60": [60, None], "own-300": DEFAULT, "free": DEFAULT}
    for name in wanted:
        assert virtual.ready(name)["spec"]["nodeName"] == peering.name

    def as_wanted():
        assert {name: limits(virtual, name) for name in wanted} == wanted
        return True

    wait_for(as_wanted)
    holds(as_wanted, 1)


def test_namespace_that_is_made_later_gets_its_grant_with_no_command(peering, consumer, later):
    side = Side(consumer, consumer.create_namespace(later), peering.name)
    side.start("late")
    wait_for(lambda: limits(side, "late") == FOREVER)
    assert not [each for each in consumer.events("late", later) if "AutonomyRefused" in each]


def test_the_right_covers_only_tolerations_and_only_the_nodes_own_pods(peering, virtual, real):
    virtual.start("ours", metadata={"labels": {"a": "b"}})
    Side(virtual.api, virtual.namespace).start("theirs")
    real.start("elsewhere", nodeName=peering.name)
    wait_for(lambda: limits(virtual, "ours") == FOREVER)
    virtual.ready("theirs")

    pair = virtual.api.client_ca.issue(f"vk:autonomy:{peering.name}")
    api = acting_as(virtual.api, pem=pair.cert.read_bytes() + pair.key.read_bytes())

    def patch(side, name, op, path, value=None):
        steps = [{"op": op, "path": path, "value": value}]
        try:
            api.patch("pod", name, steps, side.namespace, type="json")
        except ApiError as error:
            return str(error)
        return None

    more = "add", "/spec/tolerations/-", {"key": "more", "operator": "Exists"}
    assert patch(virtual, "ours", *more) is None
    assert "only pods on the node" in patch(virtual, "theirs", *more)
    assert "cannot patch" in patch(real, "elsewhere", *more)
    for change in (
        ("replace", "/spec/containers/0/image", "other:1"),
        ("add", "/spec/activeDeadlineSeconds", 1),
    ):
        assert "only the tolerations" in patch(virtual, "ours", *change)
    owner = {"apiVersion": "v1", "kind": "Pod", "name": "gone", "uid": "gone"}
    for change in (
        ("add", "/metadata/labels/c", "d"),
        ("remove", "/metadata/labels"),
        ("add", "/metadata/annotations", {"a": "b"}),
        ("add", "/metadata/finalizers", ["example.com/keep"]),
        ("add", "/metadata/ownerReferences", [owner]),
    ):
        assert "a pod's metadata" in patch(virtual, "ours", *change)
