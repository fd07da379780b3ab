"""What would be lost with a namespace that vk made."""

from collections.abc import Collection, Sequence

from vk.identity.authorities import ROOT
from vk.kube import parallel
from vk.kube.resources import Json, Resource
from vk.kube.status import deleting
from vk.peering.layout import PeeringSide

# What Kubernetes puts in every namespace, by kind and name.
_AUTOMATIC = {("ConfigMap", ROOT), ("ServiceAccount", "default")}


def must_stay(
    found: Sequence[tuple[Resource, Json]], side: PeeringSide, precious: Collection[Resource]
) -> list[str]:
    """Name the objects of a namespace that neither vk nor Kubernetes made, or are `precious`."""
    present = {obj["metadata"]["uid"] for _, obj in found}

    def stays(resource: Resource, obj: Json) -> bool:
        metadata = obj["metadata"]
        # An object matters only as long as its owner does, and a pod is often gone already.
        owners = metadata.get("ownerReferences") or []
        dependent = any(each["kind"] == "Pod" or each["uid"] in present for each in owners)
        automatic = (resource.kind, metadata["name"]) in _AUTOMATIC or resource.kind == "Event"
        if deleting(obj) or automatic or (dependent and resource not in precious):
            return False
        if resource in precious:
            return not any(each["kind"] == "Pod" for each in owners)
        return not side.owns(obj)

    return [f"{each.kind} {obj['metadata']['name']}" for each, obj in found if stays(each, obj)]


async def reason_to_keep(
    side: PeeringSide, namespace: str, resources: Sequence[Resource], precious: Collection[Resource]
) -> list[str]:
    """List a namespace, and name what must stay there. Raises KubeError if a list fails."""
    lists = await parallel.each(lambda resource: side.api.items(resource.at(namespace)), resources)
    found = [(each, obj) for each, items in zip(resources, lists, strict=True) for obj in items]
    return must_stay(found, side, precious)
