"""The provider's namespaces of a peering."""

import asyncio
import contextlib

from vk.errors import VkError
from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import CONFIG_MAPS, NAMESPACES, PODS, ROLE_BINDINGS, Json
from vk.names import CONSUMER_LABEL, CREATED_LABEL, PEERING_LABEL, Peering

ENFORCE = "pod-security.kubernetes.io/enforce"
CHOSEN = "vk/pod-security"  # Marks a level that the user chose, as against one worked out.
ACCOUNT_WAIT = 30.0  # For the provider to give a new namespace its default ServiceAccount.


async def check(provider: Api, peering: Peering) -> dict[str, Json | None]:
    """Each mapped namespace as it is now. Raises VkError if one cannot be used."""
    found = {}
    for local, remote in peering.namespaces.items():
        found[remote] = namespace = await provider.find(NAMESPACES.named(remote))
        if namespace is None:
            continue
        owner = (namespace["metadata"].get("labels") or {}).get(PEERING_LABEL)
        if owner and not peering.owns(namespace):
            whose = "another consumer" if owner == peering.name else f"the peering {owner}"
            raise VkError(
                f"the provider's namespace {remote} belongs to {whose}. "
                f"Choose another with --offload {local}=REMOTE."
            )
        if namespace["metadata"].get("deletionTimestamp"):
            raise VkError(
                f"the provider's namespace {remote} is being deleted. Try again once it is gone."
            )
        if not owner and (tenant := await _other_tenant(provider, peering, remote)):
            raise VkError(
                f"another peering, {tenant}, uses the provider's namespace {remote}, and each "
                f"could read the other's Secrets. Choose another with --offload {local}=REMOTE."
            )
    return found


async def _other_tenant(provider: Api, peering: Peering, namespace: str) -> str | None:
    """A namespace that vk did not make has no label, so look at what is in it."""
    for resource in (ROLE_BINDINGS, CONFIG_MAPS):
        try:
            found = await provider.items(resource.at(namespace), {"labelSelector": CONSUMER_LABEL})
        except ApiError as error:
            if error.status != 403:
                raise
            continue
        for obj in found:
            if not peering.owns(obj):
                return str(obj["metadata"]["labels"].get(PEERING_LABEL, "unnamed"))
    return None


async def ensure(provider: Api, peering: Peering, pod_security: str | None = None) -> None:
    """Create what is missing. A namespace that was there before is left exactly as it is."""
    for name, namespace in (await check(provider, peering)).items():
        if namespace is None:
            labels = {**peering.labels, CREATED_LABEL: "true"}
            body = NAMESPACES.new({"name": name, "labels": labels})
            namespace = await provider.create(NAMESPACES.at(), body)
        if not peering.owns(namespace):
            continue
        metadata = namespace["metadata"]
        if pod_security:
            await _enforce(provider, name, pod_security, chosen=True)
        elif ENFORCE not in metadata["labels"] or CHOSEN in (metadata.get("annotations") or {}):
            # Any label overrides the provider's default, which shows only while there is none.
            try:
                await _enforce(provider, name, None)
                await _enforce(provider, name, await _default_level(provider, name))
            except BaseException:
                if old := metadata["labels"].get(ENFORCE):
                    with contextlib.suppress(KubeError):
                        await _enforce(provider, name, old, chosen=True)
                raise


async def _enforce(provider: Api, name: str, level: str | None, *, chosen: bool = False) -> None:
    metadata = {"labels": {ENFORCE: level}, "annotations": {CHOSEN: level if chosen else None}}
    await provider.patch(NAMESPACES.named(name), {"metadata": metadata})


async def _default_level(provider: Api, namespace: str) -> str:
    """The API does not publish its default, so dry-run a pod that only `restricted` refuses."""
    container = {"name": "probe", "image": "probe", "securityContext": {"runAsUser": 0}}
    pod = PODS.new({"generateName": "vk-probe-"}, spec={"containers": [container]})
    deadline = asyncio.get_running_loop().time() + ACCOUNT_WAIT
    backoff = Backoff(0.05)
    while True:
        try:
            await provider.create(PODS.at(namespace), pod, params={"dryRun": "All"})
        except ApiError as error:
            if 'PodSecurity "restricted' in error.message:
                return "restricted"
            waiting = "service account" in error.message
            if waiting and asyncio.get_running_loop().time() < deadline:
                await backoff.wait()
                continue
            # A quota or a webhook speaks only after Pod Security has let the pod through.
            if waiting or error.status not in (400, 403, 422):
                raise VkError(
                    f"cannot learn the provider's Pod Security level: {error.message}. "
                    "Give one with --pod-security."
                ) from None
        return "baseline"
