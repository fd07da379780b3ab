"""The charts, vk's code and the manual agree on vk's rights."""

import json
import re

import pytest

from tests.install.rendering import essence, render
from tests.lab.options import ROOT
from vk.install import enrol
from vk.kube.permissions import rights_in, rule
from vk.peering.rights import chart_folder, consumer_objects, hook_rules, provider_rules
from vk.reflect import KINDS, Claims

ROLES = ("Role", "ClusterRole")
VERBS = {"read": {"get", "list", "watch"}, "write": {"create", "update", "patch", "delete"}}
STREAMS = ("log", "exec", "attach", "portforward")


def rights(places):
    """Each single right with its namespace, so that the order and grouping of rules is free."""
    return {(namespace, right) for namespace, rules in places for right in rights_in(rules)}


def rights_of(roles):
    return rights((role["metadata"].get("namespace"), role["rules"]) for role in roles)


@pytest.mark.parametrize(
    ("name", "volumes", "approve"), [("edge", True, False), ("1", False, True)]
)
@pytest.mark.parametrize("major", [3, 4])
def test_the_consumers_release_has_all_that_vk_run_makes(name, volumes, approve, major):
    given = {"name": name, "major": major, "volumes": volumes, "approveServing": approve}
    rendered = essence(render(**given))
    wanted = consumer_objects(name, ["default", "ci"], approve_serving=approve, volumes=volumes)
    # `vk run` has no release, and stands in the namespace that `vk peer` would use.
    wanted = json.loads(json.dumps(wanted).replace(f"'vk-{name}'", "'home'"))
    assert {place: rendered.get(place) for place in essence(wanted)} == essence(wanted)
    every = consumer_objects(name, [], approve_serving=True, volumes=True)
    assert rendered.keys() & essence(every).keys() == essence(wanted).keys()


def test_the_consumers_release_renders_nothing_into_an_offloaded_namespace():
    given = {"volumes": True, "network": True, "place": {"ci": "always"}}
    assert not [each for each in render(**given) if each["metadata"].get("namespace") == "ci"]


def test_vk_has_the_rights_that_each_kind_of_copy_needs():
    def granted(rules):
        return {(right.verb, right.resource) for right in rights_in(rules)}

    objects = consumer_objects("edge", [], approve_serving=False, volumes=False)
    node = granted(rule for each in objects for rule in each.get("rules", []))
    for kind in KINDS:
        assert {("watch", each.plural) for each in kind.consumer_resources} <= node
        assert {("create", each.plural) for each in kind.resources} <= granted(
            provider_rules("mapped")
        )
    assert {("create", each.plural) for each in Claims.resources} <= granted(
        provider_rules("volumes")
    )


def test_the_enrolment_job_has_what_an_admin_needs_to_enrol_and_a_few_named_objects():
    roles = [each for each in render(*ROLES) if each["metadata"]["name"] == "vk:edge:enrol"]
    bundles = ["kube-root-ca.crt", "extension-apiserver-authentication"]
    across = [
        *enrol.RULES,
        rule("get", "nodes", names=["edge"]),
        rule("get", "namespaces", names=["kube-system"]),
        rule("get", "configmaps", names=bundles),
        rule("get", "endpointslices", "discovery.k8s.io", ["kubernetes"]),
        rule("delete", "clusterrolebindings", "rbac.authorization.k8s.io", ["vk:edge:enrol"]),
    ]
    at_home = [
        rule("get patch", "secrets", names=["vk-edge-keys"]),
        rule("create", "secrets"),
        rule("get list watch", "services", names=["vk-edge"]),
    ]
    assert rights_of(roles) == rights([(None, across), ("home", at_home)])


def test_the_hooks_chart_grants_exactly_what_vk_liqo_checks_for():
    roles = render(*ROLES, chart=chart_folder("vk-liqo"), base={"image": "vk:1"})
    assert rights_of(roles) == rights(hook_rules("home"))


def consumer_rules():
    """The rules of the node, and those of vk's ServiceAccount for its keys and its webhook."""
    objects = consumer_objects("NAME", [], approve_serving=True, volumes=True)
    own = ("vk:name:keys", "vk:name:options", "vk:name:webhook")
    objects += [each for each in render(*ROLES, name="name") if each["metadata"]["name"] in own]
    return [each for obj in objects for each in obj.get("rules", [])]


RULES = {
    "In the consumer": consumer_rules,
    "In the provider": lambda: provider_rules("cluster", "mapped", "volumes"),
    "The Liqo hook": lambda: [each for _, rules in hook_rules("home") for each in rules],
}


@pytest.mark.parametrize("heading", RULES)
def test_the_manuals_tables_have_a_row_for_each_right(heading):
    rows, granted = rights_column(heading), rights_in(RULES[heading]())
    assert [str(right) for right in granted if not any(states(row, right) for row in rows)] == []


def rights_column(heading):
    """The cells under "Right" in the first table after that heading, in lower case."""
    section = (ROOT / "docs/reference/rights.md").read_text().partition(f"\n## {heading}\n")[2]
    table = re.search(r"^(\|.*\n)+", section.lower(), re.MULTILINE)[0]
    head, _, *rows = (line.split("|") for line in table.splitlines())
    return [row[head.index(" right ")] for row in rows]


def states(cell, right):
    """Whether the cell has both the right's verb and its resource, or the one object's name."""
    text = cell.replace("csrs", "certificatesigningrequests").replace("pod metrics", "metrics")
    words = set(re.findall(r"[\w/.:-]+", text))
    verbs = words.union(*(stands_for for word, stands_for in VERBS.items() if word in words))
    kind, _, part = right.resource.partition("/")
    if kind == "pods" and part in STREAMS:  # A stream is opened with get or create.
        return right.verb in ("get", "create") and bool({part, right.resource} & words)
    resource = "metrics" if right.group == "metrics.k8s.io" else right.resource
    names = {resource, resource.removesuffix("s"), right.name.lower()}
    return right.verb in verbs and bool(names & words)
