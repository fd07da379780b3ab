"""Gathers what `vk doctor` needs for its verdicts. It changes nothing in either cluster."""

import asyncio
import dataclasses
from datetime import UTC, datetime
from pathlib import Path

from vk.diagnose import (
    conditions,
    hops,
    neighbours,
    network,
    not_running,
    policies,
    probe,
    provider,
)
from vk.diagnose.conditions import Seen
from vk.diagnose.findings import Diagnosis, Finding, Kind, Result
from vk.diagnose.installation import list_if_possible
from vk.diagnose.probe import Outcome, ProbeResult, Request
from vk.diagnose.snapshot import Snapshot, VirtualNode, is_renewed, take_snapshot
from vk.errors import listed
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.resources import NODES, PODS, SERVICES
from vk.liqo.nodes import ips_of
from vk.peering import remedies
from vk.peering.dynamic import State
from vk.peering.layout import full_name
from vk.peering.names import HOOK_SELECTOR, PEERING_LABEL
from vk.peering.report import DaemonReport, read_report


async def examine(
    api: Api, name: str | None = None, state_dir: Path | None = None, remote: Api | None = None
) -> list[Diagnosis]:
    """Diagnose every virtual node, or the one named.

    Nodes whose provider is `remote` are checked there too. Raises VkError if a cluster cannot be
    read, no node has that name, or `remote` is the provider of none.
    """
    snapshot = await take_snapshot(api, name)
    at_provider = await provider.peerings_with(remote, snapshot.virtual_nodes) if remote else ()
    return await asyncio.gather(
        *(
            _examine(api, snapshot, each, state_dir, remote if each.name in at_provider else None)
            for each in snapshot.virtual_nodes
        )
    )


async def _examine(
    api: Api, snapshot: Snapshot, virtual: VirtualNode, state_dir: Path | None, remote: Api | None
) -> Diagnosis:
    """Diagnose one virtual node: its hops, conditions and warnings, and the provider if given."""
    checked = hops.check(await _observe(api, snapshot, virtual, state_dir))
    found = conditions.of_node(snapshot, virtual)
    probed = [conditions.of_hops(Seen.LOGS, checked)]
    if virtual.gateways:
        connection = await network.follow(api, virtual.name, virtual.gateways)
        checked += connection
        probed.append(conditions.of_hops(Seen.CONNECTIONS, connection))
    warnings = [*_guessed_capacity(virtual), *_labelled_namespaces(virtual)]
    warnings += await _harm_to_neighbours(api, snapshot, virtual)
    if remote and isinstance(report := virtual.report, DaemonReport):
        there = await provider.examine(remote, virtual, report, await cluster.cluster_id(api))
        checked, warnings = checked + there.hops, warnings + there.warnings
        found += there.conditions
    failing = [each for each in found if not each.ok and each.type not in conditions.ON_THE_PATH]
    problems = list(dict.fromkeys(map(conditions.as_finding, failing)))
    broken = next((hop.name for hop in checked if hop.result is Result.BROKEN), None)
    if isinstance(virtual.report, DaemonReport):
        problems += policies.held_pods(virtual.pods)
        warnings += await policies.examine(
            api, virtual.name, virtual.pods, virtual.report.namespaces
        )
        if broken:
            warnings += await policies.suspects(api, virtual.name)
        if broken and remote:
            known_as = virtual.remote.name if virtual.remote else virtual.guest or virtual.name
            warnings += await policies.suspects(remote, known_as)
    return Diagnosis(
        virtual.name, virtual.kind, broken, checked, problems, warnings, found + probed
    )


def _labelled_namespaces(virtual: VirtualNode) -> list[Finding]:
    """Warn of labelled namespaces that wait for a place, and of counterparts that keep theirs."""
    listing = virtual.report.labelled if isinstance(virtual.report, DaemonReport) else None
    if not virtual.live or not listing:
        return []
    found = []
    if waiting := [e for e in listing.counterparts if e.is_served and e.note and not e.ready]:
        names = listed(each.namespace for each in waiting)
        remedy = "Delete labelled namespaces, or raise --dynamic-namespaces in both clusters."
        found.append(Finding("places", f"the pods of {names} wait, as {waiting[0].note}", remedy))
    kept = [
        f"{each.name} ({each.note or 'a PersistentVolume has its data there'})"
        for each in listing.counterparts
        if each.state is State.VOLUMES_LEFT or (each.is_released and each.note)
    ]
    if kept:
        message = f"no namespace uses the provider's {listed(kept)}, yet each takes a place"
        found.append(Finding("counterparts", message, "Delete what they hold, and they go."))
    return found


def _guessed_capacity(virtual: VirtualNode) -> list[Finding]:
    """Return a warning if vk has not counted the provider's free capacity."""
    capacity = virtual.report.capacity if isinstance(virtual.report, DaemonReport) else None
    if not virtual.live or not capacity or capacity.counted:
        return []
    flags = "--cpu 8 --memory 32Gi --pods 110"
    offer = remedies.add_flags(virtual.name, flags, "capacity", installed=virtual.installed)
    cause = "the agent's log" if virtual.installed else "vk's log"
    return [
        Finding(
            "capacity",
            "the provider's nodes and pods are not counted, so the room that vk offers is a guess",
            f"If this lasts, {cause} says why. Or state the room yourself. {offer}.",
        )
    ]


async def _harm_to_neighbours(api: Api, snapshot: Snapshot, virtual: VirtualNode) -> list[Finding]:
    """Warn of upgrade Plans and topology-aware Services that a vk node disturbs."""
    if virtual.kind is not Kind.VK or virtual.node is None:
        return []
    plans = await list_if_possible(api, neighbours.PLANS)
    found = neighbours.upgrade_plans(virtual.node, plans, virtual.installed)
    if zones := neighbours.zones_without_hints(virtual.node, snapshot.nodes):
        services = await list_if_possible(api, SERVICES)
        found += neighbours.topology(virtual.name, zones, services, virtual.installed)
    return found


async def _observe(
    api: Api, snapshot: Snapshot, virtual: VirtualNode, state_dir: Path | None
) -> hops.Observations:
    """Probe the node, and gather everything else that `hops.check` needs."""
    name, is_vk = virtual.name, virtual.kind is Kind.VK
    probes: dict[str, ProbeResult] = {}
    logs = None
    if virtual.node and (virtual.live or not is_vk):
        for_logs = probe.logs_request(virtual.workloads)
        for_kubelet = (
            probe.vk_node_request(virtual.node, virtual.pods)
            if is_vk
            else probe.health_request(virtual.node) or for_logs
        )
        probes, logs = await asyncio.gather(
            _ask_each(api, snapshot.servers, for_kubelet), _ask_for_logs(api, for_logs)
        )
    # A process that has just died still has a fresh Lease, so watch for the next renewal.
    failed = any(each.outcome in (Outcome.NO_SESSION, Outcome.NO_ROUTE) for each in probes.values())
    if failed and virtual.live and not await is_renewed(api, virtual.lease, strict=True):
        virtual = dataclasses.replace(virtual, live=False)
        hooks = [hook for hook in snapshot.hooks if hook.lease is not virtual.lease]
        snapshot = dataclasses.replace(snapshot, hooks=hooks)
    results = [*probes.values(), *([logs[1]] if logs else [])]
    silent = any(each.outcome is Outcome.SILENT for each in results)
    # During the probes, vk may have reported that it is the provider that does not answer.
    if is_vk and silent and (node := await api.find(NODES.named(name))):
        virtual = dataclasses.replace(virtual, report=read_report(DaemonReport, node))
    keys = pod = None
    if is_vk and not virtual.live:
        keys = await not_running.check_keys(api, name, state_dir)
        pod = await not_running.check_pods(api, not_running.selector_of(name), name)
    elif not is_vk and not any(hook.live for hook in snapshot.hooks):
        pod = await not_running.check_pods(api, HOOK_SELECTOR, name)
    same_ip = await _pods_with_same_ip(api, virtual) if is_vk else []
    return hops.Observations(snapshot, virtual, datetime.now(UTC), probes, logs, same_ip, keys, pod)


async def _ask_each(
    api: Api, servers: list[str], request: Request | None
) -> dict[str, ProbeResult]:
    """Send `request` to the kubeconfig's address and to each server, as they share no tunnels."""
    if request is None:
        return {}
    urls = list(dict.fromkeys([api.server, *(servers if len(servers) > 1 else [])]))
    answers = await asyncio.gather(*(probe.ask_server(api, url, request) for url in urls))
    return dict(zip(urls, answers, strict=True))


async def _ask_for_logs(api: Api, request: Request | None) -> tuple[Request, ProbeResult] | None:
    return (request, await probe.ask(api, request)) if request else None


async def _pods_with_same_ip(api: Api, virtual: VirtualNode) -> list[str]:
    if not (ips := ips_of(virtual.node or {})):
        return []
    query = {
        "fieldSelector": f"status.podIP={ips[0]},status.phase=Running",
        "labelSelector": f"{PEERING_LABEL}!={virtual.name}",
    }
    return [
        full_name(pod)
        for pod in await api.items(PODS.at(), query)
        if not pod["spec"].get("hostNetwork")
    ]
