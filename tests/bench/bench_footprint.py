"""The memory of a whole peering: all its pods in both clusters, at the default replicas."""

import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

from tests.bench.scenario import Row
from tests.e2e.peering.support import Installed
from tests.e2e.workloads.support import Side
from tests.lab import Lab, wait_for
from tests.lab.manifests import condition, resource

SERVICES = 20
PODS_EACH = 5
PATIENCE = 600  # Seconds for all the pods to start, or to go.
SETTLE = 30.0  # For the connections of the burst to close.
TARGETS = {(): 170, ("--network",): 350}  # MiB


def own_processes(edge):
    """Yield the part, such as "consumer's node", and the folder in /proc of each pod's process."""
    parts = {
        f"HOSTNAME={meta['name']}": f"{side}'s {meta['labels']['app.kubernetes.io/component']}"
        for side, home in edge.homes.items()
        for pod in getattr(edge, side).list("pod", home, fields="status.phase=Running")
        for meta in [pod["metadata"]]
    }
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for name in parts.keys() & (process / "environ").read_text("latin-1").split("\0"):
                found.add(name)
                yield parts[name], process
    assert found == parts.keys(), f"no process was found for {parts.keys() - found}"


def mib(process, field):
    return int((process / "status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def fill(edge, services):
    """Start real pods behind that many Services, and return how many once all are Ready."""
    side = Side(edge.consumer, edge.namespace, edge.name)
    for app in (f"app-{number}" for number in range(services)):
        spec = {"selector": {"app": app}, "ports": [{"port": 80}]}
        side.apply(resource("v1", "Service", app, spec=spec))
        side.control("Deployment", app, replicas=PODS_EACH)

    def ready():
        pods = edge.consumer.list("pod", edge.namespace)
        return sum(condition(each).get("status") == "True" for each in pods)

    wait_for(lambda: ready() == services * PODS_EACH, timeout=PATIENCE, interval=2)
    return ready()


def measure(edge, services, target):
    """Yield the row of the whole, then that of its private memory, and those of the parts."""
    edge.peer()
    pods = fill(edge, services)
    time.sleep(SETTLE)
    resident, private = Counter(), 0
    for part, process in own_processes(edge):
        resident[part] += mib(process, "VmRSS")
        private += mib(process, "RssAnon")
    work = f"A peering with {', '.join([*edge.flags, f'{pods} pods'])} and {services} Services"
    yield Row(f"{work}, resident memory", "MiB", [resident.total()], at_most=target)
    yield Row(f"{work}, less the files that it maps", "MiB", [private])
    for part, figure in sorted(resident.items()):
        yield Row(f"{work}, the {part} pods", "MiB", [figure])


def run(options):
    for flags, target in TARGETS.items():
        with Lab() as lab, Installed(lab, *flags) as edge:
            yield from measure(edge, max(1, round(SERVICES * options.scale)), target)
