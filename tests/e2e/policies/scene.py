"""Pods on both sides of a peering, each with a Service, in clusters that enforce NetworkPolicies.

`shop` and `park` are offloaded, and `home` is exposed.
"""

import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.e2e.network.scene import app_pod
from tests.lab import apps, unique, wait_for
from tests.lab.manifests import resource
from tests.policies.support import NAME, PORTS, TEAMS, Pod, judged

PROGRAM = ["python", "/code/program.py"]
WEB, DB = {"app": "web", "tier": "front"}, {"app": "db"}
# Each pod's namespace, its labels, and the number of its port `http`.
PODS = {
    "near-web": ("shop", WEB, 8000),
    "near-db": ("shop", DB, 8001),
    "near-back": ("park", {"tier": "back"}, 8000),
    "near-home": ("home", WEB, 8001),
    "far-web": ("shop", WEB, 8001),
    "far-db": ("shop", DB, 8000),
    "far-park": ("park", DB | {"tier": "back"}, 8001),
}


def is_far(pod):
    return pod.name.startswith("far-")


class Scene:
    """`edge` is an Installed or an Invited that has yet to be peered."""

    def __init__(self, edge):
        self.edge, self.consumer, self.provider = edge, edge.consumer, edge.provider
        apps.load(edge.lab)
        others = {role: self.consumer.create_namespace(unique(role)) for role in ("park", "home")}
        self.namespaces = {"shop": edge.namespace} | others
        self.offloaded = [self.namespaces["shop"], self.namespaces["park"]]
        self.pods = {}
        source = Path(__file__).with_name("program.py").read_text()
        for role, namespace in self.namespaces.items():
            self.consumer.patch("namespace", namespace, {"metadata": {"labels": TEAMS[role]}})
            code = resource("v1", "ConfigMap", "program", data={"program.py": source})
            self.consumer.apply(code, namespace=namespace)

    def remote(self, namespace):
        return self.edge.remote_namespace.replace(self.edge.namespace, namespace)

    def create(self, name, role, labels, http=8000):
        container = {
            "ports": [{"name": "http", "containerPort": http}],
            "volumeMounts": [{"name": "code", "mountPath": "/code"}],
        }
        spec = {"volumes": [{"name": "code", "configMap": {"name": "program"}}]}
        spec |= {"runtimeClassName": self.edge.name} if name.startswith("far-") else {}
        ports = [{"name": f"{p.lower()}-{n}", "protocol": p, "port": n} for p, n in PORTS]
        self.consumer.apply(
            app_pod(name, [*PROGRAM, "serve"], labels | {"pod": name}, container, **spec),
            resource("v1", "Service", name, spec={"selector": {"pod": name}, "ports": ports}),
            namespace=self.namespaces[role],
        )

    def start_pods(self):
        for name, (role, labels, http) in PODS.items():
            self.create(name, role, labels, http)
        for name, (role, labels, http) in PODS.items():
            namespace = self.namespaces[role]
            status = self.consumer.wait_ready("pod", name, namespace, timeout=240)["status"]
            of_namespace = TEAMS[role] | {NAME: namespace}
            self.pods[name] = Pod(namespace, name, labels, of_namespace, status.get("podIP"), http)
        return self

    def run(self, pod, *command):
        """Run a command in the pod, through the cluster that holds it."""
        cluster = self.provider if is_far(pod) else self.consumer
        namespace = self.remote(pod.namespace) if is_far(pod) else pod.namespace
        words = ["--namespace", namespace, "exec", pod.name, "--", *command]
        return cluster.kubectl(*words)

    def answers(self, client, targets):
        """Who answers at each host, protocol and port. A refusal is an empty name."""
        return json.loads(self.run(client, *PROGRAM, "try", json.dumps(targets)))

    def _address(self, client, server):
        """The ClusterIP at which the client finds the server, so that it needs no DNS."""
        if not is_far(client):
            return self.consumer.get("service", server.name, server.namespace)["spec"]["clusterIP"]
        if server.namespace in self.offloaded:
            copy = self.provider.get("service", server.name, self.remote(server.namespace))
            return copy["spec"]["clusterIP"]
        return wait_for(
            lambda: self.run(
                client, "dig", "+short", "+search", f"{server.name}.{server.namespace}"
            )
        ).strip()

    def find_routes(self, *, across=True):
        """Note the address of each server for each client. Call this while no policy exists."""
        self.routes = {
            (client.name, server.name): self._address(client, server)
            for client, server in itertools.permutations(self.pods.values(), 2)
            if across or is_far(client) == is_far(server)
        }
        self.holds([])

    def holds(self, policies, timeout=40):
        """Wait until every connection does what vk's rule says. Returns how many succeed."""
        __tracebackhide__ = True
        allows = judged(policies)

        def wrong_from(client):
            tried = [
                (self.pods[server], address, *port)
                for (name, server), address in self.routes.items()
                for port in PORTS
                if name == client.name
            ]
            answers = self.answers(client, [each[1:] for each in tried])
            return [
                f"{client.name} -> {server.name} {port}: {answer or 'refused'}"
                for (server, _, *port), answer in zip(tried, answers, strict=True)
                if answer != server.name * allows(client, server, *port)
            ]

        def check():
            with ThreadPoolExecutor() as pool:
                wrong = list(itertools.chain(*pool.map(wrong_from, self.pods.values())))
            assert not wrong, f"{wrong} under {json.dumps(policies)}"
            return True

        wait_for(check, "each connection to do what the policies say", timeout=timeout)
        pairs = ([self.pods[name] for name in route] for route in self.routes)
        return sum(allows(*ends, *port) for ends in pairs for port in PORTS)

    def set_policies(self, policies):
        """Give the namespaces just these policies. One of the same name is changed in place."""
        for namespace in self.namespaces.values():
            wanted = [each for each in policies if each["metadata"]["namespace"] == namespace]
            for each in wanted:
                self.consumer.apply(each)
            kept = {each["metadata"]["name"] for each in wanted}
            for each in self.consumer.list("networkpolicy", namespace, labels="!vk/peering"):
                if each["metadata"]["name"] not in kept:
                    self.consumer.delete("networkpolicy", each["metadata"]["name"], namespace)

    @contextmanager
    def under(self, *policies):
        self.set_policies(policies)
        try:
            yield policies
        finally:
            self.set_policies([])

    def written(self, cluster):
        """The names of the NetworkPolicies that vk's programs have made from the consumer's."""
        prefixes = tuple(
            f"vk-{name}" for name in (self.edge.name, getattr(self.edge, "guest", "")) if name
        )
        names = (each["metadata"]["name"] for each in cluster.list("networkpolicy"))
        return [each for each in names if each.startswith(prefixes) and "." in each]
