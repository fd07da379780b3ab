"""The memory that 10,000 pods take, through the steps of a burst."""

from tests.bench.bench_bursts import measure, memory
from tests.bench.rig import fast_lab

PODS = 10_000


def run(options):
    with fast_lab() as lab:
        yield memory(measure(lab, max(2, int(PODS * options.scale)), {"vk": "vk"}), 250)
