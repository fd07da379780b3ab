"""Create many pods at once, rest, restart vk, and delete them: once for each size, with a new vk.

The pods name their node, so the consumer's scheduler takes no part, and each has a token to carry.
The provider's node only marks them Running. One real pod takes keystrokes meanwhile.
"""

import asyncio
import json
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import pairwise
from operator import attrgetter
from statistics import median

import uvloop

from tests.bench.crowd import CROWD, Crowd, background, for_each, hollow_provider, until_zero
from tests.bench.rig import SHELL, Measured, fast_lab, programs, samples
from tests.bench.scenario import OTHER, Row, cpu_seconds, percentile, turns
from tests.interop.peer import running
from tests.lab import wait_for
from tests.lab.release import COMMIT
from vk.kube.cache import Cache
from vk.kube.resources import LEASES, SECRETS
from vk.node.lease import NAMESPACE as LEASE_NAMESPACE

REST = 20.0
POD_CPU = 0.75  # The most, as a multiple of the last release's.
MOST_ROUNDS = 2  # Of the middle size. The others run once.
KUBELET_RENEWAL = 10  # Seconds between a kubelet's renewals of its Lease.
LOOK_INTERVAL = 0.5  # Each look at the metrics costs vk a little CPU, which counts.
TIMING_INTERVAL = 0.05
READS = ("GET", "LIST", "WATCH", "CONNECT")


class Burst:
    def __init__(self, peering, size):
        self.peering, self.size = peering, size
        self.seconds, self.cpu = {}, {}
        self.renewals, self.keystrokes = [], {}
        self.peak_mib = 0

    async def run(self, rest):
        peering = self.peering
        async with hollow_provider(peering) as (consumer, provider):
            crowd = Crowd(consumer, peering.namespace)
            lease = Cache(consumer, LEASES, LEASE_NAMESPACE, fields=f"metadata.name={peering.name}")
            lease.listen(lambda *_: self.renewals.append(time.monotonic()))
            async with background(crowd.cache.run()):
                async with background(lease.run()):
                    with self.typing(), self.phase("create"):
                        await for_each(map(self.manifest, range(self.size)), crowd.create)
                        await crowd.until_running(self.size)
                        await asyncio.to_thread(self.wait_until_idle)
                    self.renewals.append(time.monotonic())  # The gap that is still open counts.
                with self.phase("rest"):
                    await asyncio.sleep(rest)
                await asyncio.to_thread(self.restart)
                secrets = Cache(provider, SECRETS, peering.remote_namespace)
                async with background(secrets.run()):
                    await secrets.synced.wait()
                    with self.phase("delete"):
                        await crowd.delete()
                        await until_zero(lambda: len(secrets) - 1, "tokens left")  # The shell's.
        left = peering.provider.list("pod", peering.remote_namespace)
        assert [pod["metadata"]["name"] for pod in left] == [SHELL], "copies are left"

    def manifest(self, number):
        return self.peering.pod(f"pod-{number}", metadata=CROWD, nodeName=self.peering.name)

    def restart(self):
        wait_for(self.earlier_bursts_are_gone)  # Or their last deletions would count as writes.
        before = self.pod_writes()
        # Once for the time, which takes frequent looks, and once for the CPU, which they add to.
        self.seconds["restart"] = self.timed_restart(TIMING_INTERVAL)
        self.timed_restart(LOOK_INTERVAL)
        self.cpu["restart"] = {"vk": cpu_seconds(self.peering.process.pid)}
        self.writes = self.pod_writes() - before

    def timed_restart(self, interval):
        self.peering.stop()
        start = time.monotonic()
        self.peering.start(wait=False)
        self.wait_until_idle(interval)
        return time.monotonic() - start

    def earlier_bursts_are_gone(self):
        namespaces = self.peering.consumer.list("ns") + self.peering.provider.list("ns")
        return all(each["status"]["phase"] == "Active" for each in namespaces)

    def wait_until_idle(self, interval=LOOK_INTERVAL):
        """Until vk has looked at every pod and has nothing queued."""

        def idle():
            metrics = self.peering.metrics()
            looks = total(metrics, "vk_reconcile_seconds_count", lambda of: of["queue"] == "pods")
            return looks >= self.size and not total(metrics, "vk_reconcile_queue_depth")

        wait_for(idle, "vk to finish its work", interval=interval)

    def pod_writes(self):
        """As both apiservers count them, so that one which changes nothing counts too."""

        def is_write(labels):
            return labels["resource"] == "pods" and labels["verb"] not in READS

        name = "apiserver_request_total"
        pages = (
            each.request("GET", "/metrics")
            for each in (self.peering.consumer, self.peering.provider)
        )
        lines = [line for page in pages for line in page.splitlines() if line.startswith(name)]
        count = total(samples("\n".join(lines)), name, is_write)
        assert count >= self.size, "the apiservers did not count the pods' creation"
        return count

    @contextmanager
    def phase(self, name):
        pids, start = self.peering.pids, time.monotonic()
        before = {process: cpu_seconds(pid) for process, pid in pids.items()}
        yield
        self.cpu[name] = {process: cpu_seconds(pids[process]) - before[process] for process in pids}
        self.seconds[name] = time.monotonic() - start
        self.peak_mib = max(self.peak_mib, self.peering.peak_mib())

    @contextmanager
    def typing(self):
        typist, environment = (
            (sys.executable, "-m", "tests.bench.typist"),
            self.peering.lab.environment(),
        )
        with ExitStack() as stack:
            typists = {
                route: stack.enter_context(
                    running(*typist, *kubectl, "exec", "-i", SHELL, "--", "cat", env=environment)
                )[0]
                for route, kubectl in self.peering.routes().items()
            }
            yield
            self.keystrokes = {
                route: json.loads(each.communicate()[0]) for route, each in typists.items()
            }

    @property
    def ms_per_pod(self):
        used = sum(self.cpu[phase]["vk"] for phase in ("create", "restart", "delete"))
        return used * 1000 / self.size

    @property
    def percent_at_rest(self):
        return 100 * self.cpu["rest"]["vk"] / self.seconds["rest"]

    @property
    def longest_gap(self):
        return max(later - earlier for earlier, later in pairwise(self.renewals))

    def echo(self, route="vk", *, percent):
        return percentile(self.keystrokes[route], percent)


def total(metrics, name, matches=lambda labels: True):
    return sum(each.value for each in metrics if each.name == name and matches(each.labels))


def measure(lab, size, commands, rounds=1, rest=0):
    """Each contender's bursts. They take turns, each with a new vk."""
    bursts = {name: [] for name in commands}
    for name in turns(rounds, commands):
        with Measured(lab, program=commands[name]) as peering:
            peering.run_pod(SHELL)
            bursts[name].append(burst := Burst(peering, size))
            uvloop.run(burst.run(rest))
    return bursts


def row(bursts, what, unit, figure, **fields):
    ours, other = ([figure(each) for each in bursts.get(name, [])] for name in ("vk", OTHER))
    return Row(f"{bursts['vk'][0].size} pods{what}", unit, ours, other=other, **fields)


def memory(bursts, limit):
    return row(bursts, ", peak memory", "MiB", attrgetter("peak_mib"), at_most=limit)


def costs(bursts):
    for phase in ("create", "restart", "delete"):
        cpu = {name: each[0].cpu[phase] for name, each in bursts.items()}
        yield row(bursts, f", {phase}", "s", lambda it, phase=phase: it.seconds[phase], cpu=cpu)
    per_pod = attrgetter("ms_per_pod")
    target = {"of_other": POD_CPU, "saving_on": COMMIT}
    yield row(bursts, ", CPU per pod for all three", "ms", per_pod, **target)


def run(options):
    commands, sizes = programs(options), options.pods
    with fast_lab() as lab:
        yield memory(measure(lab, sizes[0], commands), 90)
        some = measure(lab, sizes[1], commands, min(options.rounds, MOST_ROUNDS))
        yield from costs(some)
        many = measure(lab, sizes[2], commands, rest=REST * options.scale)
    yield from costs(many)
    [ours] = many["vk"]
    work = f"{ours.size} pods"
    per_pod = [ours.ms_per_pod], f"{sizes[1]} pods", [median(b.ms_per_pod for b in some["vk"])]
    yield Row(f"{work}, CPU per pod", "ms", *per_pod, at_most=1.2)
    yield memory(many, 250)
    yield row(many, ", at rest", "% of a core", attrgetter("percent_at_rest"), at_most=2)
    yield Row(f"{work}, writes to pods in a restart", "requests", [ours.writes], at_most=0)
    gap = attrgetter("longest_gap")
    yield row(many, " arriving, longest Lease gap", "s", gap, at_most=KUBELET_RENEWAL)
    for name, percent in {"median": 50, "p99": 99}.items():
        echo = partial(Burst.echo, percent=percent)
        direct = {"beside": "direct", "baseline": [echo(ours, "direct")], "adds": True}
        yield row(many, f" arriving, keystroke {name}", "ms", echo, **direct)
