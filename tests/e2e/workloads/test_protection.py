"""What the provider does to its nodes and pods neither repeats work nor breaks a budget."""

import pytest

from tests.e2e.workloads.support import evicts, uid
from tests.lab import holds, wait_for
from tests.lab.manifests import condition, resource
from vk.peering.names import FINALIZER, UNPEERING_ANNOTATION
from vk.pods.moving import SAFE_TO_EVICT

UNTIL_TOLD = "until test -e /done; do sleep 0.2; done"


@pytest.fixture(scope="module", autouse=True)
def _all_at_once(virtual):
    virtual.control("Job", "job", UNTIL_TOLD)
    virtual.start("stopped", restartPolicy="Never")
    virtual.start("stopped-long-ago", restartPolicy="Never")
    virtual.start("done-long-ago", UNTIL_TOLD, idle=False)
    virtual.start("bare", restartPolicy="Never")
    virtual.start("evicted", restartPolicy="OnFailure")
    virtual.control("Deployment", "quorum", replicas=3)
    budget = {"maxUnavailable": 1, "selector": {"matchLabels": {"app": "quorum"}}}
    virtual.apply(resource("policy/v1", "PodDisruptionBudget", "quorum", spec=budget))


def ready_pods(side, app):
    pods = [p for p in side.pods(app) if "deletionTimestamp" not in p["metadata"]]
    return [p["metadata"]["name"] for p in pods if condition(p).get("status") == "True"]


def test_results_survive_a_clean_up_while_vk_is_away(peering, virtual, remote):
    """As when the provider's autoscaler removes an idle node, or a cleaner its Completed pods."""
    (name,) = wait_for(lambda: ready_pods(virtual, "job"))
    stopped, done = ("stopped", "stopped-long-ago"), (name, "done-long-ago")
    for each in (*stopped, *done):
        virtual.ready(each)
    peering.stop()
    for each in done:
        remote.shell(each, "(sleep 1; touch /done) > /dev/null 2>&1 &")
    for each in done:
        remote.phase(each, "Succeeded")
    for each in stopped:
        remote.delete(each)  # It exits with 0 on SIGTERM, which is not finished work.
    for each in stopped:
        wait_for(lambda e=each: remote.get(e)["metadata"]["deletionGracePeriodSeconds"] == 0)
    for each in done:
        remote.delete(each)
    for each in ("stopped-long-ago", "done-long-ago"):  # Their events have expired.
        remote.kubectl("delete", "events", f"--field-selector=involvedObject.name={each}")
    has_generations = "observedGeneration" in remote.get("done-long-ago")["status"]
    peering.start()
    virtual.phase("done-long-ago", "Succeeded" if has_generations else "Failed")
    wait_for(lambda: virtual.get("job", "job")["status"]["succeeded"] == 1)
    assert [p["status"]["phase"] for p in virtual.pods("job")] == ["Succeeded"]
    for each in stopped:
        assert virtual.phase(each, "Failed")["status"]["reason"] == "ProviderPodDeleted"
    remote.gone(name), remote.gone("stopped")


def test_finalizer_goes_once_the_result_is_recorded_and_the_logs_stay(virtual, remote):
    virtual.start("short", "echo done", idle=False)
    virtual.phase("short", "Succeeded")
    wait_for(lambda: "finalizers" not in remote.get("short")["metadata"])
    assert virtual.logs("short") == "done\n"


@pytest.mark.soak
def test_copies_of_an_older_vk_are_protected_where_they_run(peering, virtual, remote):
    virtual.ready("bare")
    name = wait_for(lambda: ready_pods(virtual, "quorum"))[0]
    peering.stop()
    bare = {"metadata": {"finalizers": None, "ownerReferences": None}}
    before = [uid(remote.patch(each, bare)) for each in ("bare", name)]
    peering.start()
    wait_for(lambda: remote.get("bare")["metadata"]["finalizers"] == [FINALIZER])
    wait_for(lambda: remote.get(name)["metadata"]["ownerReferences"])
    assert [uid(remote.get(each)) for each in ("bare", name)] == before
    assert "ownerReferences" not in remote.get("bare")["metadata"]


def test_an_evicted_copy_that_runs_once_fails_its_pod_and_is_not_made_again(virtual, remote):
    virtual.ready("evicted")
    assert remote.get("evicted")["metadata"]["annotations"][SAFE_TO_EVICT] == "false"
    assert evicts(remote, "evicted")
    assert condition(virtual.phase("evicted", "Failed"), "DisruptionTarget")["status"] == "True"
    remote.gone("evicted")
    holds(lambda: not remote.find("evicted"), 1)


def test_unpeering_takes_the_finalizers_off_and_stops_no_pod(peering, virtual, remote):
    virtual.start("kept", restartPolicy="Never")
    virtual.ready("kept")
    assert remote.get("kept")["metadata"]["finalizers"] == [FINALIZER]
    virtual.patch(peering.name, {"metadata": {"annotations": {UNPEERING_ANNOTATION: "1"}}}, "node")
    try:
        wait_for(lambda: "finalizers" not in remote.get("kept")["metadata"])
        assert "deletionTimestamp" not in remote.get("kept")["metadata"]
    finally:
        cleared = {"metadata": {"annotations": {UNPEERING_ANNOTATION: None}}}
        virtual.patch(peering.name, cleared, "node")
        peering.restart()


def test_providers_drain_needs_no_force_and_keeps_to_the_consumers_budget(peering, virtual, remote):
    wait_for(lambda: len(ready_pods(virtual, "quorum")) == 3)
    first, second, _ = ready_pods(virtual, "quorum")
    wait_for(lambda: remote.get("quorum", "pdb")["status"]["disruptionsAllowed"] == 1)
    assert remote.get(first)["metadata"]["annotations"][SAFE_TO_EVICT] == "true"
    node = remote.get(first)["spec"]["nodeName"]
    remote.kubectl("drain", node, "--pod-selector=app=quorum", "--dry-run=server")

    virtual.kubectl("cordon", peering.name)  # So that no replacement gives the budget back.
    try:
        assert evicts(remote, first)
        holds(lambda: not evicts(remote, second, "?dryRun=All"), 7)
    finally:
        virtual.kubectl("uncordon", peering.name)
    wait_for(lambda: evicts(remote, second, "?dryRun=All"))

    virtual.patch("quorum", {"spec": {"maxUnavailable": 0}}, "pdb")
    wait_for(lambda: not evicts(remote, second, "?dryRun=All"))
    virtual.delete("quorum", "pdb")
    remote.gone("quorum", "pdb")
