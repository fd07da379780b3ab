"""An nftables table that belongs to this process, and the expressions that its rules are made of.

The kernel lets nobody else change such a table, and removes it when its socket closes. The numbers
are those of linux/netfilter/nf_tables.h. Each expression works on one register.
"""

import socket
import struct
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from vk.router import netlink
from vk.router.netlink import Attributes, Value

PREROUTING, OUTPUT, POSTROUTING = 0, 3, 4

Rule = list[Value]

_SUBSYSTEM, _BEGIN, _END = 10, 16, 17
_NEW_TABLE, _NEW_CHAIN, _NEW_RULE, _DELETE_RULES = 0, 3, 6, 8
_OWNED = 0x2
_VERDICT, _REGISTER, _SECOND_REGISTER = 0, 1, 2
_NETWORK_HEADER, _TRANSPORT_HEADER = 1, 2
_MARK, _PROTOCOL = 3, 16  # Keys of `meta`.
_CT_STATUS, _CT_DESTINATION = 2, 20
_CONFIRMED = 0x8
_SYN, _SYN_AND_ACK = b"\x02", b"\x12"
_UNREACHABLE = b"\x03"  # ICMP's type, and also its code for a closed port.


class Chain(NamedTuple):
    name: str
    kind: str  # "filter" or "nat".
    hook: int
    priority: int


class Table:
    """Every method raises OSError."""

    def __init__(self, name: str, chains: Iterable[Chain]) -> None:
        self._name = name
        self._sock = netlink.connect(netlink.NETFILTER)
        self._commit(
            _request(_NEW_TABLE, netlink.CREATE | netlink.EXCLUSIVE, {1: name, 2: _OWNED}),
            *(
                _request(_NEW_CHAIN, netlink.CREATE, {1: name, 3: c, 4: {1: hook, 2: at}, 7: kind})
                for c, kind, hook, at in chains
            ),
        )

    def set_rules(self, rules: Mapping[Chain, list[Rule]]) -> None:
        """Replace all the table's rules in one step."""
        flags = netlink.CREATE | netlink.APPEND
        self._commit(
            _request(_DELETE_RULES, 0, {1: self._name}),
            *(
                _request(_NEW_RULE, flags, {1: self._name, 2: chain.name, 4: rule})
                for chain, listed in rules.items()
                for rule in listed
            ),
        )

    def close(self) -> None:
        self._sock.close()

    def _commit(self, *requests: bytes) -> None:
        head = netlink.netfilter_head(socket.AF_UNSPEC, _SUBSYSTEM)
        begin, end = (netlink.message(kind, 0, head, {}) for kind in (_BEGIN, _END))
        netlink.execute(self._sock, b"".join((begin, *requests, end)))


def _request(kind: int, flags: int, attributes: Attributes) -> bytes:
    head = netlink.netfilter_head(socket.AF_INET)
    return netlink.message(_SUBSYSTEM << 8 | kind, flags, head, attributes)


def _expression(name: str, attributes: Attributes) -> Rule:
    return [{1: name, 2: attributes}]


def _load(header: int, offset: int, size: int) -> Rule:
    return _expression("payload", {1: _REGISTER, 2: header, 3: offset, 4: size})


def _meta(key: int) -> Rule:
    return _expression("meta", {1: _REGISTER, 2: key})


def _constant(value: bytes, register: int = _REGISTER) -> Rule:
    return _expression("immediate", {1: register, 2: {1: value}})


def _and_xor(mask: bytes, xor: bytes = b"") -> Rule:
    xor = xor.ljust(len(mask), b"\0")
    operands: Attributes = {3: len(mask), 4: {1: mask}, 5: {1: xor}}
    return _expression("bitwise", {1: _REGISTER, 2: _REGISTER} | operands)


def _equals(value: bytes) -> Rule:
    return _expression("cmp", {1: _REGISTER, 2: 0, 3: {1: value}})


def _native(number: int) -> bytes:
    return struct.pack("=I", number)


def _prefix(block: str) -> bytes:
    return socket.inet_aton(block.partition("/")[0])[:2]


def to_block(block: str) -> Rule:
    """Match a packet whose destination is in this /16."""
    return _load(_NETWORK_HEADER, 16, 2) + _equals(_prefix(block))


def was_to_block(block: str) -> Rule:
    """Match a packet whose destination was in this /16 before it was translated."""
    original = _expression("ct", {1: _REGISTER, 2: _CT_DESTINATION, 3: b"\0"})
    return original + _and_xor(b"\xff\xff\0\0") + _equals(_prefix(block) + b"\0\0")


def protocol(number: int) -> Rule:
    return _meta(_PROTOCOL) + _equals(bytes([number]))


def marked(mark: int, mask: int = 0xFFFFFFFF) -> Rule:
    return _meta(_MARK) + _and_xor(_native(mask)) + _equals(_native(mark))


def set_mark(mark: int) -> Rule:
    return _constant(_native(mark)) + _expression("meta", {2: _MARK, 3: _REGISTER})


def translate_to(block: str) -> Rule:
    """Give the connection the destination in this /16 that ends in the same two numbers."""
    moved = _load(_NETWORK_HEADER, 16, 4) + _and_xor(b"\0\0\xff\xff", _prefix(block))
    return moved + _expression("nat", {1: 1, 2: socket.AF_INET, 3: _REGISTER})


def queue(number: int) -> Rule:
    """Hold the packet for the reader of this queue, or let it pass if there is none.

    This is iptables' target, as some kernels lack nftables' own.
    """
    return _expression("target", {1: "NFQUEUE", 2: 3, 3: struct.pack("=HHH2x", number, 1, 1)})


def deliver_to(address: tuple[str, int]) -> Rule:
    """Give the packet, unchanged, to its connection's socket, or else to the one at `address`."""
    host, port = socket.inet_aton(address[0]), address[1].to_bytes(2)
    target = _constant(host) + _constant(port, _SECOND_REGISTER)
    proxy = _expression("tproxy", {1: socket.AF_INET, 2: _REGISTER, 3: _SECOND_REGISTER})
    return target + proxy + ACCEPT


ACCEPT = _expression("immediate", {1: _VERDICT, 2: {2: {1: 1}}})
DROP = _expression("immediate", {1: _VERDICT, 2: {2: {1: 0}}})
RESET = _expression("reject", {1: 1})
PORT_UNREACHABLE = _expression("reject", {1: 0, 2: _UNREACHABLE})
MASQUERADE = _expression("masq", {})
TCP, UDP = protocol(socket.IPPROTO_TCP), protocol(socket.IPPROTO_UDP)
SYN = TCP + _load(_TRANSPORT_HEADER, 13, 1) + _and_xor(_SYN_AND_ACK) + _equals(_SYN)
ICMP_ERROR = protocol(socket.IPPROTO_ICMP) + _load(_TRANSPORT_HEADER, 0, 1) + _equals(_UNREACHABLE)
FIRST_PACKET = (
    _expression("ct", {1: _REGISTER, 2: _CT_STATUS})
    + _and_xor(_native(_CONFIRMED))
    + _equals(_native(0))
)
