"""Keeps one namespace with very many endpoints from using up what all must share."""

from collections.abc import Sequence

from vk.gateway.directory import Service
from vk.kube.cache import Key

MAX_PORTS = 8000  # In each direction.


def cost(service: Service) -> int:
    """Its ports on the other side's gateway. Whatever needs none there still counts as one."""
    return max(1, sum(max(1, len(endpoint.carried)) for endpoint in service.endpoints))


def excess(services: Sequence[Service], limit: int = MAX_PORTS) -> set[Key]:
    """What to leave out for the rest to fit: the largest Services of the largest namespaces."""
    by_namespace: dict[str, list[tuple[int, str]]] = {}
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
