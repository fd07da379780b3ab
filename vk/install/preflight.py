"""The checks that `vk run` and `vk peer` share. None changes anything; each raises VkError."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from vk import layout
from vk.copies.marks import record_on
from vk.copies.placeholders import is_placeholder
from vk.errors import VkError, listed
from vk.install import batch, checks, drain, namespaces
from vk.kube import cluster
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import NAMESPACES, NODES, RUNTIME_CLASSES, SERVICE_ACCOUNTS, Json
from vk.kube.status import finished
from vk.layout import Side, labels_of, report_on
from vk.names import HOOK_SELECTOR, PEERING_LABEL, Peering
from vk.node.objects import check_ours
from vk.node.placement import Placement

# What the charts put on the ServiceAccounts that they keep beside their keys.
_KEY_HOLDERS = (f"app.kubernetes.io/name=vk,{PEERING_LABEL}", HOOK_SELECTOR)


@dataclass(frozen=True)
class Clusters:
    consumer: Side
    provider: Side
    versions: Mapping[str, str]  # By role.
    runtime_class: Json | None  # The peering's, if it exists already.
    offloaded: Mapping[str, str]  # The namespaces that the node last ran with.


async def identify(
    name: str, admin: Api, remote: Api, admin_rules: list[Json], remote_rules: list[Json]
) -> Clusters:
    """Two clusters answer, are new enough, give these rights, and leave the name to us."""
    versions: dict[str, str] = {
        api.role: checks.check_version(api.role, await cluster.reach(api))
        for api in (admin, remote)
    }
    await checks.rights(admin, admin_rules)
    await checks.rights(remote, remote_rules)
    consumer_id, provider_id = await cluster.cluster_id(admin), await cluster.cluster_id(remote)
    if consumer_id == provider_id:
        raise VkError(
            f"the consumer and the provider are the same cluster, at {admin.server}. "
            "Choose the provider with --remote-kubeconfig or --remote-context."
        )
    node = await admin.find(NODES.named(name))
    check_ours(node, provider_id)
    sides = Side(admin, name, consumer_id), Side(remote, name, consumer_id)
    return Clusters(*sides, versions, await own_runtime_class(admin, name), offloaded(node))


def offloaded(node: Json | None) -> dict[str, str]:
    """The namespaces that the node last ran with."""
    return dict(report_on(node).get("namespaces", {}))


async def own_runtime_class(consumer: Api, name: str) -> Json | None:
    found = await consumer.find(RUNTIME_CLASSES.named(name))
    if found and labels_of(found).get(PEERING_LABEL) != name:
        raise VkError(
            f"the consumer has a RuntimeClass {name} that vk did not make. Choose another name."
        )
    return found


async def check_consumer(
    consumer: Side, mapped: Mapping[str, str], before: Mapping[str, str], *, autonomy: bool
) -> list[str]:
    """The offloaded namespaces may change from `before` to `mapped`. Returns warnings."""
    api = consumer.api
    found = await batch.each(lambda name: api.find(NAMESPACES.named(name)), mapped)
    absent = [name for name, each in zip(mapped, found, strict=True) if each is None]
    homes = [each["metadata"]["name"] for each in found if each and _is_home(each)]
    refuse_keys(mapped, in_consumer={consumer.home, *homes, *await _key_holders(api)})
    if absent and autonomy:
        raise VkError(
            f"the consumer has no namespace {listed(absent)}, where --autonomy needs a grant. "
            "Create it first."
        )
    refuse_stranded(await drain.bound(api, consumer.name), before, mapped)
    return [f"the consumer has no namespace {listed(absent)} yet"] if absent else []


async def check_provider(provider: Side, mapped: Mapping[str, str]) -> dict[str, Json | None]:
    """The provider's namespaces may be used. Returns each as it is now."""
    refuse_keys(mapped, in_provider={provider.home, *await _key_holders(provider.api)})
    return await namespaces.check(
        provider.api, Peering(provider.name, provider.consumer_id, mapped)
    )


def refuse_keys(
    mapped: Mapping[str, str], *, in_consumer: Iterable[str] = (), in_provider: Iterable[str] = ()
) -> None:
    """No mapped namespace is among those that hold keys in either cluster."""
    here, there = set(in_consumer), set(in_provider)
    for local, remote in mapped.items():
        if local in here or remote in there:
            raise VkError(
                f"--offload {local}={remote} names a namespace where vk keeps keys, "
                "which an offloaded pod could then mount. Choose another."
            )


def _is_home(namespace: Json) -> bool:
    labels = labels_of(namespace)
    return PEERING_LABEL in labels and layout.APP_LABELS.items() <= labels.items()


async def _key_holders(api: Api) -> list[str]:
    """The namespaces of vk's releases. One that was installed with helm alone has no label."""
    accounts = []
    try:
        for selector in _KEY_HOLDERS:
            accounts += await api.items(SERVICE_ACCOUNTS.at(), {"labelSelector": selector})
    except ApiError as error:
        if error.status != 403:
            raise
    return [each["metadata"]["namespace"] for each in accounts]


def refuse_stranded(
    pods: Sequence[Json], before: Mapping[str, str], after: Mapping[str, str]
) -> None:
    """No namespace in which the node has pods is taken away or mapped elsewhere."""
    live = [pod for pod in pods if not finished(pod) and not is_placeholder(pod)]
    # A Node that was deleted has lost `before`, but each pod still names its copy.
    used = {p["metadata"]["namespace"]: copy.namespace for p in live if (copy := record_on(p))}
    for namespace, remote in (used | dict(before)).items():
        if after.get(namespace) == remote:
            continue
        if names := [
            p["metadata"]["name"] for p in live if p["metadata"]["namespace"] == namespace
        ]:
            raise VkError(
                f"the namespace {namespace} has offloaded pods: {listed(names)}. "
                f"Delete them first, or keep --offload {namespace}={remote}."
            )


async def check_placement(provider: Api, placement: Placement, *, scales: bool) -> list[str]:
    """Pods that are placed so could run in the provider. Returns warnings.

    `scales` is whether the user has stated a capacity, as for nodes that are made on demand.
    """
    runtime_class = await _remote_runtime_class(provider, placement.runtime_class)
    selector = joined_selector(placement, runtime_class)
    if not selector:
        return []
    text = ",".join(f"{key}={value}" for key, value in selector.items())
    if await provider.items(NODES.at(), {"labelSelector": text}):
        return []
    problem = f"no node of the provider has the labels {text}"
    if scales:
        return [f"{problem}, so pods will wait until it adds one"]
    if not placement.node_selector:
        return [f"{problem}, which its RuntimeClass {placement.runtime_class} asks for"]
    raise VkError(
        f"{problem}. Correct --remote-node-selector (remote.nodeSelector in --values); "
        "`kubectl get nodes --show-labels` there lists them. If the provider adds such nodes on "
        "demand, offer what it can grow to with --cpu, --memory and --pods."
    )


def joined_selector(placement: Placement, runtime_class: Json | None) -> dict[str, str]:
    """The labels that a copy asks for, once the provider has added its RuntimeClass's."""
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
