"""What the kernel knows about a socket's progress. Where it will not say, the answer is zero."""

import fcntl
import select
import socket
import struct
import sys
import termios
from contextlib import suppress

# Bytes queued here cannot be overtaken by a keystroke or a ping. Those in flight do not count.
UNSENT_LIMIT = 128 << 10
BYTES_ACKED = struct.Struct("120xQ")  # tcpi_bytes_acked in Linux's struct tcp_info.


def keep_queue_short(sock: socket.socket) -> None:
    with suppress(OSError, AttributeError):
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, UNSENT_LIMIT)


def cap_receive_buffer(sock: socket.socket, size: int) -> None:
    """Stop the kernel's tuning of a receive buffer that it has grown past `size`."""
    option = (socket.SOL_SOCKET, socket.SO_RCVBUF)
    with suppress(OSError):
        if sock.getsockopt(*option) > size:
            # Linux doubles the value. A low net.core.rmem_max would grant far less, for good.
            with socket.socket() as trial:
                trial.setsockopt(*option, size // 2)
                if trial.getsockopt(*option) >= size - 1:
                    sock.setsockopt(*option, size // 2)


def send_promptly(sock: socket.socket) -> None:
    if sock.family != socket.AF_UNIX:
        with suppress(OSError):
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def reset_on_close(sock: socket.socket) -> None:
    """Keep a TCP reader from taking a stream that was cut short for a whole one."""
    with suppress(OSError):
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def undelivered(sock: socket.socket) -> int:
    """How much of what was written has yet to reach the other end."""
    return _queue_size(sock, termios.TIOCOUTQ)


def queued(sock: socket.socket) -> int:
    """What the kernel holds for a socket, which counts towards a container's memory limit."""
    # In a socket pair, one end's unread bytes are the other's undelivered ones.
    unread = 0 if sock.family == socket.AF_UNIX else _queue_size(sock, termios.FIONREAD)
    return unread + undelivered(sock)


def has_hung_up(sock: socket.socket) -> bool:
    """Whether the other end has closed or reset, even with bytes still to be read."""
    poll = select.poll()
    poll.register(sock, getattr(select, "POLLRDHUP", 0))  # Only Linux has it.
    return bool(poll.poll(0))


def _queue_size(sock: socket.socket, request: int) -> int:
    with suppress(OSError, ValueError):
        return int.from_bytes(fcntl.ioctl(sock.fileno(), request, bytes(4)), sys.byteorder)
    return 0


def acknowledged(sock: socket.socket) -> int:
    """How many bytes the other end of a TCP connection has received."""
    with suppress(OSError, AttributeError, struct.error):
        info = sock.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, BYTES_ACKED.size)
        return int(BYTES_ACKED.unpack(info)[0])
    return 0
