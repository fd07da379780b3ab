"""Pods follow their peering's namespaces and options as these change, with no restart.

In most tests `Pods` runs in this process, with an account that has rights only where the test, in
the agent's place, has granted them.
"""

import contextlib

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import Installed
from tests.e2e.workloads.replicas import World
from tests.e2e.workloads.support import Side, config_map, mounted, uid
from tests.lab import ApiError, holds, unique, wait_for
from tests.lab.manifests import condition, resource
from vk.copies import sweep, watches
from vk.copies.references import token_secret
from vk.pods import progress
from vk.reflect import config

NEVER = 3600.0
RBAC = "rbac.authorization.k8s.io"
SETTINGS = mounted(settings={"configMap": {"name": "settings"}})


class Granting(World):
    def __init__(self, lab, stack, namespace):
        super().__init__(lab, stack, namespace)
        self.home = self.new_remote().namespace

    def replica(self, **keywords):
        return super().replica(token=self.lab.provider.token("default", self.home), **keywords)

    def grant(self, remote):
        role = {"apiGroup": RBAC, "kind": "ClusterRole", "name": "cluster-admin"}
        account = {"kind": "ServiceAccount", "name": "default", "namespace": self.home}
        remote.apply(resource(f"{RBAC}/v1", "RoleBinding", "vk", roleRef=role, subjects=[account]))


@pytest.fixture
def world(lab, namespace, monkeypatch):
    """A held pod soon stops being retried, so only the change itself can start it."""
    monkeypatch.setattr(progress.Progress, "next_retry", slow_down(progress.Progress.next_retry))
    monkeypatch.setattr(config, "SHORTEST_POLL", 1.0)
    monkeypatch.setattr(sweep, "REST", 1.0)
    monkeypatch.setattr(watches, "IDLE", 1.0)
    with contextlib.ExitStack() as stack:
        yield Granting(lab, stack, namespace)


def slow_down(next_retry):
    """Keep only the first few retries, during which a refusal is not reported."""
    return lambda self: wait if (wait := next_retry(self)) < 5 else NEVER


def service(name):
    return resource("v1", "Service", name, spec={"ports": [{"port": 80}]})


def offloaded(side, name):
    return condition(side.get(name), "vk/Offloaded").get("reason")


def make_again(side):
    side.api.delete("namespace", side.namespace)
    side.api.wait_gone("namespace", side.namespace)
    side.api.create_namespace(side.namespace)


def test_held_job_runs_once_its_namespace_is_added_and_granted(world):
    local, remote = world.local, world.remote
    local.apply(service("web"), config_map("settings", key="1"))
    world.start("job", "true", idle=False, **SETTINGS)
    replica = world.replica(namespaces={})
    wait_for(lambda: offloaded(local, "job") == "NamespaceNotOffloaded")
    toleration = {"key": "added", "operator": "Exists"}
    replica.change(world.mapping, remote_tolerations=(toleration,))
    wait_for(lambda: offloaded(local, "job") == "ProviderRefused")
    world.grant(remote)
    local.phase("job", "Succeeded")
    assert toleration in remote.get("job")["spec"]["tolerations"]
    assert remote.find("web", "service")
    creates = ("POST", f"/api/v1/namespaces/{remote.namespace}/pods")
    assert replica.provider.writes.count(creates) == 1


def test_removed_namespace_takes_no_new_pod_and_its_running_one_is_served(world):
    local, remote, moved = world.local, world.remote, world.new_remote()
    world.grant(remote)
    world.grant(moved)
    local.apply(config_map("settings", key="1"))
    token = token_secret(uid(world.start("old", restartPolicy="Never", **SETTINGS)))
    replica = world.replica()
    local.ready("old")
    before = uid(remote.get("old"))

    def is_served(value):
        local.apply(config_map("settings", key=value), service(f"web-{value}"))
        remote.delete(token, "secret")
        wait_for(lambda: remote.get("settings", "configmap")["data"] == {"key": value})
        wait_for(lambda: remote.find(f"web-{value}", "service") and remote.find(token, "secret"))
        assert local.get("old")["status"]["phase"] == "Running"
        return uid(remote.get("old")) == before

    replica.change({})
    wait_for(lambda: offloaded(local, "old") == "NamespaceNoLongerOffloaded")
    world.start("new", **SETTINGS)
    wait_for(lambda: offloaded(local, "new") == "NamespaceNotOffloaded")
    assert is_served("2")

    replica.stop()
    replica = world.replica(namespaces={})  # It learns of the namespace from the pod's record.
    replica.change({local.namespace: moved.namespace})
    local.ready("new")
    assert is_served("3")
    wait_for(lambda: moved.get("settings", "configmap")["data"] == {"key": "3"})
    assert not remote.find("new") and not moved.find("old")

    local.delete("old")
    for name, kind in (("old", "pod"), (token, "secret"), ("settings", "configmap")):
        remote.gone(name, kind)
    local.gone("old")


def test_pod_whose_rights_are_withdrawn_neither_fails_nor_holds_up_another(world, monkeypatch):
    local, remote, other_remote = world.local, world.remote, world.new_remote()
    other = Side(local.api, local.api.create_namespace(unique("other")))
    world.stack.callback(local.api.delete, "namespace", other.namespace)
    world.grant(remote)
    world.grant(other_remote)
    world.start("job", restartPolicy="Never")
    first = world.replica()
    local.ready("job")
    before = uid(remote.get("job"))
    first.stop()
    remote.delete("vk", "rolebinding")

    # A new leader looks at a pod several times at once, which can use up its short retries.
    monkeypatch.setattr(progress.Progress, "next_retry", lambda _: NEVER)
    only_other = {other.namespace: other_remote.namespace, "absent": unique("absent")}
    replica = world.replica(namespaces=only_other)
    other.start("web", nodeName=world.node)
    other.ready("web")
    wait_for(lambda: offloaded(local, "job") == "NamespaceNoLongerOffloaded")
    assert local.get("job")["status"]["phase"] == "Running"

    replica.change(only_other | world.mapping)
    world.grant(remote)
    wait_for(lambda: offloaded(local, "job") == "Offloaded")
    assert uid(remote.get("job")) == before
    local.delete("job")
    remote.gone("job")


def test_providers_namespace_that_is_made_again_gets_pods_services_and_a_new_owner(world):
    local, remote = world.local, world.remote
    world.grant(remote)
    local.apply(service("web"), config_map("settings", key="1"))
    world.replica()
    template = {"nodeName": world.node, **SETTINGS}
    local.control("Deployment", "web", template=template)
    first = wait_for(lambda: local.pods("web"))[0]["metadata"]["name"]
    local.ready(first)

    make_again(remote)
    local.phase(first, "Failed")  # Although vk may no longer ask for its copy.
    world.grant(remote)
    (copy,) = wait_for(lambda: remote.pods("web"))
    local.ready(copy["metadata"]["name"])
    (owner,) = copy["metadata"]["ownerReferences"]
    assert owner["uid"] == uid(remote.api.get("namespace", remote.namespace))
    wait_for(lambda: remote.find("web", "service"))


@pytest.mark.soak
def test_job_fails_with_the_providers_namespace_and_does_not_run_again(world):
    local, remote = world.local, world.remote
    world.grant(remote)
    replica = world.replica()
    world.start("job", restartPolicy="Never")
    local.ready("job")
    remote.api.delete("namespace", remote.namespace)
    local.phase("job", "Failed")  # Although it exits with 0 on SIGTERM.
    if int(remote.api.request("GET", "/version")["minor"].rstrip("+")) < 33:
        # vk's rights go along with the pods, and not after them, so its finalizer may stay.
        with contextlib.suppress(ApiError):
            remote.patch("job", {"metadata": {"finalizers": None}})
    remote.api.wait_gone("namespace", remote.namespace)
    remote.api.create_namespace(remote.namespace)
    world.grant(remote)
    world.start("next")
    local.ready("next")
    assert not remote.find("job")
    creates = ("POST", f"/api/v1/namespaces/{remote.namespace}/pods")
    assert replica.provider.writes.count(creates) == 2


def test_sweep_puts_an_idle_namespace_right(world):
    # With the same name in both clusters, its Services are copied for other namespaces' pods.
    local, remote = world.local, world.new_remote(world.local.namespace)
    world.grant(remote)
    local.apply(service("web"))
    replica = world.replica(namespaces={local.namespace: remote.namespace})
    wait_for(lambda: remote.find("web", "service"))
    world.start("web")
    local.ready("web")
    copy = remote.get("web")
    local.delete("web")
    wait_for(lambda: not replica.pods._view.watches.watched())

    remote.delete("web", "service")
    wait_for(lambda: remote.find("web", "service"))
    wait_for(lambda: not replica.pods._view.watches.watched())

    # As a restore of the provider would bring it back.
    kept = {key: copy["metadata"][key] for key in ("labels", "annotations")}
    remote.start("web", metadata=kept)
    remote.gone("web")


@pytest.mark.soak
@pytest.mark.timeout(900)
def test_installed_peering_outlasts_its_namespaces_in_both_clusters(lab):
    with Installed(lab, "--volumes", **LIGHT) as edge:
        edge.peer()
        local = Side(lab.consumer, edge.namespace, edge.name)
        remote = Side(lab.provider, edge.remote_namespace)
        replicas = list(map(uid, edge.replicas()))
        disk = mounted(data={"persistentVolumeClaim": {"claimName": "data"}})
        size = {"requests": {"storage": "1Mi"}}
        spec = {"storageClassName": edge.name, "accessModes": ["ReadWriteOnce"], "resources": size}

        def works():
            local.apply(resource("v1", "PersistentVolumeClaim", "data", spec=spec), service("web"))
            local.start("db", "test ! -e /data/old && touch /data/old", **disk)
            local.ready("db")
            wait_for(lambda: "tolerationSeconds" not in str(local.get("db")["spec"]))
            return remote.find("web", "service") and local.shell("db", "ls /data") == "old\n"

        assert works()
        make_again(local)
        assert works()

        before = uid(lab.provider.get("namespace", remote.namespace))
        lab.provider.delete("namespace", remote.namespace)
        local.phase("db", "Failed")
        wait_for(lambda: uid(lab.provider.get("namespace", remote.namespace)) != before)
        local.start("plain")
        local.start("db-2", **disk)
        local.ready("plain")
        wait_for(lambda: offloaded(local, "db-2") == "VolumeLost")
        holds(lambda: not lab.provider.list("persistentvolumeclaim", remote.namespace), 2)
        assert remote.find("web", "service")
        assert list(map(uid, edge.replicas())) == replicas
