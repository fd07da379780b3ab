"""Copies of hand-made EndpointSlices, which give a Service addresses outside the cluster."""

from vk.kube.cache import key_of
from vk.kube.resources import ENDPOINT_SLICES, Json
from vk.pods.carry import Carrier
from vk.pods.events import Events
from vk.pods.reflector import Reflector
from vk.pods.services import Services
from vk.pods.view import View

SERVICE_LABEL = "kubernetes.io/service-name"
MANAGER_LABEL = "endpointslice.kubernetes.io/managed-by"
# The provider's own controller makes these for a Service that has a selector.
_NOT_FROM_A_SELECTOR = f"{MANAGER_LABEL}!=endpointslice-controller.k8s.io"
_COPIED = ("addresses", "conditions", "hostname")


def content(endpoint_slice: Json, *, with_pods: bool = True) -> Json:
    """Without what speaks of the consumer's nodes and zones."""
    endpoints = [
        {key: endpoint[key] for key in _COPIED if key in endpoint}
        for endpoint in endpoint_slice.get("endpoints") or []
        if with_pods or (endpoint.get("targetRef") or {}).get("kind") != "Pod"
    ]
    return {
        "metadata": {"labels": {SERVICE_LABEL: _service_of(endpoint_slice)}},
        "addressType": endpoint_slice["addressType"],
        "ports": endpoint_slice.get("ports") or [],
        "endpoints": endpoints,
    }


class Slices(Reflector):
    def __init__(self, view: View, events: Events, services: Services, *, routed: bool) -> None:
        ours = {MANAGER_LABEL: "vk"}
        carrier = Carrier(view, ENDPOINT_SLICES, content, labels=ours, optional=True, lasting=True)
        super().__init__(view, events, ENDPOINT_SLICES, carrier, labels=_NOT_FROM_A_SELECTOR)
        self._services = services
        self._routed = routed
        services.carrier.copies.listen(self._service_copy_changed)

    def copy_of(self, original: Json) -> Json | None:
        # Or a slice could add endpoints to one of the provider's own Services.
        if not self._services.carrier.known(
            self.place((key_of(original)[0], _service_of(original)))
        ):
            return None
        # Without routes, a consumer pod's address may be a stranger's in the provider.
        return content(original, with_pods=self._routed)

    def _service_copy_changed(self, old: Json | None, new: Json | None) -> None:
        if not old or not new:
            local = self.view.local[key_of(new or old or {})[0]]
            for name in self.names[local]:
                self.view.enqueue(self.queue, (local, name))


def _service_of(endpoint_slice: Json) -> str:
    return str((endpoint_slice["metadata"].get("labels") or {}).get(SERVICE_LABEL, ""))
