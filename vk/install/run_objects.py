"""Does for `vk run` what Helm does for a release: applies and prunes the consumer's objects."""

from collections.abc import Sequence

from vk.kube import parallel, resources
from vk.kube.api import Api
from vk.kube.cache import key_of
from vk.kube.errors import ApiError
from vk.kube.resources import ROLE_BINDINGS, ROLES, RUNTIME_CLASSES, Json, Resource
from vk.peering.layout import PeeringSide, full_name

# In the order in which they are applied: a policy before the right that it limits, and a role
# before its binding. They are deleted in the opposite order.
KINDS = (
    resources.POLICIES,
    resources.POLICY_BINDINGS,
    resources.STORAGE_CLASSES,
    RUNTIME_CLASSES,
    resources.CLUSTER_ROLES,
    ROLES,
    resources.CLUSTER_ROLE_BINDINGS,
    ROLE_BINDINGS,
)


def _of_kind(resource: Resource, objects: Sequence[Json]) -> list[Json]:
    return [each for each in objects if each["kind"] == resource.kind]


async def apply(admin: Api, objects: Sequence[Json]) -> None:
    """Create or correct the objects."""

    async def apply_one(obj: Json) -> None:
        path = _path(obj)
        if obj["kind"] == RUNTIME_CLASSES.kind:
            obj = with_added_tolerations(obj, await admin.find(path))
        try:
            await admin.apply(path, obj)
        except ApiError as error:
            if error.status != 422 or "cannot change roleRef" not in error.message:
                raise
            # Somebody has bound another role under this name, which no update can undo.
            await admin.delete(path)
            await admin.apply(path, obj)

    for resource in KINDS:
        await parallel.each(apply_one, _of_kind(resource, objects))


def with_added_tolerations(runtime_class: Json, stored: Json | None) -> Json:
    """Return the RuntimeClass with any tolerations that an admin has added to the stored one."""
    scheduling = runtime_class["scheduling"]
    present = ((stored or {}).get("scheduling") or {}).get("tolerations") or []
    added = [each for each in present if each not in scheduling["tolerations"]]
    scheduling = scheduling | {"tolerations": scheduling["tolerations"] + added}
    return runtime_class | {"scheduling": scheduling}


async def prune(consumer: PeeringSide, wanted: Sequence[Json]) -> None:
    """Delete the peering's cluster-wide objects that are not wanted, and hand over its old Roles.

    The node's own controller deletes the RoleBindings, but has no right on Roles. So each Role that
    an earlier release made is given its binding as its owner, and goes with that.
    """

    async def unwanted(resource: Resource) -> list[Json]:
        keys = set(map(key_of, _of_kind(resource, wanted)))
        present = await consumer.items(resource, consumer.selector)
        return [each for each in present if key_of(each) not in keys]

    async def hand_over(role: Json) -> None:
        """Make the RoleBinding of the same name own the Role. With none, delete the Role."""
        if not (binding := await api.find(ROLE_BINDINGS.of(role))):
            await api.delete(ROLES.of(role))
            return
        owner = {"apiVersion": binding["apiVersion"], "kind": binding["kind"]}
        owner |= {key: binding["metadata"][key] for key in ("name", "uid")}
        await api.patch(ROLES.of(role), {"metadata": {"ownerReferences": [owner]}})

    api = consumer.api
    await parallel.each(hand_over, await unwanted(ROLES))
    for resource in reversed(KINDS):
        if resource not in (ROLES, ROLE_BINDINGS):
            await parallel.each(api.delete, map(resource.of, await unwanted(resource)))


async def faults(node: Api, wanted: Sequence[Json]) -> list[str]:
    """Describe each object that is missing or has changed. The node may read them all."""

    async def fault(obj: Json) -> str | None:
        what = f"the {obj['kind']} {full_name(obj)}"
        try:
            stored = await node.find(_path(obj))
        except ApiError as error:
            if error.status != 403:
                raise
            return f"the node may not read {what}"
        if stored is None:
            return f"{what} is missing"
        return None if contains(stored, obj) else f"{what} is not as vk needs it"

    return [each for each in await parallel.each(fault, wanted) if each]


def contains(stored: object, wanted: object) -> bool:
    """Whether `stored` has every field and list item of `wanted`. It may have others too."""
    if isinstance(wanted, dict) and isinstance(stored, dict):
        return all(contains(stored.get(key), value) for key, value in wanted.items())
    if isinstance(wanted, list) and isinstance(stored, list):
        return all(any(contains(each, item) for each in stored) for item in wanted)
    return stored == wanted


def _path(obj: Json) -> str:
    return next(each for each in KINDS if each.kind == obj["kind"]).of(obj)
