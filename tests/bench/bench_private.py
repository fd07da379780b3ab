"""Real kubectl with --dial-from provider, beside the other direction. Both are installed."""

import itertools
import sys
from contextlib import ExitStack, suppress
from functools import cached_property, partial
from pathlib import Path

from tests.bench.bench_kubectl import FILE, REPEATS, ROUND_TRIP, TAIL, Commands
from tests.bench.rig import Measured, fast_lab
from tests.bench.scenario import Row, interleave
from tests.e2e.peering.support import Installed, context_of, kubeconfig
from tests.interop.peer import running
from tests.lab.pki import write_json
from tests.lab.server import API_PORT

OTHER_DIRECTION = "--dial-from consumer"
NODE_NUMBERS = itertools.count(200)


class Peered(Installed):
    """An installed peering that `Commands` can measure."""

    routes = Measured.routes

    @cached_property
    def pids(self):
        """The processes of vk's one replica, of its agents, and the lab's own."""
        (node,) = self.processes("node")
        agents = {f"agent {count}": pid for count, pid in enumerate(self.processes("agent"), 1)}
        return {"vk": node, **agents, **self.lab.pids}

    def processes(self, role):
        """The IDs, as this machine numbers them, of the peering's `vk ROLE NAME`."""
        for command in Path("/proc").glob("[0-9]*/cmdline"):
            with suppress(OSError):
                if command.read_bytes().endswith(f"\0{role}\0{self.name}\0".encode()):
                    yield int(command.parent.name)


def peered(stack, lab, *flags, clusters=None):
    edge = stack.enter_context(Peered(lab, *flags, replicas=1, lingerSeconds=0))
    edge.clusters = clusters or edge.clusters
    # The supervisor must know the node's address before `vk peer` sends its first request.
    address = f"10.99.1.{next(NODE_NUMBERS)}"
    print(address, edge.name, file=lab.supervisor.stdin, flush=True)
    lab.supervisor.stdout.readline()
    edge.peer(f"--node-ip={address}")
    return Commands(edge, 1)


def nearby(lab, options):
    with ExitStack() as stack:
        sides = {
            "vk": peered(stack, lab, "--dial-from=provider"),
            OTHER_DIRECTION: peered(stack, lab, "--dial-from=consumer"),
        }
        for commands in sides.values():
            commands.make_file(int(FILE * options.scale))
            commands.upload("direct")
        contenders = {name: partial(each.download, "vk") for name, each in sides.items()}
        work = "--dial-from provider, kubectl exec output"
        yield interleave(options.rounds, contenders).row(work, "throughput", "MiB/s", at_least=0.6)


def round_trips(options, commands, relay):
    """The time that the relay's delay adds to a short `logs`, over that delay."""

    def at_distance(seconds):
        print(seconds, file=relay.stdin, flush=True)
        relay.stdout.readline()
        return commands.short(TAIL, "vk")

    ways = {"far": partial(at_distance, ROUND_TRIP), "near": partial(at_distance, 0)}
    added = interleave(options.rounds * REPEATS, ways).row("", "ms", "ms", adds=True).compared
    return [ms / 1000 / ROUND_TRIP for ms in added]


def far_apart(lab, options):
    with ExitStack() as stack:

        def relay_to(cluster):
            arguments = cluster.servers[0].ip, str(API_PORT), lab.workstation_ip
            command = sys.executable, "-m", "tests.bench.delay", *arguments
            relay, (port,) = stack.enter_context(running(*command))
            return relay, f"https://{lab.workstation_ip}:{port}"

        inward, consumer = relay_to(lab.consumer)
        private = peered(stack, lab, "--dial-from=provider", f"--server={consumer}")
        outward, provider = relay_to(lab.provider)
        cluster, user = context_of(lab, "provider")
        cluster |= {"server": provider, "tls-server-name": lab.provider.servers[0].ip}
        file = write_json(lab.folder / "far.kubeconfig", kubeconfig(cluster, user))
        usual = peered(stack, lab, "--dial-from=consumer", clusters=["--remote-kubeconfig", file])

        ours, others = round_trips(options, private, inward), round_trips(options, usual, outward)
        work = "--dial-from provider, kubectl logs --tail=1, 50 ms apart"
        yield Row(work, "round trips", ours, OTHER_DIRECTION, others, adds=True, at_most=0.5)


def run(options):
    with fast_lab() as lab:
        yield from nearby(lab, options)
        yield from far_apart(lab, options)
