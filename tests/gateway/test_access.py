"""Whom the consumer's gateway admits, and which addresses it dials."""

import time

import pytest

from tests.gateway.support import (
    GATEWAY,
    NODE,
    Consumer,
    endpoint_slice,
    listed,
    moved,
    pod,
    policy,
    service,
)
from vk.gateway.addresses import canonical
from vk.gateway.directory import Target, endpoint_name
from vk.kube.cache import key_of
from vk.link.relay import Refused

WAIVED = {"vk/ignore-network-policy": "true"}
ISOLATED, NOT_CARRIED = "IsolatedByNetworkPolicy", "EndpointNotCarried"
CONTROLLER = {"endpointslice.kubernetes.io/managed-by": "endpointslice-controller.k8s.io"}


def publishing(name, address, host_port, **port):
    ports = [{"protocol": "TCP", "containerPort": 8080, "hostPort": host_port, **port}]
    return pod(name, address, containers=[{"ports": ports}])


GUARDED = moved(publishing("guarded", "10.42.0.66", 9066), "vault")
GUARDED["addresses"].append("fd42::6a")
PODS = [
    GUARDED,
    moved(publishing("bound", "10.42.0.67", 9067, hostIP=NODE), "vault"),
    moved(publishing("squatter", "10.42.0.68", 8080, hostIP="10.42.0.70"), "vault"),
    moved(publishing("inward", "10.42.0.69", 6443, hostIP="127.0.0.1"), "vault"),
    moved(publishing("open", "10.42.0.70", 9070), "park"),
    pod("near", "10.42.0.7"),
    pod("far"),
]
FRONT = service(
    clusterIPs=["10.43.0.66", "fd43::66"],
    externalIPs=["203.0.113.066"],
    status={"loadBalancer": {"ingress": [{"ip": NODE}, {"hostname": "lb.example"}]}},
    ports=[{"protocol": "TCP", "port": 443, "nodePort": 30066}],
)
OTHERS = [moved(FRONT, "vault"), moved(service(clusterIPs=["10.43.0.80"]), "vk-other")]
DENY = moved(policy("Ingress"), "vault")


def by_hand(address, port=8080, entry=None, labels=None, annotations=None, pods=PODS):
    """A cluster in which shop/web has that one endpoint, and a target on it."""
    made = endpoint_slice(listed("", address) | (entry or {}), labels=labels)
    made["ports"][0]["port"] = port
    services = [service(selector=None, annotations=annotations), *OTHERS]
    return Consumer(services, [made], pods, [DENY]), Target("shop", "web", "any", port, "TCP")


@pytest.mark.parametrize(
    ("text", "address"),
    [
        ("10.42.0.66", "10.42.0.66"),
        ("010.042.000.066", "10.42.0.66"),
        ("::FFFF:10.42.0.066", "10.42.0.66"),
        ("0:0:0:0:0:ffff:a2a:42", "10.42.0.66"),
        ("FD42:0:0::006A", "fd42::6a"),
        *((each, None) for each in ("", "10.42.66", "0xa.42.0.66", "170524738", "fe80::1%eth0")),
    ],
)
def test_an_address_has_one_spelling(text, address):
    assert canonical(text) == address


@pytest.mark.parametrize("annotations", [None, WAIVED])
@pytest.mark.parametrize(
    ("address", "port", "reason"),
    [
        ("10.42.0.66", 8080, ISOLATED),
        ("::ffff:10.42.0.66", 8080, ISOLATED),
        ("10.042.0.066", 8080, ISOLATED),
        ("FD42:0::6A", 8080, ISOLATED),
        (NODE, 9066, ISOLATED),
        (NODE, 9067, ISOLATED),
        ("10.43.0.66", 443, NOT_CARRIED),
        ("::ffff:10.43.0.66", 443, NOT_CARRIED),
        ("fd43:0::66", 443, NOT_CARRIED),
        ("203.0.113.66", 443, NOT_CARRIED),
        (NODE, 443, NOT_CARRIED),
        (NODE, 30066, NOT_CARRIED),
        (GATEWAY, 20000, NOT_CARRIED),
        *(
            (each, 8080, NOT_CARRIED)
            for each in ("127.0.0.2", "::1", "::ffff:127.0.0.1", "0.0.0.0")
        ),
        *((each, 8080, NOT_CARRIED) for each in ("::", "169.254.7.7", "fe80::1", "224.0.0.1")),
        ("10.42.0.99", 8080, "EndpointHasNoPod"),
        ("10.42.0.1", 30066, "EndpointHasNoPod"),
    ],
)
def test_no_address_leads_to_a_pod_that_another_namespace_isolates(
    address, port, reason, annotations
):
    cluster, target = by_hand(address, port, annotations=annotations)
    assert cluster.reaches(target) == reason
    # A policy is judged for each client, so its pod stays an endpoint.
    assert len(cluster.exported[0].endpoints) == (reason == ISOLATED)
    warning, *_ = cluster.problems or cluster.reported
    assert warning[:2] == (("shop", "web"), reason) and "deny" not in warning.message


@pytest.mark.parametrize("labels", [None, CONTROLLER])
@pytest.mark.parametrize(
    "reference",
    [
        {"kind": "Pod"},
        {"kind": "Pod", "name": "near", "uid": "uid-near"},
        {"kind": "Pod", "name": "guarded", "namespace": "shop"},
        {"kind": "Node", "name": "real"},
    ],
)
def test_what_a_slice_says_of_itself_does_not_count(reference, labels):
    cluster, target = by_hand("10.42.0.66", 8080, {"targetRef": reference}, labels, WAIVED)
    assert cluster.reaches(target) == ISOLATED


@pytest.mark.parametrize(
    ("address", "port", "dialled"),
    [
        ("10.42.0.70", 8080, "10.42.0.70"),
        ("::ffff:10.042.0.70", 8080, "10.42.0.70"),
        (NODE, 9070, NODE),
        (NODE, 6443, NODE),
        ("203.0.113.66", 5432, "203.0.113.66"),
        ("203.0.113.5", 9066, "203.0.113.5"),
        ("203.0.113.5", 30066, "203.0.113.5"),
        pytest.param("10.43.0.80", 80, "10.43.0.80", id="a member behind another peering"),
    ],
)
def test_other_hand_made_endpoints_are_carried(address, port, dialled):
    cluster, target = by_hand(address, port)
    assert cluster.reaches(target) == [dialled]
    assert len(cluster.exported[0].endpoints) == 1 and cluster.problems == []


def test_an_address_is_judged_anew_when_it_passes_to_another_pod():
    cluster, target = by_hand("10.42.0.70")
    heir = moved(pod("heir", "10.42.0.70"), "vault")
    cluster.addresses.set_pod(key_of(heir), heir)
    assert cluster.reaches(target) == ISOLATED
    cluster.addresses.set_pod(("park", "open"), None)
    assert cluster.reaches(target) == ISOLATED
    cluster.addresses.set_pod(key_of(heir), None)
    assert cluster.reaches(target) == "EndpointHasNoPod"


def test_an_open_address_takes_no_isolated_one_along():
    entries = listed("near", "10.42.0.7"), listed("near", "fd42::6a")
    cluster = Consumer([service()], [endpoint_slice(*entries)], PODS, [DENY])
    assert cluster.reaches(Target("shop", "web", "any", 8080, "TCP")) == ["10.42.0.7"]


def test_a_pod_that_has_just_gone_causes_no_event():
    cluster = Consumer([service()], [endpoint_slice(listed("gone", "10.42.0.99"))])
    assert cluster.reaches(Target("shop", "web", "any", 8080, "TCP")) == "EndpointHasNoPod"
    assert cluster.problems == cluster.reported == []


def test_the_annotation_counts_for_the_services_own_pods():
    slices = [endpoint_slice(listed("", "10.42.0.7"))]
    policies = [policy("Ingress"), policy("Egress", name="quiet")]
    cluster = Consumer([service(annotations=WAIVED)], slices, PODS, policies)
    assert cluster.reaches(Target("shop", "web", "any", 8080, "TCP")) == ["10.42.0.7"]
    assert cluster.access.admit("10.42.0.7", FAR)


@pytest.mark.parametrize(
    ("namespace", "name", "result"), [("park", "web", ISOLATED), ("default", "kubernetes", [NODE])]
)
def test_only_the_apis_annotation_lifts_another_namespaces_egress_policy(namespace, name, result):
    made = endpoint_slice(listed("", NODE), labels={"kubernetes.io/service-name": name})
    services, slices = [moved(service(name, WAIVED), namespace)], [moved(made, namespace)]
    cluster = Consumer(services, slices, PODS, [policy("Egress")], expose=("park",))
    assert cluster.reaches(Target(namespace, name, "any", 8080, "TCP")) == result


@pytest.mark.parametrize("client", ["", "gateway", "vault/guarded", "nowhere/far"])
def test_only_an_offloaded_namespace_has_clients_in_the_provider(client):
    cluster, target = by_hand("10.42.0.70")
    assert cluster.reaches(target, client) == "UnknownClient"


FAR = f"shop/web/{endpoint_name('uid-far')}/8080/TCP"


@pytest.mark.parametrize(
    ("policies", "annotations", "source", "target"),
    [
        ([policy("Ingress")], None, "10.42.0.70", FAR),
        ([policy("Ingress")], None, NODE, "shop/web/forgotten/8080/TCP"),
        ([moved(policy("Egress"), "vault")], None, "fd42::6a", FAR),
        ([moved(policy("Egress"), "vault")], WAIVED, "10.42.0.66", FAR),
    ],
)
def test_a_policy_on_either_end_keeps_a_client_from_an_offloaded_pod(
    policies, annotations, source, target
):
    cluster = Consumer([service(annotations=annotations)], (), PODS, policies)
    with pytest.raises(Refused, match=ISOLATED):
        cluster.access.admit(source, target)


def test_a_client_is_named_by_its_namespace_and_the_provider_learns_no_new_name():
    access = Consumer([service()], (), PODS).access
    sources = "10.42.0.7", "10.42.0.66", "10.42.0.67", NODE
    names = [access.admit(source, FAR) for source in sources]
    hidden = endpoint_name("vault")
    assert [each.split("/")[0] for each in names] == ["shop", hidden, hidden, ""]
    assert len(set(names)) == len(sources) and "guarded" not in names[1]


def after_a_brief_job(policies, ago=0):
    """The gateway, once a local Job's first status with an address says that it has finished."""
    labelled = {"labels": {"role": "job"}}
    ended = pod("job", "10.42.0.30", False, "Succeeded", metadata=labelled)
    cluster = Consumer([service()], (), [*PODS, ended], policies)
    starting = ended | {"finished": False, "endedAt": 0}
    cluster.addresses.set_pod(key_of(ended), starting)
    assert cluster.access.admit("10.42.0.30", FAR) is None
    cluster.addresses.set_pod(key_of(ended), ended | {"endedAt": time.time() - ago})
    return cluster.access


def test_a_local_pod_that_ends_at_once_is_still_held_to_its_egress_policy():
    to_queue = {"to": [{"podSelector": {"matchLabels": {"app": "queue"}}}]}
    access = after_a_brief_job([policy("Egress", {"matchLabels": {"role": "job"}}, [to_queue])])
    with pytest.raises(Refused, match=ISOLATED):
        access.admit("10.42.0.30", FAR)


def test_a_local_pod_that_ends_at_once_is_still_admitted_by_its_labels():
    from_jobs = policy(
        "Ingress", rules=[{"from": [{"podSelector": {"matchLabels": {"role": "job"}}}]}]
    )
    assert after_a_brief_job([from_jobs]).admit("10.42.0.30", FAR).startswith("shop/")
    with pytest.raises(Refused, match=ISOLATED):
        after_a_brief_job([from_jobs], ago=60).admit("10.42.0.30", FAR)


@pytest.mark.parametrize(
    ("excepted", "result"), [("169.254.169.254/32", ["10.42.0.7"]), ("10.9.0.0/16", ISOLATED)]
)
def test_a_block_names_offloaded_pods_only_if_it_has_any_address_of_a_pod(excepted, result):
    rule = {"from": [{"ipBlock": {"cidr": "0.0.0.0/0", "except": [excepted]}}]}
    slices = [endpoint_slice(listed("near", "10.42.0.7"))]
    cluster = Consumer([service()], slices, PODS, [policy("Ingress", rules=[rule])])
    assert cluster.reaches(Target("shop", "web", "any", 8080, "TCP")) == result
