"""Finds an existing peering's objects in both clusters, however it was installed."""

import contextlib
import dataclasses
from dataclasses import dataclass

from vk.errors import VkError
from vk.install import guest, sweep, volume_data
from vk.install.kubeconfigs import Kubeconfigs, recall_provider
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.resources import (
    CONFIG_MAPS,
    NAMESPACES,
    NODES,
    PODS,
    RUNTIME_CLASSES,
    SECRETS,
    SERVICE_ACCOUNTS,
    Json,
)
from vk.peering import config, layout
from vk.peering.join import ACCEPTED_AS, ACCEPTED_BY, accepted_name
from vk.peering.layout import PeeringSide, annotations_of, labels_of
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL, PROVIDER_ANNOTATION, provider_id
from vk.peering.release import read_options


@dataclass(frozen=True)
class InConsumer:
    """What the consumer has of a peering. Any of it may have been deleted."""

    side: PeeringSide  # Its `home` is None unless the chart installed the peering.
    node: Json | None
    guest: str | None  # The provider's name for the consumer, if it has invited it.
    is_dialled: bool  # Whether the provider dials the consumer.


async def in_consumer(admin: Api, name: str) -> InConsumer:
    """Read the peering `name` from the consumer. Raises VkError if its Node is not vk's."""
    side = PeeringSide(admin, name, await cluster.cluster_id(admin))
    node = await admin.find(NODES.named(name))
    if node and node["spec"].get("providerID") != provider_id(name):
        raise VkError(f"the node {name} is not vk's. `vk status` lists those that are.")
    runtime_class = await admin.find(RUNTIME_CLASSES.named(name))
    home = layout.release_namespace_of(runtime_class)
    for account in () if home else await sweep.find(side, SERVICE_ACCOUNTS):
        home = account["metadata"]["namespace"]
    options = config.DEFAULTS
    if home and (declared := await admin.find(CONFIG_MAPS.at(home, layout.options_name(name)))):
        with contextlib.suppress(VkError):  # A damaged peering must be removable too.
            options, _ = read_options(name, declared)
    invited = annotations_of(runtime_class).get(layout.GUEST_ANNOTATION) or options.guest
    side = dataclasses.replace(side, home=home)
    return InConsumer(side, node, invited or None, options.dial_from == "provider")


async def in_provider(
    found: InConsumer, given: Kubeconfigs, stack: contextlib.AsyncExitStack, *, try_all: bool
) -> PeeringSide:
    """Connect to the provider as a guest, or by the kubeconfig that is named or remembered.

    With `try_all`, the other kubeconfigs are tried if that one fails. Raises VkError.
    """
    consumer = found.side
    if found.guest and not found.is_dialled:
        return await stack.enter_async_context(guest.connect(consumer, found.guest, None))

    def recall(kubeconfigs: Kubeconfigs) -> Kubeconfigs:
        return recall_provider(consumer.name, consumer.consumer_id, kubeconfigs)

    unnamed = dataclasses.replace(given, remote_file=None, remote_context=None)
    errors = []
    for each in dict.fromkeys([recall(given), *([recall(unnamed), given] * try_all)]):
        try:
            remote = await stack.enter_async_context(Api(each.provider()))
            await check_provider(found, remote)
            provider = await _accepted_side(consumer, remote)
            # With no Node to say which cluster the provider is, the current context may be any.
            is_guess = try_all and found.node is None and not each.names_provider
            if not is_guess or await has_objects(provider):
                return provider
            raise VkError(f"the cluster at {remote.server} has nothing of {consumer.name}.")
        except VkError as error:
            errors.append(error)
    raise errors[0]


async def check_provider(found: InConsumer, remote: Api) -> None:
    """Raise VkError unless `remote` answers, and is the cluster that the Node stands for."""
    await cluster.reach(remote)
    uid = await cluster.cluster_id(remote, cluster.REACH_TIMEOUT)
    known = annotations_of(found.node).get(PROVIDER_ANNOTATION)
    if uid == found.side.consumer_id or known not in (None, uid):
        raise VkError(
            f"the cluster at {remote.server} is not the provider of {found.side.name}. "
            "Choose that with --remote-kubeconfig or --remote-context."
        )


async def _accepted_side(consumer: PeeringSide, remote: Api) -> PeeringSide:
    """Return the provider's side of the peering, which Helm alone may have named otherwise.

    It is the release that records this consumer's acceptance. The consumer's own word is not
    asked, as a stolen node's key could then point an admin's command at another tenant.
    """
    usual = PeeringSide(remote, consumer.name, consumer.consumer_id)
    query = {"labelSelector": f"{PEERING_LABEL},{CONSUMER_LABEL}"}
    sides = {}
    # A guest can make no ServiceAccount, so these are the charts' own.
    for account in await sweep.if_served(remote.items(SERVICE_ACCOUNTS.at(), query)):
        labels, home = labels_of(account), account["metadata"]["namespace"]
        side = PeeringSide(remote, labels[PEERING_LABEL], labels[CONSUMER_LABEL], home=home)
        sides[side] = side
    if usual in sides:
        return sides[usual]
    for side in sides:
        path = SECRETS.at(side.release_namespace, accepted_name(side.name))
        said = annotations_of(await remote.metadata(path))
        if (said.get(ACCEPTED_BY), said.get(ACCEPTED_AS)) == (consumer.consumer_id, consumer.name):
            return side
    return usual


async def has_objects(side: PeeringSide) -> bool:
    """Whether the cluster has anything of the peering, volumes included."""
    for resource in (RUNTIME_CLASSES, *sweep.CLUSTER_WIDE, NAMESPACES, PODS, *sweep.NAMESPACED):
        if await sweep.find(side, resource):
            return True
    sides = (None, side) if side.is_provider else (side, None)
    return bool(await volume_data.find(*sides, strict=False))
