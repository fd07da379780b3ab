"""What `make demo` shows."""

import os
import shlex
from functools import partial

from tests.lab import image, tools
from tests.lab.manifests import IMAGE, pod, resource
from tests.lab.options import LabError
from tests.lab.peering import Peering
from tests.lab.waiting import wait_for

NODE = "edge"
POD = "hello"
PEER_SECONDS = 400


class DemoPeering(Peering):
    """With vk's own defaults, as a user would start it."""

    @property
    def command(self):
        contexts = ["--context", "consumer", "--remote-context", "provider"]
        return ["vk", "run", self.name, *contexts, "--state-dir", self.state_dir]


def show(lab):
    """Peer the clusters, and leave vk and the pods running until the lab ends."""
    network = _wants_network()
    if network:
        _install(lab)
    else:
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
    _run(lab, "--context=provider", f"--namespace=default-{NODE}", "get", "pods")
    _run(lab, "logs", POD)
    _run(lab, "exec", POD, "--", "ps")
    if network:
        _show_network(lab)
    else:
        tools.say(f"vk's log is {peering.log_file}")


def _wants_network():
    if (value := os.environ.get("NETWORK", "")) not in ("", "0", "1"):
        raise LabError(f"NETWORK is {value!r}. Give 1, or leave it out.")
    return value == "1"


def _install(lab):
    """Gateways are pods, so this takes the image and `vk peer`."""
    command = ["vk", "peer", NODE, "--remote-context", "provider"]
    command += ["--image", image.load(lab), "--network"]
    _echo(command)
    lab.run(*command, stdout=None, stderr=None, timeout=PEER_SECONDS)


def _show_network(lab):
    tools.say("creating two web servers, each with a Service: near, and far, which is offloaded")
    for name, spec in (("near", {}), ("far", {"runtimeClassName": NODE})):
        where = "provider" if spec else "consumer"
        script = f"echo Hello from {name}, in the {where} >/tmp/index.html; httpd -p 8000 -h /tmp"
        labels, ports = {"demo": name}, [{"port": 80, "targetPort": 8000}]
        lab.consumer.apply(
            pod(name, script, metadata={"labels": labels}, **spec),
            resource("v1", "Service", name, spec={"selector": labels, "ports": ports}),
        )
    for client, server in (
        ("near", "far"),
        ("far", "near"),
        ("far", "near.default.svc.cluster.local"),
    ):
        fetch = ["wget", "-qO-", f"http://{server}"]
        wait_for(partial(lab.consumer.kubectl, "exec", client, "--", "timeout", "5", *fetch))
        _run(lab, "exec", client, "--", *fetch)
    _run(lab, "exec", "far", "--", "nslookup", "-type=a", "near.default.svc.cluster.local")
    _echo(["vk", "status"])
    print(lab.run("vk", "status").stdout, flush=True)


def _run(lab, *arguments):
    _echo(["kubectl", *arguments])
    print(lab.run("kubectl", *arguments).stdout, flush=True)


def _echo(command):
    print(f"$ {shlex.join(map(str, command))}", flush=True)
