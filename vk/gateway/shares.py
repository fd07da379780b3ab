"""Keeps one namespace with very many endpoints from using up the limits that all share."""

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

import msgspec

from vk.gateway.directory import Directory, Service, measure
from vk.gateway.endpoints import is_headless, pod_of
from vk.gateway.problems import TOO_LARGE, Problem
from vk.kube.cache import Key
from vk.kube.resources import Json
from vk.peering.network import API_SERVICE

MAX_PORTS = 8000  # In each direction.
MAX_ADDRESSES = 1000  # ClusterIPs that a gateway takes from its cluster's range.
DESCRIBED_PER_PORT = 10  # Ten ports that are only described cost as much time as one carried port.
FILL = 0.9  # How full a directory should be after it has been cut down.


def ports(service: Service) -> int:
    """Count the gateway ports that the Service needs in the other cluster.

    An endpoint or a Service that needs no port still counts as one.
    """
    return max(1, sum(max(1, len(endpoint.carried)) for endpoint in service.endpoints))


def members(service: Service) -> int:
    """Count the Service's endpoints that need a ClusterIP of their own in the other cluster."""
    return sum(not each.routed for each in service.endpoints) if service.headless else 0


def listed_cost(
    service: Json, slices: Iterable[Json], pods: Mapping[str, Json], *, routed: bool
) -> float:
    """Estimate `ports` for the endpoints in these slices, without building the endpoints."""
    by_family: defaultdict[str, float] = defaultdict(float)
    for each in slices:
        count = len(each.get("ports") or [])
        for listed in each.get("endpoints") or []:
            pod = pod_of(listed, pods) if is_headless(service) else None
            described = max(count, len(pod["ports"]) if pod else 0)
            direct = routed and (listed.get("targetRef") or {}).get("kind") == "Pod"
            by_family[each["addressType"]] += _cost(0 if direct else described, described)
    return max([_cost(0, len(service["spec"].get("ports") or [])), *by_family.values()])


def selected_cost(service: Json, pods: Iterable[Json]) -> float:
    """Estimate `ports` for the endpoints that these offloaded pods will become."""
    count, headless = len(service["spec"].get("ports") or []), is_headless(service)
    declared = (len(pod["ports"]) for pod in pods)
    return sum(_cost(max(count, each) if headless else count, each) for each in declared)


def _cost(carried: int, described: int) -> float:
    """Return a Service's cost in gateway ports, at least 1. Described ports count for less."""
    return max(1, carried, described / DESCRIBED_PER_PORT)


def largest(sizes: Mapping[Key, float], limit: float) -> set[Key]:
    """Return the Services to leave out so that the other sizes add up to at most `limit`.

    The largest Service of the largest namespace goes first.
    """
    shares: dict[str, list[tuple[float, Key]]] = {}
    for size, key in sorted((size, key) for key, size in sizes.items()):
        # Every pod needs the API, so it does not give way for the other Services of `default`.
        shares.setdefault("" if key == API_SERVICE else key[0], []).append((size, key))
    heap = sorted((-sum(size for size, _ in each), name) for name, each in shares.items())
    total, left_out = sum(sizes.values()), set()
    while heap and total > limit:
        negated, name = heapq.heappop(heap)
        size, key = shares[name].pop()
        total -= size
        left_out.add(key)
        if shares[name]:
            heapq.heappush(heap, (negated + size, name))
    return left_out


def excess(
    services: Iterable[Service], limit: float, cost: Callable[[Service], float] = ports
) -> set[Key]:
    """Return the Services to leave out so that the others cost at most `limit`."""
    return largest({service.key: cost(service) for service in services}, limit)


def too_large(service: Key) -> Problem:
    """Return the Problem of a Service that is left out because the gateways' limits are full."""
    message = (
        f"The gateways carry {MAX_PORTS} ports of endpoints, {MAX_ADDRESSES} members of headless "
        f"Services and exposed Services, and 1 MB of their descriptions. {'/'.join(service)} is "
        "among the largest, and is not carried between the clusters until there is room."
    )
    return Problem(service, TOO_LARGE, message)


def too_many(services: Sequence[Service], uncopied: Collection[Key] = ()) -> set[Key]:
    """Return the Services to leave out so that the others fit MAX_PORTS and MAX_ADDRESSES.

    `uncopied` names the Services that have no copy in the other cluster. The gateway makes a
    Service for each, which takes a ClusterIP.
    """

    def addresses(service: Service) -> int:
        """Count the Service's members, plus one if its ClusterIP needs a stand-in."""
        has_address = not service.headless and not service.external_name
        return members(service) + (has_address and service.key in uncopied)

    left_out = excess(services, MAX_PORTS)
    rest = (each for each in services if each.key not in left_out)
    return left_out | excess(rest, MAX_ADDRESSES, addresses)


def pack_what_fits(directory: Directory) -> tuple[str, set[Key]]:
    """Return the packed directory, and the Services that were left out to make it fit."""
    packed, size = measure(directory)
    if size <= 1 or not directory.services:
        return packed, set()
    sizes = {each.key: measure(each)[1] for each in directory.services}
    # Services compress better together than alone, so their sizes count only as shares.
    limit = FILL * sum(sizes.values()) / size
    left_out = excess(directory.services, limit, lambda service: sizes[service.key])
    kept = [each for each in directory.services if each.key not in left_out]
    packed, more = pack_what_fits(msgspec.structs.replace(directory, services=kept))
    return packed, left_out | more
