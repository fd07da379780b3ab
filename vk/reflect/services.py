"""Copies of an offloaded namespace's Services, for its pods' names, addresses and variables."""

import itertools
from collections.abc import Collection

from vk.copies import marks
from vk.copies.eligibility import may_be_copied
from vk.copies.marks import Held
from vk.kube import domain
from vk.kube.cache import Key, key_of
from vk.kube.controller import Keys
from vk.kube.domain import ClusterDomains, service_named
from vk.kube.errors import ApiError
from vk.kube.label_index import LabelIndex
from vk.kube.resources import SERVICES, Json
from vk.kube.status import finished
from vk.peering import remedies
from vk.peering.names import Peering
from vk.peering.network import API_SERVICE
from vk.reflect.hosts import HiddenNames
from vk.reflect.kind import Context
from vk.reflect.names import uses_cluster_dns
from vk.reflect.reflector import Reflector
from vk.reflect.store import CopyStore

MAX_WARNED_PODS = 20

_COPIED = (
    *("type", "selector", "externalName"),
    *("publishNotReadyAddresses", "sessionAffinity", "sessionAffinityConfig"),
)


def content(service: Json) -> Json:
    """Return the fields of a Service that are copied.

    Only known fields are, so that none, however new, opens a Service to the outside.
    """
    spec = service["spec"]
    ports = [{k: v for k, v in port.items() if k != "nodePort"} for port in spec.get("ports") or []]
    headless = {"clusterIP": "None"} if spec.get("clusterIP") == "None" else {}
    return {
        "spec": {key: spec[key] for key in _COPIED if key in spec} | headless | {"ports": ports}
    }


def copy_of(service: Json, peering: Peering, domains: Collection[str]) -> Json:
    """Return the content of the Service's copy. `domains` are the consumer's cluster domains."""
    spec = content(service)["spec"]
    if "selector" in spec:
        spec["selector"] = spec["selector"] | peering.labels
    if spec.get("type") == "ExternalName":
        spec["externalName"] = _in_provider(spec["externalName"], peering, domains)
    else:
        spec["type"] = "ClusterIP"
    return {"spec": spec}


def address_of(service: Json) -> str:
    """Return the Service's ClusterIP, or an empty string if it is headless or an ExternalName."""
    return str(service["spec"].get("clusterIP", "")).removeprefix("None")


def cluster_ip_changed(copy: Json, original: Json) -> bool:
    """Whether the original's ClusterIP has changed since the copy was written."""
    before, now = marks.annotation(copy, marks.CLUSTER_IP), address_of(original)
    return bool(before and now) and before != now


def _in_provider(host: str, peering: Peering, domains: Collection[str]) -> str:
    """Put the provider's namespace into the full name of an offloaded namespace's Service."""
    named = service_named(host, domains)
    if not named or not (remote := peering.namespaces.get(named[0])):
        return host
    head, _, tail = host.rpartition(f".{named[0]}.svc.")
    return f"{head}.{remote}.svc.{tail}"


class Services(Reflector):
    resources = (SERVICES,)

    def __init__(self, context: Context) -> None:
        store = context.stores[SERVICES] = CopyStore(context.view, SERVICES, content, lasting=True)
        super().__init__(context, store)
        options = self.view.live.options
        self._network = options.network
        self._domains = ClusterDomains(self.view.consumer)
        self._external_names: dict[Key, str] = {}
        self._clashing: set[Key] = set()  # The provider has a Service of its own in their place.
        self._hidden = HiddenNames(
            self.view, self.events, self.originals, self._domains, self._has_copy
        )
        if not self._network:
            self.controller.watch(self.originals, self._any_service_changed)
        self._reachable = options.routed_pod_network or self._network
        self._pods, self._selectors = LabelIndex(), LabelIndex()
        if not self._reachable:
            self.view.pods.listen(self._pod_changed)

    @property
    def _consumer_domains(self) -> Collection[str]:
        return self._domains.known or [domain.DEFAULT]

    async def run(self) -> None:
        """Learn the consumer's cluster domains, and then keep the copies until cancelled."""
        await self._domains.learn()
        await super().run()

    def needs_no_pod(self, remote: str) -> bool:
        """True with --network, or if the namespace has the same name in both clusters."""
        # Pods of other namespaces can use a Service through the gateway, or by an unchanged name.
        return self._network or self.view.mapped.get(remote) == remote

    def namespaces_changed(self, remotes: set[str]) -> None:
        """Also forget those namespaces' name clashes, and queue ExternalNames for Services."""
        super().namespaces_changed(remotes)
        namespaces = set(map(self.view.local.get, remotes))
        self._clashing = {key for key in self._clashing if key[0] not in namespaces}
        for key, host in self._external_names.items():  # The copy names its target's namespace.
            if remotes and service_named(host, self._consumer_domains):
                for place in self.places_of(key):
                    self.controller.add(place)

    def copy_of(self, original: Json, remote: str) -> Json | None:
        """Return the copy, or None for the API's Service or an ExternalName of an uncopied one."""
        # Pods are given the API's address in another way.
        if key_of(original) == API_SERVICE or self._points_at_uncopied_service(original):
            return None
        return copy_of(original, self.view.peering, self._consumer_domains)

    def _points_at_uncopied_service(self, original: Json) -> bool:
        """Whether `original` is an ExternalName for a consumer's Service that has no copy.

        In the provider, that name could lead to an unrelated Service.
        """
        named = service_named(original["spec"].get("externalName", ""), self._consumer_domains)
        if self._network or not named or named not in self.originals:
            return False
        is_offloaded = named[0] in self.view.peering.namespaces
        return not is_offloaded or named == API_SERVICE or named in self._clashing

    def _any_service_changed(self, key: Key, old: Json | None, new: Json | None) -> Keys:
        """When a Service of any namespace appears or goes, yield the ExternalNames for it."""
        if not old or not new:
            self._clashing.discard(key)
            yield from self._external_names_for(key)

    def _note_clash(self, key: Key, *, clashes: bool) -> None:
        """Record whether the provider has a Service of its own in the place of this one's copy."""
        if clashes != (key in self._clashing):
            (self._clashing.add if clashes else self._clashing.remove)(key)
            for external in self._external_names_for(key):
                self.controller.add(external)

    def _external_names_for(self, target: Key) -> Keys:
        """Yield the copies of the ExternalName Services that point at the Service `target`."""
        for key, host in self._external_names.items():
            if service_named(host, self._consumer_domains) == target:
                yield from self.places_of(key)

    def _has_copy(self, key: Key) -> bool | None:
        """True if vk has copied the Service, False if the provider has its own, or else None."""
        place = self.view.peering.namespaces.get(key[0], ""), key[1]
        if key in self._clashing or key == place == API_SERVICE:
            return False
        is_idle = place[0] in self.store.copies.left_in  # Its copies stay, though unwatched.
        return True if is_idle or self.store.known(place) else None

    def is_outdated(self, place: Key, body: Json, original: Json) -> bool:
        """Whether the copy's content differs or, with --network, the original's ClusterIP moved."""
        copy = self.store.known(place) if self._network else None
        moved = copy is not None and cluster_ip_changed(copy, original)
        return moved or super().is_outdated(place, body, original)

    async def put(self, place: Key, body: Json, original: Json) -> None:
        """Write the copy, with --network at the original's ClusterIP, and record any name clash."""
        write = self._put_at_same_address if self._network else super().put
        try:
            await write(place, body, original)
        except Held as why:
            self._note_clash(key_of(original), clashes=why.reason == "NameClash")
            raise
        self._note_clash(key_of(original), clashes=False)

    async def _put_at_same_address(self, place: Key, body: Json, original: Json) -> None:
        """Write the copy with the consumer's own ClusterIP, where the provider allows that."""
        address = address_of(original)
        notes = marks.origin_marks(original) | ({marks.CLUSTER_IP: address} if address else {})
        copy = await self.store.find(place) if self.store.known(place) else None
        if copy and address_of(copy) and cluster_ip_changed(copy, original):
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
        """Index a Service's externalName and selector, and warn of selected pods out of reach."""
        spec = original["spec"] if original else {}
        if spec.get("type") == "ExternalName":
            self._external_names[key] = spec["externalName"]
        else:
            self._external_names.pop(key, None)
        selector = {} if spec.get("type") == "ExternalName" else spec.get("selector") or {}
        if not self._reachable and selector != self._selectors.get(key):
            self._selectors.set(key, selector)
            for pod in itertools.islice(self._pods.selected_by(key[0], selector), MAX_WARNED_PODS):
                self._warn_unreachable(key, pod)

    def _pod_changed(self, old: Json | None, new: Json | None) -> None:
        """Index a pod's labels, and warn about each Service that selects the pod."""
        key = key_of(new or old or {})
        labels = (
            marks.without_vk_keys(new["metadata"].get("labels"))
            if new and not finished(new)
            else {}
        )
        if labels != self._pods.get(key):
            self._pods.set(key, labels if new and may_be_copied(new, self.view.peering) else {})
            for service in self._selectors.selecting(key[0], self._pods.get(key)):
                self._warn_unreachable(service, key)

    async def provide(self, pod: Json, copy: Json) -> None:
        """Sync the Services that the pod needs. With no gateway, hide the other Services' names."""
        await self._domains.learn()
        await super().provide(pod, copy)
        # With --network, a copy is left with the provider's DNS only if there is no gateway.
        lacks_gateway = not self._network or uses_cluster_dns(copy["spec"])
        if lacks_gateway and "containers" in pod["spec"]:  # Not for an ephemeral container.
            for remote in filter(self.needs_no_pod, self.behind()):
                await self.catch_up(remote)
            await self._hidden.hide(pod, copy)
        key = key_of(pod)  # It may have arrived while no replica led.
        for service in self._selectors.selecting(key[0], self._pods.get(key)):
            self._warn_unreachable(service, key)

    def _warn_unreachable(self, service_key: Key, pod_key: Key) -> None:
        """Tell a Service and its offloaded pod that the consumer's network cannot reach the pod."""
        service, pod = self.originals.get(service_key), self.view.pods.get(pod_key)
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
