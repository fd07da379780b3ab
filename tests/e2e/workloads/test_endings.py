"""However a pod ends, it ends once: nothing sticks, and nothing runs again."""

import pytest

from tests.e2e.workloads.support import main_status, mounted, sides_of, uid
from tests.lab import holds, wait_for
from tests.lab.manifests import condition, resource
from vk.pods.steps import OVERDUE_AFTER

POD_GC_SECONDS = 90  # Kubernetes deletes the pods of a missing Node within 60 to 80 s.
STUBBORN = "trap '' TERM; until test -e /done; do sleep 1; done; exit 0"


@pytest.fixture(scope="module", autouse=True)
def _all_at_once(virtual):
    for name in ("graceful", "forced", "reused"):
        virtual.start(name, STUBBORN, terminationGracePeriodSeconds=600)
    for name in ("deleted", "evicted", "lost", "steady", "abandoned", "ended", "halfway"):
        virtual.start(name, restartPolicy="Never")
    virtual.start("finished", "exit 0", idle=False)
    virtual.start("imageless", container={"image": "absent:lab", "imagePullPolicy": "Never"})
    virtual.start("held", **mounted(config={"configMap": {"name": "absent"}}))
    virtual.start("unplaced", metadata={"annotations": {"vk/node-selector": "no=where"}})
    virtual.control("Deployment", "web", replicas=1)


def test_deletion_waits_for_the_grace_period_asked_for(virtual, remote):
    virtual.ready("graceful")
    virtual.delete("graceful", grace=300)
    wait_for(lambda: remote.get("graceful")["metadata"]["deletionGracePeriodSeconds"] == 300)
    assert virtual.shell("graceful", "echo alive") == "alive\n"
    virtual.delete("graceful", grace=200)
    wait_for(lambda: remote.get("graceful")["metadata"]["deletionGracePeriodSeconds"] == 200)
    assert virtual.find("graceful")
    virtual.shell("graceful", "(sleep 1; touch /done) > /dev/null 2>&1 &")
    virtual.gone("graceful")
    remote.gone("graceful")


def test_forced_deletion_does_not_wait_for_the_pods_own_grace_period(virtual, remote):
    virtual.ready("forced")
    virtual.delete("forced", grace=0)
    remote.gone("forced")


def test_new_pod_of_an_old_name_gets_a_copy_and_a_status_of_its_own(virtual, remote):
    old = main_status(virtual.ready("reused"))["containerID"]
    virtual.delete("reused", grace=0)
    new = virtual.start("reused", "echo new")
    assert main_status(virtual.ready("reused"))["containerID"] != old
    assert remote.get("reused")["metadata"]["annotations"]["vk/uid"] == uid(new)


@pytest.mark.parametrize("name", ["imageless", "held", "unplaced"])
def test_pod_that_never_started_can_be_deleted(virtual, remote, name):
    wait_for(lambda: condition(virtual.get(name), "vk/Offloaded"))
    virtual.delete(name)
    virtual.gone(name)
    remote.gone(name)


def test_copy_deleted_in_the_provider_fails_the_pod_even_on_a_clean_exit(virtual, remote):
    virtual.ready("deleted")
    remote.delete("deleted")
    failed = virtual.phase("deleted", "Failed")
    assert failed["status"]["reason"] == "ProviderPodDeleted"
    assert condition(failed, "DisruptionTarget")["status"] == "True"


def test_copy_evicted_in_the_provider_fails_the_pod_as_evicted(virtual, remote):
    virtual.ready("evicted")
    path = remote.api.path("pod", "evicted", remote.namespace) + "/eviction"
    remote.api.request("POST", path, resource("policy/v1", "Eviction", "evicted"))
    assert virtual.phase("evicted", "Failed")["status"]["reason"] == "Evicted"


def test_controller_replaces_a_pod_whose_copy_is_deleted(virtual, remote):
    name = wait_for(lambda: virtual.pods("web"))[0]["metadata"]["name"]
    virtual.ready(name)
    remote.delete(name)
    virtual.phase(name, "Failed")
    wait_for(lambda: [p for p in virtual.pods("web") if condition(p).get("status") == "True"])


def test_pod_that_the_consumer_declares_failed_stops_running(virtual, remote):
    virtual.ready("ended")
    virtual.patch("ended", {"status": {"phase": "Failed"}}, subresource="status")
    remote.gone("ended")


def test_pod_whose_deletion_stopped_halfway_is_removed(peering, virtual, remote):
    """The API server stores a grace period of 0, and then removes the pod. This fails the last."""
    virtual.ready("halfway")
    group, name = "admissionregistration.k8s.io/v1", f"halfway-{peering.name}"
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["DELETE"]}
    rule |= {"resources": ["pods"], "resourceNames": ["halfway"]}
    check = "!request.dryRun && oldObject.metadata.?deletionGracePeriodSeconds.orValue(1) != 0"
    policy = {"matchConstraints": {"resourceRules": [rule]}, "validations": [{"expression": check}]}
    binding = {"policyName": name, "validationActions": ["Deny"]}
    kinds = {"ValidatingAdmissionPolicy": policy, "ValidatingAdmissionPolicyBinding": binding}
    virtual.apply(*(resource(group, kind, name, spec=spec) for kind, spec in kinds.items()))
    try:
        trial = "-n", virtual.namespace, "delete", "pod", "halfway", "--dry-run=server"
        wait_for(lambda: name in virtual.api.try_kubectl(*trial).stderr)
        virtual.delete("halfway")
        wait_for(lambda: virtual.get("halfway")["metadata"]["deletionGracePeriodSeconds"] == 0)
    finally:
        for kind in kinds:
            virtual.delete(name, kind)
    virtual.gone("halfway")
    remote.gone("halfway")


def test_restart_by_sigkill_changes_only_what_changed_meanwhile(peering, virtual, remote):
    for name in ("lost", "steady", "abandoned"):
        virtual.ready(name)
    finished = virtual.phase("finished", "Succeeded")
    peering.kill()
    steady = virtual.get("steady"), remote.get("steady")
    for name in ("lost", "finished"):
        remote.delete(name, grace=0)
    virtual.delete("abandoned", grace=0)
    peering.start()
    assert virtual.phase("lost", "Failed")["status"]["reason"] == "ProviderPodDeleted"
    for name in ("abandoned", "lost", "finished"):
        remote.gone(name)  # Its finalizer comes off in a step of its own.
    virtual.start("later")
    virtual.ready("later")
    assert (virtual.get("steady"), remote.get("steady")) == steady
    assert virtual.get("finished") == finished
    assert not remote.find("lost")
    assert not remote.find("finished")


def test_crash_before_the_record_neither_starts_nor_fails_a_run_once_pod(peering, virtual, remote):
    """The consumer refuses the record, which holds vk at the point where a crash would matter."""
    name = peering.name
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["UPDATE"]}
    webhook = {
        "name": "refuse.example.com",
        "clientConfig": {"service": {"namespace": virtual.namespace, "name": "absent"}},
        "rules": [rule | {"resources": ["pods/status"]}],
        "objectSelector": {"matchLabels": {"refused": name}},
        "sideEffects": "None",
        "admissionReviewVersions": ["v1"],
    }
    kind = "ValidatingWebhookConfiguration"
    virtual.apply(resource("admissionregistration.k8s.io/v1", kind, name, webhooks=[webhook]))
    try:
        marked = {"metadata": {"labels": {"refused": name}}}
        virtual.patch("finished", marked)
        flags = "--subresource=status", "--dry-run=server", '-p={"status":{"message":"x"}}'
        patch = "-n", virtual.namespace, "patch", "pod", "finished", *flags
        wait_for(lambda: "refuse.example.com" in virtual.api.try_kubectl(*patch).stderr)
        virtual.start("once", "echo ran", idle=False, **marked)
        copy = wait_for(lambda: remote.get("once"))
        peering.kill()
        assert remote.get("once")["spec"]["schedulingGates"] == [{"name": "vk/unrecorded"}]
    finally:
        virtual.delete(name, kind)
    peering.start()
    virtual.phase("once", "Succeeded")
    assert uid(remote.get("once")) == uid(copy)


def test_drain_empties_the_node_and_the_provider(peering, virtual, remote):
    virtual.kubectl("drain", peering.name, "--force", "--timeout=90s")
    wait_for(lambda: not remote.api.list("pod", remote.namespace))
    wait_for(lambda: not remote.api.list("secret", remote.namespace))
    wait_for(lambda: not remote.api.list("configmap", remote.namespace, labels="vk/peering"))


def test_deleted_provider_namespace_fails_its_pods_and_comes_back(peering, virtual, remote):
    virtual.kubectl("uncordon", peering.name)
    virtual.start("doomed")
    virtual.ready("doomed")
    remote.delete(remote.namespace, "namespace")
    assert virtual.phase("doomed", "Failed")["status"]["reason"] == "ProviderPodDeleted"
    virtual.start("homeless", "true", idle=False)
    virtual.phase("homeless", "Succeeded")


@pytest.mark.soak
def test_pod_on_a_dead_provider_node_stays_terminating_until_that_node_is_back(peer):
    virtual, remote = sides_of(peer())
    virtual.control("StatefulSet", "db", replicas=2, podManagementPolicy="Parallel")
    virtual.start("once", restartPolicy="Never")
    members = {name: uid(virtual.ready(name)) for name in ("db-0", "db-1")}
    virtual.ready("once")

    def waiting():
        pods = [virtual.get(name)["metadata"] for name in members]
        assert virtual.get("once")["status"]["phase"] == "Running"
        return {p["name"]: p["uid"] for p in pods if "deletionTimestamp" in p} == members

    remote.api.node.stop()
    try:
        virtual.delete("db-0")
        remote.delete("db-1"), remote.delete("once")  # As the provider's eviction would.
        wait_for(waiting, timeout=180)
        holds(waiting, OVERDUE_AFTER + 5)
    finally:
        remote.api.node.start()
    virtual.phase("once", "Failed")
    for name, old in members.items():
        wait_for(lambda name=name, old=old: uid(virtual.get(name)) != old)


@pytest.mark.soak
def test_node_that_is_deleted_while_vk_is_away_keeps_its_pods(peer):
    virtual, remote = sides_of(peering := peer())
    virtual.start("once", restartPolicy="Never")
    before = uid(virtual.ready("once")), uid(remote.get("once"))
    node = wait_for(
        lambda: (n := virtual.get(peering.name, "node"))["metadata"]["finalizers"] and n
    )
    peering.kill()
    virtual.delete(peering.name, "node")
    holds(lambda: virtual.get("once")["status"]["phase"] == "Running", POD_GC_SECONDS)
    peering.start(wait=False)
    wait_for(lambda: uid(virtual.get(peering.name, "node")) != uid(node))
    assert (uid(virtual.ready("once")), uid(remote.get("once"))) == before
    virtual.delete("once")
    wait_for(lambda: "finalizers" not in virtual.get(peering.name, "node")["metadata"])
