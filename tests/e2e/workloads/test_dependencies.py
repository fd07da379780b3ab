"""ConfigMaps, Secrets, the downward API, tokens and Services follow a pod."""

import base64
import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from tests.e2e.workloads.support import ACCOUNT, config_map, mounted, secret, uid
from tests.lab import wait_for
from tests.lab.manifests import resource

FIELDS = ("metadata.name", "metadata.namespace", "metadata.uid")
SERVE = "mkdir /www; hostname > /www/index.html; httpd -p 8080 -h /www"


def field(path):
    return {"fieldRef": {"fieldPath": path}}


def service(name, app, **spec):
    ports = [{"port": 80, "targetPort": 8080}]
    return resource("v1", "Service", name, spec={"selector": {"app": app}, "ports": ports, **spec})


def start_configured(side):
    for name in ("volume", "projected", "key", "all"):
        side.apply(config_map(name, **{f"C_{name}": name}), secret(name, **{f"S_{name}": name}))
    pull = secret("pull", **{".dockerconfigjson": "{}"})
    side.apply(pull | {"type": "kubernetes.io/dockerconfigjson"}, secret("unused", key="x"))
    keywords = mounted(
        c={"configMap": {"name": "volume"}},
        s={"secret": {"secretName": "volume"}},
        o={"secret": {"secretName": "later", "optional": True}},
        p={"projected": {"sources": [{k: {"name": "projected"}} for k in ("configMap", "secret")]}},
    )
    keywords["container"] |= {
        "envFrom": [{kind: {"name": "all"}} for kind in ("configMapRef", "secretRef")],
        "env": [
            {"name": key, "valueFrom": {kind: {"name": "key", "key": key}}}
            for kind, key in (("configMapKeyRef", "C_key"), ("secretKeyRef", "S_key"))
        ],
    }
    side.start("configured", imagePullSecrets=[{"name": "pull"}, {"name": "absent"}], **keywords)


def start_curious(side):
    side.apply(resource("v1", "ServiceAccount", "robot"))
    files = [{"path": path, **field(path)} for path in (*FIELDS, "metadata.labels")]
    token = {"path": "token", "audience": "vault", "expirationSeconds": 600}
    keywords = mounted(
        d={"downwardAPI": {"items": files}},
        t={"projected": {"sources": [{"serviceAccountToken": token}]}},
    )
    paths = (*FIELDS, "spec.nodeName", "spec.serviceAccountName", "metadata.labels['a']")
    variables = [{"name": f"F{n}", "valueFrom": field(path)} for n, path in enumerate(paths)]
    keywords["container"]["env"] = variables
    labels = {"labels": {"a": "1", "b": "2"}}
    side.start("curious", serviceAccountName="robot", metadata=labels, **keywords)


def start_narrow(side):
    side.apply(config_map("api", KUBERNETES_SERVICE_HOST="api.example"))
    token = {"defaultMode": 0o400, "sources": [{"serviceAccountToken": {"path": "token"}}]}
    notes = {"items": [{"path": "notes", **field("metadata.annotations")}]}
    keywords = mounted(t={"projected": token}, d={"downwardAPI": notes})
    keywords["container"]["envFrom"] = [{"configMapRef": {"name": "api"}}]
    metadata = {"annotations": {"odd": "\a\x1b\u00a0é", "big": "x" * 200_000}}
    side.start("narrow", securityContext={"runAsUser": 1000}, metadata=metadata, **keywords)


@pytest.fixture(scope="module", autouse=True)
def _all_at_once(real, virtual):
    for side in (real, virtual):
        start_configured(side)
        start_curious(side)
        side.apply(service("db", "db", clusterIP="None"), service("front", "db", type="NodePort"))
        side.apply(service("idle", "nothing"), service("appliance", None, selector=None))
        alias = {
            "type": "ExternalName",
            "externalName": f"db-0.db.{side.namespace}.svc.cluster.local",
        }
        side.apply(resource("v1", "Service", "nickname", spec=alias))
        start_narrow(side)
        side.control("StatefulSet", "db", SERVE, serviceName="db", replicas=2)


def review(cluster, token, *audiences):
    spec = {"token": token, "audiences": audiences}
    body = {"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": spec}
    return cluster.request("POST", "/apis/authentication.k8s.io/v1/tokenreviews", body)["status"]


def test_every_way_to_name_config_works(side):
    side.ready("configured")
    seen = side.shell("configured", "cat /c/* /s/* /p/*; echo $C_key $S_key $C_all $S_all; ls /o")
    assert seen == "volumevolumeprojectedprojectedkey key all all\n"


def test_only_what_pods_use_is_copied(virtual, remote):
    virtual.ready("configured")
    assert remote.get("pull", "secret")["type"] == "kubernetes.io/dockerconfigjson"
    assert not remote.find("unused", "secret")


def test_downward_api_speaks_of_the_consumer(side):
    here = side.ready("curious")
    own = f"curious {side.namespace} {uid(here)}"
    node = here["spec"]["nodeName"]
    assert side.shell("curious", "echo $F0 $F1 $F2 $F3 $F4 $F5") == f"{own} {node} robot 1\n"
    files = " ".join(f"$(cat /d/{path})" for path in FIELDS)
    assert side.shell("curious", f"echo {files}") == f"{own}\n"
    assert side.shell("curious", "cat /d/metadata.labels") == 'a="1"\nb="2"'
    assert side.shell("curious", f"cat {ACCOUNT}/namespace") == side.namespace


def test_tokens_are_the_consumers_and_bound_to_the_pod(side, consumer, provider):
    here = side.ready("curious")
    default, vault = (side.shell("curious", f"cat {at}/token") for at in (ACCOUNT, "/t"))
    user = review(consumer, default)["user"]
    assert user["username"] == f"system:serviceaccount:{side.namespace}:robot"
    assert user["extra"]["authentication.kubernetes.io/pod-uid"] == [uid(here)]
    assert review(consumer, vault, "vault")["audiences"] == ["vault"]
    assert not review(consumer, vault).get("authenticated")
    assert not review(provider, default).get("authenticated")


def test_in_cluster_client_is_pointed_at_the_consumer(virtual, consumer):
    virtual.ready("curious")
    address = virtual.shell("curious", "echo -n $KUBERNETES_SERVICE_HOST:$KUBERNETES_SERVICE_PORT")
    assert address == urlsplit(consumer.servers[0].url).netloc
    virtual.shell("curious", "nc $KUBERNETES_SERVICE_HOST $KUBERNETES_SERVICE_PORT < /dev/null")
    authority = virtual.get("kube-root-ca.crt", "configmap")["data"]["ca.crt"]
    assert virtual.shell("curious", f"cat {ACCOUNT}/ca.crt") == authority


def test_token_is_renewed_when_due_and_replaced_when_lost(virtual, remote):
    name = f"vk.token.{uid(virtual.ready('curious'))}"
    before = remote.get(name, "secret")
    claims = [
        json.loads(base64.urlsafe_b64decode(base64.b64decode(token).split(b".")[1] + b"=="))
        for token in before["data"].values()
    ]
    due = int(before["metadata"]["annotations"]["vk/renew-at"])
    assert 200 < min(claim["exp"] for claim in claims) - due < 400
    # A token names the second in which it was issued, and may hold nothing else that is new.
    overdue = {"metadata": {"annotations": {"vk/renew-at": "1"}}}

    def renewed():
        remote.patch(name, overdue, "secret")
        return not remote.get(name, "secret")["data"].items() & before["data"].items()

    wait_for(renewed)
    remote.delete(name, "secret")
    assert wait_for(lambda: remote.get(name, "secret"))["data"].keys() == before["data"].keys()


def test_pods_find_each_other_by_short_name(side):
    side.ready("db-0"), side.ready("db-1")
    assert wait_for(lambda: side.shell("db-1", "wget -qO- db-0.db:8080")) == "db-0\n"
    side.ready("curious")
    assert wait_for(lambda: side.shell("curious", "wget -qO- front")).startswith("db-")
    address = side.shell("db-0", "echo -n $FRONT_SERVICE_HOST")
    assert side.shell("curious", f"wget -qO- {address}").startswith("db-")


def test_copied_service_opens_nothing_to_the_outside(virtual, remote):
    virtual.ready("db-0")
    spec = remote.get("front", "service")["spec"]
    assert spec["type"] == "ClusterIP"
    assert "nodePort" not in spec["ports"][0]


def test_service_with_no_pods_yet_has_its_name_and_its_variables(side):
    side.ready("db-0")
    assert side.shell("db-0", "echo $IDLE_SERVICE_PORT") == "80\n"
    said = wait_for(lambda: side.shell("db-0", "nc -w 1 idle 80 2>&1 < /dev/null; echo end"))
    assert "bad address" not in said


def test_external_name_and_hand_made_endpoints_lead_where_they_say(side, virtual, remote):
    side.ready("db-0"), side.ready("curious")
    assert wait_for(lambda: side.shell("curious", "wget -qO- nickname:8080")) == "db-0\n"
    there = remote if side is virtual else side
    address = there.get("db-0")["status"]["podIP"]
    endpoints = {"ports": [{"name": "", "port": 8080}], "endpoints": [{"addresses": [address]}]}
    made = resource("discovery.k8s.io/v1", "EndpointSlice", "by-hand", addressType="IPv4")
    made["metadata"]["labels"] = {"kubernetes.io/service-name": "appliance"}
    side.apply(made | endpoints)
    assert wait_for(lambda: side.shell("curious", "timeout 5 wget -qO- appliance")) == "db-0\n"
    side.delete("by-hand", "endpointslice")
    there.gone("by-hand", "endpointslice")


def test_slice_adds_no_endpoints_to_a_service_of_the_providers(virtual, remote):
    remote.apply(service("theirs", "theirs"))
    for name in ("theirs", "idle"):
        made = resource("discovery.k8s.io/v1", "EndpointSlice", f"for-{name}", addressType="IPv4")
        made["metadata"]["labels"] = {"kubernetes.io/service-name": name}
        virtual.apply(service(name, "nothing"), made | {"endpoints": []})
    virtual.event("theirs", "ServiceNotOffloaded")
    wait_for(lambda: remote.get("for-idle", "endpointslice"))
    assert not remote.find("for-theirs", "endpointslice")


def test_token_with_a_narrow_mode_can_be_read_by_the_pods_user(side):
    side.ready("narrow")
    assert side.shell("narrow", "head -c 3 /t/token") == "eyJ"


def test_annotations_are_quoted_alike_and_may_be_large(side):
    side.ready("narrow")
    assert side.shell("narrow", "grep ^odd /d/notes") == 'odd="\\a\\x1b\\u00a0é"\n'
    assert side.shell("narrow", "grep ^big /d/notes | wc -c") == "200007\n"


def test_api_variable_can_be_set_through_env_from(side):
    side.ready("narrow")
    assert side.shell("narrow", "echo $KUBERNETES_SERVICE_HOST") == "api.example\n"


def test_service_that_cannot_reach_its_pods_gets_a_warning(virtual):
    virtual.event("front", "UnreachableFromConsumer")
    virtual.event("db-1", "UnreachableFromConsumer", "front")


def test_service_follows_changes_and_keeps_its_address(virtual, remote):
    virtual.ready("db-0")
    address = remote.get("front", "service")["spec"]["clusterIP"]
    virtual.patch("front", {"spec": {"ports": [{"port": 81}]}}, "service")
    wait_for(lambda: remote.get("front", "service")["spec"]["ports"][0]["port"] == 81)
    assert remote.get("front", "service")["spec"]["clusterIP"] == address
    virtual.delete("front", "service")
    remote.gone("front", "service")


def test_config_follows_changes_and_goes_with_its_last_user(virtual, remote):
    virtual.ready("configured")
    virtual.apply(config_map("volume", C_volume="new"), secret("later", key="here"))
    remote.patch("key", {"data": {"C_key": "edited"}}, "configmap")
    wait_for(lambda: remote.get("key", "configmap")["data"] == {"C_key": "key"})
    wait_for(lambda: remote.get("volume", "configmap")["data"] == {"C_volume": "new"}, timeout=60)
    wait_for(lambda: remote.get("later", "secret"), timeout=60)
    virtual.apply(config_map("all", C_all="newest"))
    env = {"envFrom": [{"configMapRef": {"name": "all"}}]}
    virtual.start("second", "echo $C_all", container=env)
    virtual.ready("second")
    assert wait_for(lambda: virtual.logs("second")) == "newest\n"
    virtual.delete("configured")
    remote.gone("volume", "configmap")
    remote.gone("all", "secret")
    assert remote.get("all", "configmap")


def test_token_secret_is_copied_as_opaque(virtual, remote):
    legacy = secret("legacy") | {"type": "kubernetes.io/service-account-token"}
    legacy["metadata"]["annotations"] = {"kubernetes.io/service-account.name": "default"}
    virtual.apply(legacy)
    data = wait_for(lambda: virtual.get("legacy", "secret")["data"])
    virtual.start("legacy", **mounted(s={"secret": {"secretName": "legacy"}}))
    virtual.ready("legacy")
    copy = remote.get("legacy", "secret")
    assert (copy["type"], copy["data"]) == ("Opaque", data)


def test_pod_cannot_name_another_pods_token(virtual):
    name = f"vk.token.{uid(virtual.ready('curious'))}"
    virtual.start("nosy", **mounted(s={"secret": {"secretName": name, "optional": True}}))
    virtual.ready("nosy")
    assert virtual.shell("nosy", "ls /s") == ""


def test_connections_do_not_grow_with_secrets(peering, virtual, remote):
    def sockets():
        files = Path(f"/proc/{peering.process.pid}/fd").iterdir()
        return sum("socket:" in os.path.realpath(file) for file in files)

    names = [f"many-{number}" for number in range(60)]
    virtual.apply(*(secret(name, key="x") for name in names))
    before = sockets()
    virtual.start("greedy", container={"envFrom": [{"secretRef": {"name": n}} for n in names]})
    wait_for(lambda: remote.get("greedy"))
    assert sockets() - before < len(names) / 2


def test_a_network_policy_is_there_before_its_pod_and_goes_with_its_original(
    peering, consumer, provider
):
    labels, remote = {"app": "guarded"}, peering.remote_namespace
    spec = {"podSelector": {"matchLabels": labels}, "policyTypes": ["Ingress"]}
    made = resource("networking.k8s.io/v1", "NetworkPolicy", "guard", spec=spec)
    consumer.apply(made, namespace=peering.namespace)
    peering.run_pod("guarded", metadata={"labels": labels})
    (copy,) = provider.list("networkpolicy", remote)
    pod_copy = provider.get("pod", "guarded", remote)["metadata"]
    assert copy["metadata"]["creationTimestamp"] <= pod_copy["creationTimestamp"]
    assert copy["spec"]["podSelector"]["matchLabels"] == pod_copy["labels"]
    consumer.delete("networkpolicy", "guard", peering.namespace)
    wait_for(lambda: not provider.list("networkpolicy", remote))
