"""The init container that some copies get under --network. Pure functions.

The gateway knows a pod by its address, which a kubelet reports only after it has started all the
containers that it can. With an init container that ends at once, that is before any of the pod's
own. The same container can write a hosts file.
"""

from collections.abc import Iterator

from vk.copies.references import containers
from vk.kube.resources import Json
from vk.peering.network import INIT_CONTAINER

# As much as the pod's first container, so that its size, its QoS class and its limits stay valid.
_RESOURCES = ("cpu", "memory", "ephemeral-storage")


def reports_address_late(spec: Json) -> bool:
    """True if a container could run for long before the kubelet reports the pod's address."""
    first = (spec.get("initContainers") or [])[:1] or spec["containers"]
    return len(first) > 1 or "postStart" in (first[0].get("lifecycle") or {})


def can_run_in(spec: Json, architecture: str) -> bool:
    """True unless the pod has a container of this name, or asks for another kind of machine.

    The image is only known to run on Linux, on the gateway's own `architecture`.
    """
    systems = {*_asked_for(spec, "kubernetes.io/os"), (spec.get("os") or {}).get("name", "linux")}
    is_alike = systems == {"linux"} and {*_asked_for(spec, "kubernetes.io/arch")} <= {architecture}
    return is_alike and all(each["name"] != INIT_CONTAINER for each in containers(spec))


def _asked_for(spec: Json, label: str) -> Iterator[str]:
    """Yield each value of a node's label that the pod selects or tolerates. "" stands for any."""
    if selected := (spec.get("nodeSelector") or {}).get(label):
        yield selected
        return
    yield from (t.get("value", "") for t in spec.get("tolerations") or [] if t.get("key") == label)
    affinity = (spec.get("affinity") or {}).get("nodeAffinity") or {}
    required = affinity.get("requiredDuringSchedulingIgnoredDuringExecution") or {}
    for term in required.get("nodeSelectorTerms") or []:
        for each in term.get("matchExpressions") or []:
            if each["key"] == label:
                yield from each["values"] if each["operator"] == "In" else [""]


def prepend(spec: Json, image: str, command: list[str], mounts: list[Json]) -> None:
    """Make the pod run `command` first, in a container that passes Pod Security's `restricted`."""
    given = spec["containers"][0].get("resources") or {}
    as_root = (spec.get("securityContext") or {}).get("runAsUser") == 0
    container = {
        "name": INIT_CONTAINER,
        "image": image,
        "imagePullPolicy": "IfNotPresent",
        "command": command,
        "volumeMounts": mounts,
        "resources": {
            kind: {name: amount for name, amount in given[kind].items() if name in _RESOURCES}
            for kind in ("requests", "limits")
            if given.get(kind)
        },
        "securityContext": {
            "runAsNonRoot": not as_root,
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    spec["initContainers"] = [container, *(spec.get("initContainers") or [])]
