"""Keeps one namespace with very many endpoints from using up what all must share."""

import dataclasses
from collections.abc import Callable, Sequence

from vk.gateway.directory import Directory, Service, measure
from vk.gateway.slices import Remote
from vk.kube.cache import Key

MAX_PORTS = 8000  # In each direction.
MAX_ADDRESSES = 1000  # ClusterIPs that a gateway takes from its cluster's range.
FILL = 0.9  # How full a directory should be after it has been cut down.


def ports(service: Service) -> int:
    """Its ports on the other side's gateway. Whatever needs none there still counts as one."""
    return max(1, sum(max(1, len(endpoint.carried)) for endpoint in service.endpoints))


def members(service: Service) -> int:
    """How many of its endpoints need an address of their own in the other cluster."""
    return sum(not each.routed for each in service.endpoints) if service.headless else 0


def excess(
    services: Sequence[Service], limit: float, cost: Callable[[Service], float] = ports
) -> set[Key]:
    """What to leave out for the rest to fit: the largest Services of the largest namespaces."""
    by_namespace: dict[str, list[tuple[float, str]]] = {}
    for service in services:
        by_namespace.setdefault(service.namespace, []).append((cost(service), service.name))
    totals = {name: sum(size for size, _ in sizes) for name, sizes in by_namespace.items()}
    for sizes in by_namespace.values():
        sizes.sort()
    left_out = set()
    while sum(totals.values()) > limit:
        namespace = max(sorted(totals), key=totals.__getitem__)
        size, name = by_namespace[namespace].pop()
        totals[namespace] -= size
        left_out.add((namespace, name))
    return left_out


def too_many(services: Sequence[Service]) -> set[Key]:
    """What to leave out for the ports and the addresses of the rest to fit."""
    left_out = excess(services, MAX_PORTS)
    return left_out | excess([s for s in services if s.key not in left_out], MAX_ADDRESSES, members)


def within_addresses(remotes: Sequence[Remote]) -> list[Remote]:
    """A gateway keeps to its limit itself, whatever the other side sends."""
    alone = {each.service.key for each in remotes if not each.local and not each.service.headless}
    left_out = excess(
        [each.service for each in remotes], MAX_ADDRESSES, lambda s: members(s) + (s.key in alone)
    )
    return [each for each in remotes if each.service.key not in left_out]


def pack_what_fits(directory: Directory) -> tuple[str, set[Key]]:
    """The packed directory, and the Services that it had no room for."""
    packed, size = measure(directory)
    if size <= 1:
        return packed, set()
    sizes = {each.key: measure(each)[1] for each in directory.services}
    # Services compress better together than alone, so their sizes count only as shares.
    limit = FILL * sum(sizes.values()) / size
    left_out = excess(directory.services, limit, lambda service: sizes[service.key])
    kept = [each for each in directory.services if each.key not in left_out]
    packed, more = pack_what_fits(dataclasses.replace(directory, services=kept))
    return packed, left_out | more
