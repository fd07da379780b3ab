"""Listing and evicting the node's pods."""

from vk.copies.marks import record_on
from vk.copies.placeholders import is_placeholder
from vk.errors import VkError, listed
from vk.install import waiting
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, Json
from vk.kube.status import deleting, finished
from vk.peering.layout import full_name


async def bound(consumer: Api, name: str) -> list[Json]:
    """List the pods that are bound to the node `name`."""
    return await consumer.items(PODS.at(), {"fieldSelector": f"spec.nodeName={name}"})


async def at_stake(consumer: Api, name: str) -> list[Json]:
    """List the node's pods that are doing work: not finished, deleted or placeholders."""
    return [
        pod
        for pod in await bound(consumer, name)
        if not (finished(pod) or deleting(pod) or is_placeholder(pod))
        and (record_on(pod) or not _is_daemon(pod))
    ]


async def evict(consumer: Api, name: str, timeout: float) -> None:
    """Evict the pods as `kubectl drain` does, within their disruption budgets. Raises VkError."""

    async def refused() -> list[str]:
        """Try to evict each pod but a DaemonSet's, and name those whose eviction got a 429."""
        causes = []
        # A DaemonSet would replace an evicted pod, so its pod is deleted later, with the Node.
        for pod in [pod for pod in await at_stake(consumer, name) if not _is_daemon(pod)]:
            metadata = pod["metadata"]
            eviction = {
                "apiVersion": "policy/v1",
                "kind": "Eviction",
                "metadata": {"name": metadata["name"], "namespace": metadata["namespace"]},
                "deleteOptions": {"preconditions": {"uid": metadata["uid"]}},
            }
            try:
                await consumer.create(PODS.of(pod, "eviction"), eviction)
            except ApiError as error:
                if error.status == 429:
                    causes.append(full_name(pod))
                elif error.status not in (404, 409):
                    raise
        return causes

    if left := await waiting.until_none(refused, timeout):
        raise VkError(
            f"after {timeout:g} s, a disruption budget still keeps {listed(left)} on the node, "
            "which stays cordoned. Make room for them elsewhere and run this again, or use --force."
        )


def _is_daemon(pod: Json) -> bool:
    """Whether a DaemonSet owns the pod."""
    return any(each["kind"] == "DaemonSet" for each in pod["metadata"].get("ownerReferences") or [])
