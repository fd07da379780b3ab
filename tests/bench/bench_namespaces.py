"""Offload many namespaces, of which a few have a pod with a ConfigMap, a token and a Service."""

import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from itertools import pairwise
from pathlib import Path

from tests.bench.bench_bursts import KUBELET_RENEWAL
from tests.bench.rig import Measured, programs
from tests.bench.scenario import Rounds, cpu_seconds
from tests.lab import Lab, wait_for
from tests.lab.manifests import resource
from vk.node.lease import NAMESPACE as LEASE_NAMESPACE

OFFLOADED = 500
IN_USE = 20
REST = 60.0
LOOK_INTERVAL = 1.0
START_SECONDS = 600  # The first start makes every namespace in the provider.


class Renewals:
    """The times that the Lease has shown, as vk wrote them."""

    def __init__(self, peering):
        self.peering, self.times = peering, set()

    def look(self):
        if lease := self.peering.consumer.find("lease", self.peering.name, LEASE_NAMESPACE):
            self.times.add(datetime.fromisoformat(lease["spec"]["renewTime"]).timestamp())

    def until(self, condition, what):
        wait_for(
            lambda: self.look() or condition(), what, timeout=START_SECONDS, interval=LOOK_INTERVAL
        )

    def longest_gap(self):
        return max(later - first for first, later in pairwise([*sorted(self.times), time.time()]))


def use(peering, namespace):
    consumer = peering.consumer
    consumer.create(resource("v1", "ConfigMap", "settings", namespace, data={"a": "b"}))
    spec = {"selector": {"app": "one"}, "ports": [{"port": 80}]}
    consumer.create(resource("v1", "Service", "one", namespace, spec=spec))
    pod = peering.pod(
        "one",
        namespace=namespace,
        metadata={"labels": spec["selector"]},
        volumes=[{"name": "settings", "configMap": {"name": "settings"}}],
        container={"volumeMounts": [{"name": "settings", "mountPath": "/settings"}]},
    )
    consumer.create(pod)


def measure(program, offloaded, in_use, rest):
    namespaces = [f"team-{number}" for number in range(offloaded)]
    with Lab() as lab:
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lab.consumer.create_namespace, namespaces))
        flags = [f"--offload={name}" for name in namespaces[1:]]
        peering = Measured(lab, *flags, program=program, namespace=namespaces[0])

        def all_run():
            bound = f"spec.nodeName={peering.name},status.phase=Running"
            return len(lab.consumer.list("pod", labels="app=one", fields=bound)) == in_use

        try:
            pid, renewals = peering.start(wait=False).process.pid, Renewals(peering)
            renewals.until(lambda: lab.consumer.find("runtimeclass", peering.name), "vk to start")
            for namespace in namespaces[:in_use]:
                use(peering, namespace)
            renewals.until(all_run, "the pods to run")
            since, used = time.monotonic(), cpu_seconds(pid)
            renewals.until(lambda: time.monotonic() > since + rest, "the rest")
            at_rest = 100 * (cpu_seconds(pid) - used) / (time.monotonic() - since)
            descriptors = len(list(Path(f"/proc/{pid}/fd").iterdir()))
            peak, gap = peering.peak_mib(), renewals.longest_gap()
        finally:
            peering.kill()
    return {"peak": peak, "descriptors": descriptors, "at_rest": at_rest, "gap": gap}


def run(options):
    offloaded, in_use = (max(2, round(count * options.scale)) for count in (OFFLOADED, IN_USE))
    sizes = offloaded, in_use, REST * options.scale
    # Each commit has a new lab, as its first start is measured.
    rounds = Rounds({name: [measure(each, *sizes)] for name, each in programs(options).items()})
    work = f"{offloaded} namespaces, {in_use} in use"
    yield rounds.row(f"{work}, peak memory", "peak", "MiB", at_most=120)
    yield rounds.row(f"{work}, descriptors", "descriptors", "")
    yield rounds.row(f"{work}, CPU once the pods run", "at_rest", "% of a core")
    yield rounds.row(f"{work}, longest Lease gap", "gap", "s", at_most=KUBELET_RENEWAL)
