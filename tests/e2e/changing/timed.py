"""Each option that applies in place, with the command that sets it and a way to see its effect."""

import time
from collections.abc import Callable
from contextlib import contextmanager
from typing import NamedTuple

from tests.e2e.workloads.support import Side
from tests.lab import pod, unique, wait_for
from tests.lab.manifests import resource

PROMISED_SECONDS = 10
ECHO = "nc -ll -p 9000 -e cat"
LOCAL = {"labels": {"app": "echo", "vk/place": "manual"}}


class Change(NamedTuple):
    what: str
    command: list[str]  # After `vk`.
    in_force: Callable[[], bool]


def start_echo(consumer, namespace):
    """Run the Service `echo` on the consumer's real node."""
    side = Side(consumer, namespace)
    service = {"selector": {"app": "echo"}, "ports": [{"port": 9000}]}
    side.apply(resource("v1", "Service", "echo", spec=service), pod("echo", ECHO, metadata=LOCAL))
    side.ready("echo")


def reaches_echo(edge, namespace):
    """Whether the offloaded pod `web` gets an answer from that namespace's Service `echo`."""
    script = f"(echo there; sleep 0.3) | timeout 3 nc echo.{namespace} 9000 || true"
    return edge.kubectl("exec", "web", "--", "sh", "-c", script) == "there\n"


class Changes:
    """Five changes of a peering with --network, whose offloaded pod `web` runs."""

    def __init__(self, edge):
        self.edge, self.consumer = edge, edge.consumer
        self.added = self.consumer.create_namespace(unique("added"))
        self.exposed = self.consumer.create_namespace(unique("exposed"))
        start_echo(self.consumer, self.exposed)
        offload = ["offload", edge.name, self.added]
        peer = ["peer", edge.name, "--reuse-values", "--yes"]
        self.each = [
            Change("namespace", offload, self._is_offloaded),
            Change("placement", [*offload, "--place=overflow"], self._is_placed),
            Change("exposed", [*peer, f"--expose={self.exposed}"], self._is_exposed),
            Change("capacity", [*peer, "--cpu=123"], self._has_capacity),
            Change("label", [*peer, "--node-label=example.com/rack=7"], self._has_label),
        ]

    @property
    def values(self):
        """All five, as the chart's values."""
        edge = self.edge
        return {
            "offload": [edge.namespace, self.added],
            "place": {edge.namespace: "always", self.added: "overflow"},
            "expose": [self.exposed],
            "capacity": {"cpu": 123},
            "nodeLabels": {"example.com/rack": "7"},
        }

    def close(self):
        for each in (self.added, self.exposed):
            self.consumer.delete("namespace", each)

    def _is_offloaded(self):
        """Whether vk has its rights in the namespace, on both sides."""
        remote, labels = f"{self.added}-{self.edge.name}", f"vk/peering={self.edge.name}"
        here = self.consumer.list("rolebinding", self.added, labels=labels)
        return bool(here and self.edge.provider.list("rolebinding", remote, labels=labels))

    def _is_placed(self):
        path = self.consumer.path("pod", None, self.added) + "?dryRun=All"
        return "vk/virtual-node" in str(self.consumer.request("POST", path, pod("trial"))["spec"])

    def _is_exposed(self):
        return reaches_echo(self.edge, self.exposed)

    def _has_capacity(self):
        return self.consumer.get("node", self.edge.name)["status"]["capacity"]["cpu"] == "123"

    def _has_label(self):
        return "example.com/rack" in self.consumer.get("node", self.edge.name)["metadata"]["labels"]


def check_in_time(act, changes, *, in_force=True):
    """Call `act`, and wait for each change's effect. `pytest -s` shows the times."""
    assert [each.what for each in changes if each.in_force() == in_force] == []
    began = time.monotonic()
    act()
    ended = time.monotonic()
    for each in changes:
        left = ended + PROMISED_SECONDS - time.monotonic()
        wait_for(lambda e=each: e.in_force() == in_force, each.what, timeout=left)
        after = time.monotonic() - ended
        print(f"{each.what}={in_force}: {ended - began:.1f} s to run, seen {after:.1f} s later")


@contextmanager
def undisturbed(edge):
    """Hold an exec that talks to a Service of the consumer. It and vk's pods must outlast this."""
    start_echo(edge.consumer, edge.namespace)
    wait_for(lambda: reaches_echo(edge, edge.namespace))
    own_pods = edge.own_pods()
    talk = ("--namespace", edge.namespace, "exec", "--stdin", "web", "--", "nc", "echo", "9000")
    with edge.consumer.start_kubectl(*talk) as stream:

        def check_echo():
            stream.stdin.write(b"again\n")
            stream.stdin.flush()
            assert stream.stdout.readline() == b"again\n"

        check_echo()
        yield
        check_echo()
        stream.kill()
    assert edge.own_pods() == own_pods
