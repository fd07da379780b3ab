"""What the network survives, and what vk says about it."""

import time
from contextlib import ExitStack

import pytest

from tests.e2e.doctor import support as doctor
from tests.e2e.network.scene import GATEWAY_SLICES
from tests.e2e.peering.support import names, refusal
from tests.lab import holds, wait_for

SIDES = pytest.mark.parametrize("side", ["consumer", "provider"])
HELD = 12  # Connections from each side.
# Longer than every timer on the way: an API server's 60 s, and the gateway's 30 s and 60 s.
IDLE_SECONDS = 150
GATEWAY_MEMORY = 256 << 20


def link(net):
    return doctor.status(net.lab, net.name)["network"]["link"]


def stays_local(net):
    """Wait until each side uses only its own pods, and is refused where it has none."""
    net.near.reaches("web", "near")
    net.far.reaches("web", "far", "far-2")
    net.near.is_refused("far")
    net.far.is_refused("near")
    net.far_2.reaches("far.peers", "far", port=8000)


class Health:
    def test_status_shows_the_link_and_doctor_follows_a_connection(self, net):
        wait_for(lambda: link(net) == "up")
        assert "NETWORK" in net.lab.run("vk", "status", net.name).stdout
        hops = wait_for(lambda: doctor.healthy(net.lab, net.name))
        assert {hops[name]["result"] for name in ("link", "to-pod", "to-consumer", "dns")} == {"ok"}


class Faults:
    def test_during_a_cut_each_side_goes_on_alone(self, net):
        with net.lab.cut(net.consumer, net.provider):
            stays_local(net)
            assert net.far.get(f"near.{net.namespace}.svc.provider.vk") == {"tenant": 1}
        net.settle()

    @pytest.mark.parametrize("side", ["consumer", pytest.param("provider", marks=pytest.mark.soak)])
    def test_killing_a_gateway_breaks_only_its_own_connections(self, net, side):
        def carried():
            pods = net.gateways(side)
            counts = [net.gateway_status(side, each)["connections"] for each in pods]
            assert sum(counts) == 2 * HELD, counts
            # The busier one, unless that would leave no connection to survive.
            return max(zip(counts, pods, strict=True), key=lambda pair: pair[0] % (2 * HELD))

        with net.near.calling("hold", "far", HELD) as a, net.far.calling("hold", "near", HELD) as b:
            own, victim = wait_for(carried)
            container = victim["status"]["containerStatuses"][0]["containerID"].partition("//")[2]
            getattr(net, side).node_of(victim).ctr("tasks", "kill", "--signal=SIGKILL", container)
            assert a() + b() == 2 * HELD - own
        net.settle()


class SlowFaults:
    @pytest.mark.parametrize("seconds", [5, 45])
    def test_new_connections_work_within_five_seconds_of_a_cuts_end(self, net, seconds):
        cut = net.lab.cut(net.consumer, net.provider)
        with ExitStack() as stack:
            with cut:
                stays_local(net)
                holds(lambda: "near" not in net.far.get("near", timeout=1), seconds)
                waiting = [
                    stack.enter_context(shell.calling("first_answer", server))
                    for shell, server in map(net.ends, ("near", "far"))
                ]
            ended = time.time()
            delays = [finish() - ended for finish in waiting]
        print(f"after a cut of {seconds} s, each direction took {delays} s")
        net.settle()
        assert max(delays) < 5

    def test_the_provider_goes_on_through_a_restart_during_a_cut(self, net):
        with net.lab.cut(net.consumer, net.provider):
            old = names(net.gateways("provider"))
            for name in old:
                net.provider.delete("pod", name, net.homes["provider"])
            for name in old:
                net.provider.wait_gone("pod", name, net.homes["provider"])
            stays_local(net)
        net.settle()

    @SIDES
    def test_replacing_the_gateways_fails_no_request(self, net, side):
        cluster, old = getattr(net, side), names(net.gateways(side))
        deployment = f"deployment/vk-{net.name}-gateway"
        with net.near.calling("load", "far") as out, net.far.calling("load", "near") as back:
            cluster.kubectl("--namespace", net.homes[side], "rollout", "restart", deployment)
            for name in old:
                cluster.wait_gone("pod", name, net.homes[side], timeout=180)
            seen = out(), back()
        net.settle()
        assert [list(each) for each in seen] == [["far"], ["near"]], seen

    def test_idle_connections_stay_open(self, net):
        with net.near.calling("hold", "far", 2) as a, net.far.calling("hold", "near", 2) as b:
            time.sleep(IDLE_SECONDS)
            assert (a(), b()) == (2, 2)

    def test_many_stalled_readers_take_a_bounded_amount_of_memory(self, net):
        def is_bounded():
            sizes = [net.metric(side, "process_resident_memory_bytes") for side in net.homes]
            return all(0 < size < GATEWAY_MEMORY for each in sizes for size in each)

        with net.near.calling("stall", "far", 200):
            holds(is_bounded, 15)
            assert net.near.get("far", count=10) == {"far": 10}
        net.settle()

    def test_status_and_doctor_name_a_side_without_gateways(self, net):
        def scale(replicas):
            deployment = f"vk-{net.name}-gateway"
            patch = {"spec": {"replicas": replicas}}
            net.provider.patch("deployment", deployment, patch, net.homes["provider"])

        scale(0)
        try:
            wait_for(lambda: link(net) == "down")
            doctor.broken_at(net.lab, net.name, "link")
            net.near.reaches("web", "near")
        finally:
            scale(2)
            net.settle()


class Ending:
    def test_the_network_cannot_be_turned_off_while_pods_use_its_dns(self, net):
        message = refusal(net.peer("--yes", check=False))
        assert "--network" in message and "far" in message
        assert net.far.get("near") == {"near": 1}

    def test_unpeer_leaves_nothing_on_users_services(self, net, reused, request):
        request.addfinalizer(reused.close)

        def services():
            return [net.consumer.get("service", n, net.namespace) for n in ("web", "far", "peers")]

        before = services()
        assert net.slices()
        net.unpeer("--force")
        for cluster in (net.consumer, net.provider):
            ours = f"{GATEWAY_SLICES},vk/peering={net.name}"
            wait_for(lambda c=cluster, ours=ours: not c.list("endpointslice", labels=ours))
        assert net.slices() == []
        wait_for(lambda: net.traces() == [], "the last namespace to go")
        assert services() == before
        net.near.reaches("web", "near")
