"""Finds what keeps pods from being scheduled to a vk node. Pure functions."""

import json
import shlex

from vk.diagnose.findings import Finding
from vk.kube.resources import Json
from vk.kube.status import condition
from vk.node import objects
from vk.node.capacity import ESSENTIAL, exhausted
from vk.peering import remedies
from vk.peering.layout import CORDON_ANNOTATION, annotations_of
from vk.peering.placement import tolerates
from vk.peering.report import CapacityState, DaemonReport, read_report

NOT_READY_TAINT = "node.kubernetes.io/not-ready"
# Kubernetes derives these from the Ready condition and the cordon, which are reported instead.
_DERIVED_TAINTS = (
    NOT_READY_TAINT,
    "node.kubernetes.io/unreachable",
    "node.kubernetes.io/unschedulable",
)
_EXAMPLE_CAPACITY = {"cpu": "8", "memory": "32Gi", "pods": "110"}


def obstacles(node: Json, runtime_class: Json | None, restore: str | None = None) -> list[Finding]:
    """Return findings for a missing RuntimeClass, a cordon, taints and exhausted capacity.

    `runtime_class` is the consumer's RuntimeClass with the node's name. `restore` says how to apply
    the chart again, and is None for a `vk run`.
    """
    name = node["metadata"]["name"]
    found = [] if runtime_class else [_no_runtime_class(name, restore)]
    if node["spec"].get("unschedulable"):
        found.append(_cordon(node))
    scheduling = (runtime_class or objects.runtime_class(name)).get("scheduling") or {}
    found += [
        _taint(name, taint)
        for taint in node["spec"].get("taints") or []
        if taint["effect"] != "PreferNoSchedule"
        and taint["key"] not in _DERIVED_TAINTS
        and not any(tolerates(each, taint) for each in scheduling.get("tolerations") or [])
    ]
    if lacking := _exhausted_resources(node):
        found.append(_no_capacity(node, lacking, installed=restore is not None))
    return found


def _no_runtime_class(name: str, restore: str | None) -> Finding:
    """Return the finding that the node's RuntimeClass is missing."""
    return Finding(
        "RuntimeClass",
        f"the RuntimeClass {name} is missing, so pods that name it are refused",
        restore or f"{remedies.repair(name, installed=False)}.",
    )


def _cordon(node: Json) -> Finding:
    """Return the finding that the node is cordoned, by `vk unpeer` or by somebody else."""
    name = node["metadata"]["name"]
    by_unpeer = CORDON_ANNOTATION in annotations_of(node)
    return Finding(
        "cordon",
        f"the node is cordoned{' by `vk unpeer`' * by_unpeer}, so no new pod is scheduled to it",
        f"Finish `vk unpeer {name}`, or run {remedies.peer_again(name)} to keep the peering."
        if by_unpeer
        else f"Run `kubectl uncordon {name}`.",
    )


def _taint(name: str, taint: Json) -> Finding:
    """Return the finding that the RuntimeClass does not tolerate a taint of the node."""
    key, value, effect = taint["key"], taint.get("value"), taint["effect"]
    written = f"{key}={value}:{effect}" if value else f"{key}:{effect}"
    current = objects.runtime_class(name)["scheduling"]
    if any(tolerates(each, taint) for each in current["tolerations"]):
        # The RuntimeClass lacks a toleration. Removing the taint would not help: it is put back.
        patch = shlex.quote(json.dumps({"scheduling": current}, separators=(",", ":")))
        remedy = (
            f"Run `kubectl patch runtimeclass {name} --type=merge -p {patch}`, "
            "then create the waiting pods again."
        )
    else:
        remedy = (
            f"Run `kubectl taint node {name} {key}:{effect}-`. "
            "If a controller puts it back, give the pods a toleration for it."
        )
    detail = f"the taint {written} keeps pods off, as the RuntimeClass does not tolerate it"
    return Finding("taint", detail, remedy)


def _exhausted_resources(node: Json) -> list[str]:
    if condition(node, "Ready").get("status") != "True":
        return []  # The capacity of a node that is not Ready may be out of date.
    offered = dict.fromkeys(ESSENTIAL, "0") | (node["status"].get("allocatable") or {})
    # Allocatable includes the placeholders' requests, so it can be above zero with nothing free.
    reported = read_report(DaemonReport, node).capacity or CapacityState()
    used_up = {*exhausted(offered), *reported.exhausted}
    return [each for each in ESSENTIAL if each in used_up]


def _no_capacity(node: Json, lacking: list[str], *, installed: bool) -> Finding:
    """Return the finding that the node offers none of the resources in `lacking`."""
    reported = read_report(DaemonReport, node).capacity or CapacityState()
    if limited := [each for each in lacking if each in (reported.under_quota or ())]:
        detail = f"the provider's quotas leave no {', no '.join(limited)}, so pods stay Pending"
        return Finding("capacity", detail, "Ask the provider's admin to raise them.")
    flags = " ".join(f"--{each} {_EXAMPLE_CAPACITY[each]}" for each in lacking)
    offer = remedies.add_flags(node["metadata"]["name"], flags, "capacity", installed=installed)
    return Finding(
        "capacity",
        f"the node offers no {', no '.join(lacking)}, so pods stay Pending",
        "Free some room on the provider's nodes, and check that they are Ready and that "
        "--remote-node-selector and --remote-toleration admit them. If the provider scales on "
        f"demand, offer what it can grow to. {offer}.",
    )
