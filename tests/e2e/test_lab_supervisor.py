"""The stand-in supervisor is as strict as the real one. `make soak` repeats this for RKE2."""

import base64
import http.client
import json
from contextlib import closing

import pytest

from tests.lab import pod, unique, wait_for
from tests.lab.manifests import resource
from tests.lab.network import host_port

UPGRADE = {
    "Connection": "Upgrade",
    "Upgrade": "websocket",
    "Sec-WebSocket-Version": "13",
    "Sec-WebSocket-Key": base64.b64encode(bytes(16)).decode(),
}
NODE = ("system:node:visitor", ["system:nodes"])


@pytest.fixture(scope="module", params=["k3s", pytest.param("rke2", marks=pytest.mark.soak)])
def distro(request):
    return request.param


@pytest.fixture(scope="module")
def lab(distro, lab, new_lab):
    if lab.consumer.distro == distro:
        yield lab
    else:
        with new_lab(distro=distro) as other:
            yield other


@pytest.fixture
def server(consumer):
    return consumer.servers[0]


def connection(server, pair=None):
    context = server.cluster.server_ca.client_context(pair)
    port = server.supervisor_port
    return closing(http.client.HTTPSConnection(server.ip, port, context=context, timeout=60))


def ask(link, path, method="GET", **headers):
    link.request(method, path, headers=headers)
    response = link.getresponse()
    return response.status, b"" if method == "CONNECT" else response.read()


def status(server, path, pair=None, method="GET", **headers):
    with connection(server, pair) as link:
        return ask(link, path, method, **headers)[0]


def try_tunnel(server, pair=None, **headers):
    return status(server, f"/v1-{server.cluster.distro}/connect", pair, **UPGRADE | headers)


def password(text):
    return {"Authorization": "Basic " + base64.b64encode(f"node:{text}".encode()).decode()}


def test_a_node_with_no_tunnel_gets_the_502_even_though_its_port_answers(
    consumer, server, namespace
):
    # The address is a live kubelet's, so only a supervisor with no fallback fails.
    name, ip = unique("virtual"), consumer.lab.provider.node.ip
    node = resource("v1", "Node", name, spec={"unschedulable": True})
    node["status"] = {
        "addresses": [{"type": "InternalIP", "address": ip}],
        "daemonEndpoints": {"kubeletEndpoint": {"Port": 10250}},
    }
    consumer.create(node)
    try:
        consumer.apply(pod("stranded", nodeName=name), namespace=namespace)
        expected = (
            f"proxy error from 127.0.0.1:{server.supervisor_port} while dialing "
            f"{host_port(ip, 10250)}, code 502: 502 Bad Gateway"
        )
        wait_for(
            lambda: expected in consumer.try_kubectl("-n", namespace, "logs", "stranded").stderr
        )
        assert f"failed to find Session for client {name}" in server.supervisor_log()
    finally:
        consumer.delete("pod", "stranded", namespace, grace=0)
        consumer.delete("node", name)


def test_a_node_certificate_opens_a_session_in_its_name(consumer, server):
    name = unique("visitor")
    pair = consumer.client_ca.issue(f"system:node:{name}", ["system:nodes"])
    with connection(server, pair) as link:
        assert ask(link, f"/v1-{consumer.distro}/connect", **UPGRADE)[0] == 101
        wait_for(lambda: name in server.sessions())
    wait_for(lambda: name not in server.sessions())


def test_other_good_credentials_open_no_session(consumer, server):
    assert try_tunnel(server) == 403
    assert try_tunnel(server, consumer.admin) == 403
    assert try_tunnel(server, **password(consumer.join_password)) == 403
    assert try_tunnel(server, consumer.client_ca.issue(NODE[0], ["other"])) == 403
    assert try_tunnel(server, consumer.client_ca.issue("visitor", NODE[1])) == 401
    impersonation = {"Impersonate-User": NODE[0], "Impersonate-Group": NODE[1][0]}
    assert try_tunnel(server, consumer.admin, **impersonation) == 403
    refusal = {"k3s": 403, "rke2": 401}[consumer.distro]
    assert try_tunnel(server, Authorization=f"Bearer {consumer.token('default')}") == refusal


def test_bad_credentials_get_401(lab, consumer, server):
    for authority in (consumer.server_ca, lab.provider.client_ca, lab.stranger_ca):
        assert try_tunnel(server, authority.issue(*NODE)) == 401
    assert try_tunnel(server, consumer.client_ca.issue(*NODE, seconds=-60)) == 401
    assert try_tunnel(server, **password("wrong")) == 401
    assert try_tunnel(server, Authorization="Bearer wrong") == 401


def test_only_masters_may_connect_onwards(consumer, server):
    kubelet = host_port(consumer.node.ip, 10250)
    assert status(server, kubelet, consumer.admin, "CONNECT") == 200
    assert status(server, kubelet, consumer.client_ca.issue(*NODE), "CONNECT") == 403
    assert status(server, kubelet, None, "CONNECT") == 403
    assert status(server, "no-such-node:10250", consumer.admin, "CONNECT") == 502


def test_agents_routes_need_an_agent_and_public_ones_nobody(consumer, server):
    path = f"/v1-{consumer.distro}/apiservers"
    with connection(server) as link:
        assert ask(link, "/ping") == (200, b"pong")
        assert ask(link, "/cacerts") == (200, consumer.server_ca.cert.read_bytes())
        assert ask(link, path)[0] == 403
        _, body = ask(link, path, **password(consumer.join_password))
    assert json.loads(body) == [host_port(each.ip, 6443) for each in consumer.servers]


def test_only_k3s_serves_the_api_on_the_supervisors_port(lab, consumer, server):
    k3s, path = consumer.distro == "k3s", "/api/v1/namespaces"
    assert server.supervisor_port == (6443 if k3s else 9345)
    with connection(server, consumer.admin) as link:
        assert ask(link, path)[0] == (200 if k3s else 404)
        assert ask(link, "/ping") == (200, b"pong")
    assert status(server, path, consumer.client_ca.issue("nobody")) == (403 if k3s else 404)
    forged = lab.stranger_ca.issue("admin", ["system:masters"])
    assert status(server, path, forged) == (401 if k3s else 404)
    assert status(server, path) == (401 if k3s else 404)
