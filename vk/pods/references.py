"""Every way in which a pod names a ConfigMap or a Secret."""

from collections.abc import Iterator
from typing import NamedTuple

from vk.kube.resources import Json
from vk.pods import marks

CONFIG_MAP = "configmap"
SECRET = "secret"
ROOT_CA = "kube-root-ca.crt"  # The provider keeps its own under this name in every namespace.
RESERVED = "vk."
TOKEN_PREFIX = f"{RESERVED}token."

CONTAINER_LISTS = ("initContainers", "containers", "ephemeralContainers")


class Reference(NamedTuple):
    """`holder[field]` is the name."""

    kind: str
    holder: Json
    field: str = "name"
    pull: bool = False

    @property
    def name(self) -> str:
        return str(self.holder.get(self.field, ""))

    @property
    def optional(self) -> bool:
        # A kubelet tries the pull without a pull secret that is missing.
        return self.pull or bool(self.holder.get("optional"))


def containers(spec: Json) -> Iterator[Json]:
    for kind in CONTAINER_LISTS:
        yield from spec.get(kind) or []


def projections(spec: Json) -> Iterator[Json]:
    for volume in spec.get("volumes") or []:
        yield from (volume.get("projected") or {}).get("sources") or []


def references(spec: Json) -> list[Reference]:
    """Volumes of other kinds can name Secrets too, but a pod with one is never copied."""
    found = [Reference(SECRET, item, pull=True) for item in spec.get("imagePullSecrets") or []]

    def look(parent: Json, config_map: str, secret: str, secret_field: str = "name") -> None:
        if config_map in parent:
            found.append(Reference(CONFIG_MAP, parent[config_map]))
        if secret in parent:
            found.append(Reference(SECRET, parent[secret], secret_field))

    for volume in spec.get("volumes") or []:
        look(volume, "configMap", "secret", "secretName")
    for source in projections(spec):
        look(source, "configMap", "secret")
    for container in containers(spec):
        for source in container.get("envFrom") or []:
            look(source, "configMapRef", "secretRef")
        for variable in container.get("env") or []:
            look(variable.get("valueFrom") or {}, "configMapKeyRef", "secretKeyRef")
    return [reference for reference in found if reference.name]


def remote_name(kind: str, name: str) -> str:
    """The copy's name. No name of a user's can reach one of vk's own objects."""
    if (kind, name) == (CONFIG_MAP, ROOT_CA):
        return RESERVED + name
    return f"{RESERVED}named.{marks.digest(name)}" if name.startswith(RESERVED) else name


def token_secret(pod_uid: str) -> str:
    return TOKEN_PREFIX + pod_uid


def token_key(source: Json) -> str:
    """Where in the pod's token Secret the token for one projection lies."""
    return marks.digest([source.get("audience", ""), source.get("expirationSeconds")])
