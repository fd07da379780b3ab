"""A deleted copy's exit status of 0 counts only if something shows that its work ended first."""

import pytest

from tests.pods.support import LATER, NOW, copy_of, pod
from vk.pods.outcome import events_show_interruption, was_interrupted

ONCE = pod(restartPolicy="Never")


def deleted(ended=NOW, grace=0, generation=None, observed=None):
    meta = {"deletionTimestamp": LATER, "deletionGracePeriodSeconds": grace}
    state = {"terminated": {"exitCode": 0, "finishedAt": ended}}
    status = {"phase": "Succeeded", "containerStatuses": [{"name": "main", "state": state}]}
    if generation:
        meta["generation"] = generation
    return copy_of(ONCE, meta, status | ({"observedGeneration": observed} if observed else {}))


@pytest.mark.parametrize(
    ("copy", "interrupted"),
    [
        (deleted(), None),
        (deleted(grace=30), True),
        (deleted(ended="2031"), True),
        (deleted(generation=3), None),
        (deleted(generation=3, observed=3), None),
        (deleted(generation=3, observed=2), False),
        (deleted(generation=3, observed=2, grace=30), True),
    ],
)
def test_what_the_copy_itself_shows(copy, interrupted):
    assert was_interrupted(ONCE, copy) is interrupted


def test_pod_that_restarts_has_no_finished_work():
    assert was_interrupted(pod(), deleted(generation=3, observed=2))


def event(reason, container="spec.containers{main}", message=None):
    message = message or ("Stopping container main" if reason == "Killing" else "")
    return {"reason": reason, "message": message, "involvedObject": {"fieldPath": container}}


@pytest.mark.parametrize(
    ("events", "interrupted"),
    [
        ([], None),
        ([{"reason": "TaintManagerEviction", "involvedObject": {}}], None),
        ([event("Started")], False),
        ([event("Started"), event("Killing")], True),
        ([event("Killing")], True),
        ([event("Started"), event("Killing", message="Container main failed liveness")], False),
        ([event("Started"), event("Killing", "spec.initContainers{sidecar}")], False),
    ],
)
def test_missing_events_prove_nothing(events, interrupted):
    assert events_show_interruption(events) is interrupted
