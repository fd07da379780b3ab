"""Installing, running and removing the hook for Liqo's nodes. Everything raises VkError."""

from collections.abc import Sequence

from vk.diagnose import doctor, snapshot
from vk.errors import VkError
from vk.install import release, waiting
from vk.install.chart_values import HOOK_CHART
from vk.install.helm import Helm
from vk.install.waiting import Say
from vk.kube import cluster, permissions
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess
from vk.kube.errors import ApiError
from vk.kube.permissions import rule
from vk.kube.resources import CLAIMS, CSRS, LEASES, NAMESPACES, NODES, PODS, Json
from vk.liqo import hook as daemon
from vk.liqo.nodes import kubelet_of
from vk.peering.names import CREATED_LABEL, HOOK, HOOK_LABELS, HOOK_SELECTOR, LIQO_SELECTOR
from vk.peering.rights import hook_rules
from vk.runtime import serving

REMOVAL_TIMEOUT = 90.0

_INSTALL_RULES = [
    rule("get create", "namespaces"),
    rule(
        "create", "clusterroles clusterrolebindings roles rolebindings", "rbac.authorization.k8s.io"
    ),
]
_LABELLED = {"labelSelector": HOOK_SELECTOR}


async def is_needed(api: Api, distro: str | None) -> bool:
    """Whether the cluster reaches kubelets through tunnels, as k3s and RKE2 do."""
    version = await cluster.reach(api)
    return (distro or cluster.distro_of(version)) != "kubernetes"


async def check_rights(api: Api, namespace: str) -> None:
    """Check that the caller may do all that a hook with its Lease in `namespace` does."""
    for place, rules in hook_rules(namespace):
        await permissions.require(api, rules, place)


async def selected(api: Api, selectors: Sequence[str]) -> dict[str, Json]:
    """Return the Nodes that match any of the label selectors, by name."""
    nodes: dict[str, Json] = {}
    for selector in selectors:
        try:
            found = await api.items(NODES.at(), {"labelSelector": selector})
        except ApiError as error:
            if error.status != 400:
                raise
            raise VkError(
                f"--selector {selector!r} is not a label selector: {error.message}. "
                "Write it as for `kubectl get nodes -l`."
            ) from None
        nodes |= {node["metadata"]["name"]: node for node in found}
    return nodes


async def run(
    access: ClusterAccess, settings: daemon.Settings, metrics_port: int, say: Say
) -> None:
    """Run the hook in this process until it is stopped."""
    async with Api(access) as api:
        # A person should hear of a problem at once. In a pod, the hook waits and retries instead.
        if access.context is not None:
            if not await is_needed(api, settings.distro):
                say(daemon.NOTHING_TO_DO)
                return
            await check_rights(api, access.namespace)
            await selected(api, settings.selectors)
        monitor = serving.listen(None, metrics_port, "--metrics-port") if metrics_port else None
        await daemon.run(settings, api, monitor)


async def install(access: ClusterAccess, given: Json, say: Say, *, dry_run: bool) -> None:
    """Install or upgrade. Of an earlier release's values, only the image is kept."""
    async with Api(access) as api:
        if await is_needed(api, given.get("distro")):
            await _install(api, given, say, dry_run=dry_run)
        else:
            say(daemon.NOTHING_TO_DO)


async def _install(api: Api, given: Json, say: Say, *, dry_run: bool) -> None:
    """Install or upgrade the Liqo hook's Helm release. With `dry_run`, print its manifests."""
    helm = await Helm.find()
    installed = helm.release(api, HOOK, HOOK)
    await permissions.require(api, _INSTALL_RULES)
    await check_rights(api, HOOK)  # RBAC lets the admin grant only rights that the admin has.
    for other in await helm.releases(api, HOOK_CHART):
        if (other.namespace, other.name) != (HOOK, HOOK):
            raise VkError(
                f"the hook is already installed, as the release {other.name} in the namespace "
                f"{other.namespace}. Change it with helm, or run `vk liqo uninstall` first."
            )
    old = await installed.values() or {}
    image = given.get("image") or release.default_image(old.get("image"), reuse=False)
    values = given | {"image": image}
    target = release.Target(installed, HOOK_CHART, values, old, HOOK_LABELS)
    manifests = await target.manifests()  # This also checks the values.
    selectors = values.get("selectors") or [LIQO_SELECTOR]
    await selected(api, selectors)
    if dry_run:
        for line in manifests.splitlines():
            say(line)
        return
    async with release.prepared([target], say):
        await release.install(target, say)
    say("The hook is running. It serves later peerings by itself.")
    for name, node in sorted((await selected(api, selectors)).items()):
        say(f"{name}: {await _outcome(api, name, node)}")


async def _outcome(api: Api, name: str, node: Json) -> str:
    """Say whether logs now reach this node, and if not, why."""
    if isinstance(refusal := kubelet_of(node), str):
        return f"left alone: {refusal}"
    try:
        (found,) = await doctor.examine(api, name)
    except VkError as error:  # It may have gone meanwhile, which is no fault of the hook.
        return f"not checked: {error}"
    hops = {hop.name: hop for hop in found.hops}
    if broken := hops.get(found.broken_hop or ""):
        return f"not working yet: {broken.detail}. {broken.remedy}"
    if hops["kubelet"].result != "ok":
        return f"has its tunnels, but {hops['kubelet'].detail}"
    return "the API server reaches its kubelet"


async def uninstall(access: ClusterAccess, say: Say) -> None:
    """Remove the hook, and whatever an interrupted run or a killed hook has left."""
    async with Api(access) as api:
        await _uninstall(api, say)


async def _uninstall(api: Api, say: Say) -> None:
    """Remove the Liqo hook's releases, Leases, CSRs and namespace. Spare `vk liqo run`'s Lease."""
    await cluster.reach(api)
    releases = await (await Helm.find()).releases(api, HOOK_CHART)
    for each in releases:
        say(f"Removing the release {each.name} from the namespace {each.namespace}")
        await each.uninstall()
    await _until_gone(api, PODS.at(), _LABELLED, "the hook's pod")
    running = [
        hook
        for hook in await snapshot.list_hooks(api)
        if hook.live and not _is_held_by_a_pod(hook.lease)
    ]
    kept = [hook.lease["metadata"]["uid"] for hook in running]
    for resource in (LEASES, CSRS):
        for obj in await api.items(resource.at(), _LABELLED):
            if obj["metadata"]["uid"] not in kept:
                await api.delete(resource.of(obj))
    had_namespace = await _remove_namespace(api, say)
    for hook in running:
        say(f"`vk liqo run` is still running as {hook.lease['spec']['holderIdentity']}.")
    say("The hook is uninstalled." if releases or had_namespace else "The hook is not installed.")


def _is_held_by_a_pod(lease: Json) -> bool:
    return bool(lease["metadata"].get("ownerReferences"))


async def _remove_namespace(api: Api, say: Say) -> bool:
    """Delete the namespace that `install` made, if it is empty. Returns whether there was one."""
    query = {"labelSelector": f"{HOOK_SELECTOR},{CREATED_LABEL}=true"}
    query["fieldSelector"] = f"metadata.name={HOOK}"
    if not await api.items(NAMESPACES.at(), query):
        return False
    if await api.items(PODS.at(HOOK)) or await api.items(CLAIMS.at(HOOK)):
        say(f"The namespace {HOOK} stays: it holds somebody's pod or volume.")
    else:
        await api.delete(NAMESPACES.named(HOOK))
        await _until_gone(api, NAMESPACES.at(), query, f"the namespace {HOOK}")
    return True


async def _until_gone(api: Api, path: str, query: dict[str, str], what: str) -> None:
    if await waiting.until_none(lambda: api.items(path, query), REMOVAL_TIMEOUT):
        raise VkError(
            f"{what} is still there after {REMOVAL_TIMEOUT:g} s. `kubectl describe` says why. "
            "Run this again once it is gone."
        )
