"""Namespaces that a label offloads."""

import json

from tests.e2e.peering.support import acting_as, names
from tests.e2e.volumes.support import claim, using
from tests.e2e.workloads.support import Side
from tests.lab import pod, unique, wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import condition, resource

RBAC = "rbac.authorization.k8s.io"


class Labelled(Side):
    """A namespace of the consumer with the label of the peering `edge`."""

    def __init__(self, edge, name=None, mode="always"):
        super().__init__(edge.consumer, name or unique("run"))
        self.edge, self.mode, self.key = edge, mode, f"offload.vk/{edge.name}"

    def make(self, *manifests):
        """Create the namespace and these objects in it, in one `kubectl apply`."""
        made = resource("v1", "Namespace", self.namespace)
        made["metadata"]["labels"] = {self.key: self.mode}
        items = json.dumps({"apiVersion": "v1", "kind": "List", "items": [made, *manifests]})
        self.kubectl("apply", "--filename=-", input=items)
        return self

    def with_a_file(self, script):
        """Create it with the pod `one`, which runs the script with a claim at /data."""
        return self.make(claim("data", self.edge.name), pod("one", script, **using("data")))

    def label(self, mode):
        self.api.patch("namespace", self.namespace, {"metadata": {"labels": {self.key: mode}}})

    def remove(self):
        self.api.delete("namespace", self.namespace)

    def counterpart(self, name="one"):
        """The provider's namespace in which the pod runs, once it does."""
        record = condition(self.ready(name), "vk/Offloaded")["message"]
        return record.removeprefix("Runs in the provider as ").partition("/")[0]

    def told(self, reason):
        """The message of the namespace's event with that reason, once there is one."""
        fields = f"involvedObject.kind=Namespace,reason={reason}"
        return wait_for(lambda: self.api.list("event", self.namespace, fields=fields))[0]["message"]

    def held(self, name):
        """The reason for which vk holds the pod, once it does."""
        return wait_for(lambda: self.get(name)["status"]["reason"])

    def warnings(self):
        found = self.api.list("event", self.namespace, fields="type=Warning")
        return [f"{each['reason']}: {each['message']}" for each in found]


def counterparts(edge, *, active=False):
    """The names of the peering's counterparts. With `active`, not those being deleted."""
    name = getattr(edge, "guest", edge.name)
    labels, fields = f"vk/dynamic,vk/peering={name}", "status.phase=Active" * active
    return names(edge.provider.list("namespace", labels=labels, fields=fields))


def as_node(edge):
    """The consumer, through a key of the node."""
    pair = edge.consumer.client_ca.issue(f"system:node:{edge.name}", ["system:nodes"])
    return acting_as(edge.consumer, pem=pair.cert.read_bytes() + pair.key.read_bytes())


def refusal(api, method, path, body=None):
    """The refusal of a dry run, or "" if the request would be carried out."""
    query, content_type = "?dryRun=All", "merge-patch+json" if method == "PATCH" else "json"
    if method == "PATCH" and "kind" in body:
        query, content_type = f"{query}&fieldManager=test&force=true", "apply-patch+yaml"
    try:
        api.request(method, path + query, body, content_type)
    except ApiError as error:
        return str(error)
    return ""


def bind(api, namespace, role, subject, labels=None):
    """The refusal to bind the ClusterRole under its own name."""
    reference = {"apiGroup": RBAC, "kind": "ClusterRole", "name": role}
    made = resource(f"{RBAC}/v1", "RoleBinding", role, roleRef=reference, subjects=[subject])
    made["metadata"]["labels"] = labels or {}
    return refusal(
        api, "PATCH", f"/apis/{RBAC}/v1/namespaces/{namespace}/rolebindings/{role}", made
    )


def show_logs(edge, homes):
    """Print the logs of the peering's own pods, for a test that fails."""
    for cluster, home in zip((edge.consumer, edge.provider), homes, strict=True):
        for name in names(cluster.list("pod", home)):
            print(name, cluster.try_kubectl("logs", f"--namespace={home}", name).stdout, sep="\n")
