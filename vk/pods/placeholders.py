"""Pods that are bound to the node and run nothing. Nothing here touches a cluster."""

from vk.kube.resources import Json
from vk.names import NODE_LABEL
from vk.pods import marks

MIRROR_ANNOTATION = "kubernetes.io/config.mirror"


def is_placeholder(pod: Json) -> bool:
    """Whether it is vk's own mirror pod, or of a DaemonSet that did not ask for the node."""
    if marks.record_on(pod):
        return False
    owners = {owner["kind"] for owner in pod["metadata"].get("ownerReferences") or []}
    asked = NODE_LABEL in (pod["spec"].get("nodeSelector") or {})
    return is_mirror(pod) or ("DaemonSet" in owners and not asked)


def is_mirror(pod: Json) -> bool:
    return MIRROR_ANNOTATION in (pod["metadata"].get("annotations") or {})
