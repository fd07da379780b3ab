"""The lab as the benchmark uses it: RKE2's layout, with the Go library's server as supervisor."""

from contextlib import ExitStack, contextmanager
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.bench.scenario import OTHER, go_peer
from tests.interop.peer import running
from tests.lab import wait_for
from tests.lab.lab import Lab
from tests.lab.manifests import condition
from tests.lab.peering import Peering
from vk.node.objects import TUNNELS_READY

SHELL = "shell"  # The pod with a real container.
DAEMONS = {
    "consumer apiserver": "consumer-1-apiserver",
    "provider apiserver": "provider-1-apiserver",
}


@contextmanager
def fast_lab():
    """A lab with no Python between kubectl and vk. Its `pids` are of the processes on that path."""
    peer = go_peer()
    with Lab(distro="rke2", servers=1) as lab:
        consumer = lab.consumer
        (server,) = consumer.servers
        lab.sandbox.end(f"{server.name}-supervisor")
        serving = consumer.server_ca.issue(server.name, hosts=[server.ip, "127.0.0.1"])
        arguments = f":{server.supervisor_port}", serving.cert, serving.key, consumer.client_ca.cert
        with (
            lab.inside(server.name),
            running(peer, "supervisor", *arguments) as (supervisor, _),
            lab.inside(),
        ):
            lab.pids = {role: lab.sandbox.pid(name) for role, name in DAEMONS.items()}
            lab.pids["supervisor"] = supervisor.pid
            lab.supervisor = supervisor
            yield lab


class Measured(Peering):
    """A peering in that lab."""

    def __init__(self, lab, *flags, program="vk", **keywords):
        super().__init__(lab, *flags, **keywords)
        self.program = program

    def wait_until_ready(self):
        def ready():
            node = self.consumer.get("node", self.name)
            taints = [taint["key"] for taint in node["spec"].get("taints", [])]
            assert not any(key.startswith("node.kubernetes.io/") for key in taints), taints
            return all(
                condition(node, kind)["status"] == "True" for kind in ("Ready", TUNNELS_READY)
            )

        wait_for(ready, f"the peering {self.name} to be ready")

    @property
    def pids(self):
        return {"vk": self.process.pid, **self.lab.pids}

    def routes(self):
        """The start of a kubectl command that reaches this peering's pods, each way."""
        return {
            "vk": ["kubectl", "--context=consumer", f"--namespace={self.namespace}"],
            "direct": ["kubectl", "--context=provider", f"--namespace={self.remote_namespace}"],
        }

    def metrics(self):
        return samples(self.monitor("metrics"))

    def peak_mib(self):
        """The most resident memory that the process has had."""
        status = Path(f"/proc/{self.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024


def programs(options):
    """The command of each commit that is measured, by contender."""
    return {"vk": "vk"} | ({OTHER: options.other.command} if options.other else {})


@contextmanager
def peerings(lab, options, *flags):
    """A peering for each of those."""
    with ExitStack() as stack:
        yield {
            name: stack.enter_context(Measured(lab, *flags, program=program))
            for name, program in programs(options).items()
        }


def samples(text):
    return [each for family in text_string_to_metric_families(text) for each in family.samples]
