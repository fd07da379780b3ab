"""--dynamic-namespaces, on a peering that one admin makes. CI runs only promises.py."""

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.doctor import support as doctor
from tests.e2e.labelled.promises import change
from tests.e2e.labelled.support import Labelled, as_node, bind, counterparts, show_logs
from tests.e2e.peering import support
from tests.e2e.peering.support import Installed, Reused, names
from tests.e2e.volumes.support import using
from tests.e2e.workloads.support import config_map, mounted, secret, uid
from tests.lab import holds, pod, unique, wait_for

pytestmark = [pytest.mark.timeout(900), pytest.mark.soak]
PLACES = 2


@pytest.fixture(scope="module")
def reused(lab):
    def install():
        edge = Installed(lab, "--volumes", f"--dynamic-namespaces={PLACES}", **LIGHT)
        edge.peer()
        return edge

    with Reused(install) as reused:
        yield reused


@pytest.fixture
def edge(reused):
    yield (edge := reused.get())
    show_logs(edge, edge.homes.values())
    for name in names(edge.consumer.list("namespace", labels=f"offload.vk/{edge.name}")):
        edge.consumer.delete("namespace", name)


def test_a_system_namespace_vks_own_and_a_value_that_is_no_mode_are_told_why_not(edge):
    for name, mode, why in (
        ("kube-public", "always", "kept for the system"),
        (edge.home, "always", "vk's own"),
        (edge.consumer.create_namespace(unique("typo")), "true", "not manual, overflow or always"),
    ):
        run = Labelled(edge, name)
        run.label(mode)
        try:
            assert why in run.told("LabelIgnored")
            path = f"/api/v1/namespaces/{name}/pods?dryRun=All"
            secure = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
            dropped = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
            tried = pod("any", securityContext=secure, container={"securityContext": dropped})
            assert "vk/virtual-node" not in str(edge.consumer.request("POST", path, tried)["spec"])
            role = f"vk:{edge.name}:offloaded:autonomy"
            user = {"kind": "User", "name": f"vk:autonomy:{edge.name}"}
            assert "only in offloaded" in bind(as_node(edge), name, role, user)
        finally:
            run.label(None)
    wait_for(lambda: not counterparts(edge))


def test_past_the_limit_pods_wait_until_a_place_is_free_or_the_limit_is_raised(edge):
    runs = [Labelled(edge, f"{unique('run')}-{n}") for n in range(PLACES + 2)]
    for run in runs[:PLACES]:
        run.make(pod("one")).ready("one")
    for run in runs[PLACES:]:
        assert f"all {PLACES} places" in run.make(pod("one")).told("NamespaceWaiting")
    assert runs[-1].held("one") == "NamespaceWaiting" and len(counterparts(edge)) == PLACES
    found = doctor.diagnosis(edge.lab, edge.name, "--remote-context=provider")
    assert not found["problems"] and runs[-1].namespace in str(found["warnings"])
    assert "Waiting: all" in edge.lab.run("vk", "status", edge.name).stdout

    runs[0].remove()
    runs[PLACES].ready("one")
    assert runs[-1].held("one") and len(counterparts(edge)) == PLACES
    before = edge.own_pods(), uid(runs[1].get("one"))
    change(edge, f"--dynamic-namespaces={PLACES + 1}")
    runs[-1].ready("one")
    change(edge, f"--dynamic-namespaces={PLACES}")
    assert (edge.own_pods(), uid(runs[1].ready("one"))) == before
    assert len(counterparts(edge)) == PLACES + 1


def test_taking_the_label_off_stops_new_pods_and_kills_none(edge):
    volume = mounted(settings={"configMap": {"name": "settings"}})
    run = Labelled(edge).make(config_map("settings", a="old"), pod("one", **volume))
    counterpart = run.counterpart()
    copy = uid(edge.provider.get("pod", "one", counterpart))
    edge.provider.create(config_map("the-admins"), counterpart)
    run.label(None)
    run.apply(secret("key", key="1"))
    run.start("late", runtimeClassName=edge.name, **mounted(key={"secret": {"secretName": "key"}}))
    assert run.held("late") == "NamespaceNotOffloaded"

    for replica in names(edge.replicas()):  # What it knows must outlast a restart.
        edge.consumer.delete("pod", replica, edge.home)
    run.apply(config_map("settings", a="new"))
    wait_for(lambda: edge.provider.get("configmap", "settings", counterpart)["data"]["a"] == "new")
    assert wait_for(lambda: run.shell("one", "echo here")) == "here\n"
    assert uid(edge.provider.get("pod", "one", counterpart)) == copy

    assert not edge.provider.find("secret", "key", counterpart)

    run.delete("one")
    wait_for(lambda: "ConfigMap the-admins" in edge.lab.run("vk", "status", edge.name).stdout)
    assert "deletionTimestamp" not in edge.provider.get("namespace", counterpart)["metadata"]
    edge.provider.delete("configmap", "the-admins", counterpart)
    edge.provider.wait_gone("namespace", counterpart)
    assert not run.find(f"vk:{edge.name}:offloaded:volumes", "rolebinding")
    run.label("manual")
    assert run.counterpart("late") == counterpart


def test_a_namespace_that_is_made_again_starts_empty_and_a_retained_volume_stays(edge):
    run = Labelled(edge).with_a_file("echo old >/data/file")
    old, volume = run.counterpart(), run.get("data", "pvc")["spec"]["volumeName"]
    edge.consumer.patch("pv", volume, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}})
    run.remove()
    run.gone(run.namespace, "namespace")
    assert run.with_a_file("ls /data; echo done").counterpart() != old
    assert wait_for(lambda: run.logs("one")) == "done\n"
    wait_for(lambda: old in str(doctor.diagnosis(edge.lab, edge.name)["warnings"]))

    edge.consumer.delete("pv", volume)  # The data is still the provider's to delete.
    wait_for(lambda: "holds PersistentVolumeClaim" in edge.lab.run("vk", "status").stdout)
    (kept,) = names(edge.provider.list("pvc", old))
    edge.provider.delete("pvc", kept, old)
    edge.provider.wait_gone("namespace", old)


def test_a_namespace_with_a_volume_can_be_named_only_with_its_counterpart(edge):
    run = Labelled(edge).with_a_file("echo kept >/data/file")
    counterpart, offload = run.counterpart(), ("vk", "offload", edge.name, "--yes")
    run.delete("one")
    run.gone("one")
    refused = support.refusal(edge.lab.run(*offload, run.namespace, check=False))
    assert f"as {run.namespace}={counterpart}," in refused

    edge.lab.run(*offload, f"{run.namespace}={counterpart}")
    run.start("two", "cat /data/file", **using("data"))
    assert run.counterpart("two") == counterpart
    assert wait_for(lambda: run.logs("two")) == "kept\n"
    run.remove()
    run.gone(run.namespace, "namespace")
    wait_for(lambda: not edge.provider.list("pvc", counterpart))
    edge.lab.run(*offload, run.namespace, "--remove")
    edge.provider.wait_gone("namespace", counterpart)


def test_lost_lists_and_a_deletion_while_vk_is_away_harm_nothing_and_leave_nothing(edge):
    def scale(replicas):
        edge.consumer.patch("deployment", edge.home, {"spec": {"replicas": replicas}}, edge.home)
        wait_for(lambda: len(edge.replicas()) == replicas)

    stays, goes = Labelled(edge).make(pod("one")), Labelled(edge).with_a_file("true")
    kept, cleared = stays.counterpart(), goes.counterpart()
    copy = uid(edge.provider.get("pod", "one", kept))
    scale(0)
    goes.delete("one", grace=0)
    goes.remove()
    goes.gone(goes.namespace, "namespace")
    edge.consumer.delete("configmap", f"vk-{edge.name}-counterparts", edge.home)
    for name in ("requests", "counterparts"):
        edge.provider.delete("configmap", f"vk-{edge.name}-{name}", edge.homes["provider"])
    holds(lambda: counterparts(edge) >= {kept, cleared}, 3)
    scale(1)
    edge.provider.wait_gone("namespace", cleared)
    assert uid(edge.provider.get("pod", "one", kept)) == copy and stays.ready("one")
    stays.start("two")
    assert stays.counterpart("two") == kept


def test_the_flag_goes_only_with_the_last_pod_and_unpeer_leaves_nothing(edge, reused):
    run = Labelled(edge).make(pod("one"))
    run.ready("one")
    refused = support.refusal(change(edge, "--dynamic-namespaces=0", check=False))
    assert "keep --dynamic-namespaces" in refused
    run.delete("one")
    run.gone("one")
    change(edge, "--dynamic-namespaces=0")
    assert "lacks --dynamic-namespaces" in run.told("DynamicNamespacesOff")
    wait_for(lambda: not counterparts(edge))
    assert "vk/virtual-node" not in str(run.start("here")["spec"])

    change(edge, "--dynamic-namespaces=1")
    run.start("one")
    run.counterpart()
    edge.unpeer("--force")
    run.remove()
    wait_for(lambda: edge.traces() == [])
    reused.close()


def test_vk_run_says_that_the_label_does_nothing(peering):
    run = Labelled(peering).make()
    assert "`vk run` cannot have it" in run.told("DynamicNamespacesOff")
    run.remove()
