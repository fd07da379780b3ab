"""What one gateway process is told at its start."""

from dataclasses import dataclass

from vk.config import Options
from vk.kube.resources import Json
from vk.kube.role import PeeringRole
from vk.names import CONSUMER_LABEL, PEERING_LABEL, Peering
from vk.network import GATEWAY_MANAGER, MANAGER_LABEL, gateway_role


@dataclass(frozen=True)
class Settings:
    peering: Peering
    options: Options
    side: PeeringRole
    namespace: str  # The gateway's own.
    replica: str  # Its pod's name.

    @property
    def labels(self) -> dict[str, str]:
        """On every object that the gateway writes."""
        whose = {CONSUMER_LABEL: self.peering.consumer_id} if self.side == "provider" else {}
        return {PEERING_LABEL: self.peering.name, MANAGER_LABEL: GATEWAY_MANAGER, **whose}

    def owns(self, obj: Json) -> bool:
        namespace, mapped = obj["metadata"]["namespace"], self.peering.namespaces
        # Elsewhere, anyone could have written these labels, and the gateway could not undo it.
        if self.side == "consumer" and namespace != self.namespace and namespace not in mapped:
            return False
        # A cluster may be a consumer and a provider under the same name.
        keys = (PEERING_LABEL, CONSUMER_LABEL, MANAGER_LABEL)
        return all(obj["metadata"]["labels"].get(key) == self.labels.get(key) for key in keys)

    @property
    def role(self) -> str:
        """The name of its RoleBinding in each namespace in which it may write."""
        consumer_id = self.peering.consumer_id if self.side == "provider" else None
        return gateway_role(self.peering.name, consumer_id)
