"""A peering that `vk peer` installs."""

import base64
import gzip
import json
from contextlib import contextmanager

import pytest
import yaml

from tests.e2e.peering import fronts, support
from tests.e2e.peering.promises import check_rolling_upgrade
from tests.e2e.peering.support import Installed, Reused, acting_as, names, refusal, secret_data
from tests.lab import ApiError, holds, manifests, unique, wait_for
from tests.lab.manifests import resource
from vk.identity import certificate, csr

pytestmark = pytest.mark.timeout(900)  # The first may have to build the image.
NOTE = {"note": "on call \N{ROCKET}"}


def untidy_kubeconfigs(lab, folder, addresses):
    """Both with loopback addresses. One is from Windows, and the other signs in by a plugin."""
    cluster, user = support.context_of(lab, "consumer")
    (folder / "ca.crt").write_bytes(base64.b64decode(cluster["certificate-authority-data"]))
    config = support.kubeconfig({"server": addresses[0], "certificate-authority": "ca.crt"}, user)
    (folder / "k3s.yaml").write_text(yaml.safe_dump(config), "utf-8-sig", newline="\r\n")

    cluster, user = support.context_of(lab, "provider")
    version = "client.authentication.k8s.io/v1"
    status = {
        "clientCertificateData": base64.b64decode(user["client-certificate-data"]).decode(),
        "clientKeyData": base64.b64decode(user["client-key-data"]).decode(),
    }
    answer = {"apiVersion": version, "kind": "ExecCredential", "status": status}
    (folder / "sign-in").write_text(f"#!/bin/sh\ncat <<'END'\n{json.dumps(answer)}\nEND\n")
    (folder / "sign-in").chmod(0o700)
    plugin = {"apiVersion": version, "command": "./sign-in", "interactiveMode": "Never"}
    config = support.kubeconfig(cluster | {"server": addresses[1]}, {"exec": plugin})
    (folder / "provider.json").write_text(json.dumps(config, indent="\t"))
    return ["--kubeconfig", folder / "k3s.yaml", "--remote-kubeconfig", folder / "provider.json"]


@contextmanager
def installed(lab, folder):
    """With the pod `hello`, and with kube-public mapped to a namespace that vk did not make."""
    servers = lab.consumer.servers[0], lab.provider.servers[0]
    theirs = lab.provider.create_namespace(unique("theirs"))
    flags = "--node-label=example.com/gpu=a100", f"--offload=kube-public={theirs}"
    with (
        Installed(lab, *flags, podAnnotations=NOTE) as edge,
        fronts.loopback(lab, servers[0].ip) as consumer,
        fronts.loopback(lab, servers[1].ip) as provider,
    ):
        tidy, edge.theirs = edge.clusters, theirs
        edge.clusters = untidy_kubeconfigs(lab, folder, [consumer, provider])
        edge.peer()
        edge.clusters = tidy
        edge.run_pod("hello", "echo hello")
        yield edge
    lab.provider.delete("namespace", theirs)


@pytest.fixture(scope="module")
def reused(lab, tmp_path_factory):
    with Reused(lambda: installed(lab, tmp_path_factory.mktemp("kubeconfigs"))) as reused:
        yield reused


@pytest.fixture
def edge(reused):
    return reused.get()


@pytest.fixture
def node(edge):
    """The consumer, with the node's keys."""
    return acting_as(edge.consumer, pem=edge.keys()["client.pem"])


@pytest.fixture
def account(edge):
    """The consumer, with the token of vk's pods."""
    return acting_as(edge.consumer, token=edge.consumer.token(f"vk-{edge.name}", edge.home))


def stored_token(edge):
    stored = secret_data(edge.consumer, f"vk-{edge.name}-provider", edge.home)["kubeconfig"]
    return json.loads(stored)["users"][0]["user"]["token"]


@pytest.fixture
def guest(edge):
    """The provider, with the credentials that vk's pods have."""
    return acting_as(edge.provider, token=stored_token(edge))


def assert_forbidden(call, *arguments):
    with pytest.raises(ApiError) as error:
        call(*arguments)
    assert error.value.status == 403, error.value


def test_logs_and_exec_work_once_peer_returns(edge):
    edge.check_streams("hello")


def test_labels_reach_the_node_and_any_text_reaches_vks_pods(edge):
    assert edge.consumer.get("node", edge.name)["metadata"]["labels"]["example.com/gpu"] == "a100"
    assert NOTE.items() <= edge.replicas()[0]["metadata"]["annotations"].items()


def test_pods_get_addresses_that_they_can_reach_in_place_of_loopback(edge):
    stored = secret_data(edge.consumer, f"vk-{edge.name}-provider", edge.home)["kubeconfig"]
    assert json.loads(stored)["clusters"][0]["cluster"]["server"] == edge.provider.servers[0].url
    host = edge.kubectl("exec", "hello", "--", "sh", "-c", "echo $KUBERNETES_SERVICE_HOST")
    assert host.strip() in [server.ip for server in edge.consumer.servers]


def test_two_replicas_run_restricted_as_nobody_on_a_read_only_root(edge):
    labels = edge.consumer.get("namespace", edge.home)["metadata"]["labels"]
    assert labels["pod-security.kubernetes.io/enforce"] == "restricted"
    first, _ = names(edge.replicas())
    script = "id -u; echo $MALLOC_MMAP_THRESHOLD_; touch /tmp/file 2>&1; true"
    output = edge.consumer.kubectl("-n", edge.home, "exec", first, "--", "sh", "-c", script)
    assert output.split()[:2] == ["65532", "4194304"]
    assert "Read-only file system" in output


def test_no_admins_key_is_stored_and_no_release_holds_a_key(edge):
    stored, releases = b"", b""
    for cluster in (edge.consumer, edge.provider):
        for secret in cluster.list("secret", edge.homes[cluster.context]):
            data = secret_data(cluster, secret["metadata"]["name"], edge.homes[cluster.context])
            stored += b"".join(data.values())
            if "release" in data:
                releases += gzip.decompress(base64.b64decode(data["release"]))
    for context in ("consumer", "provider"):
        key = support.context_of(edge.lab, context)[1]["client-key-data"].encode()
        for form in (key, base64.b64decode(key).splitlines()[1]):
            assert form not in stored + releases
    token = stored_token(edge).encode()
    assert b"kind: Deployment" in releases
    assert token not in releases
    assert b"PRIVATE KEY" not in releases


def signing_request(name, signer, usage):
    request = base64.b64encode(
        certificate.new_request(name, [name] * (signer == csr.SERVING_SIGNER))[1]
    )
    spec = {
        "request": request.decode(),
        "signerName": signer,
        "usages": ["digital signature", usage],
    }
    return resource("certificates.k8s.io/v1", "CertificateSigningRequest", unique("csr"), spec=spec)


def approve(api, request):
    request["status"] = {"conditions": [{"type": "Approved", "status": "True"}]}
    api.request("PUT", api.path("csr", request["metadata"]["name"]) + "/approval", request)


def test_vks_pods_cannot_get_another_nodes_client_identity(edge, node, account):
    consumer, other = edge.consumer, edge.consumer.node.name
    wanted = signing_request(other, csr.CLIENT_SIGNER, "client auth")
    assert_forbidden(account.create, wanted)
    try:
        request = node.create(wanted)
    except ApiError as error:  # Newer servers refuse a node even the asking.
        assert error.status == 403
        # Not the admin's, which the cluster would approve by itself.
        role = ("--clusterrole=system:node-bootstrapper", "--user=newcomer")
        consumer.kubectl("create", "clusterrolebinding", edge.namespace, *role)
        create = ("create", "--as=newcomer", "--validate=false", "--filename=-", "--output=json")
        request = json.loads(wait_for(lambda: consumer.kubectl(*create, input=json.dumps(wanted))))
        consumer.delete("clusterrolebinding", edge.namespace)
    assert_forbidden(approve, node, request)
    holds(
        lambda: not consumer.get("csr", wanted["metadata"]["name"])["status"].get("certificate"), 1
    )

    # The one signer that it may approve for issues no client certificates.
    request = consumer.create(signing_request(other, csr.SERVING_SIGNER, "client auth"))
    approve(node, request)

    def outcome():
        status = consumer.get("csr", request["metadata"]["name"])["status"]
        return status.get("certificate") or status["conditions"][1]["type"]

    assert wait_for(outcome) == "Failed"


def test_vks_pods_read_only_the_secrets_that_the_nodes_pods_use(edge, node, account):
    for name in ("used", "unused"):
        edge.consumer.apply(resource("v1", "Secret", name, edge.namespace, stringData={"a": "b"}))
    edge.run_pod("user", container={"envFrom": [{"secretRef": {"name": "used"}}]})
    assert node.get("secret", "used", edge.namespace)["data"]
    edge.consumer.delete("pod", "user", edge.namespace)

    for api in (node, account):
        assert_forbidden(api.get, "secret", "unused", edge.namespace)
        assert_forbidden(api.get, "secret", f"sh.helm.release.v1.{edge.name}.v1", edge.home)
        for namespace in (edge.namespace, edge.home, None):
            assert_forbidden(api.list, "secret", namespace)
        # Nor by making a pod that uses it.
        thief = manifests.pod("thief", namespace=edge.namespace, nodeName=edge.name)
        thief["spec"]["volumes"] = [{"name": "it", "secret": {"secretName": "unused"}}]
        assert_forbidden(api.create, thief)


def test_vks_pods_cannot_touch_a_provider_namespace_that_is_not_theirs(edge, guest):
    assert "hello" in names(guest.list("pod", edge.remote_namespace))
    assert_forbidden(guest.list, "pod")
    for namespace in ("default", "kube-system", edge.homes["provider"]):
        assert_forbidden(guest.create, manifests.pod("intruder", namespace=namespace))
        assert_forbidden(guest.list, "secret", namespace)
        assert_forbidden(guest.list, "configmap", namespace)
        assert_forbidden(guest.delete, "pod", "any", namespace)
        for stream in ("log", "exec", "attach", "portforward"):
            assert_forbidden(
                guest.request, "GET", f"{guest.path('pod', 'any', namespace)}/{stream}"
            )
    # Nor can they loosen their own, or leave it through the host.
    unlabelled = {"metadata": {"labels": {"pod-security.kubernetes.io/enforce": None}}}
    assert_forbidden(guest.patch, "namespace", edge.remote_namespace, unlabelled)
    assert_forbidden(
        guest.create, manifests.pod("out", namespace=edge.remote_namespace, hostPID=True)
    )


def test_peering_again_restores_the_grants_names_a_cordon_and_restarts_nothing(edge):
    consumer = edge.consumer
    before = names(edge.replicas()), edge.keys()["client.pem"], support.granted(consumer, edge.name)
    support.make_as_released(consumer, edge.name)
    marks = {"annotations": {"vk/unpeering": "true"}}
    consumer.patch("node", edge.name, {"metadata": marks, "spec": {"unschedulable": True}})
    try:
        said = edge.peer().stdout
    finally:
        consumer.patch("node", edge.name, {"spec": {"unschedulable": False}})
    assert f"kubectl uncordon {edge.name}" in said and "is Ready" not in said
    assert "vk/unpeering" not in consumer.get("node", edge.name)["metadata"]["annotations"]
    after = names(edge.replicas()), edge.keys()["client.pem"], support.granted(consumer, edge.name)
    assert after == before


def test_a_namespace_with_offloaded_pods_cannot_be_taken_away(edge, namespace):
    message = refusal(edge.peer(offload=[namespace], check=False))
    assert f"the namespace {edge.namespace} has offloaded pods: hello" in message
    assert not edge.provider.find("namespace", f"{namespace}-{edge.name}")


def test_a_rolling_upgrade_fails_no_logs_request_and_keeps_the_node_ready(edge):
    keys = edge.keys()["client.pem"]
    edge.flags += ["--cpu=7", "--certificate-lifetime=86400"]
    check_rolling_upgrade(edge, "hello", edge.peer)
    assert edge.keys()["client.pem"] == keys
    assert edge.consumer.get("node", edge.name)["status"]["allocatable"]["cpu"] == "7"


def test_unpeer_names_the_pods_and_changes_nothing(edge):
    assert f"{edge.namespace}/hello" in refusal(edge.unpeer(check=False))
    assert not edge.consumer.get("node", edge.name)["spec"].get("unschedulable")
    edge.check_streams("hello")


def test_unpeer_removes_all_that_the_peering_made_and_nothing_else(edge, reused, request):
    request.addfinalizer(reused.close)
    provider, theirs, with_volume = edge.provider, edge.theirs, edge.remote_namespace
    edge.run_pod(edge.name, namespace="kube-public")
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
    provider.apply(resource("v1", "PersistentVolumeClaim", "data", with_volume, spec=claim))
    provider.apply(resource("v1", "ConfigMap", "settings", theirs))

    output = edge.unpeer("--drain").stdout

    assert f"{with_volume} stays: it holds PersistentVolumeClaim data" in output
    assert edge.traces() == [f"provider namespace {with_volume}"]
    assert provider.get("persistentvolumeclaim", "data", with_volume)
    assert names(provider.list("configmap", theirs)) == {"kube-root-ca.crt", "settings"}
    assert provider.list("pod", theirs) == edge.consumer.list("pod", edge.namespace) == []
    assert "there is no peering" in refusal(edge.unpeer(check=False))
    provider.delete("namespace", with_volume)
