"""Connections to a pod's IP in the other cluster, beside those through a Service.

With --pod-ips a Service's traffic passes the router too, so the Service is a second peering's,
which has --network alone.
"""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from tests.bench.scenario import Row, interleave
from tests.e2e.network.program import TALK_PORT
from tests.e2e.network.scene import Scene
from tests.lab import Lab

CLIENT = Path(__file__).with_name("pod_client.py")
SECONDS = 1.5
CONNECTIONS = 200
ROUTERS = "app.kubernetes.io/component=router"


def measure(server, function, size, shell, address):
    """The sample of that function of pod_client.py, run in the shell's pod."""
    command = "python", "-", function, address, str(TALK_PORT), str(size)
    place = "--namespace", shell.namespace, "exec", "--stdin", shell.name
    sample = json.loads(shell.cluster.kubectl(*place, "--", *command, input=CLIENT.read_text()))
    if (servers := sample.pop("servers")) != [server]:
        raise RuntimeError(f"{address} led to {servers}, and not to {server}")
    return sample


def compare(net, plain, options, client, way):
    (shell, server), (other, _) = net.ends(client), plain.ends(client)
    pod_ip = net.ready(server)["status"]["podIP"]
    shell.reaches(pod_ip, server, port=8000)
    other.reaches(server, server)
    ways = {"vk": (shell, pod_ip), "a Service": (other, other.dig(server)[-1])}

    def rounds(function, size):
        work = partial(measure, server, function, size)
        return interleave(options.rounds, {n: partial(work, *each) for n, each in ways.items()})

    downloads = rounds("download", SECONDS * options.scale)
    yield downloads.row(f"A pod IP {way}, one download", "MiB/s", "MiB/s", at_least=0.8)
    connections = rounds("connect", max(1, CONNECTIONS * options.scale))
    yield connections.row(f"A pod IP {way}, a new connection", "ms", "ms", at_most=1.3)
    failed = {n: [sum(each["failed"] for each in got)] for n, got in connections.samples.items()}
    work = f"A pod IP {way}, new connections that failed"
    beside = "a Service", failed["a Service"]
    yield Row(work, "connections", failed["vk"], *beside, at_most=0, adds=True, absolute=True)


def router_memory(net, side):
    """The most that the side's one router has had resident, in MiB."""
    cluster, home = getattr(net, side), net.homes[side]
    (router,) = cluster.list("pod", home, labels=ROUTERS)
    name = router["metadata"]["name"]
    status = cluster.kubectl("--namespace", home, "exec", name, "--", "cat", "/proc/1/status")
    return int(re.search(r"VmHWM:\s+(\d+) kB", status)[1]) / 1024


def start(net, flags):
    net.start_local_pods()
    net.peer("--yes", *flags, *net.network_flags)
    net.start_offloaded_pods()


def run(options):
    with Lab(ranges="apart") as lab, lab.inside():  # The peerings end with the lab.
        # With one replica a side, every round takes the same gateways and the same link.
        net, plain = (Scene(lab, gateway={"replicas": 1}) for _ in range(2))
        with ThreadPoolExecutor() as pool:
            list(pool.map(start, (net, plain), (["--pod-ips"], [])))
        yield from compare(net, plain, options, "near", "in the provider")
        yield from compare(net, plain, options, "far", "in the consumer")
        for side in net.homes:
            work = f"The {side}'s router, peak resident memory"
            yield Row(work, "MiB", [router_memory(net, side)], at_most=45)
