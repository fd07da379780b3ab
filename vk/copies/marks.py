"""vk's marks: the labels, annotations and condition that tie a copy to its original.

They are stored in users' clusters, so none of them may change.

A pod's author cannot forge a mark. A pod's own keys under `vk/` are never copied to the provider.
On the consumer, the record is a condition, which a new pod cannot bring and an edit cannot touch.
"""

import hashlib
import json
import re
from collections.abc import Mapping
from typing import NamedTuple

from vk.kube.cache import Key
from vk.kube.resources import Json
from vk.kube.status import condition
from vk.peering.names import FINALIZER

PREFIX = "vk/"

# Annotations on a copy in the provider, which name its original in the consumer.
NAMESPACE = "vk/namespace"
NAME = "vk/name"
UID = "vk/uid"
# What was last sent for a pod, since the provider's admission may have changed the copy itself.
APPLIED = "vk/applied"
# The consumer pod's labels and annotations, as a downward API file holds them.
LABELS_FILE = "vk/labels"
ANNOTATIONS_FILE = "vk/annotations"
RENEW_AT = "vk/renew-at"
CLUSTER_IP = "vk/cluster-ip"  # The original Service's ClusterIP. The copy's own may differ.

# Annotations that users put on a pod.
NODE_SELECTOR = "vk/node-selector"
TOLERATIONS = "vk/tolerations"
RUNTIME_CLASS = "vk/runtime-class"

# On the consumer's pod.
POD_IP = "vk/pod-ip"
OFFLOADED = "vk/Offloaded"  # A condition: the record of the copy, or why there is none.

# On the Node, from `vk unpeer --force`: vk then stops every copy, within so many seconds.
STOP_WITHIN = "vk/stop-within"

# The scheduling gate that holds a run-once copy until the consumer has the record.
GATE = "vk/unrecorded"

# A kubelet keeps logs in a folder called NAMESPACE_NAME_UID, which may have 255 characters.
_MAX_NAMES_LENGTH = 255 - len("__") - 36
_RECORD = re.compile(r"Runs in the provider as ([^/]+)/(\S+), UID (\S+)\.")


class Record(NamedTuple):
    """Names the copy that was made of a pod. It is stored in the pod's condition OFFLOADED."""

    namespace: str
    name: str
    uid: str

    def __str__(self) -> str:
        return f"Runs in the provider as {self.namespace}/{self.name}, UID {self.uid}."


class Held(Exception):
    """Says why a pod cannot start, as the reason and message for its status and for an event.

    vk retries soon, unless the error is `final`: then only a change to the pod or the options
    can help.
    """

    def __init__(self, reason: str, message: str, *, final: bool = False) -> None:
        super().__init__(message)
        self.reason = reason
        self.final = final


def record_on(pod: Json) -> Record | None:
    """Return the record of the pod's copy from the pod's status, or None if there is none."""
    found = condition(pod, OFFLOADED)
    match = _RECORD.fullmatch(found.get("message", ""))
    return Record(*match.groups()) if match and found["status"] == "True" else None


def record_of(copy: Json) -> Record:
    """Return the record that identifies `copy`."""
    meta = copy["metadata"]
    return Record(meta["namespace"], meta["name"], meta["uid"])


def annotation(obj: Json, key: str) -> str:
    return str((obj["metadata"].get("annotations") or {}).get(key, ""))


def origin_marks(obj: Json) -> dict[str, str]:
    """Return the annotations that mark a copy as a copy of the consumer's object `obj`."""
    meta = obj["metadata"]
    return {NAMESPACE: meta["namespace"], NAME: meta["name"], UID: meta["uid"]}


def origin(copy: Json) -> Key:
    """Return the key of the copy's original. Its parts are empty if the marks are missing."""
    return annotation(copy, NAMESPACE), annotation(copy, NAME)


def is_copy_of(copy: Json | None, pod: Json | None) -> bool:
    return bool(copy and pod and annotation(copy, UID) == pod["metadata"]["uid"])


def replaced(old: Json, new: Json | None) -> bool:
    """Whether `old` was deleted, or gave way to another object of its name."""
    return not new or new["metadata"]["uid"] != old["metadata"]["uid"]


def without_vk_keys(pairs: Mapping[str, str] | None) -> dict[str, str]:
    return {key: value for key, value in (pairs or {}).items() if not key.startswith(PREFIX)}


def lacking(stored: Json, wanted: Json) -> dict[str, dict[str, str]]:
    """Return vk's labels and annotations on `wanted` that are missing or changed in `stored`."""
    found = {}
    for kind in ("labels", "annotations"):
        present = stored["metadata"].get(kind) or {}
        own_marks = ((k, v) for k, v in wanted["metadata"][kind].items() if k.startswith(PREFIX))
        if absent := {key: value for key, value in own_marks if present.get(key) != value}:
            found[kind] = absent
    return found


def has_finalizer(copy: Json) -> bool:
    return FINALIZER in (copy["metadata"].get("finalizers") or [])


def copy_name(remote_namespace: str, name: str) -> str:
    """Return the name of a pod's copy: the pod's own name, shortened with a hash if too long.

    The provider's namespace counts towards the limit, and may be longer than the consumer's.
    """
    limit = _MAX_NAMES_LENGTH - len(remote_namespace)
    if len(name) < limit:  # Only shortened names reach the limit, so no other name can equal one.
        return name
    suffix = digest(name)
    head = name[: limit - len(suffix)]
    return head.removesuffix(".").ljust(len(head), "0") + suffix


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:20]


def gated(copy: Json) -> bool:
    """Whether the copy still has vk's scheduling gate."""
    return any(gate["name"] == GATE for gate in copy["spec"].get("schedulingGates") or [])
