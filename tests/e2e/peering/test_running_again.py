"""`vk run` over a peering that exists: upgrades, repairs and changed options."""

import json
import time

import pytest

from tests.e2e.peering import support
from tests.e2e.peering.support import granted, make_as_released, refusal
from tests.lab import Peering, unique, wait_for
from tests.lab.manifests import resource
from vk.agent.rules import ENFORCE
from vk.install import preflight
from vk.kube import kubeconfig, permissions
from vk.kube.api import Api
from vk.peering.layout import PeeringSide
from vk.peering.rights import provider_rules

RBAC = "rbac.authorization.k8s.io"
NEEDED = provider_rules("mapped")


def test_a_plain_restart_brings_an_old_or_damaged_peering_up_to_date(peer, consumer, provider):
    peering = peer("--node-label=example.com/gpu=a100")
    name, role = peering.name, f"vk:{peering.name}"
    assert consumer.get("node", name)["metadata"]["labels"]["example.com/gpu"] == "a100"
    wanted = granted(consumer, name)
    peering.stop()
    make_as_released(consumer, name)
    consumer.patch("node", name, {"metadata": {"annotations": {"vk/unpeering": "true"}}})

    peering.flags += ["--kubeconfig=/missing", "--remote-node-selector=pool=none"]
    peering.start()
    for lack in (f"RuntimeClass {name} is not as", f"ClusterRole {role} is not as", "pool="):
        assert lack in peering.log()
    assert "vk/unpeering" not in consumer.get("node", name)["metadata"]["annotations"]
    del peering.flags[-2:]
    peering.restart()
    assert granted(consumer, name) == wanted

    peering.stop()
    binding = consumer.get("rolebinding", role)
    consumer.delete("rolebinding", role)
    other = {"roleRef": {"apiGroup": RBAC, "kind": "ClusterRole", "name": "view"}}
    consumer.create(binding | other | {"metadata": {"name": role}})
    consumer.delete("role", role)
    consumer.delete("validatingadmissionpolicybinding", f"vk-{name}-tolerations")
    provider.patch("namespace", peering.remote_namespace, {"metadata": {"labels": {ENFORCE: None}}})
    # Earlier releases had a Role and a binding in each offloaded namespace.
    old = {"metadata": {"name": f"{role}:autonomy", "labels": {"vk/peering": name}}}
    reference = {"roleRef": binding["roleRef"] | {"name": f"{role}:autonomy"}}
    for each in (resource(f"{RBAC}/v1", "Role", "") | old, binding | old | reference):
        consumer.create(each, peering.namespace)
    peering.start()
    assert consumer.get("role", role)["rules"]
    assert consumer.get("rolebinding", role)["roleRef"] == binding["roleRef"]
    assert consumer.find("validatingadmissionpolicybinding", f"vk-{name}-tolerations")
    wait_for(
        lambda: provider.get("namespace", peering.remote_namespace)["metadata"]["labels"][ENFORCE]
    )
    consumer.wait_gone("role", f"{role}:autonomy", peering.namespace)
    assert bound(peering, peering.namespace) == ["autonomy"]


def bound(peering, namespace):
    """The last word of the name of each of the peering's RoleBindings in the namespace."""
    found = peering.consumer.list("rolebinding", namespace, labels=f"vk/peering={peering.name}")
    return sorted(each["metadata"]["name"].rpartition(":")[2] for each in found)


def test_each_offloaded_namespace_has_its_bindings_whenever_it_exists(peer, consumer):
    late, both = unique("late"), ["autonomy", "volumes"]
    peering = peer("--volumes", f"--offload={late}")
    for _ in range(2):
        consumer.wait_gone("namespace", late)
        consumer.create_namespace(late)
        wait_for(lambda: bound(peering, late) == both)
        consumer.delete("namespace", late)

    name, namespace = f"vk:{peering.name}:offloaded:autonomy", peering.namespace
    wanted = consumer.get("rolebinding", name, namespace)["subjects"]
    consumer.patch("rolebinding", name, {"subjects": [{"kind": "User", "name": "x"}]}, namespace)
    wait_for(lambda: consumer.get("rolebinding", name, namespace)["subjects"] == wanted)
    consumer.delete("rolebinding", name, namespace)
    wait_for(lambda: bound(peering, namespace) == both)


@pytest.mark.soak
def test_other_flags_are_refused_beside_a_running_vk_and_announced_after_it(
    lab, peer, consumer, tmp_path
):
    dropped = consumer.create_namespace(unique("dropped"))
    peering = peer("--volumes", f"--offload={dropped}")
    wait_for(lambda: bound(peering, dropped))
    before = granted(consumer, peering.name)
    peering.flags.clear()
    second = [*peering.command, "--port=0", "--metrics-port=0", f"--state-dir={tmp_path}"]
    assert "with --volumes, --offload " in refusal(lab.run(*second, check=False))
    assert granted(consumer, peering.name) == before

    peering.restart()
    assert f"removing what {peering.name} had for --volumes" in peering.log()
    assert not consumer.find("storageclass", peering.name)
    assert not consumer.find("clusterrolebinding", f"vk:{peering.name}:persistent-volumes")
    wait_for(lambda: bound(peering, peering.namespace) == ["autonomy"])
    wait_for(lambda: bound(peering, dropped) == [])
    consumer.delete("namespace", dropped)


def test_a_provider_namespace_is_never_without_a_pod_security_level(peer, provider):
    start = provider.request("GET", "/api/v1/namespaces")["metadata"]["resourceVersion"]
    peering = peer("--pod-security=privileged")
    peering.flags.clear()
    peering.restart()
    query = (
        f"watch=1&resourceVersion={start}&timeoutSeconds=1&labelSelector=vk/peering={peering.name}"
    )
    history = wait_for(lambda: provider.kubectl("get", "--raw", f"/api/v1/namespaces?{query}"))
    states = [json.loads(line)["object"]["metadata"] for line in history.splitlines()]
    assert [each["labels"].get(ENFORCE) for each in states] == ["privileged", "baseline"]
    probes = provider.list("namespace", labels="vk/probe")
    assert all("deletionTimestamp" in each["metadata"] for each in probes)


@pytest.mark.soak
def test_a_providers_stricter_default_is_kept(new_lab):
    with new_lab(provider_pod_security="restricted") as lab, Peering(lab) as peering:
        labels = lab.provider.get("namespace", peering.remote_namespace)["metadata"]["labels"]
        assert labels[ENFORCE] == "restricted"


def guest(provider, namespaces):
    """A kubeconfig with the rights that `vk run` asks for, in these namespaces."""
    user = provider.create_namespace(unique("guest"))
    subjects = [{"kind": "ServiceAccount", "name": "default", "namespace": user}]
    across = [*provider_rules("capacity"), permissions.rule("get", "namespaces")]
    places = {"across": (across, [None]), "within": (NEEDED, namespaces)}
    for suffix, (rules, where) in places.items():
        name = f"{user}-{suffix}"
        provider.apply(resource(f"{RBAC}/v1", "ClusterRole", name, rules=rules))
        role = {"apiGroup": RBAC, "kind": "ClusterRole", "name": name}
        for namespace in where:
            kind = "RoleBinding" if namespace else "ClusterRoleBinding"
            binding = resource(f"{RBAC}/v1", kind, name, roleRef=role, subjects=subjects)
            provider.create(binding, namespace)
    return support.acting_as(provider, token=provider.token("default", user)).kubeconfig


@pytest.mark.soak
def test_a_provider_user_needs_its_rights_only_in_the_mapped_namespaces(lab, provider, namespace):
    peering = Peering(lab, namespace=namespace)
    theirs = provider.create_namespace(peering.remote_namespace)
    peering.flags += [f"--remote-kubeconfig={guest(provider, [theirs])}", "--remote-context=it"]
    message = refusal(lab.run(*peering.command, "--offload=default=default", check=False))
    assert "lacks permission to get pods, " in message and "in the namespace default" in message
    with peering:
        peering.run_pod("runs")
    provider.delete("namespace", theirs)


@pytest.mark.soak
async def test_the_preflight_of_500_namespaces_takes_a_few_requests_for_each(new_lab):
    with new_lab(audit=True) as lab:
        mapped = {f"many-{number}": f"theirs-{number}" for number in range(500)}
        for name in mapped.values():
            lab.provider.create(resource("v1", "Namespace", name))
        limited = kubeconfig.load("provider", str(guest(lab.provider, mapped.values())))
        began = time.monotonic()
        async with (
            Api(kubeconfig.load("consumer", str(lab.kubeconfig))) as admin,
            Api(limited) as remote,
        ):
            uid = (await preflight.check_cluster(admin, [])).uid
            cluster = await preflight.check_cluster(remote, [], consumer_id=uid)
            await preflight.check_name(admin, "edge", cluster)
            await permissions.require_in_each(remote, NEEDED, mapped.values())
            await preflight.check_consumer(PeeringSide(admin, "edge", uid), mapped, {})
            await preflight.check_provider(PeeringSide(remote, "edge", uid), mapped)
        print(f"the preflight of 500 namespaces: {time.monotonic() - began:.1f} s")
        ours = [e for e in lab.provider.audit_events() if e.get("userAgent", "").startswith("vk/")]
        assert 500 < len({event["auditID"] for event in ours}) < 5 * 500
