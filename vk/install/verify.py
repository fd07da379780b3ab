"""The last step of `vk peer`: checks that the node is Ready and that logs requests reach it."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from vk.diagnose import probe, scheduling
from vk.errors import NOT_REACHED, VkError, listed
from vk.install import waiting
from vk.install.plan import Plan, Say
from vk.kube.api import Api
from vk.kube.dial import split_url
from vk.kube.resources import ENDPOINT_SLICES, NODES, RUNTIME_CLASSES, Json
from vk.kube.status import condition, deleting
from vk.peering.report import DaemonReport, read_report
from vk.supervisors import discovery

POLL = 0.3
STARTUP_TIMEOUT = 120.0  # An old Lease may have to expire, and a large provider lists slowly.
ERROR_TIMEOUT = 10.0  # An error that vk reports counts once it has outlasted a few retries.
HANDOVER_TIMEOUT = 330.0  # Longer than any replica may linger.


@dataclass(frozen=True)
class Obstacle:
    text: str
    timeout: float  # How long it may last before `vk peer` fails.


def obstacle(node: Json | None, replicas: Collection[str], allow_partial: bool) -> Obstacle | None:
    """What keeps the node from being ready. Only a report from one of `replicas` is current."""
    report = read_report(DaemonReport, node)
    if node is None or report.replica.rpartition("_")[0] not in replicas:
        return Obstacle(
            "vk's pods have not registered the node. Read their log, and stop any `vk run` "
            "of the same name.",
            STARTUP_TIMEOUT,
        )
    if error := report.provider.error:
        way_out = (
            "Give --remote-server with an address that it can reach, or use --run-on provider."
            if report.provider.reason in NOT_REACHED
            else "See `vk doctor`."
        )
        return Obstacle(f"vk's pod reports: {error}. {way_out}", ERROR_TIMEOUT)
    ready = condition(node, "Ready")
    taints = {taint["key"] for taint in node["spec"].get("taints") or []}
    if ready.get("status") != "True" or "node.kubernetes.io/not-ready" in taints:
        cause = ready.get("message", "it has no status")
        return Obstacle(f"the node is not Ready: {cause}. See `vk doctor`.", STARTUP_TIMEOUT)
    missing = _missing_tunnels(report)
    if missing and len(missing) == len(report.tunnels):
        return Obstacle(
            f"vk has no tunnel to any server: {listed(missing)}. "
            "Let it reach them, or name their supervisors with --supervisor.",
            ERROR_TIMEOUT,
        )
    if missing and not allow_partial:
        return Obstacle(
            f"vk has no tunnel to {listed(missing)}, so logs and exec fail through there. "
            "Let it reach every server, or accept that with --allow-partial.",
            ERROR_TIMEOUT,
        )
    return None


@dataclass(frozen=True)
class Verified:
    obstacles: list[str]  # What would keep pods off the node, each with its remedy.
    has_logs: bool = True


async def verify_node(plan: Plan, say: Say) -> Verified:
    """Raises VkError with the cause if the node is not Ready, or no request reaches it."""
    host, consumer = plan.daemon_side, plan.consumer.api
    say("Waiting for the node and its tunnels")
    clock = asyncio.get_running_loop().time
    began = since = clock()
    timeout = STARTUP_TIMEOUT
    while True:
        pods = await host.replicas(host.release_namespace)
        current = [pod["metadata"]["name"] for pod in pods if not deleting(pod)]
        node = await consumer.find(NODES.named(host.name))
        if (found := obstacle(node, current, plan.request.flags.allow_partial)) is None:
            break
        if found.timeout != timeout:
            since, timeout = clock(), found.timeout
        if clock() - since > timeout or clock() - began > STARTUP_TIMEOUT:
            raise VkError(found.text)
        await asyncio.sleep(POLL)

    async def old_replicas() -> list[Json]:
        here = [pod for pod in await host.replicas(host.release_namespace) if deleting(pod)]
        return here + await plan.other_side.replicas(plan.other_side.release_namespace)

    # Until the old replicas exit, they receive the requests and answer with the old options.
    if await old_replicas():
        say("Waiting for the old replicas to hand over")
        await waiting.until_none(old_replicas, HANDOVER_TIMEOUT)

    say("Sending a request by the path that logs take")
    report, has_logs = read_report(DaemonReport, node), True
    if missing := _missing_tunnels(report):
        say(f"warning: logs and exec fail through {listed(missing)}")
    if not missing or not await _reached_through_a_tunnel(consumer, host.name, report):
        try:
            await probe.reach_node(consumer, host.name, may_create=True, run_on=host.api.role)
        except VkError as error:
            if report.tunnels:
                raise
            if not plan.request.flags.allow_partial:
                raise VkError(
                    f"{error} Or do without logs and exec: give --allow-partial."
                ) from None
            say(f"warning: logs and exec fail, as {error}")
            has_logs = False

    node = await consumer.get(NODES.named(host.name))
    runtime_class = await consumer.find(RUNTIME_CLASSES.named(host.name))
    return Verified([str(each) for each in scheduling.obstacles(node, runtime_class)], has_logs)


async def _reached_through_a_tunnel(consumer: Api, name: str, report: DaemonReport) -> bool:
    """The kubeconfig may lead to a server with no tunnel, so this asks one that has a tunnel."""
    hosts = {split_url(f"//{each.server}")[0] for each in report.tunnels if each.connected}
    found = await consumer.find(ENDPOINT_SLICES.at(discovery.NAMESPACE, discovery.NAME))
    for url in discovery.servers_in(found or {}):
        if split_url(url)[0] in hosts:
            with contextlib.suppress(VkError):
                async with Api(dataclasses.replace(consumer.access, server=url)) as direct:
                    await probe.reach_node(direct, name, may_create=True)
                return True
    return False


def _missing_tunnels(report: DaemonReport) -> list[str]:
    return [f"{each.server} ({each.error})" for each in report.tunnels if not each.connected]
