"""The rules behind `vk status` and `vk doctor`."""

import json
from datetime import UTC, datetime

import msgspec
import pytest

from vk.diagnose import hops, neighbours, probe, scheduling, status
from vk.diagnose.probe import Outcome, ProbeResult
from vk.diagnose.snapshot import Snapshot, VirtualNode
from vk.node import objects
from vk.peering.report import DaemonReport, RelayReport

CLASS = objects.runtime_class("edge")
ZONE = "topology.kubernetes.io/zone"


def node(*taints, labels=(), report=None, **allocatable):
    made = objects.new_node("edge")
    made["metadata"]["labels"].update(labels)
    made["metadata"]["annotations"] = {"vk/report": json.dumps(report or {})}
    made["spec"]["taints"] += [{"key": key, "effect": effect} for key, effect in taints]
    made["status"] = {
        "allocatable": {"cpu": "1", "memory": "1Gi", "pods": "9"} | allocatable,
        "conditions": [{"type": "Ready", "status": "True"}],
    }
    return made


def pod(name, phase, *, owner=None, held=None, **fields):
    state = {"running" if phase == "Running" else "waiting": {}}
    made = {
        "metadata": {"namespace": "default", "name": name},
        "spec": {"containers": [{"name": "main"}]},
        "status": {"phase": phase, "containerStatuses": [{"name": "main", "state": state}]}
        | fields,
    }
    if owner:
        made["metadata"]["ownerReferences"] = [{"kind": owner}]
    if held:
        made["status"]["conditions"] = [{"type": "vk/Offloaded", "status": "False", "reason": held}]
    return made


def virtual_node(pods=(), report=None, live=True):
    report = report or DaemonReport()
    return VirtualNode("edge", node(), list(pods), "kubernetes", None, live, report, None, CLASS)


def described(virtual):
    return msgspec.to_builtins(status.describe(Snapshot([], [], [], [virtual])))[0]


def test_tolerated_soft_and_passing_taints_are_no_obstacle():
    tainted = node(
        ("node.kubernetes.io/network-unavailable", "NoSchedule"),
        ("node.cilium.io/agent-not-ready", "NoExecute"),
        ("node.kubernetes.io/not-ready", "NoSchedule"),
        ("soft", "PreferNoSchedule"),
    )
    assert scheduling.obstacles(tainted, CLASS) == []


def test_a_missing_runtime_class_is_named_once():
    assert [each.name for each in scheduling.obstacles(node(), None)] == ["RuntimeClass"]


@pytest.mark.parametrize(
    ("restore", "command"),
    [(None, "run edge` with `"), ("Run helm.", "peer edge --reuse-values ")],
)
def test_no_capacity_points_to_the_flags_of_the_command_in_use(restore, command):
    (found,) = scheduling.obstacles(node(cpu="0", pods="0"), CLASS, restore)
    assert f"`vk {command}--cpu 8 --pods 110`" in found.remedy


def test_capacity_that_only_placeholders_have_is_not_free():
    full = node(report={"capacity": {"exhausted": ["memory"]}})
    assert "offers no memory" in scheduling.obstacles(full, CLASS)[0].detail


@pytest.mark.parametrize(("installed", "advice"), [(False, "`vk run edge`"), (True, "nodeIp")])
def test_the_remedy_for_a_direct_dial_fits_how_vk_runs(installed, advice):
    remedy = probe.remedy(Outcome.NO_ROUTE, "edge", installed=installed)
    assert advice in remedy and "--node-ip" in remedy


def test_held_pods_are_counted_by_reason_and_placeholders_not_at_all():
    pods = [
        pod("runs", "Running"),
        pod("agent", "Running", owner="DaemonSet"),
        pod("agent-of-an-older-vk", "Pending", owner="DaemonSet", held="DaemonSetNotOffloaded"),
        pod("a", "Pending", held="MissingConfig"),
        pod("b", "Pending", held="MissingConfig"),
        pod("big", "Pending", reason="Unschedulable"),
        pod("ended", "Failed", held="MissingConfig"),
    ]
    shown = described(virtual_node(pods=pods))
    assert shown["held"] == {"MissingConfig": 2, "Unschedulable": 1}
    assert (shown["pods"], shown["problems"]) == ({"running": 1, "total": 5}, [])


def test_a_stale_cache_counts_only_while_its_reporter_lives():
    report = DaemonReport(stale=["the consumer's pods"])
    assert "the consumer's pods is stale" in described(virtual_node(report=report))["problems"][0]
    assert "stale" not in str(described(virtual_node(report=report, live=False)))


def test_a_placeholder_is_asked_about_the_kubelet_api_and_never_about_the_provider():
    agent = pod("agent", "Running", owner="DaemonSet", containerStatuses=[])
    assert probe.vk_node_request(node(), [pod("web", "Running"), agent]).pod == "default/agent"
    assert probe.logs_request(virtual_node(pods=[agent]).workloads) is None


@pytest.mark.parametrize(
    ("pods", "outcome", "result"),
    [
        ([pod("a", "Pending"), pod("b", "Succeeded")], Outcome.NO_LOGS, "untried"),
        ([pod("crashing", "Running", containerStatuses=[])], Outcome.NO_LOGS, "untried"),
        ([pod("a", "Pending"), pod("b", "Running")], Outcome.NO_LOGS, "broken"),
        ([pod("a", "Pending")], Outcome.SILENT, "broken"),
    ],
)
def test_liqos_error_about_logs_is_a_fault_only_for_a_running_container(pods, outcome, result):
    liqo = virtual_node(pods, RelayReport())
    logs = probe.logs_request(pods), ProbeResult(outcome, "error getting container logs?)")
    seen = hops.Observations(Snapshot([], [], [], [liqo]), liqo, datetime.now(UTC), logs=logs)
    assert hops.provider(seen).result == result


def term(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": list(values)}]}


@pytest.mark.parametrize(
    ("selector", "labels", "picked"),
    [
        (term("node-role.kubernetes.io/control-plane", "DoesNotExist"), {}, True),
        (term("node-role.kubernetes.io/control-plane", "NotIn", "true"), {}, True),
        (term("node-role.kubernetes.io/control-plane", "In", "true"), {}, False),
        (term("k3s_upgrade", "Exists"), {}, False),
        ({"matchLabels": {"a": "b"}}, {"a": "b"}, True),
        ({"matchLabels": {"a": "b"}}, {"a": "c"}, False),
        (None, {}, False),
        ({}, {"plan.upgrade.cattle.io/agent": "0123abcd"}, True),
        ({}, {"plan.upgrade.cattle.io/agent": "disabled"}, False),
    ],
)
def test_an_upgrade_plan_picks_nodes_as_its_controller_does(selector, labels, picked):
    plan = {"metadata": {"name": "agent"}, "spec": {"nodeSelector": selector}}
    assert bool(neighbours.upgrade_plans(node(labels=labels), [plan], False)) is picked


def test_a_missing_zone_is_a_warning_only_where_it_turns_routing_off():
    def real(zone):
        return node() | {"metadata": {"name": zone, "labels": {ZONE: zone}}, "spec": {}}

    assert neighbours.zones_without_hints(node(), [node(), real("b"), real("a")]) == ["a", "b"]
    assert neighbours.zones_without_hints(node(), [real("a")]) == []
    assert neighbours.zones_without_hints(node(), [real("a"), real("b"), real("")]) == []
    assert neighbours.zones_without_hints(node(labels={ZONE: "a"}), [real("a"), real("b")]) == []

    service = {"metadata": {"name": "web"}}
    assert neighbours.topology("edge", ["a", "b"], [service], False) == []
    service["metadata"]["annotations"] = {"service.kubernetes.io/topology-mode": "Auto"}
    (found,) = neighbours.topology("edge", ["a", "b"], [service], False)
    assert f"--node-label {ZONE}=a" in found.remedy
