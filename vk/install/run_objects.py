"""The RuntimeClass and the grants of a `vk run`, which has no chart: applying and checking them.

The checks use the node's own keys, so a restart needs an admin only if something has drifted.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vk.daemon import grants
from vk.errors import PeeringRole, listed
from vk.install import policies, volume_setup
from vk.install.pod_security import ENFORCE
from vk.kube import parallel, permissions
from vk.kube.api import Api
from vk.kube.cache import key_of
from vk.kube.errors import ApiError
from vk.kube.resources import (
    CLUSTER_ROLE_BINDINGS,
    CLUSTER_ROLES,
    NAMESPACES,
    ROLE_BINDINGS,
    ROLES,
    RUNTIME_CLASSES,
    Json,
)
from vk.kube.status import deleting
from vk.node import objects
from vk.peering.layout import labels_of
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL, Peering, autonomy_user

_KINDS = {
    resource.kind: resource
    for resource in (CLUSTER_ROLES, CLUSTER_ROLE_BINDINGS, ROLES, ROLE_BINDINGS, RUNTIME_CLASSES)
}


@dataclass(frozen=True)
class Scope:
    """The options that decide what a node is granted, and where its pods come from."""

    namespaces: Mapping[str, str]
    approve_serving: bool
    volumes: bool = False

    def beyond(self, other: "Scope") -> list[str]:
        """The flags that this has and `other` has not."""
        mapped = [f"{k}={v}" for k, v in self.namespaces.items() if other.namespaces.get(k) != v]
        flags = {
            "--approve-serving": self.approve_serving and not other.approve_serving,
            "--volumes": self.volumes and not other.volumes,
            f"--offload {listed(mapped)}": bool(mapped),
        }
        return [flag for flag, more in flags.items() if more]


async def in_force(admin: Api, name: str, offloaded: Mapping[str, str]) -> Scope:
    """What the node is granted now. Another vk's state may be anywhere, so ask the cluster."""
    role = await admin.find(CLUSTER_ROLES.named(grants.role_name(name))) or {}
    verbs = {verb for rule in role.get("rules") or [] for verb in rule["verbs"]}
    volumes = any("persistentvolumes" in r.get("resources", ()) for r in role.get("rules") or [])
    return Scope(offloaded, "approve" in verbs, volumes)


def runtime_class(name: str, found: Json | None) -> Json:
    """The peering's RuntimeClass, keeping any tolerations that an admin has added to `found`."""
    wanted = objects.runtime_class(name)
    ours = wanted["scheduling"]["tolerations"]
    present = ((found or {}).get("scheduling") or {}).get("tolerations") or []
    wanted["scheduling"]["tolerations"] = ours + [each for each in present if each not in ours]
    return wanted


async def existing_namespaces(admin: Api, names: Collection[str]) -> list[str]:
    """Those of the consumer's namespaces that can hold a grant. Others may be made later."""
    found = await parallel.each(admin.find, map(NAMESPACES.named, names))
    return [each["metadata"]["name"] for each in found if each and not deleting(each)]


async def apply(admin: Api, name: str, scope: Scope, found: Json | None) -> None:
    """Apply the grants of `scope` and remove the rest. `found` is the current RuntimeClass."""
    existing = await existing_namespaces(admin, scope.namespaces)
    wanted = grants.consumer_grants(
        name, existing, approve_serving=scope.approve_serving, volumes=scope.volumes
    )
    # A policy comes before the right that it limits, and goes after it.
    await policies.apply(admin, policies.tolerations_policy(name))
    if scope.volumes:
        await volume_setup.apply(admin, name, scope.namespaces)
    # Roles go first: unless the admin may bind any role, a binding needs its role to exist.
    roles = [each for each in wanted if "rules" in each]
    await parallel.each(lambda obj: _apply(admin, obj), [runtime_class(name, found), *roles])
    await parallel.each(lambda obj: _apply(admin, obj), [o for o in wanted if "roleRef" in o])
    keys = set(map(key_of, wanted))
    query = {"labelSelector": f"{PEERING_LABEL}={name},!{CONSUMER_LABEL}"}
    for resource in (ROLE_BINDINGS, ROLES):
        present = await admin.items(resource.at(), query)
        await parallel.each(
            admin.delete, [resource.of(o) for o in present if key_of(o) not in keys]
        )
    if not scope.volumes:
        await policies.remove(admin, volume_setup.objects_of(name))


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


class Drift(NamedTuple):
    """Something that a cluster lacks, after an upgrade of vk or somebody's edit."""

    role: PeeringRole  # Of the cluster that lacks it.
    text: str
    essential: bool = False  # The peering was removed or changed, so it must be set up again.


async def consumer_drift(node: Api, name: str, scope: Scope) -> list[Drift]:
    drift = []
    wanted = grants.consumer_grants(
        name, (), approve_serving=scope.approve_serving, volumes=scope.volumes
    )
    missing: list[permissions.Right] = []
    for role in (each for each in wanted if "rules" in each):
        place = role["metadata"].get("namespace")
        missing += await permissions.lacking(node, permissions.rights_in(role["rules"]), place)
    if missing:
        # Without the CA bundles, which are the only ConfigMaps here, the daemon cannot work.
        essential = any(right.resource == "configmaps" for right in missing)
        drift.append(
            Drift(
                "consumer", f"the node lacks permission to {listed(map(str, missing))}", essential
            )
        )
    if not any(right.verb == "impersonate" for right in missing):
        rights = permissions.rights_in(grants.AUTONOMY_RULES)
        headers = {"Impersonate-User": autonomy_user(name)}
        if found := await permissions.first_lacking(node, rights, scope.namespaces, headers):
            lack = f"vk has no grant to keep pods bound in the namespace {found[0]}"
            drift.append(Drift("consumer", lack))
    for each in [] if missing else await policies.missing(node, policies.tolerations_policy(name)):
        drift.append(Drift("consumer", f"the {each['kind']} {each['metadata']['name']} is missing"))
    if scope.volumes and not missing:
        drift += [
            Drift("consumer", text)
            for text in await volume_setup.drift(node, name, scope.namespaces)
        ]
    if text := runtime_class_drift(name, await node.find(RUNTIME_CLASSES.named(name))):
        drift.append(Drift("consumer", text))
    return drift


def runtime_class_drift(name: str, found: Json | None) -> str | None:
    if found is None:
        return f"the RuntimeClass {name} is missing"
    wanted, has = objects.runtime_class(name)["scheduling"], found.get("scheduling") or {}
    if not wanted["nodeSelector"].items() <= (has.get("nodeSelector") or {}).items():
        return f"the RuntimeClass {name} does not select the node"
    if keys := [t["key"] for t in wanted["tolerations"] if t not in (has.get("tolerations") or [])]:
        return f"the RuntimeClass {name} does not tolerate {listed(keys)}"
    return None


async def provider_drift(provider: Api, peering: Peering) -> list[Drift]:
    names = list(peering.namespaces.values())
    answers = await parallel.each(lambda name: provider.find(NAMESPACES.named(name)), names)
    found = dict(zip(names, answers, strict=True))
    drift = []
    if absent := [name for name, each in found.items() if each is None]:
        drift.append(
            Drift("provider", f"the provider has no namespace {listed(absent)}", essential=True)
        )
    ours = {name: each for name, each in found.items() if each and peering.owns(each)}
    if bare := [name for name, each in ours.items() if ENFORCE not in labels_of(each)]:
        drift.append(
            Drift("provider", f"the provider's namespace {listed(bare)} has no Pod Security level")
        )
    return drift


async def optional_rights_warnings(provider: Api, namespaces: Iterable[str]) -> list[str]:
    """A warning, if the provider's user lacks rights that the daemon can do without."""
    rights = permissions.rights_in(grants.PROVIDER_OPTIONAL_RULES)
    if not (found := await permissions.first_lacking(provider, rights, namespaces)):
        return []
    namespace, missing = found
    kinds = list(dict.fromkeys(right.resource for right in missing))
    return [
        f"the provider's user lacks rights on {listed(kinds)} in the namespace {namespace}. Pods "
        f"run without them, but {'; '.join(grants.COST_OF_LACKING[kind] for kind in kinds)}"
    ]
