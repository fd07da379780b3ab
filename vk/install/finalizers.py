"""Taking vk's finalizers off the copies and the Node, when no vk will be there to do that."""

import asyncio
import logging
from collections.abc import Iterable, Mapping

from vk.copies.marks import STOP_WITHIN
from vk.errors import VkError
from vk.identity import state
from vk.identity.store import Store
from vk.kube import parallel
from vk.kube.api import STRATEGIC, Api
from vk.kube.cache import key_of
from vk.kube.credentials import ClusterAccess
from vk.kube.errors import ApiError
from vk.kube.resources import NODES, PODS, RUNTIME_CLASSES, Json
from vk.node.objects import NODE_FINALIZER
from vk.peering.config import Options
from vk.peering.layout import PeeringSide, annotations_of
from vk.peering.names import FINALIZER, UNPEERING_ANNOTATION, Peering

log = logging.getLogger(__name__)

SHUTDOWN_TIMEOUT = 10.0  # What is left of the chart's grace period after a replica's handover.


async def strip(provider: Api, copies: Iterable[Json]) -> None:
    """Remove vk's finalizer from these copies, and leave those of other controllers."""
    held = [c for c in copies if FINALIZER in (c["metadata"].get("finalizers") or [])]
    await parallel.each(lambda copy: _remove(provider, PODS.of(copy), FINALIZER), held)


async def strip_in(provider: PeeringSide, namespaces: Iterable[str]) -> None:
    """Remove vk's finalizer from the peering's copies in these namespaces."""
    if wanted := set(namespaces):
        copies = await provider.items(PODS, provider.selector)
        await strip(provider.api, [c for c in copies if c["metadata"]["namespace"] in wanted])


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
    """Take back what an interrupted `vk unpeer` has asked of the running vk."""
    if node and UNPEERING_ANNOTATION in annotations_of(node):
        withdrawn = dict.fromkeys((UNPEERING_ANNOTATION, STOP_WITHIN))
        await consumer.patch(NODES.of(node), {"metadata": {"annotations": withdrawn}})


async def strip_if_uninstalled(
    name: str, keys: Store, options: Options, provider: ClusterAccess, mapped: Mapping[str, str]
) -> None:
    """Called as a replica stops. A missing RuntimeClass shows that the release is uninstalled."""
    try:
        if (stored := await state.load(keys, name)) is None:
            return
        access = stored.access()
        access.server = options.server or access.server
        async with (
            asyncio.timeout(SHUTDOWN_TIMEOUT),
            Api(access) as consumer,
            Api(provider) as remote,
        ):
            if await consumer.find(RUNTIME_CLASSES.named(name)) is None:
                await strip_node(consumer, name)
                peering = Peering(name, stored.record.consumer_id, mapped, guest=options.guest)
                for scope in peering.watch_scopes:
                    found = await remote.items(PODS.at(scope), {"labelSelector": peering.selector})
                    await strip(remote, [c for c in found if key_of(c)[0] in mapped.values()])
                log.info("the release is uninstalled, so the copies have lost vk's finalizer")
    except (VkError, TimeoutError) as error:
        log.info("the copies keep vk's finalizer: %s", str(error) or "no answer in time")
