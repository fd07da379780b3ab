"""The chart as Argo CD uses it: rendered with no cluster, and applied with pruning."""

import pytest
import yaml

from tests.e2e.peering.charted import Charted, check_every_feature
from tests.lab import wait_for
from tests.lab.manifests import resource
from tests.lab.pki import write_json

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]


def annotation(obj, name, default=""):
    return (obj["metadata"].get("annotations") or {}).get(f"helm.sh/{name}", default)


def key(obj):
    return obj["kind"], obj["metadata"]["name"], obj["metadata"].get("namespace")


class Application:
    """One side's release. Helm's hooks run at every sync, in the order of their weights."""

    def __init__(self, edge, side):
        self.edge, self.side, self.cluster = edge, side, getattr(edge.lab, side)
        self.applied = set()
        home = resource("v1", "Namespace", edge.home)
        home["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.cluster.apply(home)

    def render(self):
        values = f"--values={self.edge.values}", f"--set=side={self.side}"
        return self.edge.helm(self.side, "template", "link", "charts/vk", *values).stdout

    def sync(self):
        rendered = self.render()
        assert rendered == self.render()
        objects = list(filter(None, yaml.safe_load_all(rendered)))
        self.run_hooks(objects, {"pre-install", "pre-upgrade"})
        wanted = [each for each in objects if not annotation(each, "hook")]
        self.cluster.apply(*wanted, manager="argocd")
        for each in self.applied - set(map(key, wanted)):
            self.cluster.delete(*each)
        self.applied = set(map(key, wanted))
        self.run_hooks(objects, {"post-install", "post-upgrade"})

    def run_hooks(self, objects, phases):
        hooks = [each for each in objects if phases & set(annotation(each, "hook").split(","))]
        for each in sorted(hooks, key=lambda each: int(annotation(each, "hook-weight", "0"))):
            self.cluster.delete(*key(each))
            self.cluster.wait_gone(*key(each))
            self.cluster.apply(each, manager="argocd")
            if each["kind"] == "Job":
                wait_for(lambda job=each: self.cluster.get(*key(job))["status"].get("succeeded"))
        for each in hooks:
            if "hook-succeeded" in annotation(each, "hook-delete-policy"):
                self.cluster.delete(*key(each))


@pytest.mark.parametrize("major", [3, 4])
def test_syncs_give_every_feature_and_a_later_one_disturbs_nothing(lab, major, namespace):
    with Charted(lab, major) as edge:
        values = edge.every_feature() | {"name": edge.name}
        write_json(edge.values, values)
        applications = [Application(edge, side) for side in ("consumer", "provider")]
        for each in applications:
            each.sync()
        edge.copy_join()
        check_every_feature(edge)

        before = edge.own_pods(), edge.copy_uid("web"), edge.keys()["client.pem"]
        write_json(edge.values, values | {"offload": [edge.namespace, namespace], "place": {}})
        for each in applications:
            each.sync()
        edge.run_pod("added", namespace=namespace)
        assert not edge.consumer.find("mutatingwebhookconfiguration", f"vk-{edge.name}")
        assert (edge.own_pods(), edge.copy_uid("web"), edge.keys()["client.pem"]) == before
        edge.check_streams("web")
        lab.run("vk", "doctor", edge.name, *edge.clusters)
