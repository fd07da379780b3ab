"""A full peering's options change, and each of its objects is deleted, in both clusters.

What a controller made comes back. What the chart made is named by the doctor, with a command that
restores it. The offloaded pod runs on throughout.
"""

import re
import shlex
from contextlib import closing, contextmanager
from itertools import zip_longest
from typing import NamedTuple

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.changing.timed import Changes, check_in_time, undisturbed
from tests.e2e.doctor.support import diagnosis, status
from tests.e2e.peering.charted import check_every_feature
from tests.e2e.peering.support import KINDS, PEER_SECONDS, Installed, Reused, finalizers, names
from tests.e2e.workloads.support import Side
from tests.lab import holds, pod, unique, wait_for
from tests.lab.pki import write_json
from vk.copies.references import token_secret
from vk.peering.names import FINALIZER

pytestmark = pytest.mark.timeout(1200)

SIDES = ("consumer", "provider")
BOTH = ("--remote-context", "provider")
# Deleting these is a user's decision about work or data, which nothing may undo.
WORK = ("pod", "job", "csr", "namespace", "persistentvolume", "persistentvolumeclaim")
PARTS = {"role": "roles", "rolebinding": "bindings"}


class Thing(NamedTuple):
    side: str
    kind: str
    namespace: str | None
    name: str

    def __str__(self):
        return f"{self.kind} {'/'.join(filter(None, (self.namespace, self.name)))}".lower()


class Full(Installed):
    def __init__(self, lab):
        super().__init__(lab, "--network", "--volumes", **LIGHT)
        self.flags.append(f"--place={self.namespace}=always")

    def __exit__(self, *error):
        self.unpeer("--force", "--delete-volumes", "--timeout=1", check=False)
        self.consumer.delete("namespace", self.namespace)

    def things(self, *, by_chart):
        """Helm marks the chart's objects, so this does not rest on the chart's own list."""
        return [
            Thing(side, kind, each["metadata"].get("namespace"), each["metadata"]["name"])
            for side in SIDES
            for kind in (*KINDS, "networkpolicy", "resourcequota", "limitrange")
            if kind not in WORK
            for each in getattr(self.lab, side).list(kind, labels=f"vk/peering={self.name}")
            if ("meta.helm.sh/release-name" in each["metadata"].get("annotations", {})) == by_chart
            and not self.is_kubernetes_own(each)
        ]

    @staticmethod
    def is_kubernetes_own(each):
        manager = each["metadata"]["labels"].get("endpointslice.kubernetes.io/managed-by", "")
        return manager.endswith(".k8s.io")

    def own(self, side, kind, suffix=""):
        return Thing(side, kind, self.homes[side], f"vk-{self.name}{suffix}")

    @property
    def credentials(self):
        """The objects whose deletion revokes or loses a credential. They have other tests."""
        return {
            self.own("consumer", "secret", "-keys"),
            self.own("consumer", "secret", "-join"),
            self.own("provider", "secret", "-accepted"),
            self.own("provider", "serviceaccount"),
        }

    def uid(self, thing):
        found = getattr(self.lab, thing.side).find(thing.kind, thing.name, thing.namespace)
        return found and found["metadata"]["uid"]

    def delete(self, *things):
        """Returns the UID that each had."""
        uids = {each: wait_for(lambda e=each: self.uid(e)) for each in things}
        for each in things:
            getattr(self.lab, each.side).delete(each.kind, each.name, each.namespace)
        return uids

    def wait_until_back(self, uids):
        for thing, uid in uids.items():
            wait_for(lambda t=thing, u=uid: self.uid(t) not in (None, u), f"{thing} again")

    def problem(self, name):
        """The doctor's problems of that name, with both clusters."""
        return [p for p in diagnosis(self.lab, self.name, *BOTH)["problems"] if p["name"] == name]

    def run_of_web(self):
        original = self.consumer.get("pod", "web", self.namespace)
        copy = self.provider.get("pod", "web", self.remote_namespace)
        (container,) = copy["status"]["containerStatuses"]
        assert "deletionTimestamp" not in original["metadata"] | copy["metadata"]
        return original["metadata"]["uid"], copy["metadata"]["uid"], container["containerID"]

    def check_works(self):
        def healthy():
            found = diagnosis(self.lab, self.name, *BOTH)
            assert not found["brokenHop"] and not found["problems"], found
            return True

        wait_for(healthy, "the doctor to find no fault", timeout=150)
        name = unique("new")
        fetch = f"until timeout 2 wget -qO- http://web.{self.namespace}:8000; do sleep 1; done"
        wait_for(lambda: self.consumer.create(pod(name, fetch), self.namespace))
        assert (
            self.consumer.wait_ready("pod", name, self.namespace)["spec"]["nodeName"] == self.name
        )
        wait_for(lambda: self.kubectl("logs", name).endswith("hello\n"))
        self.consumer.delete("pod", name, self.namespace)


@pytest.fixture(scope="module")
def peerings(lab):
    @contextmanager
    def make():
        with lab.inside(), Full(lab) as edge:
            edge.peer()
            check_every_feature(edge)
            yield edge

    with Reused(make) as reused:
        yield reused


@pytest.fixture
def edge(peerings):
    edge = peerings.get()
    before = edge.run_of_web()
    yield edge
    assert edge.run_of_web() == before


def run_remedy(lab, problem, start, *flags):
    """Run the remedy's command that begins with `start`."""
    command = re.search(f"`({start} .*?)`", problem["remedy"])[1].replace("CHART", "charts/vk")
    lab.run(*shlex.split(command), *flags, timeout=PEER_SECONDS)


def test_helm_changes_five_options_in_ten_seconds_and_breaks_nothing(lab, edge, tmp_path):
    def on_both_sides(*words):
        for side in reversed(SIDES):
            lab.run("helm", *words, f"--kube-context={side}", f"--namespace={edge.homes[side]}")

    with undisturbed(edge), closing(Changes(edge)) as changes:
        values = write_json(tmp_path / "values.json", changes.values)
        upgrade = ("upgrade", edge.name, "charts/vk", "--reuse-values", f"--values={values}")
        check_in_time(lambda: on_both_sides(*upgrade), changes.each)
        check_in_time(lambda: on_both_sides("rollback", edge.name), changes.each, in_force=False)


@pytest.mark.soak
def test_each_command_changes_its_option_in_ten_seconds_and_breaks_nothing(lab, edge):
    with undisturbed(edge), closing(Changes(edge)) as changes:
        for each in changes.each:
            check_in_time(lambda e=each: lab.run("vk", *e.command, timeout=PEER_SECONDS), [each])
        check_in_time(lambda: edge.peer("--yes"), changes.each, in_force=False)


@pytest.mark.soak
def test_namespaces_that_are_missing_stop_nothing_and_work_once_they_are_made(lab, edge):
    later = unique("later")
    side = Side(edge.consumer, later)
    lab.run("vk", "offload", edge.name, later, "--place=always", timeout=PEER_SECONDS)
    edge.check_works()
    for _ in range(2):
        edge.consumer.create_namespace(later)
        side.start("plain")
        assert side.ready("plain")["spec"]["nodeName"] == edge.name
        wait_for(lambda: "tolerationSeconds" not in str(side.get("plain")["spec"]))
        edge.consumer.delete("namespace", later)
        edge.consumer.wait_gone("namespace", later)
    edge.check_works()
    edge.peer("--yes")


@pytest.mark.soak
def test_a_replica_that_stops_while_the_runtime_class_is_missing_leaves_the_finalizers(edge):
    edge.run_pod("once", restartPolicy="Never")
    edge.delete(Thing("consumer", "runtimeclass", None, edge.name))
    (old,) = names(edge.replicas())
    with edge.consumer.start_kubectl("logs", "--follow", f"--namespace={edge.home}", old) as log:
        log.stdout.readline()
        edge.consumer.delete("pod", old, edge.home)
        said = log.stdout.read()
    assert b"stopping" in said and b"uninstalled" not in said
    assert finalizers(edge.provider, "once", edge.remote_namespace) == [FINALIZER]
    edge.peer()
    edge.consumer.delete("pod", "once", edge.namespace)


def test_several_objects_are_deleted_at_once(lab, edge):
    charts = [
        Thing("consumer", "runtimeclass", None, edge.name),
        Thing("consumer", "mutatingwebhookconfiguration", None, f"vk-{edge.name}"),
        edge.own("consumer", "service"),
        edge.own("consumer", "serviceaccount", "-gateway"),
        edge.own("provider", "deployment", "-gateway"),
    ]
    kept = [each for each in edge.things(by_chart=False) if each not in edge.credentials]
    kept = [each for each in kept if each.kind in ("rolebinding", "secret", "configmap")]
    assert {each.side for each in kept} == set(SIDES)
    uids = edge.delete(*charts, *kept)

    problems = edge.problem("objects")
    assert all(str(each) in str(problems).lower() for each in charts), problems
    run_remedy(lab, problems[0], "vk peer")
    edge.wait_until_back(uids)
    edge.check_works()


@pytest.mark.soak
@pytest.mark.parametrize("side", SIDES)
def test_each_object_that_a_controller_made_comes_back(edge, side):
    things = [
        t for t in edge.things(by_chart=False) if t.side == side and t not in edge.credentials
    ]
    # The token of an earlier test's pod rightly goes with that pod.
    any_token, of_web = token_secret(""), token_secret(edge.run_of_web()[0])
    things = [t for t in things if not t.name.startswith(any_token) or t.name == of_web]
    assert len(things) > 3
    for thing in things:
        edge.wait_until_back(edge.delete(thing))
    edge.check_works()


@pytest.mark.soak
@pytest.mark.parametrize("part", ["roles", "bindings", "others"])
def test_each_object_that_the_chart_made_is_named_and_restored(lab, edge, part):
    """One object is deleted in each cluster at a time."""
    things = [t for t in edge.things(by_chart=True) if t not in edge.credentials]
    things = [t for t in things if PARTS.get(t.kind.removeprefix("cluster"), "others") == part]
    assert len(things) > 20
    for pair in zip_longest(*([t for t in things if t.side == side] for side in SIDES)):
        uids = edge.delete(*filter(None, pair))
        for thing, problem in zip(uids, edge.problem("objects"), strict=True):
            assert problem["detail"].lower() == f"the {thing.side} lacks the {thing}"
            run_remedy(lab, problem, "helm upgrade", f"--kube-context={thing.side}")
        edge.wait_until_back(uids)
        for problem in edge.problem("tokens") if "serviceaccount" in str(pair) else ():
            side = problem["remedy"].split()[-1].rstrip(".")
            run_remedy(lab, problem, "kubectl", f"--context={side}")
    edge.check_works()


@pytest.mark.soak
def test_damaged_options_leave_the_last_good_ones_in_force(lab, edge):
    options = edge.own("consumer", "configmap", "-options")
    damage = {"data": {"options.json": '{"offload": ["ci"], "capacity": {"cpu": "lots"}}'}}
    edge.consumer.patch("configmap", options.name, damage, options.namespace)
    wait_for(lambda: "last good options stay in force" in str(status(lab, edge.name)["problems"]))
    assert status(lab, edge.name)["namespaces"] == {edge.namespace: edge.remote_namespace}
    edge.run_pod("meanwhile")
    run_remedy(lab, edge.problem("options")[0], "vk peer")
    edge.check_works()


@pytest.mark.soak
def test_lost_keys_are_named_with_vk_enrol(lab, edge):
    edge.delete(edge.own("consumer", "secret", "-keys"))
    (problem,) = edge.problem("keys")
    run_remedy(lab, problem, "vk enrol")
    for replica in edge.replicas():
        edge.consumer.delete("pod", replica["metadata"]["name"], edge.home)
    edge.check_works()


@pytest.mark.soak
@pytest.mark.parametrize(("kind", "suffix"), [("secret", "-accepted"), ("serviceaccount", "")])
def test_a_revoked_credential_stays_revoked_until_an_admin_peers_again(lab, edge, kind, suffix):
    def is_refused():
        found = status(lab, edge.name)["conditions"]
        return any(each["type"] == "CredentialValid" and not each["ok"] for each in found)

    edge.delete(edge.own("provider", kind, suffix))
    wait_for(is_refused)
    for side in SIDES:
        upgrade = ("upgrade", edge.name, "charts/vk", "--reuse-values", f"--kube-context={side}")
        lab.run("helm", *upgrade, f"--namespace={edge.homes[side]}")
    holds(is_refused, 10)
    assert not edge.uid(edge.own("provider", "secret", "-accepted"))
    edge.peer()
    edge.check_works()
