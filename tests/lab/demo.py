"""What `make demo` shows."""

import shlex

from tests.lab import tools
from tests.lab.manifests import IMAGE, pod
from tests.lab.peering import Peering
from tests.lab.waiting import wait_for

NODE = "edge"
POD = "hello"


class DemoPeering(Peering):
    """With vk's own defaults, as a user would start it."""

    @property
    def command(self):
        contexts = ["--context", "consumer", "--remote-context", "provider"]
        return ["vk", "run", self.name, *contexts, "--state-dir", self.state_dir]


def show(lab):
    """Peer the clusters, and leave vk and the pod running until the lab ends."""
    peering = DemoPeering(lab, name=NODE, namespace="default")
    _echo(peering.command)
    peering.start()
    _run(lab, "get", "nodes")

    tools.say(f"creating the pod {POD}, from {IMAGE}, with `runtimeClassName: {NODE}`")
    lab.consumer.apply(pod(POD, "echo Hello from the provider", runtimeClassName=NODE))
    lab.consumer.wait_ready("pod", POD)
    wait_for(lambda: lab.consumer.kubectl("logs", POD))
    columns = "--output=custom-columns=NAME:.metadata.name,STATUS:.status.phase,NODE:.spec.nodeName"
    _run(lab, "get", "pods", columns)
    _run(lab, "--context=provider", f"--namespace={peering.remote_namespace}", "get", "pods")
    _run(lab, "logs", POD)
    _run(lab, "exec", POD, "--", "ps")
    tools.say(f"vk's log is {peering.log_file}")
    return peering


def _run(lab, *arguments):
    _echo(["kubectl", *arguments])
    print(lab.run("kubectl", *arguments).stdout, flush=True)


def _echo(command):
    print(f"$ {shlex.join(map(str, command))}", flush=True)
