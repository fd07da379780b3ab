"""What NetworkPolicies add to the CPU that real gateways spend on a new connection."""

import ipaddress
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from tests.bench.scenario import Rounds
from tests.e2e.network.scene import Scene
from tests.lab import Lab, pod, wait_for
from tests.policies.support import policy

POLICIES = 1000
PODS = 5000
CONNECTIONS = 3000
CLIENTS = 4
CPU = "process_cpu_seconds_total"
AT_REST = 0.02  # CPU seconds between two readings of a gateway that has caught up.
CROWD = ipaddress.ip_network("10.200.0.0/16")


def rules(peers, port):
    ports = [{"protocol": "TCP", "port": port}]
    peer = {"podSelector": {"matchLabels": peers}}
    return {
        "ingress": [{"from": [peer], "ports": ports}],
        "egress": [{"to": [peer], "ports": ports}, {"ports": [{"protocol": "UDP", "port": 53}]}],
    }


def policies(net, count):
    """A third select the client and the server, and only the last of those allows them to connect.

    The others are in a second namespace, as one namespace's copies must fit in a ConfigMap.
    """
    web = {"app": "web"}
    for number in range(count - 1):
        app = {"app": f"app-{number}"}
        namespace, labels = (net.other, app) if number % 3 else (net.namespace, web)
        yield policy(
            f"p-{number}", namespace, podSelector={"matchLabels": labels}, **rules(app, 8000)
        )
    yield policy("web", net.namespace, podSelector={"matchLabels": web}, **rules(web, "http"))


def add_pod(net, number):
    """A pod that has labels and an address, and that no node runs."""
    labels = {"app": f"app-{number % POLICIES}", "tier": "back", "index": str(number)}
    name = f"crowd-{number}"
    net.apply(pod(name, metadata={"labels": labels}, schedulerName="nobody"))
    status = {"podIP": (address := str(CROWD[number + 1])), "podIPs": [{"ip": address}]}
    net.consumer.patch("pod", name, {"status": status}, net.namespace, subresource="status")


def cpu(net):
    return {side: sum(net.metric(side, CPU)) for side in net.homes}


def add_policies(net, count):
    """Make the policies, and wait until the clusters and the gateways have caught up."""
    with ThreadPoolExecutor(CLIENTS) as pool:
        made = list(pool.map(net.apply, policies(net, count)))
    following = sum(each["metadata"]["namespace"] == net.namespace for each in made)
    copies = partial(net.provider.list, "networkpolicy", net.remote_namespace)
    wait_for(
        lambda: len(copies()) == 2 * following, "the policies to follow", timeout=600, interval=2
    )


def measure_calmly(net, connections, rounds):
    """The samples of that many rounds, once the gateway is at rest and has been warmed up."""
    readings = [0.0]

    def is_calm():
        readings.append(cpu(net)["consumer"])
        return len(readings) > 10 and readings[-1] - readings[-10] < 10 * AT_REST

    wait_for(is_calm, "the consumer's gateway to catch up", timeout=600)
    return [measure(net, connections) for _ in range(rounds + 1)][1:]


def measure(net, connections):
    sample, each = {}, connections // CLIENTS
    for client in ("near", "far"):
        shell, server = net.ends(client)
        address = shell.dig(server)[-1]
        before = cpu(net)
        with ThreadPoolExecutor(CLIENTS) as pool:
            seen = sum(
                map(Counter, pool.map(partial(shell.get, address, 80), [each] * CLIENTS)), Counter()
            )
        if seen != {server: each * CLIENTS}:
            raise RuntimeError(f"connections failed: {seen}")
        used = {side: seconds - before[side] for side, seconds in cpu(net).items()}
        sample[client] = used["consumer"] / (each * CLIENTS) * 1e6
    return sample


def run(options):
    count, pods, connections = (
        max(CLIENTS, round(n * options.scale)) for n in (POLICIES, PODS, CONNECTIONS)
    )
    with Lab() as lab, lab.inside():
        net = Scene(lab, gateway={"replicas": 1})  # It ends with the lab, which is far quicker.
        net.start_local_pods()
        # Before the peering, so that the gateway reads them in one list.
        with ThreadPoolExecutor(CLIENTS) as pool:
            list(pool.map(partial(add_pod, net), range(pods)))
        net.peer(*net.network_flags)
        net.start_offloaded_pods()
        # The two do not take turns, as writing the policies takes far longer than a round.
        without = measure_calmly(net, connections, options.rounds)
        add_policies(net, count)
        samples = measure_calmly(net, connections, options.rounds)
        rounds = Rounds({"vk": samples, "no policy": without})
        for client, way in (("near", "to"), ("far", "from")):
            work = (
                f"The consumer's gateway, CPU for a new connection {way} an offloaded pod, "
                f"with {count:,} policies and {pods:,} pods"
            )
            yield rounds.row(work, client, "µs", at_most=1.2)
