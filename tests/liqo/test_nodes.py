import pytest
from cryptography import x509

from vk.identity.certificate import new_request
from vk.liqo.nodes import Kubelet, kubelet_of
from vk.node.objects import new_node


def node(*addresses, port=10250, annotations=None, spec=None, **info):
    listed = addresses or [("InternalIP", "10.42.1.14")]
    return {
        "metadata": {"name": "peer", "annotations": annotations},
        "spec": spec or {},
        "status": {
            "addresses": [{"type": kind, "address": address} for kind, address in listed],
            "daemonEndpoints": {"kubeletEndpoint": {"Port": port}},
            "nodeInfo": info,
        },
    }


def test_virtual_node_may_give_the_clusters_own_version():
    given = node(kubeletVersion="v1.34.3+k3s1", bootID="", containerRuntimeVersion="")
    assert kubelet_of(given) == Kubelet("10.42.1.14", 10250)


def test_internal_address_comes_first():
    given = node(("Hostname", "peer"), ("ExternalIP", "192.0.2.7"), ("InternalIP", "fd42::0:7"))
    assert str(kubelet_of(given)) == "[fd42::7]:10250"


@pytest.mark.parametrize(
    "sign",
    [
        {"annotations": {"k3s.io/node-args": "[]"}},
        {"annotations": {"rke2.io/node-args": "[]"}},
        {"annotations": {"volumes.kubernetes.io/controller-managed-attach-detach": "true"}},
        {"spec": {"providerID": "k3s://peer"}},
        {"bootID": "7c1f"},
        {"machineID": "7c1f"},
        {"systemUUID": "7c1f"},
        {"containerRuntimeVersion": "containerd://2.0.5-k3s1"},
    ],
    ids=str,
)
def test_one_sign_of_a_real_agent_is_enough_to_refuse(sign):
    assert "may be a real agent's node" in kubelet_of(node(**sign))


def test_vks_own_node_is_refused():
    assert "vk's own" in kubelet_of(node() | new_node("peer"))


@pytest.mark.parametrize(
    "given", [node(port=0), node(("Hostname", "peer")), node() | {"status": {}}]
)
def test_node_that_has_not_said_where_it_is_waits(given):
    assert "no IP address and kubelet port yet" in kubelet_of(given)


@pytest.mark.parametrize("ip", ["127.0.0.1", "::1", "::ffff:127.0.0.1", "0.0.0.0", "fe80::7"])
def test_address_on_the_hooks_own_host_or_link_is_refused(ip):
    assert "own host or link" in kubelet_of(node(("InternalIP", ip)))


@pytest.mark.filterwarnings("ignore:Attribute's length")
@pytest.mark.parametrize("length", [52, 53, 116, 253])
def test_any_node_name_fits_in_a_certificate_request(length):
    request = x509.load_pem_x509_csr(new_request("n" * length)[1])
    assert request.is_signature_valid
    assert request.subject.rfc4514_string() == f"CN=system:node:{'n' * length},O=system:nodes"
