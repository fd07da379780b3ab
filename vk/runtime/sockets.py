"""The relay's sockets and their options."""

import asyncio
import contextlib
import errno
import socket
import struct
from collections.abc import Callable, Iterator

Address = tuple[str, int]
# The base class of `socket.socket`, whose own methods only add a cost to each connection.
Socket = socket.SocketType

LOOPBACK = "127.0.0.1"

# A peer that vanished is noticed after 60 + 4 * 15 s. One that is only idle stays for ever.
KEEPALIVE = {"TCP_KEEPIDLE": 60, "TCP_KEEPINTVL": 15, "TCP_KEEPCNT": 4}
# The kernel's buffers count against the container too, and would grow to megabytes for each
# connection that stalls. Within a cluster, round trips are too short to need that.
KERNEL_BACKLOG = 64 << 10
RECEIVE_BUFFER = 128 << 10  # Linux doubles this.
ACCEPT_BACKLOG = 4096  # Linux's default limit. Some builds of Python have a SOMAXCONN of 128.
ACCEPT_RETRY = 0.1  # After running out of descriptors.
IP_PKTINFO = 8  # Linux's value, which Python has only from 3.12.
RESET_AFTER_ACCEPT = (errno.ECONNRESET, errno.EPIPE)  # The connection was made, then broken.
NOBODY_THERE = (errno.ECONNREFUSED, errno.EHOSTUNREACH, errno.ENETUNREACH)  # As ICMP reports.
_FAMILY_OF_DESCRIPTOR = -1
_RESET_ON_CLOSE, _FINISH_ON_CLOSE = struct.pack("ii", 1, 0), struct.pack("ii", 0, 0)
_TCP_OPTIONS: list[tuple[int, int, int | bytes]] = [
    # Reset on close, so that even a killed gateway cannot make half a reply look like a whole one.
    (socket.SOL_SOCKET, socket.SO_LINGER, _RESET_ON_CLOSE),
    (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1),
    (socket.SOL_SOCKET, socket.SO_RCVBUF, RECEIVE_BUFFER),
    *(
        (socket.IPPROTO_TCP, getattr(socket, name), value)
        for name, value in (
            KEEPALIVE | {"TCP_NODELAY": 1, "TCP_NOTSENT_LOWAT": KERNEL_BACKLOG}
        ).items()
        if hasattr(socket, name)
    ),
]


def listen(protocol: str, port: int, host: str = "") -> socket.socket:
    """Listen on the IPv4 address `host`, or else on all addresses of both families.

    Raises OSError if the port cannot be bound.
    """
    kind = socket.SOCK_STREAM if protocol == "TCP" else socket.SOCK_DGRAM
    try:
        sock = socket.socket(
            socket.AF_INET if host else socket.AF_INET6, kind | socket.SOCK_NONBLOCK
        )
    except OSError as error:
        if error.errno != errno.EAFNOSUPPORT:
            raise
        sock = socket.socket(socket.AF_INET, kind | socket.SOCK_NONBLOCK)
    with contextlib.ExitStack() as unless_bound:
        unless_bound.enter_context(sock)
        if dual := sock.family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        if protocol == "TCP":
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            for option in _TCP_OPTIONS:  # Accepted sockets inherit them.
                sock.setsockopt(*option)
        elif dual:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
        else:
            sock.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, 1)
        sock.bind((host, port))
        if protocol == "TCP":
            sock.listen(ACCEPT_BACKLOG)
        unless_bound.pop_all()
    return sock


@contextlib.contextmanager
def accepting(
    listener: socket.socket, accepted: Callable[[socket.socket, str], None]
) -> Iterator[None]:
    """For the block, pass each new connection to `accepted`, with its client's address."""
    loop = asyncio.get_running_loop()

    def take_one() -> None:
        try:
            sock, address = listener.accept()
        except (BlockingIOError, ConnectionAbortedError):
            return
        except OSError:
            loop.remove_reader(listener)
            loop.call_later(ACCEPT_RETRY, watch)
            return
        sock.setblocking(False)
        accepted(sock, unmapped(address[0]))

    def watch() -> None:
        if listener.fileno() >= 0:
            loop.add_reader(listener, take_one)

    watch()
    try:
        yield
    finally:
        loop.remove_reader(listener)


def accept(listener: socket.socket) -> tuple[Socket, str]:
    """Return a new non-blocking connection, and its client's address. Raises OSError."""
    descriptor, address = listener._accept()  # type: ignore[attr-defined]
    sock = Socket(_FAMILY_OF_DESCRIPTOR, socket.SOCK_STREAM, 0, descriptor)
    sock.setblocking(False)
    return sock, unmapped(address[0])


def connect(kind: int, address: Address) -> Socket:
    """Start a non-blocking connect, and return the socket. Raises OSError if it fails at once."""
    family = socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    sock = Socket(family, kind | socket.SOCK_NONBLOCK)
    try:
        socket.inet_pton(family, address[0])  # A name would be looked up, and block the loop.
        if kind == socket.SOCK_STREAM:
            for option in _TCP_OPTIONS:
                sock.setsockopt(*option)
        if (code := sock.connect_ex(address)) not in (0, errno.EINPROGRESS):
            raise OSError(code, errno.errorcode[code])
    except (OSError, OverflowError, ValueError) as error:
        sock.close()
        raise OSError(str(error)) from None
    return sock


def finish_on_close(sock: Socket) -> None:
    """Let `close` deliver what the kernel still holds, where it would otherwise reset."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, _FINISH_ON_CLOSE)


def unmapped(host: str) -> str:
    """Turn an IPv4-mapped address, ::ffff:A.B.C.D, into A.B.C.D."""
    return host.removeprefix("::ffff:") if "." in host else host


def reply_from(ancillary: list[tuple[int, int, bytes]]) -> tuple[int, int, bytes]:
    """The option for `sendmsg` that replies from the address to which a datagram was sent."""
    level, kind, info = ancillary[0]
    # The interface is left out, since the route back may use another.
    if level == socket.IPPROTO_IPV6:
        return level, kind, info[:16] + bytes(4)
    return level, kind, bytes(4) + info[4:]
