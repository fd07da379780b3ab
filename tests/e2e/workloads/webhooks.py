"""Admission webhooks, served from the lab's workstation."""

import base64
import json
import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.lab import unique, wait_for
from tests.lab.manifests import resource

PROBE = "probe"


@contextmanager
def webhook(lab, side, mutate, resources=(), operations=("CREATE",)):
    """In the block, `mutate(object)` gives a JSON patch, or a refusal's text, in a namespace."""
    probed = threading.Event()

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def log_message(self, *_):
            pass

        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["request"]
            answer = {"uid": asked["uid"], "allowed": True}
            if asked["name"] == PROBE:
                probed.set()
            elif isinstance(patch := mutate(asked["object"]), str):
                answer |= {"allowed": False, "status": {"message": patch}}
            elif patch:
                encoded = base64.b64encode(json.dumps(patch).encode()).decode()
                answer |= {"patchType": "JSONPatch", "patch": encoded}
            review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview"}
            body = json.dumps(review | {"response": answer}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    cluster, name = side.api, unique("hook")
    pair = cluster.server_ca.issue(name, hosts=[lab.workstation_ip])
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pair.cert, pair.key)
    server = ThreadingHTTPServer((lab.workstation_ip, 0), Handler)
    server.handle_error = lambda *_: None  # The API server hangs up on a slow answer.
    server.socket = tls.wrap_socket(server.socket, server_side=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    rule = {"apiGroups": [""], "apiVersions": ["v1"]}
    hook = {
        "name": "hook.example.com",
        "admissionReviewVersions": ["v1"],
        "sideEffects": "None",
        "timeoutSeconds": 30,
        "clientConfig": {
            "url": f"https://{lab.workstation_ip}:{server.server_port}/",
            "caBundle": base64.b64encode(cluster.server_ca.cert.read_bytes()).decode(),
        },
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": side.namespace}},
        "rules": [rule | {"operations": list(operations), "resources": ["pods", *resources]}],
    }
    kind = "MutatingWebhookConfiguration"
    cluster.create(resource("admissionregistration.k8s.io/v1", kind, name, webhooks=[hook]))
    try:
        path = cluster.path("pod", None, side.namespace) + "?dryRun=All"
        wait_for(lambda: cluster.request("POST", path, side.pod(PROBE)) and probed.is_set())
        yield
    finally:
        cluster.delete(kind, name)
        server.shutdown()
        server.server_close()
