"""`vk run` as a subprocess, under names of its own so that many can share a lab."""

import signal
import subprocess
import urllib.request
from contextlib import suppress

from tests.lab import manifests
from tests.lab.cluster import Cluster
from tests.lab.manifests import condition, unique
from tests.lab.network import host_port
from tests.lab.options import LabError
from tests.lab.waiting import PATIENCE, wait_for
from vk.peering import names


class Peering:
    """`with Peering(lab, "--some-flag") as peering:` starts it, and removes what it made."""

    program = "vk"

    def __init__(self, lab, *flags, name=None, namespace=None, context="consumer", env=None):
        self.lab, self.consumer, self.provider = lab, lab.consumer, lab.provider
        self.flags, self.context, self.env = list(flags), context, env
        self.name = name or unique("edge")
        self.namespace = namespace or unique("test")
        self.remote_namespace = f"{self.namespace}-{self.name}"
        self._owns_namespace = namespace is None
        self._owns_name = False
        self.state_dir = lab.folder / "state" / unique(self.name)
        self.log_file = lab.folder / "logs" / f"vk-{self.state_dir.name}.log"
        self.port, self.metrics_port = lab.free_port(), lab.free_port()
        self.ip = "127.0.0.1"
        self.process = None

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *error):
        self.close()

    @property
    def command(self):
        return [
            *(self.program, "run", self.name),
            *("--context", self.context, "--remote-context", "provider"),
            *("--offload", self.namespace, "--state-dir", self.state_dir),
            *("--port", self.port, "--metrics-port", self.metrics_port, *self.flags),
        ]

    def start(self, wait=True):
        if self.process is None:
            self._owns_name = not self.consumer.find("node", self.name)
            self.consumer.create_namespace(self.namespace)
        with self.log_file.open("ab") as log:
            self.process = self.lab.popen(
                *self.command,
                env=self.env,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,  # A Ctrl-C in the demo's shell is not for vk.
            )
        if wait:
            self.wait_until_ready()
        return self

    def wait_until_ready(self, timeout=PATIENCE):
        """Until the Node is Ready and every supervisor that is up has a tunnel."""
        servers = self.consumer.servers if isinstance(self.consumer, Cluster) else []
        servers = [server for server in servers if server.is_up and server.supervisor_port]

        def ready():
            if self.process.poll() is not None:
                raise LabError(f"vk exited with {self.process.returncode}:\n{self.log()}")
            node = self.consumer.get("node", self.name)
            assert condition(node).get("status") == "True", f"Node's Ready is {condition(node)}"
            taints = [taint["key"] for taint in node["spec"].get("taints", [])]
            assert not any(key.startswith("node.kubernetes.io/") for key in taints), taints
            missing = [server.name for server in servers if self.name not in server.sessions()]
            assert not missing, f"no tunnel to {missing}"
            return self.consumer.get("runtimeclass", self.name)

        try:
            wait_for(ready, f"the peering {self.name} to be ready", timeout=timeout)
        except AssertionError as error:
            error.add_note(f"vk's log:\n{self.log()}")
            raise

    def stop(self, number=signal.SIGTERM):
        """Signal vk and return its exit status."""
        self.process.send_signal(number)
        return self.process.wait(PATIENCE)

    def kill(self):
        return self.stop(signal.SIGKILL)

    def restart(self, *, kill=False, wait=True):
        self.kill() if kill else self.stop()
        return self.start(wait)

    def log(self):
        return self.log_file.read_text(errors="replace")

    def monitor(self, path):
        """A page of the metrics port."""
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        url = f"http://{host_port(self.ip, self.metrics_port)}/{path}"
        with self.lab.inside(), direct.open(url, timeout=30) as answer:
            return answer.read().decode()

    def metric(self, prefix):
        """The sum of the samples that start so."""
        lines = self.monitor("metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(prefix))

    def pod(self, name, script=None, **keywords):
        """The manifest of a pod that asks for this peering's node; see `manifests.pod`."""
        defaults = {"namespace": self.namespace, "runtimeClassName": self.name}
        return manifests.pod(name, script, **defaults | keywords)

    def run_pod(self, name, script=None, **keywords):
        """Create such a pod, and return it once it is Ready."""
        self.consumer.apply(self.pod(name, script, **keywords))
        return self.consumer.wait_ready("pod", name, self.namespace)

    def kubectl(self, *arguments, **keywords):
        """kubectl on the consumer, in the offloaded namespace."""
        return self.consumer.kubectl("--namespace", self.namespace, *arguments, **keywords)

    def close(self):
        if self.process:
            self.kill()
        # The test may have left a cluster down.
        with suppress(AssertionError, OSError):
            if self._owns_namespace:
                self.consumer.delete("namespace", self.namespace)
        if not self._owns_name:  # A real node's, or another Peering's to remove.
            return
        with suppress(AssertionError, OSError):
            self._remove_node()
            self._remove_marked(self.consumer)
            self._remove_storage()
        with suppress(AssertionError, OSError):
            self._remove_finalizers()
            self._remove_marked(self.provider)

    def _remove_finalizers(self):
        """With vk gone, they would keep the provider's namespaces for ever."""
        patch = {"metadata": {"$deleteFromPrimitiveList/finalizers": [names.FINALIZER]}}
        for copy in self.provider.list("pod", labels=f"{names.PEERING_LABEL}={self.name}"):
            meta = copy["metadata"]
            if names.FINALIZER in meta.get("finalizers", []):
                with suppress(AssertionError):  # It has gone meanwhile.
                    self.provider.patch(
                        "pod", meta["name"], patch, meta["namespace"], type="strategic"
                    )

    def _remove_node(self):
        self.consumer.delete("node", self.name)
        with suppress(AssertionError):  # With no finalizer, it has gone already.
            self.consumer.patch("node", self.name, {"metadata": {"finalizers": None}})
        self.consumer.delete("runtimeclass", self.name)
        for pod in self.consumer.list("pod", fields=f"spec.nodeName={self.name}"):
            self.consumer.delete(
                "pod", pod["metadata"]["name"], pod["metadata"]["namespace"], grace=0
            )

    def _remove_storage(self):
        kinds = ["persistentvolume", "storageclass"]
        kinds += ["validatingadmissionpolicybinding", "validatingadmissionpolicy"]
        for kind in kinds:
            for thing in self.consumer.list(kind, labels=f"{names.PEERING_LABEL}={self.name}"):
                self.consumer.delete(kind, thing["metadata"]["name"])

    def _remove_marked(self, cluster):
        made = f"{names.PEERING_LABEL}={self.name}"
        kinds = ("clusterrolebinding", "clusterrole", "rolebinding", "role")
        # Of namespaces, only those that vk itself created.
        selectors = dict.fromkeys(kinds, made) | {"namespace": f"{made},{names.CREATED_LABEL}"}
        for kind, labels in selectors.items():
            for thing in cluster.list(kind, labels=labels):
                meta = thing["metadata"]
                cluster.delete(kind, meta["name"], meta.get("namespace"))
