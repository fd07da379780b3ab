"""The DNS settings of a copy under --network."""

import subprocess

import msgspec
import pytest

from vk.peering.report import DnsSettings
from vk.reflect.environment import point_at, with_api_variables
from vk.reflect.names import add_api_to_hosts, use_gateway

GATEWAY = "10.43.0.99"
SETTINGS = DnsSettings("corp.example", "cluster.local", "10.43.0.10")
WITH_IMAGE = msgspec.structs.replace(SETTINGS, init_image="vk:1", architecture="amd64")
ARCH = "kubernetes.io/arch"
HOOKED = {"name": "hooked", "lifecycle": {"postStart": {}}}


def copied(namespace="shop-edge", settings=SETTINGS, **spec):
    spec = {"containers": [{"name": "main"}], **spec}
    pod = {"metadata": {"namespace": "shop"}, "spec": spec}
    copy = {"metadata": {"namespace": namespace, "annotations": {}}, "spec": dict(spec)}
    use_gateway(pod, copy, GATEWAY, settings)
    return copy["spec"], copy["metadata"]["annotations"]


def test_a_pod_gets_the_consumers_search_path_with_its_own_settings_merged_in():
    own = {
        "nameservers": ["192.0.2.1", "192.0.2.2", "192.0.2.3"],
        "searches": ["lab.example", "corp.example"],
        "options": [{"name": "ndots", "value": "2"}, {"name": "edns0"}],
    }
    spec, annotations = copied(dnsConfig=own)
    assert (spec["dnsPolicy"], annotations) == ("None", {"vk/dns": GATEWAY})
    assert spec["dnsConfig"] == {
        "nameservers": [GATEWAY, "192.0.2.1", "192.0.2.2"],
        "searches": ["shop.svc.corp.example", "svc.corp.example", "corp.example", "lab.example"],
        "options": own["options"],
    }


@pytest.mark.parametrize("policy", ["Default", "None"])
def test_other_policies_are_left_alone(policy):
    own = {"nameservers": ["192.0.2.1"]}
    spec, annotations = copied(dnsPolicy=policy, dnsConfig=own)
    assert (spec["dnsPolicy"], spec["dnsConfig"], annotations) == (policy, own, {})


def test_the_consumers_own_nameserver_is_replaced_by_the_gateway():
    spec, annotations = copied(dnsPolicy="None", dnsConfig={"nameservers": ["10.43.0.10"]})
    assert (spec["dnsConfig"], annotations) == ({"nameservers": [GATEWAY]}, {"vk/dns": GATEWAY})


def test_with_no_image_a_pod_with_a_subdomain_gets_hosts_without_the_providers_name():
    own = {"name": "own", "volumeMounts": [{"name": "theirs", "mountPath": "/etc/hosts"}]}
    spec, annotations = copied(
        subdomain="db",
        setHostnameAsFQDN=True,
        hostAliases=[{"ip": "192.0.2.1", "hostnames": ["a", "b"]}],
        containers=[{"name": "main"}, own],
    )
    mounted = [[mount["name"] for mount in each["volumeMounts"]] for each in spec["containers"]]
    assert mounted == [["vk-hosts"], ["theirs"]]
    assert annotations["vk/hosts"].endswith("\n192.0.2.1\ta\tb\n")
    assert "setHostnameAsFQDN" not in spec


def test_a_pod_with_a_subdomain_gets_the_kubelets_hosts_with_its_name_in_the_consumer():
    spec, _ = copied(settings=WITH_IMAGE, subdomain="db", initContainers=[{"name": "own"}])
    first, own = spec["initContainers"]
    assert spec["volumes"] == [{"name": "vk-hosts", "emptyDir": {}}]
    assert [each["mountPath"] for each in own["volumeMounts"]] == ["/etc/hosts"]
    hosts = "127.0.0.1\tlocalhost\n10.42.0.7\tdb-0.db.{}\tdb-0\n"
    given = hosts.format("shop-edge.svc.cluster.local")
    written = subprocess.check_output(["sed", first["command"][-1]], input=given, text=True)
    assert written == hosts.format("shop.svc.corp.example")


@pytest.mark.parametrize(
    ("spec", "added"),
    [
        ({}, False),
        ({"containers": [HOOKED]}, True),
        ({"containers": [{"name": "a"}, {"name": "b"}]}, True),
        ({"containers": [HOOKED], "initContainers": [{"name": "own"}]}, False),
        ({"initContainers": [HOOKED | {"restartPolicy": "Always"}]}, True),
        ({"containers": [HOOKED], "dnsPolicy": "Default"}, False),
        ({"containers": [HOOKED], "os": {"name": "windows"}}, False),
        ({"containers": [HOOKED], "nodeSelector": {ARCH: "amd64"}}, True),
        ({"containers": [HOOKED], "nodeSelector": {ARCH: "arm64"}}, False),
        ({"containers": [HOOKED], "tolerations": [{"key": ARCH, "operator": "Exists"}]}, False),
        ({"containers": [HOOKED, {"name": "vk-network"}]}, False),
    ],
)
def test_only_a_pod_whose_address_would_come_late_gets_an_init_container(spec, added):
    before = spec.get("initContainers", [])
    after = copied(settings=WITH_IMAGE, **spec)[0].get("initContainers", [])
    assert after[added:] == before and len(after) == len(before) + added
    assert copied(**spec)[0].get("initContainers", []) == before


def test_the_init_container_takes_no_device_and_can_run_as_the_pods_user():
    limits = {"cpu": "1", "memory": "1Gi"}
    main = HOOKED | {"resources": {"limits": limits | {"nvidia.com/gpu": "1"}}}
    spec, _ = copied(settings=WITH_IMAGE, containers=[main], securityContext={"runAsUser": 0})
    (first,) = spec["initContainers"]
    assert first["resources"] == {"limits": limits}
    assert first["securityContext"]["runAsNonRoot"] is False


def test_the_kubelets_own_hosts_file_stays_when_both_names_agree():
    same = DnsSettings("cluster.local", "cluster.local", "")
    spec, _ = copied("shop", same, subdomain="db", setHostnameAsFQDN=True)
    assert spec["setHostnameAsFQDN"] and "volumes" not in spec


def test_only_vks_own_variables_are_pointed_at_the_gateway():
    own = [{"name": "KUBERNETES_SERVICE_PORT", "value": "1"}]
    copy = {"containers": [{"name": "main", "env": with_api_variables(own, "192.0.2.1", 6443)}]}
    point_at({"containers": [{"name": "main", "env": own}]}, copy, "api", 443)
    values = {each["name"]: each["value"] for each in copy["containers"][0]["env"]}
    assert (values["KUBERNETES_PORT"], values["KUBERNETES_SERVICE_PORT"]) == ("tcp://api:443", "1")


def test_the_apis_name_goes_in_either_kind_of_hosts_file_after_the_pods_own_aliases():
    own = {"ip": "192.0.2.1", "hostnames": ["mine"]}
    spec, annotations = copied(subdomain="peers", hostAliases=[own])
    add_api_to_hosts({"metadata": {"annotations": annotations}, "spec": spec}, "10.43.7.7")
    assert spec["hostAliases"] == [
        own,
        {"ip": "10.43.7.7", "hostnames": ["kubernetes.default.svc"]},
    ]
    assert annotations["vk/hosts"].endswith("192.0.2.1\tmine\n10.43.7.7\tkubernetes.default.svc\n")
