"""A vk on a machine of its own, with work that no fault may harm."""

import itertools
import json
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager, suppress

from cryptography import x509

from tests.lab import Peering, unique, wait_for
from tests.lab.manifests import condition, resource
from tests.lab.network import Host
from tests.lab.pki import write_json

FIRST_BLOCK = 3  # The workstation and the clusters have the ones before.
BLOCK_SIZE = 250
UNTIL_TOLD = "trap exit TERM; until [ -e /finish ]; do sleep 1; done"


class Scene(ExitStack):
    """What one test has started, and the times that it took."""

    def __init__(self, lab, properties):
        super().__init__()
        self.lab, self.consumer, self.provider = lab, lab.consumer, lab.provider
        self._properties = properties

    def machine(self):
        """A new host, so that cutting it off disturbs no other test."""
        for count in itertools.count():
            block, number = divmod(count, BLOCK_SIZE)
            host = Host(f"machine-{count}", FIRST_BLOCK + block, number + 1)
            with suppress(FileExistsError):  # Other processes may share the lab.
                (self.lab.folder / host.name).touch(exist_ok=False)
                break
        self.lab.network.add(host)
        self.callback(self.lab.network.remove, host)
        return host

    def start(self, *flags, machine=None, **keywords):
        """A running Site with its work under way. Keywords are those of Peering."""
        site = self.enter_context(Site(self.lab, machine or self.machine(), *flags, **keywords))
        site.begin_work()
        return site

    def replica_of(self, site):
        """Another vk for the same node, not yet started."""
        names = {"name": site.name, "namespace": site.namespace, "context": site.context}
        replica = Site(self.lab, self.machine(), *site.flags, **names)
        replica.state_dir, replica.port, replica.uids = site.state_dir, site.port, site.uids
        self.push(replica)
        return replica

    def record(self, what, since):
        """For the table at the end of `make soak`. No test asserts on a time."""
        self._properties.append(("recovery", (what, time.monotonic() - since)))

    @contextmanager
    def timed(self, what):
        since = time.monotonic()
        yield
        self.record(what, since)


class Site(Peering):
    def __init__(self, lab, machine, *flags, **keywords):
        super().__init__(lab, *flags, **keywords)
        self.machine = machine
        self.ip = machine.ip(lab.consumer.family)
        self.uids = {}  # Of each consumer pod's copy, when first seen.

    def __exit__(self, kind, error, trace):
        if error and self.process:
            error.add_note("\n".join([f"{self.name} logged:", *self.log().splitlines()[-40:]]))
        self.close()

    @property
    def command(self):
        return ["nsenter", f"--net={self.lab.sandbox.netns(self.machine.name)}", *super().command]

    def begin_work(self):
        """A pod that mounts a ConfigMap, and a Job that is half-way through."""
        self.consumer.apply(resource("v1", "ConfigMap", "steady", self.namespace))
        self.start_job("busy", UNTIL_TOLD)
        self.run_pod("steady", "echo steady", **self.mounting("steady"))
        wait_for(
            lambda: [pod["status"]["phase"] for pod in self.pods().values()] == ["Running"] * 2
        )
        self._compare_copies()

    def mounting(self, config_map):
        return {
            "volumes": [{"name": "config", "configMap": {"name": config_map}}],
            "container": {"volumeMounts": [{"name": "config", "mountPath": "/config"}]},
        }

    def start_job(self, name, script="true"):
        """It has the default retries, so a pod that is wrongly failed shows as a second run."""
        template = {"spec": self.pod(name, script, idle=False)["spec"]}
        job = resource("batch/v1", "Job", name, self.namespace, spec={"template": template})
        self.consumer.create(job)
        return name

    def finish_busy_job(self):
        (name,) = (name for name in self.copies() if name.startswith("busy-"))
        self.provider.kubectl("-n", self.remote_namespace, "exec", name, "--", "touch", "/finish")

    def wait_for_job(self, name):
        wait_for(
            lambda: self.consumer.get("job", name, self.namespace)["status"]["succeeded"],
            f"the Job {name} to succeed",
        )

    def wait_for_autonomy(self):
        wait_for(lambda: "tolerationSeconds" not in str([p["spec"] for p in self.pods().values()]))

    def pods(self):
        return _by_name(self.consumer.list("pod", self.namespace))

    def copies(self):
        return _by_name(self.provider.list("pod", self.remote_namespace))

    def condition(self, kind="Ready"):
        return condition(self.consumer.get("node", self.name), kind)

    def report(self):
        node = self.consumer.get("node", self.name)
        return json.loads(node["metadata"]["annotations"]["vk/report"])

    def logs_work(self, server):
        path = server.path("pod", "steady", self.namespace)
        return server.request("GET", f"{path}/log") == "steady\n"

    def wait_for_logs(self, *servers):
        for server in servers or [each for each in self.consumer.servers if each.is_up]:
            wait_for(lambda: self.logs_work(server), f"logs through {server}")  # noqa: B023

    def check(self, *servers):
        """What must hold after any fault. Logs must work through `servers`, or all that are up."""
        assert self.process.poll() is None, "vk has exited"
        wait_for(lambda: self.condition()["status"] == "True", "the Node to be Ready")
        self.wait_for_job(self.start_job(unique("after")))  # Both watches are alive.
        wait_for(self._nothing_is_orphaned)
        self._compare_copies()
        runs = self._runs()
        assert {name: len(uids) for name, uids in runs.items() if len(uids) > 1} == {}
        for job in self.consumer.list("job", self.namespace):
            assert not job["status"].get("failed"), job["metadata"]["name"]
        wait_for(lambda: "busy" in self._runs(), "the provider's record of the Job's one run")
        self.wait_for_logs(*servers)
        assert "Traceback" not in self.log()

    def _nothing_is_orphaned(self):
        pods, copies = self.pods(), self.copies()
        assert not [name for name, pod in pods.items() if deleting(pod)]
        assert pods.keys() == copies.keys()
        used = json.dumps([copy["spec"] for copy in copies.values()])
        for kind in ("configmap", "secret"):
            carried = _by_name(self.provider.list(kind, self.remote_namespace, labels="vk/peering"))
            assert not [name for name in carried if f'"{name}"' not in used], kind
        return True

    def _compare_copies(self):
        pods, copies = self.pods(), self.copies()
        assert pods["steady"]["status"]["phase"] == "Running"
        for name, pod in pods.items():
            copy = copies[name]["metadata"]
            assert "deletionTimestamp" not in copy, name
            assert self.uids.setdefault(pod["metadata"]["uid"], copy["uid"]) == copy["uid"], name

    def _runs(self):
        """For each Job or lone pod, every copy that the provider's scheduler ever placed."""
        jobs = _by_name(self.consumer.list("job", self.namespace))
        runs = defaultdict(set)
        for event in self.provider.list("event", self.remote_namespace, fields="reason=Scheduled"):
            copy = event["involvedObject"]
            job = copy["name"].rpartition("-")[0]
            runs[job if job in jobs else copy["name"]].add(copy["uid"])
        return runs


def _by_name(objects):
    return {each["metadata"]["name"]: each for each in objects}


def deleting(thing):
    return "deletionTimestamp" in thing["metadata"]


def kubeconfig_with(lab, **changes):
    """The environment for a copy of the lab's kubeconfig, with fields added to its clusters."""
    config = json.loads(lab.kubeconfig.read_text())
    for entry in config["clusters"]:
        entry["cluster"] |= changes.get(entry["name"], {})
    return {"KUBECONFIG": str(write_json(lab.folder / unique("kubeconfig"), config))}


def stored(site, kind):
    return x509.load_pem_x509_certificate((site.state_dir / f"{kind}.pem").read_bytes())


def plant_client_certificate(site, seconds):
    pair = site.consumer.client_ca.issue(
        f"system:node:{site.name}", ["system:nodes"], seconds=seconds
    )
    (site.state_dir / "client.pem").write_bytes(pair.cert.read_bytes() + pair.key.read_bytes())


def echoes(stream):
    """Whether a `kubectl exec -i … cat` still answers."""
    line = f"{unique('line')}\n".encode()
    stream.stdin.write(line)
    stream.stdin.flush()
    return stream.stdout.readline() == line


def open_stream(scene, site, server=None):
    arguments = ("-n", site.namespace, "exec", "-i", "steady", "--", "cat")
    stream = scene.enter_context((server or scene.consumer).start_kubectl(*arguments))
    assert echoes(stream)
    return stream
