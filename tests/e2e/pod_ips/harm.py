"""Whatever happens to a router, its node is left as it was, and other traffic goes on."""

from contextlib import ExitStack, contextmanager

import pytest

from tests.e2e.doctor import support as doctor
from tests.e2e.network.program import HIDDEN_PORT
from tests.e2e.network.scene import Shell, program_pod
from tests.e2e.pod_ips.scene import Scene, on
from tests.lab import unique, wait_for
from tests.lab.manifests import resource
from vk.peering import ranges


@contextmanager
def other_traffic(net):
    """Load a Service, and keep connections open, within each cluster. None may fail."""
    own = f"near.{net.suffix}"
    net.near.reaches(own, "near")
    net.tenant.reaches("theirs", "tenant")
    with ExitStack() as stack:
        ends = (net.near, own, "near"), (net.tenant, "theirs", "tenant")
        loads = [(stack.enter_context(s.calling("load", host)), name) for s, host, name in ends]
        held = stack.enter_context(net.near.calling("hold", own, 3))
        yield
        assert held() == 3
        for finish, name in loads:
            assert finish().keys() == {name}


def works(net):
    for client in ("near", "far"):
        shell, server, address = net.ends_by_ip(client)
        shell.reaches(address, server, port=HIDDEN_PORT)
    net.far.reaches(net.pod_ip("far-2"), "far-2", port=HIDDEN_PORT)


def restarts(net):
    pods = net.provider.list("pod", net.remote_namespace)
    return {p["metadata"]["uid"]: p["status"]["containerStatuses"][0]["containerID"] for p in pods}


class Killing:
    def test_a_killed_router_leaves_nothing_and_its_successor_takes_over(self, net):
        with other_traffic(net):
            for node in net.nodes:
                # Only a container's first restart is immediate, which leaves no time to look.
                net.kill_router(node)
                net.kill_router(node)
                wait_for(lambda node=node: net.is_as_before(node), timeout=5)
            works(net)


class Faults:
    def test_replacing_the_routers_touches_no_other_traffic(self, net):
        with other_traffic(net):
            for side, home in net.homes.items():
                for verb in ("restart", "status"):
                    routers = f"daemonset/vk-{net.name}-router"
                    getattr(net, side).kubectl("--namespace", home, "rollout", verb, routers)
            works(net)

    @pytest.mark.parametrize("side", ["consumer", "provider"])
    def test_replacing_the_gateways_fails_no_request(self, net, side):
        shell, server, address = net.ends_by_ip("near")
        gateways = f"deployment/vk-{net.name}-gateway"
        with shell.calling("load", server) as finish:
            for verb in ("restart", "status"):
                getattr(net, side).kubectl(
                    "--namespace", net.homes[side], "rollout", verb, gateways
                )
            wait_for(lambda: len(net.own_pods()) == 6 + len(net.nodes))
            assert finish().keys() == {server}
        assert shell.call("datagrams", address, [1]) == [server]

    def test_during_a_cut_clients_are_refused_and_offloaded_pods_reach_each_other(self, net):
        with net.lab.cut(net.consumer, net.provider):
            for client in ("near", "far"):
                shell, _, address = net.ends_by_ip(client)
                shell.is_refused(address, HIDDEN_PORT)
            assert net.far.get(net.pod_ip("far-2"), HIDDEN_PORT) == {"far-2": 1}
        net.settle()
        works(net)

    def test_stalled_readers_hold_up_nobody_and_a_router_buffers_nothing_for_them(self, net):
        node = net.consumer.node_of(net.consumer.get("pod", "near", net.namespace))
        with net.near.calling("stall", net.pod_ip("far"), 150) as resume:
            wait_for(lambda: sum(net.metric("consumer", "vk_gateway_buffered_bytes")))
            assert net.near.get("far", count=10) == {"far": 10}
            assert net.router_mebibytes(node) < 45
            assert resume() == 150

    def test_the_doctor_names_a_node_whose_router_is_cut_off(self, net):
        node = net.consumer.nodes[-1]
        rule = "chain out { type filter hook output priority -300; tcp dport 8081 drop; }"
        on(node, f'echo "table ip cut {{ {rule}; }}" | nft -f -')
        try:
            doctor.broken_at(net.lab, net.name, "routers", saying=node.name)
        finally:
            on(node, "nft delete table ip cut")
        wait_for(lambda: doctor.healthy(net.lab, net.name))


class Clashes:
    """For a lab whose pod ranges are apart."""

    def test_a_second_peering_gets_a_spare_block_and_each_address_leads_to_its_own(self, net):
        with Scene(net.lab, dial_from=net.dial_from) as second:
            second.start()
            (block,) = second.blocks("consumer")
            assert block.real == net.blocks("consumer")[0].seen != block.seen
            works(second)
            works(net)
            assert net.near.get(second.pod_ip("far-2"), 8002) == {"far-2": 1}
            assert "near" not in net.far.get(second.from_provider("near"), HIDDEN_PORT)
        works(net)

    def test_a_range_that_has_an_address_of_the_consumers_is_given_up(self, net, reused):
        (block,), before = net.blocks("consumer"), restarts(net)
        name, taken = unique("balancer"), ranges.moved("0.0.200.1", block.real)
        spec = {"selector": {"pod": "near"}, "ports": [{"port": 8000}], "externalIPs": [taken]}
        with net.temporary(resource("v1", "Service", name, spec=spec)):
            wait_for(lambda: ranges.block_of(net.pod_ip("far")) == block.spare)
            net.near.reaches(taken, "near", port=8000)
            works(net)
            said = net.peer("--yes", *net.network_flags)
        assert f"load balancer of the consumer is in {block.real}" in said.stdout + said.stderr
        assert restarts(net) == before
        reused.close()


class Reboot:
    def test_a_node_comes_back_with_its_router(self, net):
        node, name = net.consumer.nodes[-1], unique("local")
        with net.temporary(program_pod(name, {}, nodeName=node.name)):
            net.ready(name)
            with node.powered_off():
                wait_for(lambda: net.is_as_before(node))
            shell = Shell(net.consumer, net.namespace, name)
            shell.reaches(net.pod_ip("far"), "far", port=HIDDEN_PORT)
        net.settle()


class Switching:
    def test_turning_it_off_and_on_and_unpeering_restart_no_pod_and_leave_nothing(
        self, net, reused
    ):
        before, flags = restarts(net), ["--reuse-values", "--yes"]

        def peer(flag, check=True):
            command = "vk", "peer", net.name, *net.clusters, *flags, flag
            return net.lab.run(*command, timeout=400, check=check)

        def level(side):
            labels = getattr(net, side).get("namespace", net.homes[side])["metadata"]["labels"]
            return labels["pod-security.kubernetes.io/enforce"]

        with other_traffic(net):
            peer("--no-pod-ips")
            wait_for(lambda: all(map(net.is_as_before, net.nodes)))
            wait_for(lambda: not net.pod_ip("far") and not net.blocks("consumer"))
            assert set(map(level, net.homes)) == {"restricted"}
            # Helm refuses an object that is not its own, before it stores the new values.
            account = f"vk-{net.name}-router"
            for side, home in net.homes.items():
                getattr(net, side).kubectl("create", "serviceaccount", "--namespace", home, account)
            assert account in peer("--pod-ips", check=False).stderr
            assert set(map(level, net.homes)) == {"restricted"}
            for side, home in net.homes.items():
                getattr(net, side).delete("serviceaccount", account, home)
            net.settle()
            peer("--pod-ips")
            wait_for(lambda: net.pod_ip("far") and net.pod_ip("far-2"))
            works(net)
            net.settle()
            assert restarts(net) == before
            net.unpeer("--force")
            wait_for(lambda: all(map(net.is_as_before, net.nodes)))
        assert not net.traces()
        reused.close()
