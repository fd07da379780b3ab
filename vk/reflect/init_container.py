"""The init container that some copies get under --network. Pure functions.

The gateway knows a pod by its address, which a kubelet reports only after it has started all the
containers that it can. With an init container that ends at once, that is before any of the pod's
own. The same container can write a hosts file.
"""

from vk.copies.references import containers
from vk.kube.resources import Json

NAME = "vk-network"
# As much as the pod's first container, so that its size, its QoS class and its limits stay valid.
_RESOURCES = ("cpu", "memory", "ephemeral-storage")


def reports_address_late(spec: Json) -> bool:
    """True if a container could run for long before the kubelet reports the pod's address."""
    first = (spec.get("initContainers") or [])[:1] or spec["containers"]
    return len(first) > 1 or "postStart" in (first[0].get("lifecycle") or {})


def can_run_in(spec: Json) -> bool:
    """True unless the pod is for Windows, or has a container with this one's name."""
    selected = (spec.get("nodeSelector") or {}).get("kubernetes.io/os")
    is_windows = "windows" in (selected, (spec.get("os") or {}).get("name"))
    return not is_windows and all(each["name"] != NAME for each in containers(spec))


def prepend(spec: Json, image: str, command: list[str], mounts: list[Json]) -> None:
    """Make the pod run `command` first, in a container that passes Pod Security's `restricted`."""
    given = spec["containers"][0].get("resources") or {}
    as_root = (spec.get("securityContext") or {}).get("runAsUser") == 0
    container = {
        "name": NAME,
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
