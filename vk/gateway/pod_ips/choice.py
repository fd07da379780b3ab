"""Chooses where a cluster sees the other's blocks of pod addresses. Pure functions."""

import ipaddress
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from vk.copies.marks import digest
from vk.peering.ranges import MAX_BLOCKS, SPARE_BLOCKS, Block, is_private
from vk.router.rules import overlap

WIDEST_SERVICE_RANGE = 12  # As kubeadm's default, and the widest that most API servers take.


def service_range(blocks: Sequence[str]) -> list[str]:
    """Return the networks from which ClusterIPs in these blocks may have come.

    Only newer clusters publish that range. ClusterIPs are picked at random, so a few show its size.
    """
    networks = list(map(ipaddress.IPv4Network, blocks))
    for length in range(16, WIDEST_SERVICE_RANGE - 1, -1):
        if len(around := {each.supernet(new_prefix=length) for each in networks}) <= 1:
            return list(map(str, around))
    return list(blocks)


def choose(
    wanted: Iterable[str], before: Sequence[Block], taken: Mapping[str, str], seed: str
) -> list[Block]:
    """Return the blocks to store: those from `before`, and the `wanted` ones of the other cluster.

    `taken` has this cluster's own networks, each with words such as "its pods are in". A block
    keeps its place until that clashes. It never returns from its spare one, as its pods' IPs would
    change again. Peerings with different seeds seldom try the same spare block.
    """
    earlier, wanted = {each.real: each for each in before}, list(wanted)
    reals = list(dict.fromkeys([*earlier, *wanted]))
    # Past the limit, the blocks that no pod is in give way first, and then the newest.
    kept = set(sorted(reals, key=lambda real: real not in wanted)[:MAX_BLOCKS])
    used = {*taken, *(each.spare for each in before)}
    start = int(digest(seed)[:8], 16) % len(SPARE_BLOCKS)
    free = (each for each in SPARE_BLOCKS[start:] + SPARE_BLOCKS[:start] if each not in used)
    chosen = []
    for real in filter(kept.__contains__, reals):
        block = earlier.get(real)
        if not block or block.spare in taken:
            if not (spare := next(free, None)):
                continue
            block = Block(real, spare, block.refusal if block else "")
        chosen.append(replace(block, refusal=block.refusal or _refusal(real, taken)))
    return chosen


def _refusal(block: str, taken: Mapping[str, str]) -> str:
    """Return why a cluster cannot see this block as it is, or "" if it can."""
    if clash := overlap(block, taken):
        return f"{taken[clash]} {clash}"
    return "" if is_private(block) else "it is no private range"
