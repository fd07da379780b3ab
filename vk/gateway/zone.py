"""The names that offloaded pods may resolve, from what the provider holds. Pure functions."""

from collections.abc import Iterable

from vk.gateway import dns, endpoints
from vk.gateway.directory import Endpoint, Port, Service
from vk.gateway.slices import Layout, Remote, cluster_ips, stand_in_name
from vk.kube.resources import Json
from vk.names import MAX_LABEL
from vk.network import MANAGER_LABEL, SERVICE_LABEL, SLICE_CONTROLLER


def client(namespace: str, pod: Json) -> dns.Client:
    """`namespace` is the consumer's."""
    hostname = pod.get("hostname") or pod["metadata"]["name"][:MAX_LABEL].rstrip("-.")
    return dns.Client(namespace, hostname, pod.get("subdomain", ""), tuple(pod["addresses"]))


def offloaded_members(copy: Json, slices: Iterable[Json]) -> list[dns.Member]:
    """The ready pods of a headless Service's copy."""
    selected = {MANAGER_LABEL: SLICE_CONTROLLER, SERVICE_LABEL: copy["metadata"]["name"]}
    own = [each for each in slices if selected.items() <= each["metadata"]["labels"].items()]
    listed = endpoints.in_slices(copy, own, {}, routed=True)
    return [_member(each, each.addresses) for each in listed if each.ready]


def record(remote: Remote, offloaded: Iterable[dns.Member], layout: Layout) -> dns.Service:
    service, copy = remote
    if service.external_name:
        return dns.Service(external_name=service.external_name)
    if service.headless:
        ready = [endpoint for endpoint in service.endpoints if endpoint.ready]
        members = [
            _member(endpoint, addresses)
            for endpoint in ready
            if (addresses := layout.member_addresses(service, endpoint))
        ]
        # With a link, a member that has no address yet is about to get one.
        pending = bool(layout.carriers) and len(members) < len(ready)
        return dns.Service((), _ports(service.ports), (*offloaded, *members), pending=pending)
    addresses = cluster_ips(copy or layout.stand_ins.get(stand_in_name(service)))
    return dns.Service(tuple(addresses), _ports(service.ports), pending=not addresses)


def awaiting_copy(service: Service) -> dns.Service:
    """A Service of an offloaded namespace that vk has yet to copy."""
    return dns.Service(external_name=service.external_name, pending=not service.external_name)


def _member(endpoint: Endpoint, addresses: list[str]) -> dns.Member:
    return dns.Member(endpoint.hostname, tuple(addresses), _ports(endpoint.ports))


def _ports(ports: list[Port]) -> tuple[dns.Port, ...]:
    return tuple(dns.Port(each.name, each.protocol, each.port) for each in ports)
