"""Where one cluster sees the other's pods under --pod-ips. Nothing here does I/O.

A cluster's pod addresses are taken in blocks of /16, and each block is seen in a block of the same
size. An address keeps its last two numbers, so only the blocks are stored, and no pod's address.
"""

import contextlib
import ipaddress
from collections.abc import Iterable
from typing import Annotated

import msgspec

from vk.kube.resources import Json

# Spare blocks come from here. It is reserved, so it holds no host that a cluster might dial.
POOL = "250.0.0.0/8"
SPARE_BLOCKS = [f"250.{number}.0.0/16" for number in range(255)]
TRIAL_BLOCK = "250.255.0.0/16"  # Never chosen. A router tries the kernel's features on it.
MAX_BLOCKS = 8  # Of one cluster: half a million addresses.
KEY = "ranges.json"  # In the ConfigMap.

_PRIVATE = ("10.0.0.0/8", "100.64.0.0/10", "172.16.0.0/12", "192.168.0.0/16")
_NUMBER = "(25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
Cidr = Annotated[str, msgspec.Meta(pattern=rf"^{_NUMBER}\.{_NUMBER}\.0\.0/16\Z")]
Cidrs = Annotated[list[Cidr], msgspec.Meta(max_length=MAX_BLOCKS)]


class Block(msgspec.Struct, frozen=True, omit_defaults=True):
    """A block of the other cluster's pod addresses."""

    real: Cidr  # What the pods have on their interfaces.
    spare: Cidr  # From POOL.
    refusal: str = ""  # Why this cluster cannot use `real`, as a clause. Empty if it can.

    @property
    def seen(self) -> str:
        """The block that this cluster's clients dial."""
        return self.spare if self.refusal else self.real


Blocks = Annotated[list[Block], msgspec.Meta(max_length=MAX_BLOCKS)]


def ranges_name(name: str) -> str:
    """Return the name of the ConfigMap in which a gateway stores its blocks."""
    return f"vk-{name}-ranges"


def read(config_map: Json | None) -> list[Block] | None:
    """Return the address blocks stored in a ConfigMap, or None if it is missing or damaged."""
    with contextlib.suppress(LookupError, ValueError):
        return msgspec.json.decode((config_map or {})["data"][KEY], type=Blocks)
    return None


def block_of(address: str) -> str:
    """Return the /16 that holds an IPv4 address, or "" for an IPv6 address or none."""
    return "" if ":" in address or not address else address.rsplit(".", 2)[0] + ".0.0/16"


def moved(address: str, block: str) -> str:
    """Return the address in `block` that ends in the same two numbers."""
    return ".".join([*block.split(".")[:2], *address.split(".")[2:]])


def seen_address(blocks: Iterable[Block], real: str) -> str | None:
    """Return where this cluster sees a pod of the other, or None if no block has its address."""
    block = block_of(real)
    return next((moved(real, each.seen) for each in blocks if each.real == block), None)


def real_address(blocks: Iterable[Block], seen: str) -> str | None:
    """Return the pod's own address for one that this cluster sees, or None if no block has it."""
    block = block_of(seen)
    return next((moved(seen, each.real) for each in blocks if each.seen == block), None)


def is_spare(block: str) -> bool:
    return block in SPARE_BLOCKS


def is_private(block: str) -> bool:
    """Whether the block may be seen as it is. The other cluster must not claim the internet's."""
    own = ipaddress.IPv4Network(block)
    return any(own.subnet_of(ipaddress.IPv4Network(each)) for each in _PRIVATE)


def describe(block: Block) -> str:
    """Say where a block's pods are seen, and why, as a clause."""
    if not block.refusal:
        return f"{block.real} as it is"
    return f"{block.real} as {block.spare}, because {block.refusal}"
