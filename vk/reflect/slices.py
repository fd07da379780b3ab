"""Copies of hand-made EndpointSlices, which give a Service addresses outside the cluster."""

from vk.kube.cache import Key
from vk.kube.controller import Keys
from vk.kube.resources import ENDPOINT_SLICES, SERVICES, Json
from vk.peering.network import GATEWAY_MANAGER, MANAGER_LABEL, SERVICE_LABEL, SLICE_CONTROLLER
from vk.reflect.kind import Context
from vk.reflect.reflector import Reflector
from vk.reflect.store import CopyStore

# The provider's own controller makes the slices of a Service that has a selector. Those of another
# peering's gateway have addresses that mean something only in the consumer.
_HAND_MADE = f"{MANAGER_LABEL} notin ({SLICE_CONTROLLER},{GATEWAY_MANAGER})"
_COPIED = ("addresses", "conditions", "hostname")


def content(endpoint_slice: Json, *, with_pods: bool = True) -> Json:
    """Return the fields of a slice that are copied, which leave out nodes and zones."""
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
    resources = consumer_resources = (ENDPOINT_SLICES,)

    def __init__(self, context: Context) -> None:
        view, labels = context.view, {MANAGER_LABEL: "vk"}
        store = CopyStore(view, ENDPOINT_SLICES, content, labels=labels, lasting=True)
        super().__init__(context, store, labels=_HAND_MADE)
        self._services = context.stores[SERVICES]
        self._routed = view.live.options.routed_pod_network
        self._network = view.live.options.network
        self.controller.watch(self._services.copies, self._service_changed)

    def can_decide(self, remote: str) -> bool:
        """Whether the Services' copies in the provider's namespace have been listed."""
        return self._services.copies.covers(remote)

    def copy_of(self, original: Json, remote: str) -> Json | None:
        """Return the copy's content, or None with --network or if the Service has no copy."""
        if self._network:
            return None  # The gateways carry these endpoints.
        # Without a copy of its Service, the slice could add endpoints to the provider's own.
        if not self._services.known((remote, _service_of(original))):
            return None
        # Without routes, a consumer pod's address may be that of some other pod in the provider.
        return content(original, with_pods=self._routed)

    def _service_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """Yield every slice of the namespace when a Service's copy appears or goes."""
        if not old or not new:
            yield from self.places_in(key[0])


def _service_of(endpoint_slice: Json) -> str:
    return str((endpoint_slice["metadata"].get("labels") or {}).get(SERVICE_LABEL, ""))
