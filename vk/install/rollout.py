"""Waits for a Deployment's rollout, and fails early with the cause if it cannot succeed."""

import asyncio
import contextlib

from vk.errors import NOT_REACHED, PeeringRole, Reason, VkError
from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import PODS, Json, Resource
from vk.kube.status import condition
from vk.logs import unresolved_errors
from vk.peering.layout import full_name

DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments")
REPLICA_SETS = Resource("apps/v1", "ReplicaSet", "replicasets")
REVISION = "deployment.kubernetes.io/revision"
TIMEOUT = 300  # Enough to pull an image over a slow link.
POLL = 0.3
SCHEDULING_GRACE = 5.0  # A terminating pod may still hold the room that the new one needs.
CONNECT_GRACE = 10.0  # How long a running pod may stay unready before its log is read.
LOG_LINES = 5
STARTUP_LINES = 50
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


async def wait(api: Api, namespace: str, name: str, timeout: float = TIMEOUT) -> None:
    """Until every replica is of the newest revision and available. Raises VkError."""
    clock = asyncio.get_running_loop().time
    began = clock()
    restarts: dict[str, int] = {}
    checked: dict[str, float] = {}  # When each unready pod was first seen, or its log last read.
    while not is_done(deployment := await api.get(DEPLOYMENTS.at(namespace, name))):
        replica_set, pods = await _newest(api, deployment)
        if refusal := condition(replica_set, "ReplicaFailure"):
            message = refusal.get("message", "")
            if "service account" not in message:  # The ServiceAccount is about to be created.
                raise VkError(f"the {api.role} refuses vk's pod: {message}")
        for pod in pods:
            await _check_pod(
                api, pod, restarts, may_be_unscheduled=clock() - began < SCHEDULING_GRACE
            )
            uid = pod["metadata"]["uid"]
            if _is_starting(pod) and clock() - checked.setdefault(uid, clock()) > CONNECT_GRACE:
                checked[uid] = clock()
                await _check_connections(api, pod)
        if clock() - began > timeout:
            late = next((p for p in pods if condition(p, "Ready").get("status") != "True"), None)
            raise VkError(
                f"the pod {full_name(late)} is {late['status'].get('phase')} and not ready after "
                f"{timeout:g} s. {await _log_tail(api, late)}"
                if late
                else f"the Deployment {namespace}/{name} is not rolled out after {timeout:g} s. "
                f"See `kubectl --namespace {namespace} describe deployment {name}`."
            )
        await asyncio.sleep(POLL)


async def wait_for_pod(api: Api, pod: Json) -> None:
    """Until a pod that runs once has succeeded. Raises VkError."""
    clock = asyncio.get_running_loop().time
    began = clock()
    while (pod := await api.get(PODS.of(pod)))["status"].get("phase") != "Succeeded":
        ends = [
            each["state"].get("terminated") for each in pod["status"].get("containerStatuses", [])
        ]
        if any(end and end["exitCode"] == 0 for end in ends):
            return  # The phase follows later.
        await _check_pod(api, pod, {}, may_be_unscheduled=clock() - began < SCHEDULING_GRACE)
        if clock() - began > TIMEOUT or pod["status"].get("phase") == "Failed":
            cause = pod["status"].get("message") or f"it has not started after {TIMEOUT} s"
            raise VkError(f"the {api.role} does not run vk's image: {cause}. Check its nodes.")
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
    """The newest ReplicaSet and its pods. This rollout may be fixing an older one's faults."""
    metadata = deployment["metadata"]
    if deployment.get("status", {}).get("observedGeneration", 0) < metadata["generation"]:
        return {}, []
    revision = metadata.get("annotations", {}).get(REVISION)
    for each in await api.items(REPLICA_SETS.at(metadata["namespace"]), _selector(deployment)):
        if each["metadata"].get("annotations", {}).get(REVISION) == revision:
            pods = await api.items(PODS.at(metadata["namespace"]), _selector(each))
            return each, [pod for pod in pods if not pod["metadata"].get("deletionTimestamp")]
    return {}, []


async def _check_pod(
    api: Api, pod: Json, restarts: dict[str, int], *, may_be_unscheduled: bool
) -> None:
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable" and not may_be_unscheduled:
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
        # A crash from before this wait does not count: new keys, say, may have fixed its cause.
        before = restarts.setdefault(pod["metadata"]["uid"], container["restartCount"])
        ended = container["state"].get("terminated") or container["lastState"].get("terminated")
        fresh = container["restartCount"] > before or before == 0
        if ended and fresh and "running" not in container["state"]:
            raise VkError(
                f"the pod {full_name(pod)} exited with {ended['exitCode']} "
                f"({ended.get('reason')}). "
                + (ended.get("message", "").strip() or await _log_tail(api, pod))
            )


def _is_starting(pod: Json) -> bool:
    running = pod["status"].get("phase") == "Running"
    return running and condition(pod, "Ready").get("status") != "True"


def connection_failure(log: str, runs_in: PeeringRole) -> str | None:
    """Why a starting pod cannot use one of its clusters, with the way out. None if it can."""
    errors = [e for e in unresolved_errors(log) if e.code.reason in (*NOT_REACHED, Reason.DENIED)]
    if not errors:
        return None
    # vk needs the consumer first, so its latest error wins over any about the provider.
    message, code = max(reversed(errors), key=lambda each: each.code.cluster == "consumer")
    if code.reason is Reason.DENIED:
        way_out = "Check that nothing has removed vk's grants there, and run this again."
    elif code.cluster == runs_in:
        way_out = "Check kube-proxy and the firewall on the pod's node."
    elif code.cluster == "consumer":
        way_out = "Let the provider's pods through to it, or give another with --server."
    else:
        way_out = "Give --remote-server with an address that it can, or use --run-on provider."
    return f"{message.partition(';')[0].rstrip('.')}. {way_out}"


async def _check_connections(api: Api, pod: Json) -> None:
    """vk retries a cluster for ever, and until it gets through can say so only in its log."""
    if failure := connection_failure(await _log(api, pod, STARTUP_LINES), api.role):
        raise VkError(f"vk's pod {full_name(pod)} says: {failure}")


async def _log(api: Api, pod: Json, lines: int) -> str:
    with contextlib.suppress(KubeError):
        log = await api.read("GET", PODS.of(pod, "log"), params={"tailLines": str(lines)})
        return log.decode(errors="replace").strip()
    return ""


async def _log_tail(api: Api, pod: Json) -> str:
    if text := await _log(api, pod, LOG_LINES):
        return f"Its log ends:\n{text}"
    metadata = pod["metadata"]
    return f"See `kubectl --namespace {metadata['namespace']} describe pod {metadata['name']}`."


def _selector(owner: Json) -> dict[str, str]:
    labels = owner["spec"]["selector"]["matchLabels"]
    return {"labelSelector": ",".join(f"{key}={value}" for key, value in labels.items())}
