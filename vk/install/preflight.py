"""The checks that the commands make before they change anything. Each raises VkError."""

import re
from collections.abc import Collection, Container, Iterable, Mapping, Sequence
from dataclasses import dataclass

from vk.copies import marks
from vk.copies.placeholders import is_placeholder
from vk.errors import PeeringRole, VkError, listed
from vk.install import drain, namespaces, sweep
from vk.kube import cluster, parallel, permissions
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import (
    NAMESPACES,
    NODES,
    PODS,
    RUNTIME_CLASSES,
    SERVICE_ACCOUNTS,
    STORAGE_CLASSES,
    VOLUMES,
    Json,
)
from vk.kube.status import finished
from vk.node.objects import check_ours
from vk.peering import dynamic, layout, rights
from vk.peering.config import Options
from vk.peering.layout import PeeringSide, annotations_of, full_name, labels_of
from vk.peering.names import HOOK_SELECTOR, PEERING_LABEL, Peering
from vk.peering.network import DNS_ANNOTATION
from vk.peering.placement import Placement
from vk.peering.report import DaemonReport, read_report
from vk.reflect.volumes.rules import is_own_class

OLDEST = (1, 30)  # The first with ValidatingAdmissionPolicy, on which the guards rest.
# These select the charts' ServiceAccounts, which are in the same namespaces as vk's keys.
_CHART_ACCOUNTS = (f"app.kubernetes.io/name=vk,{PEERING_LABEL}", HOOK_SELECTOR)
_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_CLASS_RULES = [permissions.rule("get create patch delete", "storageclasses", "storage.k8s.io")]


@dataclass(frozen=True)
class Cluster:
    uid: str  # Of its kube-system namespace.
    version: str


@dataclass(frozen=True)
class Existing:
    """What the consumer already has of a peering."""

    runtime_class: Json | None
    namespaces: Mapping[str, str]  # Those that the node last ran with.


async def check_cluster(api: Api, rules: list[Json], *, consumer_id: str | None = None) -> Cluster:
    """Check that the cluster answers, is new enough, and lets the caller do what `rules` allow.

    For a provider, give `consumer_id`: a cluster cannot be its own provider.
    """
    version = check_version(api.role, await cluster.reach(api))
    await require_rights(api, rules)
    uid = await cluster.cluster_id(api)
    if uid == consumer_id:
        raise VkError(
            f"the consumer and the provider are the same cluster, at {api.server}. "
            "Choose the provider with --remote-kubeconfig or --remote-context."
        )
    return Cluster(uid, version)


async def require_rights(api: Api, rules: Iterable[Json]) -> None:
    """Check the caller's rights. That takes one request for a cluster-admin, not one a right."""
    if await permissions.lacking(api, [permissions.Right("*", "*", "*", "")]):
        await permissions.require(api, rules)


def check_version(role: PeeringRole, version: str) -> str:
    """Return the version without a distribution's suffix, and refuse one that is too old."""
    match = re.match(r"v?((\d+)\.(\d+)\.\d+)", version)
    if not match or (int(match[2]), int(match[3])) < OLDEST:
        raise VkError(
            f"the {role} runs Kubernetes {version or 'of an unknown version'}, and vk needs "
            f"{OLDEST[0]}.{OLDEST[1]} or later. Upgrade it first."
        )
    return match[1]


async def check_name(consumer: Api, name: str, provider: Cluster | None) -> Existing:
    """Check that a Node or a RuntimeClass of this name is this peering's, if there is one."""
    node = await consumer.find(NODES.named(name))
    check_ours(node, provider.uid if provider else None)
    return Existing(await own_runtime_class(consumer, name), offloaded(node))


def offloaded(node: Json | None) -> dict[str, str]:
    """Return the namespaces that the node last ran with."""
    return read_report(DaemonReport, node).namespaces


async def own_runtime_class(consumer: Api, name: str) -> Json | None:
    """Return the peering's RuntimeClass, if it exists. Refuses one that vk did not make."""
    found = await consumer.find(RUNTIME_CLASSES.named(name))
    if found and labels_of(found).get(PEERING_LABEL) != name:
        raise VkError(
            f"the consumer has a RuntimeClass {name} that vk did not make. Choose another name."
        )
    return found


async def check_consumer(
    consumer: PeeringSide,
    mapped: Mapping[str, str],
    before: Mapping[str, str],
    served: Container[str] = (),
) -> list[str]:
    """Check that the namespaces can change from `before` to `mapped`. Returns warnings."""
    api = consumer.api
    found = await parallel.each(lambda name: api.find(NAMESPACES.named(name)), mapped)
    absent = [name for name, each in zip(mapped, found, strict=True) if each is None]
    releases = [each["metadata"]["name"] for each in found if each and _is_release_namespace(each)]
    refuse_keys(
        mapped, in_consumer={consumer.release_namespace, *releases, *await _release_namespaces(api)}
    )
    refuse_stranded(await drain.bound(api, consumer.name), before, mapped, served)
    return [f"the consumer has no namespace {listed(absent)} yet"] if absent else []


async def check_exposed(consumer: Api, expose: Sequence[str]) -> list[str]:
    """Return a warning if --expose names namespaces that do not exist."""
    names = list(dict.fromkeys(item.partition("/")[0] for item in expose))
    found = await parallel.each(consumer.find, map(NAMESPACES.named, names))
    absent = [name for name, each in zip(names, found, strict=True) if each is None]
    return [f"the consumer has no namespace {listed(absent)} to expose yet"] if absent else []


async def check_provider(
    provider: PeeringSide, mapped: Mapping[str, str]
) -> dict[str, Json | None]:
    """Check that the peering may use the provider's namespaces. Returns each as it is now."""
    refuse_keys(
        mapped, in_provider={provider.release_namespace, *await _release_namespaces(provider.api)}
    )
    return await namespaces.check(
        provider.api, Peering(provider.name, provider.consumer_id, mapped)
    )


def refuse_keys(
    mapped: Mapping[str, str], *, in_consumer: Iterable[str] = (), in_provider: Iterable[str] = ()
) -> None:
    """Refuse a mapped namespace that holds vk's keys, in either cluster."""
    here, there = set(in_consumer), set(in_provider)
    for local, remote in mapped.items():
        if local in here or remote in there:
            raise VkError(
                f"--offload {local}={remote} names a namespace where vk keeps keys, "
                "which an offloaded pod could then mount. Choose another."
            )


def _is_release_namespace(namespace: Json) -> bool:
    labels = labels_of(namespace)
    return PEERING_LABEL in labels and layout.APP_LABELS.items() <= labels.items()


async def _release_namespaces(api: Api) -> list[str]:
    """List the namespaces of vk's releases. With helm alone, only their contents are labelled."""
    accounts = []
    try:
        for selector in _CHART_ACCOUNTS:
            accounts += await api.items(SERVICE_ACCOUNTS.at(), {"labelSelector": selector})
    except ApiError as error:
        if error.status != 403:
            raise
    return [each["metadata"]["namespace"] for each in accounts]


def refuse_stranded(
    pods: Sequence[Json],
    before: Mapping[str, str],
    after: Mapping[str, str],
    served: Container[str] = (),
) -> None:
    """Refuse to drop or remap a namespace in which the node has pods.

    `served` has the provider's namespaces that the peering is to serve, counterparts included.
    """
    live = [pod for pod in pods if not finished(pod) and not is_placeholder(pod)]
    # If the Node was deleted, `before` is empty, but each pod still records where its copy is.
    used = {
        p["metadata"]["namespace"]: copy.namespace for p in live if (copy := marks.record_on(p))
    }
    for namespace, remote in (used | dict(before)).items():
        by_label = namespace not in before and dynamic.is_counterpart_name(None, remote)
        keeps_label = by_label and remote in served and namespace not in after
        if after.get(namespace) == remote or keeps_label:
            continue
        if names := [
            p["metadata"]["name"] for p in live if p["metadata"]["namespace"] == namespace
        ]:
            flag = f"--offload {namespace}={remote}"
            flag = "--dynamic-namespaces" if by_label and remote not in served else flag
            raise VkError(
                f"the namespace {namespace} has offloaded pods: {listed(names)}. "
                f"Delete them first, or keep {flag}."
            )


async def check_placement(provider: Api, options: Options) -> list[str]:
    """Check that the provider has the classes and the nodes to use. Returns warnings."""
    return await _check_storage_classes(provider, options) + await _check_nodes(provider, options)


async def _check_nodes(provider: Api, options: Options) -> list[str]:
    """Check that the provider has the RuntimeClass and the nodes to use. Returns warnings."""
    placement = options.placement
    runtime_class = await _remote_runtime_class(provider, placement.runtime_class)
    selector = joined_selector(placement, runtime_class)
    if not selector:
        return []
    text = ",".join(f"{key}={value}" for key, value in selector.items())
    if await provider.items(NODES.at(), {"labelSelector": text}):
        return []
    problem = f"no node of the provider has the labels {text}"
    if options.capacity:  # A stated capacity suggests a provider that adds nodes on demand.
        return [f"{problem}, so pods will wait until it adds one"]
    if not placement.node_selector:
        return [f"{problem}, which its RuntimeClass {placement.runtime_class} asks for"]
    raise VkError(
        f"{problem}. Correct --remote-node-selector (remote.nodeSelector in --values); "
        "`kubectl get nodes --show-labels` there lists them. If the provider adds such nodes on "
        "demand, offer what it can grow to with --cpu, --memory and --pods."
    )


def joined_selector(placement: Placement, runtime_class: Json | None) -> dict[str, str]:
    """Return a copy's nodeSelector, once the provider has added that of its RuntimeClass."""
    added = ((runtime_class or {}).get("scheduling") or {}).get("nodeSelector") or {}
    for key, value in placement.node_selector.items():
        if added.get(key, value) != value:
            raise VkError(
                f"the provider's RuntimeClass {placement.runtime_class} selects {key}={added[key]}"
                f", so it would refuse pods that ask for {key}={value}. "
                "Change --remote-node-selector or --remote-runtime-class."
            )
    return {**placement.node_selector, **added}


async def _remote_runtime_class(provider: Api, name: str | None) -> Json | None:
    """Return the provider's RuntimeClass; None if unnamed or unreadable. Raises if it is absent."""
    if not name:
        return None
    try:
        found = {c["metadata"]["name"]: c for c in await provider.items(RUNTIME_CLASSES.at())}
    except ApiError as error:
        if error.status != 403:
            raise
        return None  # Using a RuntimeClass takes no right to read it.
    if name not in found:
        choice = f"Choose one of {listed(sorted(found))} with" if found else "It has none: drop"
        raise VkError(
            f"the provider has no RuntimeClass {name}, and would refuse every pod. "
            f"{choice} --remote-runtime-class (remote.runtimeClass in --values)."
        )
    return found[name]


async def check_own_storage_classes(admin: Api, name: str, options: Options) -> None:
    """Raise VkError unless the admin can make the peering's StorageClasses, or they are there."""
    await permissions.require(admin, _CLASS_RULES)
    for wanted in rights.storage_classes(name, options.remote_storage_class):
        found = await admin.find(STORAGE_CLASSES.of(wanted))
        if found and not (
            labels_of(found).get(PEERING_LABEL) == name and is_own_class(found, name)
        ):
            raise VkError(
                f"the consumer has a StorageClass {full_name(found)} that vk did not make for "
                f"{name}, and --volumes needs that name. Choose another name for the peering."
            )


async def _check_storage_classes(provider: Api, options: Options) -> list[str]:
    """Check that the provider has the StorageClasses to use. Returns warnings or raises VkError."""
    if not options.volumes:
        return []
    wanted = options.remote_storage_class
    try:
        found = {c["metadata"]["name"]: c for c in await provider.items(STORAGE_CLASSES.at())}
        if missing := set(wanted) - found.keys() - {""}:
            # Volumes that an admin made by hand may have a class that is only a name.
            volumes = await provider.items(VOLUMES.at())
            missing -= {each["spec"].get("storageClassName") for each in volumes}
    except ApiError as error:
        if error.status != 403:
            raise
        return []  # Using a class takes no right to read it.
    choice = f"Choose one of {listed(sorted(found))} with" if found else "Make one, and give"
    remedy = f"{choice} --remote-storage-class (remote.storageClass in --values)"
    if missing:
        raise VkError(f"the provider has no StorageClass {listed(sorted(missing))}. {remedy}.")
    has_default = any(annotations_of(c).get(_DEFAULT_CLASS) == "true" for c in found.values())
    if any(wanted[:1]) or has_default:
        return []
    return [f"the provider has no default StorageClass, so new claims may never bind. {remedy}"]


async def refuse_dropping_network(provider: PeeringSide, namespaces: Collection[str]) -> None:
    """Raise VkError if a running pod has the gateway as its nameserver, which it keeps for life.

    Only the provider's `namespaces` and counterparts count, as anyone can forge labels elsewhere.
    """
    pods = [
        "/".join(marks.origin(copy))
        for copy in await sweep.find(provider, PODS)
        if marks.annotation(copy, DNS_ANNOTATION) and not finished(copy)
        if (remote := copy["metadata"]["namespace"]) in namespaces
        or dynamic.is_counterpart_name(provider.name, remote)
    ]
    refuse_losing_names(pods)


def refuse_losing_names(pods: Collection[str]) -> None:
    """Raise VkError if there are `pods`, which have the gateway as their nameserver."""
    if pods:
        raise VkError(
            f"without --network, {listed(pods)} could resolve no names, as they ask the gateway. "
            "Give --network again, or delete those pods first."
        )
