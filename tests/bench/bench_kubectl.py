"""Real kubectl through vk, beside the same command sent straight to the provider.

A time is that of the whole command. Output goes to a file, and checksums are taken afterwards.
"""

import hashlib
import random
import sys
from functools import partial

from tests.bench.rig import SHELL, Measured, fast_lab
from tests.bench.scenario import MIB, Row, interleave, timed, with_cpu
from tests.interop.peer import running
from tests.lab import wait_for
from tests.lab.pki import write_kubeconfig
from tests.lab.server import API_PORT

FILE = 64 * MIB
LOG = 8 * MIB
LINE = 128
REPEATS = 4  # Of the rounds, for commands that are short.
ROUND_TRIP = 0.05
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
        return sample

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

    def compare(self, rounds, work):
        return interleave(rounds, {route: partial(work, route) for route in self.routes})


def with_throughput(sample, size):
    return sample | {"throughput": size / MIB / (sample["ms"] / 1000), "gib": size / MIB / 1024}


def cpu_per_gib(samples, process):
    return [each[f"cpu:{process}"] / each["gib"] for each in samples]


def nearby(lab, options):
    with Measured(lab) as peering:
        commands = Commands(peering, max(1, int(LOG * options.scale) // LINE))
        commands.make_file(int(FILE * options.scale))
        streams = {
            "kubectl cp upload": commands.upload,
            "kubectl exec output": commands.download,
            "kubectl logs, large": commands.whole_log,
        }
        for name, work in streams.items():
            rounds = commands.compare(options.rounds, work)
            yield rounds.row(name, "throughput", "MiB/s", at_least=0.5)
            ours = cpu_per_gib(rounds.samples["vk"], "vk")
            same, direct = (
                cpu_per_gib(each, "provider apiserver") for each in rounds.samples.values()
            )
            yield Row(f"{name}, CPU", "s/GiB", ours, "provider apiserver", same, at_most=1)
            yield Row(f"{name}, CPU", "s/GiB", ours, "provider apiserver, direct", direct)
        for name, (arguments, _) in SHORT.items():
            rounds = commands.compare(options.rounds * REPEATS, partial(commands.short, arguments))
            yield rounds.row(name, "ms", "ms", at_most=1.3)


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
