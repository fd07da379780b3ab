"""The memory of real gateways that carry many Services and idle connections."""

from tests.bench.scenario import MIB, Row
from tests.e2e.network.scene import Scene, service
from tests.lab import Lab

SERVICES = 500
CONNECTIONS = 5000


def run(options):
    services, connections = (max(2, round(n * options.scale)) for n in (SERVICES, CONNECTIONS))
    # With one replica a side, each gateway carries every connection.
    with Lab() as lab, lab.inside(), Scene(lab, gateway={"replicas": 1}) as net:
        net.start_local_pods()
        net.peer(*net.network_flags)
        net.start_offloaded_pods()
        pods = [("near", "far")[number % 2] for number in range(services)]
        net.apply(*(service(f"many-{number}", {"pod": pod}) for number, pod in enumerate(pods)))
        for number, pod in list(enumerate(pods))[-2:]:
            net.ends("far" if pod == "near" else "near")[0].reaches(f"many-{number}", pod)

        half = connections // 2
        with net.near.calling("hold", "far", half) as a, net.far.calling("hold", "near", half) as b:
            sizes = {side: net.metric(side, "process_resident_memory_bytes") for side in net.homes}
            if a() + b() != 2 * half:
                raise RuntimeError("an idle connection broke")
        for side, (size,) in sizes.items():
            work = f"The {side}'s gateway, {services:,} Services and {2 * half:,} idle connections"
            yield Row(work, "MiB", [size / MIB], at_most=150)
