"""A peering that helm installs from the built image, and ways to look at it."""

import base64
import json
import re
import shlex
from contextlib import ExitStack

from tests.lab import Api, image, manifests, unique, wait_for
from tests.lab.pki import write_json

PEER_SECONDS = 400  # The first start unpacks the image, which a busy machine does slowly.
KINDS = (
    *("node", "runtimeclass", "lease", "csr", "namespace", "pod", "deployment", "job"),
    *("clusterrole", "clusterrolebinding", "role", "rolebinding", "serviceaccount"),
    *("secret", "configmap", "service", "poddisruptionbudget", "endpointslice"),
    *("storageclass", "persistentvolume", "persistentvolumeclaim", "mutatingwebhookconfiguration"),
    *("validatingadmissionpolicy", "validatingadmissionpolicybinding"),
)


class Installed:
    """`with Installed(lab) as edge: edge.peer()`. What is left at the end is removed by force."""

    program = "vk"

    def __init__(self, lab, *flags, **values):
        self.lab, self.consumer, self.provider = lab, lab.consumer, lab.provider
        self.name, self.flags = unique("edge"), list(flags)
        self.image = image.load(lab)
        self.namespace = self.consumer.create_namespace(unique("test"))
        self.remote_namespace = f"{self.namespace}-{self.name}"
        self.consumer_id = self.consumer.get("namespace", "kube-system")["metadata"]["uid"]
        self.homes = {
            "consumer": f"vk-{self.name}",
            "provider": f"vk-{self.name}-{self.consumer_id[:8]}",
        }
        self.values = write_json(lab.folder / f"{self.name}.json", values)
        self.clusters = ["--remote-context", "provider"]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        if self.consumer.find("runtimeclass", self.name):
            self.unpeer("--force", "--timeout=1", check=False)
        self.consumer.delete("namespace", self.namespace)

    @property
    def home(self):
        return self.homes["consumer"]

    def command(self, *flags, offload=None):
        offloads = [f"--offload={each}" for each in offload or [self.namespace]]
        given = [f"--image={self.image}", f"--values={self.values}"]
        options = [*self.clusters, *given, *offloads, *self.flags, *flags]
        return [self.program, "peer", self.name, *options]

    def peer(self, *flags, offload=None, **keywords):
        command = self.command(*flags, offload=offload)
        return self.lab.run(*command, timeout=PEER_SECONDS, **keywords)

    def unpeer(self, *flags, **keywords):
        command = ["vk", "unpeer", self.name, "--remote-context", "provider", *flags]
        return self.lab.run(*command, timeout=PEER_SECONDS, **keywords)

    def run_pod(self, name, script=None, namespace=None, **fields):
        namespace = namespace or self.namespace
        self.consumer.apply(
            manifests.pod(name, script, namespace=namespace, runtimeClassName=self.name, **fields)
        )
        return self.consumer.wait_ready("pod", name, namespace)

    def kubectl(self, *arguments, **keywords):
        return self.consumer.kubectl("--namespace", self.namespace, *arguments, **keywords)

    def check_streams(self, pod):
        """Of a pod that has printed `hello`."""
        assert wait_for(lambda: self.kubectl("logs", pod)) == "hello\n"
        assert self.kubectl("exec", "--stdin", pod, "--", "cat", input="there") == "there"

    def copy_uid(self, pod):
        return self.provider.get("pod", pod, self.remote_namespace)["metadata"]["uid"]

    def replicas(self):
        labels = f"vk/peering={self.name},app.kubernetes.io/component=node"
        return self.consumer.list("pod", self.home, labels=labels)

    def own_pods(self):
        """The UID of each pod of the peering's own, in either cluster."""
        return {
            pod["metadata"]["uid"]
            for side, home in self.homes.items()
            for pod in getattr(self.lab, side).list("pod", home, fields="status.phase=Running")
        }

    def keys(self):
        return secret_data(self.consumer, f"vk-{self.name}-keys", self.home)

    def traces(self):
        """All that bears the peering's name or label, in either cluster."""
        return [
            f"{cluster.context} {kind} {each['metadata']['name']}"
            for cluster in (self.consumer, self.provider)
            for kind in KINDS
            for each in cluster.list(kind)
            if self.name in each["metadata"]["name"]
            or self.name in each["metadata"].get("labels", {}).values()
        ]


class Reused(ExitStack):
    """A peering that a file's tests share, since installing one is slow.

    `make()` is its context manager. A test that ends the peering calls `close()`, and the next
    test to ask gets a new one, so the tests pass alone and in any order.
    """

    def __init__(self, make):
        super().__init__()
        self._make, self._current = make, None

    def get(self):
        if self._current is None:
            self._current = self.enter_context(self._make())
            self.callback(setattr, self, "_current", None)
        return self._current


def refusal(done):
    """The message of a command that failed as it should: with no traceback."""
    assert done.returncode == 1, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done.stderr.partition("error: ")[2]


def paste(lab, text, **keywords):
    """Run the first vk command that `text` suggests, as a user would paste it."""
    command = re.search(r"`(vk [^`]+)`", text)[1]
    return lab.run(*shlex.split(command), timeout=PEER_SECONDS, **keywords)


def make_as_released(consumer, name):
    """Take from a peering what the first release did not give it."""
    runtime_class = consumer.get("runtimeclass", name)
    del runtime_class["scheduling"]["tolerations"][1:]
    role = consumer.get("clusterrole", f"vk:{name}")
    role["rules"] = [
        each for each in role["rules"] if each["apiGroups"][0] not in ("discovery.k8s.io", "policy")
    ]
    for each in (runtime_class, role):
        del each["metadata"]["managedFields"]
        # Helm 4 refuses to change a field that another manager has set.
        consumer.apply(each, manager="helm")


def granted(consumer, name):
    return (
        consumer.get("runtimeclass", name)["scheduling"],
        consumer.get("clusterrole", f"vk:{name}")["rules"],
    )


def finalizers(cluster, pod, namespace):
    return cluster.get("pod", pod, namespace)["metadata"].get("finalizers", [])


def names(objects):
    return {each["metadata"]["name"] for each in objects}


def secret_data(cluster, name, namespace):
    data = cluster.get("secret", name, namespace).get("data", {})
    return {key: base64.b64decode(value) for key, value in data.items()}


def context_of(lab, name):
    """That context of the lab's kubeconfig, as its cluster and its user."""
    config = json.loads(lab.kubeconfig.read_text())
    return [
        next(each[kind] for each in config[f"{kind}s"] if each["name"] == name)
        for kind in ("cluster", "user")
    ]


def kubeconfig(cluster, user):
    parts = {"cluster": cluster, "user": user, "context": {"cluster": "it", "user": "it"}}
    entries = {f"{kind}s": [{"name": "it", kind: fields}] for kind, fields in parts.items()}
    return {"apiVersion": "v1", "kind": "Config", "current-context": "it", **entries}


def acting_as(cluster, *, token=None, pem=None):
    """The cluster, through other credentials."""
    encoded = pem and base64.b64encode(pem).decode()
    user = {"client-certificate-data": encoded, "client-key-data": encoded}
    config = kubeconfig(
        context_of(cluster.lab, cluster.context)[0], user if pem else {"token": token}
    )
    return Api(cluster.lab, write_json(cluster.lab.folder / unique("kubeconfig"), config), "it")
