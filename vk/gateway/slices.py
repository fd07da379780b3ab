"""The slices and Services that lead to the other cluster's endpoints. Pure functions.

Each remote endpoint gets a slice of its own, with one gateway replica and ports that stand for that
endpoint. It then has the same share of a Service's traffic as a local pod.

A stand-in is a Service that the gateway makes in its own namespace, to give a ClusterIP to a remote
Service that has no copy here, or to one member of a headless Service.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from vk.copies.marks import digest
from vk.gateway.directory import Endpoint, Port, Service, Target
from vk.gateway.replicas import Replica
from vk.kube.resources import ENDPOINT_SLICES, SERVICES, Json
from vk.peering.network import SERVICE_LABEL

# A Service must have a port, and the name of a member that declares none should still resolve.
_DISCARD = Port("", "TCP", 9)


class Remote(NamedTuple):
    """A Service's endpoints in the other cluster."""

    service: Service
    local: Json | None  # The Service here that they join. None if the gateway must make one.


def targets(remotes: Iterable[Remote]) -> set[str]:
    """Return the target of every endpoint port that needs a gateway port."""
    return {
        str(Target.of(service, endpoint, port))
        for service, _ in remotes
        for endpoint in service.endpoints
        for port in endpoint.carried
    }


def stand_in_name(service: Service, endpoint: Endpoint | None = None) -> str:
    """Return the name of the stand-in for a remote Service, or for its member `endpoint`."""
    return _name(service.name, [service.namespace, service.name, endpoint and endpoint.name])


def cluster_ips(service: Json | None) -> list[str]:
    return [
        ip for ip in (service["spec"].get("clusterIPs") or [] if service else []) if ip != "None"
    ]


def _name(stem: str, identity: object) -> str:
    """Return an object name made of `stem`, shortened, and a hash of `identity`."""
    return f"{stem[:40].rstrip('-')}-{digest(identity)[:12]}"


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

    def objects(self, remotes: Iterable[Remote]) -> Iterator[Json]:
        """Yield the EndpointSlices and stand-in Services that lead to the remote endpoints."""
        for service, local in remotes:
            if service.headless:
                for endpoint in service.endpoints:
                    yield from self._member(service, endpoint, local)
            elif not service.external_name:
                yield from self._balanced(service, local)

    def member_addresses(self, service: Service, endpoint: Endpoint) -> list[str]:
        """Return this cluster's addresses for a headless Service's member. Empty if unreachable."""
        if endpoint.routed:
            return endpoint.addresses
        stand_in = self.stand_ins.get(stand_in_name(service, endpoint))
        return cluster_ips(stand_in) if self.available_replicas else []

    def _balanced(self, service: Service, local: Json | None) -> Iterator[Json]:
        """Yield the slices of a Service with a ClusterIP, and a stand-in if `local` is None."""
        if local is None:
            name = stand_in_name(service)
            spec = {"clusterIP": service.cluster_ip, "sessionAffinity": service.session_affinity}
            yield self._stand_in(name, service.ports, spec)
            local = self.stand_ins.get(name)
        for endpoint in service.endpoints if local else ():
            assert local is not None
            if endpoint.routed:
                yield from self._direct(local, endpoint, endpoint.addresses)
            else:
                ports = self._gateway_ports(service, endpoint, endpoint.ports)
                replicas = replica_for(self.available_replicas, endpoint)
                yield from self._through(local, endpoint, ports, replicas, _fields(endpoint))

    def _member(self, service: Service, endpoint: Endpoint, local: Json | None) -> Iterator[Json]:
        """Yield the stand-in and the slices for one member of a headless Service.

        A client dials a member's own address and port, so each member needs an address of its own.
        """
        if not endpoint.routed:
            name = stand_in_name(service, endpoint)
            carried = [
                Port(f"{each.protocol.lower()}-{each.port}", each.protocol, each.port)
                for each in endpoint.carried
            ]
            yield self._stand_in(name, carried or [_DISCARD], {})
            if stand_in := self.stand_ins.get(name):
                ports = self._gateway_ports(service, endpoint, carried)
                # Like a pod's own address, it answers whether or not the pod is ready.
                always = {"conditions": {"ready": True}}
                yield from self._through(stand_in, endpoint, ports, self.available_replicas, always)
        if local:
            yield from self._direct(local, endpoint, self.member_addresses(service, endpoint))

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

    def _through(
        self,
        local: Json,
        endpoint: Endpoint,
        ports: list[Port],
        replicas: Sequence[Replica],
        fields: Json,
    ) -> Iterator[Json]:
        """Return slices that send the endpoint's traffic to these replicas' gateway ports."""
        entries = [
            {"addresses": [address], "nodeName": replica.node, **fields}
            for replica in replicas
            for address in replica.addresses
        ]
        return self._slices(local, endpoint, ports, entries) if ports else iter(())

    def _direct(self, local: Json, endpoint: Endpoint, addresses: list[str]) -> Iterator[Json]:
        """Return slices that list these addresses with the endpoint's own ports."""
        entries = [{"addresses": [address], **_fields(endpoint)} for address in addresses]
        return self._slices(local, endpoint, endpoint.ports, entries)

    def _slices(
        self, local: Json, endpoint: Endpoint, ports: list[Port], entries: list[Json]
    ) -> Iterator[Json]:
        """Yield one slice for each IP family of the Service `local`."""
        namespace, name = local["metadata"]["namespace"], local["metadata"]["name"]
        for family in local["spec"].get("ipFamilies") or []:
            meta = {
                "namespace": namespace,
                "name": _name(name, [self.peering, name, endpoint.name, family]),
                "labels": {SERVICE_LABEL: name},
            }
            listed = [each for each in entries if _family(each["addresses"][0]) == family]
            yield ENDPOINT_SLICES.new(
                meta, addressType=family, ports=_port_list(ports), endpoints=listed
            )


def _fields(endpoint: Endpoint) -> Json:
    """Return an endpoint's conditions, hostname and targetRef, as an EndpointSlice has them."""
    conditions = {key: getattr(endpoint, key) for key in ("ready", "serving", "terminating")}
    optional = {"hostname": endpoint.hostname, "targetRef": endpoint.target_ref}
    return {"conditions": conditions} | {key: value for key, value in optional.items() if value}


def _port_list(ports: Iterable[Port]) -> list[Json]:
    return [{"name": each.name, "protocol": each.protocol, "port": each.port} for each in ports]
