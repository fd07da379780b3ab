"""The rights of a peering, beyond a node's own, and those of the hook.

The charts repeat them, and tests/install/test_rights.py holds each copy equal to this one.
"""

from collections.abc import Collection, Iterable

from vk.identity import authorities
from vk.identity.csr import SERVING_SIGNER
from vk.kube.resources import (
    CLUSTER_ROLE_BINDINGS,
    CLUSTER_ROLES,
    PODS,
    ROLE_BINDINGS,
    ROLES,
    Json,
    Resource,
)
from vk.peering.names import PEERING_LABEL, autonomy_user, node_user, tolerations_policy_name
from vk.reflect import KINDS, Claims
from vk.supervisors import discovery

_RBAC = "rbac.authorization.k8s.io"
_CERTIFICATES = "certificates.k8s.io"
_ADMISSION = "admissionregistration.k8s.io"
_POLICIES = "validatingadmissionpolicies validatingadmissionpolicybindings"
_READ_WRITE = "get list watch create update patch delete"


def rule(verbs: str, resources: str, group: str = "", names: Iterable[str] = ()) -> Json:
    """Build an RBAC rule. `verbs` and `resources` are separated by spaces."""
    named = {"resourceNames": list(names)} if names else {}
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split(), **named}


def _rules(verbs: str, resources: Iterable[Resource]) -> list[Json]:
    """Build one RBAC rule for each API group among `resources`."""
    groups: dict[str, list[str]] = {}
    for resource in dict.fromkeys(resources):
        groups.setdefault(resource.api_version.rpartition("/")[0], []).append(resource.plural)
    return [rule(verbs, " ".join(plurals), group) for group, plurals in groups.items()]


_NEEDED = [PODS, *(each for kind in KINDS if not kind.cost_of_lacking for each in kind.resources)]
_OPTIONAL = {
    each: kind.cost_of_lacking
    for kind in KINDS
    for each in kind.resources
    if kind.cost_of_lacking and each not in _NEEDED
}

# In each mapped namespace of the provider, vk cannot run pods without these.
PROVIDER_NEEDED_RULES = [
    *_rules(_READ_WRITE, _NEEDED),
    rule("patch", "pods/ephemeralcontainers pods/resize"),
    rule("get", "pods/log"),
    # A WebSocket is opened with a GET, and newer servers ask for create as well.
    rule("get create", "pods/exec pods/attach pods/portforward"),
    rule("list watch", "events"),
    rule("get list", "pods", "metrics.k8s.io"),
]
# Pods run without these, at the cost that COST_OF_LACKING gives for each resource.
PROVIDER_OPTIONAL_RULES = [
    *_rules(_READ_WRITE, _OPTIONAL),
    rule("get", "namespaces"),  # In a Role, this covers only that Role's namespace.
]
COST_OF_LACKING = {
    **{resource.plural: cost for resource, cost in _OPTIONAL.items()},
    "namespaces": "the provider's drain needs --force for them",
}
PROVIDER_NAMESPACE_RULES = [*PROVIDER_NEEDED_RULES, *PROVIDER_OPTIONAL_RULES]
# Across the provider, to count its free capacity and to tell it from any other cluster.
_CLUSTER_ID = rule("get", "namespaces", names=["kube-system"])
PROVIDER_CLUSTER_RULES = [rule("list watch", "nodes pods"), _CLUSTER_ID]
# Across the provider too. Without this rule, the node may offer more than the quotas leave.
QUOTA_RULES = [rule("list watch", "resourcequotas")]
# A guest has these instead of PROVIDER_CLUSTER_RULES, and QUOTA_RULES only in mapped namespaces.
GUEST_CLUSTER_RULES = [rule("list watch", "nodes"), _CLUSTER_ID]
# For the user whom the node impersonates, in each offloaded namespace. A policy narrows it.
AUTONOMY_RULES = [rule("patch", "pods")]
# With --volumes: in each mapped namespace, across the consumer, and in each offloaded namespace.
PROVIDER_VOLUME_RULES = _rules("get list watch create patch delete", Claims.resources)
VOLUME_RULES = [
    rule("get list watch create patch delete", "persistentvolumes"),
    rule("get list watch", "persistentvolumeclaims"),
    rule("get list watch", "storageclasses", "storage.k8s.io"),
]
OFFLOADED_VOLUME_RULES = [rule("patch", "persistentvolumeclaims/status"), rule("list", "pods")]
# Whoever opens tunnels must read the consumer's CA bundles and its list of servers.
_CA_BUNDLES = rule("get", "configmaps", names=[authorities.ROOT, authorities.AUTHENTICATION])
_SERVER_LIST = rule("list watch", "endpointslices", "discovery.k8s.io", [discovery.NAME])


def provider_rules(*, guest: bool, volumes: bool) -> tuple[list[Json], list[Json]]:
    """Return the rules of vk's provider account: cluster-wide, and in each mapped namespace."""
    mapped = [*PROVIDER_NAMESPACE_RULES, *(PROVIDER_VOLUME_RULES if volumes else ())]
    if guest:
        return GUEST_CLUSTER_RULES, [*mapped, *QUOTA_RULES]
    return [*PROVIDER_CLUSTER_RULES, *QUOTA_RULES], mapped


def hook_rules(home: str) -> list[tuple[str | None, list[Json]]]:
    """Return the Liqo hook's rules by namespace, where None is the whole cluster.

    `home` is the namespace of the hook's Lease.
    """
    across = [
        rule("list watch", "nodes"),
        rule("create get", "certificatesigningrequests", _CERTIFICATES),
        rule("create", "certificatesigningrequests/nodeclient", _CERTIFICATES),
    ]
    return [
        (None, across),
        (authorities.NAMESPACE, [_CA_BUNDLES]),
        (discovery.NAMESPACE, [_SERVER_LIST]),
        (home, [rule("create patch delete", "leases", "coordination.k8s.io")]),
    ]


def role_name(name: str) -> str:
    """Return the name of the peering's roles and bindings.

    A peering's name cannot contain a colon, so `vk:NAME:SUFFIX` never clashes with another's role.
    """
    return f"vk:{name}"


def consumer_grants(
    name: str,
    namespaces: Collection[str],
    *,
    approve_serving: bool,
    volumes: bool = False,
) -> list[Json]:
    """Return the consumer's roles and bindings for the node `name`, its ClusterRole first."""
    role, node = role_name(name), node_user(name)
    across = [
        rule("create", "certificatesigningrequests/selfnodeclient", _CERTIFICATES),
        *_rules("list watch", (each for kind in KINDS for each in kind.consumer_resources)),
        rule("impersonate", "users", names=[autonomy_user(name)]),
        # So that a restart of `vk run` notices, with no admin, that the policy has gone.
        rule("get", _POLICIES, _ADMISSION, [tolerations_policy_name(name)]),
    ]
    if approve_serving:
        across += [
            rule("update", "certificatesigningrequests/approval", _CERTIFICATES),
            rule("approve", "signers", _CERTIFICATES, [SERVING_SIGNER]),
        ]
    if volumes:
        across += VOLUME_RULES
    grants = [
        *_grant(name, role, None, node, across),
        *_grant(name, role, authorities.NAMESPACE, node, [_CA_BUNDLES]),
        *_grant(name, role, discovery.NAMESPACE, node, [_SERVER_LIST]),
    ]
    for namespace in namespaces:
        grants += _grant(name, f"{role}:autonomy", namespace, autonomy_user(name), AUTONOMY_RULES)
    for namespace in namespaces if volumes else ():
        grants += _grant(name, f"{role}:volumes", namespace, node, OFFLOADED_VOLUME_RULES)
    return grants


def _grant(
    peering: str, name: str, namespace: str | None, user: str, rules: list[Json]
) -> list[Json]:
    """Return a role and the binding that gives it to `user`. With no namespace, cluster-wide."""
    role, binding = (ROLES, ROLE_BINDINGS) if namespace else (CLUSTER_ROLES, CLUSTER_ROLE_BINDINGS)
    metadata: Json = {"name": name, "labels": {PEERING_LABEL: peering}}
    if namespace:
        metadata["namespace"] = namespace
    return [
        role.new(metadata, rules=rules),
        binding.new(
            metadata,
            roleRef={"apiGroup": _RBAC, "kind": role.kind, "name": name},
            subjects=[{"apiGroup": _RBAC, "kind": "User", "name": user}],
        ),
    ]
