"""What stands before an API server in people's kubeconfigs. Each runs on the workstation."""

import http.client
import http.server
import socket
import socketserver
import ssl
import threading
from contextlib import closing, contextmanager, suppress

from tests.lab.server import API_PORT

RANCHER_PATH = "/k8s/clusters/c-1"
RANCHER_TOKEN = "ranchers-own"


@contextmanager
def loopback(lab, ip):
    """A loopback address for the API at `ip`, as on the machine where k3s wrote its file."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self):
            _splice(self.request, ip)

    with _serving(lab, "127.0.0.1", Relay) as address:
        yield f"https://{address}"


@contextmanager
def http_proxy(lab, ip):
    """A proxy that takes every name for the API at `ip`."""

    class Proxy(http.server.BaseHTTPRequestHandler):
        def do_CONNECT(self):
            self.send_response(200)
            self.end_headers()
            _splice(self.connection, ip)

    with _serving(lab, lab.workstation_ip, Proxy) as address:
        yield f"http://{address}"


@contextmanager
def rancher(lab, cluster):
    """Ends TLS under the stranger's CA, takes only its own token, and serves under a path."""
    upstream = cluster.server_ca.client_context(cluster.admin)

    class Proxy(http.server.BaseHTTPRequestHandler):
        def relay(self):
            ours = self.headers["Authorization"] == f"Bearer {RANCHER_TOKEN}"
            if not ours or not self.path.startswith(RANCHER_PATH):
                return self.send_error(401)
            body = self.rfile.read(int(self.headers["Content-Length"] or 0))
            headers = {k: self.headers[k] for k in ("Accept", "Content-Type") if k in self.headers}
            api = http.client.HTTPSConnection(cluster.servers[0].ip, API_PORT, context=upstream)
            with closing(api):
                api.request(self.command, self.path.removeprefix(RANCHER_PATH), body, headers)
                answer = api.getresponse()
                self.send_response(answer.status)
                self.send_header("Content-Type", answer.headers["Content-Type"])
                self.end_headers()
                return self.wfile.write(answer.read())

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

        def log_message(self, *_):
            pass

    pair = lab.stranger_ca.issue("rancher", hosts=[lab.workstation_ip])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pair.cert, pair.key)
    with _serving(lab, lab.workstation_ip, Proxy, context) as address:
        yield f"https://{address}{RANCHER_PATH}"


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128


@contextmanager
def _serving(lab, ip, handler, context=None):
    with lab.inside():
        server = _Server((ip, 0), handler)
        if context:
            server.socket = context.wrap_socket(server.socket, True, do_handshake_on_connect=False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        try:
            yield f"{ip}:{server.server_address[1]}"
        finally:
            server.shutdown()


def _splice(client, ip):
    def copy(source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    with socket.create_connection((ip, API_PORT)) as upstream:
        threading.Thread(target=copy, args=(client, upstream), daemon=True).start()
        copy(upstream, client)
