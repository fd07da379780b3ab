"""What a namespace holds, and which of that keeps it from being deleted."""

from collections.abc import Callable, Collection, Sequence

from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.resources import Json, Resource
from vk.kube.status import deleting

# What Kubernetes puts in every namespace, by kind and name.
_AUTOMATIC = {("ConfigMap", "kube-root-ca.crt"), ("ServiceAccount", "default")}


async def of(api: Api, namespace: str, kinds: Sequence[Resource]) -> list[tuple[Resource, Json]]:
    """List the namespace's objects of these kinds. Raises KubeError if a list fails."""
    lists = await parallel.each(lambda kind: api.items(kind.at(namespace)), kinds)
    return [(kind, obj) for kind, items in zip(kinds, lists, strict=True) for obj in items]


def must_stay(
    found: Sequence[tuple[Resource, Json]],
    owns: Callable[[Json], bool],
    with_data: Collection[Resource],
) -> list[str]:
    """Name the objects that keep their namespace from being deleted.

    They are those that neither Kubernetes made nor the peering `owns`, and those of the kinds
    `with_data`.
    """
    present = {obj["metadata"]["uid"] for _, obj in found}

    def stays(resource: Resource, obj: Json) -> bool:
        metadata = obj["metadata"]
        # An object matters only as long as its owner does, and a pod is often gone already.
        owners = metadata.get("ownerReferences") or []
        dependent = any(each["kind"] == "Pod" or each["uid"] in present for each in owners)
        automatic = (resource.kind, metadata["name"]) in _AUTOMATIC or resource.kind == "Event"
        if deleting(obj) or automatic or (dependent and resource not in with_data):
            return False
        if resource in with_data:
            return not any(each["kind"] == "Pod" for each in owners)
        return not owns(obj)

    return [f"{each.kind} {obj['metadata']['name']}" for each, obj in found if stays(each, obj)]
