"""Every copy of vk's rights equals the declaration in vk/daemon/grants.py."""

import re

import pytest

from tests.install.rendering import essence, render
from tests.lab.options import ROOT
from vk.daemon import grants
from vk.daemon.grants import rule
from vk.install import enrol, helm, policies
from vk.kube.permissions import rights_in
from vk.node.objects import runtime_class

ROLES = ("Role", "ClusterRole")
VERBS = {"read": {"get", "list", "watch"}, "write": {"create", "update", "patch", "delete"}}
STREAMS = ("log", "exec", "attach", "portforward")


def rights(places):
    """Each single right with its namespace, so that the order and grouping of rules is free."""
    return {(namespace, right) for namespace, rules in places for right in rights_in(rules)}


def rights_of(roles):
    return rights((role["metadata"].get("namespace"), role["rules"]) for role in roles)


def comparable(objects):
    return essence(
        each | {"rules": set(rights_in(each["rules"]))} if "rules" in each else each
        for each in objects
    )


@pytest.mark.parametrize("autonomy", [False, True])
@pytest.mark.parametrize("approve", [False, True])
def test_the_consumers_release_grants_exactly_what_vk_run_grants_itself(autonomy, approve):
    given = {"runOn": "provider", "enrol": {"enabled": False}}
    rendered = render(**given, autonomy=autonomy, approveServing=approve)
    wanted = grants.consumer_grants("edge", ["default", "ci"], approve_serving=approve)
    wanted += policies.tolerations_policy("edge")
    assert comparable(rendered) == comparable([runtime_class("edge"), *wanted])


@pytest.mark.parametrize("guest", [False, True])
def test_the_providers_release_grants_exactly_what_is_declared(guest):
    across, mapped = grants.provider_rules(guest=guest, volumes=False)
    wanted = {None: across, "default-edge": mapped, "builds": mapped}
    roles = render(*ROLES, side="provider", invitation={"enabled": guest})
    outside = [each for each in roles if each["metadata"].get("namespace") != "home"]
    assert rights_of(outside) == rights(wanted.items())


def test_an_invitations_accounts_have_only_named_objects_at_home():
    roles = render("Role", side="provider", invitation={"enabled": True})
    at_home = {r["metadata"]["name"]: r for r in roles if r["metadata"]["namespace"] == "home"}
    terms = rule("get", "configmaps", names=["vk-edge-invitation"])
    guest = [terms, rule("delete", "serviceaccounts", names=["vk-edge"])]
    accepting = [
        terms,
        rule("get create patch", "secrets", names=["vk-edge-token"]),
        rule("delete", "rolebindings", "rbac.authorization.k8s.io", ["vk-edge-invitation"]),
    ]
    assert {name: rights_of([role]) for name, role in at_home.items()} == {
        "vk:edge:guest": rights([("home", guest)]),
        "vk-edge-invitation": rights([("home", accepting)]),
    }


@pytest.mark.parametrize("side", ["consumer", "provider"])
def test_running_vk_in_a_cluster_adds_only_the_right_to_its_own_keys(side):
    given = {"side": side, "server": "https://192.0.2.1", "enrol": {"enabled": False}}
    other = "provider" if side == "consumer" else "consumer"
    here, elsewhere = (rights_of(render(*ROLES, **given, runOn=each)) for each in (side, other))
    keys = rule("get patch", "secrets", names=["vk-edge-keys"])
    assert here ^ elsewhere == rights([("home", [keys])])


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
    at_home = [rule("get patch", "secrets", names=["vk-edge-keys"]), rule("create", "secrets")]
    assert rights_of(roles) == rights([(None, across), ("home", at_home)])


def test_the_hooks_chart_grants_exactly_what_vk_liqo_checks_for():
    roles = render(*ROLES, chart=helm.chart("vk-liqo"), base={"image": "vk:1"})
    assert rights_of(roles) == rights(grants.hook_rules("home"))


def test_pods_run_without_only_the_rights_that_the_manual_calls_optional():
    optional = rights_in(grants.PROVIDER_OPTIONAL_RULES)
    resources = {"endpointslices", "poddisruptionbudgets", "namespaces"}
    assert {right.resource for right in optional} == resources == grants.COST_OF_LACKING.keys()
    assert set(optional).isdisjoint(rights_in(grants.PROVIDER_NEEDED_RULES))


def consumer_rules():
    objects = grants.consumer_grants("NAME", ["default"], approve_serving=True, volumes=True)
    return [each for obj in objects for each in obj.get("rules", [])]


@pytest.mark.parametrize(
    ("heading", "rules"),
    [
        ("In the consumer", consumer_rules()),
        (
            "In the provider",
            [
                *grants.PROVIDER_NAMESPACE_RULES,
                *grants.PROVIDER_CLUSTER_RULES,
                *grants.PROVIDER_VOLUME_RULES,
                *grants.QUOTA_RULES,
            ],
        ),
        ("The Liqo hook", [each for _, rules in grants.hook_rules("home") for each in rules]),
    ],
    ids=["consumer", "provider", "hook"],
)
def test_the_security_pages_tables_have_a_row_for_each_right_and_no_other(heading, rules):
    rows, granted = rights_column(heading), rights_in(rules)
    assert [str(right) for right in granted if not any(states(row, right) for row in rows)] == []
    # The chart alone grants the right to the keys, which another test here holds.
    others = [row for row in rows if not any(states(row, right) for right in granted)]
    assert [row for row in others if "`vk-name-keys`" not in row] == []


def rights_column(heading):
    """The cells under "Right" in the first table after that heading, in lower case."""
    section = (ROOT / "docs/security.md").read_text().partition(f"\n## {heading}\n")[2]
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
