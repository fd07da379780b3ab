"""The part of `vk peer` that is particular to --place: making sure that the webhook answers."""

import contextlib
import logging
from collections.abc import AsyncIterator

from vk.diagnose import placement
from vk.errors import VkError
from vk.install import waiting
from vk.kube.errors import KubeError
from vk.kube.permissions import rule
from vk.kube.resources import WEBHOOKS, Json
from vk.peering.config import Options
from vk.peering.layout import PeeringSide
from vk.peering.placement import Place

log = logging.getLogger(__name__)

RULES = [rule("get create patch delete", WEBHOOKS.plural, "admissionregistration.k8s.io")]
ANSWER_WAIT = 30.0


@contextlib.asynccontextmanager
async def guard(consumer: PeeringSide, options: Options) -> AsyncIterator[None]:
    """Wrap an install of the consumer's release, and then wait until its pods are placed.

    Raises VkError if they are not. After any failure, no namespace that the install has turned to
    `always` is left refusing pods: the webhook's configuration is deleted in that case.
    """
    always = set(options.placed(Place.ALWAYS))
    path = WEBHOOKS.named(consumer.deployment)
    new = always - _failing_closed(await consumer.api.find(path)) if always else set()
    try:
        yield
        if options.dynamic_namespaces or options.pod_ips:
            await _wait_until_trusted(consumer)
        await _wait_until_placed(consumer, options.placed(Place.ALWAYS, Place.OVERFLOW))
    except BaseException:
        if new:
            await _unregister_if_refusing(consumer, new)
        raise


def _failing_closed(registration: Json | None) -> set[str]:
    """Return the namespaces whose pods are refused while the webhook does not answer."""
    return {
        namespace
        for hook in (registration or {}).get("webhooks") or []
        if hook["failurePolicy"] == "Fail"
        for expression in hook["namespaceSelector"].get("matchExpressions") or []
        if (expression["key"], expression["operator"]) == ("kubernetes.io/metadata.name", "In")
        for namespace in expression.get("values") or []
    }


async def _wait_until_trusted(consumer: PeeringSide) -> None:
    """Wait until each webhook has vk's certificate. There may be no namespace to try it in."""

    async def untrusted() -> list[str]:
        hooks = (await consumer.api.get(WEBHOOKS.named(consumer.deployment)))["webhooks"]
        return [hook["name"] for hook in hooks if not hook["clientConfig"].get("caBundle")]

    if await waiting.until_none(untrusted, ANSWER_WAIT):
        raise VkError(
            f"vk has not given its webhook a certificate yet. `vk status {consumer.name}` says why."
        )


async def _wait_until_placed(consumer: PeeringSide, namespaces: list[str]) -> None:
    """Wait until the webhook acts on pods in each namespace. Raises VkError after ANSWER_WAIT."""
    problems = dict.fromkeys(namespaces, "")

    async def unplaced() -> list[str]:
        nonlocal problems
        problems = await placement.problems(consumer.api, consumer.name, list(problems))
        return list(problems.values())

    if causes := await waiting.until_none(unplaced, ANSWER_WAIT):
        raise VkError(
            f"--place is not in force, as the API server does not reach the webhook: {causes[0]}. "
            f"Let it reach port 10250 of the pods in {consumer.release_namespace}, "
            "and run this again."
        )


async def _unregister_if_refusing(consumer: PeeringSide, namespaces: set[str]) -> None:
    """Delete the webhook's configuration if it refuses the pods of any of these namespaces."""
    api, path = consumer.api, WEBHOOKS.named(consumer.deployment)
    try:
        found = await api.find(path)
        if not found or not consumer.owns(found) or not namespaces & _failing_closed(found):
            return
        # A configuration with no caBundle refuses pods, even if a dry run is too early to show it.
        trusted = all(hook["clientConfig"].get("caBundle") for hook in found["webhooks"])
        for namespace in sorted(namespaces):
            if not trusted or await placement.problem(api, consumer.name, namespace):
                await api.delete(path, uid=found["metadata"]["uid"])
                log.warning("--place is off until this command succeeds, or it would refuse pods")
                return
    except KubeError as error:
        log.warning(
            "new pods may be refused until this command succeeds, or you run "
            "`kubectl delete mutatingwebhookconfiguration %s`: %s",
            consumer.deployment,
            error,
        )
