"""Carrying out a plan. Every step can be repeated, so a second run finishes what a first began."""

import base64
import hashlib
import json

import yaml

from vk import layout
from vk.errors import VkError, listed
from vk.identity.store import SecretStore
from vk.install import batch, enrol, finalizers, namespaces, proof, rollout, sweep, values, waiting
from vk.install.helm import one_context
from vk.install.plan import Plan, Say
from vk.install.pod_security import ENFORCE
from vk.install.routes import Route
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
from vk.layout import Side, annotations_of
from vk.names import CERTIFICATE_LIFETIME, CREATED_LABEL

TOKEN_WAIT = 60.0
# On vk's pods, which read their way to each cluster only when they start.
ACCESS_ANNOTATION = "vk/access"


async def apply(plan: Plan, say: Say) -> list[str]:
    """Returns once the node is Ready and a request has reached it. Raises VkError.

    The result is what would still keep pods off the node, each with its remedy.
    """
    host, other, consumer = plan.host, plan.other, plan.consumer
    say(f"Preparing namespaces: {listed(map(' -> '.join, plan.wish.namespaces.items()))}")
    await namespaces.await_departures(consumer, [consumer.home])
    await namespaces.await_departures(
        plan.provider, [plan.provider.home, *plan.wish.namespaces.values()]
    )
    await finalizers.withdraw_request(consumer.api, await consumer.api.find(NODES.named(host.name)))
    await namespaces.ensure(plan.provider.api, plan.peering, plan.wish.pod_security)
    for side in (other, host):
        if await side.api.find(NAMESPACES.named(side.home)) is None:
            await side.api.create(NAMESPACES.at(), _home(side))
    await _adopt(plan)

    say(f"Granting rights in the {other.api.role}")
    await plan.release(other).install(layout.CHART, plan.values(other))
    kubeconfig = await _store_kubeconfig(plan, plan.to_provider) if plan.to_provider else ""

    say(f"Enrolling the node {host.name}")
    await enrol.enrol(
        plan.consumer.api,
        SecretStore(host.api, host.home, host.keys_secret, host.labels),
        host.name,
        lifetime=plan.shared_values.get("certificateLifetime", CERTIFICATE_LIFETIME),
        route=plan.to_consumer,
    )

    say(f"Starting vk in the {host.api.role}, in the namespace {host.home}")
    way = plan.to_consumer
    access = hashlib.sha256(f"{kubeconfig} {way.server} {way.tls_name} {way.proxy_url}".encode())
    marked = {"podAnnotations": {ACCESS_ANNOTATION: access.hexdigest()[:16]}}
    stalled = [pod for pod in await host.replicas(host.home) if rollout.is_backing_off(pod)]
    await plan.release(host).install(layout.CHART, values.merged(plan.values(host), marked))
    for pod in stalled:  # What held them up may be mended now, and their next try minutes away.
        await host.api.delete(PODS.of(pod), uid=pod["metadata"]["uid"])
    if plan.shared_values.get("approveServing") is False:
        say("The node's serving certificate needs approval: see `kubectl get csr`")
    await rollout.wait(host.api, host.home, host.deployment)
    await _uncordon(plan.consumer)

    obstacles = await proof.prove(plan, say)
    await _prune(plan, say)
    return obstacles


async def render(plan: Plan) -> str:
    """What `apply` would write, as YAML. The Secrets that hold keys are shown with no data."""
    parts = []
    for side in (plan.other, plan.host):
        made = [_home(side)]
        for name in plan.wish.namespaces.values() if side.is_provider else ():
            labels = plan.peering.labels | {CREATED_LABEL: "true"}
            made.append(NAMESPACES.new({"name": name, "labels": labels}))
        found = await batch.each(side.api.find, map(NAMESPACES.of, made))
        made = [each for each, present in zip(made, found, strict=True) if present is None]
        if side is plan.host:
            names = [side.keys_secret, *([side.kubeconfig_secret] if plan.to_provider else [])]
            made += [_secret(side, name) for name in names]
        parts.append(f"---\n# In the {side.api.role}, at {side.api.server}\n")
        parts += [yaml.safe_dump_all(made, sort_keys=False), await plan.manifests(side)]
    return "".join(parts)


def _home(side: Side) -> Json:
    labels = side.labels | {CREATED_LABEL: "true", ENFORCE: "restricted"}
    return NAMESPACES.new({"name": side.home, "labels": labels})


def _secret(side: Side, name: str) -> Json:
    return SECRETS.new({"namespace": side.home, "name": name, "labels": side.labels})


async def _adopt(plan: Plan) -> None:
    """Hand helm what `vk run` made under the same names, which it would refuse to touch."""
    side = plan.consumer
    marks = {
        "labels": {"app.kubernetes.io/managed-by": "Helm"},
        "annotations": {layout.HELM_NAME: side.name, layout.HELM_NAMESPACE: side.home},
    }
    for resource in (RUNTIME_CLASSES, CLUSTER_ROLES, CLUSTER_ROLE_BINDINGS, ROLES, ROLE_BINDINGS):
        for obj in await side.api.items(resource.at(), {"labelSelector": side.selector}):
            if layout.HELM_NAME not in annotations_of(obj):
                await side.api.patch(resource.of(obj), {"metadata": marks})


async def _store_kubeconfig(plan: Plan, route: Route) -> str:
    """Give vk in the consumer the token of its account in the provider. Returns the file."""
    provider, consumer = plan.provider, plan.consumer
    data: Json = {}

    async def missing() -> set[str]:
        secret = await provider.api.get(SECRETS.at(provider.home, provider.token_secret))
        data.update(secret.get("data") or {})
        return {"token"} - data.keys()

    if await waiting.until_none(missing, TOKEN_WAIT):
        raise VkError(
            f"the provider puts no token in the Secret {provider.home}/{provider.token_secret}. "
            "Check that its controller-manager runs, or use --run-on provider, which needs none."
        )
    cluster = {
        "server": route.server,
        "certificate-authority-data": base64.b64encode(route.ca).decode() if route.ca else None,
        "tls-server-name": route.tls_name,
        "proxy-url": route.proxy_url,
    }
    user = {"token": base64.b64decode(data["token"]).decode()}
    kubeconfig = json.dumps(one_context(cluster, user))
    secret = _secret(consumer, consumer.kubeconfig_secret)
    secret["data"] = {"kubeconfig": base64.b64encode(kubeconfig.encode()).decode()}
    await consumer.api.apply(SECRETS.of(secret), secret)
    return kubeconfig


async def _uncordon(consumer: Side) -> None:
    """Undo what an interrupted `vk unpeer` did."""
    path = NODES.named(consumer.name)
    if layout.CORDON_ANNOTATION in annotations_of(await consumer.api.find(path)):
        await consumer.api.patch(path, layout.cordon(False))


async def _prune(plan: Plan, say: Say) -> None:
    """Remove what earlier options needed, and these do not."""
    consumer, other = plan.consumer, plan.other
    for name in (other.keys_secret, other.kubeconfig_secret):
        await other.api.delete(SECRETS.at(other.home, name))
    autonomous = plan.wish.namespaces if plan.shared_values.get("autonomy") else ()
    for resource in (ROLE_BINDINGS, ROLES):
        for obj in await consumer.api.items(resource.at(), {"labelSelector": consumer.selector}):
            metadata = obj["metadata"]
            if metadata["name"].endswith(":autonomy") and metadata["namespace"] not in autonomous:
                await consumer.api.delete(resource.of(obj))
    keep = {plan.provider.home, *plan.wish.namespaces.values()}
    for note in await sweep.unmapped(plan.provider, keep):
        say(note)
