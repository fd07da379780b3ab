"""Imitations of what else runs in real clusters. Each acts on Nodes as its controller does.

The DaemonSets and Deployments among them are real, and so are the controllers that run those.
"""

import threading
from contextlib import suppress

from tests.e2e.workloads.support import Side
from tests.lab.manifests import condition

ROUND = 0.5
CILIUM_TAINT = {"key": "node.cilium.io/agent-not-ready", "effect": "NoSchedule"}
ROUTE_TAINT = "node.kubernetes.io/network-unavailable"
PLAN_LABEL = "plan.upgrade.cattle.io/agent-plan"
ZONE_LABEL = "topology.kubernetes.io/zone"
EVERYTHING = {"tolerations": [{"operator": "Exists"}]}


class Neighbours:
    """In its block they run, and `harm` collects what they do to the cluster's cost."""

    def __init__(self, consumer):
        self.consumer, self.harm = consumer, set()
        self.system = Side(consumer, "kube-system")
        self._version = consumer.request("GET", "/version")["gitVersion"]
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self.consumer.kubectl("label", "node", self.consumer.node.name, f"{ZONE_LABEL}=home")
        self.system.control("DaemonSet", "canal", template=EVERYTHING | {"hostNetwork": True})
        self.system.control("Deployment", "operator", template=EVERYTHING, replicas=2)
        self._thread.start()
        return self

    def __exit__(self, *error):
        self._done.set()
        self._thread.join()

    def roll_out(self):
        """Replace the pods of the DaemonSet and of the Deployment, as an upgrade does."""
        for what in ("daemonset/canal", "deployment/operator"):
            self.system.kubectl("rollout", "restart", what)
        for what in ("daemonset/canal", "deployment/operator"):
            self.system.kubectl("rollout", "status", what, "--timeout=90s")

    def _run(self):
        acts = (self._routes, self._cilium, self._upgrade_plan, self._rancher, self._topology)
        while not self._done.wait(ROUND):
            with suppress(AssertionError, OSError):  # Such as a conflict: there is another round.
                for node in self.consumer.list("node"):
                    if node["metadata"]["name"] != self.consumer.node.name:
                        for act in acts:
                            act(self.consumer.get("node", node["metadata"]["name"]))

    def _routes(self, node):
        """A cloud's route controller, which finds no server for the node's provider ID."""
        if condition(node, "NetworkUnavailable").get("status") != "True":
            failed = {"type": "NetworkUnavailable", "status": "True", "reason": "NoRouteCreated"}
            patch = {"status": {"conditions": [failed]}}
            name = node["metadata"]["name"]
            self.consumer.patch("node", name, patch, subresource="status", type="strategic")

    def _cilium(self, node):
        """Cilium's operator, for a node on which its agent never runs."""
        taints, meta = node["spec"].get("taints", []), node["metadata"]
        if CILIUM_TAINT not in taints:
            patch = {"metadata": {"resourceVersion": meta["resourceVersion"]}}
            patch["spec"] = {"taints": [*taints, CILIUM_TAINT]}
            self.consumer.patch("node", meta["name"], patch)

    def _upgrade_plan(self, node):
        labels = node["metadata"]["labels"]
        if "kubernetes.io/hostname" in labels and labels.get(PLAN_LABEL) != "disabled":
            self.harm.add("the upgrade plan's only slot went to a node that it cannot upgrade")

    def _rancher(self, node):
        ignored = node["metadata"]["labels"].get("cattle.rancher.io/node-status") == "ignore"
        version = node["status"]["nodeInfo"]["kubeletVersion"]
        if not ignored or version.partition("+")[0] != self._version.partition("+")[0]:
            self.harm.add(f"Rancher began to upgrade a node of version {version!r}")

    def _topology(self, node):
        if condition(node).get("status") == "True" and ZONE_LABEL not in node["metadata"]["labels"]:
            self.harm.add("topology-aware routing went off, for a Ready node with no zone")
