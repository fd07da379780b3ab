"""Which pods may be moved, and the annotations that tell other controllers so.

Nothing here touches a cluster.
"""

from vk.copies import marks
from vk.copies.eligibility import controller_of
from vk.kube.resources import Json
from vk.peering.layout import annotations_of
from vk.peering.names import NODE_LABEL

PREFERRED = "preferredDuringSchedulingIgnoredDuringExecution"
# The term of node affinity that the webhook gives each pod that may overflow.
ON_A_REAL_NODE = {
    "weight": 100,
    "preference": {"matchExpressions": [{"key": NODE_LABEL, "operator": "DoesNotExist"}]},
}

DELETION_COST = "controller.kubernetes.io/pod-deletion-cost"
OVERFLOWED_COST = "-1"  # Just below the default, so that any lower cost of a user's still wins.

SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
DISPOSABLE_VOLUMES = "cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"
PREFER_NO_EVICTION = "descheduler.alpha.kubernetes.io/prefer-no-eviction"

# The controllers whose pods cluster-autoscaler moves unasked, less Job.
_REPLACING = {"DaemonSet", "ReplicaSet", "ReplicationController", "StatefulSet"}


def runs_once(pod: Json) -> bool:
    """Whether the pod runs to completion, as a Job's does: its restartPolicy is not Always."""
    return bool(pod["spec"].get("restartPolicy", "Always") != "Always")


def is_movable(pod: Json) -> bool:
    """Whether a controller would replace the pod if it were evicted, and repeat no work."""
    return bool(controller_of(pod)) and not runs_once(pod)


def prefers_real_nodes(pod: Json) -> bool:
    """Whether the pod has the preference that the webhook adds under `overflow`."""
    affinity = (pod["spec"].get("affinity") or {}).get("nodeAffinity") or {}
    return ON_A_REAL_NODE in (affinity.get(PREFERRED) or [])


def deletion_cost(pod: Json) -> dict[str, str]:
    """Return the annotation that makes a ReplicaSet remove this overflowed pod first.

    The result is empty for any other pod on the node, and for one that has a cost.
    """
    is_due = _controller_kind(pod) == "ReplicaSet" and prefers_real_nodes(pod)
    if not is_due or DELETION_COST in annotations_of(pod):
        return {}
    return {DELETION_COST: OVERFLOWED_COST}


def eviction_hints(pod: Json) -> dict[str, str]:
    """Return the annotations that tell the provider's autoscaler whether it may move the copy.

    It cannot see the pod's controller, and does not know the copy's, which is a Namespace. So vk
    says what the autoscaler would conclude from the pod itself, but protects one that runs once.
    """
    if runs_once(pod):
        return {SAFE_TO_EVICT: "false", PREFER_NO_EVICTION: "true"}
    if _controller_kind(pod) in _REPLACING and not _has_local_data(pod):
        return {SAFE_TO_EVICT: "true"}
    return {}


def _controller_kind(pod: Json) -> str:
    return str((controller_of(pod) or {}).get("kind", ""))


def _has_local_data(pod: Json) -> bool:
    """Whether the pod has a volume on its node's disk that its author has not called disposable."""
    disposable = marks.annotation(pod, DISPOSABLE_VOLUMES).split(",")
    return any(
        "hostPath" in each or ("emptyDir" in each and each["emptyDir"].get("medium") != "Memory")
        for each in pod["spec"].get("volumes") or []
        if each["name"] not in disposable
    )
