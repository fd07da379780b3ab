"""The status that a consumer's pod should have. Nothing here touches a cluster.

Each function starts from the pod's present status, so an unchanged copy gives an equal result.
"""

from collections.abc import Mapping

from vk.copies import marks
from vk.copies.marks import Held
from vk.kube.resources import Json
from vk.kube.status import condition, deleting, finished
from vk.peering.network import INIT_CONTAINER

DELETED = "ProviderPodDeleted"
EVICTED = "Evicted"
DISRUPTIONS = (DELETED, EVICTED)
REFUSED = "ProviderRefused"

_LISTS = {
    "initContainers": "initContainerStatuses",
    "containers": "containerStatuses",
    "ephemeralContainers": "ephemeralContainerStatuses",
}
_COPIED = ("reason", "message", "resize", "resources", "allocatedResources")
_ADDRESSES = ("podIP", "podIPs")
_READINESS = ("Initialized", "ContainersReady", "Ready")
_OTHER_CONDITIONS = ("PodReadyToStartContainers", "PodResizePending", "PodResizeInProgress")
_DISRUPTION = "DisruptionTarget"
_NOT_READY = {"status": "False", "reason": "Terminating"}
# Every version of Kubernetes stores these. An older consumer drops the others.
_CONTAINER_FIELDS = {
    *("name", "state", "lastState", "ready", "started", "restartCount"),
    *("image", "imageID", "containerID"),
}
_NEWER_FIELDS = {"observedGeneration", "resize", "resources", "allocatedResources", "hostIPs"}


def mirrored(pod: Json, copy: Json, now: str, *, routed: bool, gate_refusal: str = "") -> Json:
    """Return the pod's status as its copy reports it.

    Containers that the provider added are left out, and so are the pod IPs unless `routed`.
    """
    copy_status = _without_init_container(pod, copy.get("status") or {})
    copy = copy | {"status": copy_status}
    status = _editable_status(pod)
    for key in _COPIED + _ADDRESSES:
        status.pop(key, None)
        if key in copy_status and (routed or key not in _ADDRESSES):
            status[key] = copy_status[key]
    if "startTime" in copy_status:
        status.setdefault("startTime", copy_status["startTime"])
    if copy_status.get("phase") in ("Running", "Succeeded", "Failed"):
        status["phase"] = copy_status["phase"]
    waiting = _why_unscheduled(copy, gate_refusal)
    status |= waiting or {}
    _fill_containers(status, pod, copy_status, waiting)

    _set_condition(status, now, "PodScheduled", "True")  # For a pod that no scheduler saw.
    _set_condition(status, now, marks.OFFLOADED, "True", "Offloaded", str(marks.record_of(copy)))
    taken_away = deleting(copy) and not deleting(pod)
    for kind in (*_READINESS, *_OTHER_CONDITIONS, _DISRUPTION):
        found = condition(copy, kind)
        if kind == "Ready" and found.get("status") == "True":
            found = _failed_readiness_gate(pod) or (_NOT_READY if taken_away else found)
        if found:
            _set_condition(
                status, now, kind, found["status"], found.get("reason"), found.get("message")
            )
        elif kind in _READINESS:
            _set_condition(status, now, kind, _before_start(pod, kind))
        elif kind != _DISRUPTION:  # That one may be the consumer's own, so it stays.
            status["conditions"] = [c for c in status["conditions"] if c["type"] != kind]
    return status


def _without_init_container(pod: Json, copy_status: Json) -> Json:
    """Return the copy's status as if vk had added no init container, unless that one fails."""
    added = _by_name(copy_status, "initContainerStatuses").get(INIT_CONTAINER)
    own = [each["name"] for each in pod["spec"].get("initContainers") or []]
    if not added or INIT_CONTAINER in own:
        return copy_status
    state = added["state"].get("waiting") or added["state"].get("terminated") or {}
    if state.get("exitCode") == 0:
        return copy_status
    waiting = {"reason": "PodInitializing" if own else "ContainerCreating"}
    if (reason := state.get("reason")) not in (None, "PodInitializing", "ContainerCreating"):
        message = f"vk's init container {INIT_CONTAINER} fails in the provider: "
        waiting = {"reason": reason, "message": message + state.get("message", reason)}
    shown = {
        key: [c | {"state": {"waiting": waiting}} if "waiting" in c["state"] else c for c in listed]
        for key in _LISTS.values()
        if (listed := copy_status.get(key))
    }
    conditions = [c for c in copy_status.get("conditions") or [] if c["type"] != "Initialized"]
    return copy_status | shown | {"conditions": conditions}


def _why_unscheduled(copy: Json, gate_refusal: str) -> Json | None:
    """Return a reason and a message if the copy cannot be scheduled, or else None.

    vk's own gate counts only if the provider has refused to remove it.
    """
    scheduling = condition(copy, "PodScheduled")
    gates = {gate["name"] for gate in copy["spec"].get("schedulingGates") or []}
    if finished(copy):
        return None
    if gate_refusal and marks.GATE in gates:
        return {"reason": REFUSED, "message": gate_refusal}
    if others := sorted(gates - {marks.GATE}):
        message = f"In the provider, it waits for the scheduling gate {', '.join(others)}."
        return {"reason": "SchedulingGated", "message": message}
    if scheduling.get("reason") == "Unschedulable":
        message = f"In the provider: {scheduling.get('message', '')}"
        return {"reason": "Unschedulable", "message": message}
    return None


def held(pod: Json, why: Held, now: str) -> Json:
    """Return the status of a pod that stays Pending for the reason `why`."""
    cause = {"reason": why.reason, "message": str(why)}
    status = _editable_status(pod) | cause
    status.setdefault("startTime", now)
    _fill_containers(status, pod, {}, cause)  # kubectl shows a container's reason over the pod's.
    for kind in _READINESS:
        _set_condition(status, now, kind, _before_start(pod, kind))
    _set_condition(status, now, marks.OFFLOADED, "False", why.reason, str(why))
    return status


def no_longer_offloaded(pod: Json, now: str) -> Json:
    """Return the pod's status, saying that its namespace is no longer mapped to its copy's."""
    status = _editable_status(pod)
    if record := marks.record_on(pod):
        reason = "NamespaceNoLongerOffloaded"
        _set_condition(status, now, marks.OFFLOADED, "True", reason, str(record))
    return status


def placeholder(pod: Json, reason: str, message: str, now: str) -> Json:
    """Return a placeholder's status: Ready with no container, so kubectl shows 0/1 and `reason`."""
    status = {
        key: value for key, value in _editable_status(pod).items() if key not in _LISTS.values()
    }
    status |= {"phase": "Running", "reason": reason, "message": message}
    status.setdefault("startTime", now)
    for kind in ("PodScheduled", *_READINESS):
        _set_condition(status, now, kind, "True")
    _set_condition(status, now, marks.OFFLOADED, "False", reason, message)
    return status


def rejected(pod: Json, reason: str, message: str) -> Json:
    """Return the status of a pod that failed before any container was created."""
    status = {
        key: value for key, value in _editable_status(pod).items() if key not in _LISTS.values()
    }
    return status | {"phase": "Failed", "reason": reason, "message": message}


def on_host(status: Json, address: str | None) -> Json:
    """Return `status` with `address` as its host IP, or with no host IP if `address` is None."""
    status = {key: value for key, value in status.items() if key not in ("hostIP", "hostIPs")}
    return status | {"hostIP": address, "hostIPs": [{"ip": address}]} if address else status


def with_refused(status: Json, refused: Mapping[str, str], now: str) -> Json:
    """Return `status` with the `refused` ephemeral containers shown as terminated.

    That makes `kubectl debug` stop waiting for them.
    """

    def shown(container: Json) -> Json:
        """Show a waiting container that the provider refused as terminated, with exit code 128."""
        if container["name"] not in refused or "waiting" not in container["state"]:
            return container
        end = {"exitCode": 128, "reason": REFUSED, "message": refused[container["name"]]}
        return container | {"state": {"terminated": end | {"startedAt": None, "finishedAt": now}}}

    key = _LISTS["ephemeralContainers"]
    return status | {key: list(map(shown, status[key]))} if key in status else status


def refused_containers(pod: Json) -> dict[str, str]:
    """Return the provider's message for each ephemeral container that it refused, by name."""
    containers = (pod.get("status") or {}).get(_LISTS["ephemeralContainers"]) or []
    ends = {each["name"]: each["state"].get("terminated", {}) for each in containers}
    return {name: end["message"] for name, end in ends.items() if end.get("reason") == REFUSED}


def disrupted(status: Json, now: str) -> Json:
    """Return `status` marked to say that the provider evicted or deleted the unfinished copy."""
    status = _editable_status({"status": status, "metadata": {}})
    cause = condition({"status": status}, _DISRUPTION)
    if cause.get("status") == "True" and cause.get("reason") != DELETED:
        status["reason"] = EVICTED
        status["message"] = f"The provider evicted the pod: {cause.get('message', '')}"
    else:
        status["reason"], status["message"] = DELETED, "The pod was deleted in the provider."
        _set_condition(status, now, _DISRUPTION, "True", DELETED, status["message"])
    if status.get("phase") == "Succeeded":  # A clean exit on SIGTERM is not finished work.
        status["phase"] = "Failed"
    return status


def final(pod: Json, status: Json, now: str) -> Json:
    """Return the final status of a pod whose copy is gone, or will report nothing more."""
    if not deleting(pod) and not finished({"status": status}):
        status = disrupted(status, now)
    return _ended(pod, status, now)


def past_deadline(pod: Json, status: Json, now: str) -> Json:
    """Return `status` as Failed because the pod's activeDeadlineSeconds have run out."""
    message = "Pod was active on the node longer than the specified deadline"
    return _ended(pod, status, now) | {"reason": "DeadlineExceeded", "message": message}


def _ended(pod: Json, status: Json, now: str) -> Json:
    """Return `status` as Failed with every container terminated, unless it is already final."""
    if finished({"status": status}):
        return status
    status = _editable_status({"status": status, "metadata": {}}) | {"phase": "Failed"}
    _fill_containers(status, pod, status)
    for key in _LISTS.values():
        if key in status:
            status[key] = [_stopped(container, now) for container in status[key]]
    for kind in ("ContainersReady", "Ready"):
        _set_condition(status, now, kind, "False", "PodFailed")
    return status


def without_newer_fields(status: Json) -> Json:
    """Return `status` without the newer fields, which a consumer of another version may refuse."""
    return _without_newer(status, {})


def same(wanted: Json, stored: Json) -> bool:
    """Whether writing `wanted` would change nothing, given what an older consumer drops."""
    return wanted == stored or _without_newer(wanted, stored) == stored


def _without_newer(status: Json, known: Json) -> Json:
    """Return `status` without the newer fields, except those that the status `known` has."""
    result = {k: v for k, v in status.items() if k not in _NEWER_FIELDS or k in known}
    for key in result.keys() & _LISTS.values():
        stored = _by_name(known, key)
        result[key] = [
            {k: v for k, v in c.items() if k in _CONTAINER_FIELDS or k in stored.get(c["name"], ())}
            for c in result[key]
        ]
    return result


def _editable_status(pod: Json) -> Json:
    """Return a shallow copy of the pod's status to build on, with observedGeneration set."""
    status = dict(pod.get("status") or {})
    status["conditions"] = list(status.get("conditions") or [])
    # A deletion raises the generation, which alone is not worth a write.
    if (generation := pod["metadata"].get("generation")) and not deleting(pod):
        status["observedGeneration"] = generation
    return status


def _by_name(status: Json, key: str) -> dict[str, Json]:
    return {container["name"]: container for container in status.get(key) or []}


def _fill_containers(
    status: Json, pod: Json, copy_status: Json, waiting: Json | None = None
) -> None:
    """Give `status` an entry for each of the pod's containers, and none that the provider added.

    `waiting` is the state of the containers that have yet to be created.
    """
    spec = pod["spec"]
    usual = "PodInitializing" if spec.get("initContainers") else "ContainerCreating"
    waiting = waiting or {"reason": usual}
    for kind, key in _LISTS.items():
        reported, before = _by_name(copy_status, key), _by_name(pod.get("status") or {}, key)
        entries = []
        for container in spec.get(kind) or []:
            old = before.get(container["name"])
            began = old if old and ("containerID" in old or "waiting" not in old["state"]) else None
            new = reported.get(container["name"]) or began or _waiting(container, waiting)
            if (
                old
                and "terminated" not in new["state"]
                and _will_not_restart(old, container, kind, spec)
            ):
                new = old  # The API server refuses a status in which it runs again.
            entries.append({k: v for k, v in new.items() if k != "allocatedResourcesStatus"})
        if entries:
            status[key] = entries


def _will_not_restart(state: Json, container: Json, kind: str, spec: Json) -> bool:
    if not (end := state["state"].get("terminated")) or container.get("restartPolicyRules"):
        return False
    policy = container.get("restartPolicy") or spec.get("restartPolicy")
    if kind == "ephemeralContainers" or policy == "Never":
        return True
    return bool(policy == "OnFailure" and end["exitCode"] == 0)


def _waiting(container: Json, state: Json) -> Json:
    """Return the status of a container that has never started, and waits in `state`."""
    return {
        "name": container["name"],
        "state": {"waiting": state},
        "lastState": {},
        "ready": False,
        "started": False,
        "restartCount": 0,
        "image": container.get("image", ""),
        "imageID": "",
    }


def _stopped(container: Json, now: str) -> Json:
    """Return the container's status as terminated, with exit code 137 if it had not ended."""
    if "terminated" in container["state"]:
        return container
    end = {  # As a kubelet reports a container that it can no longer find.
        "exitCode": 137,
        "reason": "ContainerStatusUnknown",
        "message": "The container could not be located when the pod was terminated",
        "startedAt": container["state"].get("running", {}).get("startedAt"),
        "finishedAt": now,
    }
    return container | {"state": {"terminated": end}, "ready": False, "started": False}


def _before_start(pod: Json, kind: str) -> str:
    """Return the value, "True" or "False", of the condition `kind` before any container starts."""
    return str(kind == "Initialized" and not pod["spec"].get("initContainers"))


def _failed_readiness_gate(pod: Json) -> Json | None:
    """Return a False Ready condition if a readiness gate is not True, or else None.

    Only the consumer's pod has readiness gates, so the copy's Ready ignores them.
    """
    for gate in pod["spec"].get("readinessGates") or []:
        if condition(pod, gate["conditionType"]).get("status") != "True":
            message = f'the readiness gate "{gate["conditionType"]}" is not "True"'
            return {"status": "False", "reason": "ReadinessGatesNotReady", "message": message}
    return None


def _set_condition(
    status: Json,
    now: str,
    kind: str,
    value: str,
    reason: str | None = None,
    message: str | None = None,
) -> None:
    old = condition({"status": status}, kind)
    new = {
        "type": kind,
        "status": value,
        "lastProbeTime": None,
        "lastTransitionTime": old.get("lastTransitionTime") if old.get("status") == value else now,
        **({"reason": reason} if reason else {}),
        **({"message": message} if message else {}),
    }
    conditions = status["conditions"]
    if old:
        conditions[conditions.index(old)] = new
    else:
        conditions.append(new)
