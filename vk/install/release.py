"""The one installer, for `vk peer`, `vk offload`, `vk invite` and `vk liqo install`.

A command describes each release that it wants as a `Target`, asks its questions, and then calls
`install` inside `prepared`. Every failure raises VkError.
"""

import contextlib
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass

import yaml

from vk import __version__
from vk.agent.rules import ENFORCE
from vk.diagnose import conditions, installation
from vk.errors import VkError
from vk.install import handover, lock, preflight, routers, waiting
from vk.install.helm import Helm, Release
from vk.install.preflight import Cluster
from vk.install.waiting import Say as Say
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.permissions import rule
from vk.kube.resources import CONFIG_MAPS, DEPLOYMENTS, NAMESPACES, PODS, Json
from vk.kube.status import deleting
from vk.peering import layout
from vk.peering.conditions import Condition, Type
from vk.peering.layout import PeeringSide, labels_of
from vk.peering.names import CREATED_LABEL, PEERING_LABEL, Peering
from vk.peering.rights import chart_folder

ACCOUNT_WAIT = 30.0  # For a new namespace to get its default ServiceAccount.
DELETION_WAIT = 90.0  # For a namespace that is being deleted, as after `vk unpeer`.
_NOT_FOR_A_TRIAL = ("startupProbe", "livenessProbe", "readinessProbe", "volumeMounts", "ports")
_TRIAL = "vk-trial-"

_RBAC = "rbac.authorization.k8s.io"
_WRITE = "get create patch delete"
# What the admin who installs a peering's release must be allowed, in either cluster.
INSTALL_RULES = [
    rule(_WRITE, "clusterroles clusterrolebindings roles rolebindings", _RBAC),
    rule("bind escalate", "clusterroles roles", _RBAC),
    rule(f"list {_WRITE}", "namespaces secrets configmaps serviceaccounts services"),
    rule("list delete", "pods"),
    rule(f"list {_WRITE}", "deployments", "apps"),
    rule("list", "replicasets", "apps"),
    rule(_WRITE, "poddisruptionbudgets", "policy"),
    rule(_WRITE, "leases", "coordination.k8s.io"),
    rule(
        _WRITE,
        "validatingadmissionpolicies validatingadmissionpolicybindings",
        "admissionregistration.k8s.io",
    ),
]


class Changed(VkError):
    """Another command has changed the release since this one made its plan."""


@dataclass(frozen=True)
class Target:
    """A release as a command wants it to be."""

    release: Release
    chart: str
    values: Json
    old: Json  # The installed values on which the plan rests. Empty for a new release.
    labels: Mapping[str, str]  # Those of its namespace, Deployments and pods.
    side: "SideRelease | None" = None  # None for the Liqo hook, which is no peering's.

    async def manifests(self) -> str:
        """Return what `install` would apply. helm also checks the values against the schema."""
        release, version = self.release, [self.side.cluster.version] if self.side else []
        place = release.namespace, release.name
        return await release.helm.template(self.chart, *place, self.values, *version)

    def namespace(self) -> Json:
        """Build the Namespace for the release."""
        labels = {**self.labels, CREATED_LABEL: "true", ENFORCE: "restricted"}
        return NAMESPACES.new({"name": self.release.namespace, "labels": labels})

    async def pods(self) -> list[Json]:
        """List the pods in the release's namespace that have the target's labels."""
        query = waiting.selector_of(dict(self.labels))
        return await self.release.api.items(PODS.at(self.release.namespace), query)


@dataclass(frozen=True)
class SideRelease(PeeringSide):
    """One side of a peering, in a cluster where the caller is an admin."""

    namespaces: Mapping[str, str]  # Consumer namespace to provider namespace.
    cluster: Cluster
    helm: Helm

    @property
    def peering(self) -> Peering:
        return Peering(self.name, self.consumer_id, self.namespaces)

    @property
    def release(self) -> Release:
        """A handle on this side's Helm release, which may not exist yet."""
        return self.helm.release(self.api, self.release_namespace, self.name)

    async def installed_values(self) -> Json:
        """Return the release's values, if any. Refuses a release that vk did not install."""
        values = await self.release.values()
        if values is not None and not self.is_own_release(values):
            raise VkError(
                f"the {self.api.role} has a Helm release {self.release_namespace}/{self.name} "
                "that `vk peer` did not make. Change it with helm, or choose another name."
            )
        return values or {}

    async def check_namespace(self) -> None:
        """Refuse a release namespace that another peering has made."""
        found = await self.api.find(NAMESPACES.named(self.release_namespace))
        in_use = found and not deleting(found) and PEERING_LABEL in labels_of(found)
        if found and in_use and not self.owns(found):
            raise VkError(
                f"the {self.api.role}'s namespace {self.release_namespace} belongs to another "
                "peering. Choose another name."
            )

    def complete(self, values: Json) -> Json:
        """Add the namespaces to `values`, and the values that say which side this is."""
        offload = [f"{local}={remote}" for local, remote in self.namespaces.items()]
        # `install` does the work of the chart's handover Job.
        return values | self.identifying_values | {"offload": offload, "handover": False}

    def target(self, values: Json, old: Json) -> Target:
        """Describe this side's release with `values`. `old` are those that it has now."""
        return Target(self.release, layout.CHART, self.complete(values), old, self.labels, self)


async def connect(
    program: Helm,
    api: Api,
    name: str,
    consumer_id: str | None,
    namespaces: Mapping[str, str],
    rules: Sequence[Json] = (),
) -> SideRelease:
    """Check that the caller can install a peering behind `api`, and has the further `rules`.

    `consumer_id` is None if that cluster is the consumer itself.
    """
    cluster = await preflight.check_cluster(api, [*INSTALL_RULES, *rules], consumer_id=consumer_id)
    return SideRelease(api, name, consumer_id or cluster.uid, namespaces, cluster, program)


@contextlib.asynccontextmanager
async def prepared(
    targets: Sequence[Target], say: Say, trial: Callable[[], Awaitable[None]] | None = None
) -> AsyncIterator[None]:
    """Make each target's namespace, hold its lock, and try its image, or leave that to `trial`.

    Raises Changed if a release is no longer as planned. If an image does not run, the new
    namespaces are deleted again. List the consumer first, so that no two commands deadlock.
    """
    async with contextlib.AsyncExitStack() as locks:
        made = [each for each in targets if await _create_namespace(each)]
        for each in targets:
            await locks.enter_async_context(lock.held(each.release, each.labels, say))
            if (await each.release.values() or {}) != each.old:
                raise Changed(
                    f"another command has just changed the release {each.release.name} in the "
                    f"{each.release.api.role}, so this one changed nothing. Run it again."
                )
            for pod in await each.pods():
                if pod["metadata"].get("generateName") == _TRIAL:  # A killed command has left it.
                    await each.release.api.delete(PODS.of(pod), grace=0)
        try:
            await (trial() if trial else try_images(targets, say))
        except VkError as error:
            for each in made:  # Under the lock, or another command could be installing there.
                await each.release.api.delete(NAMESPACES.of(each.namespace()))
            await locks.aclose()
            await parallel.each(_wait_for_deletion, made)
            raise VkError(f"{error} Nothing was changed.") from None
        yield


async def install(target: Target, say: Say, *, partial: bool = False) -> list[Condition]:
    """Run Helm, and wait for the release's pods and conditions. Call this inside `prepared`.

    Returns the failing conditions that are no reason to stop: what keeps pods off the node, and
    with `partial` what --allow-partial accepts, or in the provider a link that is down.
    """
    await roll_out(target, say)
    return await wait_until_working(target, say, partial=partial)


async def roll_out(target: Target, say: Say) -> None:
    """Run Helm, and wait for the release's pods, which need nothing of the other cluster."""
    release, side = target.release, target.side
    api, query = release.api, waiting.selector_of(dict(target.labels))
    say(f"Installing the release in the {api.role}, in the namespace {release.namespace}")
    stalled = list(filter(waiting.is_backing_off, await target.pods()))
    options = CONFIG_MAPS.at(release.namespace, layout.options_name(release.name))
    if side and target.old and not await api.find(options):
        await _hand_over(side)
    has_routers = bool(target.values.get("podIps"))
    if has_routers:
        await routers.set_pod_security(api, release.namespace, for_routers=True)
    try:
        await release.install(target.chart, target.values)
    finally:
        # Helm may fail before or after it stores the values, and the next command goes by those.
        was_privileged = has_routers or target.old.get("podIps")
        if was_privileged and not (await release.values() or {}).get("podIps"):
            await routers.set_pod_security(api, release.namespace, for_routers=False)
    stalled += await installation.pods_with_dead_tokens(api, release.namespace, await target.pods())
    # What made these pods fail may be mended now, but their next retry could be minutes away.
    for pod in stalled:
        await api.delete(PODS.of(pod), uid=pod["metadata"]["uid"])
    deployments = await api.items(DEPLOYMENTS.at(release.namespace), query)
    await parallel.each(lambda each: waiting.for_rollout(api, each), deployments)
    if has_routers:
        await routers.wait(api, release.namespace, release.name, say)


async def wait_until_working(target: Target, say: Say, *, partial: bool = False) -> list[Condition]:
    """Wait for the release's conditions. Returns the failing ones that are no reason to stop."""
    release, side, api = target.release, target.side, target.release.api
    if side is None:
        return []
    if side.is_provider:
        return await waiting.for_conditions(
            lambda: conditions.of_provider(api, side.name, release.namespace),
            lambda each: partial and each.type == Type.API_LINK,
        )
    say("Waiting for the node and its tunnels")
    return await waiting.for_conditions(
        lambda: conditions.of_peering(api, side.name),
        lambda each: keeps_pods_off(each) or (partial and conditions.is_partial(each)),
    )


def keeps_pods_off(condition: Condition) -> bool:
    """Whether the condition reports a cordon, a taint or no free capacity."""
    return condition.type == conditions.Seen.SCHEDULABLE


async def _hand_over(side: SideRelease) -> None:
    """Keep Helm from deleting what an older chart put into the namespaces that stay."""
    consumer_id = side.consumer_id if side.is_provider else None
    staying = list(side.namespaces.values() if side.is_provider else side.namespaces)
    await handover.keep(side.api, side.name, consumer_id, side.release_namespace, staying)


async def _create_namespace(target: Target) -> bool:
    """Create the release's namespace. Returns False if it was there already."""
    api = target.release.api
    if await _wait_for_deletion(target):
        return False
    try:
        await api.create(NAMESPACES.at(), target.namespace())
    except ApiError as error:
        if error.status != 409:
            raise
        return False
    return True


async def _wait_for_deletion(target: Target) -> Json | None:
    """Wait while the release's namespace is being deleted. Returns the namespace, if it exists."""
    api, name = target.release.api, target.release.namespace
    found = None

    async def terminating() -> list[Json]:
        nonlocal found
        found = await api.find(NAMESPACES.named(name))
        return [found] if found and deleting(found) else []

    if await waiting.until_none(terminating, DELETION_WAIT):
        raise VkError(
            f"the {api.role}'s namespace {name} is still being deleted. "
            f"`kubectl describe namespace {name}` says what holds it."
        )
    return found


def published_image() -> str:
    """Return the image that a published chart names. It is empty in a checkout."""
    return str(yaml.safe_load((chart_folder(layout.CHART) / "values.yaml").read_text())["image"])


def default_image(installed: str | None, *, reuse: bool, published: str | None = None) -> str:
    """Choose the image when --image is not given.

    The installed one stays, unless it is an earlier release's published image and `reuse` is off.
    """
    own = published_image() if published is None else published
    earlier_release = own and re.fullmatch(
        re.escape(own.rpartition(":")[0]) + r":\d+\.\d+\.\d+", installed or ""
    )
    if installed and (reuse or not earlier_release):
        return installed
    return own or f"vk:{__version__}"


def trial_pod(deployment: Json, namespace: str, arguments: Sequence[str] = ()) -> Json:
    """Build a pod that is placed like the Deployment's, and by default prints its command's help.

    The image of a vk that this chart cannot run lacks that command, and so fails the trial.
    """
    template = deployment["spec"]["template"]
    spec = {k: v for k, v in template["spec"].items() if k not in ("serviceAccountName", "volumes")}
    container = {k: v for k, v in spec["containers"][0].items() if k not in _NOT_FOR_A_TRIAL}
    spec |= {
        "containers": [container | {"args": list(arguments) or [container["args"][0], "--help"]}],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 0,
    }
    # Without these labels, none of vk's Services and commands takes it for a replica.
    selecting = ("app.kubernetes.io/component", "vk/gateway")
    labels = {k: v for k, v in template["metadata"]["labels"].items() if k not in selecting}
    return PODS.new({"namespace": namespace, "generateName": _TRIAL, "labels": labels}, spec=spec)


async def try_images(targets: Sequence[Target], say: Say) -> None:
    """Run each target's image once in its cluster, to see that it can be pulled and starts."""
    await parallel.each(lambda each: _try_image(each, say), targets)


async def _try_image(target: Target, say: Say) -> None:
    """Run the image once, unless the release already runs this chart's pods from it."""
    image = target.values["image"]
    for pod in await target.pods():
        container = pod["spec"]["containers"][0]
        is_main = container.get("args", [""])[0] in ("node", "agent", "liqo")
        if is_main and container["image"] == image and _is_replica(pod):
            return
    await run_trial(target, (), say)


async def run_trial(target: Target, arguments: Sequence[str], say: Say) -> str:
    """Run the image once, and return the pod's termination message, which is usually empty."""
    api = target.release.api
    say(f"Trying the image {target.values['image']} in the {api.role}")
    objects = filter(None, yaml.safe_load_all(await target.manifests()))
    deployments = [each for each in objects if each["kind"] == "Deployment"]
    main = next(each for each in deployments if "vk/gateway" not in _pod_labels(each))
    if pod := await _create_trial(api, trial_pod(main, target.release.namespace, arguments)):
        try:
            return await waiting.for_success(api, pod)
        finally:
            await api.delete(PODS.of(pod), grace=0)
    say(f"The {api.role} refuses a trial pod, so nothing was tried there")
    return ""


def _is_replica(pod: Json) -> bool:
    """Whether the pod runs, and belongs to a Deployment."""
    return pod["status"].get("phase") == "Running" and "pod-template-hash" in labels_of(pod)


def _pod_labels(deployment: Json) -> dict[str, str]:
    return labels_of(deployment["spec"]["template"])


async def _create_trial(api: Api, pod: Json) -> Json:
    """Create the pod. Returns nothing if the cluster refuses, as one that bans bare pods would."""
    created: Json = {}

    async def too_early() -> list[ApiError]:
        """Try to create the pod, and return the error only if its ServiceAccount is not ready."""
        try:
            created.update(await api.create(PODS.at(pod["metadata"]["namespace"]), pod))
        except ApiError as error:
            if error.status not in (400, 403, 422):
                raise
            return [error] if "service account" in error.message else []
        return []

    await waiting.until_none(too_early, ACCOUNT_WAIT)
    return created
