"""Who may use the gateways, and for what."""

import asyncio
import socket
import threading
from contextlib import asynccontextmanager, closing, contextmanager, suppress

import pytest

from tests.e2e.invitations.support import refusal_of
from tests.e2e.network.program import HIDDEN_PORT, TALK_PORT
from tests.e2e.network.scene import REFUSED, by_hand, service
from tests.e2e.network.services import leading_to_other
from tests.e2e.peering.support import acting_as
from tests.lab import unique, wait_for
from tests.lab.manifests import resource
from tests.lab.waiting import PATIENCE
from vk.gateway.directory import endpoint_name
from vk.link import Direct, Failure, Keys, Links, generate_keys
from vk.link.relay import Relay

ALL_PROTOCOLS = socket.htons(3)  # ETH_P_ALL


def listening_side(net):
    return "provider" if net.dial_from == "consumer" else "consumer"


def keys_of(net, side):
    stored = net.link_keys(side)
    return Keys(stored["tls.crt"], stored["tls.key"], stored["peer.crt"])


def on_listening_node(net, coroutine):
    """Run it where the listening gateways' pods can be dialled."""
    with net.lab.inside(getattr(net, listening_side(net)).node.name):
        return asyncio.run(coroutine)


@asynccontextmanager
async def dialling(net, keys):
    """Yields the links of a gateway that holds these keys, once it is in or turned away."""
    links, (gateway, _) = Links("stand-in"), net.gateways(listening_side(net))
    links.set_keys(keys)
    links.drain()  # So that it is given none of the scene's connections.
    async with asyncio.timeout(PATIENCE), asyncio.TaskGroup() as tasks:
        dial = tasks.create_task(links.dial(lambda: [Direct(gateway["status"]["podIP"], 8443)]))
        while not links.up and not links.failure:
            await asyncio.sleep(0.05)
        yield links
        dial.cancel()


def failure_with(net, keys):
    """Why a gateway with these keys gets no link, or None if it gets one."""

    async def attempt():
        async with dialling(net, keys) as links:
            return links.failure and links.failure[0]

    return on_listening_node(net, attempt())


@contextmanager
def captured(lab, node):
    """Yields the bytes that pass each interface of one of the lab's machines, by its name."""
    seen, done = {}, threading.Event()
    with lab.inside(node.name):
        tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, ALL_PROTOCOLS)
    tap.settimeout(0.05)
    tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 20)

    def record():
        while not done.is_set():
            with suppress(TimeoutError):
                packet, (interface, *_) = tap.recvfrom(1 << 16)
                seen.setdefault(interface, bytearray()).extend(packet)

    with tap:
        (thread := threading.Thread(target=record)).start()
        try:
            yield seen
        finally:
            done.set()
            thread.join()


class Strangers:
    def test_another_tenant_of_the_provider_gets_neither_connections_nor_names(self, net):
        copy = net.provider.get("service", "near", net.remote_namespace)["spec"]["clusterIP"]
        nameserver = net.far.sh("grep nameserver /etc/resolv.conf").split()[1]
        assert net.far.get(copy) == {"near": 1}
        output = net.tenant.sh(f"""
            dig +time=10 @{nameserver} near.{net.suffix} | grep -o 'status: [A-Z]*' &
            dig +time=10 +tcp @{nameserver} near.{net.suffix} | grep -o 'status: [A-Z]*' &
            python /code/program.py get '["{copy}", 80, 1, "/", 20]'
            wait
        """)
        assert output.count("status: REFUSED") == 2, output
        assert any(error in output for error in REFUSED), output

    def test_a_stranger_at_the_links_port_is_turned_away(self, net):
        own = keys_of(net, net.dial_from)
        stranger = generate_keys()[0]
        assert failure_with(net, own) is None
        for keys in (stranger, Keys(stranger.certificate, stranger.key, own.peer_certificate)):
            assert failure_with(net, keys) == Failure.WRONG_KEYS
        side = listening_side(net)
        local = net.tenant if side == "provider" else net.near
        for gateway in net.gateways(side):
            assert local.get(gateway["status"]["podIP"], 8443).keys() <= REFUSED
        assert net.far.get("near") == {"near": 1}

    def test_nothing_crosses_in_the_clear(self, net):
        secret = unique("secret")
        # The link leaves the listening side's API server, and its TLS, before it reaches the node.
        cluster = getattr(net, listening_side(net))
        end = net.far if cluster is net.provider else net.near
        node = cluster.node_of(cluster.get("pod", end.name, end.namespace))
        with captured(net.lab, node) as seen, captured(net.lab, cluster.servers[0]) as link:
            assert net.far.call("echo", "near", secret) == ["near", secret]
            wait_for(lambda: any(secret.encode() in each for each in list(seen.values())))
        assert link["eth0"] and secret.encode() not in link["eth0"]
        if len(cluster.nodes) == 1:  # Otherwise the pod's own traffic may leave for a gateway.
            assert seen["eth0"] and secret.encode() not in seen["eth0"]

    @pytest.mark.parametrize("side", ["consumer", "provider"])
    def test_gateways_pass_restricted(self, net, side):
        name = unique("restricted")
        strict = resource("v1", "Namespace", name)
        strict["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
        spec = net.gateways(side)[0]["spec"] | {"serviceAccountName": "default"}
        net.consumer.apply(strict)
        try:
            wait_for(lambda: net.consumer.get("serviceaccount", "default", name))
            path = net.consumer.path("pod", None, name) + "?dryRun=All"
            assert net.consumer.request("POST", path, resource("v1", "Pod", name, spec=spec))
        finally:
            net.consumer.delete("namespace", name)


class Policies:
    def test_the_providers_gateway_can_change_only_its_replicas_readiness(self, net):
        home, replica = net.homes["provider"], net.gateways("provider")[0]["metadata"]["name"]
        gateway = acting_as(net.provider, token=net.provider.token(f"vk-{net.name}-gateway", home))
        agent = net.provider.list("pod", home, labels="app.kubernetes.io/component=agent")[0]

        def refusal(pod, change):
            path = f"/api/v1/namespaces/{home}/pods/{pod}/status?dryRun=All"
            return refusal_of(gateway.request, "PATCH", path, change, "strategic-merge-patch+json")

        def failing(kind):
            return {"status": {"conditions": [{"type": kind, "status": "False"}]}}

        assert refusal(replica, failing("Ready")) == ""
        assert "its own replicas" in refusal(agent["metadata"]["name"], failing("Ready"))
        for change in (
            failing("PodScheduled"),
            {"status": {"phase": "Failed"}},
            {"status": {"podIP": None, "podIPs": None}},
            {"metadata": {"labels": {"app.kubernetes.io/component": "agent"}}},
        ):
            assert "but its Ready condition" in refusal(replica, change)

    @pytest.mark.parametrize("direction", ["Ingress", "Egress"])
    def test_a_network_policy_on_either_end_stops_the_traffic(self, net, client, direction):
        (shell, server), name = net.ends(client), unique("guarded")
        policy = _isolating(name, server if direction == "Ingress" else client, direction)
        with net.temporary(service(name, {"pod": server})):
            shell.reaches(name, server)
            with net.temporary(policy):
                shell.is_refused(name)
                warning = f"IsolatedByNetworkPolicy: The NetworkPolicy {name}"
                wait_for(lambda: warning in " ".join(net.consumer.events(name, net.namespace)))
                accepted = {"metadata": {"annotations": {"vk/ignore-network-policy": "true"}}}
                net.consumer.patch("service", name, accepted, net.namespace)
                shell.reaches(name, server)
        net.settle()

    def test_a_policy_admits_just_the_pods_that_it_names_and_follows_the_offloaded_ones(self, net):
        name, members = unique("members"), {"podSelector": {"matchLabels": {"member": "true"}}}
        rule = {"from": [members], "ports": [{"port": "http"}]}
        spec = members | {"ingress": [rule]}

        def written():
            places = (net.consumer, net.namespace), (net.provider, net.remote_namespace)
            return [len(c.list("networkpolicy", at, labels="vk/peering")) for c, at in places]

        with net.temporary(resource("networking.k8s.io/v1", "NetworkPolicy", name, spec=spec)):
            net.far_2.is_refused("near")
            net.far.reaches("near", "near")
            net.near.reaches("far", "far")
            wait_for(lambda: written() == [1, 1])
        wait_for(lambda: written() == [0, 0])

    def test_a_new_policy_closes_the_port_that_stood_for_its_pod(self, net):
        (found, *_) = net.slices("far")
        (port,) = (each["port"] for each in found["ports"] if each["name"] == "http")
        gateway = found["endpoints"][0]["addresses"][0]
        assert net.near.get(gateway, port) == {"far": 1}
        with net.temporary(_isolating(unique("late"), "far")):
            net.near.is_refused(gateway, port)
        net.settle()

    def test_a_hand_made_endpoint_does_not_get_round_another_namespaces_policy(self, net):
        name = unique("sly")
        sly, listing = leading_to_other(net, name)
        sly["metadata"]["annotations"] = {"vk/ignore-network-policy": "true"}
        with net.temporary(sly, listing):
            net.far.reaches(name, "other")
            net.consumer.apply(_isolating(name, "other"), namespace=net.other)
            try:
                net.far.is_refused(name)
            finally:
                net.consumer.delete("networkpolicy", name, net.other)

    @pytest.mark.parametrize("way", ["cluster-ip", "node-port", "gateway"])
    def test_a_hand_made_endpoint_leads_through_no_service_and_no_gateway(self, net, way):
        name, door = unique("sly"), unique("door")
        with net.temporary(service(door, {"pod": "near"}, type="NodePort")):
            spec = net.consumer.get("service", door, net.namespace)["spec"]
            address, port = {
                "cluster-ip": (spec["clusterIP"], 80),
                "node-port": (net.consumer.node.ip, spec["ports"][0]["nodePort"]),
                "gateway": (net.gateways("consumer")[0]["status"]["podIP"], 8080),
            }[way]
            with net.temporary(*by_hand(name, address, port)):
                reason = "EndpointNotCarried"
                wait_for(lambda: reason in " ".join(net.consumer.events(name, net.namespace)))
                net.far.is_refused(name)


def _isolating(name, pod, direction="Ingress"):
    spec = {"podSelector": {"matchLabels": {"pod": pod}}, "policyTypes": [direction]}
    return resource("networking.k8s.io/v1", "NetworkPolicy", name, spec=spec)


class Rotation:
    def test_the_links_keys_can_be_replaced(self, net):
        old = {side: keys_of(net, side) for side in ("consumer", "provider")}
        net.peer("--yes", *net.network_flags, "--rotate-link-keys")
        for side, keys in old.items():
            assert keys_of(net, side).key != keys.key
        net.settle()
        assert failure_with(net, old[net.dial_from]) == Failure.WRONG_KEYS


class Table:
    """For a peering in which the provider dials, so that a test can stand in for its gateway."""

    def test_the_provider_reaches_only_what_is_in_the_consumers_table(self, net):
        def endpoint(pod, namespace):
            return endpoint_name(net.consumer.get("pod", pod, namespace)["metadata"]["uid"])

        near, other = endpoint("near", net.namespace), endpoint("other", net.other)
        far, address = f"{net.namespace}/far", net.near.addresses[0]
        allowed = {
            (f"{net.namespace}/near/{near}/8000/TCP", far): "near",
            (f"{net.other}/exposed/{other}/8000/TCP", far): "other",
        }
        refused = [
            (f"{net.other}/private/{other}/8000/TCP", far),
            (f"{net.namespace}/near/{near}/{HIDDEN_PORT}/TCP", far),
            (f"{net.namespace}/peers/{other}/8000/TCP", far),
            (f"{net.namespace}/peers/{address}/8000/TCP", far),
            (f"{net.namespace}/near/{near}/{TALK_PORT}/UDP", far),
            (f"{address}:8000", far),
            (f"{net.namespace}/near/{near}/8000/TCP", f"{net.other}/other"),
        ]

        async def fetch(port):
            reader, writer = await asyncio.open_connection("127.0.0.1", port)
            with closing(writer), suppress(ConnectionError):
                writer.write(b"GET / HTTP/1.0\r\n\r\n")
                return (await reader.read()).partition(b"\r\n\r\n")[2].decode().strip() or None
            return None

        async def ask_for_each(port):
            answers = {}
            async with dialling(net, keys_of(net, "provider")) as links:
                relay = Relay(links, lambda source, target: client, lambda *_: [])
                running = asyncio.create_task(relay.run())
                for target, client in (*allowed, *refused):
                    relay.set_listeners({("TCP", port): target})
                    answers[target, client] = await fetch(port)
                running.cancel()
            return answers

        answers = on_listening_node(net, ask_for_each(net.lab.free_port()))
        assert answers == allowed | dict.fromkeys(refused)
