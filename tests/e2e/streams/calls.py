"""Calling a peering's own ports, and flooding a stream."""

import http.client
import socket
import ssl
import time
from contextlib import suppress

from tests.lab.waiting import PATIENCE

STALL_SECONDS = 3
WEBSOCKET = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": "AAAAAAAAAAAAAAAAAAAAAA==",
    "Sec-WebSocket-Protocol": "v4.channel.k8s.io",
}


class Kubelet(http.client.HTTPSConnection):
    """A caller of a peering's kubelet API, who checks its certificate as an API server would."""

    def __init__(self, peering, pair, address):
        context = peering.consumer.server_ca.client_context(pair)
        super().__init__(peering.name, peering.port, timeout=PATIENCE, context=context)
        plain = socket.create_connection(address, PATIENCE)
        self.sock = context.wrap_socket(plain, server_hostname=peering.name)

    def ask(self, path, method="GET", token=None, **headers):
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        self.request(method, path, headers=headers)
        return self.getresponse()


def flood(socks, piece, limit):
    """Send `piece` over and over on each socket, until it has stalled or taken `limit` bytes."""
    sent, progress_at = dict.fromkeys(socks, 0), time.monotonic()
    for sock in socks:
        sock.setblocking(False)
    while time.monotonic() - progress_at < STALL_SECONDS and min(sent.values()) < limit:
        for sock, size in sent.items():
            with suppress(ssl.SSLError, BlockingIOError, ConnectionError):
                if size < limit:
                    sent[sock] += sock.send(piece[size % len(piece) :])
                    progress_at = time.monotonic()
        time.sleep(0.002)
    return list(sent.values())
