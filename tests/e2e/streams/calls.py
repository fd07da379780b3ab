"""Calling a peering's own ports."""

import http.client
import socket

from tests.lab.waiting import PATIENCE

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
