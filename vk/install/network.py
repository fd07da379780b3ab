"""The parts of `vk peer` that are particular to --network."""

from collections.abc import Collection

from vk.copies import marks
from vk.errors import VkError, listed
from vk.install import sweep, waiting
from vk.kube.api import Api
from vk.kube.resources import PODS, SECRETS
from vk.kube.status import finished
from vk.peering import network
from vk.peering.layout import PeeringSide

KEYS_WAIT = 90.0  # A replica of vk may first have to take over the Lease.


async def refuse_turning_off(provider: PeeringSide, namespaces: Collection[str]) -> None:
    """Raise VkError if a running pod has the gateway as its nameserver, which it keeps for life.

    Only the provider's `namespaces` count, as anyone can forge the labels elsewhere.
    """
    pods = [
        "/".join(marks.origin(copy))
        for copy in await sweep.find(provider, PODS)
        if marks.annotation(copy, network.DNS_ANNOTATION) and not finished(copy)
        if copy["metadata"]["namespace"] in namespaces
    ]
    refuse_losing_names(pods)


def refuse_losing_names(pods: Collection[str]) -> None:
    """Raise VkError if there are `pods`, which have the gateway as their nameserver."""
    if pods:
        raise VkError(
            f"without --network, {listed(pods)} could resolve no names, as they ask the gateway. "
            "Give --network again, or delete those pods first."
        )


async def rotate_link_keys(consumer: Api, namespace: str, name: str) -> None:
    """Delete the consumer's keys for the link, and wait until vk has given both ends new ones."""
    path = SECRETS.at(namespace, network.link_secret(name))
    await consumer.delete(path)

    async def missing() -> list[str]:
        return [] if await consumer.metadata(path) else [path]

    if await waiting.until_none(missing, KEYS_WAIT):
        raise VkError(
            "vk has not replaced the link's keys yet, and the old ones serve until it does. "
            f"`vk status {name}` says why."
        )
