"""`vk status` and `vk doctor` on a peering that works, and on faults of one server's cluster."""

import json

import pytest
import yaml

from tests.e2e.doctor.support import broken_at, diagnosis, doctor, healthy, status
from tests.lab import pod, server, wait_for
from tests.lab.manifests import resource
from tests.lab.pki import write_kubeconfig
from vk import __version__
from vk.identity.state import SERVERS
from vk.kube.permissions import rule
from vk.peering.rights import provider_rules

PROVIDER_CLUSTER_RULES = provider_rules("capacity")
PROVIDER_NAMESPACE_RULES = provider_rules("mapped")
RBAC = "rbac.authorization.k8s.io"


@pytest.fixture(scope="module")
def lab(new_lab):
    with new_lab(distro="k3s", servers=1, audit=True) as lab:
        yield lab


def grant(cluster, user, rules, namespace=None):
    kind = "Role" if namespace else "ClusterRole"
    binding = {"roleRef": {"apiGroup": RBAC, "kind": kind, "name": user}}
    binding["subjects"] = [{"apiGroup": RBAC, "kind": "User", "name": user}]
    cluster.apply(
        resource(f"{RBAC}/v1", kind, user, namespace, rules=rules),
        resource(f"{RBAC}/v1", f"{kind}Binding", user, namespace, **binding),
    )


def kubeconfig(cluster, path, user, *groups):
    access = cluster.servers[0].url, cluster.server_ca, cluster.client_ca.issue(user, groups)
    return write_kubeconfig(path, {cluster.name: access})


@pytest.mark.soak
def test_doctor_only_reads_and_says_what_it_could_not_try(lab, consumer, peering, tmp_path):
    file = kubeconfig(consumer, tmp_path / "config", "doctor", "system:masters")
    # The mirror pod's logs show that the kubelet API is reached, and nothing of the provider.
    summary = f"{peering.name} (vk): no fault found, but not tried: provider\n"
    wait_for(lambda: summary in lab.run("vk", "doctor", "--kubeconfig", file).stdout)

    peering.run_pod("hello", "echo hello")
    hops = healthy(lab, peering.name, "--kubeconfig", file)
    assert list(hops) == ["certificate", "process", "address", "tunnel", "kubelet", "provider"]
    assert {hop["result"] for hop in hops.values()} == {"ok"}
    events = [each for each in consumer.audit_events() if each["user"].get("username") == "doctor"]
    assert {each["verb"] for each in events} == {"get", "list"}


def test_status_is_the_same_as_a_table_json_and_yaml(lab, consumer, peering):
    peering.run_pod("hello", "echo hello")
    shown = json.loads(lab.run("vk", "status", "-o", "json").stdout)
    assert yaml.safe_load(lab.run("vk", "status", "-o", "yaml").stdout) == shown
    (found,) = shown["peerings"]
    until = min(found.pop("certificates").values())
    address = f"{consumer.servers[0].ip}:6443"
    assert found.pop("capacity")["pods"]["used"] == "1"
    conditions = {each["type"]: each["ok"] for each in found.pop("conditions")}
    assert all(conditions.values()) and {"Running", "TunnelsConnected"} < conditions.keys()
    assert found == {
        "name": peering.name,
        "kind": "vk",
        "ready": True,
        "tunnels": [{"server": address, "connected": True, "error": None, "via": None}],
        "providerReachable": True,
        "providerVersion": lab.provider.request("GET", "/version")["gitVersion"],
        "pods": {"running": 1, "total": 1},
        "held": {},
        "problems": [],
        "version": __version__,
        "namespaces": {peering.namespace: peering.remote_namespace},
        "options": [],
        "runOn": None,
    }
    rows = [line.split() for line in lab.run("vk", "status").stdout.splitlines()]
    assert [peering.name, "vk", "Ready", "1/1", "reachable", "1/1", until] in rows
    assert [peering.name, address, "up"] in rows


@pytest.mark.parametrize("command", ["status", "doctor"])
def test_unknown_name_lists_the_known_ones(lab, peering, command):
    done = lab.run("vk", command, "nope", check=False)
    assert done.returncode == 1 and f"It has: {peering.name}." in done.stderr


def test_provider_that_is_down_is_the_broken_hop(lab, provider, peering):
    peering.run_pod("hello", "echo hello")
    provider.servers[0].kill()
    try:
        broken_at(lab, peering.name, "provider", saying="cannot reach the provider")
        wait_for(lambda: status(lab, peering.name)["providerReachable"] is False)
    finally:
        provider.servers[0].start()


def test_revoked_provider_rights_are_named(lab, provider, peer, tmp_path):
    setup = rule("get create patch", "namespaces")
    grant(provider, "tenant", [*PROVIDER_CLUSTER_RULES, setup])
    remote = provider.create_namespace("tenant-tenant")
    grant(provider, "tenant", PROVIDER_NAMESPACE_RULES, remote)
    file = kubeconfig(provider, tmp_path / "config", "tenant")
    lab.consumer.create_namespace("tenant")
    peering = peer("--remote-kubeconfig", file, name="tenant", namespace="tenant")
    peering.run_pod("hello", "echo hello")

    provider.delete("rolebinding", "tenant", remote)
    assert "withdrawn" in broken_at(lab, "tenant", "provider", saying='"pods/log"')["remedy"]
    provider.delete("clusterrolebinding", "tenant")
    assert "withdrawn" in broken_at(lab, "tenant", "provider", saying='"namespaces"')["remedy"]


@pytest.mark.soak
def test_pods_start_while_the_providers_room_cannot_be_listed_and_the_doctor_says_so(
    lab, consumer, provider, peer, tmp_path
):
    others = [*PROVIDER_NAMESPACE_RULES, rule("get create patch", "namespaces")]
    grant(provider, "blind", [*PROVIDER_CLUSTER_RULES, *others])
    file = kubeconfig(provider, tmp_path / "config", "blind")
    peering = peer("--remote-kubeconfig", file)
    name, first = peering.name, consumer.get("node", peering.name)
    architecture = provider.get("node", provider.node.name)["status"]["nodeInfo"]["architecture"]

    def selector_of(pod):
        peering.run_pod(pod)
        return provider.get("pod", pod, peering.remote_namespace)["spec"]["nodeSelector"]

    # The daemon alone, as the chart runs it: an admin's `vk run` may check its rights first.
    peering.stop()
    grant(provider, "blind", others)
    peering.env = {"KUBECONFIG": str(tmp_path / "none")}
    peering.start()
    assert selector_of("known")["kubernetes.io/arch"] == architecture
    assert consumer.get("node", name)["status"]["capacity"] == first["status"]["capacity"]

    consumer.delete("node", name)
    peering.wait_until_ready()
    assert selector_of("again")["kubernetes.io/arch"] == architecture

    def only_the_cache_is_stale():
        """The Lease went with the Node, so at first vk may seem to have stopped."""
        problems = status(lab, name)["problems"]
        return len(problems) == 1 and "cache of the provider's nodes is stale" in problems[0]

    wait_for(only_the_cache_is_stale)
    found = diagnosis(lab, name)
    assert [each["name"] for each in found["problems"] + found["warnings"]] == ["cache", "capacity"]

    grant(provider, "blind", [*PROVIDER_CLUSTER_RULES, *others])
    wait_for(lambda: status(lab, name)["problems"] == [])
    cpu = first["status"]["capacity"]["cpu"]
    wait_for(lambda: consumer.get("node", name)["status"]["capacity"]["cpu"] == cpu)


@pytest.mark.soak
def test_node_is_ready_and_runs_pods_without_the_list_of_servers(lab, consumer, peer, tmp_path):
    peering = peer()
    peering.stop()
    (peering.state_dir / SERVERS).unlink(missing_ok=True)
    consumer.delete("clusterrolebinding", f"vk:{peering.name}")
    consumer.delete("rolebinding", f"vk:{peering.name}", "default")
    consumer.delete("node", peering.name)
    peering.env = {"KUBECONFIG": str(tmp_path / "none")}  # Or it would restore its grants.
    peering.flags += ["--remote-kubeconfig", lab.kubeconfig]
    peering.start()
    peering.run_pod("hello", "echo hello")
    assert wait_for(lambda: peering.kubectl("logs", "hello")) == "hello\n"
    assert "cannot follow the consumer's endpointslices in default" in peering.log()


@pytest.mark.soak
def test_kubelet_version_follows_an_upgrade_of_the_consumer(consumer, peering, monkeypatch):
    monkeypatch.setitem(server.VERSION_SUFFIXES, "k3s", "+k3s2")
    consumer.servers[0].restart()

    def version():
        return consumer.get("node", peering.name)["status"]["nodeInfo"]["kubeletVersion"]

    assert wait_for(lambda: version().endswith("+k3s2"))


@pytest.mark.soak
def test_address_that_clashes_with_a_pods_or_another_nodes_is_named(lab, consumer, peer):
    consumer.apply(pod("local"))
    ip = consumer.wait_ready("pod", "local")["status"]["podIP"]
    peering = peer("--node-ip", ip)
    broken_at(lab, peering.name, "address", saying="also the address of the pod default/local")
    consumer.delete("pod", "local", grace=0)
    assert wait_for(lambda: healthy(lab, peering.name))["kubelet"]["result"] == "ok"
    addresses = {"addresses": [{"type": "InternalIP", "address": ip}]}
    consumer.create(resource("v1", "Node", "leftover", status=addresses))
    broken_at(lab, peering.name, "address", saying="also the address of the node leftover")
    consumer.delete("node", "leftover")


@pytest.mark.soak
def test_dead_vk_has_no_tunnels_and_its_keys_say_why_it_cannot_return(lab, consumer, peer):
    peering = peer()
    peering.kill()
    assert "vk run" in broken_at(lab, peering.name, "process")["remedy"]
    shown = status(lab, peering.name)
    assert [tunnel["connected"] for tunnel in shown["tunnels"]] == [False]
    assert shown["providerReachable"] is None and "not running" in shown["problems"][0]

    consumer.delete("lease", peering.name, "kube-node-lease")  # Spares each look a wait.
    flags = peering.name, "--state-dir", peering.state_dir
    for authority, seconds, cause in (
        (consumer.client_ca, -60, "expired at"),
        (lab.stranger_ca, 3600, "rejects the certificate"),
    ):
        pair = authority.issue(f"system:node:{peering.name}", ["system:nodes"], seconds=seconds)
        (peering.state_dir / "client.pem").write_text(pair.cert.read_text() + pair.key.read_text())
        hops, broken = doctor(lab, *flags)
        assert broken == "certificate" and cause in hops[broken]["detail"]
    lab.run(*hops[broken]["remedy"].split("`")[1].split())
    assert doctor(lab, *flags)[1] == "process"
