"""`vk peer`. Every step can be repeated, so a second run finishes what a first one began."""

import base64
import contextlib
import hashlib
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from vk import config, grants, layout
from vk.errors import VkError, listed
from vk.identity.store import SecretStore
from vk.install import (
    accounts,
    enrol,
    finalizers,
    namespaces,
    network,
    rollout,
    sweep,
    values,
    verify,
    volume_setup,
)
from vk.install import plan as planning
from vk.install import provider as provider_half
from vk.install.addresses import ApiEndpoint
from vk.install.kubeconfigs import Kubeconfigs
from vk.install.plan import PeerRequest, Plan, Say
from vk.kube import parallel
from vk.kube.api import Api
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
)
from vk.layout import PeeringSide, annotations_of
from vk.names import CREATED_LABEL, parse_offload
from vk.network import link_secret

# A hash of the addresses and the token, on vk's pods. They read those only when they start,
# so a change has to replace the pods.
ACCESS_ANNOTATION = "vk/access"


@contextlib.asynccontextmanager
async def planned(
    name: str,
    kubeconfigs: Kubeconfigs,
    say: Say,
    *,
    offload: Sequence[str],
    given: Mapping[str, Any],
    image: str | None,
    files: Iterable[Path],
    run_on: str | None,
    remote_server: str | None,
    rotate_link_keys: bool = False,
    allow_partial: bool,
) -> AsyncIterator[Plan]:
    """Check everything, and yield a plan to `apply` or `render`. Raises VkError.

    `given` holds the fields of `Options` that flags have set.
    """
    parse_offload(name, offload)  # A mistake in a flag is reported before one in a kubeconfig.
    chosen = values.combine(files, config.to_values(given) | {"image": image})
    options = config.Options(**{**given, **config.from_values(chosen)})
    if rotate_link_keys and not options.network:
        raise VkError("--rotate-link-keys has no use without the gateways. Add --network.")
    consumer, provider = kubeconfigs.consumer(), kubeconfigs.provider()
    kubeconfigs.require_one_named()
    mapped = parse_offload(name, offload or [consumer.namespace])
    request = PeerRequest(
        name,
        mapped,
        chosen,
        options,
        run_on,
        remote_server,
        allow_partial,
        kubeconfigs.ambiguity(),
        rotate_link_keys,
    )
    async with Api(consumer) as admin, Api(provider) as remote:
        yield await planning.make(request, admin, remote, say)


async def apply(plan: Plan, say: Say) -> list[str]:
    """Returns once the node is Ready and a request has reached it. Raises VkError.

    The result is what would still keep pods off the node, each with its remedy.
    """
    side, other, consumer = plan.daemon_side, plan.other_side, plan.consumer
    options = plan.request.options
    say(f"Preparing namespaces: {listed(map(' -> '.join, consumer.namespaces.items()))}")
    await namespaces.wait_for_deletions(consumer, [consumer.release_namespace])
    await provider_half.create_namespaces(plan.provider, options)
    await consumer.create_namespace()
    await finalizers.withdraw_request(consumer.api, await consumer.api.find(NODES.named(side.name)))
    await _adopt(consumer)

    say(f"Granting rights in the {other.api.role}")
    await other.install(plan.values)
    kubeconfig = await _store_kubeconfig(plan, plan.to_provider) if plan.to_provider else ""
    if options.network:
        say(f"Starting the gateway in the {other.api.role}")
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
    marked = {"podAnnotations": {ACCESS_ANNOTATION: access.hexdigest()[:16]}}
    stalled = [
        pod for pod in await side.replicas(side.release_namespace) if rollout.is_backing_off(pod)
    ]
    await side.install(values.merged(plan.values, marked))
    # What made these pods fail may be mended now, but their next retry could be minutes away.
    for pod in stalled:
        await side.api.delete(PODS.of(pod), uid=pod["metadata"]["uid"])
    if not options.approve_serving:
        say("The node's serving certificate needs approval: see `kubectl get csr`")
    await rollout.wait(side.api, side.release_namespace, side.deployment)
    await _uncordon(plan.consumer)

    obstacles = await verify.verify_node(plan, say)
    if options.network:
        say("Sending a connection over the link")
        await network.wait_for_gateway(side)
        await network.verify(consumer)
    await _prune(plan, say)
    return obstacles


async def render(plan: Plan) -> str:
    """What `apply` would write, as YAML. The Secrets that hold keys are shown with no data."""
    parts = []
    for side in (plan.other_side, plan.daemon_side):
        made = [side.namespace_manifest()]
        for name in plan.consumer.namespaces.values() if side.is_provider else ():
            labels = side.peering.labels | {CREATED_LABEL: "true"}
            made.append(NAMESPACES.new({"name": name, "labels": labels}))
        found = await parallel.each(side.api.find, map(NAMESPACES.of, made))
        made = [each for each, present in zip(made, found, strict=True) if present is None]
        names = [link_secret(side.name)] if plan.request.options.network else []
        if side is plan.daemon_side:
            names += [side.keys_secret, *([side.kubeconfig_secret] if plan.to_provider else [])]
        made += map(side.secret, names)
        parts.append(f"---\n# In the {side.api.role}, at {side.api.server}\n")
        parts += [yaml.safe_dump_all(made, sort_keys=False), await side.manifests(plan.values)]
    return "".join(parts)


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
    await volume_setup.adopt(side.api, side.name, marks)


async def _store_kubeconfig(plan: Plan, endpoint: ApiEndpoint) -> str:
    """Give vk in the consumer the token of its account in the provider. Returns the file."""
    provider, consumer = plan.provider, plan.consumer
    kubeconfig = await accounts.kubeconfig(provider, provider.token_secret, endpoint)
    secret = consumer.secret(consumer.kubeconfig_secret)
    secret["data"] = {"kubeconfig": base64.b64encode(kubeconfig.encode()).decode()}
    await consumer.api.apply(SECRETS.of(secret), secret)
    return kubeconfig


async def _prepare_link(plan: Plan) -> str:
    """Give both gateways their keys. Returns the kubeconfig of the one that dials, if any."""
    listener, kubeconfig = plan.other_side, ""
    if not plan.request.options.link_address:
        token_secret = f"{link_secret(listener.name)}-token"
        endpoint = plan.to_provider or plan.to_consumer
        kubeconfig = await accounts.kubeconfig(listener, token_secret, endpoint)
    await network.store_keys(
        plan.daemon_side, listener, kubeconfig, rotate=plan.request.rotate_link_keys
    )
    # If this gateway cannot start, stop before vk makes new pods depend on it.
    await network.wait_for_gateway(listener)
    return kubeconfig


async def _uncordon(consumer: PeeringSide) -> None:
    """Undo what an interrupted `vk unpeer` did."""
    path = NODES.named(consumer.name)
    if layout.CORDON_ANNOTATION in annotations_of(await consumer.api.find(path)):
        await consumer.api.patch(path, layout.cordon(False))


async def _prune(plan: Plan, say: Say) -> None:
    """Remove the Secrets, grants and namespaces that only the earlier options needed."""
    consumer, other = plan.consumer, plan.other_side
    for name in (other.keys_secret, other.kubeconfig_secret):
        await other.api.delete(SECRETS.at(other.release_namespace, name))
    for side in () if plan.request.options.network else (consumer, plan.provider):
        await network.remove(side)
    options = plan.request.options
    # By the suffix of their grants' names.
    optional = {"autonomy": options.autonomy, "volumes": options.volumes}
    for resource in (ROLE_BINDINGS, ROLES):
        for obj in await consumer.api.items(resource.at(), {"labelSelector": consumer.selector}):
            metadata = obj["metadata"]
            suffix = metadata["name"].removeprefix(f"{grants.role_name(consumer.name)}:")
            offloaded = metadata["namespace"] in consumer.namespaces
            if suffix in optional and not (optional[suffix] and offloaded):
                await consumer.api.delete(resource.of(obj))
    if not options.volumes:
        await volume_setup.remove(consumer.api, consumer.name)
    keep = {plan.provider.release_namespace, *plan.consumer.namespaces.values()}
    for note in await sweep.unmapped(plan.provider, keep):
        say(note)
