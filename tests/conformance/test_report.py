"""How results become a score, and what counts as proof of where a pod ran."""

import pytest

from tests.conformance import expected
from tests.conformance.evidence import Evidence
from tests.conformance.score import Score
from tests.conformance.specs import Spec
from tests.lab.options import LabError
from vk.copies import marks

CREATED, BEGAN = "2030-01-01T00:00:00Z", 1893456000.5
SPEC = Spec("spec", "passed", BEGAN, BEGAN + 10, ("spec-1",))


def pod(node, *containers, created=CREATED):
    meta = {"namespace": "spec-1", "name": "a", "uid": "u1", "creationTimestamp": created}
    return {
        "metadata": meta | {"annotations": {marks.UID: "u1"}},
        "spec": {"nodeName": node},
        "status": {"containerStatuses": [{"containerID": each} for each in containers]},
    }


def misplaced(original, copy=None):
    seen = Evidence()
    seen.note_pod(original)
    if copy:
        seen.note_copy(copy)
    return list(seen.misplaced(SPEC, "edge", offloaded=True))


def test_a_pod_ran_in_the_provider_if_its_copy_had_its_containers():
    assert misplaced(pod("edge", "c1"), pod("provider-node", "c1", "injected")) == []
    assert misplaced(pod("edge")) == []
    assert misplaced(pod("real", "c1")) == ["the pod a ran on real"]
    for copy in (None, pod("provider-node", "c2")):
        assert "its copy never had" in misplaced(pod("edge", "c1"), copy)[0]


def test_a_pod_of_the_namespaces_next_spec_is_not_this_ones():
    assert misplaced(pod("real", "c1", created="2030-01-01T00:01:00Z")) == []


@pytest.mark.parametrize(
    ("state", "facts", "passed", "unexpected"),
    [
        ("passed", {}, 1, False),
        ("passed", {"has_pods": False}, 0, False),
        ("passed", {"cause": "listed"}, 1, True),
        ("passed", {"misplaced": ["elsewhere"]}, 0, True),
        ("failed", {}, 0, True),
        ("skipped", {}, 0, True),
        ("failed", {"cause": "listed"}, 0, False),
        ("skipped", {"cause": "listed"}, 0, False),
        ("failed", {"cause": "listed", "misplaced": ["elsewhere"]}, 0, True),
    ],
)
def test_any_result_but_the_listed_one_is_unexpected(state, facts, passed, unexpected):
    score = Score()
    score.add(Spec("spec", state), **facts)
    assert (score.passed.total(), bool(score.unexpected)) == (passed, unexpected)


def test_a_listed_spec_that_the_suite_lacks_is_an_error():
    with pytest.raises(LabError, match="lists a spec that the suite lacks"):
        expected.failures("routed", [])
