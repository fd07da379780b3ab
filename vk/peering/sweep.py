"""Removing what bears a peering's labels, and nothing else."""

from collections.abc import Collection, Iterable

from vk.identity.authorities import ROOT
from vk.kube.resources import (
    BUDGETS,
    CONFIG_MAPS,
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
from vk.names import CONSUMER_LABEL, CREATED_LABEL, PEERING_LABEL
from vk.peering import layout
from vk.peering.checks import listed
from vk.peering.layout import Side, full_name, labels_of
from vk.peering.rollout import DEPLOYMENTS

JOBS = Resource("batch/v1", "Job", "jobs")
POLICIES = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
# Argo CD and `helm template` leave no release, so this covers the chart's kinds too.
NAMESPACED = (
    BUDGETS,
    POLICIES,
    SERVICES,
    CONFIG_MAPS,
    SECRETS,
    ROLE_BINDINGS,
    ROLES,
    SERVICE_ACCOUNTS,
    JOBS,
)
# Somebody else's object of one of these kinds keeps a namespace.
VALUED = (
    Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims"),
    *(PODS, SERVICES, CONFIG_MAPS, SECRETS, DEPLOYMENTS, JOBS),
    Resource("apps/v1", "StatefulSet", "statefulsets"),
    Resource("apps/v1", "DaemonSet", "daemonsets"),
    Resource("batch/v1", "CronJob", "cronjobs"),
)


async def find(side: Side, resource: Resource) -> list[Json]:
    return await side.api.items(resource.at(), {"labelSelector": side.selector})


async def delete(side: Side, resources: Iterable[Resource], spare: Collection[str] = ()) -> None:
    """The peering's objects of these kinds, but for those in the namespaces to `spare`."""
    for resource in resources:
        for obj in await find(side, resource):
            if obj["metadata"].get("namespace") not in spare:
                await side.api.delete(resource.of(obj), uid=obj["metadata"]["uid"])


async def namespaces(side: Side, spare: Collection[str] = ()) -> list[str]:
    """Delete the namespaces that the peering made. Returns a note on each that has to stay."""
    notes = []
    for namespace in await find(side, NAMESPACES):
        name = namespace["metadata"]["name"]
        if name in spare or deleting(namespace) or CREATED_LABEL not in labels_of(namespace):
            continue
        if others := await _foreign(side, name):
            # From now on it is a namespace that was there before.
            marks = dict.fromkeys(
                (*layout.APP_LABELS, PEERING_LABEL, CONSUMER_LABEL, CREATED_LABEL)
            )
            await side.api.patch(NAMESPACES.of(namespace), {"metadata": {"labels": marks}})
            notes.append(f"The {side.api.role}'s namespace {name} stays: it holds {listed(others)}")
        else:
            await side.api.delete(NAMESPACES.of(namespace), uid=namespace["metadata"]["uid"])
    return notes


async def unmapped(provider: Side, keep: Collection[str]) -> list[str]:
    """Clear the provider's namespaces other than `keep`, unless a pod runs there. Returns notes."""
    running = [
        pod
        for pod in await find(provider, PODS)
        if pod["metadata"]["namespace"] not in keep and not finished(pod) and not deleting(pod)
    ]
    spare = {*keep, *(pod["metadata"]["namespace"] for pod in running)}
    await delete(provider, (PODS, *NAMESPACED), spare)
    notes = await namespaces(provider, spare)
    if running:
        notes.append(
            f"warning: the provider still runs {listed(map(full_name, running))}, in a namespace "
            "that is no longer offloaded. Offload it again, or delete them there."
        )
    return notes


async def _foreign(side: Side, namespace: str) -> list[str]:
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
