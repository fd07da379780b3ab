"""The policies that apply to the copies: vk's translation, and the provider's narrowing of it."""

import dataclasses
import random

import pytest

from tests.policies import support
from tests.policies.support import LABELS, NAME, Pod, plainly_allows, policy
from vk.agent.guest_limits import network_policy
from vk.peering.names import Peering
from vk.peering.terms import Allow, Destination, Terms
from vk.policies import narrowing, requests, spec, translate
from vk.policies.selectors import Selector

OFFLOADED = {"shop": "shop-edge", "park": "park-edge"}
PEERING = Peering("edge", "c1", OFFLOADED, remote_namespace="vk-edge")
CLUSTERS = translate.Clusters(
    {remote: local for local, remote in OFFLOADED.items()},
    LABELS | {"kube-system": {NAME: "kube-system"}},
    PEERING.labels,
    ["10.42.0.0/16"],
    spec.gateway_peer("vk-edge", "edge"),
    dns_addresses=["10.42.0.2"],
)
TERMS = Terms(
    enabled=True, allow=Allow(namespaces=("shared",), egress=(Destination("10.9.0.0/16", 8000),))
)
BLOCKS = ("0.0.0.0/0", "10.42.0.0/24", "10.0.0.0/8!10.9.9.0/24", "203.0.113.0/24")


def providers(namespace, labels):
    return Pod(namespace, namespace, labels, {NAME: namespace}, "10.42.7.7")


GATEWAY = providers("vk-edge", {"vk/gateway": "edge", "app.kubernetes.io/component": "gateway"})
DNS = providers("kube-system", {"k8s-app": "kube-dns"})
TENANTS = [providers(name, {"app": "web"}) for name in ("shop", "shared")]
HOSTS = [Pod("", "host", {}, {}, each, 0) for each in ("203.0.113.5", "10.9.1.1", "10.9.9.1")]


def copy_of(pod):
    remote = OFFLOADED[pod.namespace]
    labels, of_namespace = pod.labels | PEERING.labels, {NAME: remote} | PEERING.labels
    return pod._replace(namespace=remote, labels=labels, namespace_labels=of_namespace)


def terms_in(remote):
    return policy("vk-edge", remote, **network_policy(remote, PEERING, TERMS))


def as_objects(narrowed, remote):
    assert len({each.name for each, _ in narrowed.policies}) == len(narrowed.policies)
    return [policy(each.name, remote, **each.spec()) for each, _ in narrowed.policies]


def for_guest(asked, remote):
    terms = terms_in(remote)["spec"]
    narrowed = narrowing.for_guest(remote, asked, spec.parse("", terms))
    return [policy("vk-edge", remote, ingress=[], egress=[]), *as_objects(narrowed, remote)]


def in_provider(policies, *, guest=False, clusters=CLUSTERS, others=()):
    """All that the provider then has in the mapped namespaces."""
    found = list(others)
    for local, remote in OFFLOADED.items():
        sent = translate.translate(local, support.in_namespace(policies, local), clusters).policies
        asked = requests.asked_in(requests.content(sent))
        if guest:
            found += for_guest(asked, remote)
        else:
            own, copies = support.in_namespace(others, remote), Selector(PEERING.labels)
            found += as_objects(narrowing.beside_providers(asked, own, copies), remote)
    return found


def scenes(count, blocks=("0.0.0.0/0",)):
    for rng in map(random.Random, range(count)):
        yield (
            support.generate(rng, list(LABELS), blocks),
            support.some_pods(rng, list(OFFLOADED), 4),
        )


@pytest.mark.parametrize("guest", [False, True])
def test_two_copies_connect_exactly_when_their_pods_would(guest):
    for policies, pods in scenes(60, ("0.0.0.0/0", "0.0.0.0/0!169.254.169.254/32")):
        written = in_provider(policies, guest=guest)
        for client, server, *port in support.connections(pods):
            found = plainly_allows(written, copy_of(client), copy_of(server), *port)
            assert found == plainly_allows(policies, client, server, *port), policies


@pytest.mark.parametrize("guest", [False, True])
def test_a_block_names_no_copy_and_the_gateway_always_gets_through(guest):
    for policies, pods in scenes(40, BLOCKS):
        written, allows = in_provider(policies, guest=guest), support.judged(policies)
        for client, server, *port in support.connections(pods):
            expected = allows(client._replace(address=None), server._replace(address=None), *port)
            assert plainly_allows(written, copy_of(client), copy_of(server), *port) == expected
        for copy in map(copy_of, pods):
            assert plainly_allows(written, GATEWAY, copy, "TCP", 8000)
            assert plainly_allows(written, copy, GATEWAY, "UDP", 20000)


def test_a_guests_copy_reaches_a_host_exactly_when_its_policies_and_its_terms_both_allow_it():
    terms = list(map(terms_in, OFFLOADED.values()))
    for policies, pods in scenes(60, BLOCKS):
        written = in_provider(policies, guest=True)
        for pod, host, port in ((a, b, c) for a in pods for b in HOSTS for c in support.PORTS):
            expected = plainly_allows(policies, pod, host, *port)
            expected &= plainly_allows(terms, copy_of(pod), host, *port)
            assert plainly_allows(written, copy_of(pod), host, *port) == expected


def test_whatever_a_guest_asks_for_loosens_no_term():
    for rng in map(random.Random, range(80)):
        names = ["shop-edge", "shop", "shared", "kube-system"]
        asked = spec.parse_all(support.generate(rng, names, BLOCKS))[:6]
        asked = [
            spec.Policy(f"p{n}", p.direction, p.selector, p.rules) for n, p in enumerate(asked)
        ]
        written, terms = for_guest(asked, "shop-edge"), [terms_in("shop-edge")]
        copies = list(map(copy_of, support.some_pods(rng, ["shop"], 2)))
        for connection in support.connections([*copies, DNS, *TENANTS, *HOSTS]):
            assert plainly_allows(terms, *connection) or not plainly_allows(written, *connection)


def test_a_copy_adds_no_allowance_to_a_pod_that_the_providers_own_policy_isolates():
    others = [policy("own", "shop-edge", podSelector={"matchLabels": {"app": "db"}}, egress=[])]
    to_one = {"to": [{"ipBlock": {"cidr": "203.0.113.0/24"}}]}
    written = in_provider([policy("wide", "shop", egress=[to_one])], others=others)
    web, db = (copy_of(Pod("shop", each, {"app": each}, {})) for each in ("web", "db"))
    reached = [
        plainly_allows(written, pod, host, "TCP", 80) for pod in (web, db) for host in HOSTS[:2]
    ]
    assert reached == [True, False, False, False]


def test_a_deny_all_still_holds_when_the_providers_own_policy_is_deleted():
    others = [policy("own", "shop-edge", ingress=[])]
    written = in_provider([policy("deny", "shop", ingress=[])], others=others)[len(others) :]
    assert not plainly_allows(written, HOSTS[0], copy_of(Pod("shop", "web", {}, {})), "TCP", 80)


@pytest.mark.parametrize("guest", [False, True])
def test_a_request_that_is_restored_from_the_copies_allows_what_they_did(guest):
    def narrowed(asked):
        if guest:
            terms = spec.parse("", terms_in("shop-edge")["spec"])
            return narrowing.for_guest("shop-edge", asked, terms)
        return narrowing.beside_providers(asked, [], Selector(PEERING.labels))

    for policies, pods in scenes(40, BLOCKS):
        own = support.in_namespace(policies, "shop")
        first = narrowed(translate.translate("shop", own, CLUSTERS).policies)
        again = narrowed(narrowing.asked_for(each for each, _ in first.policies))
        before, after = as_objects(first, "shop-edge"), as_objects(again, "shop-edge")
        assert [each["metadata"] for each in before] == [each["metadata"] for each in after]
        for connection in support.connections([*map(copy_of, pods), GATEWAY, DNS, *HOSTS]):
            assert plainly_allows(before, *connection) == plainly_allows(after, *connection)


def test_a_copy_of_a_deny_all_leaves_the_providers_own_pods_alone():
    written = in_provider([policy("deny", "shop", ingress=[], egress=[])])
    assert plainly_allows(written, HOSTS[0], providers("shop-edge", {}), "TCP", 80)


SYSTEM = {"namespaceSelector": {"matchLabels": {NAME: "kube-system"}}}
UDP_53 = [{"protocol": "UDP", "port": 53}]


def to_block(cidr, *excepted):
    return {"to": [{"ipBlock": {"cidr": cidr, "except": list(excepted)}}]}


@pytest.mark.parametrize("guest", [False, True])
@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ([], False),
        ([{}], True),
        ([{"ports": UDP_53}], True),
        ([{"ports": [{"protocol": "TCP", "port": 53}]}], False),
        ([{"to": [SYSTEM]}], True),
        ([{"to": [SYSTEM | {"podSelector": {"matchLabels": {"app": "traefik"}}}]}], False),
        (
            [{"to": [SYSTEM | {"podSelector": {"matchLabels": {"a": "dns"}}}], "ports": UDP_53}],
            True,
        ),
        ([{"to": [{"podSelector": {}}], "ports": UDP_53}], False),
        ([{"to": [{"ipBlock": {"cidr": "10.43.0.10/32"}}], "ports": UDP_53}], True),
        ([{"to": [{"ipBlock": {"cidr": "203.0.113.0/24"}}], "ports": UDP_53}], False),
        ([to_block("0.0.0.0/0", "169.254.169.254/32")], True),
        ([to_block("0.0.0.0/0", "203.0.113.0/24")], True),
        ([to_block("10.0.0.0/8")], True),
        ([to_block("10.0.0.0/8", "10.42.0.0/16")], False),
        ([to_block("192.168.0.0/16")], False),
        ([to_block("0.0.0.0/0", "10.0.0.0/8", "192.168.0.0/16") | {"ports": UDP_53}], False),
        ([to_block("169.254.20.10/32") | {"ports": UDP_53}], True),
    ],
)
def test_a_copy_has_dns_if_its_pod_would(rules, expected, guest):
    written = in_provider([policy("out", "shop", egress=rules)], guest=guest)
    copy = copy_of(Pod("shop", "web", {}, {}, "10.42.0.5"))
    assert [plainly_allows(written, copy, to, "UDP", 53) for to in (GATEWAY, DNS)] == [expected] * 2
    asked = spec.parse_all([policy("out", "shop", egress=rules)])
    (translated,) = translate.translate("shop", asked, CLUSTERS).policies
    assert translate.grants_dns(translated) == expected


@pytest.mark.parametrize(
    ("peer", "word"),
    [
        ({"ipBlock": {"cidr": "10.0.0.0/8"}}, "10.42.0.0/16"),
        ({"podSelector": {"matchLabels": {"vk/peering": "edge"}}}, "under vk/"),
        ({"ipBlock": {"cidr": "0.0.0.0/0", "except": ["10.0.0.0/8"]}}, None),
    ],
)
def test_a_policy_whose_copy_is_stricter_is_told_why(peer, word):
    policies = spec.parse_all([policy("guard", ingress=[{"from": [peer]}])])
    doubts = translate.translate("shop", policies, CLUSTERS).doubts
    assert word in doubts["guard"] if word else doubts == {}


def test_with_routes_a_copy_and_a_local_pod_connect_exactly_when_their_pods_would():
    for rng in map(random.Random, range(60)):
        policies = support.generate(rng, ["shop", "park"])
        far = [each._replace(address="10.44.0.5") for each in support.some_pods(rng, ["shop"], 2)]
        near = support.some_pods(rng, ["home", "park"], 4)
        listed = [translate.LocalPod(p.namespace, p.labels, [p.address], p.end.ports) for p in near]
        routed = dataclasses.replace(CLUSTERS, pod_ranges=["10.44.0.0/16"], routed_pods=listed)
        written = in_provider(policies, clusters=routed)
        of_shop = [each for each in policies if each["metadata"]["namespace"] == "shop"]
        for pod, other, port in ((a, b, c) for a in far for b in near for c in support.PORTS):
            copy, seen = copy_of(pod), Pod("", "", {}, {}, other.address, 0)
            for ends, there in (((pod, other), (copy, seen)), ((other, pod), (seen, copy))):
                assert plainly_allows(written, *there, *port) == plainly_allows(
                    of_shop, *ends, *port
                )


@pytest.mark.parametrize(
    ("of_nodes", "expected"),
    [({"10.42.0.0/24", "10.42.9.0/24"}, "10.42.0.0/16"), ((), "172.16.0.0/12")],
)
def test_pods_may_have_any_private_address_where_the_nodes_state_no_range(of_nodes, expected):
    ranges = translate.pod_ranges(frozenset(of_nodes))
    assert expected in ranges and (len(ranges) == 1) == bool(of_nodes)


@pytest.mark.parametrize("data", [{}, {"policies": "{"}, {"policies": '[{"name": 1}]'}])
def test_a_request_that_cannot_be_read_isolates_every_pod(data):
    assert requests.asked_in({"data": data}) == spec.deny_all("unreadable")


def test_policies_that_cannot_be_combined_with_the_terms_allow_nothing_and_say_why():
    asked = [
        spec.Policy(f"p{n}", "Egress", Selector({f"a{n}": "", f"b{n}": ""})) for n in range(40)
    ]
    narrowed = narrowing.for_guest(
        "shop-edge", asked, spec.parse("", terms_in("shop-edge")["spec"])
    )
    assert "isolated" in narrowed.problem
    assert [each.rules for each, _ in narrowed.policies] == [(), ()]


def test_a_policy_that_the_terms_make_too_large_to_store_leaves_no_allowance():
    everything = (spec.Rule(),)
    asked = [spec.Policy("big", "Egress", rules=everything * 4000)]
    asked.append(spec.Policy("wide", "Egress", rules=everything))
    terms = spec.parse("", terms_in("shop-edge")["spec"])
    narrowed = narrowing.for_guest("shop-edge", asked, terms)
    assert narrowed.problem and not any(each.rules for each, _ in narrowed.policies)


def test_long_names_stay_apart_and_valid():
    asked = [spec.Policy("a" * 119 + "." + tail, "Ingress") for tail in ("b" * 130, "c" * 130)]
    narrowed = narrowing.beside_providers(asked, [], Selector())
    names = {each.name for each, _ in narrowed.policies}
    assert len(names) == 2 and all(len(each) < 200 for each in names)
