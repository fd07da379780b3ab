"""Waits for pods to start and for conditions to hold. A wait that fails names the cause."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Collection
from typing import TypeVar

from vk.diagnose import conditions
from vk.errors import VkError
from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.errors import KubeError
from vk.kube.resources import DEPLOYMENTS, LEASES, PODS, Json, Resource
from vk.kube.status import condition, deleting
from vk.node import lease
from vk.peering.conditions import Condition
from vk.peering.layout import annotations_of, full_name

T = TypeVar("T")
Say = Callable[[str], None]  # Prints a line of progress.
ReadConditions = Callable[[], Awaitable[list[Condition]]]

REPLICA_SETS = Resource("apps/v1", "ReplicaSet", "replicasets")
REVISION = "deployment.kubernetes.io/revision"
POLL = 0.3
LONGEST_PAUSE = 0.5
RENEWAL_WAIT = lease.RENEW_INTERVAL + lease.RETRY_INTERVAL
ROLLOUT_TIMEOUT = 300.0  # Enough to pull an image over a slow link.
PROGRESS_TIMEOUT = 150.0  # An old Lease may have to expire, and a large provider lists slowly.
FAILURE_TIMEOUT = 15.0  # A condition has failed once it has outlasted a few of vk's retries.
SCHEDULING_GRACE = 5.0  # A terminating pod may still hold the room that the new one needs.
LOG_LINES = 5
_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_FAILURES = ("CreateContainerConfigError", "CreateContainerError", "RunContainerError")


async def until_none(remaining: Callable[[], Awaitable[Collection[T]]], timeout: float) -> list[T]:
    """Poll until `remaining()` is empty. Returns what still remains after `timeout` seconds."""
    deadline, backoff = time.monotonic() + timeout, Backoff(0.05, LONGEST_PAUSE)
    while (left := await remaining()) and time.monotonic() < deadline:
        await backoff.wait()
    return list(left)


async def for_conditions(
    read: ReadConditions, accept: Callable[[Condition], bool] = lambda _: False
) -> list[Condition]:
    """Wait until each condition holds, or `accept` allows its failure. Returns those failures.

    Raises VkError with the first condition that keeps failing, or progresses for too long.
    """
    began = time.monotonic()
    failing_since: dict[str, float] = {}
    while True:
        unmet, now = [each for each in await read() if not each.ok], time.monotonic()
        if not (blocking := [each for each in unmet if not accept(each)]):
            return unmet
        failed = [each for each in blocking if not each.progressing]
        failing_since = {each.type: failing_since.get(each.type, now) for each in failed}
        lasting = [each for each in failed if now - failing_since[each.type] > FAILURE_TIMEOUT]
        if lasting or now - began > PROGRESS_TIMEOUT:
            raise VkError(conditions.text((lasting or failed or blocking)[0]))
        await asyncio.sleep(POLL)


async def for_rollout(api: Api, deployment: Json) -> None:
    """Wait until every replica is of the newest revision and available. Raises VkError."""
    began, path = time.monotonic(), DEPLOYMENTS.of(deployment)
    restarts: dict[str, int] = {}
    while not _is_rolled_out(deployment := await api.get(path)):
        replica_set, pods = await _newest_replicas(api, deployment)
        refusal = condition(replica_set, "ReplicaFailure").get("message", "")
        if refusal and "service account" not in refusal:  # That is about to be created.
            raise VkError(f"the {api.role} refuses vk's pod: {refusal}")
        for pod in pods:
            await check_pod(api, pod, restarts, time.monotonic() - began)
        if time.monotonic() - began > ROLLOUT_TIMEOUT:
            late = [pod for pod in pods if condition(pod, "Ready").get("status") != "True"]
            raise VkError(
                f"the {api.role}'s Deployment {full_name(deployment)} is not rolled out after "
                f"{ROLLOUT_TIMEOUT:g} s. {await _log_tail(api, late[0]) if late else ''}".strip()
            )
        await asyncio.sleep(POLL)


async def for_success(api: Api, pod: Json) -> str:
    """Wait until the pod's one container has exited with 0, and return its termination message."""
    began = time.monotonic()
    while True:
        status = (pod := await api.get(PODS.of(pod)))["status"]
        for container in status.get("containerStatuses") or []:
            if (ended := container["state"].get("terminated", {})).get("exitCode") == 0:
                return str(ended.get("message", ""))
        await check_pod(api, pod, {}, time.monotonic() - began)
        if time.monotonic() - began > ROLLOUT_TIMEOUT or status.get("phase") == "Failed":
            cause = status.get("message") or f"it has not started after {ROLLOUT_TIMEOUT:g} s"
            raise VkError(f"the {api.role} does not run vk's image: {cause}. Check its nodes.")
        await asyncio.sleep(POLL)


def _is_rolled_out(deployment: Json) -> bool:
    status, wanted = deployment.get("status", {}), deployment["spec"]["replicas"]
    return status.get("observedGeneration", 0) >= deployment["metadata"]["generation"] and all(
        status.get(count, 0) == wanted
        for count in ("replicas", "updatedReplicas", "availableReplicas")
    )


def is_backing_off(pod: Json) -> bool:
    """Whether the pod has failed to start, so that its kubelet waits ever longer to try again."""
    failures = (*_PULL_FAILURES, *_START_FAILURES, "CrashLoopBackOff")
    return any(
        "terminated" in each["state"] or each["state"].get("waiting", {}).get("reason") in failures
        for each in pod["status"].get("containerStatuses") or []
    )


def selector_of(labels: Json) -> dict[str, str]:
    """Return the query that lists the objects with these labels."""
    return {"labelSelector": ",".join(f"{key}={value}" for key, value in labels.items())}


async def _newest_replicas(api: Api, deployment: Json) -> tuple[Json, list[Json]]:
    """Return the newest ReplicaSet and its pods. The faults of older ones do not count."""
    metadata = deployment["metadata"]
    if deployment.get("status", {}).get("observedGeneration", 0) < metadata["generation"]:
        return {}, []

    async def selected(resource: Resource, owner: Json) -> list[Json]:
        query = selector_of(owner["spec"]["selector"]["matchLabels"])
        return await api.items(resource.at(metadata["namespace"]), query)

    for each in await selected(REPLICA_SETS, deployment):
        if annotations_of(each).get(REVISION) == annotations_of(deployment).get(REVISION):
            return each, [pod for pod in await selected(PODS, each) if not deleting(pod)]
    return {}, []


async def check_pod(api: Api, pod: Json, restarts: dict[str, int], waited: float) -> None:
    """Raise VkError if the pod cannot start. `restarts` keeps each pod's count at first sight."""
    scheduled = condition(pod, "PodScheduled")
    if scheduled.get("reason") == "Unschedulable" and waited > SCHEDULING_GRACE:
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
            output = ended.get("message", "").strip() or await _log_tail(api, pod)
            if "No such command" in output:
                output = "Its image is of another version of vk. Name this one's with --image."
            raise VkError(
                f"the pod {full_name(pod)} exited with {ended['exitCode']} "
                f"({ended.get('reason')}). {output}"
            )


async def _log_tail(api: Api, pod: Json) -> str:
    """Return the end of the pod's log for an error message, or else a command that says more."""
    with contextlib.suppress(KubeError):
        log = await api.read("GET", PODS.of(pod, "log"), params={"tailLines": str(LOG_LINES)})
        if text := log.decode(errors="replace").strip():
            return f"The pod's log ends:\n{text}"
    metadata = pod["metadata"]
    return f"See `kubectl --namespace {metadata['namespace']} describe pod {metadata['name']}`."


async def running_daemon(consumer: Api, name: str) -> str | None:
    """Return the host name of a vk that is renewing the node's Lease, if any.

    This waits to see a renewal, since the Lease's time may come from a clock that is wrong.
    """
    path = LEASES.at(lease.NAMESPACE, name)
    first = (await consumer.find(path) or {}).get("spec", {})
    latest = first

    async def unchanged() -> list[bool]:
        """Read the Lease again, and return [True] while it is held but not yet renewed."""
        nonlocal latest
        latest = (await consumer.find(path) or {}).get("spec", {})
        return [True] if latest == first and latest.get("holderIdentity") else []

    if await until_none(unchanged, RENEWAL_WAIT):
        return None
    return str(latest.get("holderIdentity") or "").rpartition("_")[0] or None
