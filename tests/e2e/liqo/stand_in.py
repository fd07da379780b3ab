"""A node as Liqo makes it, whose kubelet endpoint leads to the provider's real kubelet."""

import asyncio
import base64
import ipaddress
import itertools
import ssl
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.lab import pod, unique, wait_for
from tests.lab.manifests import resource
from tests.lab.network import Host
from tests.lab.pki import Pair, new_key
from tests.lab.server import API_PORT
from tests.lab.supervisor import wire

LIQO = {"liqo.io/type": "virtual-node", "liqo.io/remote-cluster-id": "peer"}
BLOCK = 3
KUBELET_PORT = 10250
_numbers = itertools.count(2)


class Front:
    """Ends TLS on a host of its own, checks no caller, and goes on to `target` as an admin."""

    def __init__(self, lab, port, certify, cluster, target, heartbeat=lambda: None):
        self.lab, self.port = lab, port
        self.host = Host(unique("front"), BLOCK, next(_numbers))
        self.ip = self.host.ip()
        lab.network.add(self.host)
        pair = certify(self.ip)
        self._context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._context.load_cert_chain(pair.cert, pair.key)
        self._upstream = cluster.server_ca.client_context(cluster.admin)
        self._target, self._heartbeat = target, heartbeat
        self._listening, self._stopping = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()
        wait_for(self._listening.is_set)

    def stop(self):
        self._stopping.set()
        self._thread.join()

    def _run(self):
        with self.lab.inside(self.host.name):
            asyncio.run(self._serve())

    async def _serve(self):
        server = await asyncio.start_server(self._relay, self.ip, self.port, ssl=self._context)
        self._listening.set()
        while not await asyncio.to_thread(self._stopping.wait, 5):
            with suppress(AssertionError, OSError):
                await asyncio.to_thread(self._heartbeat)
        server.close()

    async def _relay(self, reader, writer):
        with suppress(OSError, asyncio.CancelledError):
            there = await asyncio.open_connection(*self._target, ssl=self._upstream)
            await wire.splice((reader, writer), there)
        writer.transport.abort()


@contextmanager
def api_proxy(lab):
    """The URL of a proxy like Rancher's, whose certificate is from `lab.stranger_ca`."""

    def certify(ip):
        return lab.stranger_ca.issue("proxy", hosts=[ip])

    front = Front(lab, API_PORT, certify, lab.consumer, (lab.consumer.servers[0].ip, API_PORT))
    try:
        yield f"https://{front.ip}:{API_PORT}"
    finally:
        front.stop()


class VirtualNode:
    """`with VirtualNode(lab) as node:` registers it. It opens no tunnel."""

    def __init__(self, lab, name=None, *, labels=LIQO, port=KUBELET_PORT):
        self.lab, self.consumer, self.provider = lab, lab.consumer, lab.provider
        self.name, self.port = name or unique("liqo"), port
        self._labels = labels
        self._pods = []

    def __enter__(self):
        self.endpoint = self._listen()
        status = {
            "addresses": [{"type": "InternalIP", "address": self.endpoint.ip}],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": self.port}},
            "conditions": [{"type": "Ready", "status": "True"}],
            "nodeInfo": {"kubeletVersion": "v1.34.3+k3s1"},
        }
        taint = {"key": "virtual-node.liqo.io/not-allowed", "effect": "NoExecute"}
        node = resource("v1", "Node", self.name, spec={"taints": [taint]}, status=status)
        node["metadata"]["labels"] = self._labels
        self.consumer.create(node)
        return self

    def __exit__(self, *error):
        self.endpoint.stop()
        self.consumer.delete("node", self.name)
        for name in self._pods:
            self.consumer.delete("pod", name, grace=0)
            self.provider.delete("pod", name)

    def move(self):
        """As when Liqo's pod restarts: the old address stops answering."""
        self.endpoint.stop()
        self.endpoint = self._listen()
        addresses = [{"type": "InternalIP", "address": self.endpoint.ip}]
        patch = {"status": {"addresses": addresses}}
        self.consumer.patch("node", self.name, patch, subresource="status")

    def run_pod(self):
        """A pod in `default` that logs its own name, bound here and run by the provider."""
        name = unique("pod")
        self._pods.append(name)
        self.provider.apply(pod(name, f"echo {name}"))
        self.consumer.apply(pod(name, nodeName=self.name, tolerations=[{"operator": "Exists"}]))
        self.provider.wait_ready("pod", name)
        self.consumer.patch("pod", name, {"status": {"phase": "Running"}}, subresource="status")
        return name

    def sessions(self):
        """How many tunnels each server has from this node."""
        return [server.sessions().count(self.name) for server in self.consumer.servers]

    def wait_until_served(self):
        wait_for(lambda: all(self.sessions()), f"a tunnel from {self.name} to every server")

    def _heartbeat(self):
        spec = {"renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}
        lease = resource("coordination.k8s.io/v1", "Lease", self.name, spec=spec)
        self.consumer.apply(lease, namespace="kube-node-lease")

    def _listen(self):
        kubelet = self.provider.node.ip, KUBELET_PORT
        return Front(self.lab, self.port, self._certify, self.provider, kubelet, self._heartbeat)

    def _certify(self, ip):
        """As Liqo does: for its IP alone, from the kubelet-serving signer."""
        name, kind = unique("serving"), "CertificateSigningRequest"
        pair = Pair.at(self.lab.folder / "liqo" / name)
        hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(ip))])
        request = (
            x509.CertificateSigningRequestBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN=system:node:{name},O=system:nodes"))
            .add_extension(hosts, critical=False)
            .sign(new_key(pair.key), hashes.SHA256())
        )
        spec = {
            "request": base64.b64encode(request.public_bytes(serialization.Encoding.PEM)).decode(),
            "signerName": "kubernetes.io/kubelet-serving",
            "usages": ["digital signature", "server auth"],
        }
        self.consumer.create(resource("certificates.k8s.io/v1", kind, name, spec=spec))
        approval = {"status": {"conditions": [{"type": "Approved", "status": "True"}]}}
        self.consumer.patch(kind, name, approval, subresource="approval")
        chain = wait_for(lambda: self.consumer.get(kind, name)["status"]["certificate"])
        pair.cert.write_bytes(base64.b64decode(chain))
        return pair
