"""Who may use the provider's gateway, and where it may connect. Nothing here does I/O.

Clients and destinations must both be this peering's own pods, known by the addresses that their
kubelets report. No Service or slice is trusted, since a guest can write those.
"""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from vk.copies import marks
from vk.gateway import dns
from vk.gateway.addresses import Claims, JustEnded, Uses, is_special
from vk.gateway.directory import Target, endpoint_name
from vk.gateway.side import GATEWAY_CLIENT, parse_target
from vk.inputs.limits import MAX_LABEL
from vk.kube.cache import Key
from vk.kube.resources import Json
from vk.kube.status import deleting
from vk.link.relay import Refused
from vk.peering.network import API_SERVICE, DNS_ANNOTATION, HOSTS_ANNOTATION
from vk.router.protocol import NodeClients


class _Pod(NamedTuple):
    rank: tuple[bool, str]  # Of two pods that report one address, the higher rank owns it.
    key: Key  # In the provider.
    name: str  # NAMESPACE/POD, in the consumer.
    client: dns.Client
    nameserver: str


class Clients(Mapping[str, dns.Client]):
    """The offloaded pods and the gateway's replicas, by address.

    `local` gives the consumer's name for each mapped namespace. `is_watched` says whether the
    gateway can still watch a namespace's pods. If not, other pods may have their addresses by now.
    """

    def __init__(
        self,
        local: Mapping[str, str],
        own_addresses: Callable[[], Collection[str]],
        is_watched: Callable[[str], bool],
    ) -> None:
        self._local = local
        self._own_addresses = own_addresses
        self._is_watched = is_watched
        self._pods: dict[Key, _Pod] = {}
        self._claims: Claims[_Pod] = Claims()  # By address, and by namespace and endpoint name.
        self._starting: set[Key] = set()  # The unfinished pods that have no address yet.
        self._uses = Uses()
        self._by_node: Claims[list[str]] = Claims()  # The addresses of each unfinished pod.
        self._just_ended: JustEnded[str] = JustEnded()  # Their names.

    def set_pod(self, key: Key, pod: Json | None) -> None:
        """Index an offloaded pod by address and endpoint name, or drop it if it has no address."""
        if pod and key in self._starting:
            self._just_ended.note(pod, self._name(key, pod))
        self._starting.discard(key)
        if pod and not pod["addresses"] and not pod["finished"]:
            self._starting.add(key)
        self._uses.set(key, pod["addresses"] if pod else ())
        node = pod and not pod["finished"] and pod.get("nodeName")
        self._by_node.set(key, {node: pod["addresses"]} if pod and node else {})
        if not pod or not pod["addresses"]:
            self._pods.pop(key, None)
            self._claims.set(key, {})
            return
        local = self._local[key[0]]
        hostname = pod.get("hostname") or key[1][:MAX_LABEL].rstrip("-.")
        asks = bool(marks.annotation(pod, HOSTS_ANNOTATION))
        self._pods[key] = found = _Pod(
            (not deleting(pod), pod["metadata"].get("creationTimestamp", "")),
            key,
            self._name(key, pod),
            dns.Client(local, hostname, pod.get("subdomain", ""), tuple(pod["addresses"]), asks),
            marks.annotation(pod, DNS_ANNOTATION),
        )
        endpoint = local, endpoint_name(marks.annotation(pod, marks.UID))
        self._claims.set(key, dict.fromkeys([endpoint, *pod["addresses"]], found))

    def _name(self, key: Key, pod: Json) -> str:
        """Return the pod's NAMESPACE/NAME in the consumer."""
        return f"{self._local[key[0]]}/{marks.annotation(pod, marks.NAME)}"

    def nameservers(self) -> Counter[str]:
        """Count the running pods that have each address as their nameserver."""
        return Counter(pod.nameserver for pod in self._pods.values() if pod.nameserver)

    def admit(self, source: str, target: str) -> str | None:
        """Return the name of the client at the address `source`, or None if not known yet.

        Raises Refused if a gateway replica asks for anything but the consumer's API.
        """
        if source in self._own_addresses():
            if Target.parse(target)[:2] != API_SERVICE:
                raise Refused("UnknownClient")
            return GATEWAY_CLIENT
        return self.name_at(source)

    def name_at(self, address: str) -> str | None:
        """Return the name of the offloaded pod that has this address, or has just ended there."""
        if pod := self._holder(address):
            return pod.name
        return self._just_ended.at(address)

    @property
    def any_starting(self) -> bool:
        """True if a pod has yet to report its address."""
        return bool(self._starting)

    def on_node(self, node: str) -> NodeClients:
        """Return the offloaded pods on a node, and those that have just ended on any."""
        listed, ended = self._by_node.at(node), self._just_ended.addresses()
        return NodeClients(frozenset(ended).union(*listed), starting=not all(listed))

    def blocks(self) -> list[str]:
        """Return the blocks that hold the addresses of the offloaded pods and of the gateway."""
        self._uses.set("gateway", self._own_addresses())
        return self._uses.blocks()

    def resolve(self, target: str, protocol: str) -> Sequence[tuple[str, int]]:
        """Return the addresses of the offloaded pod that `target` names, or raise Refused."""
        asked = parse_target(target, protocol)
        pod = self._holder((asked.namespace, asked.endpoint))
        found = [
            (address, asked.port)
            for address in (pod.client.addresses if pod else ())
            if self._holder(address) == pod
            if address not in self._own_addresses() and not is_special(address)
        ]
        if not found:
            raise Refused("UnknownTarget")
        return found

    def _holder(self, place: str | tuple[str, str]) -> _Pod | None:
        """Return the pod that now has an address, or a namespace and endpoint name."""
        pod = max(self._claims.at(place), key=lambda each: (each.rank, each.key), default=None)
        return pod if pod and self._is_watched(pod.key[0]) else None

    def __getitem__(self, address: str) -> dns.Client:
        if address in self._own_addresses():
            return dns.Client(API_SERVICE[0], "", "", (address,))
        if pod := self._holder(address):
            return pod.client
        raise KeyError(address)

    def __iter__(self) -> Iterator[str]:
        reported = (address for pod in self._pods.values() for address in pod.client.addresses)
        return (each for each in {*self._own_addresses(), *reported} if each in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)
