"""The conditions of a peering in each state that a failed or interrupted command can leave."""

import json

import pytest
from msgspec.structs import replace

from tests.diagnose.test_diagnosis import CLASS, node
from vk.diagnose import conditions
from vk.diagnose.installation import Installation, Reference
from vk.diagnose.snapshot import Snapshot, VirtualNode
from vk.peering.conditions import Condition
from vk.peering.release import version_of
from vk.peering.report import DaemonReport, RelayReport, TunnelState


def options(text=None, **values):
    text = text or json.dumps({"offload": ["ci"], "enrol": {"enabled": False}} | values)
    metadata = {"namespace": "home", "name": "vk-edge-options"}
    return {"metadata": metadata, "data": {"options.json": text}}


def installed(**changes):
    healthy = {"release": "link", "helm_status": "deployed", "options": options()}
    return Installation("consumer", "edge", "home", **healthy | changes)


REPORT = DaemonReport(version="1", observed=version_of(options()), conditions=[])
OPTIONS = Reference("v1", "ConfigMap", "vk-edge-options", "home")
ROLE = Reference("rbac.authorization.k8s.io/v1", "ClusterRole", "vk:edge")
ROLLING = {
    "metadata": {"namespace": "home", "name": "vk-edge", "generation": 2},
    "spec": {"replicas": 2},
    "status": {"observedGeneration": 2, "replicas": 3, "updatedReplicas": 1},
}
NO_IMAGE = {
    "metadata": {"namespace": "home", "name": "new"},
    "status": {"containerStatuses": [{"state": {"waiting": {"reason": "ImagePullBackOff"}}}]},
}


def failing(home=None, report=REPORT, **changes):
    fields = {"node": node(), "live": True, "distro": "kubernetes", "runtime_class": CLASS}
    virtual = VirtualNode(
        "edge",
        pods=[],
        lease=None,
        report=report,
        installation=home or installed(),
        **fields | changes,
    )
    found = conditions.of_node(Snapshot([], [], [], [virtual]), virtual)
    return [each for each in found if not each.ok]


def marked(annotation):
    made = node()
    made["metadata"]["annotations"][annotation] = "unpeer"
    return made


def reporting(*reported):
    return replace(REPORT, conditions=list(reported))


def test_a_healthy_peering_has_no_failing_condition_however_it_was_installed():
    for status in ("deployed", None, "unknown"):
        assert failing(installed(helm_status=status)) == []


def test_an_earlier_vk_is_not_blamed_for_having_no_options():
    home = installed(options=None, missing=[OPTIONS])
    assert failing(home, DaemonReport(version="0.1.0"), has_keys=False) == []


STATES = {
    "Helm was interrupted": (
        failing(installed(helm_status="pending-upgrade")),
        ("ReleaseDeployed", "Pending", True, "home/link is pending-upgrade"),
    ),
    "Helm failed": (
        failing(installed(helm_status="failed")),
        ("ReleaseDeployed", "Failed", False, "Repeat the command"),
    ),
    "only the namespace was made": (
        failing(
            installed(release="", helm_status=None, options=None, missing=[OPTIONS]),
            DaemonReport(),
            node=None,
            live=False,
            has_keys=False,
        ),
        ("ReleaseDeployed", "NotInstalled", False, "`vk unpeer edge`"),
    ),
    "no Node yet": (
        failing(report=DaemonReport(), node=None, live=False),
        ("Running", "NoNode", False, "no Node yet"),
    ),
    "new options": (
        failing(installed(options=options(autonomy=True))),
        ("OptionsApplied", "Pending", True, "has not applied"),
    ),
    "a new image that cannot be pulled": (
        failing(installed(deployments=[ROLLING], pods=[NO_IMAGE])),
        ("RolloutComplete", "PodCannotStart", True, "ImagePullBackOff"),
    ),
    "damaged options, and vk is away": (
        failing(installed(options=options("{")), live=False)[1:],
        ("OptionsValid", "Unreadable", False, "home/vk-edge-options cannot be read"),
    ),
    "no join Secret": (
        failing(report=reporting(Condition("CredentialValid", False, "NoJoin", "copy it"))),
        ("CredentialValid", "NoJoin", False, "copy it"),
    ),
    "the join is blocked": (
        failing(
            report=reporting(
                Condition(
                    "CredentialValid", False, "", "cannot reach the provider at https://p:6443: no"
                )
            )
        ),
        ("CredentialValid", "", False, "kube-hetzner"),
    ),
    "being unpeered": (
        failing(node=marked("vk/unpeering")),
        ("PeeringActive", "Unpeering", False, "Finish `vk unpeer edge`"),
    ),
    "lost keys": (
        failing(has_keys=False),
        ("KeysStored", "Missing", False, "`vk enrol edge --state-secret home/vk-edge-keys`"),
    ),
    "a ServiceAccount was made again": (
        failing(installed(dead_tokens=[NO_IMAGE])),
        ("TokensValid", "AccountReplaced", False, "`kubectl --namespace home delete pod new`"),
    ),
}


@pytest.mark.parametrize("state", STATES)
def test_the_first_failing_condition_describes_the_state(state):
    (first, *_), (*wanted, words) = STATES[state]
    assert [first.type, first.reason, first.progressing] == wanted
    assert words in conditions.text(first)


@pytest.mark.parametrize(
    ("changes", "command"),
    [
        ({}, "`vk peer edge --reuse-values`"),
        (
            {"options": options(enrol={"enabled": True})},
            "Run `helm upgrade link CHART --namespace home",
        ),
        ({"helm_status": None}, "`helm template link CHART --namespace home`"),
    ],
)
def test_a_missing_object_is_named_with_the_command_that_installed_it(changes, command):
    found = failing(installed(missing=[ROLE, OPTIONS], **changes))[0]
    assert "ClusterRole vk:edge, the ConfigMap home/vk-edge-options" in found.message
    assert command in found.remedy


@pytest.mark.parametrize(("connected", "partial"), [([True, False], True), ([False] * 2, False)])
def test_allow_partial_accepts_some_missing_tunnels_but_not_all(connected, partial):
    tunnels = [TunnelState(f"{n}:6443", up) for n, up in enumerate(connected)]
    (found,) = failing(report=replace(REPORT, tunnels=tunnels), distro="k3s")
    assert conditions.is_partial(found) == partial


@pytest.mark.parametrize("field", ["certificate_error", "kubelet_error"])
def test_an_error_of_the_hook_with_every_tunnel_up_is_not_blamed_on_a_tunnel(field):
    report = RelayReport([TunnelState("0:6443", True)], **{field: "it failed"})
    (found,) = failing(report=report, distro="k3s")
    assert (found.reason, found.message) == ("HookFailing", "it failed")
    assert not conditions.is_partial(found) and "--allow-partial" not in found.remedy


@pytest.mark.parametrize(
    ("kind", "plural"),
    [("NetworkPolicy", "networkpolicies"), ("RuntimeClass", "runtimeclasses"), ("Role", "roles")],
)
def test_an_objects_path_follows_from_its_kind(kind, plural):
    assert Reference("g/v1", kind, "a:b").path == f"/apis/g/v1/{plural}/a:b"
