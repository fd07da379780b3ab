"""The end of `vk peer`: the node is Ready, has its tunnels, and answers the API server."""

import asyncio
import contextlib
import dataclasses
from collections.abc import Collection
from dataclasses import dataclass

from vk.diagnose import probe, scheduling
from vk.errors import VkError, listed
from vk.install import waiting
from vk.install.plan import Plan, Say
from vk.kube.api import Api
from vk.kube.dial import split_url
from vk.kube.resources import ENDPOINT_SLICES, NODES, RUNTIME_CLASSES, Json
from vk.kube.status import condition, deleting
from vk.layout import report_on
from vk.supervisors import discovery

POLL = 0.3
STARTING = 120.0  # Covers a Lease that must expire first, and a large provider's lists.
FAILING = 10.0  # A cause that vk itself reports must outlast a few of its retries.
HANDOVER = 330.0  # Longer than any replica may linger.


@dataclass(frozen=True)
class Obstacle:
    text: str
    patience: float


def obstacle(node: Json | None, replicas: Collection[str], allow_partial: bool) -> Obstacle | None:
    """What keeps the node from being ready. Only a report from one of `replicas` is current."""
    report = report_on(node)
    if node is None or report.get("replica", "").rpartition("_")[0] not in replicas:
        return Obstacle(
            "vk's pods have not registered the node. Read their log, and stop any `vk run` "
            "of the same name.",
            STARTING,
        )
    if error := report["provider"]["error"]:
        way_out = (
            "Give --remote-server with an address that it can reach, or use --run-on provider."
            if "cannot reach" in error
            else "See `vk doctor`."
        )
        return Obstacle(f"vk's pod reports: {error}. {way_out}", FAILING)
    ready = condition(node, "Ready")
    taints = {taint["key"] for taint in node["spec"].get("taints") or []}
    if ready.get("status") != "True" or "node.kubernetes.io/not-ready" in taints:
        cause = ready.get("message", "it has no status")
        return Obstacle(f"the node is not Ready: {cause}. See `vk doctor`.", STARTING)
    missing = _missing(report)
    if missing and len(missing) == len(report["tunnels"]):
        return Obstacle(
            f"vk has no tunnel to any server: {listed(missing)}. "
            "Let it reach them, or name their supervisors with --supervisor.",
            FAILING,
        )
    if missing and not allow_partial:
        return Obstacle(
            f"vk has no tunnel to {listed(missing)}, so logs and exec fail through there. "
            "Let it reach every server, or accept that with --allow-partial.",
            FAILING,
        )
    return None


async def prove(plan: Plan, say: Say) -> list[str]:
    """Returns what would keep pods off the node, each with its remedy.

    Raises VkError with the cause if the node is not Ready, or no request reaches it.
    """
    host, consumer = plan.daemon_side, plan.consumer.api
    say("Waiting for the node and its tunnels")
    clock = asyncio.get_running_loop().time
    began = since = clock()
    patience = STARTING
    while True:
        pods = await host.replicas(host.release_namespace)
        current = [pod["metadata"]["name"] for pod in pods if not deleting(pod)]
        node = await consumer.find(NODES.named(host.name))
        if (found := obstacle(node, current, plan.request.allow_partial)) is None:
            break
        if found.patience != patience:
            since, patience = clock(), found.patience
        if clock() - since > patience or clock() - began > STARTING:
            raise VkError(found.text)
        await asyncio.sleep(POLL)

    async def old_replicas() -> list[Json]:
        here = [pod for pod in await host.replicas(host.release_namespace) if deleting(pod)]
        return here + await plan.other_side.replicas(plan.other_side.release_namespace)

    # While they linger they take the requests, and answer by the old options.
    if await old_replicas():
        say("Waiting for the old replicas to hand over")
        await waiting.until_none(old_replicas, HANDOVER)

    say("Sending a request by the path that logs take")
    report = report_on(node)
    if missing := _missing(report):
        say(f"warning: logs and exec fail through {listed(missing)}")
    if not missing or not await _reached_through_a_tunnel(consumer, host.name, report):
        await probe.reach_node(consumer, host.name, may_create=True, run_on=host.api.role)

    node = await consumer.get(NODES.named(host.name))
    runtime_class = await consumer.find(RUNTIME_CLASSES.named(host.name))
    return [str(each) for each in scheduling.obstacles(node, runtime_class)]


async def _reached_through_a_tunnel(consumer: Api, name: str, report: Json) -> bool:
    """The kubeconfig may lead to the very server that has none, so ask one that has."""
    hosts = {split_url(f"//{each['server']}")[0] for each in report["tunnels"] if each["connected"]}
    found = await consumer.find(ENDPOINT_SLICES.at(discovery.NAMESPACE, discovery.NAME))
    for url in discovery.servers_in(found or {}):
        if split_url(url)[0] in hosts:
            with contextlib.suppress(VkError):
                async with Api(dataclasses.replace(consumer.access, server=url)) as direct:
                    await probe.reach_node(direct, name, may_create=True)
                return True
    return False


def _missing(report: Json) -> list[str]:
    return [f"{t['server']} ({t['error']})" for t in report["tunnels"] if not t["connected"]]
