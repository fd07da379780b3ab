"""The part of `vk peer` that is particular to --place: a certificate, and its checks."""

import base64

from vk.copies.placeholders import idle_container
from vk.daemon.grants import rule
from vk.errors import VkError
from vk.identity import self_signed
from vk.install import rollout, waiting
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import PODS, SECRETS, SERVICES, WEBHOOKS, Json
from vk.peering import layout
from vk.peering.layout import PeeringSide
from vk.peering.names import NODE_LABEL

RULES = [rule("get create patch delete", WEBHOOKS.plural, "admissionregistration.k8s.io")]
ANSWER_WAIT = 30.0


def _registration(consumer: PeeringSide) -> str:
    return WEBHOOKS.named(consumer.deployment)


async def prepare(consumer: PeeringSide) -> Json:
    """Give the webhook a certificate unless it has one. Returns the chart's values for it.

    A webhook that is new, or has a new certificate, stays unregistered until it answers.
    """
    name = layout.webhook_name(consumer.name)
    secret = consumer.secret(name)
    data = (await consumer.api.find(SECRETS.of(secret)) or {}).get("data") or {}
    if not (data.get("tls.crt") and data.get("tls.key")):
        pair = self_signed.generate(name, f"{name}.{consumer.release_namespace}.svc")
        certificate, key = (base64.b64encode(each).decode() for each in pair)
        data = {"tls.crt": certificate, "tls.key": key}
        await consumer.api.apply(SECRETS.of(secret), secret | {"data": data})
    hooks = (await consumer.api.find(_registration(consumer)) or {}).get("webhooks") or []
    registered = any(each["clientConfig"].get("caBundle") == data["tls.crt"] for each in hooks)
    return {"webhook": {"caBundle": data["tls.crt"], "registered": registered}}


async def wait_until_reached(consumer: PeeringSide) -> None:
    """Returns once the API server gets an answer from the webhook. Raises VkError."""
    home, name = consumer.release_namespace, layout.webhook_name(consumer.name)
    await rollout.wait(consumer.api, home, name)

    async def failures() -> list[KubeError]:
        try:
            await consumer.api.read("GET", SERVICES.at(home, f"https:{name}:https", "proxy/readyz"))
        except KubeError as error:
            return [error]
        return []

    if failed := await waiting.until_none(failures, ANSWER_WAIT):
        raise _not_reached(consumer, str(failed[0]))


async def verify(consumer: PeeringSide, namespace: str) -> None:
    """Returns once a dry run shows that the namespace's pods are placed. Raises VkError."""
    container = idle_container("none")
    pod = PODS.new({"generateName": "vk-dry-run-"}, spec={"containers": [container]})

    async def failures() -> list[str]:
        try:
            made = await consumer.api.create(PODS.at(namespace), pod, params={"dryRun": "All"})
        except ApiError as error:
            # Any other refusal, such as a quota's, says nothing about the webhook.
            return [error.message] if f'.{consumer.name}.vk"' in error.message else []
        placed = any(each.get("key") == NODE_LABEL for each in made["spec"].get("tolerations", []))
        return [] if placed else ["a pod is admitted without its changes"]

    if failed := await waiting.until_none(failures, ANSWER_WAIT):
        await unregister(consumer)  # Or it might refuse every pod of an `always` namespace.
        raise _not_reached(consumer, failed[0])


def _not_reached(consumer: PeeringSide, cause: str) -> VkError:
    return VkError(
        f"--place is not in force, as the API server does not reach the webhook: {cause}. "
        f"Let it reach port 10250 of the pods in {consumer.release_namespace}, and run this again."
    )


async def unregister(consumer: PeeringSide) -> None:
    """An admin who may not read it cannot have made it."""
    try:
        found = await consumer.api.find(_registration(consumer))
    except ApiError as error:
        if error.status != 403:
            raise
        return
    if found and consumer.owns(found):
        await consumer.api.delete(_registration(consumer), uid=found["metadata"]["uid"])
