"""Socket options, against the kernel's own limits."""

import socket
import sys

import pytest

from tunnel import sockets

RECEIVE_BUFFER = (socket.SOL_SOCKET, socket.SO_RCVBUF)


class Grown(socket.socket):
    """As after the kernel's tuning, which is not bound by `net.core.rmem_max`."""

    def getsockopt(self, *_):
        return sys.maxsize


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's buffer is capped")
@pytest.mark.parametrize("granted", [True, False])
def test_a_receive_buffer_is_capped_only_if_the_kernel_grants_the_whole_cap(granted):
    with socket.socket() as trial, Grown() as sock:
        trial.setsockopt(*RECEIVE_BUFFER, 1 << 30)
        most = trial.getsockopt(*RECEIVE_BUFFER)
        before = socket.socket.getsockopt(sock, *RECEIVE_BUFFER)
        sockets.cap_receive_buffer(sock, most if granted else 2 * most)
        assert socket.socket.getsockopt(sock, *RECEIVE_BUFFER) == (most if granted else before)
