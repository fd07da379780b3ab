"""Builds the provider gateway's DNS records and remote endpoints. Pure functions.

The sources are the consumer's directory, and the copies of Services in the provider.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import msgspec

from vk.gateway import dns, endpoints, problems, shares
from vk.gateway.directory import Directory, Endpoint, Port, Service
from vk.gateway.problems import Problem
from vk.gateway.settings import Settings
from vk.gateway.slices import Layout, Remote, cluster_ips, stand_in_name
from vk.kube.cache import Key
from vk.kube.domain import service_named
from vk.kube.resources import Json
from vk.peering.network import MANAGER_LABEL, SERVICE_LABEL, SLICE_CONTROLLER


@dataclass
class Copies:
    """The Services of one mapped namespace, by name."""

    objects: dict[str, Json] = field(default_factory=dict)
    described: dict[str, Service] = field(default_factory=dict)  # As if the consumer had sent them.
    members: dict[str, list[dns.Member]] = field(default_factory=dict)  # The ready offloaded pods.
    problems: list[Problem] = field(default_factory=list)


@dataclass
class Tables:
    remotes: list[Remote]
    records: dict[Key, dns.Service]
    problems: list[Problem]


def is_selected(endpoint_slice: Json) -> bool:
    """True if Kubernetes made the slice from a Service's selector."""
    return bool(endpoint_slice["metadata"]["labels"].get(MANAGER_LABEL) == SLICE_CONTROLLER)


def examine(local: str, services: Iterable[Json], slices: Iterable[Json]) -> Copies:
    """Build the table of one mapped namespace from its trimmed Services and slices.

    `local` is the consumer's name for the namespace.
    """
    found = Copies({each["metadata"]["name"]: each for each in services})
    selected: dict[str, list[Json]] = {name: [] for name in found.objects}
    for each in slices:
        labels = each["metadata"]["labels"]
        copy = found.objects.get(labels.get(SERVICE_LABEL, ""))
        if copy and is_selected(each):
            selected[labels[SERVICE_LABEL]].append(each)
    costs = {}
    for name, copy in found.objects.items():
        try:
            costs[local, name] = shares.listed_cost(copy, selected[name], {}, routed=True)
        except Exception as error:  # One Service must not cost its namespace the others.
            found.problems.append(problems.unexpected((local, name), error))
    left_out = shares.largest(costs, shares.MAX_PORTS)
    found.problems += map(shares.too_large, sorted(left_out))
    for key in sorted(costs.keys() - left_out):
        name, copy = key[1], found.objects[key[1]]
        try:
            listed = endpoints.in_slices(copy, selected[name], {}, routed=True)
            found.members[name] = [_member(each, each.addresses) for each in listed if each.ready]
            described = endpoints.describe(copy, [])
            found.described[name] = msgspec.structs.replace(described, namespace=local)
        except Exception as error:
            found.problems.append(problems.unexpected(key, error))
    return found


def tables(
    settings: Settings, directory: Directory, namespaces: Mapping[str, Copies], layout: Layout
) -> Tables:
    """Merge the directory and the Services' copies into remote endpoints and DNS records.

    `namespaces` is keyed by the consumer's names.
    """
    # A copy may be newer than the directory, if vk reaches the provider and the link is down.
    services = {
        each.key: _with_consumers_alias(each, settings, directory.domain)
        for copies in namespaces.values()
        for each in copies.described.values()
    }
    services |= {each.key: _checked(each, settings) for each in directory.services}
    remotes, records = [], {}
    for key, service in services.items():
        is_copied = settings.is_copied(key)
        copy = namespaces.get(key[0], Copies()).objects.get(key[1]) if is_copied else None
        if is_copied and not copy:
            alias = service.external_name
            records[key] = dns.Service(external_name=alias, pending=not alias)
        else:
            remotes.append(Remote(service, copy))
    # A gateway keeps to its limits itself, whatever the other side sends.
    uncopied = {service.key for service, copy in remotes if not copy}
    left_out = shares.too_many([each.service for each in remotes], uncopied)
    found = [problem for copies in namespaces.values() for problem in copies.problems]
    for service, copy in remotes:
        if service.key in left_out:
            found.append(shares.too_large(service.key))
            service = msgspec.structs.replace(service, endpoints=[])
            if not copy:
                continue
        members = namespaces[service.namespace].members.get(service.name, []) if copy else []
        records[service.key] = _record(Remote(service, copy), members, layout)
    return Tables([each for each in remotes if each.service.key not in left_out], records, found)


def _checked(service: Service, settings: Settings) -> Service:
    """Drop the Service's routed endpoints, unless this side also has --routed-pod-network."""
    if settings.options.routed_pod_network:
        return service
    return msgspec.structs.replace(
        service, endpoints=[e for e in service.endpoints if not e.routed]
    )


def _with_consumers_alias(copy: Service, settings: Settings, domain: str) -> Service:
    """Restore the consumer's namespace in a copy's external name, where vk has replaced it."""
    named = service_named(copy.external_name, [domain])
    if not named or not (local := settings.tenant_of(named[0])):
        return copy
    head, _, tail = copy.external_name.rpartition(f".{named[0]}.svc.")
    return msgspec.structs.replace(copy, external_name=f"{head}.{local}.svc.{tail}")


def _record(remote: Remote, offloaded: Iterable[dns.Member], layout: Layout) -> dns.Service:
    """Return a Service's DNS data. `offloaded` are its ready endpoints in the provider."""
    service, copy = remote
    if service.external_name:
        return dns.Service(external_name=service.external_name)
    named = [e for e in service.endpoints if e.ready and (service.headless or e.hostname)]
    members = [
        _member(endpoint, addresses)
        for endpoint in named
        if (addresses := layout.member_addresses(service, endpoint))
    ]
    # With a link, a member that has no address yet is about to get one.
    pending = bool(layout.available_replicas) and len(members) < len(named)
    own = (
        []
        if service.headless
        else cluster_ips(copy or layout.stand_ins.get(stand_in_name(service)))
    )
    if not own and not service.headless:
        return dns.Service((), _ports(service.ports), pending=True)
    return dns.Service(tuple(own), _ports(service.ports), (*offloaded, *members), pending=pending)


def _member(endpoint: Endpoint, addresses: list[str]) -> dns.Member:
    return dns.Member(endpoint.hostname, tuple(addresses), _ports(endpoint.ports))


def _ports(ports: list[Port]) -> tuple[dns.Port, ...]:
    return tuple(dns.Port(each.name, each.protocol, each.port) for each in ports)
