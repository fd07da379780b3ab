"""Where a provider's own policies would allow a copy what the consumer's do not."""

import itertools
import random

import pytest

from tests.policies import support
from tests.policies.support import LABELS, NAME, plainly_allows, policy
from tests.policies.test_copies import BLOCKS, CLUSTERS, HOSTS, OFFLOADED, PEERING, copy_of
from tests.policies.test_copies import in_provider as written_for
from vk.policies import overrides, requests, selectors, translate
from vk.policies.selectors import Selector

NEIGHBOURS = {"podSelector": {}}
WEB = {"podSelector": {"matchLabels": {"app": "web"}}}
HTTP = [{"protocol": "TCP", "port": 80}]
NOT_COPIES = {"matchExpressions": [{"key": "vk/peering", "operator": "DoesNotExist"}]}
MAPPED = {remote: {NAME: remote} | PEERING.labels for remote in OFFLOADED.values()}


def cancelled(policies, others, pod):
    """The consumer's policies that the provider's defeat for the copy of this pod."""
    copy, own = copy_of(pod), support.in_namespace(policies, pod.namespace)
    asked = translate.translate(pod.namespace, own, CLUSTERS).policies
    others = support.in_namespace(others, copy.namespace)
    matching = {
        each: [name for name, labels in MAPPED.items() if selectors.satisfied(each, labels)]
        for each in overrides.namespace_selectors(copy.namespace, others)
    }
    found = overrides.find(copy.namespace, asked, others, PEERING.labels, matching)
    return {name for each in found for name in each.cancelled(asked, copy.labels)}


@pytest.mark.parametrize("guest", [False, True])
def test_no_pod_that_may_start_gets_a_connection_that_its_policies_refuse(guest):
    started = held = 0
    for rng in map(random.Random, range(150)):
        policies = support.generate(rng, list(LABELS))
        others = support.generate(rng, list(MAPPED), BLOCKS, most=1)
        written = written_for(policies, guest=guest, others=others)
        pods = support.some_pods(rng, list(OFFLOADED), 5)
        free = [each for each in pods if not cancelled(policies, others, each)]
        started, held = started + len(free), held + len(pods) - len(free)
        pairs = [*itertools.permutations(free, 2), *itertools.product(free, HOSTS)]
        for (client, server), port in itertools.product(pairs, support.PORTS):
            there = copy_of(client), copy_of(server) if server.namespace else server
            if plainly_allows(written, *there, *port):
                assert plainly_allows(policies, client, server, *port), (policies, others)
    assert started > held > 0


@pytest.mark.parametrize(
    ("consumers", "providers", "is_held"),
    [
        ([], {"ingress": [{"from": [NEIGHBOURS]}]}, True),
        ([], {"ingress": [{}]}, True),
        ([], {"ingress": [{"from": [{"ipBlock": {"cidr": "10.0.0.0/8"}}]}]}, True),
        ([], {"ingress": []}, False),
        ([], {"egress": [{}]}, False),
        ([], {"ingress": [{}], "podSelector": NOT_COPIES}, False),
        ([], {"ingress": [{}], "podSelector": {"matchLabels": {"app": "db"}}}, False),
        ([], {"ingress": [{"from": [{"podSelector": NOT_COPIES}]}]}, False),
        ([], {"ingress": [{"from": [{"namespaceSelector": {"matchLabels": {"a": "b"}}}]}]}, False),
        ([{"from": [NEIGHBOURS]}], {"ingress": [{"from": [WEB], "ports": HTTP}]}, False),
        ([{"from": [WEB]}], {"ingress": [{"from": [NEIGHBOURS]}]}, True),
        ([{"ports": HTTP}], {"ingress": [{"from": [NEIGHBOURS], "ports": HTTP}]}, False),
        ([{"ports": HTTP}], {"ingress": [{"from": [NEIGHBOURS]}]}, True),
    ],
)
def test_a_pod_is_held_only_if_the_provider_allows_more_than_its_own_pods(
    consumers, providers, is_held
):
    pod = support.Pod("shop", "web", {"app": "web"}, LABELS["shop"])
    policies = [policy("deny", "shop", ingress=[]), policy("web", "shop", ingress=consumers, **WEB)]
    found = cancelled(policies, [policy("own", "shop-edge", **providers)], pod)
    assert found == ({"deny", "web"} if is_held else set())


def test_an_answer_that_cannot_be_read_holds_every_isolated_pod():
    damaged = {"metadata": {"annotations": {requests.OVERRIDES: "{"}}}
    asked = support.in_namespace([policy("deny", "shop", egress=[])], "shop")
    assert any(each.cancelled(asked, {}) for each in requests.overrides_in(damaged))


def test_each_operator_has_its_form_in_a_query():
    terms = [("b", "In", ("2", "1")), ("c", "NotIn", ("",)), ("d", "Exists"), ("e", "DoesNotExist")]
    selector = Selector({"a": "0"}, tuple(selectors.Requirement(*each) for each in terms))
    query = selectors.as_query(selectors.constraints(selector))
    assert query == "a in (0),b in (1,2),c notin (),d,!e"
