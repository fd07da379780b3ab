"""A pod that cannot run says why, and starts by itself once the cause is gone."""

import pytest

from tests.e2e.workloads.support import config_map, mounted, secret, uid
from tests.lab import holds, wait_for
from tests.lab.manifests import condition, resource


def held(side, name, reason, *words):
    side.event(name, reason, *words)
    wait_for(lambda: side.get(name)["status"]["reason"] == reason)
    assert side.get(name)["status"]["phase"] == "Pending"


@pytest.fixture(scope="module", autouse=True)
def _all_at_once(peering, virtual, remote):
    remote.apply(secret("theirs", key="private"), secret("clash", key="private"))
    remote.start("taken")
    virtual.apply(secret("clash", key="ours"))
    virtual.start("taken")
    virtual.start("clash", **mounted(s={"secret": {"secretName": "clash"}}))
    virtual.start("nosy", **mounted(s={"secret": {"secretName": "theirs", "optional": True}}))
    virtual.start("waiting", **mounted(c={"configMap": {"name": "late"}}))
    virtual.start("overdue", activeDeadlineSeconds=1, **mounted(c={"configMap": {"name": "none"}}))
    virtual.start("privileged", container={"securityContext": {"privileged": True}})
    virtual.start("imageless", container={"image": "absent:lab", "imagePullPolicy": "Never"})
    claim = mounted(data={"persistentVolumeClaim": {"claimName": "data"}})
    virtual.start("claim", nodeName=peering.name, **claim)
    virtual.start("mistyped", metadata={"annotations": {"vk/tolerations": "a:Never"}})
    virtual.start("picky", metadata={"annotations": {"vk/node-selector": f"{peering.name}=yes"}})
    everywhere = {"runtimeClassName": None, "tolerations": [{"operator": "Exists"}]}
    virtual.control("DaemonSet", "agent", template=everywhere)


def test_missing_config_holds_the_pod_until_it_appears(virtual, remote):
    held(virtual, "waiting", "MissingConfig", 'configmap "late" not found')
    assert not remote.find("waiting")
    assert (
        '"late" not found'
        in virtual.api.try_kubectl("-n", virtual.namespace, "exec", "waiting", "--", "true").stderr
    )
    virtual.apply(config_map("late", key="1"))
    assert "reason" not in virtual.ready("waiting")["status"]


def test_deadline_runs_while_a_pod_is_held(virtual):
    assert virtual.phase("overdue", "Failed")["status"]["reason"] == "DeadlineExceeded"


def test_providers_own_objects_are_neither_taken_over_nor_lent(virtual, remote):
    for name, what in (("taken", "Pod"), ("clash", "Secret"), ("nosy", "Secret")):
        held(virtual, name, "NameClash", what)
    theirs = uid(remote.get("taken"))
    virtual.delete("taken")
    virtual.gone("taken")
    assert uid(remote.get("taken")) == theirs
    assert "deletionTimestamp" not in remote.get("taken")["metadata"]
    assert remote.get("clash", "secret")["data"] == secret("clash", key="private")["data"]
    remote.delete("clash", "secret")
    virtual.ready("clash")
    assert virtual.shell("clash", "cat /s/key") == "ours"


def test_pod_security_refusal_is_shown(virtual):
    held(virtual, "privileged", "ProviderRefused", "PodSecurity", "baseline")
    assert "violates PodSecurity" in virtual.kubectl("describe", "pod", "privileged")


def test_providers_events_are_shown(virtual):
    virtual.event("imageless", "ErrImageNeverPull", "absent:lab")


def test_volume_that_cannot_follow_is_named(virtual):
    held(virtual, "claim", "VolumeNotOffloaded", '"data"', "persistentVolumeClaim")


def test_mistyped_placement_is_explained_and_can_be_corrected(virtual, remote):
    held(virtual, "mistyped", "InvalidPlacement", "a:Never")
    virtual.patch("mistyped", {"metadata": {"annotations": {"vk/tolerations": "a:NoSchedule"}}})
    virtual.ready("mistyped")
    wanted = {"key": "a", "operator": "Exists", "effect": "NoSchedule"}
    assert wanted in remote.get("mistyped")["spec"]["tolerations"]


def test_pod_waits_for_a_provider_node_that_suits_it(peering, virtual, provider):
    virtual.event("picky", "FailedScheduling", "selector")
    wait_for(lambda: virtual.get("picky")["status"]["reason"] == "Unschedulable")
    assert condition(virtual.get("picky"), "PodScheduled")["status"] == "True"
    node = provider.list("node")[0]["metadata"]["name"]
    provider.patch("node", node, {"metadata": {"labels": {peering.name: "yes"}}})
    virtual.ready("picky")
    provider.patch("node", node, {"metadata": {"labels": {peering.name: None}}})


def test_namespace_that_is_not_offloaded_is_named(peering, real):
    real.start("outsider", runtimeClassName=peering.name)
    held(real, "outsider", "NamespaceNotOffloaded", f"--offload {real.namespace}")
    real.delete("outsider")
    real.gone("outsider")


def test_daemon_set_pod_stays_put_and_never_reaches_the_provider(peering, virtual, remote):
    def here():
        return [p for p in virtual.pods("agent") if p["spec"].get("nodeName") == peering.name]

    held(virtual, wait_for(here)[0]["metadata"]["name"], "DaemonSetNotOffloaded")
    settled = here()
    holds(lambda: here() == settled and not remote.pods("agent"), 1)


def test_job_refused_by_quota_waits_and_then_runs_once(virtual, remote):
    remote.apply(resource("v1", "ResourceQuota", "none", spec={"hard": {"pods": "0"}}))
    wait_for(lambda: remote.get("none", "resourcequota")["status"]["used"])
    virtual.control("Job", "job", "true", backoffLimit=0)
    name = wait_for(lambda: virtual.pods("job"))[0]["metadata"]["name"]
    held(virtual, name, "ProviderRefused", "exceeded quota")
    remote.delete("none", "resourcequota")
    wait_for(lambda: virtual.get("job", "job")["status"]["succeeded"] == 1)
    assert len(remote.pods("job")) == 1
