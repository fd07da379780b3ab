"""The consumer's ValidatingAdmissionPolicies, which narrow rights that RBAC cannot.

The chart repeats each of them, and tests/install/ holds the two equal.
"""

import json
from collections.abc import Collection, Iterable, Mapping

from vk import layout
from vk.grants import TOLERATION_RULES, rule
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.resources import CLUSTER_ROLES, PODS, ROLE_BINDINGS, STORAGE_CLASSES, Json, Resource
from vk.layout import annotations_of, labels_of
from vk.names import PEERING_LABEL, autonomy_user
from vk.pods.autonomy import role_binding, tolerations_role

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


def cel_list(names: Iterable[str]) -> str:
    return json.dumps(sorted(names), separators=(",", ":"))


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


def tolerations_policy_name(name: str) -> str:
    return f"vk-{name}-tolerations"


def tolerations_policy(name: str, namespaces: Collection[str]) -> list[Json]:
    """The policy that holds the autonomy user to the tolerations of the node's own pods."""
    role, user = tolerations_role(name), autonomy_user(name)

    def changes_only(part: str, fields: str) -> str:
        new, old = f"variables.now.{part}", f"variables.before.{part}"
        return (
            f"[{new}, {old}].all(each, each.all(field, field in {fields} || "
            f"(field in {new} && field in {old} && {new}[field] == {old}[field])))"
        )

    variables = {
        "now": "dyn(object)",
        "before": "dyn(oldObject)",
        "pod": "request.resource.resource == 'pods'",
    }
    checks = {
        "vk may write only in offloaded namespaces": (
            f"request.namespace in {cel_list(namespaces)}"
        ),
        f"vk may change only pods on the node {name}": (
            "!variables.pod || (has(variables.before.spec.nodeName) && "
            f"variables.before.spec.nodeName == '{name}')"
        ),
        "vk may change only the tolerations in a pod's spec": (
            "!variables.pod || " + changes_only("spec", "['tolerations']")
        ),
        # The API server itself changes these two with the spec.
        "vk may not change a pod's metadata": (
            "!variables.pod || " + changes_only("metadata", "['generation', 'managedFields']")
        ),
        f"vk may bind only {role}, under that name and to {user}": (
            f"variables.pod || (variables.now.metadata.name == '{role}' && "
            "variables.now.roleRef.kind == 'ClusterRole' && "
            f"variables.now.roleRef.name == '{role}' && "
            f"variables.now.subjects.all(each, each.kind == 'User' && each.name == '{user}'))"
        ),
    }
    rules = [writes(PODS, "UPDATE"), writes(ROLE_BINDINGS, "CREATE")]
    return new(name, tolerations_policy_name(name), user, rules, variables, checks)


async def refuses(
    api: Api, policy: str, path: str, trial: Json, headers: Mapping[str, str] | None = None
) -> bool:
    """Whether the policy refuses a dry run of creating `trial`. A node cannot read policies."""
    try:
        await api.create(path, trial, params={"dryRun": "All"}, headers=headers)
    except ApiError as error:
        return policy in error.message
    return False


async def tolerations_drift(node: Api, name: str) -> str | None:
    """What the consumer lacks for keeping pods bound, as far as the node's own keys show."""
    role, policy = tolerations_role(name), tolerations_policy_name(name)
    headers = {"Impersonate-User": autonomy_user(name)}
    try:
        rules = (await node.get(CLUSTER_ROLES.named(role), headers=headers)).get("rules")
    except ApiError as error:
        if error.status not in (403, 404):
            raise
        rules = None
    if rules != TOLERATION_RULES:
        return f"the ClusterRole {role}, or the right to bind it, is missing or changed"
    trial = role_binding(name, "kube-system")
    trial["metadata"]["name"] += ":dry-run"
    if not await refuses(node, policy, ROLE_BINDINGS.at("kube-system"), trial, headers):
        return f"the ValidatingAdmissionPolicy {policy} is not in force"
    return None


async def apply(admin: Api, objects: Iterable[Json]) -> None:
    """Apply policies, bindings or StorageClasses for `vk run`, which has no chart."""
    for obj in objects:
        await admin.apply(_KINDS[obj["kind"]].of(obj), obj)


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
