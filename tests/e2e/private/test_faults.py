"""The link's faults. After each, logs work again by themselves, and the pod is the same."""

import hashlib
import re
import time
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from tests.e2e.peering.support import Reused, names, refusal
from tests.e2e.private.support import (
    agents,
    container_of,
    link_condition,
    private,
    report,
    secret,
    show_logs,
)
from tests.lab import holds, wait_for
from tests.lab.manifests import condition, resource

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]
MIB = 1 << 20


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(distro="k3s", servers=1) as lab:
        yield lab


@contextmanager
def installed(lab):
    with private(lab, "--dial-from=provider", "--certificate-lifetime=600") as edge:
        edge.peer()
        edge.run_pod("hello", "echo hello")
        yield edge


@pytest.fixture(scope="module")
def reused(lab):
    with Reused(lambda: installed(lab)) as reused:
        yield reused


@pytest.fixture
def edge(reused):
    edge = reused.get()
    before = container_of(edge, "hello")
    yield edge
    try:
        wait_for(lambda: edge.kubectl("logs", "hello") == "hello\n" and link_condition(edge)["ok"])
        edge.consumer.wait_ready("node", edge.name)
        assert container_of(edge, "hello") == before
    finally:
        show_logs(edge)


def leader(edge):
    lease = edge.consumer.get("lease", edge.name, "kube-node-lease")
    return lease["spec"]["holderIdentity"].rpartition("_")[0]


def kill(cluster, pod):
    """SIGKILL the pod's container, which its kubelet then starts again."""
    container = pod["status"]["containerStatuses"][0]["containerID"].rpartition("/")[2]
    cluster.node.ctr("tasks", "kill", "--signal=KILL", container)


def test_each_agent_stays_under_50_mib(edge):
    def resident(process):
        with suppress(OSError):
            if (process / "cmdline").read_text().endswith(f"\0agent\0{edge.name}\0"):
                return int(re.search(r"VmRSS:\s+(\d+)", (process / "status").read_text())[1]) << 10
        return None

    sizes = list(filter(None, map(resident, Path("/proc").glob("[0-9]*"))))
    print("the agents have", *(f"{size / MIB:.1f} MiB" for size in sizes))
    assert len(sizes) == 2 and max(sizes) < 50 * MIB


def test_a_cut_link_is_reported_and_comes_back(edge, lab):
    with lab.cut(lab.provider, lab.consumer):
        wait_for(lambda: link_condition(edge)["reason"] == "NoLink")
        assert "no link" in lab.run("vk", "status", edge.name, check=False).stdout
        assert all(condition(pod)["status"] == "True" for pod in edge.replicas() + agents(edge))


@pytest.mark.parametrize("side", ["consumer", "provider"])
def test_an_api_server_restarts(edge, side):
    server = getattr(edge, side).servers[0]
    server.kill()
    server.start()


def test_both_agents_are_killed(edge):
    for pod in agents(edge):
        kill(edge.provider, pod)
    wait_for(lambda: all(p["status"]["containerStatuses"][0]["restartCount"] for p in agents(edge)))


@pytest.mark.parametrize(("side", "suffix"), [("provider", "-agent"), ("consumer", "")])
def test_a_rollout_of_the_agent_or_of_vk_leaves_the_node_ready(edge, side, suffix):
    cluster, home = getattr(edge, side), edge.homes[side]
    replicas = partial(agents, edge) if side == "provider" else edge.replicas
    old = names(replicas())
    ready = condition(edge.consumer.get("node", edge.name))
    cluster.kubectl("-n", home, "rollout", "restart", f"deployment/vk-{edge.name}{suffix}")
    wait_for(lambda: not old & names(replicas()), timeout=180)
    wait_for(lambda: edge.kubectl("logs", "hello") == "hello\n")
    after = condition(edge.consumer.get("node", edge.name))
    assert (after["status"], after["lastTransitionTime"]) == ("True", ready["lastTransitionTime"])


def test_the_leader_is_killed(edge):
    first = wait_for(lambda: leader(edge))
    kill(edge.consumer, edge.consumer.get("pod", first, edge.home))
    edge.run_pod("after-a-kill")


def test_a_replica_with_no_link_leaves_the_lease_and_the_tunnels_to_the_other(edge, lab):
    first = wait_for(lambda: leader(edge))
    address = edge.consumer.get("pod", first, edge.home)["status"]["podIP"]
    rule = f"FORWARD --destination {address} --protocol tcp --dport 443 --jump DROP".split()
    lab.run("iptables", "--insert", *rule, host=edge.consumer.node.name)
    try:
        wait_for(lambda: leader(edge) not in ("", first))
        wait_for(lambda: all(edge.kubectl("logs", "hello") == "hello\n" for _ in range(8)))
        wait_for(lambda: report(edge)["replica"].startswith(leader(edge)))
        edge.run_pod("meanwhile")
    finally:
        lab.run("iptables", "--delete", *rule, host=edge.consumer.node.name)

    # The first replica must be able to take over again.
    edge.consumer.delete("pod", leader(edge), edge.home)
    edge.run_pod("afterwards")


def test_the_agents_token_is_renewed_over_the_link(edge):
    first = secret(edge, "provider", "accepted")["token"]
    wait_for(lambda: secret(edge, "provider", "accepted")["token"] != first, timeout=120)


def test_a_spent_join_secret_revives_nothing_and_vk_peer_joins_again(edge):
    name, home = f"vk-{edge.name}", edge.homes["provider"]
    spent = edge.provider.get("secret", f"{name}-join", home)["data"]
    edge.consumer.delete("secret", f"{name}-accepted", edge.home)
    wait_for(lambda: link_condition(edge)["reason"] == "NotJoined")
    for each in ("join", "accepted"):
        edge.provider.delete("secret", f"{name}-{each}", home)
    edge.provider.create(resource("v1", "Secret", f"{name}-join", home, data=spent))
    holds(lambda: not link_condition(edge)["ok"], 5)

    edge.lab.run("vk", "peer", edge.name, "--reuse-values", timeout=300)


def test_vk_peer_joins_again_at_once_after_the_consumer_has_revoked_the_agent(edge):
    edge.consumer.delete("secret", f"vk-{edge.name}-accepted", edge.home)
    edge.lab.run("vk", "peer", edge.name, "--reuse-values", timeout=300)


def test_an_address_that_the_provider_cannot_reach_is_refused_and_changes_nothing(edge, lab):
    pods, closed = edge.own_pods(), f"https://{lab.consumer.servers[0].ip}:6444"
    command = "vk", "peer", edge.name, "--reuse-values", f"--server={closed}", "--yes"
    error = refusal(lab.run(*command, timeout=300, check=False))
    assert f"cannot reach the consumer at {closed}" in error
    wait_for(lambda: edge.own_pods() == pods)


def test_a_slow_reader_gets_the_whole_of_a_large_stream(edge):
    edge.run_pod("large", f"head -c {24 * MIB} /dev/urandom >/file; md5sum /file")
    wanted = wait_for(lambda: edge.kubectl("logs", "large")).split()[0]
    received = hashlib.md5()
    # It lingers, as output that is unread at exit is often lost, even straight from the provider.
    command = "exec", "-n", edge.namespace, "large", "--", "sh", "-c", "cat /file; sleep 20"
    with edge.consumer.start_kubectl(*command) as cat:
        while data := cat.stdout.read(MIB):
            received.update(data)
            time.sleep(0.5)  # This is the slow reader.
    assert received.hexdigest() == wanted
