"""--place sends manifests that know nothing of vk to the node."""

import base64
import socket
import ssl
from contextlib import contextmanager
from types import SimpleNamespace

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.doctor import support as doctor
from tests.e2e.labelled import promises
from tests.e2e.peering.support import PEER_SECONDS, Installed, Reused, names, refusal
from tests.e2e.volumes.support import claim, claim_spec
from tests.e2e.workloads.support import Side, mounted
from tests.lab import Peering, holds, pod, unique, wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import condition, resource
from tests.lab.network import SERVICES
from tests.lab.storage import storage_class
from vk.pods.moving import DELETION_COST
from vk.webhook.trials import FRESH

pytestmark = pytest.mark.timeout(900)
WEBHOOKS = "mutatingwebhookconfiguration"
SLOT = "example.com/slot"
REAL_SLOTS = 12  # More than a Deployment's spreading would leave on one node.
IN_SLOT = {"container": {"resources": {"limits": {SLOT: "1"}, "requests": {"cpu": "50m"}}}}
UNCONFINED = {"securityContext": {"seccompProfile": {"type": "Unconfined"}}}


@pytest.fixture(scope="module")
def reused(lab):
    @contextmanager
    def installed():
        with Installed(lab, **LIGHT) as edge:
            edge.spill = lab.consumer.create_namespace(unique("spill"))
            flags = ("--yes", "--volumes", f"--resource={SLOT}=100")
            edge.peer(*flags, offload=[edge.namespace, edge.spill])
            before = names(edge.replicas())
            for namespace, mode in ((edge.spill, "overflow"), (edge.namespace, "always")):
                place = ["vk", "offload", edge.name, namespace, f"--place={mode}"]
                said = lab.run(*place, timeout=PEER_SECONDS).stdout
            assert "go to it from now on" in said
            assert names(edge.replicas()) == before
            yield edge
        lab.consumer.delete("namespace", edge.spill)

    with Reused(installed) as reused:
        yield reused


@pytest.fixture
def edge(reused):
    return reused.get()


def node_of(side, name):
    return wait_for(lambda: side.get(name)["spec"]["nodeName"])


def test_always_takes_every_new_pod_but_those_that_opt_out_or_cannot_come(
    edge, consumer, namespace
):
    side, real = Side(consumer, edge.namespace), consumer.node.name
    side.start("plain")
    assert side.ready("plain")["spec"]["nodeName"] == edge.name and edge.copy_uid("plain")
    side.start("stays", metadata={"labels": {"vk/place": "manual"}})
    side.start("named", nodeName=real)
    side.control("DaemonSet", "agent")
    (agent,) = wait_for(lambda: side.pods("agent"))
    assert {node_of(side, name) for name in ("stays", "named", agent["metadata"]["name"])} == {real}
    assert "vk/virtual-node" not in str(agent["spec"])
    assert "vk/virtual-node" not in str(Side(consumer, namespace).start("elsewhere")["spec"])

    here = {
        "matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": [real]}]
    }
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [here]}}
    assert side.start("picky", affinity={"nodeAffinity": required})["spec"]["affinity"] == {
        "nodeAffinity": required
    }
    wait_for(lambda: condition(side.get("picky"), "PodScheduled")["reason"] == "Unschedulable")
    side.delete("agent", "daemonset")


def test_overflow_fills_the_real_node_first_even_for_a_deployment_that_spreads(edge, consumer):
    def offer(amount):
        room = {"status": {field: {SLOT: amount} for field in ("capacity", "allocatable")}}
        consumer.patch("node", consumer.node.name, room, subresource="status")

    def on_the_node(replicas):
        side.patch("web", {"spec": {"replicas": replicas}}, "deployment")
        wait_for(lambda: sum("nodeName" in p["spec"] for p in side.pods("web")) == replicas)
        return sum(each["spec"]["nodeName"] == edge.name for each in side.pods("web"))

    def costs():
        return {
            (each["spec"]["nodeName"], each["metadata"].get("annotations", {}).get(DELETION_COST))
            for each in side.pods("web")
        }

    side = Side(consumer, edge.spill)
    offer(str(REAL_SLOTS))
    try:
        side.control("Deployment", "web", template=IN_SLOT, replicas=0)
        assert on_the_node(REAL_SLOTS) == 0
        assert on_the_node(REAL_SLOTS + 2) == 2
        wait_for(lambda: costs() == {(edge.name, "-1"), (consumer.node.name, None)})
    finally:
        side.delete("web", "deployment")
        offer(None)


def admitted(consumer, namespace, manifest):
    path = consumer.path(manifest["kind"].lower(), None, namespace) + "?dryRun=All"
    return consumer.request("POST", path, manifest)


def is_placed(consumer, namespace):
    return "vk/virtual-node" in str(admitted(consumer, namespace, pod("trial"))["spec"])


def test_a_pod_that_the_provider_would_refuse_does_not_overflow(edge, consumer, provider):
    def refusal_of(**fields):
        made = admitted(consumer, edge.spill, pod("trial", **fields))
        why = made["metadata"].get("annotations", {}).get("vk/not-overflowing", "")
        assert bool(why) != ("vk/virtual-node" in str(made["spec"]))
        return why

    def with_memory(amount):
        return {"resources": {"limits": {"memory": amount}}}

    wait_for(
        lambda: "PodSecurity" in refusal_of(container={"securityContext": {"privileged": True}})
    )
    for words, note in (("node label", "vk/node-selector"), ("not found", "vk/runtime-class")):
        wait_for(lambda w=words, n=note: w in refusal_of(metadata={"annotations": {n: "none"}}))
    remote = Side(provider, f"{edge.spill}-{edge.name}")
    limits = {"limits": [{"type": "Container", "max": {"memory": "1Gi"}}]}
    remote.apply(resource("v1", "LimitRange", "small", spec=limits))
    try:
        wait_for(lambda: "maximum memory" in refusal_of(container=with_memory("2Gi")))
        assert not refusal_of(container=with_memory("1Gi"))
    finally:
        remote.delete("small", "limitrange")
    assert not provider.list("pod", remote.namespace, labels="!app")


@pytest.mark.soak
def test_while_the_provider_is_away_its_last_refusal_holds_and_other_pods_may_overflow(
    lab, edge, consumer, provider
):
    def is_refused():
        privileged = pod("trial", container={"securityContext": {"privileged": True}})
        return "vk/not-overflowing" in str(admitted(consumer, edge.spill, privileged))

    wait_for(is_refused)
    with lab.cut(consumer, provider):
        holds(is_refused, 2 * FRESH)
        assert "vk/virtual-node" in str(admitted(consumer, edge.spill, pod("new", "date"))["spec"])
    wait_for(
        lambda: "PodSecurity" in str(admitted(consumer, edge.spill, pod("back", **UNCONFINED)))
    )


@pytest.mark.soak
def test_a_provider_that_refuses_every_pod_is_no_fault_of_the_webhook(lab, edge, provider):
    remote = Side(provider, f"{edge.spill}-{edge.name}")
    remote.apply(resource("v1", "ResourceQuota", "none", spec={"hard": {"pods": "0"}}))
    try:
        wait_for(lambda: "exceeded quota" in str(admitted(edge.consumer, edge.spill, pod("full"))))
        problems = doctor.diagnosis(lab, edge.name)["problems"]
        assert "webhook" not in [each["name"] for each in problems]
    finally:
        remote.delete("none", "resourcequota")
    wait_for(lambda: is_placed(edge.consumer, edge.spill))


def test_under_always_only_a_claim_that_chose_no_storage_gets_the_peerings_class(edge, consumer):
    def class_of(manifest, namespace=edge.namespace):
        return admitted(consumer, namespace, manifest)["spec"].get("storageClassName")

    assert class_of(claim("plain")) == edge.name
    scratch = mounted(scratch={"ephemeral": {"volumeClaimTemplate": {"spec": claim_spec(None)}}})
    volume = admitted(consumer, edge.namespace, pod("trial", **scratch))["spec"]["volumes"][0]
    assert volume["ephemeral"]["volumeClaimTemplate"]["spec"]["storageClassName"] == edge.name
    default = storage_class(unique("default"), provisioner="example.com/none")
    default["metadata"]["annotations"] = {"storageclass.kubernetes.io/is-default-class": "true"}
    own, side = consumer.create(default)["metadata"]["name"], Side(consumer, edge.namespace)
    try:
        wait_for(lambda: class_of(claim("plain"), edge.spill) == own)
        assert class_of(claim("plain")) == class_of(claim("data-db-0")) == edge.name
        assert class_of(claim("named", own)) == own
        assert class_of(claim("static", storageClassName="")) == ""
        assert class_of(claim("bound", volumeName="disk")) == own
        assert class_of(claim("stays", metadata={"labels": {"vk/place": "manual"}})) == own
        stays = {"template": {"nodeName": consumer.node.name}, "replicas": 0}
        side.control("StatefulSet", "db", volumeClaimTemplates=[claim("data")], **stays)
        wait_for(lambda: class_of(claim("data-db-0")) == own)
    finally:
        consumer.delete("storageclass", own)
        side.delete("db", "statefulset")


def test_with_the_flag_a_label_offloads_a_namespace_and_its_deletion_clears_it(edge):
    try:
        promises.check_a_namespaces_life(edge)
    finally:
        promises.change(edge, "--dynamic-namespaces=0")


def test_a_deleted_certificate_and_a_removed_ca_bundle_come_back(edge, consumer):
    def certificate():
        return consumer.get("secret", f"vk-{edge.name}-webhook", edge.home)["data"]["tls.crt"]

    def bundles():
        hooks = consumer.get(WEBHOOKS, f"vk-{edge.name}")["webhooks"]
        return {each["clientConfig"].get("caBundle") for each in hooks}

    old = certificate()
    consumer.delete("secret", f"vk-{edge.name}-webhook", edge.home)
    wait_for(lambda: bundles() == {certificate()} != {old})
    removal = [{"op": "remove", "path": "/webhooks/0/clientConfig/caBundle"}]
    consumer.patch(WEBHOOKS, f"vk-{edge.name}", removal, type="json")
    wait_for(lambda: bundles() == {certificate()})
    wait_for(lambda: is_placed(consumer, edge.namespace) and is_placed(consumer, edge.spill))


@pytest.mark.soak
def test_a_webhook_that_is_out_of_reach_leaves_no_new_always_namespace_refusing_pods(lab, consumer):
    with Installed(lab, **LIGHT | {"replicas": 2}) as edge:
        edge.peer("--yes")
        place = ["vk", "offload", edge.name, edge.namespace, "--place=always"]
        services = SimpleNamespace(addresses=list(SERVICES.values()))
        with lab.firewall(consumer.servers[0], services, port=443):
            failed = lab.run(*place, timeout=PEER_SECONDS, check=False)
            assert "does not reach the webhook" in refusal(failed)
            wait_for(lambda: not is_placed(consumer, edge.namespace))
        wait_for(lambda: "not in force" in lab.run("vk", "status", edge.name, check=False).stdout)
        assert not consumer.find(WEBHOOKS, f"vk-{edge.name}")

        # Helm takes away a webhook of which vk has written a field.
        for mode in ("overflow", "always"):
            lab.run(*place[:-1], f"--place={mode}", timeout=PEER_SECONDS)
            (hook,) = consumer.get(WEBHOOKS, f"vk-{edge.name}")["webhooks"]
            assert hook["name"].startswith(mode)
        stored = consumer.get("secret", f"vk-{edge.name}-webhook", edge.home)["data"]["tls.crt"]
        trusted = ssl.create_default_context(cadata=base64.b64decode(stored).decode())
        host = f"vk-{edge.name}-webhook.{edge.home}.svc"
        for replica in edge.replicas():
            with (
                lab.inside(consumer.servers[0].name),
                socket.create_connection((replica["status"]["podIP"], 10250), 30) as sock,
            ):
                trusted.wrap_socket(sock, server_hostname=host).close()


def test_while_vk_is_away_overflow_still_starts_pods_and_unpeer_removes_the_webhook_first(
    lab, edge, consumer, reused, request
):
    request.addfinalizer(reused.close)
    always, overflow = Side(consumer, edge.namespace), Side(consumer, edge.spill)
    always.control("Deployment", "moving")
    wait_for(lambda: always.pods("moving")[0]["spec"]["nodeName"] == edge.name)
    consumer.patch("deployment", f"vk-{edge.name}", {"spec": {"replicas": 0}}, edge.home)
    wait_for(lambda: not edge.replicas())

    overflow.start("meanwhile")
    assert overflow.ready("meanwhile")["spec"]["nodeName"] == consumer.node.name
    with pytest.raises(ApiError, match=f"always.{edge.name}.vk"):
        always.start("refused")
    assert "webhook" in [each["name"] for each in doctor.diagnosis(lab, edge.name)["problems"]]

    consumer.patch("deployment", f"vk-{edge.name}", {"spec": {"replicas": 1}}, edge.home)
    wait_for(lambda: is_placed(consumer, edge.namespace))
    edge.unpeer("--drain")
    (moved,) = always.pods("moving")
    assert always.ready(moved["metadata"]["name"])["spec"]["nodeName"] == consumer.node.name
    wait_for(lambda: edge.traces() == [])


def test_a_vk_run_says_why_it_cannot_place_pods(lab, peering):
    by_hand = Peering(lab, "--place=default=always")
    assert "needs an admission webhook" in refusal(lab.run(*by_hand.command, check=False))
    done = lab.run("vk", "offload", peering.name, peering.namespace, "--place=always", check=False)
    assert "If `vk run` has it" in refusal(done)
