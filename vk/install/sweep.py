"""Removing what bears a peering's labels, and nothing else."""

import functools
from collections.abc import Collection, Iterable

from vk import layout
from vk.errors import listed
from vk.identity.authorities import ROOT
from vk.install import finalizers, parallel
from vk.install.rollout import DEPLOYMENTS
from vk.kube.resources import (
    BUDGETS,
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

JOBS = Resource("batch/v1", "Job", "jobs")
POLICIES = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
# Argo CD and `helm template` leave no release, so this covers the chart's kinds too.
NAMESPACED = (
    BUDGETS,
    POLICIES,
    SERVICES,
    ENDPOINT_SLICES,
    CONFIG_MAPS,
    SECRETS,
    ROLE_BINDINGS,
    ROLES,
    SERVICE_ACCOUNTS,
    JOBS,
)
CLUSTER_WIDE = (CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES)
# The slices that Kubernetes makes for a Service inherit its labels, and go with it.
_NOT_GENERATED = (
    "endpointslice.kubernetes.io/managed-by notin "
    "(endpointslice-controller.k8s.io,endpointslicemirroring-controller.k8s.io)"
)
# Somebody else's object of one of these kinds keeps a namespace.
VALUED = (
    Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims"),
    *(PODS, SERVICES, CONFIG_MAPS, SECRETS, DEPLOYMENTS, JOBS),
    Resource("apps/v1", "StatefulSet", "statefulsets"),
    Resource("apps/v1", "DaemonSet", "daemonsets"),
    Resource("batch/v1", "CronJob", "cronjobs"),
)


async def find(side: PeeringSide, resource: Resource) -> list[Json]:
    selector = f"{side.selector},{_NOT_GENERATED}" if resource is ENDPOINT_SLICES else side.selector
    return await side.api.items(resource.at(), {"labelSelector": selector})


async def delete(
    side: PeeringSide, resources: Iterable[Resource], spare: Collection[str] = ()
) -> None:
    """The peering's objects of these kinds, but for those in the namespaces to `spare`."""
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
        if others := await _foreign(side, name):
            # From now on it is a namespace that was there before.
            marks = dict.fromkeys(
                (*layout.APP_LABELS, PEERING_LABEL, CONSUMER_LABEL, CREATED_LABEL)
            )
            await side.api.patch(NAMESPACES.of(namespace), {"metadata": {"labels": marks}})
            return f"The {side.api.role}'s namespace {name} stays: it holds {listed(others)}"
        await _delete(side, NAMESPACES, namespace)
        return None

    return list(filter(None, await parallel.each(remove, await find(side, NAMESPACES))))


async def unmapped(provider: PeeringSide, keep: Collection[str]) -> list[str]:
    """Clear the provider's namespaces other than `keep`, unless a pod runs there. Returns notes."""
    left = [pod for pod in await find(provider, PODS) if pod["metadata"]["namespace"] not in keep]
    await finalizers.strip(provider.api, left)  # No vk watches these, even those that stay.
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


async def _foreign(side: PeeringSide, namespace: str) -> list[str]:
    found = []
    for resource in VALUED:
        for obj in await side.api.items(resource.at(namespace)):
            metadata = obj["metadata"]
            # A pod's own ephemeral volume goes with it, and a pod that is not ours counts itself.
            of_a_pod = any(
                owner["kind"] == "Pod" for owner in metadata.get("ownerReferences") or []
            )
            automatic = resource is CONFIG_MAPS and metadata["name"] == ROOT
            if not (side.owns(obj) or deleting(obj) or of_a_pod or automatic):
                found.append(f"{resource.kind} {metadata['name']}")
    return found
