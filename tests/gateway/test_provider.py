"""Whom the provider's gateway admits, where it connects, and what it takes from the consumer."""

import time
from collections import Counter

import msgspec
import pytest

from tests.gateway.support import GATEWAY, endpoint_slice, listed, moved, pod, service, settings
from vk.gateway import nameserver, readiness, shares, zone
from vk.gateway.clients import Clients
from vk.gateway.directory import (
    Directory,
    Endpoint,
    Port,
    Service,
    endpoint_name,
    pack,
    unpack_directory,
)
from vk.gateway.own_service import manifest, with_any_address
from vk.gateway.slices import Layout
from vk.kube.cache import key_of
from vk.link.relay import Refused

LAYOUT = Layout("edge", "vk-edge", {}, {}, [])
WEB = Service("calm", "web", [Port("http", "TCP", 80)], [Endpoint("a", [Port("http", "TCP", 80)])])


def copy(name, address, namespace="shop-edge", created="1", **given):
    notes = {"vk/uid": f"uid-{name}", "vk/name": name, "vk/dns": "10.43.0.53"}
    metadata = {"annotations": notes, "creationTimestamp": created}
    return moved(pod(name, address, metadata=metadata, **given), namespace)


def clients(*pods, followed=True):
    made = Clients({"shop-edge": "shop", "ci-edge": "ci"}, lambda: {GATEWAY}, lambda _: followed)
    for each in pods:
        made.set_pod(key_of(each), each)
    return made


def target(name, namespace="shop"):
    return f"{namespace}/web/{endpoint_name(f'uid-{name}')}/80/TCP"


def test_a_pod_is_a_client_and_an_endpoint_by_its_address():
    known = clients(copy("far", "10.42.0.7"))
    assert known.admit("10.42.0.7", target("x")) == "shop/far"
    assert known.admit("10.42.0.8", target("x")) is None
    assert known.resolve(target("far"), "TCP") == [("10.42.0.7", 80)]
    assert dict(known).keys() == {"10.42.0.7", GATEWAY}
    assert known.nameservers() == {"10.43.0.53": 1}


@pytest.mark.parametrize(
    ("known", "asked"),
    [
        (clients(copy("far", "10.42.0.7")), target("far", "ci")),
        (clients(copy("far", "10.42.0.7")), "shop/web/10.42.0.7/80/TCP"),
        (clients(copy("far", "10.42.0.7"), followed=False), target("far")),
        (clients(copy("far", "10.42.0.7", phase="Succeeded")), target("far")),
        (clients(copy("far", "192.0.2.10", hostNetwork=True)), target("far")),
        (clients(copy("far", GATEWAY)), target("far")),
        (clients(copy("far", "::ffff:127.0.0.1")), target("far")),
    ],
)
def test_the_gateway_connects_to_nothing_but_that_namespaces_running_pods(known, asked):
    with pytest.raises(Refused):
        known.resolve(asked, "TCP")


@pytest.mark.parametrize("order", [1, -1])
def test_an_address_that_two_pods_report_is_the_newer_ones(order):
    known = clients(*[copy("old", "10.42.0.7"), copy("new", "10.42.0.7", "ci-edge", "2")][::order])
    assert known.admit("10.42.0.7", target("x")) == "ci/new"
    with pytest.raises(Refused):
        known.resolve(target("old"), "TCP")


def test_a_pod_that_ends_before_its_address_is_known_is_a_client_for_a_moment(monkeypatch):
    starting, ended = copy("job", None), copy("job", "10.42.0.7", phase="Succeeded")
    assert clients(starting, ended | {"endedAt": time.time() - 60}).admit("10.42.0.7", "") is None
    ended["endedAt"] = time.time()
    assert clients(starting, ended).admit("10.42.0.7", target("x")) == "shop/job"
    assert clients(ended).admit("10.42.0.7", target("x")) is None
    successor = copy("next", "10.42.0.7")
    assert clients(starting, successor, ended).admit("10.42.0.7", target("x")) == "shop/next"
    monkeypatch.setattr("vk.gateway.addresses.LAST_WORD", 0)
    assert clients(starting, ended).admit("10.42.0.7", target("x")) is None


@pytest.mark.parametrize(
    ("container", "spec", "offered"),
    [
        ({}, {}, "vk:1"),
        ({"imagePullPolicy": "Never"}, {}, ""),
        ({}, {"imagePullSecrets": [{"name": "registry"}]}, ""),
        ({}, {"nodeSelector": {"kubernetes.io/arch": "amd64"}}, ""),
    ],
)
def test_the_gateway_offers_its_image_only_if_any_pod_can_run_it(container, spec, offered):
    containers = [{"name": "mesh", "image": "other"}, {"name": "vk", "image": "vk:1"} | container]
    labelled = {"labels": {"vk/gateway": "edge"}}
    assert pod("a", GATEWAY, metadata=labelled, containers=containers, **spec)["image"] == offered


def test_the_gateway_is_a_client_of_the_api_alone():
    assert clients().admit(GATEWAY, "default/kubernetes/x/443/TCP") == "gateway"
    with pytest.raises(Refused):
        clients().admit(GATEWAY, target("far"))


@pytest.mark.parametrize(
    "bad",
    [
        None,
        {"name": "nameless"},
        {"namespace": "busy", "name": "a/b"},
        {"namespace": "busy", "name": "odd", "endpoints": [{"name": 7}]},
        {"namespace": "busy", "name": "odd", "ports": [Port("", "TCP", 0)]},
        Service("busy", "odd", endpoints=[Endpoint("a/b", [])]),
        Service("busy", "odd", endpoints=[Endpoint("a", [], addresses=["no"])]),
    ],
)
def test_a_bad_entry_of_the_directory_is_set_aside_alone(bad):
    directory, flaws = unpack_directory(pack({"domain": "d", "services": [bad, WEB]}))
    assert directory == Directory("d", services=[WEB]) and len(flaws) == 1


@pytest.mark.parametrize("packed", ["AAAA", pack([1]), pack({"services": 7})])
def test_what_is_no_directory_is_not_taken_for_an_empty_one(packed):
    with pytest.raises(ValueError):
        unpack_directory(packed)


def test_the_provider_keeps_to_its_limits_whatever_it_is_sent():
    many = [Endpoint(str(n), WEB.ports) for n in range(shares.MAX_PORTS + 1)]
    crowd = msgspec.structs.replace(WEB, namespace="busy", endpoints=many)
    found = zone.tables(settings("provider"), Directory(services=[crowd, WEB]), {}, LAYOUT)
    assert [each.service for each in found.remotes] == [WEB] and list(found.records) == [WEB.key]
    assert [each[:2] for each in found.problems] == [(crowd.key, "TooManyEndpoints")]


def test_a_headless_copy_is_counted_before_its_members_are_made():
    labels = {"endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io"}
    wide = endpoint_slice(*(listed(f"p{n}", f"10.1.0.{n}") for n in range(200)), labels=labels)
    wide["ports"] = [{"name": f"p{n}", "protocol": "TCP", "port": n} for n in range(1, 3001)]
    found = zone.examine("shop", [service(clusterIP="None"), service("small")], [wide])
    assert list(found.described) == ["small"] and found.problems[0].reason == "TooManyEndpoints"


@pytest.mark.parametrize(
    ("copied", "served"),
    [
        ("db.shop-edge.svc.cluster.local", "db.shop.svc.cluster.local"),
        ("db-0.db.shop-edge.svc.cluster.local.", "db-0.db.shop.svc.cluster.local."),
        ("api.shop.svc.partner.example.com", "api.shop.svc.partner.example.com"),
        ("api.shop-edge.svc.partner.example.com", "api.shop-edge.svc.partner.example.com"),
    ],
)
def test_a_copy_that_is_newer_than_the_directory_has_the_consumers_external_name(copied, served):
    copies = zone.examine("shop", [service(type="ExternalName", externalName=copied)], [])
    found = zone.tables(settings("provider"), Directory("cluster.local"), {"shop": copies}, LAYOUT)
    assert found.records["shop", "web"].external_name == served


DNS = [{"name": each, "protocol": each, "port": 53} for each in ("UDP", "TCP")]
OWN = service(clusterIPs=["10.43.0.53"], ports=DNS)


def own_slice(address=GATEWAY, ready=True, port=5353):
    return endpoint_slice(listed("a", address, ready)) | {
        "ports": [p | {"port": port} for p in DNS]
    }


@pytest.mark.parametrize(
    ("own", "asked", "listing", "fault"),
    [
        (OWN, ["10.43.0.53"], own_slice(), None),
        (None, [], own_slice(), "is gone"),
        (None, ["10.43.0.53"], own_slice(), "nameserver 10.43.0.53"),
        (OWN, ["10.43.0.53", "10.43.0.54"], own_slice(), "nameserver 10.43.0.54"),
        (service(clusterIPs=["10.43.0.53"], ports=DNS[:1]), [], own_slice(), "TCP port 53"),
        (OWN, [], own_slice(ready=False), "no ready gateway"),
        (OWN, [], own_slice(address="10.42.0.99"), "no ready gateway"),
        (OWN, [], own_slice(port=53), "TCP port 53"),
        (OWN, [], own_slice(port=54), "UDP port 53"),
    ],
)
def test_every_nameserver_of_a_pod_must_lead_to_a_replica(own, asked, listing, fault):
    found = nameserver.fault(own, asked, [own] if own else [], [listing], {GATEWAY})
    assert fault in found if fault else found is None


def test_an_earlier_nameserver_gets_a_service_once_the_gateways_own_has_another_address():
    asked = Counter({"10.43.0.53": 1, "10.43.0.54": 9, "no address": 20})
    (made,) = nameserver.earlier_addresses(OWN, asked)
    assert (made["spec"]["clusterIP"], made["spec"]["selector"]) == ("10.43.0.54", {"app": "web"})
    assert nameserver.earlier_addresses(None, asked) == []
    forged = nameserver.earlier_addresses(OWN, asked + Counter(f"10.43.1.{n}" for n in range(99)))
    assert len(forged) == nameserver.MAX_EARLIER and made in forged


def test_the_dns_port_is_moved_once_and_only_while_the_chart_asks():
    earlier = service(ports=[each | {"targetPort": 5353} for each in DNS])
    assert nameserver.with_port_moved(earlier) is None
    earlier["metadata"]["annotations"] = {nameserver.MOVE_ANNOTATION: "true"}
    moved = nameserver.with_port_moved(earlier)
    assert [each["targetPort"] for each in moved["spec"]["ports"]] == ["dns", 5353]
    assert nameserver.with_port_moved(moved) is None


@pytest.mark.parametrize(
    ("name", "ready", "marked", "status"),
    [
        ("lost", True, False, "False"),
        ("lost", False, False, None),
        ("heard", True, False, None),
        ("lost", False, True, None),
        ("own", False, True, "True"),
        ("own", False, False, None),  # Its kubelet has said so.
    ],
)
def test_a_replica_marks_a_lost_sibling_and_undoes_only_a_siblings_mark(
    name, ready, marked, status
):
    replica = {"metadata": {"name": name}, "ready": ready, "markedSilent": marked}
    assert (readiness.change(replica, "own", {"lost"}) or {}).get("status") == status


def test_the_saved_service_keeps_its_address_and_helms_marks():
    marks = {"labels": {"a": "b"}, "annotations": {"meta.helm.sh/release-name": "edge"}}
    spec = {"clusterIP": "10.43.0.53", "clusterIPs": ["10.43.0.53"], "ports": DNS}
    doomed = {"uid": "u", "resourceVersion": "7", "deletionTimestamp": "now", "finalizers": ["f"]}
    saved = manifest({"metadata": {"name": "g"} | marks | doomed, "spec": spec, "status": {}})
    assert (saved["metadata"], saved["spec"]) == ({"name": "g"} | marks, spec)
    assert with_any_address(saved)["spec"] == {"ports": DNS}


@pytest.mark.parametrize("notes", [{}, {"vk/hosts": "127.0.0.1 localhost"}])
def test_only_a_copy_with_the_read_only_hosts_file_asks_for_its_hostname(notes):
    made = moved(pod("web-0", "10.42.0.7", metadata={"annotations": notes}), "shop-edge")
    assert clients(made)["10.42.0.7"].asks_for_hostname == bool(notes)
