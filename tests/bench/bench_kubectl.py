"""Real kubectl through vk, beside the same command sent straight to the provider.

A time is that of the whole command. Output goes to a file, and checksums are taken afterwards.
"""

import hashlib
import random
import sys
from functools import partial

from tests.bench.rig import SHELL, Measured, fast_lab, peerings
from tests.bench.scenario import MIB, NO_WORSE, Rounds, Row, interleave, timed, with_cpu
from tests.interop.peer import running
from tests.lab import wait_for
from tests.lab.pki import write_kubeconfig
from tests.lab.server import API_PORT

FILE = 64 * MIB
LOG = 8 * MIB
LINE = 128
REPEATS = 4  # Of the rounds, for commands that are short.
ROUND_TRIP = 0.05
STREAM_CPU, TAIL_CPU = 0.8, 0.5  # The most, as multiples of the first release's.
EXEC, TAIL = ("exec", SHELL, "--", "true"), ("logs", SHELL, "--tail=1")
# With the round trips that each needs on an open connection. An apiserver speaks SPDY to a node:
# after the upgrade it opens the error, stdout and stderr streams, and waits for each in turn.
SHORT = {"kubectl exec -- true": (EXEC, 4), "kubectl logs --tail=1": (TAIL, 1)}


class Commands:
    def __init__(self, peering, lines):
        self.peering, self.lab = peering, peering.lab
        self.routes = peering.routes()
        self.output, self.file = self.lab.folder / "output", self.lab.folder / "file"
        self.log = b"".join(b"%0*d\n" % (LINE - 1, number) for number in range(lines))
        script = f"awk 'BEGIN {{ for (n = 0; n < {lines}; n++) printf \"%0{LINE - 1}d\\n\", n }}'"
        peering.run_pod(SHELL, script)
        wait_for(lambda: self.short(TAIL, "vk"), "the log to be written")

    def measure(self, route, *arguments):
        with self.output.open("wb") as output:
            command = partial(self.lab.run, *self.routes[route], *arguments, stdout=output)
            return with_cpu(self.peering.pids, partial(timed, command))

    def short(self, arguments, route):
        sample = self.measure(route, *arguments)
        assert self.output.read_bytes() == (self.log[-LINE:] if arguments == TAIL else b"")
        return sample | {"cpu_ms": sample["cpu:vk"] * 1000}

    def make_file(self, size):
        noise = random.Random(1)
        data = b"".join(noise.randbytes(min(MIB, size - done)) for done in range(0, size, MIB))
        self.file.write_bytes(data)
        self.size, self.checksum = size, hashlib.md5(data).hexdigest()

    def upload(self, route):
        self.in_pod("rm", "-f", "/file")
        sample = self.measure(route, "cp", self.file, f"{SHELL}:/file")
        assert self.in_pod("md5sum", "/file").split()[0] == self.checksum, "the upload differs"
        return with_throughput(sample, self.size)

    def download(self, route):
        sample = self.measure(route, "exec", SHELL, "--", "cat", "/file")
        received = hashlib.md5(self.output.read_bytes()).hexdigest()
        assert received == self.checksum, "the output differs"
        return with_throughput(sample, self.size)

    def whole_log(self, route):
        sample = self.measure(route, "logs", SHELL)
        assert self.output.read_bytes() == self.log, "the log differs"
        return with_throughput(sample, len(self.log))

    def in_pod(self, *command):
        return self.lab.run(*self.routes["direct"], "exec", SHELL, "--", *command).stdout


def with_throughput(sample, size):
    throughput = size / MIB / (sample["ms"] / 1000)
    return sample | {"throughput": throughput, "cpu_per_gib": sample["cpu:vk"] * 1024 * MIB / size}


def compare(sides, rounds, work):
    """`work(commands, route)` through each commit of vk, and straight to the provider."""
    contenders = {name: partial(work, commands, route="vk") for name, commands in sides.items()}
    return interleave(rounds, contenders | {"direct": partial(work, sides["vk"], route="direct")})


def cpu_row(rounds, work, figure, unit, **target):
    """vk's own CPU, of which the direct route takes none."""
    through_vk = {name: each for name, each in rounds.samples.items() if name != "direct"}
    return Rounds(through_vk).row(f"{work}, vk's CPU", figure, unit, **target)


def nearby(lab, options):
    with peerings(lab, options) as running_sides:
        lines = max(1, int(LOG * options.scale) // LINE)
        sides = {name: Commands(peering, lines) for name, peering in running_sides.items()}
        for commands in sides.values():
            commands.make_file(int(FILE * options.scale))
        streams = {
            "kubectl cp upload": (Commands.upload, STREAM_CPU),
            "kubectl exec output": (Commands.download, STREAM_CPU),
            "kubectl logs, large": (Commands.whole_log, NO_WORSE),
        }
        for name, (work, of_other) in streams.items():
            rounds = compare(sides, options.rounds, work)
            yield rounds.row(name, "throughput", "MiB/s", at_least=0.5)
            yield cpu_row(rounds, name, "cpu_per_gib", "s/GiB", of_other=of_other)
        for name, (arguments, _) in SHORT.items():
            work = partial(Commands.short, arguments=arguments)
            rounds = compare(sides, options.rounds * REPEATS, work)
            yield rounds.row(name, "ms", "ms", at_most=1.3)
            of_other = TAIL_CPU if arguments == TAIL else NO_WORSE
            yield cpu_row(rounds, name, "cpu_ms", "ms", of_other=of_other)


def far_away(lab, options):
    """Round trips are counted as the time that the delay adds, over the delay."""
    provider = lab.provider
    command = sys.executable, "-m", "tests.bench.delay", provider.servers[0].ip, str(API_PORT)
    with running(*command) as (relay, (port,)):
        access = f"https://127.0.0.1:{port}", provider.server_ca, provider.admin
        kubeconfig = write_kubeconfig(lab.folder / "far.kubeconfig", {"provider": access})
        with Measured(lab, "--remote-kubeconfig", kubeconfig) as peering:
            commands = Commands(peering, 1)

            def at_distance(seconds, arguments):
                print(seconds, file=relay.stdin, flush=True)
                relay.stdout.readline()
                return commands.short(arguments, "vk")

            for name, (arguments, needed) in SHORT.items():
                ways = {"far": ROUND_TRIP, "near": 0}
                contenders = {way: partial(at_distance, ways[way], arguments) for way in ways}
                rounds = interleave(options.rounds * REPEATS, contenders)
                added = rounds.row(name, "ms", "ms", adds=True).compared
                trips = [ms / 1000 / ROUND_TRIP for ms in added]
                work = f"{name}, 50 ms from the provider"
                needs = [needed] * len(trips)
                yield Row(work, "round trips", trips, "needed", needs, adds=True, at_most=1)


def run(options):
    with fast_lab() as lab:
        yield from nearby(lab, options)
        yield from far_away(lab, options)
