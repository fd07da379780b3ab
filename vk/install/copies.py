"""Stopping the copies for `vk unpeer --force`, by whichever way leads to the provider.

They must have stopped before the consumer's pods go, as a controller replaces a pod at once.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Sequence
from dataclasses import dataclass

from msgspec import UNSET

from vk.copies import stopping
from vk.copies.marks import STOP_WITHIN, copy_name, record_on
from vk.copies.placeholders import is_placeholder
from vk.errors import VkError
from vk.install import drain, preflight, sweep, waiting
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.resources import NODES, PODS, Json
from vk.kube.status import finished
from vk.peering.layout import PeeringSide
from vk.peering.names import UNPEERING_ANNOTATION
from vk.peering.report import DaemonReport, read_report

KUBELET_WAIT = 30.0  # Past the grace period, for a kubelet to kill a copy and report that.
ANSWER_WAIT = 15.0  # For the running vk, which needs about 3 s to act and report.


@dataclass(frozen=True)
class Remaining:
    """What may still run in the provider."""

    pods: list[str]  # As NAMESPACE/NAME there.
    seen: bool  # Otherwise nothing reached the provider, and `pods` are the consumer's knowledge.

    def describe(self, selector: str) -> str | None:
        """Tell the user what may still run, and what to do. Returns None if nothing does."""
        pods = "".join(f"  pod {each}\n" for each in self.pods)
        if not self.seen:
            return (
                "neither this command nor a running vk could reach the provider, so these may "
                f"still run there, beside their replacements:\n{pods}  any other pod labelled "
                f"{selector}\nDelete them in the provider, unless it is gone for good."
            )
        if self.pods:
            return (
                f"the provider has not confirmed that these have stopped:\n{pods}"
                "They may still run beside their replacements. Check the nodes that they are on."
            )
        return None


def expected(pods: Sequence[Json], mapped: dict[str, str]) -> list[str]:
    """Return the copies that the node's pods may have. A copy is made before its pod records it."""
    names = []
    for pod in (each for each in pods if not finished(each) and not is_placeholder(each)):
        if record := record_on(pod):
            names.append(f"{record.namespace}/{record.name}")
        elif remote := mapped.get(pod["metadata"]["namespace"]):
            names.append(f"{remote}/{copy_name(remote, pod['metadata']['name'])}")
    return sorted(names)


async def stop(
    consumer: PeeringSide,
    node: Json | None,
    ways: AsyncIterator[tuple[PeeringSide, Collection[str | None]]],
    limit: int,
) -> Remaining:
    """Stop the copies through the first of `ways` that works, or else through the running vk.

    Each copy gets its grace period, but at most `limit` seconds.
    """
    admin, name = consumer.api, consumer.name
    pods = await drain.bound(admin, name)
    if node:  # From now on vk makes no copy either.
        request = {UNPEERING_ANNOTATION: "true", STOP_WITHIN: str(limit)}
        await admin.patch(NODES.named(name), {"metadata": {"annotations": request}})
    async for provider, scopes in ways:
        with contextlib.suppress(VkError):
            return Remaining(await stop_directly(provider, pods, limit, scopes), seen=True)
    left = await _wait_for_vk(admin, name, _longest_wait(pods, limit)) if node else None
    if left is None:
        return Remaining(expected(pods, preflight.offloaded(node)), seen=False)
    return Remaining(left, seen=True)


async def stop_directly(
    provider: PeeringSide,
    pods: Sequence[Json],
    limit: int,
    scopes: Collection[str | None] = (None,),
) -> list[str]:
    """Stop the copies in the namespaces `scopes`, where None is all, and wait for that.

    Returns those that have not stopped. Raises VkError.
    """

    async def in_scope(scope: str | None) -> list[Json]:
        if scope is None:
            return await sweep.find(provider, PODS)
        return await provider.api.items(PODS.at(scope), {"labelSelector": provider.selector})

    async def find() -> list[Json]:
        labelled = [pod for each in await parallel.each(in_scope, scopes) for pod in each]
        return await stopping.with_recorded(provider.api, labelled, pods)

    async def running() -> list[str]:
        return await stopping.stop(provider.api, await find(), limit)

    return await waiting.until_none(running, _longest_wait(await find(), limit))


def _longest_wait(pods: Sequence[Json], limit: int) -> float:
    """Return the seconds within which all these pods should have stopped."""
    return max((stopping.grace_within(pod, limit) for pod in pods), default=0) + KUBELET_WAIT


async def _wait_for_vk(admin: Api, name: str, timeout: float) -> list[str] | None:
    """Wait for the running vk to stop the copies. Returns those left, or None if it is silent."""
    clock = asyncio.get_running_loop().time
    began = heard = clock()
    while True:
        left = read_report(DaemonReport, await admin.find(NODES.named(name))).running
        if left is not UNSET:
            heard = clock()
        if left == [] or clock() > min(heard + ANSWER_WAIT, began + timeout):
            return None if left is UNSET else left
        await asyncio.sleep(waiting.LONGEST_PAUSE)
