"""Finds both clusters for `vk peer` and `vk offload`, and what is asked of them."""

import contextlib
import dataclasses
from collections.abc import AsyncIterator

from vk.errors import VkError
from vk.install import guest, invitation, known_providers, plan, request, values
from vk.install import provider as provider_half
from vk.install.guest import GuestSide
from vk.install.invitation import Invitation
from vk.install.kubeconfigs import Kubeconfigs
from vk.install.plan import Plan, Say
from vk.install.release import SideRelease
from vk.install.request import Flags, PeerRequest
from vk.kube.api import Api
from vk.kube.resources import NODES, RUNTIME_CLASSES, Json
from vk.peering import remedies
from vk.peering.names import parse_offload


@contextlib.asynccontextmanager
async def planned(flags: Flags, kubeconfigs: Kubeconfigs, say: Say) -> AsyncIterator[Plan]:
    """Check everything, and yield a plan for `peer.apply` or `peer.render`. Raises VkError."""
    # A mistake in a flag or a file is reported before one in a kubeconfig.
    name = flags.name
    parse_offload(name, flags.offload)
    from_files = values.read(flags.files)
    if not flags.reuse:
        request.choose_values(flags, from_files, {})
    file = invitation.read(flags.invitation) if flags.invitation else None
    if file and kubeconfigs.names_provider:
        raise VkError("--invitation takes the place of the provider's kubeconfig. Give only one.")
    access = kubeconfigs.consumer()
    if not (flags.reuse or file):
        kubeconfigs.provider()
        kubeconfigs.require_one_named(
            f"To keep a peering's options, run {remedies.peer_again(name)}."
        )

    async with contextlib.AsyncExitStack() as stack:
        say("Checking helm and both clusters")
        consumer = await plan.connect_consumer(await stack.enter_async_context(Api(access)), name)
        old = await consumer.installed_values()
        await _check_origin(flags, consumer, old, file)
        reusable = request.without_derived(flags, old, access.server)
        chosen, options = request.choose_values(flags, from_files, reusable)
        provider: SideRelease | GuestSide
        needs_consent = False
        if invited := file.guest if file else old.get("guest"):
            connecting = guest.connect(consumer, invited, file, flags.remote_server)
            provider = await stack.enter_async_context(connecting)
            mapped, needs_consent = request.choose_invited(flags, old, provider.terms.namespaces)
            guest.check(provider.terms, mapped, options, flags.run_on)
            chosen |= {"guest": invited}
            consumer = dataclasses.replace(consumer, namespaces=mapped)
        else:
            mapped = request.choose_namespaces(flags, old, [access.namespace])
            consumer = dataclasses.replace(consumer, namespaces=mapped)
            if flags.reuse:
                kubeconfigs = known_providers.recall(name, consumer.consumer_id, kubeconfigs)
                if not (kubeconfigs.names_provider or kubeconfigs.names_consumer):
                    raise VkError(
                        f"this machine does not know the provider of {name}. Name it once, with "
                        "--remote-kubeconfig or --remote-context."
                    )
            remote = await stack.enter_async_context(Api(kubeconfigs.provider()))
            provider = await provider_half.connect(consumer.helm, remote, consumer.peering)
        request.check_places(options, mapped)
        asked = PeerRequest(flags, mapped, chosen, options, kubeconfigs, needs_consent)
        yield await plan.make(asked, consumer, provider, old, say)


async def _check_origin(
    flags: Flags, consumer: SideRelease, old: Json, file: Invitation | None
) -> None:
    """Refuse to reuse what is not there, or to change whose name the pods in the provider bear."""
    name, was = flags.name, old.get("guest")
    if old:
        now = file.guest if file else was if flags.reuse else None
        is_foreign = now != was
    elif flags.reuse or file:
        paths = (NODES.named(name), RUNTIME_CLASSES.named(name))
        is_foreign = any([await consumer.api.find(path) for path in paths])
        if flags.reuse and (is_foreign or not file):
            raise request.nothing_to_reuse(name, has_node=is_foreign)
    else:
        return
    if is_foreign and was and not file:
        raise VkError(
            f"the peering {name} comes from an invitation, and needs no kubeconfig for the "
            f"provider. Change it with {remedies.peer_again(name)}."
        )
    if is_foreign:
        raise VkError(
            f"the consumer already has a node {name}, which this invitation did not make. "
            f"Choose another name, or remove it first with `vk unpeer {name}`."
        )
