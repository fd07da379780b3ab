"""Finds out with a dry run whether --place is in force in a namespace."""

from collections.abc import Sequence

from vk.copies.placeholders import idle_container
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import PODS
from vk.peering.layout import annotations_of
from vk.peering.names import NODE_LABEL
from vk.webhook.rules import NOT_OVERFLOWING

UNCHANGED = "a pod is admitted without the webhook's changes"


async def problem(consumer: Api, name: str, namespace: str) -> str | None:
    """Return why a new pod of the namespace would not be placed: UNCHANGED, or the refusal.

    Returns None if it would be placed, and also if something else refuses the pod, such as a quota,
    a missing namespace or the provider, as that says nothing about the webhook.
    Raises Unreachable.
    """
    pod = PODS.new({"generateName": "vk-dry-run-"}, spec={"containers": [idle_container("none")]})
    try:
        made = await consumer.create(PODS.at(namespace), pod, params={"dryRun": "All"})
    except ApiError as error:
        return error.message if f'.{name}.vk"' in error.message else None
    placed = any(each.get("key") == NODE_LABEL for each in made["spec"].get("tolerations", []))
    return None if placed or NOT_OVERFLOWING in annotations_of(made) else UNCHANGED


async def problems(consumer: Api, name: str, namespaces: Sequence[str]) -> dict[str, str]:
    """Return the `problem` of each of these namespaces that has one."""
    found = await parallel.each(lambda each: problem(consumer, name, each), namespaces)
    return {each: why for each, why in zip(namespaces, found, strict=True) if why}
