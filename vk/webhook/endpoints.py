"""Corrects the endpoints that offloaded pods publish for themselves. Pure functions.

A pod knows only the address on its own interface. Where the consumer sees the provider's pods in a
spare block, that address would lead to one of the consumer's own pods, or nowhere.
"""

from collections.abc import Callable, Iterator

from vk.kube.resources import Json
from vk.peering.ranges import Block, seen_address


def corrections(
    obj: Json, node: str, is_offloaded: Callable[[str], bool], blocks: list[Block]
) -> list[Json]:
    """Return the patch that gives each offloaded pod of an Endpoints or EndpointSlice its pod IP.

    An entry counts if it names the virtual `node`, or a pod that `is_offloaded`.
    """
    patch = []
    for path, entry, address in _entries(obj):
        named = entry.get("targetRef") or {}
        is_pod = named.get("kind") == "Pod" and is_offloaded(named.get("name", ""))
        seen = seen_address(blocks, address)
        if (is_pod or entry.get("nodeName") == node) and seen not in (None, address):
            patch.append({"op": "replace", "path": path, "value": seen})
    return patch


def _entries(obj: Json) -> Iterator[tuple[str, Json, str]]:
    """Yield the JSON pointer of each address, with its entry and the address."""
    for i, entry in enumerate(obj.get("endpoints") or []):
        for j, address in enumerate(entry.get("addresses") or []):
            yield f"/endpoints/{i}/addresses/{j}", entry, address
    for i, subset in enumerate(obj.get("subsets") or []):
        for key in ("addresses", "notReadyAddresses"):
            for j, entry in enumerate(subset.get(key) or []):
                yield f"/subsets/{i}/{key}/{j}/ip", entry, entry.get("ip", "")
