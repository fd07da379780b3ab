"""Follows the consumer's own pods whose addresses the copies of NetworkPolicies depend on."""

from vk.copies.references import served_ports
from vk.copies.view import View
from vk.kube.cache import Cache, Key
from vk.kube.resources import ENDPOINT_SLICES, PODS, Json
from vk.kube.status import finished
from vk.peering.layout import labels_of
from vk.policies.selectors import Selector, as_query, constraints
from vk.policies.translate import DNS_LABELS, LocalPod


class Peers:
    """Tracks the addresses of the consumer's DNS pods and, with routes, of all its own pods."""

    def __init__(self, view: View) -> None:
        self.dns_addresses: list[str] = []
        self._routed: dict[Key, LocalPod] = {}
        of_dns = as_query(constraints(Selector(DNS_LABELS)))
        self.dns = Cache(
            view.consumer, ENDPOINT_SLICES, "kube-system", labels=of_dns, trim=_trim_slice
        )
        self.pods = None
        if view.live.options.routed_pod_network:
            elsewhere = f"spec.nodeName!={view.peering.name}"
            self.pods = Cache(view.consumer, PODS, fields=elsewhere, trim=_trim_pod)

    @property
    def has_routed_pods(self) -> bool:
        return bool(self._routed)

    def routed_pods(self) -> list[LocalPod]:
        return [self._routed[key] for key in sorted(self._routed)]

    def note_dns(self) -> bool:
        """Store the DNS pods' current addresses, and return whether they have changed.

        While there are none the last ones stay, as the gateway needs no such pod to answer.
        """
        found = sorted({address for each in self.dns.values() for address in each["addresses"]})
        before, self.dns_addresses = self.dns_addresses, found or self.dns_addresses
        return before != self.dns_addresses

    def note_pod(self, key: Key, pod: Json | None) -> bool:
        """Store a local pod's labels, addresses and ports, and return whether they changed."""
        before = self._routed.pop(key, None)
        if pod and pod["addresses"]:
            self._routed[key] = LocalPod(key[0], labels_of(pod), pod["addresses"], pod["ports"])
        return before != self._routed.get(key)


def identity(obj: Json) -> Json:
    """Return a copy with only the object's namespace, name, UID, resourceVersion and labels."""
    kept = ("namespace", "name", "uid", "resourceVersion", "labels")
    return {"metadata": {key: obj["metadata"][key] for key in kept if key in obj["metadata"]}}


def _trim_slice(endpoint_slice: Json) -> Json:
    listed = endpoint_slice.get("endpoints") or []
    return identity(endpoint_slice) | {"addresses": [a for e in listed for a in e["addresses"]]}


def _trim_pod(pod: Json) -> Json:
    """Reduce a pod to what a NetworkPolicy can match: its labels, addresses and ports."""
    has_own = not finished(pod) and not pod["spec"].get("hostNetwork")
    addresses = (pod.get("status") or {}).get("podIPs") or [] if has_own else []
    ports = served_ports(pod["spec"])
    return identity(pod) | {
        "addresses": [each["ip"] for each in addresses],
        "ports": [(each.get("name"), each["protocol"], each["containerPort"]) for each in ports],
    }
