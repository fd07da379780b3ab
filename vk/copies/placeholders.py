"""Placeholders: pods that are bound to the node and run nothing. Nothing here touches a cluster.

A DaemonSet's rollout waits for its pod on every node, so such a pod is reported Ready.
"""

from vk.copies import marks
from vk.kube.resources import Json
from vk.peering.names import NODE_LABEL

MIRROR_ANNOTATION = "kubernetes.io/config.mirror"
DAEMON_SET_REASON = "DaemonSetNotOffloaded"


def is_placeholder(pod: Json) -> bool:
    """Whether the pod is vk's mirror pod, or a DaemonSet's pod that did not ask for the node."""
    owners = {owner["kind"] for owner in pod["metadata"].get("ownerReferences") or []}
    asked = NODE_LABEL in (pod["spec"].get("nodeSelector") or {})
    # The reason outlasts the owner, which `kubectl delete --cascade=orphan` removes.
    reported = (pod.get("status") or {}).get("reason") == DAEMON_SET_REASON
    idle = is_mirror(pod) or reported or ("DaemonSet" in owners and not asked)
    return idle and not marks.record_on(pod)


def idle_container(name: str) -> Json:
    """Return a container for a pod that never runs. Every Pod Security level admits it."""
    restricted = {
        "runAsNonRoot": True,
        "allowPrivilegeEscalation": False,
        "capabilities": {"drop": ["ALL"]},
        "seccompProfile": {"type": "RuntimeDefault"},
    }
    return {"name": name, "image": f"vk.invalid/{name}:1", "securityContext": restricted}


def is_mirror(pod: Json) -> bool:
    return MIRROR_ANNOTATION in (pod["metadata"].get("annotations") or {})


def explanation(pod: Json) -> tuple[str, str]:
    """Return the reason and the message for a placeholder's status."""
    node = pod["spec"]["nodeName"]
    if is_mirror(pod):
        return "RunsNothing", (
            f"This pod runs nothing. Its anti-affinity keeps pods that tolerate every taint off "
            f"the virtual node {node}."
        )
    return DAEMON_SET_REASON, (
        f"This pod runs nothing: {node} is a virtual node, with no machine for a DaemonSet to "
        "look after. It is reported Ready so that the DaemonSet's rollouts finish. To run it in "
        f"the provider, give it the node selector {NODE_LABEL}: {node}."
    )
