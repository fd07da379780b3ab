"""Who may call the kubelet API, and what they can reach."""

import http.client
import select
import socket
import ssl
import threading
from contextlib import closing, suppress

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.streams.calls import WEBSOCKET
from tests.lab import pod, unique, wait_for
from tests.lab.manifests import resource
from tests.lab.waiting import PATIENCE

RBAC = "rbac.authorization.k8s.io"


@pytest.fixture(scope="module")
def target(peering):
    """What follows /containerLogs/ or /exec/."""
    peering.run_pod("target", "echo private")
    wait_for(lambda: peering.kubectl("logs", "target"))
    return f"{peering.namespace}/target/main"


@pytest.fixture
def token(peering, consumer):
    """`token("get", "nodes/proxy")` is that of a new account with this one right."""

    def token(verb=None, what=None, node=peering.name):
        name, namespace = unique("caller"), peering.namespace
        consumer.apply(resource("v1", "ServiceAccount", name, namespace))
        if verb:
            rule = {"apiGroups": [""], "resources": [what], "verbs": [verb]}
            rules = [rule | {"resourceNames": [node]}]
            binding = {
                "roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": name},
                "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": namespace}],
            }
            consumer.apply(
                resource(f"{RBAC}/v1", "ClusterRole", name, rules=rules),
                resource(f"{RBAC}/v1", "ClusterRoleBinding", name, **binding),
            )
        return consumer.token(name, namespace)

    return token


@pytest.mark.parametrize("path", ["/containerLogs/{}", "/exec/{}", "/pods", "/healthz", "/nothing"])
def test_a_caller_with_no_credentials_gets_401(kubelet, target, path):
    assert kubelet().ask(path.format(target)).status == 401


def test_a_token_that_is_not_the_consumers_gets_401(kubelet, provider, target):
    for foreign in ("made-up", provider.token("default")):
        assert kubelet().ask(f"/containerLogs/{target}", token=foreign).status == 401


def test_a_certificate_that_the_client_ca_does_not_vouch_for_ends_the_connection(lab, kubelet):
    for pair in (
        lab.stranger_ca.issue("admin", ["system:masters"]),
        lab.consumer.server_ca.issue("admin", ["system:masters"]),
        lab.consumer.client_ca.issue("admin", ["system:masters"], seconds=-60),
    ):
        with pytest.raises((ssl.SSLError, ConnectionError)):
            kubelet(pair).ask("/healthz")


def test_a_known_caller_without_the_right_gets_403(kubelet, consumer, token, target):
    path = f"/containerLogs/{target}"
    answer = kubelet(consumer.client_ca.issue("nobody")).ask(path)
    assert (answer.status, answer.read()) == (
        403,
        b"Forbidden (user=nobody, verb=get, resource=nodes, subresource=proxy)",
    )
    for weak in (token(), token("get", "nodes/metrics"), token("get", "nodes/proxy", "another")):
        assert kubelet().ask(path, token=weak).status == 403


def test_reading_a_node_gives_logs_but_a_stream_needs_create_even_on_get(kubelet, token, target):
    reader, creator = token("get", "nodes/proxy"), token("create", "nodes/proxy")
    wait_for(lambda: kubelet().ask(f"/containerLogs/{target}", token=reader).read() == b"private\n")
    for path in (
        f"/exec/{target}?command=true&output=1",
        f"/attach/{target}?output=1",
        f"/portForward/{target.removesuffix('/main')}?port=80",
    ):
        assert kubelet().ask(path, token=reader, **WEBSOCKET).status == 403
        wait_for(lambda path=path: kubelet().ask(path, token=creator, **WEBSOCKET).status == 101)


@pytest.mark.parametrize(
    ("path", "right", "body"),
    [("/healthz", "nodes/healthz", b"ok"), ("/containerLogs/{}", "nodes/proxy", b"private\n")],
)
def test_each_request_on_a_connection_is_checked_anew(kubelet, token, target, path, right, body):
    allowed, path = token("get", right), path.format(target)
    wait_for(lambda: kubelet().ask(path, token=allowed).status == 200)
    connection = kubelet()
    kept = connection.sock
    assert [connection.ask(path, token=allowed).read() for _ in range(2)] == [body] * 2
    assert connection.sock is kept
    assert connection.ask(path).status == 401


@pytest.mark.parametrize(
    ("path", "family"),
    [
        ("/metrics", "kubelet_running_pods"),
        ("/metrics/cadvisor", "container_cpu_usage_seconds"),
        ("/metrics/probes", "prober_probe"),
        ("/metrics/resource", "node_cpu_usage_seconds"),
    ],
)
def test_prometheus_scrapes_with_the_right_to_metrics_and_no_other(
    kubelet, token, target, path, family
):
    scraper = token("get", "nodes/metrics")
    assert kubelet().ask(path).status == 401
    assert kubelet().ask(path, token=token("get", "nodes/stats")).status == 403
    wait_for(lambda: kubelet().ask(path, token=scraper).status == 200)
    page = kubelet().ask(path, token=scraper)
    assert page.headers["Content-Type"].startswith("text/plain; version=0.0.4")
    assert family in {each.name for each in text_string_to_metric_families(page.read().decode())}


def through_tunnel(server, admin, destination):
    """A local address whose first connection goes to `destination` as an API server's would."""
    plain = socket.create_connection((server.ip, server.supervisor_port), PATIENCE)
    context = server.cluster.server_ca.client_context(admin)
    far = context.wrap_socket(plain, server_hostname=server.ip)
    far.sendall(f"CONNECT {destination} HTTP/1.1\r\nHost: {destination}\r\n\r\n".encode())
    assert far.recv(4096).startswith(b"HTTP/1.1 200")
    listener = socket.create_server(("127.0.0.1", 0))

    def relay():
        with listener, far, listener.accept()[0] as near, suppress(OSError):
            while True:
                source = select.select([near, far], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                (far if source is near else near).sendall(data)

    threading.Thread(target=relay, daemon=True).start()
    return listener.getsockname()


def test_callers_are_checked_through_the_tunnel_too(peering, consumer, kubelet, admin, target):
    server = consumer.servers[0]
    if not server.supervisor_port:
        pytest.skip("plain Kubernetes has no tunnel")

    def logs(pair):
        address = through_tunnel(server, admin, f"{peering.name}:{peering.port}")
        return kubelet(pair, address).ask(f"/containerLogs/{target}")

    assert logs(None).status == 401
    assert logs(consumer.client_ca.issue("nobody")).status == 403
    assert logs(admin).read() == b"private\n"


def test_the_tunnel_reaches_no_other_port_and_outlives_the_attempt(peering, consumer, admin):
    server = consumer.servers[0]
    if not server.supervisor_port:
        pytest.skip("plain Kubernetes has no tunnel")
    address = through_tunnel(server, admin, f"{peering.name}:{peering.metrics_port}")
    with pytest.raises(ConnectionError), closing(http.client.HTTPConnection(*address)) as plain:
        plain.request("GET", "/livez")
        plain.getresponse()
    assert "is down" not in peering.log()


def test_only_this_nodes_pods_can_be_reached(peering, consumer, provider, kubelet, admin, target):
    local, remote = peering.namespace, peering.remote_namespace
    consumer.apply(pod("neighbour", "echo private", namespace=local))
    for name in ("neighbour", "theirs"):
        provider.apply(pod(name, "echo private", namespace=remote))
        provider.wait_ready("pod", name, remote)
    for path in (
        f"{local}/neighbour/main",
        f"{local}/theirs/main",
        f"{remote}/theirs/main",
        f"{remote}/target/main",
        f"{local}/target/../theirs/main",
        f"{local}/target%2F..%2Ftheirs/main",
        f"{local}/..%2F..%2F{remote}%2Fpods%2Ftheirs/main",
    ):
        assert kubelet(admin).ask(f"/containerLogs/{path}").status == 404, path
        exec_path = f"/exec/{path}?command=true&output=1"
        assert kubelet(admin).ask(exec_path, **WEBSOCKET).status == 404, path


def test_a_request_behind_a_logs_request_never_reaches_the_provider(
    peering, provider, kubelet, admin, target
):
    path = provider.path("pod", "target", peering.remote_namespace)
    with kubelet(admin).sock as sock:
        sock.sendall(
            f"GET /containerLogs/{target} HTTP/1.1\r\nHost: x\r\n\r\n"
            f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode()
        )
        answer = sock.makefile("rb").read()
    log, refusal = answer.split(b"HTTP/1.1 ")[1:]
    assert b"private" in log and refusal.endswith(b"a virtual node does not serve this path")


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"hello\r\n\r\n", 400),
        (b"GET https://elsewhere/ HTTP/1.1\r\nHost: x\r\n\r\n", 400),
        (b"GET /healthz HTTP/1.0\r\n\r\n", 505),
        (b"POST /pods HTTP/1.1\r\nHost: x\r\nContent-Length: 1\r\n\r\nx", 413),
        (b"GET /healthz HTTP/1.1\r\nHost: " + b"x" * 40_000, 431),
        (b"GET /healthz HTTP/1.1\r\nHost: " + b"x" * 40_000 + b"\r\n\r\n", 431),
    ],
    ids=range(6),
)
def test_a_bad_request_is_refused_at_once(kubelet, request_bytes, status):
    with kubelet().sock as sock:
        sock.sendall(request_bytes)
        assert sock.recv(12) == b"HTTP/1.1 %d" % status


def test_a_command_line_as_long_as_linux_allows_gets_through(peering, target):
    word = "é" * 60_000
    assert (
        peering.kubectl("exec", "target", "--", "sh", "-c", 'echo "$0" | wc -c', word) == "120001\n"
    )
