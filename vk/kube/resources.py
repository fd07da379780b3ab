"""Where each kind of object lives in the API."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from vk.errors import VkError

Json = dict[str, Any]

_NEEDS_QUOTING = re.compile(r"[^-a-z0-9.:]")


@dataclass(frozen=True)
class Resource:
    api_version: str
    kind: str
    plural: str

    def at(self, namespace: str | None = None, name: str | None = None, sub: str = "") -> str:
        """Return the path of a collection, an object or a subresource. Names are escaped."""
        parts = ["/apis" if "/" in self.api_version else "/api", self.api_version]
        if namespace is not None:
            parts += ["namespaces", _segment(namespace)]
        parts.append(self.plural)
        if name is not None:
            parts.append(_segment(name))
        return "/".join([*parts, sub] if sub else parts)

    def named(self, name: str, sub: str = "") -> str:
        """Return the path of a cluster-scoped object."""
        return self.at(None, name, sub)

    def of(self, obj: Json, sub: str = "") -> str:
        """Return the path of `obj`, or of its subresource."""
        return self.at(obj["metadata"].get("namespace"), obj["metadata"]["name"], sub)

    def new(self, metadata: Json, **fields: Any) -> Json:
        """Build an object of this kind."""
        return {"apiVersion": self.api_version, "kind": self.kind, "metadata": metadata, **fields}


def _segment(text: str) -> str:
    """Quote a name for use in a URL's path. Raises VkError for "", "." and ".."."""
    if text in ("", ".", ".."):
        raise VkError(f"{text!r} is not the name of an object.")
    return quote(text, safe=":") if _NEEDS_QUOTING.search(text) else text


def timestamp(moment: datetime | None = None, *, micro: bool = False) -> str:
    """Format `moment`, or the present time, as the API writes times."""
    layout = "%Y-%m-%dT%H:%M:%S.%fZ" if micro else "%Y-%m-%dT%H:%M:%SZ"
    return (moment or datetime.now(UTC)).astimezone(UTC).strftime(layout)


def seconds(moment: str) -> float:
    """Convert a time from the API into seconds since 1970."""
    return datetime.fromisoformat(moment).timestamp()


_RBAC = "rbac.authorization.k8s.io/v1"
_AUTHORIZATION = "authorization.k8s.io/v1"

CLAIMS = Resource("v1", "PersistentVolumeClaim", "persistentvolumeclaims")
CONFIG_MAPS = Resource("v1", "ConfigMap", "configmaps")
EVENTS = Resource("v1", "Event", "events")
NAMESPACES = Resource("v1", "Namespace", "namespaces")
NODES = Resource("v1", "Node", "nodes")
PODS = Resource("v1", "Pod", "pods")
QUOTAS = Resource("v1", "ResourceQuota", "resourcequotas")
SECRETS = Resource("v1", "Secret", "secrets")
SERVICES = Resource("v1", "Service", "services")
SERVICE_ACCOUNTS = Resource("v1", "ServiceAccount", "serviceaccounts")
VOLUMES = Resource("v1", "PersistentVolume", "persistentvolumes")
STORAGE_CLASSES = Resource("storage.k8s.io/v1", "StorageClass", "storageclasses")
CLUSTER_ROLES = Resource(_RBAC, "ClusterRole", "clusterroles")
CLUSTER_ROLE_BINDINGS = Resource(_RBAC, "ClusterRoleBinding", "clusterrolebindings")
ROLES = Resource(_RBAC, "Role", "roles")
ROLE_BINDINGS = Resource(_RBAC, "RoleBinding", "rolebindings")
CSRS = Resource("certificates.k8s.io/v1", "CertificateSigningRequest", "certificatesigningrequests")
DAEMON_SETS = Resource("apps/v1", "DaemonSet", "daemonsets")
DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments")
STATEFUL_SETS = Resource("apps/v1", "StatefulSet", "statefulsets")
ENDPOINT_SLICES = Resource("discovery.k8s.io/v1", "EndpointSlice", "endpointslices")
BUDGETS = Resource("policy/v1", "PodDisruptionBudget", "poddisruptionbudgets")
LEASES = Resource("coordination.k8s.io/v1", "Lease", "leases")
RUNTIME_CLASSES = Resource("node.k8s.io/v1", "RuntimeClass", "runtimeclasses")
WEBHOOKS = Resource(
    "admissionregistration.k8s.io/v1",
    "MutatingWebhookConfiguration",
    "mutatingwebhookconfigurations",
)
_ADMISSION = "admissionregistration.k8s.io/v1"
POLICIES = Resource(_ADMISSION, "ValidatingAdmissionPolicy", "validatingadmissionpolicies")
POLICY_BINDINGS = Resource(
    _ADMISSION, "ValidatingAdmissionPolicyBinding", "validatingadmissionpolicybindings"
)
TOKEN_REVIEWS = Resource("authentication.k8s.io/v1", "TokenReview", "tokenreviews")
ACCESS_REVIEWS = Resource(_AUTHORIZATION, "SubjectAccessReview", "subjectaccessreviews")
SELF_ACCESS_REVIEWS = Resource(
    _AUTHORIZATION, "SelfSubjectAccessReview", "selfsubjectaccessreviews"
)
