"""Seeded NetworkPolicies, and the plainest reading of what they mean."""

import ipaddress
import itertools
from typing import NamedTuple

from tests.lab.manifests import resource
from vk.policies.rule import Connection, End, Judge
from vk.policies.spec import parse_all

NAME = "kubernetes.io/metadata.name"
PORTS = (("TCP", 8000), ("TCP", 8001), ("UDP", 8000))
POD_LABELS = {"app": ("web", "db"), "tier": ("front", "back")}
NAMESPACE_LABELS = {"team": ("red", "blue")}


class Pod(NamedTuple):
    namespace: str
    name: str
    labels: dict
    namespace_labels: dict
    address: str | None = None
    http: int = 8000  # The number of its port `http`.

    @property
    def end(self):
        ports = [("http", "TCP", self.http)]
        return End(self.labels, self.namespace_labels, self.address, ports)


def policy(name, namespace=None, **spec):
    types = [each for each in ("Ingress", "Egress") if each.lower() in spec]
    spec = {"podSelector": {}, "policyTypes": types} | spec
    return resource("networking.k8s.io/v1", "NetworkPolicy", name, namespace, spec=spec)


def selector(rng, labels):
    found = {}
    for key in rng.sample(sorted(labels), rng.randint(0, min(2, len(labels)))):
        operator = rng.choice(["=", "=", "In", "NotIn", "Exists", "DoesNotExist"])
        values = rng.sample(labels[key], rng.randint(1, 2))
        if operator == "=":
            found.setdefault("matchLabels", {})[key] = values[0]
        else:
            term = {"key": key, "operator": operator} | (
                {"values": values} if "In" in operator else {}
            )
            found.setdefault("matchExpressions", []).append(term)
    return found


def generate(rng, namespaces, blocks=("0.0.0.0/0",), most=3):
    """Up to `most` policies in each namespace. A block with a `!` has an exception after it."""
    of_namespaces = NAMESPACE_LABELS | {NAME: tuple(namespaces)}

    def peer():
        kind = rng.choice(["pods", "pods", "namespaces", "namespaces", "both", "both", "block"])
        if kind == "block":
            cidr, *excepted = rng.choice(blocks).split("!")
            return {"ipBlock": {"cidr": cidr} | ({"except": excepted} if excepted else {})}
        pods = {"podSelector": selector(rng, POD_LABELS)} if kind != "namespaces" else {}
        spaces = {"namespaceSelector": selector(rng, of_namespaces)} if kind != "pods" else {}
        return pods | spaces

    def port():
        protocol, number = rng.choice(PORTS)
        return rng.choice(
            [
                {"protocol": protocol, "port": number},
                {"protocol": protocol, "port": number - 1, "endPort": number},
                {"protocol": protocol},
                {"protocol": "TCP", "port": "http"},
            ]
        )

    def rule(peers):
        parts = {peers: peer, "ports": port}
        listed = {key: [make() for _ in range(rng.randint(0, 2))] for key, make in parts.items()}
        return {key: items for key, items in listed.items() if items}

    found = []
    for namespace in namespaces:
        for number in range(rng.randint(0, most)):
            directions = rng.sample([("ingress", "from"), ("egress", "to")], rng.randint(1, 2))
            rules = {key: [rule(to) for _ in range(rng.randint(0, 2))] for key, to in directions}
            found.append(
                policy(f"p{number}", namespace, podSelector=selector(rng, POD_LABELS), **rules)
            )
    return found


def every_labelling(labels):
    choices = [[None, "other", *values] for values in labels.values()]
    return [
        {key: value for key, value in zip(labels, values, strict=True) if value}
        for values in itertools.product(*choices)
    ]


def in_namespace(policies, namespace):
    return parse_all(each for each in policies if each["metadata"]["namespace"] == namespace)


def judged(policies):
    """vk's rule for these policies, as a function of the client, the server and the port."""
    judges = {
        (namespace, direction): Judge(namespace, in_namespace(policies, namespace), direction)
        for namespace in {each["metadata"]["namespace"] for each in policies}
        for direction in ("Ingress", "Egress")
    }

    def allows(client, server, protocol, port):
        connection = Connection(client.end, server.end, protocol, port)
        ends = judges.get((client.namespace, "Egress")), judges.get((server.namespace, "Ingress"))
        return not any(judge and judge.denial(connection) for judge in ends)

    return allows


def selects(given, labels):
    terms = [
        {"key": key, "operator": "In", "values": [value]}
        for key, value in given.get("matchLabels", {}).items()
    ]
    tests = {
        "In": lambda term: labels.get(term["key"]) in term["values"],
        "NotIn": lambda term: labels.get(term["key"]) not in term["values"],
        "Exists": lambda term: term["key"] in labels,
        "DoesNotExist": lambda term: term["key"] not in labels,
    }
    return all(tests[term["operator"]](term) for term in terms + given.get("matchExpressions", []))


def plainly_allows(policies, client, server, protocol, port):
    """The API's documentation, word for word, on the JSON. A host has no namespace."""

    def is_peer(peer, pod, home):
        if block := peer.get("ipBlock"):
            ranges = map(ipaddress.ip_network, [block["cidr"], *block.get("except", [])])
            inside, *excepted = (ipaddress.ip_address(pod.address) in each for each in ranges)
            return inside and not any(excepted)
        spaces = peer.get("namespaceSelector", {"matchLabels": {NAME: home}})
        in_namespace = pod.namespace and selects(spaces, pod.namespace_labels)
        return in_namespace and selects(peer.get("podSelector", {}), pod.labels)

    def is_port(given):
        first = given.get("port", port)
        first = {"http": server.http}.get(first, 0) if isinstance(first, str) else first
        return given["protocol"] == protocol and first <= port <= given.get("endPort", first)

    def passes(own, other, direction, peers):
        specs = [
            each["spec"]
            for each in policies
            if each["metadata"]["namespace"] == own.namespace
            and direction in each["spec"]["policyTypes"]
            and selects(each["spec"]["podSelector"], own.labels)
        ]
        return not specs or any(
            (not rule.get(peers) or any(is_peer(p, other, own.namespace) for p in rule[peers]))
            and (not rule.get("ports") or any(map(is_port, rule["ports"])))
            for spec in specs
            for rule in spec.get(direction.lower(), [])
        )

    return passes(client, server, "Egress", "to") and passes(server, client, "Ingress", "from")


TEAMS = {"shop": {"team": "red"}, "park": {"team": "blue"}, "home": {}}
LABELS = {name: labels | {NAME: name} for name, labels in TEAMS.items()}


def some_pods(rng, namespaces, count=7):
    return [
        Pod(
            namespace := rng.choice(namespaces),
            f"pod-{number}",
            rng.choice(every_labelling(POD_LABELS)),
            LABELS[namespace],
            f"10.42.{number % 2}.{10 + number}",
            rng.choice([8000, 8001]),
        )
        for number in range(count)
    ]


def connections(pods):
    return [(*ends, *port) for ends in itertools.permutations(pods, 2) for port in PORTS]
