"""The routes that make a node deliver whole blocks of addresses to itself.

Each is tied to a TUN device, which carries no packet. The kernel removes that device when the
router ends in any way, and the routes with it.
"""

import fcntl
import ipaddress
import os
import socket
import struct
from collections.abc import Collection

from vk.router import netlink
from vk.router.protocol import MAX_ROUTES

WIDEST = 8  # A route with a shorter prefix is a default route, or half of one.

_SET_INTERFACE, _TUN = 0x400454CA, 0x1  # From linux/if_tun.h.
_INTERFACE_REQUEST = struct.Struct("16sH22x")
# From linux/rtnetlink.h.
_NEW, _DELETE, _GET = 24, 25, 26
_DESTINATION, _DEVICE, _SOURCE = 1, 4, 7
_ROUTE = struct.Struct("=BB2xBBBBI")  # Family, prefix length, table, origin, scope, type, flags.
_CACHED = 0x200  # What the kernel has learnt about the path to one host.
_LOCAL_TABLE, _STATIC, _HOST_SCOPE, _LOCAL = 255, 4, 254, 2


class Routes:
    """The node's own clients use `source` as their address. Every method raises OSError."""

    def __init__(self, source: str) -> None:
        self._source = socket.inet_aton(source)
        self._tun = os.open("/dev/net/tun", os.O_RDWR)
        made = fcntl.ioctl(self._tun, _SET_INTERFACE, _INTERFACE_REQUEST.pack(b"vk%d", _TUN))
        name = _INTERFACE_REQUEST.unpack(made)[0].rstrip(b"\0").decode()
        self._device = struct.pack("=I", socket.if_nametoindex(name))
        self._sock = netlink.connect(netlink.ROUTE)

    def read(self) -> tuple[set[str], set[str]]:
        """Return the networks that other routes lead to, and the blocks that the router's do.

        A network is widened to at least a /16.
        """
        others: set[str] = set()
        own = set()
        request = netlink.message(_GET, netlink.DUMP, _ROUTE.pack(socket.AF_INET, *[0] * 6), {})
        for body in netlink.dump(self._sock, request):
            _, length, *_, flags = _ROUTE.unpack_from(body)
            if length >= WIDEST and not flags & _CACHED:
                found = netlink.attributes(body, _ROUTE.size)
                network = ipaddress.IPv4Network((found[_DESTINATION], min(length, 16)), False)
                if found.get(_DEVICE) == self._device:
                    own.add(str(network))
                elif len(others) < MAX_ROUTES:
                    others.add(str(network))
        return others, own

    def add(self, blocks: Collection[str]) -> None:
        for block in blocks:
            self._change(_NEW, netlink.CREATE | netlink.EXCLUSIVE, block)

    def remove(self, blocks: Collection[str]) -> None:
        for block in blocks:
            self._change(_DELETE, 0, block)

    def close(self) -> None:
        os.close(self._tun)
        self._sock.close()

    def _change(self, kind: int, flags: int, block: str) -> None:
        head = _ROUTE.pack(socket.AF_INET, 16, _LOCAL_TABLE, _STATIC, _HOST_SCOPE, _LOCAL, 0)
        first = ipaddress.IPv4Network(block).network_address.packed
        route: netlink.Attributes = {
            _DESTINATION: first,
            _DEVICE: self._device,
            _SOURCE: self._source,
        }
        netlink.execute(self._sock, netlink.message(kind, flags, head, route))
