"""Labelled namespaces come and go, each with a pod."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

from tests.bench.scenario import Row, interleave, timed
from tests.e2e.labelled.support import Labelled, counterparts
from tests.e2e.peering.support import KINDS, Installed
from tests.e2e.workloads.support import Side
from tests.lab import Lab, pod, unique, wait_for

NAMESPACES = 200
AT_ONCE = 20
PLACES = 2 * AT_ONCE  # A counterpart keeps its place for a while after its namespace has gone.
PATIENCE = 300  # Seconds for any one step. Each cluster deletes only a few namespaces at a time.
SETTLE = 60.0  # For idle watches and connections to close.
WITHIN = 1.1


def footprints(edge):
    """The resident MiB and the descriptors of vk's one replica and of the agent."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            for command, title in (("node", "vk"), ("agent", "the agent")):
                if (process / "cmdline").read_text().endswith(f"\0{command}\0{edge.name}\0"):
                    resident = (process / "status").read_text().partition("VmRSS:")[2].split()[0]
                    found[f"memory of {title}", "MiB"] = int(resident) / 1024
                    found[f"descriptors of {title}", ""] = len(list((process / "fd").iterdir()))
    return found


def objects(lab):
    """All that either cluster holds, of the kinds that vk could leave."""
    return {
        (cluster.context, kind, each["metadata"].get("namespace"), each["metadata"]["name"])
        for cluster in (lab.consumer, lab.provider)
        for kind in KINDS
        for each in cluster.list(kind)
    }


def until_running(side, name):
    def phase():
        return side.get(name)["status"]["phase"]

    wait_for(lambda: phase() != "Pending", timeout=PATIENCE)
    assert phase() == "Running"


def come_and_go(edge, _):
    run = Labelled(edge).make(pod("one"))
    until_running(run, "one")
    run.remove()
    run.api.wait_gone("namespace", run.namespace, timeout=PATIENCE, interval=1)


def churn(edge, count):
    """Yield the rows of what the churn leaves behind."""
    time.sleep(SETTLE / 2)  # What the installation has opened is no part of the start.
    began, held = footprints(edge), objects(edge.lab)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        took = timed(lambda: list(pool.map(partial(come_and_go, edge), range(count))))
    wait_for(lambda: not counterparts(edge), timeout=PATIENCE, interval=1)
    time.sleep(SETTLE)
    work, left = f"{count} namespaces come and go", objects(edge.lab) - held
    assert not left, f"the churn has left {left}"
    yield Row(f"{work}, {AT_ONCE} at a time", "s", [took["ms"] / 1000])
    for (what, unit), figure in footprints(edge).items():
        yield Row(f"{work}, {what}", unit, [figure], "before", [began[what, unit]], at_most=WITHIN)


def first_pod(edge, rounds):
    """The row of a pod's start in a namespace of the same apply, beside one in an offloaded one."""

    def in_new():
        run = Labelled(edge)
        sample = timed(lambda: until_running(run.make(pod("one")), "one"))
        run.remove()
        return sample

    def in_old():
        side, name = Side(edge.consumer, edge.namespace), unique("one")
        manifest = json.dumps(pod(name, runtimeClassName=edge.name))
        apply = partial(side.kubectl, "apply", "--filename=-", input=manifest)
        return timed(lambda: apply() and until_running(side, name))

    measured = interleave(rounds, {"vk": in_new, "an offloaded namespace": in_old})
    return measured.row("A new labelled namespace's first pod", "ms", "ms", adds=True, at_most=5000)


def run(options):
    flag = f"--dynamic-namespaces={PLACES}"
    with Lab() as lab, Installed(lab, flag, replicas=1, lingerSeconds=0) as edge:
        edge.peer()
        yield from churn(edge, max(2, round(NAMESPACES * options.scale)))
        yield first_pod(edge, options.rounds)
