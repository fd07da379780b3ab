"""A pod behaves on the virtual node as it does on a real one."""

import pytest

from tests.e2e.workloads.support import container, main_status, mounted, uid
from tests.lab import wait_for
from tests.lab.manifests import IMAGE, condition, resource

# Fits a kubelet's log folder in the consumer's namespace, and not in the provider's.
LONG_NAME = "a.b-" + "long" * 50
GATE = "example.com/gate"


def run(*command):
    return {"exec": {"command": list(command)}}


@pytest.fixture(scope="module", autouse=True)
def _all_at_once(real, virtual):
    for side in (real, virtual):
        shared = mounted(work={"emptyDir": {}})
        mounts = shared["container"]
        side.start(
            "staged",
            "cat /work/init; exit 0",
            idle=False,
            initContainers=[
                container("init", "echo prepared > /work/init", **mounts),
                container("sidecar", restartPolicy="Always"),
            ],
            **shared,
        )
        side.start("failing", "echo -n why > /dev/termination-log; exit 3", idle=False)
        side.start("overdue", restartPolicy="Never", activeDeadlineSeconds=2)
        side.start("gated", readinessGates=[{"conditionType": GATE}])
        side.start(LONG_NAME, "hostname")
        # A probe that times out has failed, and the default of 1 s is short for a busy machine.
        timing = {"periodSeconds": 1, "timeoutSeconds": 30}
        probes = {
            "lifecycle": {"postStart": run("touch", "/hooked")},
            "readinessProbe": run("test", "-e", "/ready") | timing,
            "livenessProbe": run("test", "!", "-e", "/dead") | timing | {"failureThreshold": 1},
        }
        side.start("probed", container=probes)
        limits = {"resources": {"requests": {"cpu": "10m"}, "limits": {"cpu": "500m"}}}
        changing = [container("other", **limits), container("main", **limits)]
        side.start("changing", containers=changing, metadata={"labels": {"old": "1"}})
        farewell = {"lifecycle": {"preStop": run("sh", "-c", "echo -n bye > /dev/termination-log")}}
        kept = {"finalizers": ["example.com/hold"]}
        side.start("leaving", container=farewell, metadata=kept, terminationGracePeriodSeconds=60)
        side.control("Job", "job", "echo done", completions=2, parallelism=2)


def test_init_containers_and_sidecars_run_in_order(side):
    status = side.phase("staged", "Succeeded")["status"]
    assert side.logs("staged") == "prepared\n"
    assert [c["name"] for c in status["initContainerStatuses"]] == ["init", "sidecar"]
    assert condition({"status": status})["reason"] == "PodCompleted"


def test_exit_code_and_termination_message_are_reported(side):
    end = main_status(side.phase("failing", "Failed"))["state"]["terminated"]
    assert (end["exitCode"], end["reason"], end["message"]) == (3, "Error", "why")


def test_active_deadline_ends_the_pod(side):
    assert side.phase("overdue", "Failed")["status"]["reason"] == "DeadlineExceeded"


def test_readiness_gate_decides_readiness(side):
    wait_for(lambda: condition(side.get("gated"), "ContainersReady")["status"] == "True")
    assert condition(side.get("gated"))["reason"] == "ReadinessGatesNotReady"
    opened = {"status": {"conditions": [{"type": GATE, "status": "True"}]}}
    side.patch("gated", opened, subresource="status", type="strategic")
    assert condition(side.ready("gated"), GATE)["status"] == "True"


def test_long_name_keeps_its_logs_and_hostname(side):
    side.ready(LONG_NAME)
    assert wait_for(lambda: side.logs(LONG_NAME)) == LONG_NAME[:63] + "\n"


def test_hooks_and_probes_work_and_restarts_are_counted(side):
    assert condition(side.phase("probed", "Running"))["status"] == "False"
    side.event("probed", "Unhealthy", "Readiness probe failed")
    side.shell("probed", "mv /hooked /ready")
    side.ready("probed")
    side.shell("probed", "touch /dead")
    wait_for(lambda: main_status(side.get("probed"))["restartCount"] == 1)


def test_deleted_pod_runs_its_hook_and_reports_how_it_ended(side):
    side.ready("leaving")
    side.delete("leaving")
    end = main_status(side.phase("leaving", "Succeeded"))["state"]["terminated"]
    assert (end["exitCode"], end["message"]) == (0, "bye")
    side.patch("leaving", {"metadata": {"finalizers": None}})
    side.gone("leaving")


def test_job_completes(side):
    wait_for(lambda: side.get("job", "job")["status"]["succeeded"] == 2)
    assert [side.logs(each["metadata"]["name"]) for each in side.pods("job")] == ["done\n"] * 2


def test_kubectl_debug_adds_containers(side):
    side.ready("changing")
    for name in ("second", "first"):
        flags = f"--image={IMAGE}", "--profile=baseline", f"--container={name}"
        side.kubectl("debug", "changing", *flags, "--", "echo", name)
        assert wait_for(lambda name=name: side.logs("changing", name)) == f"{name}\n"
    wait_for(lambda: len(side.get("changing")["status"]["ephemeralContainerStatuses"]) == 2)


def test_resize_needs_no_restart(side, consumer, provider):
    side.ready("changing")
    for cluster in (consumer, provider):
        if int(cluster.request("GET", "/version")["minor"].rstrip("+")) < 33:
            pytest.skip("in-place resize needs Kubernetes 1.33")
    more = {"name": "main", "resources": {"requests": {"cpu": "20m"}}}
    order = [{"name": "other"}, {"name": "main"}]
    patch = {"spec": {"containers": [more], "$setElementOrder/containers": order}}
    side.patch("changing", patch, subresource="resize", type="strategic")
    wait_for(lambda: main_status(side.get("changing"))["allocatedResources"]["cpu"] == "20m")
    assert main_status(side.get("changing"))["restartCount"] == 0


def test_new_image_restarts_only_its_container(side):
    side.ready("changing")
    side.kubectl("set", "image", "pod/changing", f"main=docker.io/library/{IMAGE}")
    wait_for(lambda: main_status(side.get("changing"))["restartCount"] == 1)
    assert sum(c["restartCount"] for c in side.get("changing")["status"]["containerStatuses"]) == 1


def test_labels_and_annotations_follow_and_the_providers_own_stay(virtual, remote, peering):
    virtual.ready("changing")
    remote.patch("changing", {"metadata": {"labels": {"theirs": "1"}}})
    forged = {"vk/peering": "other", "vk/uid": "other"}
    labels, notes = {"old": None, "new": "2", **forged}, {"note": "a b", **forged}
    virtual.patch("changing", {"metadata": {"labels": labels, "annotations": notes}})
    wait_for(lambda: remote.get("changing")["metadata"]["annotations"]["note"] == "a b")
    meta = remote.get("changing")["metadata"]
    assert meta["labels"].keys() == {"new", "theirs", "vk/peering", "vk/consumer"}
    assert meta["labels"]["vk/peering"] == peering.name
    assert meta["annotations"]["vk/uid"] == uid(virtual.get("changing"))


def test_providers_pod_ip_is_an_annotation_only(virtual, remote):
    here = virtual.ready(LONG_NAME)
    copies = remote.api.list("pod", remote.namespace)
    copy = next(c for c in copies if c["metadata"]["annotations"]["vk/uid"] == uid(here))
    assert "podIP" not in here["status"]
    assert here["metadata"]["annotations"]["vk/pod-ip"] == copy["status"]["podIP"]


def test_status_is_accepted_when_the_provider_changed_the_copy(virtual, remote):
    defaults = {"type": "Container", "defaultRequest": {"cpu": "5m"}}
    remote.apply(resource("v1", "LimitRange", "defaults", spec={"limits": [defaults]}))
    probe = remote.pod("probe")
    path = remote.api.path("pod", None, remote.namespace) + "?dryRun=All"
    wait_for(lambda: remote.api.request("POST", path, probe)["status"]["qosClass"] == "Burstable")
    virtual.start("mutated")
    assert virtual.ready("mutated")["status"]["qosClass"] == "BestEffort"
    assert remote.get("mutated")["status"]["qosClass"] == "Burstable"
