"""What the provider is shown of a pod that may overflow, and what its answers mean."""

import pytest

from tests.lab import pod
from vk.kube.errors import ApiError
from vk.peering.names import Peering
from vk.webhook import trials

ONE = Peering("edge", "consumer-1", {"a": "a-edge"})
TWO = Peering("edge", "consumer-1", {"a": "a-edge", "b": "b-edge"})


def error(status, message):
    return ApiError("provider", status, message.encode())


def quota(requested):
    return error(403, f"exceeded quota: guest, requested: {requested}, used: a=1, limited: a=1")


def test_the_provider_sees_no_command_and_no_value_of_a_variable():
    main = {"args": ["hidden"], "env": [{"name": "PASSWORD", "value": "hidden"}]}
    made = pod("p", "hidden", container=main, initContainers=[{"name": "first", **main}])
    assert "hidden" not in str(trials.stand_in(made, "a"))
    assert made["spec"]["containers"][0]["args"] == ["hidden"]


def test_pods_of_one_template_share_a_verdict_and_no_others_do():
    def key(name, namespace="a", **fields):
        made = pod(name, volumes=[{"name": f"kube-api-access-{name}"}], **fields)
        return trials._digest(trials.stand_in(made, namespace))

    assert key("abcde") == key("fghij")
    others = (key("abcde", "b"), key("abcde", hostPID=True), key("abcde", metadata={"labels": {}}))
    assert key("abcde") not in others


@pytest.mark.parametrize(
    "answer",
    [
        error(404, 'namespaces "a-edge" not found'),
        error(403, 'User "vk" cannot create resource "pods"'),
        error(403, "error looking up service account a-edge/default"),
        error(403, "unable to create new content in namespace a because it is being terminated"),
        error(403, "status unknown for quota: guest, resources: pods"),
        error(500, "failed calling webhook"),
        error(429, "slow down"),
        error(401, "Unauthorized"),
    ],
)
def test_a_provider_that_is_not_ready_has_not_refused_the_pod(answer):
    with pytest.raises(trials.NotReady):
        trials.refusal_in(answer, ONE)


@pytest.mark.parametrize(
    ("answer", "peering", "is_refused"),
    [
        (error(403, 'violates PodSecurity "baseline:latest"'), ONE, True),
        (error(422, "ValidatingAdmissionPolicy denied request"), ONE, True),
        (error(403, "failed quota: guest: must specify limits.cpu"), ONE, True),
        (quota("limits.cpu=1,pods=1"), ONE, True),
        (quota("pods=1,requests.cpu=1"), TWO, True),
        (quota("pods=1,requests.cpu=1"), ONE, False),
    ],
)
def test_any_refusal_counts_but_a_full_quota_that_the_node_shows(answer, peering, is_refused):
    assert (answer.message in (trials.refusal_in(answer, peering) or "")) is is_refused
