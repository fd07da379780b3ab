"""The rule that judges a connection, and the selectors under it."""

import contextlib
import random

import msgspec
import pytest

from tests.policies import support
from tests.policies.support import LABELS, POD_LABELS, Pod, policy
from vk.policies import selectors, spec
from vk.policies.rule import Connection, End, Judge
from vk.policies.selectors import Selector

BLOCKS = ("0.0.0.0/0", "::/0", "10.42.0.0/24", "10.42.0.0/16!10.42.1.0/24", "0.0.0.0/0!10.0.0.0/8")
HOST = Pod("", "host", {}, {}, "192.0.2.1", http=0)
WEB = Pod("shop", "web", {"app": "web"}, LABELS["shop"], "10.42.0.5")


def test_the_rule_agrees_with_the_plain_reading_of_generated_policies():
    outcomes = []
    for rng in map(random.Random, range(120)):
        policies = support.generate(rng, list(LABELS), BLOCKS)
        allows = support.judged(policies)
        for connection in support.connections(support.some_pods(rng, list(LABELS), 5)):
            outcomes.append(allows(*connection))
            assert outcomes[-1] == support.plainly_allows(policies, *connection), policies
    assert 0.2 < sum(outcomes) / len(outcomes) < 0.8


def test_not_knowing_an_address_or_a_label_never_allows_more():
    for rng in map(random.Random, range(60)):
        policies = support.generate(rng, list(LABELS), BLOCKS)
        allows = support.judged(policies)
        for client, server, *port in support.connections(support.some_pods(rng, list(LABELS), 4)):
            for unknown in ({"address": None}, {"labels": None}, {"namespace_labels": None}):
                if not allows(client, server, *port):
                    assert not allows(client._replace(**unknown), server, *port)
                    assert not allows(client, server._replace(**unknown), *port)


def denial(peer, client, port=8000, **rule):
    policies = spec.parse_all([policy("guard", ingress=[{"from": [peer], **rule}])])
    return Judge("shop", policies, "Ingress").denial(Connection(client, WEB.end, "TCP", port))


def test_a_block_of_pod_addresses_admits_no_offloaded_pod_and_the_denial_says_so():
    block = {"ipBlock": {"cidr": "10.42.0.0/16"}}
    assert denial(block, WEB.end) is None
    assert denial(block, WEB._replace(address=None).end) == ("guard", "Ingress", True)
    assert denial({"ipBlock": {"cidr": "0.0.0.0/0"}}, WEB._replace(address=None).end) is None


def test_no_selector_admits_a_host():
    assert denial({"namespaceSelector": {}}, End(address=HOST.address, is_pod=False))


def test_a_kind_of_peer_that_is_newer_than_vk_admits_nobody():
    assert denial({"serviceAccountSelector": {}}, WEB.end)


def test_an_operator_that_is_newer_than_vk_isolates_every_pod():
    newer = {"matchExpressions": [{"key": "app", "operator": "Like"}]}
    assert spec.parse_all([policy("odd", podSelector=newer, ingress=[{}])]) == spec.deny_all("odd")


def test_an_unknown_port_passes_only_a_rule_for_every_port():
    peer = {"podSelector": {}}
    assert denial(peer, WEB.end, 0, ports=[{"protocol": "TCP", "port": 1, "endPort": 65535}])
    assert denial(peer, WEB.end, 0, ports=[{"protocol": "TCP"}]) is None


def test_a_policy_is_read_back_as_it_is_written():
    policies = support.generate(random.Random(1), ["shop", "park"], BLOCKS, most=40)
    for each in spec.parse_all(policies):
        assert spec.parse(each.name, each.spec()) == [each]


def generated_selectors(rng, count):
    return [msgspec.convert(support.selector(rng, POD_LABELS), Selector) for _ in range(count)]


def test_each_pod_outside_some_selectors_is_in_exactly_one_of_the_others():
    for rng in map(random.Random, range(300)):
        pairs = (generated_selectors(rng, 2) for _ in range(rng.randint(0, 4)))
        given = [selectors.both(*pair) for pair in pairs]
        parts = selectors.outside(given)
        for labels in support.every_labelling(POD_LABELS):
            inside = any(selectors.matches(each, labels) for each in given)
            assert sum(selectors.matches(each, labels) for each in parts) == (not inside)


def test_both_selectors_match_what_each_matches():
    for rng in map(random.Random, range(200)):
        pair = generated_selectors(rng, 2)
        for labels in support.every_labelling(POD_LABELS):
            expected = all(selectors.matches(each, labels) for each in pair)
            assert selectors.matches(selectors.both(*pair), labels) == expected


def test_the_pods_outside_a_thousand_charts_take_few_selectors():
    given = [Selector({"instance": f"app-{n}", "name": f"chart-{n % 20}"}) for n in range(1000)]
    assert len(selectors.outside(given)) <= 21


def test_selectors_whose_outside_grows_exponentially_are_given_up():
    with pytest.raises(selectors.TooComplex):
        selectors.outside(Selector({f"a{n}": "x", f"b{n}": "x"}) for n in range(40))


def test_several_ways_to_label_charts_take_a_sum_of_selectors_and_not_a_product():
    schemes = [("name", "instance"), ("app", "release"), ("component", "tier")]
    charts = [{a: f"{a}-{n}", b: f"{b}-{n}"} for a, b in schemes for n in range(50)]
    parts = selectors.surely_outside(map(Selector, charts))
    assert len(parts) < 2 * len(charts)

    def is_outside(labels):
        return any(selectors.matches(each, labels) for each in parts)

    assert is_outside({}) and not any(map(is_outside, charts))
    for labels in charts:
        assert all(is_outside(labels | {key: "other"}) for key in labels)


def test_nothing_that_a_selector_matches_is_ever_surely_outside(monkeypatch):
    monkeypatch.setattr(selectors, "MAX_OUTSIDE", 4)
    inexact = 0
    for rng in map(random.Random, range(1500)):
        given = [selectors.both(*generated_selectors(rng, 2)) for _ in range(rng.randint(2, 5))]
        with contextlib.suppress(selectors.TooComplex):
            parts = selectors.surely_outside(given)
            for labels in support.every_labelling(POD_LABELS):
                found = sum(selectors.matches(each, labels) for each in parts)
                assert not (found and any(selectors.matches(each, labels) for each in given))
                inexact += found > 1
    assert inexact
