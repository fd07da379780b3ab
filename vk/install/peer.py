"""`vk peer`. Every step can be repeated, so a second run finishes what a first one began."""

import dataclasses
import hashlib

import yaml

from vk.daemon import grants
from vk.errors import listed
from vk.identity.store import SecretStore
from vk.install import (
    accounts,
    enrol,
    finalizers,
    guest,
    image,
    known_providers,
    namespaces,
    network,
    pod_security,
    policies,
    rollout,
    sweep,
    values,
    verify,
    volume_setup,
    webhook,
)
from vk.install import provider as provider_half
from vk.install.guest import GuestSide
from vk.install.plan import Plan, Say
from vk.install.pod_security import CHOSEN, ENFORCE
from vk.install.release import SideRelease
from vk.install.request import PeerRequest
from vk.install.values import ACCESS_ANNOTATION
from vk.kube import parallel
from vk.kube.resources import (
    CLUSTER_ROLE_BINDINGS,
    CLUSTER_ROLES,
    NAMESPACES,
    NODES,
    PODS,
    ROLE_BINDINGS,
    ROLES,
    RUNTIME_CLASSES,
    SECRETS,
    Json,
)
from vk.kube.status import deleting
from vk.peering import layout
from vk.peering.layout import PeeringSide, annotations_of, labels_of
from vk.peering.names import CREATED_LABEL
from vk.peering.network import link_secret


async def apply(plan: Plan, say: Say) -> verify.Verified:
    """Returns once the node is Ready and a request has reached it. Raises VkError."""
    side, consumer, options = plan.daemon_side, plan.consumer, plan.request.options
    await image.try_out(plan.releases_with_pods, plan.values, say)
    say(f"Preparing namespaces: {listed(map(' -> '.join, consumer.namespaces.items()))}")
    await namespaces.wait_for_deletions(consumer, [consumer.release_namespace])
    if isinstance(plan.provider, SideRelease):
        await _prepare_provider(plan, plan.provider)
    await consumer.create_namespace()
    await finalizers.withdraw_request(consumer.api, await consumer.api.find(NODES.named(side.name)))
    await _adopt(consumer)
    chosen = values.merged(plan.values, await webhook.prepare(consumer) if options.place else {})

    kubeconfig = ""
    if isinstance(other := plan.other_side, GuestSide):
        if not other.accepted:
            say(f"Accepting the invitation of {other.name}")
        provider, kubeconfig = await guest.accept(other, consumer)
        plan = dataclasses.replace(plan, provider=provider)
    else:
        say(f"Granting rights in the {other.api.role}")
        await other.install(chosen)
        if plan.to_provider:
            kubeconfig = await accounts.kubeconfig(other, other.token_secret, plan.to_provider)
            await accounts.store(consumer, kubeconfig)
    if options.network:
        say(f"Preparing the gateway in the {other.api.role}")
        kubeconfig += await _prepare_link(plan)

    say(f"Enrolling the node {side.name}")
    await enrol.enrol(
        plan.consumer.api,
        SecretStore(side.api, side.release_namespace, side.keys_secret, side.labels),
        side.name,
        lifetime=options.certificate_lifetime,
        endpoint=plan.to_consumer,
    )

    say(f"Starting vk in the {side.api.role}, in the namespace {side.release_namespace}")
    to = plan.to_consumer
    access = hashlib.sha256(f"{kubeconfig} {to.server} {to.tls_name} {to.proxy_url}".encode())
    marked = values.merged(chosen, {"podAnnotations": {ACCESS_ANNOTATION: access.hexdigest()[:16]}})
    await _start(side, marked, say, approve_serving=options.approve_serving)
    await _uncordon(plan.consumer)

    verified = await verify.verify_node(plan, say)
    if options.network:
        say("Sending a connection over the link")
        await network.wait_for_gateway(side)
        await network.verify(consumer)
    if options.place:
        say("Waiting for the admission webhook")
        await _register_webhook(consumer, marked if side is consumer else chosen)
    await _prune(plan, say)
    return verified


async def _level(request: PeerRequest, provider: SideRelease) -> tuple[str | None, bool]:
    """The Pod Security level that was chosen, if any, and whether only new namespaces get it."""
    level = request.options.pod_security
    if request.flags.reuse and not level:
        return await provider_half.chosen_level(provider), True
    return level, False


async def _prepare_provider(plan: Plan, provider: SideRelease) -> None:
    request = plan.request
    level, keep_levels = await _level(request, provider)
    await provider_half.create_namespaces(provider, level, only_new=keep_levels)
    context = provider.api.access.context
    known_providers.remember(provider.name, provider.consumer_id, request.kubeconfigs, context)


async def _start(side: SideRelease, chosen: Json, say: Say, *, approve_serving: bool) -> None:
    stalled = [
        pod for pod in await side.replicas(side.release_namespace) if rollout.is_backing_off(pod)
    ]
    await side.install(chosen)
    # What made these pods fail may be mended now, but their next retry could be minutes away.
    for pod in stalled:
        await side.api.delete(PODS.of(pod), uid=pod["metadata"]["uid"])
    if not approve_serving:
        say("The node's serving certificate needs approval: see `kubectl get csr`")
    await rollout.wait(side.api, side.release_namespace, side.deployment)


async def _register_webhook(consumer: SideRelease, installed: Json) -> None:
    await webhook.wait_until_reached(consumer)
    if not installed["webhook"]["registered"]:
        await consumer.install(values.merged(installed, {"webhook": {"registered": True}}))
    await parallel.each(lambda each: webhook.verify(consumer, each), installed["place"])


async def render(plan: Plan) -> str:
    """What `apply` would write, as YAML. The Secrets that hold keys are shown with no data."""
    parts, options = [], plan.request.options
    for side in plan.releases:
        home = side.namespace_manifest()
        made = [] if await side.api.find(NAMESPACES.of(home)) else [home]
        if side.is_provider:
            made += await _mapped_namespaces(plan.request, side)
        names = [link_secret(side.name)] if options.network else []
        if side is plan.daemon_side:
            names += [side.keys_secret, *([side.kubeconfig_secret] if plan.to_provider else [])]
        if side is plan.consumer and options.place:
            names.append(layout.webhook_name(side.name))
        made += map(side.secret, names)
        parts.append(f"---\n# In the {side.api.role}, at {side.api.server}\n")
        parts += [yaml.safe_dump_all(made, sort_keys=False), await side.manifests(plan.values)]
    return "".join(parts)


async def _mapped_namespaces(request: PeerRequest, provider: SideRelease) -> list[Json]:
    """The provider's namespaces that `apply` would make, or give another Pod Security level."""
    chosen, keep_levels = await _level(request, provider)
    level = chosen or await pod_security.likely_default_level(provider.api)
    labels = provider.peering.labels | {CREATED_LABEL: "true", ENFORCE: level}
    marks = {"labels": labels, **({"annotations": {CHOSEN: chosen}} if chosen else {})}

    def is_due(found: Json) -> bool:
        present = labels_of(found).get(ENFORCE)
        stays = present == level or (present and keep_levels) or not provider.peering.owns(found)
        return not stays and bool(chosen or pod_security.needs_default(found))

    return [
        NAMESPACES.new({"name": name, **marks})
        for name, found in (await namespaces.check(provider.api, provider.peering)).items()
        if found is None or deleting(found) or is_due(found)
    ]


async def _adopt(side: PeeringSide) -> None:
    """Mark what `vk run` made as the release's own, or helm would refuse to touch it."""
    marks = {
        "labels": {"app.kubernetes.io/managed-by": "Helm"},
        "annotations": {layout.HELM_NAME: side.name, layout.HELM_NAMESPACE: side.release_namespace},
    }
    for resource in (RUNTIME_CLASSES, CLUSTER_ROLES, CLUSTER_ROLE_BINDINGS, ROLES, ROLE_BINDINGS):
        for obj in await side.api.items(resource.at(), {"labelSelector": side.selector}):
            if layout.HELM_NAME not in annotations_of(obj):
                await side.api.patch(resource.of(obj), {"metadata": marks})
    made = [*volume_setup.objects_of(side.name), *policies.tolerations_policy(side.name)]
    await policies.adopt(side.api, made, marks)


async def _prepare_link(plan: Plan) -> str:
    """Give both gateways their keys. Returns the kubeconfig of the one that dials, if any."""
    listener, kubeconfig = plan.other_side, ""
    if not plan.request.options.link_address:
        token_secret = f"{link_secret(listener.name)}-token"
        endpoint = plan.to_provider or plan.to_consumer
        kubeconfig = await accounts.kubeconfig(listener, token_secret, endpoint)
    await network.store_keys(
        plan.daemon_side, listener, kubeconfig, rotate=plan.request.flags.rotate_link_keys
    )
    # If this gateway cannot start, stop before vk makes new pods depend on it.
    if isinstance(listener, SideRelease):
        await network.wait_for_gateway(listener)
    return kubeconfig


async def _uncordon(consumer: PeeringSide) -> None:
    """Undo what an interrupted `vk unpeer` did."""
    path = NODES.named(consumer.name)
    if layout.CORDON_ANNOTATION in annotations_of(await consumer.api.find(path)):
        await consumer.api.patch(path, layout.cordon(False))


async def _prune(plan: Plan, say: Say) -> None:
    """Remove the Secrets, grants and namespaces that only the earlier options needed."""
    consumer, options = plan.consumer, plan.request.options
    for side in plan.releases:
        unused = [] if side is plan.daemon_side else [side.keys_secret, side.kubeconfig_secret]
        if side is consumer and not options.place:
            unused.append(layout.webhook_name(side.name))
        for name in unused:
            await side.api.delete(SECRETS.at(side.release_namespace, name))
        if not options.network:
            await network.remove(side)
    # By the suffix of their grants' names.
    optional = {"autonomy": True, "volumes": options.volumes}
    for resource in (ROLE_BINDINGS, ROLES):
        for obj in await consumer.api.items(resource.at(), {"labelSelector": consumer.selector}):
            metadata = obj["metadata"]
            suffix = metadata["name"].removeprefix(f"{grants.role_name(consumer.name)}:")
            offloaded = metadata["namespace"] in consumer.namespaces
            if suffix in optional and not (optional[suffix] and offloaded):
                await consumer.api.delete(resource.of(obj))
    if not options.volumes:
        await policies.remove(consumer.api, volume_setup.objects_of(consumer.name))
    keep = {plan.provider.release_namespace, *plan.consumer.namespaces.values()}
    for note in await sweep.unmapped(plan.provider, keep):
        say(note)
