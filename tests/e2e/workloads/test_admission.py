"""The provider's webhooks can neither hide a copy from vk nor hold up another namespace."""

import threading

import pytest

from tests.e2e.workloads.support import Side, config_map, mounted, sides_of, uid
from tests.e2e.workloads.webhooks import webhook
from tests.lab import holds, wait_for
from tests.lab.manifests import resource

KINDS = ("configmaps", "secrets", "services")


def replace_whole_maps(obj):
    """A common mistake in small webhooks. An object's name says which maps it suffers."""
    name = obj["metadata"]["name"]
    maps = [kind for kind in ("labels", "annotations") if kind in name]
    return [{"op": "add", "path": f"/metadata/{kind}", "value": {"team": "a"}} for kind in maps]


def test_marks_that_are_stripped_on_creation_are_put_back(lab, virtual, remote):
    names = ("labels", "annotations", "labels-annotations")
    with webhook(lab, remote, replace_whole_maps, KINDS):
        for name in names:
            spec = {"selector": {"app": name}, "ports": [{"port": 80}]}
            virtual.apply(config_map(name, key="1"), resource("v1", "Service", name, spec=spec))
            virtual.start(name, restartPolicy="Never", **mounted(c={"configMap": {"name": name}}))
        for name in names:
            virtual.ready(name)
            assert remote.get(name)["metadata"]["labels" if "labels" in name else "annotations"][
                "team"
            ]
            virtual.delete(name)
            virtual.delete(name, "service")
        for name in names:
            for kind in ("pod", "configmap", "service"):
                remote.gone(name, kind)


def test_pod_whose_marks_cannot_be_put_back_is_held_and_leaves_no_copy(lab, virtual, remote):
    with webhook(lab, remote, replace_whole_maps, KINDS, ("CREATE", "UPDATE")):
        virtual.start("lost-labels", restartPolicy="Never")
        virtual.apply(config_map("lost-annotations", key="1"))
        virtual.start("user", **mounted(c={"configMap": {"name": "lost-annotations"}}))
        virtual.event("lost-labels", "ProviderRefused", "vk/peering", "Pod")
        virtual.event("user", "ProviderRefused", "vk/uid", "ConfigMap")
        remote.gone("lost-labels")
        holds(lambda: not remote.find("lost-labels"), 2)
        assert not remote.find("lost-annotations", "configmap")
    virtual.ready("lost-labels"), virtual.ready("user")


@pytest.mark.parametrize("kind", ["labels", "annotations"])
def test_running_copy_that_loses_its_marks_runs_on_and_gets_them_back(virtual, remote, kind):
    name = f"stripped-{kind[0]}"
    virtual.start(name, restartPolicy="Never")
    virtual.ready(name)
    before = uid(remote.get(name))
    remote.patch(name, {"metadata": {kind: None}})
    wait_for(lambda: any(key.startswith("vk/") for key in remote.get(name)["metadata"][kind]))
    assert uid(remote.get(name)) == before
    assert virtual.get(name)["status"]["phase"] == "Running"


@pytest.mark.parametrize("grace", [None, 0])
def test_running_copy_that_stays_unmarked_goes_with_its_pod(lab, virtual, remote, grace):
    name = f"labels-{grace}".lower()
    virtual.start(name, restartPolicy="Never")
    virtual.ready(name)
    with webhook(lab, remote, replace_whole_maps, (), ("CREATE", "UPDATE")):
        remote.patch(name, {"metadata": {"annotations": {"touched": "1"}}})
        virtual.event(name, "ProviderRefused", "removes vk's labels")
        assert virtual.shell(name, "echo alive") == "alive\n"
        virtual.delete(name, grace=grace)
        virtual.gone(name)
        remote.gone(name)


def test_pod_that_runs_once_never_starts_without_its_gate_and_finalizer(lab, virtual, remote):
    def strip(obj):
        name = obj["metadata"]["name"]
        if name == "no-gate" and "schedulingGates" in obj["spec"]:
            return [{"op": "remove", "path": "/spec/schedulingGates"}]
        due = name.endswith("-finalizer")
        return [{"op": "add", "path": "/metadata/finalizers", "value": []}] if due else None

    with webhook(lab, remote, strip, (), ("CREATE", "UPDATE")):
        virtual.start("no-finalizer", "true", idle=False)
        virtual.event("no-finalizer", "ProviderRefused", "vk/unrecorded-result")
        virtual.start("no-gate", "true", idle=False)
        virtual.event("no-gate", "ProviderRefused", "vk/unrecorded on")
        for name in ("no-gate", "no-finalizer"):
            assert not remote.api.events(name, remote.namespace), "it was never scheduled"
    for name in ("no-gate", "no-finalizer"):
        virtual.phase(name, "Succeeded")
    with webhook(lab, remote, strip):
        virtual.start("late-finalizer", restartPolicy="Never")
        virtual.ready("late-finalizer")
    assert remote.get("late-finalizer")["metadata"]["finalizers"] == ["vk/unrecorded-result"]


@pytest.mark.soak
def test_refusals_that_differ_each_time_are_shown_and_not_retried_at_once(lab, virtual, remote):
    tries = {"refused": [], "gated": []}

    def refuse(obj):
        name = obj["metadata"]["name"]
        if name == "refused" or (name == "gated" and not obj["spec"].get("schedulingGates")):
            tries[name].append(obj)
            return f"no, request {len(tries[name])}"
        return None

    with webhook(lab, remote, refuse, (), ("CREATE", "UPDATE")):
        for name in tries:
            virtual.start(name, "true", idle=False)
        for name in tries:
            wait_for(lambda name=name: virtual.get(name)["status"]["reason"] == "ProviderRefused")
        holds(lambda: max(map(len, tries.values())) < 20, 3)
    for name in tries:
        virtual.phase(name, "Succeeded")


@pytest.mark.soak
def test_webhook_that_hangs_in_one_namespace_holds_up_no_other(lab, peer, namespace):
    peering = peer("--offload", namespace, "--pods", "500")
    stuck, remote = sides_of(peering)
    other = Side(lab.consumer, namespace, peering.name)
    release, hanging = threading.Event(), []

    def hang(obj):
        hanging.append(obj)
        release.wait(60)

    with webhook(lab, remote, hang):
        try:
            for number in range(100):
                stuck.start(f"held-{number}", metadata={"annotations": {"vk/node-selector": "a=b"}})
            wait_for(lambda: len(hanging) >= 16)
            other.start("job", "true", idle=False)
            other.phase("job", "Succeeded")
            assert len(hanging) < 100  # The job did not wait for its turn behind them all.
        finally:
            peering.kill()
            release.set()
