"""The lab's options and fault controls do what other tests count on."""

import base64
import socket
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes

from tests.lab import ApiError, pod, unique, wait_for
from tests.lab.manifests import resource
from tests.lab.pki import PEM, new_key

SOAK = pytest.mark.soak
DROPPED_SECONDS = 0.3


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"distro": "rke2"}, id="rke2"),
        pytest.param({"distro": "k3s"}, id="k3s", marks=SOAK),
        pytest.param({"distro": "k3s", "ipv6": True}, id="k3s-ipv6", marks=SOAK),
        pytest.param({"distro": "rke2", "ipv6": True}, id="rke2-ipv6", marks=SOAK),
    ],
)
def lab(request, new_lab):
    options = {"certificate_seconds": 600, "provider_pod_security": "baseline", "audit": True}
    with new_lab(servers=2, **options, **request.param) as lab:
        yield lab


def connects(ip, port):
    socket.create_connection((ip, port), timeout=30).close()
    return True


def is_dropped(ip, port):
    try:
        socket.create_connection((ip, port), timeout=DROPPED_SECONDS).close()
    except TimeoutError:
        return True
    return False


def advertised(cluster):
    endpoints = cluster.get("endpointslice", "kubernetes")["endpoints"]
    return {endpoint["addresses"][0] for endpoint in endpoints}


@pytest.mark.soak
def test_every_server_is_advertised_and_has_a_context(lab, consumer):
    wait_for(lambda: advertised(consumer) == {server.ip for server in consumer.servers})
    for context in ("consumer-1", "consumer-2", "consumer-vip"):
        assert lab.run("kubectl", "--context", context, "get", "--raw", "/readyz").stdout == "ok"


@pytest.mark.soak
def test_certificates_last_no_longer_than_asked(consumer, tmp_path):
    subject = x509.Name.from_rfc4514_string("CN=system:node:brief,O=system:nodes")
    builder = x509.CertificateSigningRequestBuilder(subject)
    request = builder.sign(new_key(tmp_path / "key"), hashes.SHA256()).public_bytes(PEM)
    spec = {
        "request": base64.b64encode(request).decode(),
        "signerName": "kubernetes.io/kube-apiserver-client-kubelet",
        "usages": ["digital signature", "client auth"],
    }
    consumer.create(resource("certificates.k8s.io/v1", "CertificateSigningRequest", "c", spec=spec))
    issued = wait_for(lambda: consumer.get("csr", "c")["status"]["certificate"])
    certificate = x509.load_pem_x509_certificate(base64.b64decode(issued))
    certificate.verify_directly_issued_by(consumer.client_ca.certificate())
    assert certificate.not_valid_after_utc <= datetime.now(UTC) + timedelta(seconds=600)


@pytest.mark.soak
def test_the_provider_enforces_its_default_pod_security_and_audits(provider):
    with pytest.raises(ApiError, match='violates PodSecurity "baseline'):
        provider.apply(pod("nosy", hostPID=True))
    wait_for(lambda: any("/pods/nosy" in each["requestURI"] for each in provider.audit_events()))


@pytest.mark.soak
def test_a_cut_silences_one_server_or_one_port_until_it_ends(lab, consumer):
    first, second = consumer.servers
    with lab.cut(lab.workstation, second):
        assert is_dropped(second.ip, 6443)
        assert connects(first.ip, 6443)
        assert second.request("GET", "/readyz") == "ok"
    with lab.cut(lab.workstation, second, port=1):
        assert is_dropped(second.ip, 1)
        assert connects(second.ip, 6443)


@pytest.mark.soak
def test_a_cut_holds_open_connections_without_closing_them(lab, provider):
    with socket.create_server((lab.workstation_ip, 0), family=family(lab)) as listener:
        with lab.inside(provider.node.name):
            sender = socket.create_connection(listener.getsockname()[:2], timeout=30)
        with sender, listener.accept()[0] as receiver:
            with lab.cut(lab.workstation, provider):
                sender.sendall(b"late")
                receiver.settimeout(DROPPED_SECONDS)
                with pytest.raises(TimeoutError):
                    receiver.recv(4)
                assert provider.get("node", provider.node.name)
            receiver.settimeout(60)
            assert receiver.recv(4) == b"late"


def family(lab):
    return socket.AF_INET6 if lab.options.ipv6 else socket.AF_INET


@pytest.mark.soak
def test_the_firewall_stops_connections_one_way_only(lab, consumer, provider):
    with lab.firewall(consumer, provider):
        with lab.inside(consumer.node.name):
            assert is_dropped(provider.servers[0].ip, 6443)
        with lab.inside(provider.node.name):
            assert connects(consumer.servers[0].ip, 6443)


@pytest.mark.soak
def test_a_frozen_server_accepts_connections_and_says_nothing(consumer):
    server = consumer.servers[1]
    context = consumer.server_ca.client_context()
    with server.frozen(), socket.create_connection((server.ip, 6443), timeout=30) as link:
        link.settimeout(DROPPED_SECONDS)
        with pytest.raises(TimeoutError):
            context.wrap_socket(link, server_hostname=server.ip)
    assert server.request("GET", "/readyz") == "ok"


@pytest.mark.soak
def test_containers_run_again_after_their_node_restarts(provider):
    provider.apply(pod("survivor"))
    provider.wait_ready("pod", "survivor")
    provider.node.restart()
    wait_for(
        lambda: provider.get("pod", "survivor")["status"]["containerStatuses"][0]["restartCount"]
    )
    assert wait_for(lambda: provider.kubectl("exec", "survivor", "--", "echo", "hi")) == "hi\n"


@SOAK
def test_the_cluster_and_its_vip_outlive_a_replaced_server(lab, consumer):
    old, kept = consumer.servers
    assert consumer.vip_holder == old
    new = consumer.replace_server(old)
    assert consumer.servers == [kept, new]
    assert new.ip != old.ip
    wait_for(lambda: advertised(consumer) == {kept.ip, new.ip})
    assert lab.run("kubectl", "--context=consumer-vip", "get", "--raw", "/readyz").stdout == "ok"
    name = unique("after")
    consumer.apply(pod(name, "echo hi"))
    consumer.wait_ready("pod", name)
    assert wait_for(lambda: new.kubectl("logs", name)) == "hi\n"


@SOAK
def test_a_killed_server_refuses_connections_until_it_is_started(consumer):
    server = consumer.servers[0]
    server.kill()
    with pytest.raises(ConnectionRefusedError):
        connects(server.ip, server.supervisor_port)
    server.start()
    assert server.kubectl("get", "--raw", "/readyz") == "ok"
