import pytest

from tests.pods.support import LATER, NOW, copy_of, pod
from vk.copies import marks
from vk.copies.marks import Held
from vk.kube.status import condition
from vk.peering.names import FINALIZER
from vk.pods import status, steps
from vk.pods.steps import OVERDUE_AFTER, Step, next_step, seconds

RUNNING = {"running": {"startedAt": NOW}}
DELETING = {"deletionTimestamp": NOW, "deletionGracePeriodSeconds": 30}


def report(phase="Running", state=RUNNING, names=("main",), **more):
    containers = [{"name": n, "state": state, "ready": True, "restartCount": 0} for n in names]
    conditions = [{"type": t, "status": "True"} for t in ("Ready", "ContainersReady")]
    return {"phase": phase, "containerStatuses": containers, "conditions": conditions, **more}


def mirrored(original, copy_status, now=NOW, routed=False):
    return status.mirrored(original, copy_of(original, status=copy_status), now, routed=routed)


def recorded(phase="Running", metadata=None):
    return pod(metadata, mirrored(pod(), report(phase)), restartPolicy="Never")


def test_what_the_provider_added_stays_out_of_the_status():
    copy_status = report(names=("proxy", "main"), qosClass="Guaranteed", hostIP="192.0.2.7")
    copy_status["initContainerStatuses"] = [{"name": "proxy-init", "state": RUNNING}]
    pod_status = mirrored(pod(), copy_status)
    assert [c["name"] for c in pod_status["containerStatuses"]] == ["main"]
    assert pod_status["qosClass"] == "BestEffort"
    assert not pod_status.keys() & {"initContainerStatuses", "hostIP"}


@pytest.mark.parametrize("routed", [False, True])
def test_pod_ip_is_reported_only_on_a_routed_network(routed):
    assert ("podIP" in mirrored(pod(), report(podIP="10.42.0.5"), routed=routed)) is routed


def test_unchanged_copy_or_cause_gives_an_equal_status_later():
    first = mirrored(pod(), report())
    assert mirrored(pod(status=first), report(), LATER) == first
    why = Held("MissingConfig", "not found")
    first = status.held(pod(), why, NOW)
    assert status.held(pod(status=first), why, LATER) == first


def test_fields_that_an_older_consumer_drops_cause_no_write():
    copy_status = report()
    stored = mirrored(pod(), copy_status)
    copy_status["containerStatuses"][0]["user"] = {"linux": {"uid": 0}}
    assert status.same(mirrored(pod({"generation": 1}, stored), copy_status), stored)
    copy_status["containerStatuses"][0]["restartCount"] = 1
    assert not status.same(mirrored(pod(status=stored), copy_status), stored)


def test_container_that_is_over_is_never_shown_to_start_again():
    done = {"terminated": {"exitCode": 0}}
    before = pod(status=mirrored(pod(), report(state=done)), restartPolicy="Never")
    assert mirrored(before, report())["containerStatuses"][0]["state"] == done


def test_lost_pod_ends_with_no_container_running():
    before = recorded()
    pod_status = status.final(before, before["status"], LATER)
    assert (pod_status["phase"], pod_status["reason"]) == ("Failed", "ProviderPodDeleted")
    assert pod_status["containerStatuses"][0]["state"]["terminated"]["exitCode"] == 137
    assert condition({"status": pod_status}, "Ready")["status"] == "False"
    assert before == recorded()


def test_record_is_in_the_status_and_annotations_cannot_forge_it():
    assert marks.record_on(recorded()) == ("default-edge", "web", "c1")
    claimed = {"annotations": {"vk/Offloaded": str(marks.Record("a", "b", "c"))}}
    assert marks.record_on(pod(claimed)) is None


def copy(phase="Running", **metadata):
    return copy_of(pod(), metadata, report(phase))


def gated(uid, **metadata):
    return copy_of(pod(restartPolicy="Never"), {"uid": uid} | metadata)


KEPT = {"finalizers": [FINALIZER]}


STEPS = {
    "new pod": (pod(), None, Step.CREATE),
    "refused pod": (pod(status=status.held(pod(), Held("A", "b"), NOW)), None, Step.CREATE),
    "recorded pod with no copy": (recorded("Pending"), None, Step.FAIL),
    "pod that ran with no record": (pod(status=report()), None, Step.FAIL),
    "finished pod with no copy": (recorded("Succeeded"), None, Step.NOTHING),
    "finished copy stays for its logs": (recorded("Failed"), copy("Failed"), Step.NOTHING),
    "finished pod that still runs": (recorded("Failed"), copy(), Step.DISCARD),
    "gated copy before the record": (pod(), gated("c1"), Step.SYNC),
    "gated copy after the record": (recorded("Pending"), gated("c1"), Step.SYNC),
    "copy that a restore gated again": (recorded(), gated("c1"), Step.DISCARD),
    "result not yet recorded": (recorded(), copy("Succeeded", **KEPT, **DELETING), Step.SYNC),
    "result recorded": (recorded("Succeeded"), copy("Succeeded", **KEPT), Step.REMOVE_FINALIZER),
    "copy deleted before its record": (
        pod(),
        gated("c1", **KEPT, **DELETING),
        Step.REMOVE_FINALIZER,
    ),
    "unscheduled copy that is deleted": (
        recorded("Pending"),
        gated("c1", **KEPT, **DELETING),
        Step.FAIL,
    ),
    "second gated copy": (recorded(), gated("c2"), Step.DISCARD),
    "copy in its grace period": (recorded(), copy(**DELETING), Step.SYNC),
    "deleted pod": (recorded(metadata=DELETING), copy(), Step.STOP),
    "deleted pod that is stopping": (recorded(metadata=DELETING), copy(**DELETING), Step.SYNC),
    "shortened grace period": (
        recorded(metadata=DELETING | {"deletionGracePeriodSeconds": 1}),
        copy(**DELETING),
        Step.STOP,
    ),
    "deleted pod that stopped": (
        recorded(metadata=DELETING),
        copy("Failed", **DELETING),
        Step.RELEASE,
    ),
    "deleted pod with no copy": (pod(DELETING), None, Step.RELEASE),
}


@pytest.mark.parametrize("case", STEPS)
def test_next_step(case):
    original, stored, step = STEPS[case]
    assert next_step(original, stored, seconds(NOW)) is step


OWNED = {"ownerReferences": [{"kind": "StatefulSet", "controller": True}]}
FORCED = DELETING | {"deletionGracePeriodSeconds": 0}


@pytest.mark.parametrize("late", [OVERDUE_AFTER, 10**7])
def test_pod_whose_copy_is_on_a_dead_node_is_neither_failed_nor_let_go(late):
    def step(original):
        return next_step(original, copy(**DELETING), seconds(NOW) + late)

    assert step(recorded(metadata=DELETING)) is Step.SYNC
    assert step(recorded(metadata=OWNED)) is Step.SYNC  # A Job would replace a Terminating pod.
    assert step(pod(status=recorded()["status"])) is Step.SYNC
    assert step(pod(OWNED, recorded()["status"])) is Step.EVICT
    assert step(pod(OWNED | DELETING, recorded()["status"])) is Step.SYNC


def test_copy_that_was_deleted_by_force_is_given_up_once_its_kubelet_has_had_time():
    forced, late = copy(**KEPT, **FORCED), seconds(NOW) + OVERDUE_AFTER
    assert next_step(recorded(), forced, late - 1) is Step.SYNC
    assert next_step(recorded(), forced, late) is Step.FAIL
    assert next_step(recorded(metadata=DELETING), forced, late) is Step.RELEASE


@pytest.mark.parametrize(
    ("metadata", "awaits"),
    [
        ({}, False),
        (DELETING, True),
        (DELETING | {"finalizers": ["a/b"]}, True),
        (FORCED, True),  # The API server failed halfway.
        (FORCED | {"finalizers": ["a/b"]}, False),
    ],
)
def test_deleted_pod_is_released_until_only_a_finalizer_keeps_it(metadata, awaits):
    assert steps.awaits_release(pod(metadata)) is awaits


@pytest.mark.parametrize(
    ("original", "last", "watched", "looks"),
    [
        (pod(), None, True, False),
        (pod(), None, False, True),
        (recorded(), None, True, True),
        (recorded(), copy(**DELETING), True, True),
        (recorded("Succeeded"), None, False, False),
        (recorded(metadata=DELETING), None, True, True),
        (recorded(metadata=DELETING), copy(), True, True),  # It may only have lost its labels.
        (recorded(metadata=DELETING), copy(**DELETING), True, False),
    ],
)
def test_no_pod_is_ended_on_the_word_of_a_cache(original, last, watched, looks):
    assert steps.must_look_for_copy(original, last, watched=watched) is looks


def test_pod_whose_copy_may_still_run_is_not_released_while_vk_is_forbidden_to_look():
    assert not steps.may_release_unseen(recorded(metadata=DELETING))
    assert not steps.may_release_unseen(recorded("Failed"))
    assert steps.may_release_unseen(recorded("Failed", DELETING))
    assert steps.may_release_unseen(pod(DELETING))


def test_final_status_is_made_up_only_for_a_pod_that_stays():
    assert steps.needs_final_status(recorded(), None)
    assert steps.needs_final_status(recorded(metadata=DELETING | {"finalizers": ["a/b"]}), None)
    assert steps.needs_final_status(recorded(metadata=DELETING), copy("Succeeded"))
    assert not steps.needs_final_status(recorded(metadata=DELETING), copy())
    assert not steps.needs_final_status(recorded("Succeeded"), copy("Failed"))


def test_pod_that_its_user_deleted_does_not_end_as_disrupted():
    before = recorded(metadata=DELETING)
    pod_status = status.final(before, before["status"], LATER)
    assert pod_status["phase"] == "Failed"
    assert not condition({"status": pod_status}, "DisruptionTarget")


def test_deadline_counts_from_when_a_pod_was_first_held():
    held = status.held(pod(), Held("A", "b"), NOW)
    original = pod(status=held, activeDeadlineSeconds=60)
    assert steps.deadline_left(original, seconds(LATER)) == -240
    pod_status = status.past_deadline(original, held, LATER)
    assert (pod_status["phase"], pod_status["reason"]) == ("Failed", "DeadlineExceeded")


def test_held_pod_shows_its_reason_on_each_container_until_it_has_a_copy():
    before = status.held(pod(), Held("MissingConfig", "not found"), NOW)
    waiting = {"reason": "MissingConfig", "message": "not found"}
    assert before["containerStatuses"][0]["state"] == {"waiting": waiting}
    after = mirrored(pod(status=before), {"phase": "Pending"})
    assert after["containerStatuses"][0]["state"] == {"waiting": {"reason": "ContainerCreating"}}


def test_copy_that_waits_behind_another_gate_than_vks_says_so():
    stored = gated("c1")
    assert "reason" not in status.mirrored(pod(), stored, NOW, routed=False)
    refused = status.mirrored(pod(), stored, NOW, routed=False, gate_refusal="no")
    assert (refused["reason"], refused["message"]) == ("ProviderRefused", "no")
    stored["spec"]["schedulingGates"].append({"name": "kueue.x-k8s.io/admission"})
    (container,) = status.mirrored(pod(), stored, NOW, routed=False)["containerStatuses"]
    assert container["state"]["waiting"]["reason"] == "SchedulingGated"


def test_host_ip_follows_the_nodes_address():
    on_host = status.on_host({"phase": "Running"}, "192.0.2.7")
    assert (on_host["hostIP"], on_host["hostIPs"]) == ("192.0.2.7", [{"ip": "192.0.2.7"}])
    assert status.on_host(on_host, None) == {"phase": "Running"}


@pytest.mark.parametrize(
    ("state", "shown"),
    [
        (RUNNING, "ContainerCreating"),
        ({"waiting": {"reason": "PodInitializing"}}, "ContainerCreating"),
        ({"waiting": {"reason": "ErrImagePull", "message": "not found"}}, "ErrImagePull"),
    ],
)
def test_vks_init_container_shows_only_if_it_fails(state, shown):
    copy_status = report("Pending", {"waiting": {"reason": "PodInitializing"}})
    copy_status["initContainerStatuses"] = [{"name": "vk-network", "state": state}]
    copy_status["conditions"] = [{"type": "Initialized", "status": "False"}]
    pod_status = mirrored(pod(), copy_status)
    waiting = pod_status["containerStatuses"][0]["state"]["waiting"]
    assert waiting["reason"] == shown and ("not found" in str(waiting)) is (shown == "ErrImagePull")
    assert condition({"status": pod_status}, "Initialized")["status"] == "True"
