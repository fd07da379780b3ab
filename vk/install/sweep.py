"""Deletes the objects that have a peering's labels, and the namespaces that hold nothing else."""

import dataclasses
import functools
from collections.abc import Awaitable, Collection, Container, Iterable

from vk.agent import contents, rules
from vk.daemon import finalizers
from vk.errors import listed
from vk.install import volume_data
from vk.kube import discovery, parallel, resources
from vk.kube.api import Api
from vk.kube.errors import ApiError, Unreadable
from vk.kube.resources import (
    BUDGETS,
    CLUSTER_ROLE_BINDINGS,
    CLUSTER_ROLES,
    ENDPOINT_SLICES,
    LEASES,
    NAMESPACES,
    PODS,
    QUOTAS,
    ROLE_BINDINGS,
    ROLES,
    SECRETS,
    SERVICE_ACCOUNTS,
    SERVICES,
    STORAGE_CLASSES,
    WEBHOOKS,
    Json,
    Resource,
)
from vk.kube.status import deleting, finished
from vk.peering import dynamic, layout
from vk.peering.layout import PeeringSide, full_name, labels_of
from vk.peering.names import CONSUMER_LABEL, CREATED_LABEL, PEERING_LABEL
from vk.reflect import KINDS, Claims, Kind

JOBS = Resource("batch/v1", "Job", "jobs")
POLICIES = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
# Argo CD and `helm template` leave no release to uninstall, so the chart's objects are swept too.
_OF_THE_CHART = (ROLE_BINDINGS, ROLES, BUDGETS, POLICIES, SERVICES, SECRETS, SERVICE_ACCOUNTS, JOBS)
CLUSTER_WIDE = (CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES)
_MONITORING = "monitoring.coreos.com/v1"
# The chart makes these only for some peerings. A cluster may not serve them, and an admin who may
# not list them has made none. They limit rights, so they are deleted after those.
OPTIONAL = (
    Resource(_MONITORING, "ServiceMonitor", "servicemonitors"),
    Resource(_MONITORING, "PrometheusRule", "prometheusrules"),
    QUOTAS,
    Resource("v1", "LimitRange", "limitranges"),
    WEBHOOKS,
    STORAGE_CLASSES,
    LEASES,
    resources.POLICY_BINDINGS,
    resources.POLICIES,
)
# The slices that Kubernetes makes for a Service inherit its labels, and are deleted with it.
_NOT_GENERATED = (
    "endpointslice.kubernetes.io/managed-by notin "
    "(endpointslice-controller.k8s.io,endpointslicemirroring-controller.k8s.io)"
)


def never_swept(kinds: Iterable[type[Kind]]) -> list[Resource]:
    """Return the resources whose copies may hold the only copy of some data."""
    return [each for kind in kinds if not kind.disposable for each in kind.resources]


def swept(kinds: Collection[type[Kind]]) -> list[Resource]:
    """Return the namespaced resources, other than pods, that are removed with a peering."""
    found = dict.fromkeys((*_OF_THE_CHART, *(each for kind in kinds for each in kind.resources)))
    return [each for each in found if each not in never_swept(kinds)]


_ALL_KINDS: tuple[type[Kind], ...] = (*KINDS, Claims)
NAMESPACED = swept(_ALL_KINDS)


async def find(side: PeeringSide, resource: Resource) -> list[Json]:
    """List the objects of one kind that have the peering's labels."""
    selector = f"{side.selector},{_NOT_GENERATED}" if resource is ENDPOINT_SLICES else side.selector
    listing = side.items(resource, selector)
    return await (if_served(listing) if resource in OPTIONAL else listing)


async def if_served(listing: Awaitable[list[Json]]) -> list[Json]:
    """Return the list, or an empty one if the cluster lacks the kind or forbids listing it."""
    try:
        return await listing
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        return []


async def release_finalizers(api: Api, path: str, keep: Collection[str] = ()) -> None:
    """Remove all but the finalizers in `keep` from the object at `path`, if it exists."""
    present = (await api.metadata(path) or {}).get("metadata", {}).get("finalizers") or []
    if (kept := [each for each in present if each in keep]) != present:
        try:
            await api.patch(path, {"metadata": {"finalizers": kept}})
        except ApiError as error:
            if error.status != 404:
                raise


async def delete(side: PeeringSide, kinds: Iterable[Resource], spare: Container[str] = ()) -> None:
    """Delete the peering's objects of these kinds, except in the namespaces `spare`."""
    for resource in kinds:
        found = await find(side, resource)
        doomed = [obj for obj in found if obj["metadata"].get("namespace", "") not in spare]
        if resource is PODS:
            await finalizers.strip(side.api, doomed)
        await parallel.each(functools.partial(_delete, side, resource), doomed)


async def _delete(side: PeeringSide, resource: Resource, obj: Json) -> None:
    await side.api.delete(resource.of(obj), uid=obj["metadata"]["uid"])


async def namespaces(side: PeeringSide, spare: Container[str] = ()) -> list[str]:
    """Delete the namespaces that the peering made, apart from `spare`.

    One stays if it holds a volume claim or somebody else's object, or has lost its label
    `vk/created`. Returns a note on each that stays.
    """
    found = [each for each in await find(side, NAMESPACES) if full_name(each) not in spare]
    notes = []
    kinds: list[Resource] = []
    for namespace in (each for each in found if not deleting(each)):
        name = full_name(namespace)
        stays = f"The {side.api.role}'s namespace {name} stays"
        if CREATED_LABEL not in labels_of(namespace):  # An admin takes it off to keep a namespace.
            await _disown(side, namespace)
            notes.append(f"{stays}, as it lacks the label {CREATED_LABEL}")
            continue
        try:
            kinds = kinds or await discovery.namespaced_resources(side.api)
            held = await contents.of(side.api, name, kinds)
            others = contents.must_stay(held, side.owns, never_swept(_ALL_KINDS))
        except (ApiError, Unreadable) as error:
            notes.append(f"{stays}, as vk cannot see all that it holds: {error}")
            continue
        if not others:
            await _delete(side, NAMESPACES, namespace)
            continue
        await _disown(side, namespace)
        notes.append(f"{stays}: it holds {listed(others)}")
    return notes


async def _disown(side: PeeringSide, namespace: Json) -> None:
    """Take vk's marks off a namespace, so that it counts as the admin's own from now on.

    While it has the peering's claims it keeps them, so that no other peering gets that data.
    """
    if not await volume_data.has_claims_in(side, full_name(namespace)):
        own = (PEERING_LABEL, CONSUMER_LABEL, CREATED_LABEL, dynamic.COUNTERPART_LABEL)
        labels = dict.fromkeys((*layout.APP_LABELS, *own))
        marks = {"labels": labels, "annotations": dict.fromkeys(rules.ANNOTATIONS)}
        await side.api.patch(NAMESPACES.of(namespace), {"metadata": marks})


async def unmapped(provider: PeeringSide, keep: dynamic.NamespaceSet) -> list[str]:
    """Clear the provider's namespaces other than `keep`, unless a pod runs there. Returns notes."""
    spare = dataclasses.replace(keep, names={provider.release_namespace, *keep.names})
    left = [pod for pod in await find(provider, PODS) if pod["metadata"]["namespace"] not in spare]
    # No vk watches these pods any more, so nothing else would remove their finalizers.
    await finalizers.strip(provider.api, left)
    running = [pod for pod in left if not finished(pod) and not deleting(pod)]
    spare.names.update(pod["metadata"]["namespace"] for pod in running)
    await delete(provider, (PODS, *NAMESPACED), spare)
    notes = await namespaces(provider, spare)
    if running:
        notes.append(
            f"warning: the provider still runs {listed(map(full_name, running))}, in a namespace "
            "that is no longer offloaded. Offload it again, or delete them there."
        )
    return notes
