"""Writing the RuntimeClass and the grants of a `vk run`, as the chart does for `vk peer`."""

from collections.abc import Mapping
from dataclasses import dataclass

from vk.errors import listed
from vk.install import batch, grants
from vk.kube.api import Api
from vk.kube.cache import key_of
from vk.kube.errors import ApiError
from vk.kube.resources import (
    CLUSTER_ROLE_BINDINGS,
    CLUSTER_ROLES,
    ROLE_BINDINGS,
    ROLES,
    RUNTIME_CLASSES,
    Json,
)
from vk.names import CONSUMER_LABEL, PEERING_LABEL
from vk.node import objects

_KINDS = {
    resource.kind: resource
    for resource in (CLUSTER_ROLES, CLUSTER_ROLE_BINDINGS, ROLES, ROLE_BINDINGS, RUNTIME_CLASSES)
}


@dataclass(frozen=True)
class Scope:
    """The options that decide what a node is granted, and where its pods come from."""

    namespaces: Mapping[str, str]
    autonomy: bool
    approve_serving: bool

    def beyond(self, other: "Scope") -> list[str]:
        """The flags that this has and `other` has not."""
        mapped = [f"{k}={v}" for k, v in self.namespaces.items() if other.namespaces.get(k) != v]
        flags = {
            "--autonomy": self.autonomy and not other.autonomy,
            "--approve-serving": self.approve_serving and not other.approve_serving,
            f"--offload {listed(mapped)}": bool(mapped),
        }
        return [flag for flag, more in flags.items() if more]


async def in_force(admin: Api, name: str, offloaded: Mapping[str, str]) -> Scope:
    """Read from the cluster, since another vk may keep its state anywhere."""
    role = await admin.find(CLUSTER_ROLES.named(grants.role_name(name))) or {}
    verbs = {verb for rule in role.get("rules") or [] for verb in rule["verbs"]}
    return Scope(offloaded, "impersonate" in verbs, "approve" in verbs)


def runtime_class(name: str, found: Json | None) -> Json:
    """The peering's, with any tolerations that an admin has added to the one `found`."""
    wanted = objects.runtime_class(name)
    ours = wanted["scheduling"]["tolerations"]
    present = ((found or {}).get("scheduling") or {}).get("tolerations") or []
    wanted["scheduling"]["tolerations"] = ours + [each for each in present if each not in ours]
    return wanted


async def grant(admin: Api, name: str, scope: Scope, found: Json | None) -> None:
    """Leave exactly the grants of `scope`. `found` is the RuntimeClass as it is now."""
    wanted = grants.consumer_grants(
        name, scope.namespaces, autonomy=scope.autonomy, approve_serving=scope.approve_serving
    )
    # Roles go first: unless the admin may bind any role, a binding needs its role to exist.
    roles = [each for each in wanted if "rules" in each]
    await batch.each(lambda obj: _apply(admin, obj), [runtime_class(name, found), *roles])
    await batch.each(lambda obj: _apply(admin, obj), [o for o in wanted if "roleRef" in o])
    keys = set(map(key_of, wanted))
    query = {"labelSelector": f"{PEERING_LABEL}={name},!{CONSUMER_LABEL}"}
    for resource in (ROLE_BINDINGS, ROLES):
        present = await admin.items(resource.at(), query)
        await batch.each(admin.delete, [resource.of(o) for o in present if key_of(o) not in keys])


async def _apply(admin: Api, obj: Json) -> None:
    path = _KINDS[obj["kind"]].of(obj)
    try:
        await admin.apply(path, obj)
    except ApiError as error:
        if error.status != 422 or "cannot change roleRef" not in error.message:
            raise
        # Somebody has bound another role under this name, which no update can undo.
        await admin.delete(path)
        await admin.apply(path, obj)
