"""Two nodes in each cluster, behind the firewalls of both EKS and a private GKE cluster."""

import time
from contextlib import ExitStack

import pytest

from tests.e2e.doctor import support as doctor
from tests.e2e.network import faults, names
from tests.e2e.network.scene import Scene, Shell, program_pod, service
from tests.lab import firewalls, unique, wait_for

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]
RECOVERY_SECONDS = 10
WATCHED_SECONDS = 20  # Kubernetes itself notices a dead node only after 40.


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(nodes=2) as lab, ExitStack() as stack:
        for cluster in (lab.consumer, lab.provider):
            stack.enter_context(firewalls.eks(cluster))
            stack.enter_context(firewalls.private_gke(cluster))
        yield lab


@pytest.fixture(scope="module")
def new_scene(lab):
    return lambda: Scene(lab)


def check_gateways_are_spread(net, side):
    nodes = {each["spec"]["nodeName"] for each in net.gateways(side)}
    assert nodes == {node.name for node in getattr(net, side).nodes}


class TestFirewalls(names.Names, faults.Health):
    def test_every_replica_answers_names_from_every_node(self, net):
        check_gateways_are_spread(net, "provider")
        net.far.sh("for n in $(seq 20); do dig +tries=1 +time=3 +search near >/dev/null; done")

    @pytest.mark.parametrize(
        ("side", "between", "passed", "hop", "named"),
        [
            ("provider", "nodes", {"tcp": "1025-65535"}, "dns", "UDP port 53"),
            ("consumer", "servers", {"tcp": "10250"}, "gateway", "TCP port 443"),
            ("consumer", "nodes", {"tcp": "1025-19999"}, "ports", "TCP ports 20000 to 32767"),
            ("provider", "nodes", {"tcp": "5354-65535", "udp": "53"}, "ports", "TCP port 5353"),
        ],
        ids=["dns", "status", "endpoints", "dns over tcp"],
    )
    def test_the_doctor_names_a_blocked_port(self, net, side, between, passed, hop, named):
        cluster = getattr(net, side)
        with firewalls.allow_only(getattr(cluster, between), cluster.nodes, **passed):
            reset_connections(cluster.servers[0], 443)
            found = doctor.broken_at(net.lab, net.name, hop)
        assert named in found["detail"] + found["remedy"]
        wait_for(lambda: doctor.healthy(net.lab, net.name))

    def test_the_doctor_names_the_links_port(self, net):
        def link_hop():
            return doctor.doctor(net.lab, net.name)[0]["link"]

        with firewalls.allow_only(net.provider.servers, net.provider.nodes, tcp="443"):
            reset_connections(net.provider.servers[0], 10250)
            # The kubelets have that port too, so an earlier hop is broken as well.
            wait_for(lambda: "TCP port 10250" in (link_hop()["remedy"] or ""))
        net.settle()

    def test_the_doctor_names_the_port_between_replicas(self, net):
        nodes, others = net.consumer.nodes, "1025-8079, 8081-65535"
        with firewalls.allow_only(nodes, nodes, tcp=others, udp="53"):
            for pod in net.gateways("consumer")[:1]:
                net.consumer.delete("pod", pod["metadata"]["name"], net.homes["consumer"])
            doctor.broken_at(net.lab, net.name, "replicas", saying="TCP port 8080")
        net.settle()


def reset_connections(server, port):
    """A firewall that comes later lets open connections be, so break them."""
    server.sandbox.shell(f"ip netns exec {server.name} ss --kill --tcp dport = :{port}")


class TestPowerCuts:
    @pytest.mark.parametrize("victim", [0, 1])  # One of them has the leading replica.
    @pytest.mark.parametrize("side", ["provider", "consumer"])
    def test_new_connections_work_again_within_ten_seconds(self, net, side, victim):
        check_gateways_are_spread(net, side)
        here, there = (each.nodes[1 - victim].name for each in (net.consumer, net.provider))
        local, remote = unique("local"), unique("remote")
        pods = program_pod(local, {}, nodeName=here), program_pod(remote, {}, **net.offloaded)
        pods[1]["metadata"]["annotations"] = {"vk/node-selector": f"kubernetes.io/hostname={there}"}
        ends = [
            (Shell(net.consumer, net.namespace, local), remote),
            (Shell(net.provider, net.remote_namespace, remote), local),
        ]
        with net.temporary(*pods, *(service(name, {"pod": name}) for name in (local, remote))):
            for shell, server in ends:
                shell.reaches(server, server)
            with ExitStack() as stack:
                clients = [stack.enter_context(s.calling("last_failure", to)) for s, to in ends]
                cut = time.time()
                with getattr(net, side).nodes[victim].powered_off():
                    time.sleep(WATCHED_SECONDS)
                    delays = [round(max(finish() - cut, 0), 1) for finish in clients]
        print(f"with {side}'s node {victim} off, each direction failed for {delays} s")
        net.settle()
        assert max(delays) < RECOVERY_SECONDS

    def test_a_live_replica_that_was_taken_for_dead_is_ready_again_at_once(self, net):
        name, home = net.gateways("provider")[0]["metadata"]["name"], net.homes["provider"]
        ready = {"type": "Ready", "status": "False", "reason": "SilentToSibling"}
        mark = {"status": {"conditions": [ready]}}
        net.provider.patch("pod", name, mark, home, subresource="status", type="strategic")
        net.provider.wait_ready("pod", name, home)
        logs = net.provider.kubectl("logs", "--namespace", home, name)
        assert f"{name} is marked Ready=True" in logs
