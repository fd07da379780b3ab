"""Upgrading a peering that the released vk made, while it has pods."""

import base64
import json
from contextlib import closing

import pytest

from tests.e2e.peering.support import Installed, granted, names
from tests.lab import Peering, manifests, wait_for
from tests.lab.manifests import resource
from tests.lab.release import Release
from vk.daemon import grants
from vk.kube import permissions
from vk.node.objects import runtime_class
from vk.pods.tolerations import stays_bound

pytestmark = pytest.mark.timeout(900)  # It may have to build both images.
WEB = {"app": "web"}
PODS = ("web", "once", "finished")


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))


class Workloads:
    """A server with a Secret and a Service, a running pod that runs once, and a finished pod."""

    def __init__(self, edge):
        self.edge, self.consumer, self.provider = edge, edge.consumer, edge.provider
        self.here, self.there = edge.namespace, edge.remote_namespace
        self.port = 80
        self.consumer.apply(
            resource("v1", "Secret", "settings", stringData={"port": "80"}),
            resource("v1", "Service", "web", spec={"selector": WEB, "ports": [{"port": 80}]}),
            self.pod(
                "web",
                "echo web",
                metadata={"labels": WEB},
                volumes=[{"name": "settings", "secret": {"secretName": "settings"}}],
                container={"volumeMounts": [{"name": "settings", "mountPath": "/settings"}]},
            ),
            self.pod("once", "echo once; until [ -e /done ]; do sleep 0.2; done", idle=False),
            self.pod("finished", "echo finished", idle=False),
            namespace=self.here,
        )
        for name in ("web", "once"):
            self.consumer.wait_ready("pod", name, self.here)
        self.consumer.wait_phase("finished", "Succeeded", self.here)
        wait_for(lambda: self.provider.get("service", "web", self.there))
        self.before = self.identities()

    def pod(self, name, script, **fields):
        return manifests.pod(name, script, runtimeClassName=self.edge.name, **fields)

    def identities(self):
        """What would differ if an object were made again, or a container restarted."""
        found = {"node": self.consumer.get("node", self.edge.name)["metadata"]["uid"]}
        for kind in ("secret", "configmap", "service"):
            for copy in self.provider.list(kind, self.there):
                found[kind, copy["metadata"]["name"]] = copy["metadata"]["uid"]
        for cluster, namespace in ((self.consumer, self.here), (self.provider, self.there)):
            for name in PODS:
                pod = cluster.get("pod", name, namespace)
                (container,) = pod["status"]["containerStatuses"]
                found[cluster.context, name] = (
                    *(pod["metadata"]["uid"], pod["metadata"].get("deletionTimestamp")),
                    *(pod["status"]["phase"], container["containerID"], container["restartCount"]),
                )
        return found

    def check_all_follows_and_nothing_restarted(self):
        self.port += 1
        text, ports = str(self.port), [{"port": self.port}]
        self.consumer.patch("secret", "settings", {"stringData": {"port": text}}, self.here)
        self.consumer.patch("service", "web", {"spec": {"ports": ports}}, self.here)
        self.consumer.patch("pod", "web", {"metadata": {"labels": {"port": text}}}, self.here)

        def copy(kind, name):
            return self.provider.get(kind, name, self.there)

        wait_for(lambda: copy("pod", "web")["metadata"]["labels"]["port"] == text)
        wait_for(lambda: copy("service", "web")["spec"]["ports"][0]["port"] == self.port)
        wait_for(
            lambda: (
                base64.b64decode(copy("secret", "settings")["data"]["port"]) == b"%d" % self.port
            )
        )
        for name in PODS:
            assert wait_for(lambda name=name: self.edge.kubectl("logs", name)) == f"{name}\n"
        assert self.edge.kubectl("exec", "--stdin", "web", "--", "cat", input=text) == text
        assert self.before.items() <= self.identities().items()

    def check_a_new_pod_runs(self):
        self.consumer.apply(self.pod("new", "echo new", idle=False), namespace=self.here)
        self.consumer.wait_phase("new", "Succeeded", self.here)
        assert self.edge.kubectl("logs", "new") == "new\n"

    def check_they_now_outlast_an_outage(self):
        for name in ("web", "once"):
            wait_for(lambda name=name: stays_bound(self.consumer.get("pod", name, self.here)))
        assert self.before.items() <= self.identities().items()

    def check_a_budget_follows(self):
        """The release had no right to budgets in either cluster."""
        spec = {"minAvailable": 1, "selector": {"matchLabels": WEB}}
        self.consumer.apply(
            resource("policy/v1", "PodDisruptionBudget", "web", self.here, spec=spec)
        )
        wait_for(lambda: self.provider.list("poddisruptionbudget", self.there))

    def check_they_finish_and_can_be_deleted(self):
        # The container may end before the command does, so its exit status says nothing.
        self.consumer.try_kubectl("--namespace", self.here, "exec", "once", "--", "touch", "/done")
        self.consumer.wait_phase("once", "Succeeded", self.here)
        assert self.identities()["provider", "once"][0] == self.before["provider", "once"][0]

        self.consumer.delete("service", "web", self.here)
        for name in names(self.consumer.list("pod", self.here)):
            self.consumer.delete("pod", name, self.here)
        wait_for(lambda: not self.consumer.list("pod", self.here))
        for kind in ("pod", "service", "secret"):
            wait_for(lambda kind=kind: not self.provider.list(kind, self.there), f"no {kind}")


def check_status_and_doctor(edge):
    def ask(command):
        (found,) = json.loads(edge.lab.run("vk", command, edge.name, "-ojson").stdout)["peerings"]
        return found

    status = ask("status")
    assert (status["ready"], status["providerReachable"], status["problems"]) == (True, True, [])
    assert status["pods"] == {"running": 2, "total": 3}
    assert all(status["certificates"].values())
    assert all(tunnel["connected"] for tunnel in status["tunnels"])
    doctor = ask("doctor")  # Which exits with 1 if it finds a fault.
    assert {hop["result"] for hop in doctor["hops"]} == {"ok"}, doctor


def has_todays_grants(edge):
    """Whether the RuntimeClass and the node's rights are those of a new peering, in that order."""
    scheduling, rules = granted(edge.consumer, edge.name)
    role, *_ = grants.consumer_grants(edge.name, (), approve_serving=True)
    return (
        scheduling == runtime_class(edge.name)["scheduling"],
        set(permissions.rights_in(rules)) == set(permissions.rights_in(role["rules"])),
    )


def test_a_new_vk_run_takes_over_from_the_released_one(lab, release):
    with closing(Peering(lab)) as edge:
        edge.program = release.command
        workloads = Workloads(edge.start())
        assert has_todays_grants(edge) == (False, False)

        edge.program = "vk"
        edge.restart()

        workloads.check_all_follows_and_nothing_restarted()
        assert has_todays_grants(edge) == (True, True)
        check_status_and_doctor(edge)
        workloads.check_they_now_outlast_an_outage()
        workloads.check_a_budget_follows()
        workloads.check_a_new_pod_runs()
        workloads.check_they_finish_and_can_be_deleted()


def test_vk_peer_upgrades_the_released_chart_and_image(lab, release):
    with Installed(lab, "--cpu=7", replicas=1, lingerSeconds=0) as edge:
        new_image = edge.image
        edge.program, edge.image = release.command, release.load_image(lab)
        edge.peer()
        workloads, keys = Workloads(edge), edge.keys()["client.pem"]
        assert has_todays_grants(edge) == (False, False)

        edge.program, edge.image = "vk", new_image
        edge.peer()

        workloads.check_all_follows_and_nothing_restarted()
        assert has_todays_grants(edge) == (True, True)
        assert edge.keys()["client.pem"] == keys
        check_status_and_doctor(edge)
        workloads.check_they_now_outlast_an_outage()
        workloads.check_a_budget_follows()
        workloads.check_a_new_pod_runs()
        workloads.check_they_finish_and_can_be_deleted()
        edge.unpeer()
        wait_for(lambda: edge.traces() == [], "the last namespace to go")
