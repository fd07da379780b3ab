"""`vk liqo run`, with three servers and nodes made as Liqo makes them."""

import socket
from contextlib import ExitStack, suppress

import pytest

from tests.e2e.doctor.support import broken_at, healthy, status
from tests.e2e.liqo.stand_in import VirtualNode, api_proxy
from tests.e2e.liqo.support import Hook, assert_502, assert_streams_work
from tests.e2e.streams.calls import flood
from tests.lab import unique, wait_for
from tests.lab.pki import write_kubeconfig


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(distro="k3s", servers=3) as lab:
        yield lab


def written_by(node):
    return {entry["manager"] for entry in node["metadata"]["managedFields"]}


def dial(consumer, target):
    """A connection that has asked the first supervisor for `target`, as an API server does."""
    server = consumer.servers[0]
    raw = socket.create_connection((server.ip, server.supervisor_port), 30)
    context = consumer.server_ca.client_context(consumer.admin)
    supervisor = context.wrap_socket(raw, server_hostname=server.ip)
    supervisor.sendall(f"CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n\r\n".encode())
    return supervisor


def test_hook_mends_the_502_through_every_server_and_follows_a_new_address(lab, consumer):
    with VirtualNode(lab) as first, VirtualNode(lab, port=10350) as second:
        pods = first.run_pod(), second.run_pod()
        for server in consumer.servers:
            assert_502(server, pods[0])
        assert_502(consumer, pods[1])
        hop = broken_at(lab, first.name, "tunnel", saying="code 502")
        assert "vk liqo install" in hop["remedy"]

        with Hook(lab) as hook:
            assert first.sessions() == second.sessions() == [1, 1, 1]
            for server in consumer.servers:
                for pod in pods:
                    assert_streams_work(server, pod)
            with first.restarting():
                assert consumer.try_kubectl("logs", pods[0]).returncode == 1
                assert_streams_work(consumer, pods[1])
            for server in consumer.servers:
                assert_streams_work(server, pods[0])

            assert {hop["result"] for hop in healthy(lab, first.name).values()} == {"ok"}
            shown = status(lab, second.name)
            assert (shown["kind"], shown["problems"]) == ("liqo", [])
            assert [tunnel["connected"] for tunnel in shown["tunnels"]] == [True] * 3
            assert shown["pods"] == {"running": 1, "total": 1}
            assert "vk" not in written_by(consumer.get("node", first.name))

        assert hook.process.returncode == 0
        assert consumer.list("lease", labels="vk/hook") == []
        wait_for(lambda: first.sessions() == [0, 0, 0])
        assert_502(consumer, pods[0])


def test_later_node_is_served_and_leaves_nothing_when_it_goes(lab, consumer):
    # Too long for an X.509 common name, as a Liqo cluster ID may be.
    with Hook(lab) as hook:
        with VirtualNode(lab, unique("x" * 56)) as node:
            node.wait_until_served()
            assert_streams_work(consumer, node.run_pod())
            assert f'vk_tunnels_connected{{node="{node.name}"}} 3' in hook.page("metrics")
        wait_for(lambda: node.sessions() == [0, 0, 0])
        wait_for(lambda: node.name not in hook.page("metrics"))
        assert "Warning" not in hook.log()


def test_large_output_arrives_whole_although_liqo_ends_it_with_a_reset(lab, consumer):
    size = 4 << 20
    with VirtualNode(lab) as node, Hook(lab):
        node.wait_until_served()
        command = ("exec", node.run_pod(), "--", "head", "-c", str(size), "/dev/zero")
        for _ in range(14):
            assert len(consumer.kubectl(*command, text=False)) == size


def test_liqos_own_errors_reach_the_user(lab, consumer):
    with VirtualNode(lab) as node, Hook(lab):
        node.wait_until_served()
        for pod in (node.waiting_pod(), node.refused_pod()):
            assert "error getting container logs?): " in consumer.try_kubectl("logs", pod).stderr
        health = consumer.try_kubectl("get", "--raw", f"/api/v1/nodes/{node.name}/proxy/healthz")
        assert "NotFound" in health.stderr


@pytest.mark.soak
def test_doctor_calls_a_node_healthy_although_none_of_its_pods_runs(lab):
    with VirtualNode(lab) as node, Hook(lab):
        node.wait_until_served()
        for add_pod in (node.refused_pod, node.waiting_pod):
            add_pod()
            assert healthy(lab, node.name)["kubelet"]["result"] == "ok"


@pytest.mark.soak
def test_one_broken_node_leaves_the_other_working(lab, consumer):
    with VirtualNode(lab) as broken, VirtualNode(lab) as working, Hook(lab):
        pod = working.run_pod()
        broken.endpoint.stop()
        assert "NetworkPolicy" in broken_at(lab, broken.name, "kubelet")["remedy"]
        assert "connection refused" in wait_for(lambda: status(lab, broken.name)["problems"])[0]
        assert_streams_work(consumer, pod)


def test_selector_serves_other_virtual_kubelets_but_no_agent_and_none_of_vks(lab, consumer, peer):
    own, labels = peer(), {"type": "virtual-kubelet"}
    consumer.patch("node", consumer.node.name, {"metadata": {"labels": labels}})
    with (
        VirtualNode(lab, labels=labels) as other,
        Hook(lab, "--selector", "type=virtual-kubelet") as hook,
    ):
        other.wait_until_served()
        assert other.sessions() == [1, 1, 1]
        for server in consumer.servers:
            assert sorted(server.sessions()) == sorted([own.name, other.name])
        assert f"leaving {consumer.node.name} alone: it may be a real agent's" in hook.log()
        assert f"leaving {own.name} alone: it is one of vk's own" in hook.log()
        requests = consumer.list("csr", labels="vk/hook")
        names = " ".join(each["metadata"]["name"] for each in requests)
        assert other.name in names and own.name not in names and consumer.node.name not in names

        # A real agent takes the name over.
        machine = {"status": {"nodeInfo": {"bootID": "7c1f"}}}
        consumer.patch("node", other.name, machine, subresource="status")
        wait_for(lambda: other.sessions() == [0, 0, 0])
        broken_at(lab, other.name, "tunnel", saying="since it has a bootID")


def test_tunnel_leads_to_the_kubelet_port_and_nowhere_else(lab, consumer):
    with (
        VirtualNode(lab) as node,
        Hook(lab) as hook,
        socket.create_server(("127.0.0.1", 0)) as local,
    ):
        node.wait_until_served()
        target = f"{node.name}:{local.getsockname()[1]}"
        with dial(consumer, target) as supervisor, suppress(ConnectionError):
            while supervisor.recv(4096):
                pass
        assert 'vk_liqo_dials_total{result="refused"} 1' in hook.page("metrics")
        local.setblocking(False)
        with pytest.raises(BlockingIOError):
            local.accept()
        assert node.sessions() == [1, 1, 1]


@pytest.mark.soak
def test_kubeconfig_may_lead_to_a_proxy_with_a_ca_of_its_own(lab, consumer, tmp_path):
    with VirtualNode(lab) as node, api_proxy(lab) as url:
        file = write_kubeconfig(tmp_path / "config", {"proxy": (url, lab.stranger_ca, "any")})
        with Hook(lab, "--kubeconfig", file):
            assert node.sessions() == [1, 1, 1]
            kubelet = healthy(lab, node.name, "--kubeconfig", file)["kubelet"]
            assert kubelet["result"] == "ok" and "not tried" in kubelet["detail"]


@pytest.mark.soak
@pytest.mark.timeout(1200)
def test_stalled_uploads_wait_until_the_hook_refuses_more_within_its_memory(lab, consumer):
    with VirtualNode(lab) as node, Hook(lab) as hook, ExitStack() as stack:
        deaf = socket.create_server((lab.workstation_ip, node.port), backlog=4096)
        stack.enter_context(deaf)
        addresses = [{"type": "InternalIP", "address": lab.workstation_ip}]
        consumer.patch(
            "node", node.name, {"status": {"addresses": addresses}}, subresource="status"
        )
        wait_for(lambda: "has moved" in hook.log())
        count, target = 0, f"{node.name}:{node.port}"
        while not hook.metric('vk_liqo_dials_total{result="full"}'):
            socks = [stack.enter_context(dial(consumer, target)) for _ in range(50)]
            count += len(socks)
            assert all(sock.recv(4096).startswith(b"HTTP/1.1 200") for sock in socks)
            flood(socks, bytes(32 << 10), 4 << 20)
            memory = hook.metric("process_resident_memory_bytes") / (1 << 20)
            print(f"{count} streams, {memory:.0f} MiB")
            assert memory < 450
        assert hook.metric("vk_streams_evicted") == 0
        assert "nobody reads" in wait_for(lambda: status(lab, node.name)["problems"])[0]
        deaf.close()
        wait_for(lambda: hook.metric("vk_streams_buffered_bytes") == 0)
        wait_for(lambda: not status(lab, node.name)["problems"])


@pytest.mark.soak
def test_killed_hook_is_not_shown_as_up(lab, consumer):
    with VirtualNode(lab) as node, Hook(lab) as hook:
        wait_for(lambda: not status(lab, node.name)["problems"])
        hook.process.kill()
        broken_at(lab, node.name, "tunnel", saying="the hook is not running")
        assert not any(tunnel["connected"] for tunnel in status(lab, node.name)["tunnels"])
    assert "not installed" in lab.run("vk", "liqo", "uninstall").stdout
    assert consumer.list("lease", labels="vk/hook") == consumer.list("csr", labels="vk/hook") == []


@pytest.mark.parametrize("command", ["run", "install"])
def test_plain_kubernetes_needs_no_hook(lab, provider, command):
    assert "nothing to do" in lab.run("vk", "liqo", command, "--context", "provider").stdout
    assert provider.find("namespace", "liqo-hook") is None


@pytest.mark.parametrize(
    ("selector", "cause"), [("a in b", "is not a label selector"), (" ", "match every node")]
)
def test_bad_selector_is_refused_at_once(lab, selector, cause):
    done = lab.run("vk", "liqo", "run", "--selector", selector, check=False)
    assert done.returncode == 1 and cause in done.stderr and "Traceback" not in done.stderr


def test_user_without_the_rights_hears_which_are_missing(lab, consumer, tmp_path):
    access = (consumer.servers[0].url, consumer.server_ca, consumer.client_ca.issue("visitor"))
    file = write_kubeconfig(tmp_path / "config", {"visitor": access})
    done = lab.run("vk", "liqo", "run", "--kubeconfig", file, check=False)
    assert done.returncode == 1 and "certificatesigningrequests/nodeclient" in done.stderr
