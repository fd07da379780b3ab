"""What --volumes adds to the consumer, apart from grants: a StorageClass and an admission policy.

The chart repeats them, and tests/install/test_volumes.py holds the two equal.
"""

import json
from collections.abc import Collection

from vk.daemon.grants import OFFLOADED_VOLUME_RULES, rule
from vk.errors import VkError, listed
from vk.install import policies
from vk.kube import parallel, permissions
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import NAMESPACES, STORAGE_CLASSES, VOLUMES, Json
from vk.peering.config import Options
from vk.peering.layout import annotations_of, labels_of
from vk.peering.names import NODE_LABEL, PEERING_LABEL, node_user
from vk.reflect.volumes import objects, rules

_DEFAULT_CLASS = "storageclass.kubernetes.io/is-default-class"
_WRITE = "get create patch delete"


def policy_name(name: str) -> str:
    return f"vk-{name}-volumes"


def storage_class(name: str) -> Json:
    here = {"key": NODE_LABEL, "values": [name]}
    return STORAGE_CLASSES.new(
        {"name": name, "labels": {PEERING_LABEL: name}},
        provisioner=objects.driver(name),
        volumeBindingMode="WaitForFirstConsumer",
        allowVolumeExpansion=True,
        allowedTopologies=[{"matchLabelExpressions": [here]}],
    )


def policy(name: str, namespaces: Collection[str]) -> list[Json]:
    """The policy that keeps the node to its own kind of PersistentVolume, and its binding."""
    driver, offloaded = objects.driver(name), json.dumps(sorted(namespaces), separators=(",", ":"))
    checks = {
        f"vk may write only volumes of the CSI driver {driver}": (
            f"variables.all.all(v, has(v.spec.csi) && v.spec.csi.driver == '{driver}')"
        ),
        # A node may read the Secrets that its pods' volumes name.
        "vk may not name a Secret in a volume": (
            "request.operation != 'CREATE' || !has(object.spec.csi) || "
            "object.spec.csi.all(field, !field.endsWith('SecretRef'))"
        ),
        # Another provisioner would delete whichever of its disks the volume's handle names.
        "vk may not hand a volume to another provisioner": (
            "object == null || !has(object.metadata.annotations) || "
            f"['{objects.PROVISIONED_BY}', 'pv.kubernetes.io/migrated-to'].all(key, "
            f"!(key in object.metadata.annotations) || object.metadata.annotations[key] == "
            f"'{driver}')"
        ),
        "vk may make a volume only for a claim in an offloaded namespace": (
            "request.operation != 'CREATE' || (has(object.spec.claimRef) && "
            f"object.spec.claimRef.namespace in {offloaded})"
        ),
        "vk may change only the capacity in a volume's spec": (
            "request.operation != 'UPDATE' || (size(object.spec) == size(oldObject.spec) && "
            "object.spec.all(field, field == 'capacity' || (field in oldObject.spec && "
            "object.spec[field] == oldObject.spec[field])))"
        ),
    }
    writes = [policies.writes(VOLUMES, "CREATE", "UPDATE", "DELETE")]
    variables = {"all": "[object, oldObject].filter(v, v != null)"}
    return policies.new(name, policy_name(name), node_user(name), writes, variables, checks)


def objects_of(name: str) -> list[Json]:
    """The StorageClass and the policy, to adopt or remove. Volumes and claims need neither."""
    return [storage_class(name), *policy(name, ())]


async def check_consumer(admin: Api, name: str, namespaces: Collection[str]) -> list[str]:
    """Check that the consumer can take --volumes. Returns warnings, or raises VkError."""
    await permissions.require(admin, [rule(_WRITE, STORAGE_CLASSES.plural, "storage.k8s.io")])
    found = await admin.find(STORAGE_CLASSES.named(name))
    if found and not (_is_labelled(found, name) and rules.is_own_class(found, name)):
        raise VkError(
            f"the consumer has a StorageClass {name} that vk did not make, and --volumes needs "
            "that name. Choose another name for the peering."
        )
    present = await parallel.each(admin.find, map(NAMESPACES.named, namespaces))
    if absent := [each for each, there in zip(namespaces, present, strict=True) if not there]:
        raise VkError(
            f"the consumer has no namespace {listed(absent)}, where --volumes needs a grant. "
            "Create it first."
        )
    return []


async def check_provider(provider: Api, options: Options) -> list[str]:
    """Check that the provider has the class to use. Returns warnings, or raises VkError."""
    if not options.volumes:
        return []
    wanted = options.remote_storage_class
    try:
        found = {c["metadata"]["name"]: c for c in await provider.items(STORAGE_CLASSES.at())}
        if wanted and wanted not in found:
            # Volumes that an admin made by hand may have a class that is only a name.
            volumes = await provider.items(VOLUMES.at())
            if any(each["spec"].get("storageClassName") == wanted for each in volumes):
                return []
    except ApiError as error:
        if error.status != 403:
            raise
        return []  # Using a class takes no right to read it.
    choice = f"Choose one of {listed(sorted(found))} with" if found else "Make one, and give"
    remedy = f"{choice} --remote-storage-class (remote.storageClass in --values)"
    if wanted and wanted not in found:
        raise VkError(f"the provider has no StorageClass {wanted}. {remedy}.")
    if wanted or any(annotations_of(each).get(_DEFAULT_CLASS) == "true" for each in found.values()):
        return []
    return [f"the provider has no default StorageClass, so new claims may never bind. {remedy}"]


async def apply(admin: Api, name: str, namespaces: Collection[str]) -> None:
    """For `vk run`, which has no chart."""
    wanted = policy(name, namespaces)
    found = await admin.find(STORAGE_CLASSES.named(name))
    if not found or _is_labelled(found, name):
        wanted.append(storage_class(name))
    await policies.apply(admin, wanted)


async def drift(node: Api, name: str, namespaces: Collection[str]) -> list[str]:
    """What the consumer lacks, as far as the node's own keys show."""
    found = []
    if not await node.find(STORAGE_CLASSES.named(name)):
        found.append(f"the StorageClass {name} is missing")
    rights = permissions.rights_in(OFFLOADED_VOLUME_RULES)
    if lacking := await permissions.first_lacking(node, rights, namespaces):
        found.append(f"--volumes lacks its grant in the namespace {lacking[0]}")
    if not await _is_guarded(node, name):
        found.append(f"the ValidatingAdmissionPolicy {policy_name(name)} is not in force")
    return found


async def _is_guarded(node: Api, name: str) -> bool:
    """The node cannot read the policy, so it tries a dry run of a volume that is not vk's."""
    spec = {
        "accessModes": ["ReadWriteOnce"],
        "capacity": {"storage": "1"},
        "csi": {"driver": "dry-run.invalid", "volumeHandle": "none"},
    }
    trial = VOLUMES.new({"generateName": f"vk-{name}-dry-run-"}, spec=spec)
    try:
        await node.create(VOLUMES.at(), trial, params={"dryRun": "All"})
    except ApiError as error:
        return policy_name(name) in error.message
    return False


def _is_labelled(obj: Json, name: str) -> bool:
    return labels_of(obj).get(PEERING_LABEL) == name
