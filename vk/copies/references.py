"""Every way in which a pod names a ConfigMap or a Secret, and what their copies are called."""

import functools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from vk.copies import marks
from vk.kube.resources import Json

CONFIG_MAP = "configmap"
SECRET = "secret"
ROOT_CA = "kube-root-ca.crt"  # The provider keeps its own under this name in every namespace.
RESERVED = "vk."
TOKEN_PREFIX = f"{RESERVED}token."
POLICIES_PREFIX = f"{RESERVED}policies."

CONTAINER_LISTS = ("initContainers", "containers", "ephemeralContainers")
_VARIABLE_SOURCES = {  # The fields of `envFrom` and `valueFrom` that name an object.
    "configMapRef": CONFIG_MAP,
    "secretRef": SECRET,
    "configMapKeyRef": CONFIG_MAP,
    "secretKeyRef": SECRET,
}

_LABEL = r"[a-z0-9](?:[-a-z0-9]*[a-z0-9])?"
_OBJECT_NAME = re.compile(rf"(?=.{{1,253}}\Z){_LABEL}(?:\.{_LABEL})*")


class Reference(NamedTuple):
    """One place in a pod's spec that names a ConfigMap or a Secret.

    `holder[field]` is the name. A reference with no volume and no container is a pull secret.
    """

    kind: str
    holder: Json
    field: str = "name"
    volume: str | None = None
    container: str | None = None

    @property
    def name(self) -> str:
        return str(self.holder.get(self.field, ""))

    @property
    def optional(self) -> bool:
        """Whether the pod can start without the object, as it can without a pull secret."""
        # A kubelet tries the pull without a pull secret that is missing.
        return not (self.volume or self.container) or bool(self.holder.get("optional"))


def containers(spec: Json) -> Iterator[Json]:
    """Yield the init, regular and ephemeral containers of a pod's spec."""
    for kind in CONTAINER_LISTS:
        yield from spec.get(kind) or []


def served_ports(spec: Json) -> list[Json]:
    """Return the ports that a Service or a NetworkPolicy can name: no plain init container's."""
    sidecars = [c for c in spec.get("initContainers") or [] if c.get("restartPolicy") == "Always"]
    return [port for c in (*spec["containers"], *sidecars) for port in c.get("ports") or []]


def projections(spec: Json) -> Iterator[Json]:
    """Yield each source of the pod's projected volumes."""
    for volume in spec.get("volumes") or []:
        yield from (volume.get("projected") or {}).get("sources") or []


def mounted_volumes(spec: Json) -> set[str]:
    """Return the names of the volumes that a container uses. A kubelet ignores the others."""
    return {
        use["name"]
        for container in containers(spec)
        for kind in ("volumeMounts", "volumeDevices")
        for use in container.get(kind) or []
    }


def references(spec: Json) -> list[Reference]:
    """Return every reference to a ConfigMap or Secret in a pod's spec.

    Volumes of other kinds, such as `csi`, can name Secrets too. Those are left out, as such volumes
    are never copied.
    """
    found = [Reference(SECRET, item) for item in spec.get("imagePullSecrets") or []]
    for volume in spec.get("volumes") or []:
        name = volume["name"]
        if "configMap" in volume:
            found.append(Reference(CONFIG_MAP, volume["configMap"], volume=name))
        if "secret" in volume:
            found.append(Reference(SECRET, volume["secret"], "secretName", volume=name))
        for source in (volume.get("projected") or {}).get("sources") or []:
            if "configMap" in source:
                found.append(Reference(CONFIG_MAP, source["configMap"], volume=name))
            if "secret" in source:
                found.append(Reference(SECRET, source["secret"], volume=name))
    for container in containers(spec):
        values = [each["valueFrom"] for each in container.get("env") or [] if each.get("valueFrom")]
        for source in (*(container.get("envFrom") or []), *values):
            for field, kind in _VARIABLE_SOURCES.items():
                if field in source:
                    found.append(Reference(kind, source[field], container=container["name"]))
    return [reference for reference in found if reference.name]


def needed(spec: Json) -> list[Reference]:
    """Return the references that a kubelet would read: all but those of unmounted volumes."""
    mounted = mounted_volumes(spec)
    return [each for each in references(spec) if each.volume is None or each.volume in mounted]


def blocks_all_containers(spec: Json, missing: Collection[Reference]) -> bool:
    """Whether a kubelet could start no container at all without the `missing` objects."""
    blocked = {reference.container for reference in missing}
    first = (spec.get("initContainers") or [])[:1] or containers(spec)
    return any(each.volume for each in missing) or all(each["name"] in blocked for each in first)


def is_object_name(name: str) -> bool:
    """Whether `name` is a valid object name. A pod may refer to invalid ones, such as `..`."""
    return bool(_OBJECT_NAME.fullmatch(name))


def remote_name(kind: str, name: str) -> str:
    """Return the name for the copy of a ConfigMap or Secret, which is usually the original's.

    The root CA, invalid names and names that start with `vk.` are changed, so that no user's
    reference can reach one of vk's own objects.
    """
    if (kind, name) == (CONFIG_MAP, ROOT_CA):
        return RESERVED + name
    return alias(name) if name.startswith(RESERVED) or not is_object_name(name) else name


def alias(name: str) -> str:
    """Return the hashed name for a copy that cannot have its original's name."""
    return f"{RESERVED}named.{marks.digest(name)}"


def token_secret(pod_uid: str) -> str:
    """Return the name of the provider's Secret that holds the pod's tokens."""
    return TOKEN_PREFIX + pod_uid


def token_key(source: Json) -> str:
    """Return the key in the pod's token Secret for one `serviceAccountToken` projection."""
    return _token_key(source.get("audience", ""), source.get("expirationSeconds"))


@functools.lru_cache(maxsize=8)  # Nearly every pod asks for the same token.
def _token_key(audience: str, seconds: int | None) -> str:
    return marks.digest([audience, seconds])
