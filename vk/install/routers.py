"""The part of an install that is particular to --pod-ips: letting the routers run, and waiting."""

import asyncio
import time

from vk.agent.rules import ENFORCE
from vk.errors import VkError
from vk.install import waiting
from vk.install.waiting import Say
from vk.kube.api import Api
from vk.kube.permissions import rule
from vk.kube.resources import CONFIG_MAPS, DAEMON_SETS, EVENTS, NAMESPACES, PODS, Json
from vk.kube.status import deleting
from vk.peering import ranges
from vk.peering.layout import PeeringSide, annotations_of, labels_of
from vk.peering.names import CREATED_LABEL
from vk.peering.network import router_name

RULES = [rule("get create patch delete", DAEMON_SETS.plural, "apps")]
STRAGGLERS_WAIT = 60.0  # Once one router runs. A node that is down must not fail the command.
REFUSAL_GRACE = 3.0  # The routers' ServiceAccount may come a moment after their DaemonSet.
_GENERATION = "deprecated.daemonset.template.generation"  # Every version still writes it.


async def set_pod_security(api: Api, namespace: str, *, for_routers: bool) -> None:
    """Give a release's namespace the level that its pods need, if vk has made that namespace."""
    path, level = NAMESPACES.named(namespace), "privileged" if for_routers else "restricted"
    if CREATED_LABEL in labels_of(await api.get(path)):
        await api.patch(path, {"metadata": {"labels": {ENFORCE: level}}})


async def wait(api: Api, namespace: str, name: str, say: Say) -> None:
    """Wait until each node runs the newest router. Raises VkError if one fails, or none starts."""
    path, began = DAEMON_SETS.at(namespace, router_name(name)), time.monotonic()
    restarts: dict[str, int] = {}
    while lacking := _lacking(routers := await api.get(path)):
        waited, query = time.monotonic() - began, routers["spec"]["selector"]["matchLabels"]
        pods = await api.items(PODS.at(namespace), waiting.selector_of(query))
        for pod in pods:
            generation = labels_of(pod).get("pod-template-generation")
            if not deleting(pod) and generation == annotations_of(routers).get(_GENERATION):
                await waiting.check_pod(api, pod, restarts, waited)
        if not pods and waited > REFUSAL_GRACE:
            await _check_refusals(api, routers)
        has_one = routers["status"].get("numberAvailable")
        if has_one and waited > STRAGGLERS_WAIT:
            say(f"warning: {lacking} of the {api.role}'s nodes do not run the newest router yet")
            return
        if waited > waiting.ROLLOUT_TIMEOUT:
            raise VkError(
                f"no router has started in the {api.role}. See `kubectl --namespace {namespace} "
                f"describe daemonset {router_name(name)}`."
            )
        await asyncio.sleep(waiting.POLL)


async def say_blocks(consumer: PeeringSide, say: Say) -> None:
    """Tell the admin which addresses the consumer's nodes now send to the provider."""
    path = CONFIG_MAPS.at(consumer.release_namespace, ranges.ranges_name(consumer.name))
    for block in ranges.read(await consumer.api.find(path)) or ():
        say(f"The consumer sees the provider's pod range {ranges.describe(block)}")


def _lacking(routers: Json) -> int:
    """Return how many nodes lack an available router of the newest revision."""
    status = routers["status"]
    if status.get("observedGeneration", 0) < routers["metadata"]["generation"]:
        return 1
    done = min(status.get(each, 0) for each in ("numberAvailable", "updatedNumberScheduled"))
    return int(status["desiredNumberScheduled"] - done)


async def _check_refusals(api: Api, routers: Json) -> None:
    """Raise VkError if the cluster has refused a pod of the DaemonSet."""
    meta = routers["metadata"]
    query = {"fieldSelector": f"involvedObject.uid={meta['uid']},reason=FailedCreate"}
    for event in await api.items(EVENTS.at(meta["namespace"]), query):
        if "service account" not in event["message"]:
            raise VkError(
                f"the {api.role} refuses the router of --pod-ips, which needs the node's network, "
                f"NET_ADMIN and NET_RAW in the namespace {meta['namespace']}: {event['message']}"
            )
