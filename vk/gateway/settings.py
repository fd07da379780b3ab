"""The settings of a gateway process."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass

from vk.errors import PeeringRole
from vk.kube.cache import Key
from vk.kube.resources import Json
from vk.peering.config import Options
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL, Peering
from vk.peering.network import API_SERVICE, GATEWAY_MANAGER, MANAGER_LABEL


@dataclass
class Settings:
    """Other threads read these, so `update` replaces each field and changes none in place."""

    peering: Peering
    options: Options
    side: PeeringRole
    namespace: str  # The namespace that the gateway runs in.
    replica: str  # The name of this replica's pod.

    def __post_init__(self) -> None:
        self.update(self.peering.namespaces, self.options)

    def update(self, namespaces: Mapping[str, str], options: Options) -> None:
        self.peering = dataclasses.replace(self.peering, namespaces=dict(namespaces))
        self.options = options
        # The consumer's name for each of the provider's namespaces.
        self.local_names = {remote: local for local, remote in namespaces.items()}

    @property
    def labels(self) -> dict[str, str]:
        """The labels on every object that the gateway writes."""
        whose = {CONSUMER_LABEL: self.peering.consumer_id} if self.side == "provider" else {}
        return {PEERING_LABEL: self.peering.name, MANAGER_LABEL: GATEWAY_MANAGER, **whose}

    def owns(self, obj: Json) -> bool:
        """True if the object has this gateway's labels, in a namespace where the gateway writes."""
        namespace, mapped = obj["metadata"]["namespace"], self.peering.namespaces
        # Elsewhere, anyone could have written these labels, and the gateway could not undo it.
        if self.side == "consumer" and namespace != self.namespace and namespace not in mapped:
            return False
        # A cluster may be a consumer and a provider under the same name.
        keys = (PEERING_LABEL, CONSUMER_LABEL, MANAGER_LABEL)
        return all(obj["metadata"]["labels"].get(key) == self.labels.get(key) for key in keys)

    def is_copied(self, service: Key) -> bool:
        """True if vk copies this consumer Service. For any other, the gateway makes a Service."""
        return service != API_SERVICE and service[0] in self.peering.namespaces

    def tenant_of(self, namespace: str) -> str:
        """Return the consumer's name for a namespace of this cluster, or "" for the gateway's."""
        if self.side == "consumer":
            return "" if namespace == self.namespace else namespace
        return self.local_names.get(namespace, "")
