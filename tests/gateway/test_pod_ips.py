"""Whom an address leads to under --pod-ips, and what the gateway still lists for Services."""

from types import SimpleNamespace

import pytest

from tests.gateway.support import (
    GATEWAY,
    Consumer,
    endpoint_slice,
    examine,
    listed,
    moved,
    pod,
    policy,
    service,
    settings,
)
from vk.gateway.clients import Clients
from vk.gateway.directory import Directory, Target, endpoint_name
from vk.gateway.pod_ips.base import DIRECT
from vk.gateway.pod_ips.consumer import ConsumerPodIps
from vk.gateway.pod_ips.provider import ProviderPodIps
from vk.kube.cache import key_of
from vk.link.relay import Refused
from vk.peering.network import IGNORE_POLICY_ANNOTATION
from vk.peering.ranges import Block
from vk.pods.addresses import with_pod_ip
from vk.router.protocol import Attempt
from vk.webhook.endpoints import corrections

MOVED = [Block("10.42.0.0/16", "250.2.0.0/16", "in use")]
NEAR = pod("near", "10.42.0.5")


def far(name="far", address="250.2.0.7"):
    return pod(name) | {"addresses": [address]}


def parts(side="consumer", **options):
    return SimpleNamespace(
        api=SimpleNamespace(role=side),
        settings=settings(side, pod_ips=True, **options),
        config_maps=SimpleNamespace(listen=lambda _: None),
        replicas=SimpleNamespace(addresses={GATEWAY}),
    )


def routed(*pods, source="10.42.0.5", port=8080, **objects):
    """The route to 250.2.0.7, None if the gateway would wait, or why it refuses."""
    pod_ips = ConsumerPodIps(parts(), Consumer(pods=pods, pod_ips=True, **objects).access, list)
    for each in pods:
        pod_ips.set_pod(key_of(each), each)
    try:
        return pod_ips.route(Attempt(source, "250.2.0.7", port, "TCP"))
    except Refused as error:
        return error.reason


def test_an_address_leads_to_its_pod_by_uid():
    assert routed(NEAR, far()).target == f"shop//{endpoint_name('uid-far')}/8080/TCP"


def test_an_address_of_no_offloaded_pod_is_refused_unless_one_is_starting():
    assert routed(NEAR) == routed(NEAR, pod("local", "250.2.0.7")) == "UnknownTarget"
    assert routed(NEAR, pod("starting", ready=False)) is None
    assert routed(NEAR, pod("placeholder")) == routed(NEAR, far(), port=0) == "UnknownTarget"
    # The gateway has judged no pod for an endpoint at that address.
    assert routed(pod("starting", ready=False), source=GATEWAY) == "UnknownTarget"


def test_an_address_that_two_pods_show_leads_to_neither():
    assert routed(NEAR, far("old"), far("new")) is None


def test_policies_hold_but_for_the_ports_of_a_service_that_waives_them():
    objects = {"policies": [policy("Ingress")]}
    assert routed(NEAR, far(), **objects) == "IsolatedByNetworkPolicy"
    objects["services"] = [service(annotations={IGNORE_POLICY_ANNOTATION: "true"})]
    assert routed(NEAR, far(), **objects).target.startswith("shop/web/")
    assert routed(NEAR, far(), port=22, **objects) == "IsolatedByNetworkPolicy"


@pytest.mark.parametrize(
    ("namespace", "options", "is_reached"),
    [
        ("shop", {"pod_ips": True}, True),
        ("shop", {}, False),
        ("home", {"pod_ips": True, "expose": ("home",)}, True),
        ("home", {"pod_ips": True, "expose": ("home/web",)}, False),
        ("home", {"pod_ips": True}, False),
    ],
)
def test_the_provider_reaches_only_pods_of_shared_namespaces(namespace, options, is_reached):
    consumer = Consumer(pods=[moved(NEAR, namespace), far()], **options)
    reached = consumer.reaches(Target("", "", "10.42.0.5", 22, "TCP"))
    assert reached == (["10.42.0.5"] if is_reached else "UnknownTarget")
    for address in ("192.0.2.10", "10.42.0.6", GATEWAY, "127.0.0.1", "010.42.0.5", "near"):
        assert consumer.reaches(Target("", "", address, 22, "TCP")) == "UnknownTarget"


@pytest.mark.parametrize("pod_ips", [True, False])
def test_the_provider_learns_a_members_address_only_if_it_may_dial_it(pod_ips):
    slices = [endpoint_slice(listed("near", "10.42.0.5"), listed("", "192.0.2.77"))]
    (found,) = Consumer([service(clusterIP="None")], slices, [NEAR], pod_ips=pod_ips).exported
    assert [a for each in found.endpoints for a in each.addresses] == ["10.42.0.5"] * pod_ips


def test_the_gateway_lists_only_the_offloaded_pods_that_kubernetes_cannot():
    def carried(*pods, **spec):
        remotes = examine([service(**spec)], pods=pods, pod_ips=True).remotes
        return [
            (each.target_ref["name"], remote.local["spec"]["ipFamilies"])
            for remote in remotes
            for each in remote.service.endpoints
        ]

    assert carried(far(), pod("starting", ready=False)) == []
    assert carried(far(), pod("earlier")) == [("earlier", ["IPv4"])]
    assert carried(far(), ipFamilies=["IPv4", "IPv6"]) == [("far", ["IPv6"])]


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({"remote_server": "https://10.44.9.1:6443"}, "10.44.0.0/16"),
        ({"link_address": "10.45.9.1:8443"}, "10.45.0.0/16"),
        ({"dial_from": "provider"}, "10.46.0.0/16"),
    ],
)
async def test_the_other_end_of_the_link_is_never_captured(options, needed):
    async def ask(_):
        return b'{"pods": ["10.44.0.0/16"], "nodes": ["10.46.0.0/16"]}'

    given = parts(**options)
    given.links = SimpleNamespace(ask=ask)
    pod_ips = ConsumerPodIps(given, None, list)
    await pod_ips.ask_provider()
    assert list(pod_ips.taken()) == [needed]


def test_a_tenants_external_ip_moves_no_spare_block():
    pod_ips = ConsumerPodIps(parts(), None, list)
    pod_ips.set_service(("shop", "web"), service(externalIPs=["250.2.0.1", "10.44.0.1"]))
    assert list(pod_ips.taken()) == ["10.44.0.0/16"]


def test_a_guests_aliases_lead_only_to_its_own_pods():
    clients = Clients({"shop": "shop"}, lambda: (), lambda _: True)
    for name, address in (("a", "10.42.0.5"), ("b", "10.42.0.7")):
        clients.set_pod(("shop", name), pod(name, address))
    pod_ips = ProviderPodIps(parts("provider"), clients)
    attempt = Attempt("10.42.0.5", "250.2.0.7", 80, "TCP")
    pod_ips.set_directory(Directory(aliases=MOVED))
    assert pod_ips.route(attempt) is DIRECT
    pod_ips.set_directory(Directory(aliases=[*MOVED, Block("127.0.0.0/16", "250.2.0.0/16", "x")]))
    assert pod_ips.aliases() == []
    with pytest.raises(Refused):
        pod_ips.route(attempt)


def status_of(real, blocks, shown=None, noted="", **spec):
    before = {"metadata": {"annotations": {"vk/pod-ip": noted}}, "status": {"podIP": shown}}
    copy = {"spec": spec, "status": {"podIPs": [{"ip": each} for each in real]}}
    return with_pod_ip({}, before, copy, blocks)


def test_a_pods_ip_is_its_copys_ipv4_address_as_the_consumer_sees_it():
    wanted = {"podIP": "250.2.0.7", "podIPs": [{"ip": "250.2.0.7"}]}
    assert status_of(["fd42::7", "10.42.0.7"], MOVED) == wanted
    assert status_of([], MOVED) == status_of(["10.42.0.7"], MOVED, hostNetwork=True) == {}


def test_while_the_blocks_are_unknown_a_pod_keeps_its_ip_unless_its_copy_has_moved():
    assert status_of(["10.42.0.7"], [], "250.2.0.7", "10.42.0.7")["podIP"] == "250.2.0.7"
    assert status_of(["10.42.0.8"], [], "250.2.0.7", "10.42.0.7") == {}


def test_only_an_offloaded_pods_published_address_is_corrected():
    entries = [
        {"ip": "10.42.0.7", "nodeName": "edge"},
        {"ip": "10.42.0.8", "targetRef": {"kind": "Pod", "name": "far"}},
        {"ip": "10.42.0.9", "targetRef": {"kind": "Pod", "name": "near"}},
        {"ip": "250.2.0.7", "nodeName": "edge"},
        {"ip": "nonsense", "nodeName": "edge"},
    ]
    patch = corrections({"subsets": [{"addresses": entries}]}, "edge", "far".__eq__, MOVED)
    assert {each["path"]: each["value"] for each in patch} == {
        "/subsets/0/addresses/0/ip": "250.2.0.7",
        "/subsets/0/addresses/1/ip": "250.2.0.8",
    }
