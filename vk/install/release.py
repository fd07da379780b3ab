"""The Helm release that `vk peer` makes in each cluster, and the namespace that holds it."""

from collections.abc import Mapping
from dataclasses import dataclass

from vk.daemon.grants import rule
from vk.errors import VkError
from vk.install.helm import Helm, Release
from vk.install.pod_security import ENFORCE
from vk.install.preflight import Cluster
from vk.install.values import merged
from vk.kube.resources import NAMESPACES, Json
from vk.kube.status import deleting
from vk.peering import layout
from vk.peering.layout import PeeringSide, labels_of
from vk.peering.names import CREATED_LABEL, PEERING_LABEL, Peering

_RBAC = "rbac.authorization.k8s.io"
# What the admin who installs a release must be allowed, in either cluster.
INSTALL_RULES = [
    rule("get create patch delete", "clusterroles clusterrolebindings roles rolebindings", _RBAC),
    rule("bind escalate", "clusterroles roles", _RBAC),
    rule("list get create patch delete", "namespaces secrets serviceaccounts services"),
    rule("list delete", "pods"),
]


@dataclass(frozen=True)
class SideRelease(PeeringSide):
    """A side of a peering that is installed with Helm. Its methods raise VkError."""

    namespaces: Mapping[str, str]  # Consumer namespace to provider namespace.
    cluster: Cluster
    helm: Helm

    @property
    def peering(self) -> Peering:
        return Peering(self.name, self.consumer_id, self.namespaces)

    async def installed_values(self) -> Json:
        """Empty if there is no release yet. Refuses a release that `vk peer` did not make."""
        values = await self._release.values()
        if values is not None and not self.is_own_release(values):
            raise VkError(
                f"the {self.api.role} has a Helm release {self.release_namespace}/{self.name} "
                "that `vk peer` did not make. Change it with helm, or choose another name."
            )
        return values or {}

    async def check_namespace(self) -> None:
        found = await self.api.find(NAMESPACES.named(self.release_namespace))
        in_use = found and not deleting(found) and PEERING_LABEL in labels_of(found)
        if found and in_use and not self.owns(found):
            raise VkError(
                f"the {self.api.role}'s namespace {self.release_namespace} belongs to another "
                "peering. Choose another name."
            )

    def namespace_manifest(self) -> Json:
        labels = self.labels | {CREATED_LABEL: "true", ENFORCE: "restricted"}
        return NAMESPACES.new({"name": self.release_namespace, "labels": labels})

    async def create_namespace(self) -> None:
        if await self.api.find(NAMESPACES.named(self.release_namespace)) is None:
            await self.api.create(NAMESPACES.at(), self.namespace_manifest())

    async def manifests(self, values: Json) -> str:
        """What `install` would apply. helm also checks the values against the chart's schema."""
        place = (self.release_namespace, self.name)
        version = self.cluster.version
        if values.get("place"):  # The webhook's certificate may be yet to be made.
            values = merged({"webhook": {"caBundle": "Q0E="}}, values)
        return await self.helm.template(layout.CHART, *place, self.complete(values), version)

    async def install(self, values: Json) -> None:
        await self._release.install(layout.CHART, self.complete(values))

    @property
    def _release(self) -> Release:
        return self.helm.release(self.api, self.release_namespace, self.name)

    def complete(self, values: Json) -> Json:
        """`values`, with those that say which release this is."""
        offload = [f"{local}={remote}" for local, remote in self.namespaces.items()]
        return values | self.identifying_values | {"offload": offload}
