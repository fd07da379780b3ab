"""From creating a pod until it shows Running, through vk and straight on the provider.

Both schedulers take part. The provider's node only marks its pods Running.
"""

import asyncio
import time
from functools import partial
from statistics import median

import uvloop

from tests.bench.crowd import CROWD, Crowd, background, hollow_provider
from tests.bench.rig import fast_lab, peerings
from tests.bench.scenario import interleave, percentile, with_cpu
from tests.lab import pod, unique

RATE = 20  # Pods a second.
PODS = 60  # In a round.


async def start_pods(crowd, manifest, count):
    """On a fixed schedule, without waiting for answers, so that a stall counts in full."""
    batch, start = unique("pod"), time.perf_counter()
    due = {f"{batch}-{number}": start + number / RATE for number in range(count)}
    async with asyncio.TaskGroup() as group:
        for name, moment in due.items():
            await asyncio.sleep(moment - time.perf_counter())
            group.create_task(crowd.create(manifest(name, metadata=CROWD)))
    await crowd.until_running(count)
    waits = [(crowd.running_at[name] - moment) * 1000 for name, moment in due.items()]
    await crowd.delete()
    return {"median": median(waits), "p99": percentile(waits, 99)}


async def compare(sides, options):
    loop, count = asyncio.get_running_loop(), max(2, int(PODS * options.scale))

    def measure(peering, crowd, manifest):
        started = start_pods(crowd, manifest, count)
        return with_cpu(
            peering.pids, lambda: asyncio.run_coroutine_threadsafe(started, loop).result()
        )

    async with hollow_provider(*sides.values()) as (consumer, provider):
        ways = {name: (at, Crowd(consumer, at.namespace), at.pod) for name, at in sides.items()}
        namespace = sides["vk"].provider.create_namespace(unique("direct"))
        ways["direct"] = sides["vk"], Crowd(provider, namespace), pod
        contenders = {name: partial(measure, *way) for name, way in ways.items()}
        async with background(*(crowd.cache.run() for _, crowd, _ in ways.values())):
            return await asyncio.to_thread(interleave, options.rounds, contenders)


def run(options):
    with fast_lab() as lab, peerings(lab, options) as sides:
        rounds = uvloop.run(compare(sides, options))
    work = f"Pod created until Running, {RATE} a second"
    yield rounds.row(f"{work}, median", "median", "ms", adds=True)
    yield rounds.row(f"{work}, p99", "p99", "ms", adds=True, at_most=250)
