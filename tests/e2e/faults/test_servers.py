"""Three servers that stop, freeze, drop off the network and are replaced."""

import time
from contextlib import ExitStack

import pytest

from tests.e2e.faults.proxies import Balancer
from tests.e2e.faults.scene import kubeconfig_with
from tests.lab import holds, wait_for
from tests.lab.network import host_port

SOAK = pytest.mark.soak
FAILED_ATTEMPTS = 'vk_tunnel_connects_total{{node="{}",result="failed"}}'


@pytest.fixture(
    scope="module",
    params=[
        pytest.param({"distro": "rke2"}, id="rke2"),
        pytest.param({"distro": "k3s"}, id="k3s", marks=SOAK),
        pytest.param({"distro": "k3s", "ipv6": True}, id="k3s-ipv6", marks=SOAK),
    ],
)
def lab(request, new_lab):
    with new_lab(servers=3, **request.param) as lab:
        yield lab


def supervisor(server):
    return host_port(server.ip, server.supervisor_port)


def tunnels(site):
    """Each server that vk reports, with whether it has a tunnel."""
    return {each["server"]: each["connected"] for each in site.report()["tunnels"]}


def wait_for_one_tunnel_each(site):
    servers = site.consumer.servers
    wait_for(lambda: tunnels(site) == {supervisor(server): True for server in servers})
    wait_for(lambda: {server.sessions().count(site.name) for server in servers} == {1})


@pytest.mark.soak
def test_servers_out_of_reach_are_named_and_one_is_served_through_the_shared_address(scene):
    lab, consumer, machine = scene.lab, scene.consumer, scene.machine()
    site = scene.start(machine=machine, context="consumer-vip")
    holder = consumer.vip_holder
    hidden = [server for server in consumer.servers if server != holder]
    with ExitStack() as walls:
        for server in consumer.servers:
            walls.enter_context(lab.firewall(machine, server.host))
        site.restart(wait=False)
        wanted = {supervisor(server): server == holder for server in consumer.servers}
        wait_for(lambda: tunnels(site) == wanted)
        said = site.condition("TunnelsReady")["message"]
        assert [server for server in consumer.servers if supervisor(server) in said] == hidden
        site.check(holder)
    # The spare tunnel must go even while a client keeps a connection through it.
    wait_for(lambda: site.logs_work(holder) and "no longer needed" in site.log())
    wait_for_one_tunnel_each(site)
    site.check()


@SOAK
def test_servers_behind_a_balancer_are_all_served(scene):
    lab, machine = scene.lab, scene.machine()
    balancer = scene.enter_context(Balancer(lab))
    scene.enter_context(lab.firewall(machine, scene.consumer))
    # The servers' certificates do not have the balancer's address.
    through = {"server": f"https://{balancer.address}", "tls-server-name": "kubernetes"}
    site = scene.start(machine=machine, env=kubeconfig_with(lab, consumer=through))
    wait_for(lambda: "through the balancer" in site.condition("TunnelsReady")["message"])
    site.check()


@pytest.mark.soak
@pytest.mark.parametrize("fault", ["cut", pytest.param("frozen", marks=SOAK)])
def test_work_goes_on_while_the_server_in_use_is_silent(scene, fault):
    server, *others = scene.consumer.servers
    site = scene.start(context=server.context)
    with scene.lab.cut(site.machine, server) if fault == "cut" else server.frozen():
        since = time.monotonic()
        wait_for(lambda: "is away; using" in site.log())
        scene.record(f"the server in use is {fault}: another is used", since)
        wait_for(lambda: tunnels(site).get(supervisor(server)) is not True)
        scene.record(f"the server in use is {fault}: the Node reports no tunnel", since)
        site.check(*others)
        up = f"to {supervisor(server)} is up"
        before = site.log().count(up)
    with scene.timed(f"a {fault} server is back: logs work through it"):
        wait_for(lambda: site.log().count(up) > before)
        if fault == "cut":  # At the first try: the stale session has gone.
            assert site.logs_work(server)
        site.wait_for_logs(server)
    wait_for_one_tunnel_each(site)
    site.check()


@SOAK
def test_a_killed_server_has_a_tunnel_soon_after_it_is_back(scene):
    server, *others = scene.consumer.servers
    site = scene.start(context=server.context)
    server.kill()
    site.check(*others)
    server.start()
    with scene.timed("a killed server is back: logs work through it"):
        site.wait_for_logs(server)
    wait_for_one_tunnel_each(site)
    site.check()


@SOAK
@pytest.mark.parametrize("count", [1, 3])
def test_replaced_servers_are_let_go_and_new_ones_get_a_tunnel(scene, count):
    consumer = scene.consumer
    direct = scene.start(context=consumer.servers[0].context)
    sites = [direct] if count == 1 else [direct, scene.start(context="consumer-vip")]
    for turn, old in enumerate(consumer.servers[:count]):
        new = consumer.replace_server(old, clean=turn != 1)
        with scene.timed("a server is added: it has a tunnel"):
            wait_for(lambda: all(site.name in new.sessions() for site in sites))  # noqa: B023
        for site in sites:
            wait_for_one_tunnel_each(site)
            site.check()
    failed = FAILED_ATTEMPTS.format(direct.name)
    before = direct.metric(failed)
    holds(lambda: direct.metric(failed) <= before + 1, 12, "no retries but one under way")
    direct.restart()  # Its configured address leads nowhere now.
    direct.check()


@SOAK
def test_the_floating_address_finds_servers_that_were_all_replaced_while_vk_was_down(scene):
    site = scene.start(context="consumer-vip")
    site.stop()
    for old in scene.consumer.servers:
        scene.consumer.replace_server(old)
    site.start()
    wait_for_one_tunnel_each(site)
    site.check()
