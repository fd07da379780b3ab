"""Carries out a plan of `vk peer` or `vk offload`.

Every step can be repeated, so a second run finishes what a first one began.
"""

import asyncio
import contextlib

import yaml

from vk.agent import pod_security, rules
from vk.daemon import finalizers
from vk.diagnose import conditions
from vk.errors import VkError
from vk.install import (
    direction,
    drain,
    enrol,
    guest,
    join,
    join_request,
    namespaces,
    preflight,
    release,
    routers,
    run_objects,
    sweep,
    waiting,
    webhook,
)
from vk.install.guest import GuestSide
from vk.install.kubeconfigs import remember_provider
from vk.install.plan import Plan
from vk.install.release import SideRelease, Target
from vk.install.waiting import Say
from vk.kube.resources import (
    NAMESPACES,
    NODES,
    SECRETS,
    Json,
)
from vk.kube.status import deleting
from vk.peering import layout
from vk.peering.conditions import Condition
from vk.peering.config import DECLARED
from vk.peering.layout import PeeringSide, annotations_of, full_name
from vk.peering.network import link_secret

HANDOVER_TIMEOUT = 330.0  # Longer than any replica may linger.
KEYS_WAIT = 90.0  # A replica of vk may first have to take over the Lease.
# The values that vk and the agent apply while they run, in either order.
_LIVE = {"offload", *(str(each.path).split(".")[0] for each in DECLARED.values() if each.live)}


async def apply(plan: Plan, say: Say) -> list[Condition]:
    """Install the peering, and wait until a request has reached its node. Raises VkError.

    Returns the failing conditions that are only warnings, as `release.install` does.
    """

    async def settle_direction() -> None:
        nonlocal plan
        plan = await direction.settle(plan, say)

    async with contextlib.AsyncExitStack() as stack:
        file = plan.flags.request
        write = stack.enter_context(join_request.writing(file)) if file else None
        await stack.enter_async_context(release.prepared(plan.targets, say, settle_direction))
        await _clear_the_way(plan)
        if plan.provider is None and not await join_request.is_accepted(plan.consumer):
            async with webhook.guard(plan.consumer, plan.options):
                await _start_vk(plan, say)
            return [await join_request.make(plan, write)]
        if file:
            say(f"warning: {join_request.already_accepted(plan.consumer)}")
        unmet = await _install(plan, say) + await _probe(plan, say)
        for each in unmet:
            if not release.keeps_pods_off(each):
                say(f"warning: {each.message}")
        if plan.options.pod_ips:
            await routers.say_blocks(plan.consumer, say)
        await _prune(plan, say)
    return unmet


async def _clear_the_way(plan: Plan) -> None:
    """Check again for pods that the change would strand, and undo an interrupted `vk unpeer`."""
    consumer, provider = plan.consumer, plan.provider
    # A pod may have arrived while the command waited at its question.
    pods = await drain.bound(consumer.api, consumer.name)
    preflight.refuse_stranded(pods, plan.before, consumer.namespaces, plan.served)
    if isinstance(provider, SideRelease):
        context = provider.api.access.context
        remember_provider(provider.name, provider.consumer_id, plan.kubeconfigs, context)
        if not plan.options.pod_security:
            await namespaces.drop_stored_level(provider)
    await _undo_unpeer(consumer, provider)


async def _install(plan: Plan, say: Say) -> list[Condition]:
    """Install the releases, in the order that the change and the direction allow."""
    consumer = plan.consumer
    async with webhook.guard(consumer, plan.options):
        if all(map(is_live, plan.targets)) and not plan.flags.invitation:
            unmet = await _install_at_once(plan, say)
        elif plan.options.dial_from == "provider":
            unmet = await _install_for_private(plan, say)
        else:
            unmet = await _install_in_turn(plan, say)
    if plan.flags.rotate_link_keys:
        await _rotate_link_keys(consumer)
    return unmet


async def _rotate_link_keys(consumer: PeeringSide) -> None:
    """Delete the consumer's keys for the link, and wait until vk has given both ends new ones."""
    path = SECRETS.at(consumer.release_namespace, link_secret(consumer.name))
    await consumer.api.delete(path)

    async def missing() -> list[str]:
        return [] if await consumer.api.metadata(path) else [path]

    if await waiting.until_none(missing, KEYS_WAIT):
        raise VkError(
            "vk has not replaced the link's keys yet, and the old ones serve until it does. "
            f"`vk status {consumer.name}` says why."
        )


async def _probe(plan: Plan, say: Say) -> list[Condition]:
    """Wait until real requests get through. Returns the failures that --allow-partial accepts."""
    consumer = plan.consumer
    # Until the old replicas exit, they receive the requests and answer with the old options.
    if await _old_replicas(consumer):
        say("Waiting for the old replicas to hand over")
        await waiting.until_none(lambda: _old_replicas(consumer), HANDOVER_TIMEOUT)
    say("Sending a request by the path that logs take")
    return await waiting.for_conditions(
        lambda: conditions.probed(consumer.api, consumer.name),
        lambda each: plan.flags.allow_partial and conditions.is_partial(each),
    )


def is_live(target: Target) -> bool:
    """Whether the target changes the release, and only in options that replace no pod."""
    old, new = target.old, target.values
    changed = {key for key in old.keys() | new.keys() if old.get(key) != new.get(key)}
    return bool(changed) and changed <= _LIVE


async def _install_at_once(plan: Plan, say: Say) -> list[Condition]:
    """Upgrade both releases together. If one fails, the other's helm still finishes."""
    partial = plan.flags.allow_partial
    installs = [release.install(each, say, partial=partial) for each in plan.targets]
    unmet = []
    for result in await asyncio.gather(*installs, return_exceptions=True):
        if isinstance(result, BaseException):
            raise result
        unmet += result
    return unmet


async def _install_in_turn(plan: Plan, say: Say) -> list[Condition]:
    """Install the provider's release, give vk its credentials, and install the consumer's."""
    consumer, provider = plan.consumer, plan.provider
    if isinstance(provider, GuestSide):
        if plan.flags.invitation:
            say(f"Accepting the invitation of {provider.name}")
        await guest.accept(provider, consumer)
    elif provider and plan.to_provider:
        await _start_agent(plan.targets[1], provider, say)
        await join_request.discard_in_provider(provider)
        await release.wait_until_working(plan.targets[1], say)
        say("Joining the provider")
        await join.carry(provider, consumer, plan.to_provider)
    await _start_vk(plan, say)
    unmet = await release.wait_until_working(plan.targets[0], say, partial=plan.flags.allow_partial)
    await join.wait(consumer)
    return unmet


async def _install_for_private(plan: Plan, say: Say) -> list[Condition]:
    """Install the consumer's release and then the provider's, and let the agent join vk.

    If an earlier version ran vk in the provider, that vk holds the Lease until its release goes.
    """
    consumer, provider = plan.consumer, plan.provider
    await _start_vk(plan, say)
    if isinstance(provider, SideRelease):
        await _start_agent(plan.targets[1], provider, say)
        say("Waiting for the provider's agent to dial vk")
        await join_request.carry(consumer, provider, plan.options.server or "")
        await release.wait_until_working(plan.targets[1], say)
    return await release.wait_until_working(plan.targets[0], say, partial=plan.flags.allow_partial)


async def _start_agent(target: Target, provider: PeeringSide, say: Say) -> None:
    """Roll out the provider's release, and delete the node's key if an earlier vk ran there."""
    await release.roll_out(target, say)
    if await provider.api.delete(SECRETS.at(provider.release_namespace, provider.keys_secret)):
        say("Deleted the node's key in the provider")


async def _start_vk(plan: Plan, say: Say) -> None:
    """Enrol the node, and roll out the consumer's release."""
    consumer, options = plan.consumer, plan.options
    say(f"Enrolling the node {consumer.name}")
    await enrol.enrol(
        consumer.api,
        enrol.key_store(consumer),
        consumer.name,
        lifetime=options.certificate_lifetime,
        endpoint=plan.to_consumer,
    )
    if not options.approve_serving:
        say("The node's serving certificate needs approval: see `kubectl get csr`")
    target = plan.targets[0]
    if not target.old:
        await _adopt_from_run(consumer, target)
    await release.roll_out(target, say)


async def _prune(plan: Plan, say: Say) -> None:
    """Delete the link's keys and the provider's namespaces that only earlier options needed."""
    consumer, provider = plan.consumer, plan.provider
    if not plan.options.network:
        for each in plan.targets:
            path = SECRETS.at(each.release.namespace, link_secret(consumer.name))
            await each.release.api.delete(path)
    await join_request.discard_other_direction(consumer, plan.options.dial_from)
    if provider is None:
        return
    if isinstance(provider, GuestSide):
        provider = await guest.signed_in(provider, consumer)
    for note in await sweep.unmapped(provider, plan.served):
        say(note)


async def _undo_unpeer(consumer: PeeringSide, provider: PeeringSide | None) -> None:
    """Undo what an interrupted `vk unpeer` has left in the way."""
    node = await consumer.api.find(NODES.named(consumer.name))
    await finalizers.withdraw_request(consumer.api, node)
    if layout.CORDON_ANNOTATION in annotations_of(node):
        await consumer.api.patch(NODES.named(consumer.name), layout.cordon(False))
    if provider is None:
        return
    # The agent cannot make these namespaces again while vk's finalizer holds a pod in them.
    terminating = filter(deleting, await provider.items(NAMESPACES, provider.selector))
    await finalizers.strip_in(provider.api, provider.selector, map(full_name, terminating))


async def _adopt_from_run(consumer: PeeringSide, target: Target) -> None:
    """Mark what a `vk run` has made as the release's own, or helm would refuse to touch it.

    Its cluster-wide objects that the release has no use for are deleted.
    """
    found = [
        (resource, obj)
        for resource in reversed(run_objects.KINDS)
        for obj in await consumer.items(resource, consumer.selector)
        if layout.HELM_NAME not in annotations_of(obj)
    ]
    rendered = filter(None, yaml.safe_load_all(await target.manifests() if found else ""))
    wanted = {(each["kind"], full_name(each)) for each in rendered}
    home = consumer.release_namespace
    marks = {
        "labels": {"app.kubernetes.io/managed-by": "Helm"},
        "annotations": {layout.HELM_NAME: consumer.name, layout.HELM_NAMESPACE: home},
    }
    for resource, obj in found:
        if (resource.kind, full_name(obj)) in wanted:
            await consumer.api.patch(resource.of(obj), {"metadata": marks})
        elif "namespace" not in obj["metadata"]:
            await consumer.api.delete(resource.of(obj))


async def _old_replicas(consumer: PeeringSide) -> list[Json]:
    """List vk's own pods that are terminating."""
    return list(filter(deleting, await consumer.replicas(consumer.release_namespace)))


async def render(plan: Plan) -> str:
    """Return what `apply` would write, as YAML. Secrets that hold keys are shown with no data."""
    parts, consumer = [], plan.consumer
    for target in reversed(plan.targets):
        api, home = target.release.api, target.namespace()
        made = [] if await api.find(NAMESPACES.of(home)) else [home]
        if target.side is consumer:
            made += map(consumer.secret, (consumer.keys_secret, layout.join_name(consumer.name)))
        elif target.side:
            made += await _new_namespaces(target.side, plan.options.pod_security)
        parts.append(f"---\n# In the {api.role}, at {api.server}\n")
        parts += [yaml.safe_dump_all(made, sort_keys=False), await target.manifests()]
    return "".join(parts)


async def _new_namespaces(provider: SideRelease, chosen: str | None) -> list[Json]:
    """Build the mapped namespaces that the agent would create."""
    level = chosen or await pod_security.likely_default_level(provider.api)
    return [
        rules.manifest(name, provider.peering, level, chosen=bool(chosen))
        for name, found in (await namespaces.check(provider.api, provider.peering)).items()
        if found is None or deleting(found)
    ]
