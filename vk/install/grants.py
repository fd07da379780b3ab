"""The rights that a peering needs beyond a node's own."""

from collections.abc import Iterable

from vk.identity import authorities
from vk.identity.csr import SERVING_SIGNER
from vk.kube.resources import CLUSTER_ROLE_BINDINGS, CLUSTER_ROLES, ROLE_BINDINGS, ROLES, Json
from vk.names import PEERING_LABEL, autonomy_user, node_user
from vk.supervisors import discovery

_RBAC = "rbac.authorization.k8s.io"
_CERTIFICATES = "certificates.k8s.io"


def rule(verbs: str, resources: str, group: str = "", names: Iterable[str] = ()) -> Json:
    named = {"resourceNames": list(names)} if names else {}
    return {"apiGroups": [group], "resources": resources.split(), "verbs": verbs.split(), **named}


# In each mapped namespace of the provider.
PROVIDER_NAMESPACE_RULES = [
    rule("get list watch create update patch delete", "pods configmaps secrets services"),
    rule("get list watch create update patch delete", "endpointslices", "discovery.k8s.io"),
    rule("get list watch create update patch delete", "poddisruptionbudgets", "policy"),
    rule("get", "namespaces"),  # In a Role, this covers that Role's namespace alone.
    rule("patch", "pods/ephemeralcontainers pods/resize"),
    rule("get", "pods/log"),
    # A WebSocket is a GET, and newer servers ask for create as well.
    rule("get create", "pods/exec pods/attach pods/portforward"),
    rule("list watch", "events"),
    rule("get list", "pods", "metrics.k8s.io"),
]
# The daemon runs pods without its rights on these resources.
COST_OF_LACKING = {
    "endpointslices": "a Service's hand-made endpoints do not follow them",
    "poddisruptionbudgets": "no disruption budget protects them from the provider's drain",
    "namespaces": "the provider's drain needs --force for them",
}
PROVIDER_OPTIONAL_RULES = [
    each for each in PROVIDER_NAMESPACE_RULES if each["resources"][0] in COST_OF_LACKING
]
PROVIDER_NEEDED_RULES = [
    each for each in PROVIDER_NAMESPACE_RULES if each not in PROVIDER_OPTIONAL_RULES
]
# Across the provider: its capacity, and which cluster it is.
PROVIDER_CLUSTER_RULES = [
    rule("list watch", "nodes pods"),
    rule("get", "namespaces", names=["kube-system"]),
]
# For the user whom the node impersonates, in each offloaded namespace of the consumer.
AUTONOMY_RULES = [rule("patch", "pods")]


def role_name(name: str) -> str:
    """The colon keeps one peering's names from spelling another's."""
    return f"vk:{name}"


def consumer_grants(
    name: str, namespaces: Iterable[str], *, autonomy: bool, approve_serving: bool
) -> list[Json]:
    """Roles and bindings."""
    role, node = role_name(name), node_user(name)
    across = [
        rule("create", "certificatesigningrequests/selfnodeclient", _CERTIFICATES),
        rule("list watch", "endpointslices", "discovery.k8s.io"),
        rule("list watch", "poddisruptionbudgets", "policy"),
    ]
    if approve_serving:
        across += [
            rule("update", "certificatesigningrequests/approval", _CERTIFICATES),
            rule("approve", "signers", _CERTIFICATES, [SERVING_SIGNER]),
        ]
    if autonomy:
        across.append(rule("impersonate", "users", names=[autonomy_user(name)]))
    bundles = rule("get", "configmaps", names=[authorities.ROOT, authorities.AUTHENTICATION])
    servers = rule("list watch", "endpointslices", "discovery.k8s.io", [discovery.NAME])
    grants = [
        *_grant(name, role, None, node, across),
        *_grant(name, role, authorities.NAMESPACE, node, [bundles]),
        *_grant(name, role, discovery.NAMESPACE, node, [servers]),
    ]
    for namespace in namespaces if autonomy else ():
        grants += _grant(name, f"{role}:autonomy", namespace, autonomy_user(name), AUTONOMY_RULES)
    return grants


def _grant(
    peering: str, name: str, namespace: str | None, user: str, rules: list[Json]
) -> list[Json]:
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
