"""The gateways' data path, beside OpenSSH's -L and kubectl port-forward."""

import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.bench import forwarders
from tests.bench.forwarders import LOOPBACK, Rig
from tests.bench.scenario import MIB, interleave, with_cpu
from tests.lab import Lab, pod, unique, wait_for
from tests.lab.manifests import resource

SECONDS = 3
FAR_SECONDS = 6  # About a hundred requests, one after the other.
CLIENTS = 16
ROUND_TRIP = 0.05
NARROW = 100e6 / 8  # Bytes a second.
SSH = "OpenSSH"
UNITS = {"us": 1e-6, "ms": 1e-3, "s": 1}


def iperf(forwarder, seconds):
    """A download for that long."""
    command = "iperf3", "--json", "--reverse", f"--client={LOOPBACK}", f"--port={forwarder.iperf}"

    def attempt():  # The server takes a moment between tests.
        done = subprocess.run([*command, f"--time={seconds}"], capture_output=True, timeout=120)
        report = json.loads(done.stdout)
        assert "error" not in report, report["error"]
        return report["end"]["sum_received"]

    received = wait_for(attempt, "iperf3 to run")
    return {"units": received["bytes"] / (1 << 30), "MiB/s": received["bits_per_second"] / 8 / MIB}


def wrk(forwarder, seconds, *flags, clients=CLIENTS):
    command = "wrk", "--threads=1", f"--connections={clients}", f"--duration={seconds}s", *flags
    url = f"http://{LOOPBACK}:{forwarder.http}/"
    report = subprocess.check_output([*command, "--timeout=30s", "--latency", url], text=True)
    if "Non-2xx" in report or "Socket errors" in report:
        raise RuntimeError(f"requests failed:\n{report}")
    p99, unit = re.search(r"99%\s+([\d.]+)(\w+)", report).groups()
    requests = int(re.search(r"(\d+) requests in", report)[1])
    return {"units": requests / 1e6, "round trips": float(p99) * UNITS[unit] / ROUND_TRIP}


def new_connections(forwarder, seconds):
    return wrk(forwarder, seconds, "--header=Connection: close")


def beside_bulk(forwarder, seconds):
    """The download's start counts too, as its window grows."""
    with ThreadPoolExecutor() as pool:
        bulk = pool.submit(iperf, forwarder, seconds)
        return wrk(forwarder, seconds, clients=1) | bulk.result()


def compare(options, contenders, work, seconds):
    def measure(forwarder):
        length = max(1, round(seconds * options.scale))
        sample = with_cpu(forwarder.pids, partial(work, forwarder, length))
        return sample | {"cost": sum(sample[f"cpu:{n}"] for n in forwarder.pids) / sample["units"]}

    return interleave(options.rounds, {n: partial(measure, f) for n, f in contenders.items()})


def direct(rig, options):
    both = {"vk": rig.gateways(), SSH: rig.ssh()}
    for name, work, unit, target in (
        ("bulk", iperf, "s/GiB", 1.3),
        ("a keep-alive request", wrk, "µs", 1.2),
        ("a new connection", new_connections, "µs", 1.2),
    ):
        rounds = compare(options, both, work, SECONDS)
        yield rounds.row(f"Direct link, CPU for {name}", "cost", unit, at_most=target)
    same_cipher = {"vk": both["vk"], SSH: rig.ssh(cipher="aes256-gcm@openssh.com")}
    rounds = compare(options, same_cipher, iperf, SECONDS)
    yield rounds.row("Direct link, CPU for bulk, both with AES-GCM", "cost", "s/GiB")


def far_apart(rig, options):
    wide = partial(rig.distance, round_trip=ROUND_TRIP)
    both = {"vk": rig.gateways(wide), SSH: rig.ssh(wide)}
    rounds = compare(options, both, iperf, FAR_SECONDS)
    yield rounds.row("50 ms apart, one stream", "MiB/s", "MiB/s", at_least=0.8)
    narrow = partial(wide, rate=NARROW)
    for path, contenders in (
        ("50 ms apart", both),
        ("50 ms apart at 100 Mbit/s", {"vk": rig.gateways(narrow), SSH: rig.ssh(narrow)}),
    ):
        rounds = compare(options, contenders, beside_bulk, FAR_SECONDS)
        work = f"{path}, a request beside bulk, p99"
        yield rounds.row(work, "round trips", "round trips", at_most=2, absolute=True)
        yield rounds.row(f"{path}, that bulk", "MiB/s", "MiB/s")


def through_api(lab, options):
    """The servers and the gateway run on a node, where a pod of its network stands for them."""
    provider, name = lab.provider, unique("bench")
    labels = {"app": name}
    provider.create(pod(name, namespace="default", metadata={"labels": labels}, hostNetwork=True))
    provider.wait_ready("pod", name, "default")

    def service_proxy(port):
        spec = {"selector": labels, "ports": [{"name": "link", "port": port}]}
        provider.create(resource("v1", "Service", name, "default", spec=spec))
        path = f"/api/v1/namespaces/default/services/{name}:link/proxy/"
        return {"kubeconfig": str(lab.kubeconfig), "context": "provider", "path": path}

    with Rig(lab, provider.node.name) as rig:
        rig.start_servers()
        both = {"vk": rig.gateways(service_proxy), "kubectl port-forward": rig.port_forward(name)}
        for forwarder in both.values():
            forwarder.pids["apiserver"] = lab.sandbox.pid("provider-1-apiserver")
        rounds = compare(options, both, iperf, SECONDS)
        yield rounds.row("Through the API server, one stream", "MiB/s", "MiB/s", at_least=1.5)


def run(options):
    forwarders.install()
    with Lab() as lab:
        with Rig(lab) as rig:
            rig.start_servers()
            yield from direct(rig, options)
            yield from far_apart(rig, options)
        yield from through_api(lab, options)
