"""Who reaches which pod by its IP, and that such a connection behaves like a direct one."""

import http.client
import json
import socket

import pytest

from tests.e2e.doctor import support as doctor
from tests.e2e.network.program import HIDDEN_PORT, TALK_PORT
from tests.e2e.network.scene import REFUSED, by_hand, program_pod, service, web_pod
from tests.e2e.pod_ips.scene import CLOSED_PORT, HTTP_PORT
from tests.lab import unique, wait_for
from tests.lab.manifests import resource
from vk.peering import ranges
from vk.peering.network import ROUTER_CONTROL_PORT, ROUTER_DATA_PORTS
from vk.router.protocol import HEADER


def answer_to(net, host, address, port):
    """What a program on one of the lab's hosts gets from an HTTP server."""
    with net.lab.inside(host):
        connection = http.client.HTTPConnection(address, port, timeout=10)
        connection.request("GET", "/")
        return connection.getresponse().read().decode()


class Reach:
    def test_a_port_that_nothing_declares_answers(self, net, client):
        shell, server, address = net.ends_by_ip(client)
        assert shell.get(address, HIDDEN_PORT, count=5) == {server: 5}

    def test_a_closed_port_refuses_until_a_server_listens_and_once_it_has_gone(self, net, client):
        shell, server, address = net.ends_by_ip(client)
        assert shell.call("connects", address, CLOSED_PORT) == "ConnectionRefusedError"
        with getattr(net, server).calling("listen", CLOSED_PORT) as stop:
            assert shell.call("connects", address, CLOSED_PORT) == "connected"
            stop()
        shell.get(address, CLOSED_PORT)  # The router still takes the port for open.
        assert shell.call("connects", address, CLOSED_PORT) == "ConnectionRefusedError"

    def test_the_nodes_own_servers_and_node_ports_never_answer_for_a_pod(self, net, client):
        shell, _, address = net.ends_by_ip(client)
        made = service(unique("outside"), {"pod": "near"}, type="NodePort")
        with net.temporary(made):
            spec = net.consumer.get("service", made["metadata"]["name"], net.namespace)["spec"]
            node_port = spec["ports"][0]["nodePort"]
            net.near.reaches(net.consumer.node.ip, "near", port=node_port)
            for port in (10250, node_port):
                assert shell.call("connects", address, port) == "ConnectionRefusedError"

    def test_nodes_and_the_api_server_reach_an_offloaded_pod(self, net):
        for node in net.consumer.nodes:
            assert answer_to(net, node.name, net.pod_ip("far"), HIDDEN_PORT) == "far"
        for proxied in (f"pods/far:{HIDDEN_PORT}", "services/far:http"):
            path = f"/api/v1/namespaces/{net.namespace}/{proxied}/proxy/"
            assert net.consumer.kubectl("get", "--raw", path) == "far"

    def test_a_services_endpoints_are_the_pods_own(self, net):
        (subset,) = net.consumer.get("endpoints", "far", net.namespace)["subsets"]
        assert [each["ip"] for each in subset["addresses"]] == [net.pod_ip("far")]
        wait_for(lambda: not net.slices())
        assert net.near.dig("far.peers") == [net.pod_ip("far")]
        assert net.near.call("datagrams", "far", [1, 9000]) == ["far"] * 2

    def test_a_client_may_use_one_port_for_a_pod_and_then_for_its_service(self, net):
        assert net.near.call("from_one_port", [net.pod_ip("far"), "far"]) == ["far", "far"]

    def test_a_local_member_answers_an_offloaded_pod_on_any_port(self, net):
        assert net.far.get("near.peers", HIDDEN_PORT) == {"near": 1}

    def test_offloaded_pods_reach_each_other_and_themselves_within_the_provider(self, net):
        before = sum(net.metric("provider", "vk_gateway_connections_total", protocol="TCP"))
        for name in ("far", "far-2"):
            assert net.far.get(net.pod_ip(name), HIDDEN_PORT, count=20) == {name: 20}
        # To itself, as a firewall may drop UDP between the provider's nodes.
        assert net.far.call("datagrams", net.pod_ip("far"), [1]) == ["far"]
        assert net.far.get(net.pod_ip("far-2"), HIDDEN_PORT, path="/source") == {
            net.far.addresses[0]: 1
        }
        after = sum(net.metric("provider", "vk_gateway_connections_total", protocol="TCP"))
        assert after == before

    def test_endpoints_that_a_pod_publishes_for_itself_lead_to_it(self, net):
        name, own = unique("leader"), net.far.addresses[0]
        entry = {"ip": own, "nodeName": net.name, "targetRef": {"kind": "Pod", "name": "far"}}
        subsets = [{"addresses": [entry], "ports": [{"name": "http", "port": HTTP_PORT}]}]
        as_endpoints = by_hand(name, own)[0], resource("v1", "Endpoints", name, subsets=subsets)
        as_slice = by_hand(f"{name}-2", own, entry={"targetRef": entry["targetRef"]})
        with net.temporary(*as_endpoints, *as_slice):
            for shell in (net.near, net.far_2):
                shell.reaches(name, "far")
                shell.reaches(f"{name}-2", "far")

    def test_the_doctor_follows_a_connection_each_way(self, net):
        hops = doctor.doctor(net.lab, net.name)[0]
        for name in ("to-pod", "routers", "to-pod-ip", "from-pod-ip"):
            assert hops[name]["result"] == "ok", hops[name]


class Protocols:
    def test_the_server_may_speak_first_and_answer_after_a_half_close(self, net, client):
        shell, server, address = net.ends_by_ip(client)
        assert shell.call("echo", address, "hello") == [server, "hello"]
        assert shell.call("half_close", address, 8 << 20)

    def test_a_reset_arrives_as_a_reset_and_a_close_as_a_close(self, net, client):
        shell, _, address = net.ends_by_ip(client)
        assert shell.call("reset_by_server", address) == "ConnectionResetError"
        for abort, seen in ((True, "ConnectionResetError"), (False, "end")):
            shell.call("end_connection", address, abort)
            wait_for(lambda seen=seen: seen in shell.get(address, HTTP_PORT, path="/ending"))

    def test_datagrams_keep_their_bounds(self, net, client):
        shell, server, address = net.ends_by_ip(client)
        assert shell.call("datagrams", address, [1, 1200, 0, 9000, 65000]) == [server] * 5


class Guards:
    def test_offloaded_pods_reach_no_pod_of_a_namespace_that_is_not_shared(self, net):
        net.consumer.wait_ready("pod", "other", net.other)
        others = net.from_provider("other", net.other)
        gateway = ranges.moved(net.gateways("consumer")[0]["status"]["podIP"], others)
        host = ranges.moved("0.0.0.1", others)  # The node's own address among its pods.
        for address, port in ((others, HTTP_PORT), (gateway, 8080), (host, 10250)):
            assert net.far.call("connects", address, port) == "ConnectionRefusedError"

    def test_the_providers_other_tenants_reach_nothing_and_are_reached_by_nobody(self, net):
        spare = ranges.moved(net.pod_ip("near"), net.blocks("provider")[0].spare)
        for address in {net.from_provider("near"), spare}:
            assert "near" not in net.tenant.get(address, HTTP_PORT, timeout=2)
        tenant = ranges.seen_address(net.blocks("consumer"), net.tenant.addresses[0])
        assert net.near.call("connects", tenant, HTTP_PORT) == "ConnectionRefusedError"
        if tenant not in net.tenant.addresses:
            assert net.far.call("connects", tenant, HTTP_PORT) == "ConnectionRefusedError"
            assert "far" not in net.tenant.get(net.pod_ip("far"), HTTP_PORT, timeout=2)

    def test_only_a_router_may_speak_for_a_client(self, net):
        gateway = net.gateways("consumer")[0]
        ends = (socket.inet_aton(net.pod_ip(name)) for name in ("near", "far"))
        header = HEADER.pack(bytes(16), socket.IPPROTO_TCP, *ends, TALK_PORT)
        tokens = (
            net.consumer.kubectl(
                *("create", "token", account, "--namespace", net.home, f"--audience={audience}")
            )
            for account, audience in (
                (f"vk-{net.name}-gateway", f"vk-{net.name}-gateway"),
                (f"vk-{net.name}-router", "another"),
            )
        )
        hellos = [json.dumps({"type": "Hello", "node": "n", "token": t}) + "\n" for t in tokens]
        sent = [(ROUTER_CONTROL_PORT, each.encode()) for each in (*hellos, "[[[\n")]
        for port, data in [(ROUTER_DATA_PORTS[0], header), *sent]:
            with (
                net.lab.inside(gateway["spec"]["nodeName"]),
                socket.create_connection((gateway["status"]["podIP"], port), 10) as sock,
                pytest.raises(ConnectionResetError),
            ):
                sock.sendall(data)
                sock.recv(1)


class Changes:
    def test_session_affinity_outlasts_the_gateways_replicas(self, net):
        sticky = [service(unique("sticky"), {"app": "web"}) for _ in range(6)]
        names = [each["metadata"]["name"] for each in sticky]

        def servers():
            return [list(net.near.get(name, count=5)) for name in names]

        with net.temporary(*sticky):
            for name in names:
                net.near.reaches(name, "near", "far", "far-2")
                change = {"spec": {"sessionAffinity": "ClientIP"}}
                net.consumer.patch("service", name, change, net.namespace)
            wait_for(lambda: len(net.near.get(names[-1], count=40)) == 1)
            before = servers()
            for verb in ("restart", "status"):
                gateways = f"deployment/vk-{net.name}-gateway"
                net.consumer.kubectl("--namespace", net.home, "rollout", verb, gateways)
            net.settle()
            assert servers() == before

    def test_a_members_address_leads_back_to_its_name_in_both_clusters(self, net):
        for shell in (net.near, net.far_2):
            for member in ("near", "far"):
                (address,) = shell.dig(f"{member}.peers")
                names = shell.dig(f"-x {address}")  # CoreDNS adds one for each other Service.
                assert f"{member}.peers.{net.suffix}." in names, (shell.name, address, names)

    def test_a_gone_pods_address_is_refused(self, net):
        name = unique("brief")
        with net.temporary(web_pod(name, {}, **net.offloaded)):
            address = net.ready(name)["status"]["podIP"]
            assert net.near.get(address, HTTP_PORT) == {name: 1}
        net.consumer.wait_gone("pod", name, net.namespace)
        assert net.near.get(address, HTTP_PORT, count=3).keys() <= REFUSED

    def test_an_address_that_another_pod_has_taken_does_not_lead_there(self, net):
        """The consumer still shows the address for a pod whose copy has gone, as vk is away."""
        old, new, vk = unique("old"), unique("new"), f"deployment/vk-{net.name}"
        net.apply(*(web_pod(name, {}, **net.offloaded) for name in (old, new)))
        address, successor = (net.ready(name)["status"]["podIP"] for name in (old, new))
        assert net.near.get(address, HTTP_PORT) == {old: 1}
        net.consumer.kubectl("--namespace", net.home, "scale", vk, "--replicas=0")
        try:
            wait_for(lambda: not net.replicas())
            net.provider.delete("pod", old, net.remote_namespace)
            net.provider.wait_gone("pod", old, net.remote_namespace)
            stale = {"status": {"podIP": successor, "podIPs": [{"ip": successor}]}}
            net.consumer.patch("pod", old, stale, net.namespace, subresource="status", type="merge")
            wait_for(lambda: new not in net.near.get(successor, HTTP_PORT, timeout=2))
            net.consumer.kubectl("--namespace", net.namespace, "delete", "pod", new, "--force")
            assert net.near.get(successor, HTTP_PORT, count=3).keys() <= REFUSED
        finally:
            net.consumer.kubectl("--namespace", net.home, "scale", vk, "--replicas=1")
            net.consumer.delete("pod", old, net.namespace)
        net.consumer.wait_gone("pod", old, net.namespace)

    def test_a_new_pods_first_connection_works(self, net):
        name, targets = unique("first"), [net.from_provider("near"), net.pod_ip("far")]
        made = program_pod(name, {}, restartPolicy="Never", **net.offloaded)
        script = "".join(f'python /code/program.py echo \'["{each}", "hi"]\';' for each in targets)
        made["spec"]["containers"][0]["command"] = ["sh", "-ec", script]
        with net.temporary(made):
            net.consumer.wait_phase(name, "Succeeded", net.namespace)
            assert net.kubectl("logs", name) == '["near", "hi"]\n["far", "hi"]\n'

    def test_the_blocks_come_back_unchanged_if_they_are_deleted(self, net):
        for side, home in net.homes.items():
            before = net.blocks(side)
            getattr(net, side).delete("configmap", ranges.ranges_name(net.name), home)
            assert wait_for(lambda side=side: net.blocks(side)) == before

    def test_exposing_a_namespace_offers_its_pods(self, net):
        address = net.from_provider("other", net.other)
        net.peer("--yes", *net.network_flags, f"--expose={net.other}")
        net.far.reaches(address, "other", port=HTTP_PORT)
        net.peer("--yes", *net.network_flags)
        net.far.is_refused(address, HTTP_PORT)
