"""Removing what bears a peering's labels, and nothing else."""

import functools
from collections.abc import Collection, Iterable

from vk import layout
from vk.errors import listed
from vk.identity.authorities import ROOT
from vk.install import finalizers, volume_data
from vk.install.rollout import DEPLOYMENTS
from vk.kube import parallel
from vk.kube.resources import (
    BUDGETS,
    CLAIMS,
    CLUSTER_ROLE_BINDINGS,
    CLUSTER_ROLES,
    CONFIG_MAPS,
    ENDPOINT_SLICES,
    NAMESPACES,
    PODS,
    ROLE_BINDINGS,
    ROLES,
    SECRETS,
    SERVICE_ACCOUNTS,
    SERVICES,
    Json,
    Resource,
)
from vk.kube.status import deleting, finished
from vk.layout import PeeringSide, full_name, labels_of
from vk.names import CONSUMER_LABEL, CREATED_LABEL, PEERING_LABEL
from vk.reflect import KINDS, Claims, Kind

JOBS = Resource("batch/v1", "Job", "jobs")
POLICIES = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
# Argo CD and `helm template` leave no release to uninstall, so the chart's objects are swept too.
_OF_THE_CHART = (BUDGETS, POLICIES, SERVICES, SECRETS, ROLE_BINDINGS, ROLES, SERVICE_ACCOUNTS, JOBS)
CLUSTER_WIDE = (CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES)
# The slices that Kubernetes makes for a Service inherit its labels, and are deleted with it.
_NOT_GENERATED = (
    "endpointslice.kubernetes.io/managed-by notin "
    "(endpointslice-controller.k8s.io,endpointslicemirroring-controller.k8s.io)"
)
# A namespace is not deleted while it holds somebody else's object of one of these kinds.
_WORTH_KEEPING = (
    *(CLAIMS, PODS, SERVICES, CONFIG_MAPS, SECRETS, DEPLOYMENTS, JOBS),
    Resource("apps/v1", "StatefulSet", "statefulsets"),
    Resource("apps/v1", "DaemonSet", "daemonsets"),
    Resource("batch/v1", "CronJob", "cronjobs"),
)


def never_swept(kinds: Iterable[type[Kind]]) -> list[Resource]:
    """The resources whose copies may hold the only copy of some data."""
    return [each for kind in kinds if not kind.disposable for each in kind.resources]


def swept(kinds: Collection[type[Kind]]) -> list[Resource]:
    """The namespaced resources, other than pods, whose objects are removed with a peering."""
    found = dict.fromkeys((*_OF_THE_CHART, *(each for kind in kinds for each in kind.resources)))
    return [each for each in found if each not in never_swept(kinds)]


_ALL_KINDS: tuple[type[Kind], ...] = (*KINDS, Claims)
NAMESPACED = swept(_ALL_KINDS)


def keeps_namespace(
    resource: Resource, obj: Json, *, ours: bool, kinds: Iterable[type[Kind]]
) -> bool:
    """Whether deleting the object's namespace would lose something that must stay."""
    metadata = obj["metadata"]
    # What a pod owns, such as an ephemeral volume, matters only as long as that pod does.
    of_a_pod = any(owner["kind"] == "Pod" for owner in metadata.get("ownerReferences") or [])
    automatic = resource is CONFIG_MAPS and metadata["name"] == ROOT
    if deleting(obj) or of_a_pod or automatic:
        return False
    return not ours or resource in never_swept(kinds)


async def find(side: PeeringSide, resource: Resource) -> list[Json]:
    selector = f"{side.selector},{_NOT_GENERATED}" if resource is ENDPOINT_SLICES else side.selector
    return await side.api.items(resource.at(), {"labelSelector": selector})


async def delete(
    side: PeeringSide, resources: Iterable[Resource], spare: Collection[str] = ()
) -> None:
    """Delete the peering's objects of these kinds, except in the namespaces `spare`."""
    for resource in resources:
        found = await find(side, resource)
        doomed = [obj for obj in found if obj["metadata"].get("namespace") not in spare]
        if resource is PODS:
            await finalizers.strip(side.api, doomed)
        await parallel.each(functools.partial(_delete, side, resource), doomed)


async def _delete(side: PeeringSide, resource: Resource, obj: Json) -> None:
    await side.api.delete(resource.of(obj), uid=obj["metadata"]["uid"])


async def namespaces(side: PeeringSide, spare: Collection[str] = ()) -> list[str]:
    """Delete the namespaces that the peering made. Returns a note on each that has to stay."""

    async def remove(namespace: Json) -> str | None:
        name = namespace["metadata"]["name"]
        if name in spare or deleting(namespace) or CREATED_LABEL not in labels_of(namespace):
            return None
        if others := await _must_stay(side, name):
            # Without vk's labels, it is treated from now on like any namespace of the admin's.
            # While it has the peering's data it keeps them, so that no other peering gets it.
            marks = dict.fromkeys(
                (*layout.APP_LABELS, PEERING_LABEL, CONSUMER_LABEL, CREATED_LABEL)
            )
            if not await volume_data.is_in(side, name):
                await side.api.patch(NAMESPACES.of(namespace), {"metadata": {"labels": marks}})
            return f"The {side.api.role}'s namespace {name} stays: it holds {listed(others)}"
        await _delete(side, NAMESPACES, namespace)
        return None

    return list(filter(None, await parallel.each(remove, await find(side, NAMESPACES))))


async def unmapped(provider: PeeringSide, keep: Collection[str]) -> list[str]:
    """Clear the provider's namespaces other than `keep`, unless a pod runs there. Returns notes."""
    left = [pod for pod in await find(provider, PODS) if pod["metadata"]["namespace"] not in keep]
    # No vk watches these pods any more, so nothing else would remove their finalizers.
    await finalizers.strip(provider.api, left)
    running = [pod for pod in left if not finished(pod) and not deleting(pod)]
    spare = {*keep, *(pod["metadata"]["namespace"] for pod in running)}
    await delete(provider, (PODS, *NAMESPACED), spare)
    notes = await namespaces(provider, spare)
    if running:
        notes.append(
            f"warning: the provider still runs {listed(map(full_name, running))}, in a namespace "
            "that is no longer offloaded. Offload it again, or delete them there."
        )
    return notes


async def _must_stay(side: PeeringSide, namespace: str) -> list[str]:
    return [
        f"{resource.kind} {obj['metadata']['name']}"
        for resource in dict.fromkeys((*_WORTH_KEEPING, *never_swept(_ALL_KINDS)))
        for obj in await side.api.items(resource.at(namespace))
        if keeps_namespace(resource, obj, ours=side.owns(obj), kinds=_ALL_KINDS)
    ]
