"""Which namespaces the agent serves, and at what Pod Security level."""

import pytest

from vk.agent import rules
from vk.agent.namespaces import condition_of
from vk.agent.rules import CHOSEN, ENFORCE, LEAST_LEVEL, MADE_FOR, STORED_LEVEL, Problem
from vk.peering.names import Peering
from vk.peering.terms import Terms

PEERING = Peering("edge", "id", {"ci": "ci"}, remote_namespace="home")
LOOSE, GUEST = Terms(), Terms(enabled=True)
SHARED = Terms(enabled=True, existing_namespaces=("ci",))
SAFE, MARKED = {ENFORCE: "baseline"}, {MADE_FOR: "edge/id"}


def namespace(labels, annotations=None, name="ci"):
    return {"metadata": {"name": name, "labels": labels, "annotations": annotations or {}}}


@pytest.mark.parametrize(
    ("found", "terms", "reason"),
    [
        (namespace(PEERING.labels), GUEST, None),
        (namespace({}), LOOSE, None),
        (namespace(SAFE), SHARED, None),
        (namespace({}, MARKED), GUEST, None),
        (namespace(PEERING.labels, name="home"), LOOSE, "HoldsKeys"),
        (namespace({"vk/peering": "edge"}), LOOSE, "OtherPeering"),
        (namespace(PEERING.labels | {"vk/consumer": "other"}, MARKED), LOOSE, "OtherPeering"),
        (namespace({}), SHARED, "UnsafeLevel"),
        (namespace({}, MARKED), SHARED, "UnsafeLevel"),
        (namespace({ENFORCE: "privileged"}), SHARED, "UnsafeLevel"),
        (namespace(SAFE), GUEST, "NotInTerms"),
        (namespace(SAFE, {MADE_FOR: "edge/other"}), GUEST, "NotInTerms"),
    ],
)
def test_a_namespace_is_served_only_if_it_is_the_peerings_or_fit_to_share(found, terms, reason):
    problem = rules.refusal(found, PEERING, terms)
    assert (problem and problem.reason) == reason


@pytest.mark.parametrize(
    ("level", "annotations", "chosen", "default", "wanted"),
    [
        (None, {}, None, "restricted", "restricted"),
        ("restricted", {LEAST_LEVEL: "baseline"}, None, "baseline", "restricted"),
        ("privileged", {LEAST_LEVEL: "baseline"}, None, "baseline", "baseline"),
        ("restricted", {LEAST_LEVEL: "restricted"}, "privileged", "restricted", "privileged"),
        # podSecurity is no longer given.
        ("privileged", {LEAST_LEVEL: CHOSEN}, None, "baseline", "baseline"),
        ("baseline", {LEAST_LEVEL: CHOSEN}, None, "restricted", "restricted"),
        ("restricted", {LEAST_LEVEL: CHOSEN}, None, "baseline", "restricted"),
        # A release without an agent made it.
        ("privileged", {STORED_LEVEL: "privileged"}, None, "baseline", "privileged"),
        ("privileged", {STORED_LEVEL: "privileged"}, "baseline", "baseline", "baseline"),
        (None, {LEAST_LEVEL: "privileged"}, None, "baseline", "baseline"),
    ],
)
def test_only_an_explicit_level_loosens_a_namespace(level, annotations, chosen, default, wanted):
    found = namespace(PEERING.labels | ({ENFORCE: level} if level else {}), dict(annotations))

    def corrections():
        least = chosen or rules.least_level(found) or default
        return rules.corrections(found, PEERING, least, chosen=bool(chosen))

    for kind, changes in corrections().items():
        found["metadata"][kind] |= changes
    assert found["metadata"]["labels"] == PEERING.labels | {ENFORCE: wanted}
    assert corrections() == {}


def test_a_lasting_problem_is_reported_before_one_that_may_pass():
    passing = Problem("Terminating", "a is going", "Wait.", patience=90)
    lasting = Problem("OtherPeering", "b is taken", "Choose another.")
    assert condition_of({}).ok
    assert condition_of({"a": (passing, 89)}).progressing
    assert not condition_of({"a": (passing, 91)}).progressing
    both = condition_of({"a": (passing, 0), "b": (lasting, 0)})
    assert (both.message, both.progressing) == ("b is taken (not ready either: a)", False)
