"""Taking vk's finalizers off the copies and the Node, when no vk will be there to do that."""

import asyncio
import logging
from collections.abc import Iterable

from vk.copies.marks import STOP_WITHIN
from vk.errors import VkError
from vk.kube import parallel
from vk.kube.api import STRATEGIC, Api
from vk.kube.errors import ApiError
from vk.kube.resources import CLUSTER_ROLES, NODES, PODS, RUNTIME_CLASSES, Json
from vk.node.objects import NODE_FINALIZER
from vk.peering.layout import annotations_of
from vk.peering.names import FINALIZER, UNPEERING_ANNOTATION, Peering
from vk.peering.rights import role_name

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT = 10.0  # What is left of the chart's grace period after a replica's handover.


async def strip(provider: Api, copies: Iterable[Json]) -> None:
    """Remove vk's finalizer from these copies, and leave those of other controllers."""
    held = [c for c in copies if FINALIZER in (c["metadata"].get("finalizers") or [])]
    await parallel.each(lambda copy: _remove(provider, PODS.of(copy), FINALIZER), held)


async def strip_in(provider: Api, selector: str, namespaces: Iterable[str]) -> None:
    """Remove vk's finalizer from the copies that match `selector` in these namespaces."""

    async def strip_one(namespace: str) -> None:
        await strip(provider, await provider.items(PODS.at(namespace), {"labelSelector": selector}))

    await parallel.each(strip_one, list(namespaces))


async def strip_node(consumer: Api, name: str) -> None:
    """Remove vk's finalizer from the Node, so that its deletion does not wait for a vk."""
    await _remove(consumer, NODES.named(name), NODE_FINALIZER)


async def _remove(api: Api, path: str, finalizer: str) -> None:
    """Remove one finalizer from the object at `path`, unless the object is gone."""
    patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [finalizer]}}
    try:
        await api.patch(path, patch, STRATEGIC)
    except ApiError as error:
        if error.status != 404:
            raise


async def withdraw_request(consumer: Api, node: Json | None) -> None:
    """Remove the annotations with which an interrupted `vk unpeer` told vk to wind down."""
    if node and UNPEERING_ANNOTATION in annotations_of(node):
        withdrawn = dict.fromkeys((UNPEERING_ANNOTATION, STOP_WITHIN))
        await consumer.patch(NODES.of(node), {"metadata": {"annotations": withdrawn}})


async def strip_if_uninstalled(consumer: Api, provider: Api | None, peering: Peering) -> None:
    """Remove the finalizers as a replica stops, if that is because the release was uninstalled."""
    try:
        async with asyncio.timeout(SHUTDOWN_TIMEOUT):
            if not await _is_uninstalled(consumer, peering.name):
                return
            await strip_node(consumer, peering.name)
            if provider:
                await strip_in(provider, peering.selector, peering.namespaces.values())
                log.info("the release is uninstalled, so the copies have lost vk's finalizer")
    except (VkError, TimeoutError) as error:
        log.info("the copies keep vk's finalizer: %s", str(error) or "no answer in time")


async def _is_uninstalled(consumer: Api, name: str) -> bool:
    """Whether the RuntimeClass and the node's ClusterRole are both gone.

    One alone may have been deleted by mistake, and a Job's result then still needs the finalizer.
    """
    if await consumer.find(RUNTIME_CLASSES.named(name)):
        return False
    try:
        return await consumer.find(CLUSTER_ROLES.named(role_name(name))) is None
    except ApiError as error:
        if error.status != 403:  # The role itself gives the right to read it.
            raise
        return True
