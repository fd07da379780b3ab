"""Reads what the chart has installed for a peering in one cluster, and what of it is missing."""

import json
import time
from collections.abc import Awaitable, Sequence
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from vk.errors import PeeringRole
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import (
    CLUSTER_ROLES,
    CONFIG_MAPS,
    DEPLOYMENTS,
    NAMESPACES,
    PODS,
    SECRETS,
    SERVICE_ACCOUNTS,
    Json,
    Resource,
    seconds,
)
from vk.kube.status import deleting, finished
from vk.peering import layout, remedies
from vk.peering.layout import labels_of, release_namespace_of
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL
from vk.peering.release import OPTIONS_KEY

T = TypeVar("T")

OBJECTS_KEY = "objects.json"  # In the options ConfigMap: the chart's list of its own objects.
COMPONENT_LABEL = "app.kubernetes.io/component"
TOKEN_REFRESH = 3600  # A kubelet replaces a pod's token within this many seconds.
RELEASE_LABEL = "app.kubernetes.io/instance"


class Reference(msgspec.Struct, frozen=True, rename="camel"):
    """One object that the chart makes."""

    api_version: str
    kind: str
    name: str
    namespace: str | None = None

    def __str__(self) -> str:
        return f"{self.kind} {'/'.join(filter(None, (self.namespace, self.name)))}"

    @property
    def path(self) -> str:
        """The object's API path, with the plural guessed from the kind."""
        kind = self.kind.lower()
        plural = f"{kind[:-1]}ies" if kind[-1] == "y" else kind + ("es" if kind[-1] == "s" else "s")
        return Resource(self.api_version, self.kind, plural).at(self.namespace, self.name)


@dataclass(frozen=True)
class Installation:
    """A peering's release in one cluster. What the user may not read is left empty."""

    side: PeeringRole
    name: str  # The peering's, in this cluster.
    namespace: str
    release: str = ""  # Helm's name for it.
    helm_status: str | None = None  # None if Helm has no record, as after `helm template`.
    options: Json | None = None  # The ConfigMap.
    missing: Sequence[Reference] = ()
    deployments: Sequence[Json] = ()
    pods: Sequence[Json] = ()  # Without those that are terminating.
    dead_tokens: Sequence[Json] = ()  # The pods that `pods_with_dead_tokens` finds.

    @property
    def values(self) -> Json:
        """The release's values, or nothing if they cannot be read."""
        try:
            return dict(json.loads((self.options or {})["data"][OPTIONS_KEY]))
        except (ValueError, LookupError, TypeError):
            return {}

    def pods_of(self, component: str) -> list[Json]:
        return [pod for pod in self.pods if labels_of(pod).get(COMPONENT_LABEL) == component]

    @property
    def restore(self) -> str:
        """The sentence that says how to apply the chart again."""
        values = self.values
        if self.release and self.helm_status is None:
            return (
                f"Sync the application in the {self.side}, or apply the output of "
                f"`helm template {self.release} CHART --namespace {self.namespace}` again."
            )
        upgrade = (
            f"`helm upgrade {self.release or self.name} CHART --namespace {self.namespace} "
            f"--reuse-values` in the {self.side}"
        )
        if _is_enabled(values.get("enrol")):  # vk's commands turn that off in their releases.
            return f"Run {upgrade}."
        if self.side == "provider" and _is_enabled(values.get("invitation")):
            return f"As the provider's admin, repeat the `vk invite` of {self.name}."
        return f"Run {remedies.peer_again(self.name)} (with Helm alone, {upgrade})."


def _is_enabled(value: object) -> bool:
    """Whether a section of the chart's values has `enabled: true`."""
    return isinstance(value, dict) and value.get("enabled") is True


async def if_allowed(request: Awaitable[T], otherwise: T) -> T:
    """Return the request's answer, or `otherwise` if the user has no right to make it."""
    try:
        return await request
    except ApiError as error:
        if error.status != 403:
            raise
        return otherwise


async def find_in_consumer(api: Api, runtime_classes: Sequence[Json]) -> dict[str, str]:
    """Return the namespace of each peering's release, by the peering's name.

    Only cluster-wide objects count, as any tenant can put vk's labels on objects of its own.
    """
    query = {"labelSelector": f"{PEERING_LABEL},!{CONSUMER_LABEL}"}
    found = {
        name: f"vk-{name}"  # `vk peer` makes this before anything else.
        for each in await if_allowed(api.items(NAMESPACES.at(), query), [])
        if each["metadata"]["name"] == f"vk-{(name := labels_of(each)[PEERING_LABEL])}"
        and not deleting(each)
    }
    roles = await if_allowed(api.items(CLUSTER_ROLES.at(), query), [])
    for each in (*roles, *runtime_classes):
        if (namespace := release_namespace_of(each)) and PEERING_LABEL in labels_of(each):
            found[labels_of(each)[PEERING_LABEL]] = namespace
    return found


async def find_in_provider(api: Api, name: str) -> dict[str, str]:
    """Return the namespace of each release for a peering `name`, by the consumer's id."""
    query = {"labelSelector": f"{PEERING_LABEL}={name},{CONSUMER_LABEL}"}
    return {
        labels_of(role)[CONSUMER_LABEL]: namespace
        for role in await if_allowed(api.items(CLUSTER_ROLES.at(), query), [])
        if (namespace := release_namespace_of(role))
    }


async def read(api: Api, name: str, namespace: str, *, each_object: bool) -> Installation:
    """Read the peering's release in `namespace`.

    With `each_object`, also look for every object that the chart lists, at one request for each.
    """
    own = {"labelSelector": f"{PEERING_LABEL}={name},app.kubernetes.io/name=vk"}
    reference = Reference("v1", CONFIG_MAPS.kind, layout.options_name(name), namespace)
    options = await if_allowed(api.find(reference.path), {})
    deployments = await if_allowed(api.items(DEPLOYMENTS.at(namespace), own), [])
    pods = await if_allowed(api.items(PODS.at(namespace), own), [])
    pods = [pod for pod in pods if not deleting(pod) and not finished(pod)]
    labelled = (labels_of(each).get(RELEASE_LABEL) for each in (options, *deployments, *pods))
    release = next(filter(None, labelled), "")
    missing = [reference] if options is None else []
    if options and each_object:
        missing = await _missing(api, listed_objects(options))
    return Installation(
        api.role,
        name,
        namespace,
        release,
        await if_allowed(_helm_status(api, namespace, release or name), "unknown"),
        options or None,
        missing,
        deployments,
        pods,
        await pods_with_dead_tokens(api, namespace, pods),
    )


async def pods_with_dead_tokens(api: Api, namespace: str, pods: Sequence[Json]) -> list[Json]:
    """Return the pods whose ServiceAccount was deleted and made again after they started."""
    made = {
        each["metadata"]["name"]: seconds(each["metadata"]["creationTimestamp"])
        for each in await if_allowed(api.items(SERVICE_ACCOUNTS.at(namespace)), [])
    }
    return [
        pod
        for pod in pods
        if (account_made := made.get(pod["spec"].get("serviceAccountName")))
        and seconds(pod["metadata"]["creationTimestamp"]) < account_made
        and time.time() < account_made + TOKEN_REFRESH
    ]


def listed_objects(options: Json) -> list[Reference]:
    """Return the objects that the chart lists in its options ConfigMap, if that can be read."""
    try:
        return msgspec.json.decode(options["data"][OBJECTS_KEY], type=list[Reference])
    except (msgspec.DecodeError, KeyError):
        return []


async def _missing(api: Api, wanted: Sequence[Reference]) -> list[Reference]:
    """Return the objects of `wanted` that do not exist. A forbidden one counts as present."""
    found = await parallel.each(lambda each: if_allowed(api.metadata(each.path), {}), wanted)
    return [each for each, there in zip(wanted, found, strict=True) if there is None]


async def _helm_status(api: Api, namespace: str, release: str) -> str | None:
    """Return the status of the release's latest revision, or None if Helm has no record of it."""
    query = {"labelSelector": f"owner=helm,name={release},status!=superseded"}
    revisions = [labels_of(each) for each in await api.items(SECRETS.at(namespace), query)]
    latest = max(revisions, key=lambda labels: labels.get("version", "").zfill(9), default={})
    return latest.get("status")


async def list_if_possible(api: Api, resource: Resource, **query: str) -> list[Json]:
    """List a kind, or return nothing on any failure, such as a missing kind or right."""
    try:
        return await api.items(resource.at(), query)
    except KubeError:
        return []
