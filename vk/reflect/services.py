"""Copies of an offloaded namespace's Services, for its pods' names, addresses and variables."""

import itertools

from vk import remedies
from vk.copies import marks
from vk.copies.eligibility import may_be_copied
from vk.kube.cache import Key, key_of
from vk.kube.errors import ApiError
from vk.kube.resources import SERVICES, Json
from vk.kube.status import finished
from vk.names import Peering
from vk.network import API_SERVICE
from vk.reflect.kind import Context
from vk.reflect.label_index import LabelIndex
from vk.reflect.reflector import Reflector
from vk.reflect.store import CopyStore

MAX_WARNED_PODS = 20

_COPIED = (
    *("type", "selector", "externalName"),
    *("publishNotReadyAddresses", "sessionAffinity", "sessionAffinityConfig"),
)


def content(service: Json) -> Json:
    """Only known fields are copied, so that none, however new, opens a Service to the outside."""
    spec = service["spec"]
    ports = [{k: v for k, v in port.items() if k != "nodePort"} for port in spec.get("ports") or []]
    headless = {"clusterIP": "None"} if spec.get("clusterIP") == "None" else {}
    return {
        "spec": {key: spec[key] for key in _COPIED if key in spec} | headless | {"ports": ports}
    }


def copy_of(service: Json, peering: Peering) -> Json:
    spec = content(service)["spec"]
    if "selector" in spec:
        spec["selector"] = spec["selector"] | peering.labels
    if spec.get("type") == "ExternalName":
        spec["externalName"] = _in_provider(spec["externalName"], peering)
    else:
        spec["type"] = "ClusterIP"
    return {"spec": spec}


def address_of(service: Json) -> str:
    """Empty for a headless Service and for an external name."""
    return str(service["spec"].get("clusterIP", "")).removeprefix("None")


def has_moved(copy: Json, original: Json) -> bool:
    """Whether the original has another address than when the copy was written."""
    before, now = marks.annotation(copy, marks.CLUSTER_IP), address_of(original)
    return bool(before and now) and before != now


def _in_provider(host: str, peering: Peering) -> str:
    """The full name of an offloaded namespace's Service has the provider's namespace in it."""
    head, svc, domain = host.partition(".svc.")
    service, _, namespace = head.rpartition(".")
    if svc and service and (remote := peering.namespaces.get(namespace)):
        return f"{service}.{remote}{svc}{domain}"
    return host


class Services(Reflector):
    resources = (SERVICES,)

    def __init__(self, context: Context) -> None:
        store = context.stores[SERVICES] = CopyStore(context.view, SERVICES, content, lasting=True)
        super().__init__(context, store)
        # With --network, a pod of any offloaded namespace may use the Service.
        self._network = self.without_pods = context.options.network
        self._reachable = context.options.routed_pod_network or self._network
        self._pods, self._selectors = LabelIndex(), LabelIndex()
        if not self._reachable:
            self.view.pods.listen(self._pod_changed)

    def copy_of(self, original: Json) -> Json | None:
        # Pods are given the API's address in another way.
        return None if key_of(original) == API_SERVICE else copy_of(original, self.view.peering)

    def is_outdated(self, place: Key, body: Json, original: Json) -> bool:
        copy = self.store.known(place) if self._network else None
        moved = copy is not None and has_moved(copy, original)
        return moved or super().is_outdated(place, body, original)

    async def put(self, place: Key, body: Json, original: Json) -> None:
        """With --network, the copy gets the consumer's own address, where the provider allows."""
        if not self._network:
            await super().put(place, body, original)
            return
        address = address_of(original)
        notes = marks.origin_marks(original) | ({marks.CLUSTER_IP: address} if address else {})
        copy = await self.store.find(place) if self.store.known(place) else None
        if copy and address_of(copy) and has_moved(copy, original):
            await self.store.remove(place)  # A Service's address cannot be changed.
            copy = None
        if not copy or not address_of(copy):
            if len(original["spec"].get("ipFamilies") or []) > 1:
                body = body | {"spec": body["spec"] | {"ipFamilyPolicy": "PreferDualStack"}}
            asked = {"clusterIP": address} if address else {}
            try:
                await self.store.put(place, body | {"spec": body["spec"] | asked}, notes)
                return
            except ApiError as error:
                if error.status != 422:  # The address is taken, or outside the provider's range.
                    raise
        await self.store.put(place, body, notes)

    def changed(self, key: Key, original: Json | None) -> None:
        spec = original["spec"] if original else {}
        selector = {} if spec.get("type") == "ExternalName" else spec.get("selector") or {}
        if not self._reachable and selector != self._selectors.get(key):
            self._selectors.set(key, selector)
            for pod in itertools.islice(self._pods.selected_by(key[0], selector), MAX_WARNED_PODS):
                self._warn_unreachable(key, pod)

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        key = key_of(new or old or {})
        labels = marks.users_own(new["metadata"].get("labels")) if new and not finished(new) else {}
        if labels != self._pods.get(key):
            self._pods.set(key, labels if new and may_be_copied(new, self.view.peering) else {})
            for service in self._selectors.selecting(key[0], self._pods.get(key)):
                self._warn_unreachable(service, key)

    async def provide(self, pod: Json, copy: Json) -> None:
        await super().provide(pod, copy)
        key = key_of(pod)  # It may have arrived while no replica led.
        for service in self._selectors.selecting(key[0], self._pods.get(key)):
            self._warn_unreachable(service, key)

    def _warn_unreachable(self, service_key: Key, pod_key: Key) -> None:
        service, pod = self.original(service_key), self.view.pods.get(pod_key)
        if not self.view.leading or not service or not pod:
            return
        peering = self.view.peering
        remedy = (
            f"{remedies.add_switch(peering, 'network')} to change that."
            if peering.installed
            else "Install the peering with `vk peer` and --network to change that."
        )
        message = (
            f"This Service selects pods on the virtual node {peering.name}, which the consumer's "
            f"network cannot reach. Only other offloaded pods can use them. {remedy}"
        )
        self.events.warn(service, "UnreachableFromConsumer", message, SERVICES)
        message = (
            f"The Service {service_key[1]} selects this pod, which the consumer's network cannot "
            f"reach. Only other offloaded pods can use it. {remedy}"
        )
        self.events.warn(pod, "UnreachableFromConsumer", message)
