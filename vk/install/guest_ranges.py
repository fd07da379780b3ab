"""The provider's own addresses, which a guest's pods may not reach even where they are public."""

import contextlib
import ipaddress
from collections.abc import Iterable, Iterator
from ipaddress import IPv4Address, IPv4Network, IPv6Address, IPv6Network

from vk.errors import VkError
from vk.kube.resources import Json

Address = IPv4Address | IPv6Address
Network = IPv4Network | IPv6Network

MAX_RANGES = 500  # Each is repeated in every namespace's policy. Past this they are widened.
# By IP version, the range that a pod's or a Service's address stands for. For a public one it is
# a node's usual share, to spare the internet, and for a private one a cluster's usual range.
_AROUND_PUBLIC, _AROUND_PRIVATE = {4: 24, 6: 64}, {4: 16, 6: 48}


def parse_range(text: str, source: str) -> str:
    """Return an address or a CIDR range in its usual spelling. Raises VkError."""
    try:
        if "%" not in text:
            return str(ipaddress.ip_network(text))
    except ValueError:
        pass
    raise VkError(
        f"{text!r} in {source} is not an IP address or the start of a range. "
        "Write it like 192.0.2.7 or 10.1.0.0/16."
    )


def covers(ranges: Iterable[str], address: Address) -> bool:
    return any(address in each for each in _networks(ranges))


def of_provider(
    nodes: Iterable[Json], stated: Iterable[str], servers: Iterable[str], members: Iterable[str]
) -> list[str]:
    """Return ranges that cover the nodes, their pods' ranges, and all the other arguments.

    `stated` are ranges, `servers` the API servers' addresses, and `members` those of pods and
    Services. Each member stands for its neighbours too, as few clusters state their ranges.
    """
    texts = [*stated, *servers]
    for node in nodes:
        texts += node["spec"].get("podCIDRs") or []
        texts += [each["address"] for each in (node.get("status") or {}).get("addresses") or []]
    around = {
        each.supernet(
            new_prefix=(_AROUND_PUBLIC if each.is_global else _AROUND_PRIVATE)[each.version]
        )
        for each in _networks(members)
    }
    ranges = _collapsed([*_networks(texts), *around])
    while len(ranges) > MAX_RANGES:
        fewest = min(each.num_addresses for each in ranges)
        ranges = _collapsed([e.supernet() if e.num_addresses == fewest else e for e in ranges])
    return list(map(str, ranges))


def _networks(texts: Iterable[str]) -> Iterator[Network]:
    """Parse each address or range, and skip other texts, such as the names of a node."""
    for text in texts:
        with contextlib.suppress(ValueError):
            yield ipaddress.ip_network(text.partition("%")[0], strict=False)


def _collapsed(networks: list[Network]) -> list[Network]:
    """Merge ranges that overlap or adjoin."""
    return [
        *ipaddress.collapse_addresses(n for n in networks if isinstance(n, IPv4Network)),
        *ipaddress.collapse_addresses(n for n in networks if isinstance(n, IPv6Network)),
    ]
