"""What a router does with which addresses, and the nftables rules for that. Pure functions.

A *captured* block is delivered to the router, whoever sends to it. A *translated* block is looked
at only when a connection begins, and is given another destination only for the peering's own pods.
The consumer captures what it sees. The provider, which has other tenants, captures spare blocks.
"""

import ipaddress
from collections.abc import Collection
from typing import NamedTuple

from vk.peering.ranges import Block, is_private, is_spare
from vk.router import nftables as nft
from vk.router.nftables import OUTPUT, POSTROUTING, PREROUTING, Chain, Rule

# kube-proxy translates destinations at -100, and so do the plugins for host ports.
HOLD_EARLY = Chain("hold-early", "filter", PREROUTING, -105)
TRANSLATE = Chain("translate", "nat", PREROUTING, -120)
KEEP = Chain("keep", "nat", PREROUTING, -110)
KEEP_OWN = Chain("keep-own", "nat", OUTPUT, -110)
HOLD = Chain("hold", "filter", PREROUTING, -99)
TAKE = Chain("take", "filter", PREROUTING, -98)
HAIRPIN = Chain("hairpin", "nat", POSTROUTING, 90)
CHAINS = HOLD_EARLY, TRANSLATE, KEEP, KEEP_OWN, HOLD, TAKE, HAIRPIN

# This mark stays on a packet through other programs' rules, so it has none of their usual bits.
HAIRPIN_MARK, HAIRPIN_MASK = 0x2B, 0x3F


class Marks(NamedTuple):
    """How the router tells its rules what to do with a held packet."""

    allow: int
    refuse: int
    hairpin: int  # Allow, for a pod that dials itself.

    @classmethod
    def of_queue(cls, number: int) -> "Marks":
        """Return the marks of the router that has this queue, and so of no other on the node."""
        return cls(*(0x76000000 | number << 8 | each for each in (1, 2, 3)))


class Layout(NamedTuple):
    captured: dict[str, str]  # Each with the block that its clients dial.
    translated: dict[str, str]  # Each with the block that it is translated to.


def layout(
    blocks: Collection[Block], aliases: Collection[Block], routed: Collection[str], side: str
) -> Layout:
    """Return what to capture and to translate, without any block that would take a routed address.

    `routed` are the networks for which the node has other routes.
    """
    captured, translated = {}, {}
    for block in blocks:
        local = block.seen if side == "consumer" else block.spare
        if all(_may_take(each, routed) for each in (local, block.seen)):
            captured[local] = block.seen
            if local != block.seen:
                translated[block.seen] = local
    translated |= {each.spare: each.real for each in aliases if is_spare(each.spare)}
    return Layout(captured, translated)


def _may_take(block: str, routed: Collection[str]) -> bool:
    return (is_spare(block) or is_private(block)) and not overlap(block, routed)


def overlap(block: str, networks: Collection[str]) -> str | None:
    """Return one of the networks that has addresses in `block`, or None.

    A spare block gives way only to a network within it. A wider one is a rule for all reserved
    addresses, or leaves room for no spare block at all.
    """
    if block in networks:
        return block
    if is_spare(block):
        return None
    own = ipaddress.IPv4Network(block)
    return next((each for each in networks if own.overlaps(ipaddress.IPv4Network(each))), None)


def rules(
    wanted: Layout, queue: int, tcp: tuple[str, int], udp: tuple[str, int]
) -> dict[Chain, list[Rule]]:
    """Return each chain's rules. `tcp` and `udp` are the addresses of the router's sockets."""
    found: dict[Chain, list[Rule]] = {chain: [] for chain in CHAINS}
    allowed, refused, hairpin = map(nft.marked, Marks.of_queue(queue))
    hold, unmark = nft.queue(queue), nft.set_mark(0)
    found[TAKE] = [refused + nft.TCP + nft.RESET, refused + nft.PORT_UNREACHABLE]
    for block, target in wanted.translated.items():
        to, translate = nft.to_block(block), nft.translate_to(target)
        found[HOLD_EARLY].append(to + nft.FIRST_PACKET + hold)
        if target in wanted.captured:
            found[TRANSLATE].append(to + allowed + translate)
            continue
        found[TRANSLATE] += [
            to + allowed + unmark + translate,
            to + hairpin + nft.set_mark(HAIRPIN_MARK) + translate,
        ]
        is_hairpin = nft.marked(HAIRPIN_MARK, HAIRPIN_MASK) + nft.was_to_block(block)
        found[HAIRPIN].append(is_hairpin + nft.MASQUERADE)
    for block in wanted.captured:
        to = nft.to_block(block)
        # The node counts these addresses as its own, so its node ports and host ports would apply.
        for chain in (KEEP, KEEP_OWN):
            found[chain].append(to + nft.translate_to(block))
        found[HOLD] += [to + allowed + nft.ACCEPT, to + nft.SYN + hold]
        found[TAKE] += [
            to + nft.SYN + allowed + unmark + nft.deliver_to(tcp),
            to + nft.SYN + nft.DROP,  # The queue was full. The client will try again.
            # The kernel may yet change the source port, if the client has used the same one to
            # reach this pod by another address. So it must find the connection's socket itself.
            to + nft.TCP + nft.ACCEPT,
            to + nft.UDP + unmark + nft.deliver_to(udp),
            to + nft.ICMP_ERROR + nft.ACCEPT,
            to + nft.DROP,
        ]
    return found
