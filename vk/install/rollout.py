"""Waiting for a Deployment, and saying at once why it will not come up."""

import asyncio
import contextlib
import re

from vk.errors import VkError
from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import PODS, Json, Resource
from vk.kube.status import condition
from vk.layout import full_name

DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments")
REPLICA_SETS = Resource("apps/v1", "ReplicaSet", "replicasets")
REVISION = "deployment.kubernetes.io/revision"
TIMEOUT = 300  # Enough to pull an image over a slow link.
POLL = 0.3
SCHEDULING_GRACE = 5.0  # A pod that is leaving may still hold the room.
CUT_OFF_GRACE = 10.0  # For a pod to get through to its clusters.
LOG_LINES = 5
STARTUP_LINES = 50
# What vk logs once it has got through to each cluster.
_RECOVERIES = {"consumer": r"node \S+ of a \S+ consumer", "provider": "the provider answers again"}
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


async def wait(api: Api, namespace: str, name: str, timeout: float = TIMEOUT) -> None:
    """Until every replica is of the newest revision and available. Raises VkError."""
    clock = asyncio.get_running_loop().time
    began = clock()
    restarts: dict[str, int] = {}
    cut_off: dict[str, float] = {}  # Since when each pod has been running but not ready.
    while not is_done(deployment := await api.get(DEPLOYMENTS.at(namespace, name))):
        replica_set, pods = await _newest(api, deployment)
        if refusal := condition(replica_set, "ReplicaFailure"):
            message = refusal.get("message", "")
            if "service account" not in message:  # It is on its way.
                raise VkError(f"the {api.role} refuses vk's pod: {message}")
        for pod in pods:
            await _check(api, pod, restarts, patient=clock() - began < SCHEDULING_GRACE)
            uid = pod["metadata"]["uid"]
            if _is_starting(pod) and clock() - cut_off.setdefault(uid, clock()) > CUT_OFF_GRACE:
                cut_off[uid] = clock()
                await _check_way_out(api, pod)
        if clock() - began > timeout:
            late = next((p for p in pods if condition(p, "Ready").get("status") != "True"), None)
            raise VkError(
                f"the pod {full_name(late)} is {late['status'].get('phase')} and not ready after "
                f"{timeout:g} s. {await _last_words(api, late)}"
                if late
                else f"the Deployment {namespace}/{name} is not rolled out after {timeout:g} s. "
                f"See `kubectl --namespace {namespace} describe deployment {name}`."
            )
        await asyncio.sleep(POLL)


def is_done(deployment: Json) -> bool:
    status, wanted = deployment.get("status", {}), deployment["spec"]["replicas"]
    return status.get("observedGeneration", 0) >= deployment["metadata"]["generation"] and all(
        status.get(count, 0) == wanted
        for count in ("replicas", "updatedReplicas", "availableReplicas")
    )


def is_backing_off(pod: Json) -> bool:
    """Whether it has failed to start, so that its kubelet waits ever longer to try again."""
    failures = (*_PULL_FAILURES, *_START_FAILURES, "CrashLoopBackOff")
    return any(
        "terminated" in each["state"] or each["state"].get("waiting", {}).get("reason") in failures
        for each in pod["status"].get("containerStatuses") or []
    )


async def _newest(api: Api, deployment: Json) -> tuple[Json, list[Json]]:
    """Older revisions do not count: their faults may be what this rollout mends."""
    metadata = deployment["metadata"]
    if deployment.get("status", {}).get("observedGeneration", 0) < metadata["generation"]:
        return {}, []
    revision = metadata.get("annotations", {}).get(REVISION)
    for each in await api.items(REPLICA_SETS.at(metadata["namespace"]), _selector(deployment)):
        if each["metadata"].get("annotations", {}).get(REVISION) == revision:
            pods = await api.items(PODS.at(metadata["namespace"]), _selector(each))
            return each, [pod for pod in pods if not pod["metadata"].get("deletionTimestamp")]
    return {}, []


async def _check(api: Api, pod: Json, restarts: dict[str, int], *, patient: bool) -> None:
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable" and not patient:
        raise VkError(
            f"no node of the {api.role} takes {full_name(pod)}: {scheduled.get('message')}"
        )
    for container in pod["status"].get("containerStatuses") or []:
        waiting = container["state"].get("waiting") or {}
        cause = waiting.get("message") or waiting.get("reason")
        if waiting.get("reason") in _PULL_FAILURES:
            raise VkError(
                f"the {api.role} cannot pull the image {container['image']}: {cause}. "
                "Build vk's Dockerfile, push the image, and name it with --image."
            )
        if waiting.get("reason") in _START_FAILURES:
            raise VkError(f"the pod {full_name(pod)} cannot start: {cause}. Check --image.")
        # A crash from before this wait may have been mended since, as by new keys.
        before = restarts.setdefault(pod["metadata"]["uid"], container["restartCount"])
        ended = container["state"].get("terminated") or container["lastState"].get("terminated")
        fresh = container["restartCount"] > before or before == 0
        if ended and fresh and "running" not in container["state"]:
            raise VkError(
                f"the pod {full_name(pod)} exited with {ended['exitCode']} "
                f"({ended.get('reason')}). "
                + (ended.get("message", "").strip() or await _last_words(api, pod))
            )


def _is_starting(pod: Json) -> bool:
    running = pod["status"].get("phase") == "Running"
    return running and condition(pod, "Ready").get("status") != "True"


def standing_trouble(log: str) -> tuple[str, str] | None:
    """The cluster that a starting vk has not got through to, and its words on why."""
    for role, recovery in _RECOVERIES.items():
        since = re.split(recovery, log)[-1]
        if found := re.findall(
            rf'(?:cannot reach the {role}|the {role} answered 40[13])[^;"\n]*', since
        ):
            return role, found[-1]
    return None


async def _check_way_out(api: Api, pod: Json) -> None:
    """vk waits for ever for a cluster, rightly, and can say so only in its log."""
    if trouble := standing_trouble(await _log(api, pod, STARTUP_LINES)):
        role, cause = trouble
        if not cause.startswith("cannot reach"):
            way_out = "Check that nothing has removed vk's grants there, and run this again."
        elif role == api.role:
            way_out = "Check kube-proxy and the firewall on the pod's node."
        elif role == "consumer":
            way_out = "Let the provider's pods through to it, or give another with --server."
        else:
            way_out = "Give --remote-server with an address that it can, or use --run-on provider."
        raise VkError(f"vk's pod {full_name(pod)} says: {cause.rstrip('.')}. {way_out}")


async def _log(api: Api, pod: Json, lines: int) -> str:
    with contextlib.suppress(KubeError):
        log = await api.read("GET", PODS.of(pod, "log"), params={"tailLines": str(lines)})
        return log.decode(errors="replace").strip()
    return ""


async def _last_words(api: Api, pod: Json) -> str:
    if text := await _log(api, pod, LOG_LINES):
        return f"Its log ends:\n{text}"
    metadata = pod["metadata"]
    return f"See `kubectl --namespace {metadata['namespace']} describe pod {metadata['name']}`."


def _selector(owner: Json) -> dict[str, str]:
    labels = owner["spec"]["selector"]["matchLabels"]
    return {"labelSelector": ",".join(f"{key}={value}" for key, value in labels.items())}
