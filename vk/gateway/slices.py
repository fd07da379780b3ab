"""The slices and Services that lead to the other cluster's endpoints. Pure functions.

Each remote endpoint gets a slice of its own, with one gateway replica and ports that stand for that
endpoint. It then has the same share of a Service's traffic as a local pod.

A stand-in is a Service that the gateway makes in its own namespace, to give a ClusterIP to a remote
Service that has no copy here, or to one endpoint. Members of a Service are dialled by such an
address, and so are offloaded pods by an ingress controller.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from vk.copies.marks import digest
from vk.gateway import ingress
from vk.gateway.directory import PROTOCOLS, Endpoint, Port, Service, Target
from vk.gateway.replicas import Replica
from vk.kube.cache import Key, key_of
from vk.kube.resources import ENDPOINT_SLICES, SERVICES, Json
from vk.peering.network import SERVICE_LABEL
from vk.peering.ranges import Block, seen_address

# A Service must have a port, and the name of a member that declares none should still resolve.
_DISCARD = Port("", "TCP", 9)
_MAX_STEM = 40  # With its hash, a stand-in's name must fit the 63 characters of a Service's.


class Remote(NamedTuple):
    """A Service's endpoints in the other cluster."""

    service: Service
    local: Json | None  # The Service here that they join. None if the gateway must make one.


def targets(remotes: Iterable[Remote]) -> set[str]:
    """Return the target of every endpoint port that needs a gateway port."""
    return {str(Target.of(*each)) for each in _carried_ports(remotes)}


def ready_tcp_targets(remotes: Iterable[Remote]) -> set[str]:
    """Return the target of every TCP port of a ready endpoint."""
    return {
        str(Target.of(service, endpoint, port))
        for service, endpoint, port in _carried_ports(remotes)
        if endpoint.ready and port.protocol == "TCP"
    }


def _carried_ports(remotes: Iterable[Remote]) -> Iterator[tuple[Service, Endpoint, Port]]:
    """Yield each remote port that the gateways carry, with its Service and its endpoint."""
    for service, _ in remotes:
        for endpoint in service.endpoints:
            for port in endpoint.carried:
                yield service, endpoint, port


def stand_in_name(service: Service, endpoint: Endpoint | None = None) -> str:
    """Return the name of the stand-in for a remote Service, or for its `endpoint`."""
    identity = [service.namespace, service.name, endpoint and endpoint.name]
    return _name(service.name[:_MAX_STEM].rstrip("-"), identity)


def cluster_ips(service: Json | None) -> list[str]:
    return [
        ip for ip in (service["spec"].get("clusterIPs") or [] if service else []) if ip != "None"
    ]


def _name(stem: str, identity: object) -> str:
    """Return an object name made of `stem` and a hash of `identity`."""
    return f"{stem}-{digest(identity)[:12]}"


def _family(address: str) -> str:
    return "IPv6" if ":" in address else "IPv4"


def replica_for(replicas: Sequence[Replica], endpoint: Endpoint) -> list[Replica]:
    """Pick the replica for an endpoint by rendezvous hashing, as a list of one or none.

    So when a replica comes or goes, only that replica's endpoints move.
    """
    return sorted(replicas, key=lambda replica: digest([replica.name, endpoint.name]))[:1]


@dataclass(frozen=True)
class Layout:
    """Builds the gateway's slices and Services. The fields are every input but the endpoints."""

    peering: str
    namespace: str  # The namespace that the gateway runs in.
    stand_ins: Mapping[str, Json]  # The stand-ins that exist, by name.
    ports: Mapping[str, int]  # By target.
    available_replicas: Sequence[Replica]  # Linked, and not draining.
    in_consumer: bool = False  # Only there do ingress controllers and CoreDNS read the slices.
    has_cilium: bool = False
    written: Collection[Key] = ()  # The gateway's slices that exist.
    proxied: Collection[str] = ()  # The stand-ins that kube-proxy has had time to set up.
    blocks: Sequence[Block] = ()  # In the provider, with --pod-ips: the consumer's.
    crowded: Collection[Key] = ()  # Services with a ClusterIP, whose pods get no stand-ins.

    def objects(self, remotes: Iterable[Remote]) -> Iterator[Json]:
        """Yield the EndpointSlices and stand-in Services that lead to the remote endpoints."""
        for service, local in remotes:
            for endpoint in self.with_stand_ins(service, local):
                yield from self._own_address(service, endpoint)
            if service.headless:
                for endpoint in service.endpoints if local else ():
                    assert local is not None
                    addresses = self.member_addresses(service, endpoint)
                    yield from self._direct(local, endpoint, addresses)
            elif not service.external_name:
                yield from self._balanced(service, local)

    def with_stand_ins(self, service: Service, local: Json | None) -> list[Endpoint]:
        """Return the endpoints that get a ClusterIP of their own, as clients dial them singly."""
        if service.key in self.crowded or service.external_name:
            return []
        # An ingress controller does well with a gateway's address for a Service's only pod.
        confusing = len(service.endpoints) > 1 or self._is_misread(local)

        def for_ingress(endpoint: Endpoint) -> bool:
            """True if the pod needs an address, or has one that a controller may still dial."""
            is_wanted = confusing or stand_in_name(service, endpoint) in self.stand_ins
            return is_wanted and bool(endpoint.carried)

        return [
            each
            for each in service.endpoints
            if not each.routed and not self._pod_ips(each)
            if service.headless or each.hostname or (self.in_consumer and for_ingress(each))
        ]

    def member_addresses(self, service: Service, endpoint: Endpoint) -> list[str]:
        """Return the addresses here that lead to this endpoint alone. Empty if there are none."""
        if endpoint.routed:
            return endpoint.addresses
        stand_in = self.stand_ins.get(stand_in_name(service, endpoint))
        return (self._pod_ips(endpoint) or cluster_ips(stand_in)) if self.available_replicas else []

    def _pod_ips(self, endpoint: Endpoint) -> list[str]:
        """Return the addresses at which the routers lead to the endpoint's pod, if any."""
        return list(filter(None, (seen_address(self.blocks, each) for each in endpoint.addresses)))

    def _balanced(self, service: Service, local: Json | None) -> Iterator[Json]:
        """Yield the slices of a Service with a ClusterIP, and a stand-in if `local` is None."""
        if local is None:
            name = stand_in_name(service)
            spec = {"clusterIP": service.cluster_ip, **_affinity(service)}
            yield self._stand_in(name, service.ports, spec)
            if not (local := self.stand_ins.get(name)):
                return
        if service.node_local is True and not self.in_consumer:
            return  # None of the consumer's pods shares a node with an offloaded client.
        misread, listed = self._is_misread(local), self._listed_for_ingress(service, local)
        is_harmless = not ingress.nginx_would_reach_gateway(local)
        unlisted = any(each.ready and each.name not in listed for each in service.endpoints)
        for endpoint in service.endpoints:
            if endpoint.routed:
                yield from self._direct(local, endpoint, endpoint.addresses)
                continue
            if own := listed.get(endpoint.name):
                yield from self._for_ingress(service, own, local, hidden=not misread)
            # A slice that ingress-nginx already reads stays until it has another, if the wrong
            # port that it dials is closed. It then tries the right one.
            stays = own is None and is_harmless and self._has_slices(local, endpoint)
            hidden = misread and not stays
            if endpoint.terminating and not endpoint.ready and unlisted and self.in_consumer:
                # Traefik could take it in place of a ready pod that has the same replica.
                endpoint = msgspec.structs.replace(endpoint, serving=False)
            yield from self._for_proxies(service, endpoint, local, hidden=hidden)

    def _is_misread(self, local: Json | None) -> bool:
        """True if ingress-nginx must not see a gateway's address in the Service's slices."""
        return self.in_consumer and local is not None and ingress.nginx_dials_target_ports(local)

    def _listed_for_ingress(self, service: Service, local: Json) -> dict[str, Endpoint]:
        """Return the endpoints whose own addresses are to be listed, by name.

        Those are the ones that work. An ingress controller that has nothing else gets all at once.
        If all the ready ones still wait for theirs, those that are stopping count as ready.
        """
        wanted = self.with_stand_ins(service, local) if self.in_consumer else []
        listed = [each for each in wanted if stand_in_name(service, each) in self.proxied]
        if self._is_misread(local):
            has_others = any(each.serving for each in listed) or any(
                self._has_slices(local, each) for each in wanted
            )
            listed += [
                each
                for each in wanted
                if stand_in_name(service, each) not in self.proxied
                if self.member_addresses(service, each)
                if not has_others or self._has_slices(local, each, self._ingress_sort)
            ]
        if any(each.ready for each in wanted) and not any(each.ready for each in listed):
            listed = [msgspec.structs.replace(each, ready=each.serving) for each in listed]
        return {each.name: each for each in listed}

    @property
    def _ingress_sort(self) -> str:
        """What tells the slices with pods' own addresses apart. A slice's type cannot change."""
        return "ingress-cilium" if self.has_cilium else "ingress"

    def _for_proxies(
        self, service: Service, endpoint: Endpoint, local: Json, *, hidden: bool
    ) -> Iterator[Json]:
        """Return the slices with one replica's address, and the ports that stand for `endpoint`."""
        conditions = _conditions(endpoint)
        if hidden and endpoint.ready:
            conditions["ready"] = None  # Ready to a service proxy, and not to an older Traefik.
        fields: Json = {"conditions": conditions, "targetRef": endpoint.target_ref}
        if service.node_local is True:
            fields["nodeName"] = self.peering  # Or the replica's neighbours would be let in.
        entries = _at_replicas(replica_for(self.available_replicas, endpoint), fields)
        ports = self._gateway_ports(service, endpoint, endpoint.ports)
        return self._slices(local, endpoint, ports, entries, hidden=hidden) if ports else iter(())

    def _for_ingress(
        self, service: Service, endpoint: Endpoint, local: Json, *, hidden: bool
    ) -> Iterator[Json]:
        """Yield the slices with the endpoint's own address, which service proxies must not read."""
        fields = {"conditions": _conditions(endpoint), "hostname": endpoint.hostname or None}
        entries = [{"addresses": [a], **fields} for a in self.member_addresses(service, endpoint)]
        ports = [each for each in endpoint.ports if each.protocol in PROTOCOLS]
        sort = self._ingress_sort
        for each in self._slices(local, endpoint, ports, entries, hidden=hidden, sort=sort):
            each["metadata"]["labels"] |= ingress.NOT_FOR_PROXIES
            if not self.has_cilium:
                yield each
            elif each["addressType"] == "IPv4":
                # Cilium skips this type, and ingress controllers do not look at the type.
                yield each | {"addressType": "FQDN"}

    def _own_address(self, service: Service, endpoint: Endpoint) -> Iterator[Json]:
        """Yield a stand-in that leads to this endpoint alone, on its own ports, and its slices."""
        name = stand_in_name(service, endpoint)
        carried = [
            Port(f"{each.protocol.lower()}-{each.port}", each.protocol, each.port)
            for each in endpoint.carried
        ]
        yield self._stand_in(name, carried or [_DISCARD], {})
        stand_in, ports = self.stand_ins.get(name), self._gateway_ports(service, endpoint, carried)
        if stand_in and ports:
            # Like a pod's own address, it answers whether or not the pod is ready.
            entries = _at_replicas(self.available_replicas, {"conditions": {"ready": True}})
            yield from self._slices(stand_in, endpoint, ports, entries)

    def _stand_in(self, name: str, ports: Iterable[Port], spec: Json) -> Json:
        """Build a Service in the gateway's namespace that stands in for a remote address."""
        spec = spec | {"ipFamilyPolicy": "PreferDualStack", "ports": _port_list(ports)}
        return SERVICES.new({"namespace": self.namespace, "name": name}, spec=spec)

    def _gateway_ports(self, service: Service, endpoint: Endpoint, ports: list[Port]) -> list[Port]:
        """Return the ports renumbered to the endpoint's gateway ports, omitting unassigned ones."""
        return [
            Port(port.name, port.protocol, number)
            for port in ports
            if (number := self.ports.get(str(Target.of(service, endpoint, port))))
        ]

    def _direct(self, local: Json, endpoint: Endpoint, addresses: list[str]) -> Iterator[Json]:
        """Return slices that list these addresses with the endpoint's own ports."""
        fields = {"hostname": endpoint.hostname or None, "targetRef": endpoint.target_ref}
        fields["conditions"] = _conditions(endpoint)
        entries = [{"addresses": [address], **fields} for address in addresses]
        return self._slices(local, endpoint, endpoint.ports, entries)

    def _has_slices(self, local: Json, endpoint: Endpoint, sort: str = "") -> bool:
        """True if ingress-nginx can read a slice of this sort, by default that for proxies."""
        slices = self._slices(local, endpoint, [], [], sort=sort)
        return any(key_of(each) in self.written for each in slices)

    def _slices(
        self,
        local: Json,
        endpoint: Endpoint,
        ports: list[Port],
        entries: list[Json],
        *,
        hidden: bool = False,
        sort: str = "",
    ) -> Iterator[Json]:
        """Yield one slice for each IP family of the Service `local`.

        ingress-nginx does not read a `hidden` one. `sort` tells an endpoint's slices apart.
        """
        namespace, name = key_of(local)
        stem = ingress.hidden_from_nginx(name) if hidden else name
        for family in local["spec"].get("ipFamilies") or []:
            meta = {
                "namespace": namespace,
                "name": _name(stem, [self.peering, name, endpoint.name + sort, family]),
                "labels": {SERVICE_LABEL: name},
            }
            listed = [each for each in entries if _family(each["addresses"][0]) == family]
            yield ENDPOINT_SLICES.new(
                meta, addressType=family, ports=_port_list(ports), endpoints=listed
            )


def _at_replicas(replicas: Sequence[Replica], fields: Json) -> list[Json]:
    """Return a slice's entry with these fields for each address of these replicas."""
    return [
        {"addresses": [address], "nodeName": replica.node, **fields}
        for replica in replicas
        for address in replica.addresses
    ]


def _conditions(endpoint: Endpoint) -> Json:
    return {key: getattr(endpoint, key) for key in ("ready", "serving", "terminating")}


def _affinity(service: Service) -> Json:
    """Return the fields of a Service's spec that give it this session affinity."""
    fields: Json = {"sessionAffinity": service.session_affinity}
    if isinstance(seconds := service.affinity_seconds, int):
        fields["sessionAffinityConfig"] = {"clientIP": {"timeoutSeconds": seconds}}
    return fields


def _port_list(ports: Iterable[Port]) -> list[Json]:
    return [{"name": each.name, "protocol": each.protocol, "port": each.port} for each in ports]
