"""Our client beside the Go library's, both against that library's server, over TLS on loopback.

The server makes the load and checks it, and each client dials the same Go target over TCP.
"""

import json
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from tests.bench.scenario import MIB, OTHER, go_peer, interleave, percentile, with_cpu
from tests.interop.peer import running
from tests.tunnel.support import write_certificate

BULK = 512 * MIB
ECHOES = 1000
ECHO_INTERVAL = 0.002
BULK_RATE = 100 * MIB  # Beside the echoes: the same for both clients, and within reach of both.
DIRECTIONS = {"d": "client to server", "u": "server to client"}


class Rig(ExitStack):
    def start(self, other):
        peer = go_peer()
        certificate, key = write_certificate(Path(self.enter_context(TemporaryDirectory())))
        self.server, (address, _) = self.enter_context(running(peer, "server", certificate, key))
        self.target, (self.target_address,) = self.enter_context(running(peer, "target"))
        ours = sys.executable, "-m", "tests.bench.tunnel_client"
        commands = {"vk": ours, "Go": (peer, "client")}
        if other:
            commands[OTHER] = ("env", f"--chdir={other.source}", *ours)
        self.clients = {
            name: self.enter_context(running(*command, f"wss://{address}/", name, certificate))[0]
            for name, command in commands.items()
        }

    def compare(self, rounds, **job):
        return interleave(rounds, {name: partial(self.measure, name, job) for name in self.clients})

    def measure(self, name, job):
        processes = {"client": self.clients[name], "server": self.server, "target": self.target}
        pids = {role: process.pid for role, process in processes.items()}
        sample = with_cpu(pids, partial(self.run_job, name, job))
        if "Size" in job:
            sample["cpu_per_gib"] = sample["cpu:client"] * 1024 * MIB / job["Size"]
        return sample

    def run_job(self, name, job):
        print(
            json.dumps(job | {"Key": name, "Target": self.target_address}), file=self.server.stdin
        )
        self.server.stdin.flush()
        result = json.loads(self.server.stdout.readline())
        if result["error"]:
            raise RuntimeError(f"through the {name} client: {result['error']}")
        if echoes := result["echoes"]:
            return {"median": median(echoes) * 1e6, "p99": percentile(echoes, 99) * 1e6}
        return {"throughput": job["Size"] / MIB / result["seconds"]}


def run(options):
    echoes = {"Echoes": max(2, int(ECHOES * options.scale)), "Interval": ECHO_INTERVAL}
    paced = {"Size": int(BULK_RATE * echoes["Echoes"] * ECHO_INTERVAL), "Rate": BULK_RATE}
    with Rig() as rig:
        rig.start(options.other)
        for mode, direction in DIRECTIONS.items():
            bulk = rig.compare(options.rounds, Mode=mode, Size=int(BULK * options.scale))
            yield bulk.row(f"Tunnel bulk, {direction}", "throughput", "MiB/s", at_least=1)
            yield bulk.row(f"Tunnel CPU, {direction}", "cpu_per_gib", "s/GiB", at_most=1)
        idle = rig.compare(options.rounds, **echoes)
        yield idle.row("Tunnel echo, idle, median", "median", "µs", at_most=1.5)
        for mode, direction in DIRECTIONS.items():
            busy = rig.compare(options.rounds, Mode=mode, **paced, **echoes)
            yield busy.row(f"Tunnel echo beside bulk {direction}, p99", "p99", "µs", at_most=1)
