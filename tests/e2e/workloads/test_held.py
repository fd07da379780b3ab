"""A pod that cannot run says why, and starts by itself once the cause is gone."""

import pytest

from tests.e2e.workloads.support import config_map, container, mounted, secret, uid
from tests.lab import wait_for
from tests.lab.manifests import IMAGE, condition, resource


def held(side, name, reason, *words):
    side.event(name, reason, *words)
    wait_for(lambda: side.get(name)["status"]["reason"] == reason)
    assert side.get(name)["status"]["phase"] == "Pending"
    assert shown(side, name) == reason


def shown(side, name):
    """The STATUS column."""
    return side.kubectl("get", "pod", name, "--no-headers").split()[2]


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
    sources = [{"secretRef": {"name": f"s{number}", "optional": True}} for number in range(501)]
    virtual.start("greedy", container={"envFrom": sources})
    odd = mounted(s={"secret": {"secretName": "..", "optional": True}})
    pulls = [{"name": name} for name in ("default/regcred", "theirs")]
    virtual.start("odd", imagePullSecrets=pulls, **odd)
    unused = [
        {"name": "a", "secret": {"secretName": "absent"}},
        {"name": "b", "secret": {"secretName": "private"}},
        {"name": "c", "csi": {"driver": "absent.example.com"}},
    ]
    virtual.apply(secret("private", key="x"))
    virtual.start("unmounted", volumes=unused)
    later = {"envFrom": [{"secretRef": {"name": "made-by-init"}}]}
    virtual.start("staged", container=later, initContainers=[container("init", "echo first")])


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
    held(virtual, "taken", "NameClash", "Pod")
    theirs = uid(remote.get("taken"))
    virtual.delete("taken")
    virtual.gone("taken")
    assert uid(remote.get("taken")) == theirs
    assert "deletionTimestamp" not in remote.get("taken")["metadata"]
    virtual.ready("clash"), virtual.ready("nosy")
    assert virtual.shell("clash", "cat /s/key") == "ours"
    assert virtual.shell("nosy", "ls /s") == ""
    assert remote.get("clash", "secret")["data"] == secret("clash", key="private")["data"]


def test_copy_under_an_alias_follows_changes(virtual, remote):
    virtual.ready("clash")
    name = remote.get("clash")["spec"]["volumes"][0]["secret"]["secretName"]
    changed = virtual.apply(secret("clash", key="ours", more="1"))
    wait_for(lambda: remote.get(name, "secret")["data"] == changed["data"])


def test_names_that_a_kubelet_passes_over_hold_nothing_and_lend_nothing(virtual, remote):
    virtual.ready("odd"), virtual.ready("unmounted")
    assert {"name": "theirs"} not in remote.get("odd")["spec"]["imagePullSecrets"]
    copied = remote.api.list("secret", remote.namespace, labels="vk/peering")
    assert "private" not in [each["metadata"]["annotations"]["vk/name"] for each in copied]


@pytest.mark.soak
def test_init_container_runs_while_a_later_one_lacks_its_secret(virtual):
    wait_for(lambda: shown(virtual, "staged") == "CreateContainerConfigError")
    assert virtual.logs("staged", "init") == "first\n"
    virtual.apply(secret("made-by-init", KEY="1"))
    virtual.ready("staged")


def test_pod_that_names_too_many_objects_is_told_the_limit(virtual):
    held(virtual, "greedy", "TooManyReferences", "503", "500")


def test_kubectl_debug_fails_with_the_providers_reason(virtual):
    virtual.ready("nosy")
    debug = "-n", virtual.namespace, "debug", "nosy", "-i", f"--image={IMAGE}"
    refused = virtual.api.try_kubectl(*debug, "--profile=general", input="")
    assert refused.returncode == 1
    assert "violates PodSecurity" in refused.stderr
    virtual.api.kubectl(*debug, "--profile=baseline", "-c", "next", "--", "echo", "in", input="")
    assert wait_for(lambda: virtual.logs("nosy", "next")) == "in\n"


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
    assert shown(virtual, "picky") == "Unschedulable"
    assert condition(virtual.get("picky"), "PodScheduled")["status"] == "True"
    node = provider.list("node")[0]["metadata"]["name"]
    provider.patch("node", node, {"metadata": {"labels": {peering.name: "yes"}}})
    virtual.ready("picky")
    provider.patch("node", node, {"metadata": {"labels": {peering.name: None}}})


def test_namespace_that_is_not_offloaded_is_named(peering, real):
    real.start("outsider", runtimeClassName=peering.name, tolerations=[{"operator": "Exists"}])
    held(real, "outsider", "NamespaceNotOffloaded", f"--offload {real.namespace}")
    real.delete("outsider")
    real.gone("outsider")


def test_job_refused_by_quota_waits_and_then_runs_once(virtual, remote):
    # With a scope, since any other quota would keep the pod off the node in the first place.
    spec = {"hard": {"pods": "0"}, "scopes": ["BestEffort"]}
    remote.apply(resource("v1", "ResourceQuota", "none", spec=spec))
    wait_for(lambda: remote.get("none", "resourcequota")["status"]["used"])
    virtual.control("Job", "job", "true", backoffLimit=0)
    name = wait_for(lambda: virtual.pods("job"))[0]["metadata"]["name"]
    held(virtual, name, "ProviderRefused", "exceeded quota")
    remote.delete("none", "resourcequota")
    wait_for(lambda: virtual.get("job", "job")["status"]["succeeded"] == 1)
    assert len(remote.pods("job")) == 1
