"""A stand-in for Argo CD, which renders the chart with no cluster and applies it with pruning."""

import itertools

import yaml

from tests.lab import wait_for
from tests.lab.manifests import resource


def annotation(obj, name, default=""):
    return (obj["metadata"].get("annotations") or {}).get(f"helm.sh/{name}", default)


def wave(obj):
    return int((obj["metadata"].get("annotations") or {}).get("argocd.argoproj.io/sync-wave", 0))


def key(obj):
    return obj["kind"], obj["metadata"]["name"], obj["metadata"].get("namespace")


class Application:
    """One side's release. Helm's hooks run at every sync, in the order of their weights."""

    def __init__(self, edge, side):
        self.edge, self.side, self.cluster = edge, side, getattr(edge.lab, side)
        self.chart, self.applied = "charts/vk", set()
        home = resource("v1", "Namespace", edge.home)
        home["metadata"]["labels"] = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.cluster.apply(home)

    def render(self):
        values = f"--values={self.edge.values}", f"--set=side={self.side}"
        return self.edge.helm(self.side, "template", "link", self.chart, *values).stdout

    def sync(self):
        rendered = self.render()
        assert rendered == self.render()
        objects = list(filter(None, yaml.safe_load_all(rendered)))
        self.run_hooks(objects, {"pre-install", "pre-upgrade"})
        wanted = [each for each in objects if not annotation(each, "hook")]
        earlier = []
        for _, group in itertools.groupby(sorted(wanted, key=wave), wave):
            for each in earlier:
                if each["kind"] == "Deployment":
                    self.wait_for_rollout(each)
            self.cluster.apply(*(earlier := list(group)), manager="argocd")
        for each in self.applied - set(map(key, wanted)):
            live = (self.cluster.find(*each) or {}).get("metadata", {}).get("annotations", {})
            if "Prune=false" not in live.get("argocd.argoproj.io/sync-options", ""):
                self.cluster.delete(*each)
        self.applied = set(map(key, wanted))
        self.run_hooks(objects, {"post-install", "post-upgrade"})

    def wait_for_rollout(self, deployment):
        _, name, namespace = key(deployment)
        status = "rollout", "status", f"deployment/{name}", "--timeout=180s"
        self.cluster.kubectl(f"--namespace={namespace}", *status, timeout=200)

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
