"""Runs one manifest on the consumer's real node and on the virtual node."""

import base64
from dataclasses import dataclass

from tests.lab import Api, pod, wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import IDLE, IMAGE, resource

ACCOUNT = "/var/run/secrets/kubernetes.io/serviceaccount"


@dataclass
class Side:
    """A namespace on the consumer whose pods go to one kind of node."""

    api: Api
    namespace: str
    runtime_class: str | None = None

    def pod(self, name, script=None, **keywords):
        placed = {"runtimeClassName": self.runtime_class} if self.runtime_class else {}
        return pod(name, script, namespace=self.namespace, **placed | keywords)

    def start(self, name, script=None, **keywords):
        return self.api.create(self.pod(name, script, **keywords))

    def control(self, kind, name, script=None, *, template=None, **spec):
        """Start a Deployment, StatefulSet, DaemonSet or Job."""
        labels, job = {"app": name}, kind == "Job"
        inner = self.pod(name, script, idle=not job, **template or {})["spec"]
        spec["template"] = {"metadata": {"labels": labels}, "spec": inner}
        if not job:
            spec["selector"] = {"matchLabels": labels}
        self.apply(resource("batch/v1" if job else "apps/v1", kind, name, spec=spec))

    def apply(self, *manifests):
        return self.api.apply(*manifests, namespace=self.namespace)

    def get(self, name, kind="pod"):
        return self.api.get(kind, name, self.namespace)

    def find(self, name, kind="pod"):
        return self.api.find(kind, name, self.namespace)

    def pods(self, app):
        return self.api.list("pod", self.namespace, labels=f"app={app}")

    def patch(self, name, patch, kind="pod", **keywords):
        return self.api.patch(kind, name, patch, self.namespace, **keywords)

    def delete(self, name, kind="pod", **keywords):
        return self.api.delete(kind, name, self.namespace, **keywords)

    def ready(self, name):
        return self.api.wait_ready("pod", name, self.namespace)

    def phase(self, name, phase):
        return self.api.wait_phase(name, phase, self.namespace)

    def gone(self, name, kind="pod"):
        self.api.wait_gone(kind, name, self.namespace)

    def event(self, name, *words):
        """Wait for an event about the object that has all the words."""

        def found():
            events = self.api.events(name, self.namespace)
            assert any(all(word in event for word in words) for event in events), events
            return True

        wait_for(found, f"an event about {name} with {words}")

    def kubectl(self, *arguments, **keywords):
        return self.api.kubectl("--namespace", self.namespace, *arguments, **keywords)

    def shell(self, name, script):
        return self.kubectl("exec", name, "-c", "main", "--", "sh", "-c", script)

    def logs(self, name, container="main"):
        path = f"{self.api.path('pod', name, self.namespace)}/log?container={container}"
        return self.api.request("GET", path)


def sides_of(peering):
    """The peering's namespace on the consumer, and the one that it maps to."""
    virtual = Side(peering.consumer, peering.namespace, peering.name)
    return virtual, Side(peering.provider, peering.remote_namespace)


def container(name, script=IDLE, **fields):
    return {"name": name, "image": IMAGE, "command": ["sh", "-c", script], **fields}


def config_map(name, **data):
    return resource("v1", "ConfigMap", name, data=data)


def secret(name, **data):
    encoded = {key: base64.b64encode(value.encode()).decode() for key, value in data.items()}
    return resource("v1", "Secret", name, data=encoded)


def mounted(**volumes):
    """Keywords for a pod that has each volume at /NAME."""
    mounts = [{"name": name, "mountPath": f"/{name}"} for name in volumes]
    return {
        "volumes": [{"name": name, **source} for name, source in volumes.items()],
        "container": {"volumeMounts": mounts},
    }


def evicts(side, name, query=""):
    path = f"{side.api.path('pod', name, side.namespace)}/eviction{query}"
    try:
        return bool(side.api.request("POST", path, resource("policy/v1", "Eviction", name)))
    except ApiError as error:
        assert error.status == 429
        return False


def main_status(thing):
    return next(c for c in thing["status"]["containerStatuses"] if c["name"] == "main")


def uid(thing):
    return thing["metadata"]["uid"]
