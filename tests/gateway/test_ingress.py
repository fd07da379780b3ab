"""What service proxies, ingress controllers and CoreDNS each read in the gateway's slices."""

import dataclasses

import pytest

from tests.gateway.support import examine, pod, replica, service
from tests.lab.ingress_nginx import upstreams
from vk.gateway import ingress, shares, slices
from vk.gateway.directory import Endpoint, Port, Service
from vk.gateway.plan import plan
from vk.gateway.ports import PortTable, allocate
from vk.kube.cache import key_of

GATEWAYS = {"10.42.0.8", "10.42.0.9"}
NAMED = [{"name": "http", "protocol": "TCP", "port": 80, "targetPort": "web"}]
ADMIN = {"name": "admin", "protocol": "TCP", "port": 81, "targetPort": 9090}
NUMERIC = [NAMED[0] | {"targetPort": 8080}, ADMIN]
PODS = [pod(f"far-{number}") for number in range(10)]


def written(web, pods=PODS, **given):
    """The slices of the Service, once every stand-in exists."""
    remotes = examine([web], pods=pods).remotes
    table = allocate(PortTable(), slices.targets(remotes), (), 0)
    replicas = [replica(each, each) for each in sorted(GATEWAYS)]
    layout = slices.Layout("edge", "vk-edge", {}, table.ports, replicas, in_consumer=True)
    made = [each for each in layout.objects(remotes) if each["kind"] == "Service"]
    for number, each in enumerate(made):
        each["spec"] |= {"clusterIPs": [f"10.43.1.{number}"], "ipFamilies": ["IPv4"]}
    stand_ins = {each["metadata"]["name"]: each for each in made}
    layout = dataclasses.replace(layout, **{"stand_ins": stand_ins, "proxied": stand_ins} | given)
    return [each for each in layout.objects(remotes) if key_of(each)[0] == "shop"]


def for_proxies(found):
    return [each for each in found if not ingress.is_for_ingress(each)]


def entries(found):
    return [entry for each in found for entry in each["endpoints"]]


def addresses(found):
    return [entry["addresses"][0] for entry in entries(found)]


@pytest.mark.parametrize("ports", [NAMED, NUMERIC, [*NAMED, ADMIN]])
@pytest.mark.parametrize("name", ["web", "v", "vk", "for", "w" * 41, "w" * 63])
def test_every_reader_gets_each_pod_at_an_address_that_it_can_use(name, ports):
    web = service(name, ports=ports)
    found = written(web)
    assert len(for_proxies(found)) == len(PODS) and set(addresses(for_proxies(found))) == GATEWAYS
    assert len(set(addresses(found)) - GATEWAYS) == len(PODS)
    for port in ports:
        dialled = upstreams(web, port["name"], found)
        assert len(dialled) == len(PODS)
        assert all(number >= 20000 for address, number in dialled if address in GATEWAYS)


def test_the_released_slices_keep_their_names_unless_ingress_nginx_misreads_them():
    (kept,) = for_proxies(written(service(), PODS[:1]))
    assert kept["metadata"]["name"] == "web-8c3c01eff915"
    misread, existing = service(ports=[*NAMED, ADMIN]), {key_of(kept)}
    (waiting,) = written(misread, PODS[:1], written=existing, proxied=())
    assert key_of(waiting) in existing
    assert existing.isdisjoint(map(key_of, written(misread, PODS[:1], written=existing)))


@pytest.mark.parametrize("crowded", [(), {("shop", "web")}])
def test_a_second_port_never_sends_ingress_nginx_to_the_gateways_own(crowded):
    found, web = written(service(ports=NUMERIC[:1]), PODS[:1]), service(ports=NUMERIC)
    for given in ({"proxied": ()}, {"proxied": ()}, {}):
        found = written(web, PODS[:1], written=set(map(key_of, found)), crowded=crowded, **given)
        dialled = upstreams(web, "http", found)
        assert not any(address in GATEWAYS for address, _ in dialled)
    assert len(dialled) == (0 if crowded else 1)


def test_a_new_services_ready_entries_are_each_pod_once_from_the_start():
    found = entries(written(service(ports=NUMERIC), proxied=()))
    ready = [each["addresses"][0] for each in found if each["conditions"]["ready"]]
    assert len(set(ready) - GATEWAYS) == len(ready) == len(PODS)


def test_a_services_only_pod_has_one_address_unless_it_already_has_its_own():
    assert len(written(service(), PODS[:1])) == 1
    (remote,) = examine(pods=PODS[:1]).remotes
    name = slices.stand_in_name(remote.service, *remote.service.endpoints)
    layout = slices.Layout("edge", "vk-edge", {name: {}}, {}, [], in_consumer=True)
    assert layout.with_stand_ins(*remote) == remote.service.endpoints


@pytest.mark.parametrize(("given", "serving"), [({"proxied": ()}, False), ({}, True)])
def test_a_stopping_pod_does_not_hide_a_ready_one_from_traefik(given, serving):
    pods = [pod("a", metadata={"deletionTimestamp": "now"}), pod("b")]
    old, _ = entries(for_proxies(written(service(), pods, **given)))
    assert old["conditions"] == {"ready": False, "serving": serving, "terminating": True}


def test_a_new_address_waits_for_kube_proxy_unless_a_controller_has_no_other():
    web = service(ports=NUMERIC)
    (remote,) = examine([web], pods=PODS[:1]).remotes
    first = {slices.stand_in_name(remote.service, *remote.service.endpoints)}
    assert len(upstreams(web, "http", written(web, proxied=first))) == 1
    at_once = written(web, proxied=())
    assert len(upstreams(web, "http", at_once)) == len(PODS)
    later = written(web, proxied=first, written=set(map(key_of, at_once)))
    assert len(upstreams(web, "http", later)) == len(PODS)
    assert set(addresses(written(service(), proxied=()))) == GATEWAYS


def test_a_stopping_pod_serves_until_its_successor_has_an_address():
    web, old = service(ports=NUMERIC), pod("a", metadata={"deletionTimestamp": "now"})
    (remote,) = examine([web], pods=[old]).remotes
    proxied = {slices.stand_in_name(remote.service, *remote.service.endpoints)}

    def dialled(*pods, **given):
        return {address for address, _ in upstreams(web, "http", written(web, pods, **given))}

    assert dialled(old, pod("b"), proxied=proxied) == {"10.43.1.0"}
    assert dialled(old, pod("b")) == {"10.43.1.1"}
    assert dialled(old) == set()


def test_cilium_is_given_no_cluster_ip_as_an_endpoint():
    usual, found = written(service()), written(service(), has_cilium=True)
    assert set(addresses(each for each in found if each["addressType"] != "FQDN")) == GATEWAYS
    assert addresses(found) == addresses(usual)
    types = {(key_of(each), each["addressType"]) for each in (*usual, *found)}
    assert len(dict(types)) == len(types)  # The API lets no slice change its type.


@pytest.mark.parametrize("on_host", [True, False])
def test_only_a_pod_on_its_nodes_network_counts_as_ciliums_agent(on_host):
    agent = pod("a", "192.0.2.1", metadata={"labels": {"k8s-app": "cilium"}}, hostNetwork=on_host)
    assert ("cilium" in agent) is on_host


def test_a_members_name_leads_to_its_own_address_alone():
    found = entries(written(service(), [pod("web-0", hostname="web-0", subdomain="web")]))
    assert [each["addresses"] for each in found if each.get("hostname")] == [["10.43.1.0"]]


def test_with_a_local_traffic_policy_offloaded_pods_are_on_no_real_node():
    local = service(internalTrafficPolicy="Local")
    assert {each["nodeName"] for each in entries(for_proxies(written(local)))} == {"edge"}
    assert written(local, in_consumer=False) == []


def test_another_peerings_gateway_takes_each_pod_once():
    found = examine(slices=written(service(), PODS[:2]))
    assert [len(each.addresses) for each in found.exported[0].endpoints] == [1, 1]


def test_a_service_with_too_many_pods_for_addresses_still_leads_to_them():
    def remote(name, count):
        endpoints = [Endpoint(str(n), [Port("http", "TCP", 80)]) for n in range(count)]
        return slices.Remote(Service("shop", name, endpoints=endpoints), service(name))

    remotes = [remote("crowd", shares.MAX_ADDRESSES), remote("calm", 2)]
    table = allocate(PortTable(), slices.targets(remotes), (), 0)
    layout = slices.Layout("edge", "vk-edge", {}, table.ports, [replica("a")], in_consumer=True)
    made = plan(remotes, layout, table, (), 0)
    assert {key for key, each in made.objects if each["kind"] == "Service"} == {("shop", "calm")}
    assert sum(key[1] == "crowd" for key, _ in made.objects) == shares.MAX_ADDRESSES
    assert [each[:2] for each in made.problems] == [(("shop", "crowd"), "TooManyEndpoints")]
