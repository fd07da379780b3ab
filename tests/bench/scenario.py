"""What a scenario is made of.

A scenario is a module of this package named `bench_NAME.py`, with a function `run(options)` that
yields a Row for each figure. It checks the data that it moves, and raises if that differs.

`options` are those of the command line. With --against, `options.other` is that commit's Release,
which a scenario measures as the contender OTHER.
"""

import ctypes
import math
import statistics
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from tests.interop.peer import NoGo, build
from tests.lab.release import FIRST_COMMIT

MIB = 1 << 20
OTHER = "other commit"
NO_WORSE = 1.1

Sample = dict[str, float]


def ratio(figure, base):
    """A base of zero is a real result, such as the CPU of a process at rest."""
    if base == 0:
        return math.inf if figure else 1.0
    return figure / base


@dataclass
class Row:
    """One figure. The target bounds it compared to the baseline, or without one as it is."""

    work: str
    unit: str
    ours: list[float]
    beside: str = ""
    baseline: list[float] = field(default_factory=list)
    at_least: float | None = None
    at_most: float | None = None
    adds: bool = False
    """Compare by the difference, and not by the ratio."""
    absolute: bool = False
    """The target bounds our own figure, and the baseline is only shown beside it."""
    cpu: dict[str, dict[str, float]] = field(default_factory=dict)
    """Median CPU seconds in a round, by contender and then by process."""
    other: list[float] = field(default_factory=list)
    """The same figure for the commit given with --against."""
    of_other: float = NO_WORSE
    """The most that the work may cost, as a multiple of what it costs that commit."""
    saving_on: str = FIRST_COMMIT
    """The commit for which `of_other` is meant. Beside any other, the target is NO_WORSE."""

    @property
    def cost_ratios(self):
        """Ours over the other commit's, round by round. The cost of a throughput is its time."""
        pairs = zip(self.ours, self.other, strict=False)
        return [ratio(b, a) if self.unit == "MiB/s" else ratio(a, b) for a, b in pairs]

    @property
    def met_against(self):
        return statistics.median(self.cost_ratios) <= self.of_other if self.other else None

    @property
    def compared(self):
        """Round by round, since neighbours in time shared the same noise."""
        pairs = zip(self.ours, self.baseline, strict=False)
        return [a - b if self.adds else ratio(a, b) for a, b in pairs]

    @property
    def met(self):
        if self.at_least is None and self.at_most is None:
            return None
        score = statistics.median(self.ours if self.absolute else self.compared or self.ours)
        high_enough = self.at_least is None or score >= self.at_least
        return high_enough and (self.at_most is None or score <= self.at_most)


@dataclass
class Rounds:
    """What `interleave` measured. The first contender is ours, and the second the baseline."""

    samples: dict[str, list[Sample]]

    def row(self, work, figure, unit, **target):
        figures = {name: [each[figure] for each in rounds] for name, rounds in self.samples.items()}
        other = figures.pop(OTHER, [])
        (_, ours), *rest = figures.items()
        beside = rest[0] if rest else ()
        cpu = {
            contender: {
                key.removeprefix("cpu:"): statistics.median(each[key] for each in rounds)
                for key in rounds[0]
                if key.startswith("cpu:")
            }
            for contender, rounds in self.samples.items()
        }
        return Row(work, unit, ours, *beside, cpu=cpu, other=other, **target)


def interleave(rounds: int, contenders: dict[str, Callable[[], Sample]]) -> Rounds:
    """Run each once to warm up, then in turns."""
    for measure in contenders.values():
        measure()
    samples = {name: [] for name in contenders}
    for name in turns(rounds, contenders):
        samples[name].append(contenders[name]())
    return Rounds(samples)


def turns(rounds, names):
    """Each name once in each round, with the order reversed every other round."""
    return [name for index in range(rounds) for name in list(names)[:: -1 if index % 2 else 1]]


def with_cpu(pids: dict[str, int], work: Callable[[], Sample]) -> Sample:
    """The work's sample, with each process's CPU seconds added as `cpu:NAME`."""
    before = {name: cpu_seconds(pid) for name, pid in pids.items()}
    sample = work()
    return sample | {f"cpu:{name}": cpu_seconds(pid) - before[name] for name, pid in pids.items()}


def cpu_seconds(pid):
    """User and system time of all a process's threads, finer than the 10 ms ticks in /proc."""
    clock = ctypes.c_int()
    if ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock)):
        raise ProcessLookupError(f"process {pid} has gone")
    return time.clock_gettime(clock.value)


def timed(work: Callable[[], object]) -> Sample:
    start = time.perf_counter()
    work()
    return {"ms": (time.perf_counter() - start) * 1000}


def go_peer():
    try:
        return build()
    except NoGo as error:
        sys.exit(f"error: the benchmark needs Go and its modules: {error}")


def percentile(values, percent):
    return statistics.quantiles(values, n=100, method="inclusive")[percent - 1]
