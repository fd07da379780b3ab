"""Which image to install, and trying it before either cluster is changed."""

import asyncio
import re
from collections.abc import Callable, Iterable

import yaml

from vk import __version__
from vk.errors import VkError
from vk.install import helm, namespaces, rollout, sweep
from vk.install.release import SideRelease
from vk.kube.backoff import Backoff
from vk.kube.errors import ApiError
from vk.kube.resources import NAMESPACES, PODS, Json
from vk.peering import layout

ACCOUNT_WAIT = 30.0  # For a new namespace to get its default ServiceAccount.
_NOT_FOR_A_TRIAL = ("startupProbe", "livenessProbe", "readinessProbe", "volumeMounts", "ports")


def published() -> str:
    """The image that a published chart names. Empty in a checkout."""
    return str(yaml.safe_load((helm.chart(layout.CHART) / "values.yaml").read_text())["image"])


def default(installed: str | None, own: str, *, reuse: bool) -> str:
    """The image to use without --image. `own` is this release's published one, if any."""
    earlier_release = own and re.fullmatch(
        re.escape(own.rpartition(":")[0]) + r":\d+\.\d+\.\d+", installed or ""
    )
    if installed and (reuse or not earlier_release):
        return installed
    return own or f"vk:{__version__}"


def trial_pod(deployment: Json, namespace: str) -> Json:
    """A pod that goes where the Deployment's would, and only prints vk's version."""
    template = deployment["spec"]["template"]
    spec = {k: v for k, v in template["spec"].items() if k not in ("serviceAccountName", "volumes")}
    container = {k: v for k, v in spec["containers"][0].items() if k not in _NOT_FOR_A_TRIAL}
    spec |= {
        "containers": [container | {"args": ["--version"]}],
        "restartPolicy": "Never",
        "automountServiceAccountToken": False,
        "terminationGracePeriodSeconds": 0,
    }
    # Without these labels, none of vk's Services and commands takes it for a replica.
    selecting = ("app.kubernetes.io/component", "vk/gateway")
    labels = {k: v for k, v in template["metadata"]["labels"].items() if k not in selecting}
    return PODS.new(
        {"namespace": namespace, "generateName": "vk-trial-", "labels": labels}, spec=spec
    )


async def try_out(sides: Iterable[SideRelease], values: Json, say: Callable[[str], None]) -> None:
    """Run the image once on each side that does not run it yet.

    Raises VkError, and then leaves nothing behind.
    """
    made = []
    try:
        for side in sides:
            if await _is_in_use(side, values["image"]):
                continue
            say(f"Trying the image {values['image']} in the {side.api.role}")
            await namespaces.wait_for_deletions(side, [side.release_namespace])
            if await side.api.find(NAMESPACES.named(side.release_namespace)) is None:
                await side.create_namespace()
                made.append(side)
            await _run_once(side, values)
    except VkError as error:
        for side in made:
            home = await side.api.get(NAMESPACES.named(side.release_namespace))
            await sweep.remove_namespaces(side, [home])
        raise VkError(f"{error} Nothing was changed.") from None


async def _is_in_use(side: SideRelease, image: str) -> bool:
    pods = await side.api.items(PODS.at(side.release_namespace), {"labelSelector": side.selector})
    running = (pod for pod in pods if pod["status"].get("phase") == "Running")
    return any(pod["spec"]["containers"][0]["image"] == image for pod in running)


async def _run_once(side: SideRelease, values: Json) -> None:
    objects = filter(None, yaml.safe_load_all(await side.manifests(values)))
    deployment = next(each for each in objects if each["kind"] == "Deployment")
    if pod := await _start(side, trial_pod(deployment, side.release_namespace)):
        try:
            await rollout.wait_for_pod(side.api, pod)
        finally:
            await side.api.delete(PODS.of(pod), grace=0)


async def _start(side: SideRelease, pod: Json) -> Json | None:
    """None if the cluster refuses it, as one that allows no bare pods would."""
    clock, backoff = asyncio.get_running_loop().time, Backoff(0.05)
    deadline = clock() + ACCOUNT_WAIT
    while True:
        try:
            return await side.api.create(PODS.at(side.release_namespace), pod)
        except ApiError as error:
            if error.status not in (400, 403, 422):
                raise
            if "service account" not in error.message or clock() > deadline:
                return None
        await backoff.wait()
