"""What the chart renders for the agent."""

import shutil

import pytest
import yaml

from tests.install.rendering import CHART, render
from vk.agent import pod_security

GUEST = {"side": "provider", "volumes": True, "network": True, "invitation": {"enabled": True}}


def test_nothing_is_rendered_into_a_mapped_namespace():
    assert {each["metadata"].get("namespace") for each in render(**GUEST)} == {None, "home"}


@pytest.mark.parametrize(("dial_from", "replicas"), [("consumer", 1), ("provider", 2)])
def test_the_agent_has_a_second_replica_only_where_it_carries_requests(dial_from, replicas):
    (agent,) = render("Deployment", side="provider", dialFrom=dial_from)
    assert agent["spec"]["replicas"] == replicas


def test_the_agent_may_delete_exactly_the_namespaces_that_it_probes_in():
    rules = [rule for role in render("ClusterRole", side="provider") for rule in role["rules"]]
    (rule,) = (e for e in rules if e["resources"] == ["namespaces"] and "delete" in e["verbs"])
    assert rule["resourceNames"] == pod_security.probe_namespaces("edge", "0123abcd")


def test_terms_that_an_earlier_release_lacked_get_their_defaults(tmp_path):
    older = shutil.copytree(CHART, tmp_path / "vk")
    values = yaml.safe_load((older / "values.yaml").read_text())
    (older / "values.yaml").write_text(yaml.safe_dump(values | {"invitation": {}}))
    kind = "ValidatingAdmissionPolicy"
    assert render(kind, chart=older, **GUEST) == render(kind, **GUEST)


def test_helm_opens_a_namespace_to_a_guest_only_after_every_policy_covers_it():
    names = [e["metadata"]["name"] for e in render("ValidatingAdmissionPolicyBinding", **GUEST)]
    covering = [place for place, name in enumerate(names) if name.endswith(".named")]
    assert max(covering) < names.index("home.unmapped")
