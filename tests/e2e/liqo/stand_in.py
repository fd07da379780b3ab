"""A node that behaves as Liqo 1.2.0's does. Its pods' streams come from a real kubelet."""

import asyncio
import base64
import ipaddress
import itertools
import ssl
import threading
from contextlib import closing, contextmanager, suppress
from datetime import UTC, datetime

import h11
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization

from tests.lab import pod, unique, wait_for
from tests.lab.manifests import resource
from tests.lab.network import Host
from tests.lab.pki import Pair, new_key
from tests.lab.server import API_PORT
from tests.lab.supervisor import wire
from tunnel import sockets

LIQO = {"liqo.io/type": "virtual-node", "liqo.io/remote-cluster-id": "peer"}
BLOCK = 3
KUBELET_PORT = 10250
NO_MACHINE = ("bootID", "machineID", "systemUUID", "containerRuntimeVersion", "osImage")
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
        with suppress(OSError, EOFError, h11.RemoteProtocolError, asyncio.CancelledError):
            await self._answer(reader, writer)
        writer.transport.abort()

    async def _answer(self, reader, writer):
        await wire.splice((reader, writer), await self._connect())

    async def _connect(self):
        return await asyncio.open_connection(*self._target, ssl=self._upstream)


class LiqoKubelet(Front):
    """Gives Liqo's answers where they differ from a kubelet's. One request a connection."""

    async def _answer(self, reader, writer):
        request = await wire.Request(reader).read_head()
        if request.path == "/healthz":
            wire.answer(writer, 404, "404 page not found\n")
            await delivered(writer)
            return
        answers, there = await self._connect()
        with closing(there):
            if "upgrade" not in request.headers:
                request.raw = request.raw.replace(b"\r\n", b"\r\nConnection: close\r\n", 1)
            there.write(request.raw)
            head = await answers.readuntil(b"\r\n\r\n")
            if request.path.startswith("/containerLogs/") and head.split()[1] != b"200":
                cause = (await answers.read()).decode()
                wire.answer(writer, 500, f"error getting container logs?): {cause}")
                await delivered(writer)
                return
            writer.write(head)
            sending = asyncio.create_task(wire.copy(reader, there))
            while data := await answers.read(wire.CHUNK):
                writer.write(data)
                await writer.drain()
            sending.cancel()
            await delivered(writer)
            if "upgrade" in request.headers:  # The hook may not have read the last bytes yet.
                sockets.reset_on_close(writer.get_extra_info("socket"))


async def delivered(writer):
    """Wait until all that was written is in the other end's kernel."""
    sock, quiet = writer.get_extra_info("socket"), 0
    while quiet < 3 and not writer.is_closing():  # asyncio needs turns to refill the socket.
        waiting = writer.transport.get_write_buffer_size() or sockets.undelivered(sock)
        quiet = 0 if waiting else quiet + 1
        await asyncio.sleep(0.001 if waiting else 0)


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
            "nodeInfo": {"kubeletVersion": "v1.34.3+k3s1", **dict.fromkeys(NO_MACHINE, "")},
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
        with self.restarting():
            pass

    @contextmanager
    def restarting(self):
        """Liqo's pod restarts. In the block the Node is still Ready, with an IP that is dead."""
        self.endpoint.stop()
        yield
        self.endpoint = self._listen()
        addresses = [{"type": "InternalIP", "address": self.endpoint.ip}]
        patch = {"status": {"addresses": addresses}}
        self.consumer.patch("node", self.name, patch, subresource="status")

    def run_pod(self):
        """A pod in `default` that logs its own name, bound here and run by the provider."""
        name = self._bind({"phase": "Running"})
        self.provider.apply(pod(name, f"echo {name}"))
        self.provider.wait_ready("pod", name)
        return name

    def waiting_pod(self):
        """A pod whose copy never starts, as its image does not exist."""
        name = self._bind({"phase": "Pending"})
        self.provider.apply(pod(name, container={"image": "absent:lab"}))
        return name

    def refused_pod(self):
        """A pod from a namespace that is not offloaded."""
        return self._bind({"phase": "Pending", "reason": "OffloadingBackOff"})

    def _bind(self, status):
        name = unique("pod")
        self._pods.append(name)
        self.consumer.apply(pod(name, nodeName=self.name, tolerations=[{"operator": "Exists"}]))
        self.consumer.patch("pod", name, {"status": status}, subresource="status")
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
        return LiqoKubelet(
            self.lab, self.port, self._certify, self.provider, kubelet, self._heartbeat
        )

    def _certify(self, ip):
        """As Liqo does: for its IP alone, from the kubelet-serving signer."""
        name, kind = unique("serving"), "CertificateSigningRequest"
        pair = Pair.at(self.lab.folder / "liqo" / name)
        hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address(ip))])
        user = f"system:node:{self.name}"[:64]  # cryptography takes no longer name.
        request = (
            x509.CertificateSigningRequestBuilder()
            .subject_name(x509.Name.from_rfc4514_string(f"CN={user},O=system:nodes"))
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
