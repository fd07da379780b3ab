"""What the copies of Services, EndpointSlices and budgets hold."""

import pytest

from tests.pods.support import PEERING
from vk.kube.label_index import LabelIndex
from vk.reflect import services, slices
from vk.reflect.budgets import (
    SETTLE,
    allowing_one,
    copied_spec,
    min_available,
    next_min_available,
    selects,
)

DOMAINS = ["cluster.local", "corp.internal"]


def test_copied_service_selects_only_this_peerings_pods_and_stays_inside():
    spec = {
        "type": "LoadBalancer",
        "selector": {"app": "web", "vk/peering": "other"},
        "ports": [{"port": 80, "nodePort": 30080}],
        "externalIPs": ["192.0.2.9"],
        "clusterIP": "10.43.0.9",
    }
    selector = {"app": "web", **PEERING.labels}
    wanted = {"type": "ClusterIP", "selector": selector, "ports": [{"port": 80}]}
    assert services.copy_of({"spec": spec}, PEERING, DOMAINS) == {"spec": wanted}


def test_label_index_matches_whole_selectors_within_a_namespace():
    index = LabelIndex()
    index.set(("a", "one"), {"app": "web", "tier": "1"})
    index.set(("a", "two"), {"app": "web"})
    index.set(("b", "three"), {"app": "web"})
    assert list(index.selected_by("a", {"app": "web", "tier": "1"})) == [("a", "one")]
    assert list(index.selected_by("a", {})) == []
    assert index.selecting("a", {"app": "web", "x": "y"}) == [("a", "two")]
    index.set(("a", "two"), {})
    assert index.selecting("a", {"app": "web"}) == []


def test_service_with_no_selector_gets_none():
    assert (
        "selector"
        not in services.copy_of({"spec": {"type": "ClusterIP"}}, PEERING, DOMAINS)["spec"]
    )


@pytest.mark.parametrize(
    ("host", "copied"),
    [
        ("db.example.com", "db.example.com"),
        ("db.default.svc.cluster.local", "db.default-edge.svc.cluster.local"),
        ("db-0.db.default.svc.cluster.local.", "db-0.db.default-edge.svc.cluster.local."),
        ("db.other.svc.cluster.local", "db.other.svc.cluster.local"),
        ("db.default.svc.corp.internal", "db.default-edge.svc.corp.internal"),
        ("svc.default.svc.cluster.local", "svc.default-edge.svc.cluster.local"),
        ("api.default.svc.partner.example.com", "api.default.svc.partner.example.com"),
        ("api.default.svc.cluster.local.example", "api.default.svc.cluster.local.example"),
        ("a.b.c.default.svc.cluster.local", "a.b.c.default.svc.cluster.local"),
    ],
)
def test_external_name_of_an_offloaded_service_leads_to_its_copy(host, copied):
    spec = services.copy_of(
        {"spec": {"type": "ExternalName", "externalName": host}}, PEERING, DOMAINS
    )
    assert (spec["spec"]["type"], spec["spec"]["externalName"]) == ("ExternalName", copied)


def test_slice_loses_the_consumers_pods_and_nodes():
    outside = {"addresses": ["192.0.2.1"], "conditions": {}}
    inside = {"addresses": ["10.42.0.5"], "targetRef": {"kind": "Pod"}}
    original = {"metadata": {}, "addressType": "IPv4"}
    original["endpoints"] = [outside | {"nodeName": "a", "zone": "b"}, inside]
    assert slices.content(original, with_pods=False)["endpoints"] == [outside]
    assert len(slices.content(original)["endpoints"]) == 2


@pytest.mark.parametrize(
    ("healthy", "desired", "allowed", "observed", "wanted"),
    [
        (5, 4, 1, 1, 2),
        (5, 5, 0, 1, 3),
        (9, 2, 7, 1, 0),
        (3, 5, 0, 1, 5),  # The next two Ready pods are needed too.
        (5, 4, 0, 1, 3),  # An eviction on the consumer is under way.
        (5, 4, 1, 0, 3),  # The status is of an older spec.
    ],
)
def test_provider_may_evict_what_the_consumer_allows(healthy, desired, allowed, observed, wanted):
    status = {"currentHealthy": healthy, "desiredHealthy": desired, "disruptionsAllowed": allowed}
    budget = {"metadata": {"generation": 1}, "status": status | {"observedGeneration": observed}}
    assert min_available(budget, ready=3) == wanted


def test_budget_opens_only_once_the_consumer_has_counted_the_last_eviction():
    def budget(version, healthy):
        status = {"currentHealthy": healthy, "desiredHealthy": 2, "disruptionsAllowed": healthy - 2}
        return {"metadata": {"resourceVersion": version}, "status": status}

    minimum, written, later = None, [], 10 * SETTLE
    for original, ready, now in [
        (budget("1", 3), 3, 0),
        (budget("1", 3), 2, 1),  # The provider has evicted one.
        (budget("1", 3), 2, later),  # The consumer's controller is down.
        (budget("2", 2), 2, later),
        (budget("3", 3), 2, later),  # The replacement is Ready on a real node.
        (budget("3", 3), 2, later + SETTLE),
        (budget("4", 2), 2, later + SETTLE),
    ]:
        minimum = next_min_available(minimum, original, ready, now)
        written.append(minimum.written)
    assert written == [2, 2, 2, 2, 2, 1, 2]


def test_label_selector_follows_the_apis_rules():
    def matches(key, operator, *values):
        expression = {"key": key, "operator": operator, "values": list(values)}
        return selects({"matchExpressions": [expression]}, {"a": "1"})

    assert selects({}, {}) and not selects(None, {})
    assert not selects({"matchLabels": {"a": "2"}}, {"a": "1"})
    assert matches("a", "In", "1") and not matches("a", "In", "2")
    assert matches("b", "NotIn", "1") and not matches("a", "NotIn", "1")
    assert matches("a", "Exists") and not matches("a", "DoesNotExist")


def test_budgets_copy_selects_only_this_peerings_pods_and_leaves_the_original_alone():
    budget = {"spec": {"selector": {"matchLabels": {"app": "web"}}, "maxUnavailable": 1}}
    wanted = {"selector": {"matchLabels": {"app": "web", **PEERING.labels}}, "minAvailable": 2}
    assert copied_spec(budget, PEERING, 2) == wanted
    assert budget == {"spec": {"selector": {"matchLabels": {"app": "web"}}, "maxUnavailable": 1}}


@pytest.mark.parametrize(
    ("desired", "healthy", "allowed", "evictable"),
    [(3, 3, 0, 1), (9, 3, 0, 1), (3, 2, 0, 0), (1, 3, 2, 2), (2, 2, 0, 0)],
)
def test_guests_budget_lets_one_pod_go_while_all_are_healthy(desired, healthy, allowed, evictable):
    status = {"desiredHealthy": desired, "currentHealthy": healthy, "disruptionsAllowed": allowed}
    budget = {"metadata": {}, "status": status | {"expectedPods": 3}}
    assert healthy - min_available(allowing_one(budget), ready=healthy) == evictable
