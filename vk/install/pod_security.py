"""The Pod Security level of the namespaces that vk makes in the provider."""

import asyncio
import contextlib
import hashlib
import logging

from vk.errors import VkError
from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import NAMESPACES, PODS, Json
from vk.kube.status import deleting
from vk.peering.layout import annotations_of, full_name, labels_of

log = logging.getLogger(__name__)

ENFORCE = "pod-security.kubernetes.io/enforce"
CHOSEN = "vk/pod-security"  # An annotation, present if the level came from --pod-security.
PROBE_LABEL = "vk/probe"  # On the empty namespace in which the provider's default is tried.
ACCOUNT_WAIT = 30.0  # For the provider to give a new namespace its default ServiceAccount.


def needs_default(namespace: Json | None) -> bool:
    """Whether it has no level yet, or one from a --pod-security that is no longer given."""
    return ENFORCE not in labels_of(namespace) or CHOSEN in annotations_of(namespace)


async def default_level(provider: Api, name: str, consumer_id: str) -> str:
    """`baseline`, or the provider's default if that is stricter. Raises VkError.

    The API does not publish its default, and any label on a namespace hides it. So it is tried
    in an empty namespace of its own, where no pod is ever offloaded.
    """
    await remove_probes(provider, name, consumer_id)
    labels = {PROBE_LABEL: _probe_id(name, consumer_id)}
    try:
        body = NAMESPACES.new({"generateName": "vk-probe-", "labels": labels})
        scratch = await provider.create(NAMESPACES.at(), body)
        try:
            refused = await _refuses_root(provider, scratch["metadata"]["name"])
        finally:
            await _remove(provider, scratch)
    except ApiError as error:
        raise VkError(
            f"cannot learn the provider's Pod Security level: {error.message}. "
            "Give one with --pod-security."
        ) from None
    return "restricted" if refused else "baseline"


async def likely_default_level(provider: Api) -> str:
    """As `default_level`, for --dry-run, which may make no namespace to try the default in.

    It is tried in one of Kubernetes' own namespaces that has no level, if there is one.
    """
    for name in ("default", "kube-public"):
        with contextlib.suppress(ApiError):
            if ENFORCE not in labels_of(await provider.get(NAMESPACES.named(name))):
                return "restricted" if await _refuses_root(provider, name) else "baseline"
    return "baseline"


async def remove_probes(provider: Api, name: str, consumer_id: str) -> None:
    """Delete the empty namespaces that a killed `default_level` has left. Errors are ignored."""
    query = {"labelSelector": f"{PROBE_LABEL}={_probe_id(name, consumer_id)}"}
    with contextlib.suppress(KubeError):
        for each in await provider.items(NAMESPACES.at(), query):
            if not deleting(each):
                await _remove(provider, each)


async def _remove(provider: Api, namespace: Json) -> None:
    try:
        await provider.delete(NAMESPACES.of(namespace), uid=namespace["metadata"]["uid"])
    except KubeError as error:
        log.warning("delete the provider's empty namespace %s: %s", full_name(namespace), error)


def _probe_id(name: str, consumer_id: str) -> str:
    return hashlib.sha256(f"{name} {consumer_id}".encode()).hexdigest()[:16]


async def _refuses_root(provider: Api, namespace: str) -> bool:
    """Dry-run a pod that only `restricted` refuses. Raises KubeError if it was never judged."""
    container = {"name": "probe", "image": "probe", "securityContext": {"runAsUser": 0}}
    pod = PODS.new({"generateName": "vk-probe-"}, spec={"containers": [container]})
    deadline = asyncio.get_running_loop().time() + ACCOUNT_WAIT
    backoff = Backoff(0.05)
    while True:
        try:
            await provider.create(PODS.at(namespace), pod, params={"dryRun": "All"})
        except ApiError as error:
            if 'PodSecurity "restricted' in error.message:
                return True
            too_early = "service account" in error.message
            if too_early and asyncio.get_running_loop().time() < deadline:
                await backoff.wait()
                continue
            # A refusal by a quota or a webhook means that Pod Security let the pod through.
            never_tried = ("service account", "being terminated", "cannot create resource")
            if error.status not in (400, 403, 422) or any(t in error.message for t in never_tried):
                raise
        return False
