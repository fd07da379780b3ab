"""The names and labels of what an install creates. They are stored, so none may change."""

from dataclasses import dataclass, field

from vk.kube.api import Api
from vk.kube.resources import PODS, SECRETS, Json, Resource
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL

CHART = "vk"
APP_LABELS = {"app.kubernetes.io/name": "vk"}
# On the RuntimeClass, when the chart made it.
RELEASE_ANNOTATION = "vk/release"
NETWORK_ANNOTATION = "vk/network"
GUEST_ANNOTATION = "vk/guest"
# On a Node that `vk unpeer` has cordoned, so that vk never undoes an admin's cordon.
CORDON_ANNOTATION = "vk/cordoned"
HELM_NAME = "meta.helm.sh/release-name"
HELM_NAMESPACE = "meta.helm.sh/release-namespace"
ID_PREFIX = 8  # Characters of the consumer's UID, enough to keep a provider's consumers apart.


@dataclass(frozen=True)
class PeeringSide:
    """The names and labels of a peering's objects in one cluster, the consumer or the provider."""

    api: Api
    name: str
    consumer_id: str
    # The release's namespace, if it is not the one that `vk peer` would choose.
    home: str | None = field(default=None, kw_only=True, compare=False)

    @property
    def is_provider(self) -> bool:
        return self.api.role == "provider"

    @property
    def release_namespace(self) -> str:
        """The namespace of the release."""
        if self.home:
            return self.home
        if self.is_provider:
            return provider_release_namespace(self.name, self.consumer_id)
        return f"vk-{self.name}"

    @property
    def deployment(self) -> str:
        """The name of vk's Deployment, vk-NAME, which other objects of the release share."""
        return f"vk-{self.name}"

    @property
    def keys_secret(self) -> str:
        """The name of the Secret that holds the node's keys."""
        return keys_name(self.name)

    @property
    def labels(self) -> dict[str, str]:
        """The labels of this side's objects. In the provider they include the consumer's id."""
        consumer = {CONSUMER_LABEL: self.consumer_id} if self.is_provider else {}
        return {**APP_LABELS, PEERING_LABEL: self.name, **consumer}

    @property
    def selector(self) -> str:
        """The label selector for this side's objects, which excludes those of the other role."""
        # A consumer may also be somebody's provider, under the same name.
        whose = f"{CONSUMER_LABEL}={self.consumer_id}" if self.is_provider else f"!{CONSUMER_LABEL}"
        return f"{PEERING_LABEL}={self.name},{whose}"

    def secret(self, name: str) -> Json:
        """Build an empty Secret in the release's namespace."""
        meta = {"namespace": self.release_namespace, "name": name, "labels": self.labels}
        return SECRETS.new(meta)

    def owns(self, obj: Json) -> bool:
        """Whether the object has this side's peering and consumer labels."""
        labels = labels_of(obj)
        return all(labels.get(k) == self.labels.get(k) for k in (PEERING_LABEL, CONSUMER_LABEL))

    @property
    def identifying_values(self) -> Json:
        """The chart's values that mark a release as this side's, and as made by `vk peer`."""
        # `vk peer` enrols the node itself, so it turns the chart's enrolment Job off.
        return {"side": self.api.role, "consumerId": self.consumer_id, "enrol": {"enabled": False}}

    def is_own_release(self, values: Json) -> bool:
        """Whether these are the values of a release that `vk peer` made for this side."""
        return all(values.get(key) == value for key, value in self.identifying_values.items())

    async def items(self, resource: Resource, selector: str) -> list[Json]:
        """List the objects that match the label selector, in all namespaces."""
        return await self.api.items(resource.at(), {"labelSelector": selector})

    async def replicas(self, namespace: str | None) -> list[Json]:
        """List vk's own pods, including those that are terminating."""
        selector = f"{self.selector},app.kubernetes.io/name=vk,app.kubernetes.io/component=node"
        return await self.api.items(PODS.at(namespace), {"labelSelector": selector})

    async def controllers(self) -> list[Json]:
        """List the pods of vk and of the agent, including those that are terminating."""
        components = "app.kubernetes.io/component in (node,agent)"
        found = await self.items(PODS, f"{self.selector},app.kubernetes.io/name=vk,{components}")
        # A user's offloaded pod may have the same labels, but only a copy has this annotation.
        return [pod for pod in found if "vk/uid" not in annotations_of(pod)]


def provider_release_namespace(name: str, consumer_id: str) -> str:
    return f"vk-{name}-{consumer_id[:ID_PREFIX]}"


def keys_name(name: str) -> str:
    """Return the name of the Secret with the node's keys."""
    return f"vk-{name}-keys"


def options_name(name: str) -> str:
    """Return the name of the ConfigMap in which each release declares its options."""
    return f"vk-{name}-options"


def status_name(name: str) -> str:
    """Return the name of the provider's ConfigMap in which the agent reports."""
    return f"vk-{name}-status"


def agent_name(name: str) -> str:
    """Return the name of the agent's Deployment and ServiceAccount."""
    return f"vk-{name}-agent"


def join_name(name: str) -> str:
    """Return the name of the Secret that is carried over once, to the side that dials."""
    return f"vk-{name}-join"


def webhook_name(name: str) -> str:
    """Return the name of the Deployment, Service and Secret of the --place webhook."""
    return f"vk-{name}-webhook"


def labels_of(obj: Json | None) -> dict[str, str]:
    return (obj or {}).get("metadata", {}).get("labels") or {}


def annotations_of(obj: Json | None) -> dict[str, str]:
    return (obj or {}).get("metadata", {}).get("annotations") or {}


def release_namespace_of(runtime_class: Json | None) -> str | None:
    """Return the namespace of the consumer's release, if the chart made this RuntimeClass."""
    return annotations_of(runtime_class).get(RELEASE_ANNOTATION, "").partition("/")[0] or None


def full_name(obj: Json) -> str:
    metadata = obj["metadata"]
    return "/".join(filter(None, (metadata.get("namespace"), metadata["name"])))


def cordon(cordoned: bool) -> Json:
    """Return the patch with which `vk unpeer` cordons or uncordons the Node."""
    mark = {CORDON_ANNOTATION: "unpeer" if cordoned else None}
    return {"metadata": {"annotations": mark}, "spec": {"unschedulable": cordoned}}
