"""The consumer's ValidatingAdmissionPolicies, which narrow rights that RBAC cannot.

The chart repeats each of them, and tests/install/ holds the two equal.
"""

from collections.abc import Iterable, Mapping

from vk.daemon.grants import rule
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, STORAGE_CLASSES, Json, Resource
from vk.peering import layout
from vk.peering.layout import annotations_of, labels_of
from vk.peering.names import PEERING_LABEL, autonomy_user, tolerations_policy_name

_ADMISSION = "admissionregistration.k8s.io"
POLICIES = Resource(f"{_ADMISSION}/v1", "ValidatingAdmissionPolicy", "validatingadmissionpolicies")
BINDINGS = Resource(
    f"{_ADMISSION}/v1", "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"
)
ADMIN_RULE = rule("get create patch delete", f"{POLICIES.plural} {BINDINGS.plural}", _ADMISSION)
_KINDS = {each.kind: each for each in (STORAGE_CLASSES, POLICIES, BINDINGS)}


def writes(resource: Resource, *operations: str) -> Json:
    """A policy's rule that matches these operations on the resource."""
    group, _, version = resource.api_version.rpartition("/")
    return {
        "apiGroups": [group],
        "apiVersions": [version],
        "resources": [resource.plural],
        "operations": list(operations),
    }


def new(
    peering: str,
    name: str,
    user: str,
    rules: list[Json],
    variables: Mapping[str, str],
    checks: Mapping[str, str],
) -> list[Json]:
    """A policy on one user's writes, and its binding. `checks` has an expression by message."""
    meta = {"name": name, "labels": {PEERING_LABEL: peering}}
    spec = {
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": rules},
        "matchConditions": [
            {"name": "node", "expression": f"request.userInfo.username == '{user}'"}
        ],
        "variables": [{"name": k, "expression": v} for k, v in variables.items()],
        "validations": [{"message": k, "expression": v} for k, v in checks.items()],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    return [POLICIES.new(meta, spec=spec), BINDINGS.new(meta, spec=binding)]


def tolerations_policy(name: str) -> list[Json]:
    """The policy that holds the autonomy user to the tolerations of the node's own pods."""

    def changes_only(part: str, fields: str) -> str:
        new, old = f"variables.now.{part}", f"variables.before.{part}"
        return (
            f"[{new}, {old}].all(each, each.all(field, field in {fields} || "
            f"(field in {new} && field in {old} && {new}[field] == {old}[field])))"
        )

    checks = {
        f"vk may change only pods on the node {name}": (
            f"has(oldObject.spec.nodeName) && oldObject.spec.nodeName == '{name}'"
        ),
        "vk may change only the tolerations in a pod's spec": (
            changes_only("spec", "['tolerations']")
        ),
        # The API server itself changes these two with the spec.
        "vk may not change a pod's metadata": (
            changes_only("metadata", "['generation', 'managedFields']")
        ),
    }
    variables = {"now": "dyn(object)", "before": "dyn(oldObject)"}  # Lets CEL list their fields.
    rules = [writes(PODS, "UPDATE")]
    return new(name, tolerations_policy_name(name), autonomy_user(name), rules, variables, checks)


async def apply(admin: Api, objects: Iterable[Json]) -> None:
    """Apply policies, bindings or StorageClasses for `vk run`, which has no chart."""
    for obj in objects:
        await admin.apply(_KINDS[obj["kind"]].of(obj), obj)


async def missing(api: Api, objects: Iterable[Json]) -> list[Json]:
    """Those of the objects that do not exist."""
    return [obj for obj in objects if not await api.find(_KINDS[obj["kind"]].of(obj))]


async def adopt(admin: Api, objects: Iterable[Json], marks: Json) -> None:
    """Give Helm's marks to those of the objects that `vk run` made."""
    for path, obj in await _present(admin, objects):
        if layout.HELM_NAME not in annotations_of(obj):
            await admin.patch(path, {"metadata": marks})


async def remove(admin: Api, objects: Iterable[Json]) -> None:
    """Delete those of the objects that vk made. The rights that they narrow must be gone."""
    for path, obj in await _present(admin, objects):
        await admin.delete(path, uid=obj["metadata"]["uid"])


async def _present(admin: Api, objects: Iterable[Json]) -> list[tuple[str, Json]]:
    """The path and the stored state of each object that exists with its peering's label."""
    found = []
    for obj in objects:
        path = _KINDS[obj["kind"]].of(obj)
        try:
            stored = await admin.find(path)
        except ApiError as error:
            if error.status != 403:  # An admin who cannot read it did not make it.
                raise
            continue
        if stored and labels_of(obj).items() <= labels_of(stored).items():
            found.append((path, stored))
    return found
