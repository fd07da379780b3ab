"""The consumer's rights and policies as the chart renders them, with no pod of vk running."""

import asyncio
from types import SimpleNamespace

import pytest
import yaml

from tests.e2e.peering.support import acting_as
from tests.lab import holds, pod, unique, wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import resource
from vk.kube import kubeconfig
from vk.kube.api import Api
from vk.node import grants
from vk.peering.conditions import Conditions
from vk.peering.config import DEFAULTS
from vk.peering.live import LiveOptions
from vk.peering.rights import chart_folder

RBAC = "rbac.authorization.k8s.io"
WEBHOOKS = "mutatingwebhookconfiguration"


@pytest.fixture
def release(lab, consumer, namespace):
    """The consumer's rights and webhook, with `namespace` under `always`."""
    name, home = unique("edge"), consumer.create_namespace(unique("home"))
    values = f"--set=image=none,offload={{{namespace}}},place.{namespace}=always"
    shown = [f"--show-only=templates/{each}.yaml" for each in ("account", "consumer", "webhook")]
    command = ["helm", "template", name, chart_folder("vk"), f"--namespace={home}", values]
    command.append("--kube-version=1.30.0")
    objects = [each for each in yaml.safe_load_all(lab.run(*command, *shown).stdout) if each]
    consumer.apply(*objects)
    yield SimpleNamespace(name=name, home=home, namespace=namespace)
    for each in objects:
        consumer.delete(each["kind"], each["metadata"]["name"], each["metadata"].get("namespace"))
    consumer.delete("namespace", home)


def dry_run(api, method, path, body, content_type="json"):
    """Return the refusal of a request, or "" if it would be carried out."""
    query = "?dryRun=All&fieldManager=test"
    try:
        api.request(method, path + query, body, content_type)
    except ApiError as error:
        return str(error)
    return ""


@pytest.fixture
def node(release, consumer):
    """The consumer, through a key of the node."""
    pair = consumer.client_ca.issue(f"system:node:{release.name}", ["system:nodes"])
    return acting_as(consumer, pem=pair.cert.read_bytes() + pair.key.read_bytes())


async def test_the_bindings_follow_the_options_and_autonomys_stays_for_the_last_pod(
    release, consumer, node, monkeypatch
):
    monkeypatch.setattr(grants, "SETTLING_SECONDS", 0)
    monkeypatch.setattr(grants, "PODS_INTERVAL", 0.2)
    namespace, role = release.namespace, f"vk:{release.name}:offloaded:autonomy"
    live, conditions = LiveOptions(DEFAULTS, {namespace: "remote"}), Conditions()

    async def until(condition):
        await asyncio.to_thread(wait_for, condition)

    def bound():
        return consumer.find("rolebinding", role, namespace)

    async with Api(kubeconfig.load("consumer", str(node.kubeconfig))) as api:
        controller = grants.Grants(api, release.name, live, conditions, None)
        running = asyncio.create_task(controller.run())
        await until(lambda: bound() and conditions.all()[0].ok)
        path = consumer.path("rolebinding", role, "kube-public")
        trial = bound() | {"metadata": {"name": role}}
        await until(lambda: dry_run(node, "PATCH", path, trial, "apply-patch+yaml"))

        consumer.create(pod("last", nodeName=release.name), namespace)
        live.update(DEFAULTS, {"kube-public": "which-the-policy-does-not-name"})
        assert conditions.all()[0].progressing
        await until(lambda: conditions.all()[0].reason == "Refused")
        assert "cannot bind its roles in kube-public" in conditions.all()[0].message
        await asyncio.to_thread(holds, bound, 1)
        consumer.delete("pod", "last", namespace, grace=0)
        await until(lambda: not bound())

        live.update(DEFAULTS, {namespace: "remote"})
        await until(lambda: bound() and conditions.all()[0].ok)

        consumer.delete("namespace", namespace)
        await until(lambda: not consumer.find("namespace", namespace))
        await asyncio.to_thread(holds, lambda: conditions.all()[0].ok, 1)
        consumer.create_namespace(namespace)
        await until(lambda: bound() and conditions.all()[0].ok)
        running.cancel()
        await asyncio.wait([running])
    consumer.delete("clusterrole", role)  # As `helm uninstall` does.
    wait_for(lambda: not bound())


def test_the_node_can_bind_only_its_own_roles_and_only_in_offloaded_namespaces(
    release, consumer, node
):
    autonomy, volumes, gateway = (
        f"vk:{release.name}:offloaded:{each}" for each in ("autonomy", "volumes", "gateway")
    )
    user = {"kind": "User", "name": f"vk:autonomy:{release.name}"}
    account = {"kind": "ServiceAccount", "name": f"vk-{release.name}-gateway"}

    def binding(name=autonomy, role=None, kind="ClusterRole", subjects=(user,), **metadata):
        reference = {"apiGroup": RBAC, "kind": kind, "name": role or name}
        made = resource(f"{RBAC}/v1", "RoleBinding", name, roleRef=reference, subjects=subjects)
        return made | {"metadata": {"name": name, **metadata}}

    def bind(namespace=release.namespace, **fields):
        body = binding(**fields)
        path = consumer.path("rolebinding", body["metadata"]["name"], namespace)
        return dry_run(node, "PATCH", path, body, "apply-patch+yaml")

    wait_for(lambda: "only in offloaded namespaces" in bind("kube-system"))
    assert "only in offloaded namespaces" in bind(release.home)
    assert bind() == ""
    assert bind(name=gateway, subjects=[account | {"namespace": release.home}]) == ""
    assert "only to the user or account" in bind(name=gateway, subjects=[account])
    assert "only to the user or account" in bind(subjects=[user, user | {"name": "stranger"}])
    assert "only to the user or account" in bind(subjects=[user | {"kind": "Group"}])
    assert "binding's own name" in bind(role=volumes)
    assert "finalizer" in bind(finalizers=["example.com/stay"])
    assert "own name" in bind(role="admin") or "gave 403" in bind(role="admin")
    assert "gave 403" in bind(name="another", role=autonomy)
    path = consumer.path("clusterrolebinding", autonomy)
    everywhere = binding() | {"kind": "ClusterRoleBinding"}
    assert "gave 403" in dry_run(node, "PATCH", path, everywhere, "apply-patch+yaml")

    # The gateway's binding in the release's namespace has the name of those that vk retires.
    old, labels = f"vk:{release.name}:gateway", {"vk/peering": release.name}
    for namespace, marks in ((release.home, labels), ("kube-public", {})):
        consumer.create(binding(old, autonomy, labels=marks), namespace)
        with pytest.raises(ApiError, match="may delete only what it had there"):
            node.delete("rolebinding", old, namespace)
    consumer.patch("rolebinding", old, {"metadata": {"labels": labels}}, "kube-public")
    assert node.delete("rolebinding", old, "kube-public")


def test_the_node_reads_namespaces_and_network_policies_and_changes_none(release, node):
    assert wait_for(lambda: node.list("namespace")) and node.list("networkpolicy") is not None
    policy = resource("networking.k8s.io/v1", "NetworkPolicy", "own", spec={"podSelector": {}})
    for write in (
        lambda: node.patch("namespace", release.namespace, {"metadata": {"labels": {"a": "b"}}}),
        lambda: node.create(policy, release.namespace),
    ):
        with pytest.raises(ApiError, match="gave 403"):
            write()


def test_vk_cannot_make_a_secret_that_kubernetes_or_helm_would_act_on(release, consumer):
    vk = acting_as(consumer, token=consumer.token(f"vk-{release.name}", release.home))
    name = f"vk-{release.name}-webhook"

    def write(type="Opaque", **metadata):
        body = resource("v1", "Secret", name, type=type) | {"metadata": {"name": name, **metadata}}
        path = consumer.path("secret", name, release.home)
        return dry_run(vk, "PATCH", path, body, "apply-patch+yaml")

    account = {"kubernetes.io/service-account.name": "default"}
    token = "kubernetes.io/service-account-token"
    wait_for(lambda: "type Opaque" in write(token, annotations=account))
    assert write() == ""
    consumer.create(resource("v1", "Secret", name), release.home)
    assert "owner=helm" in write(labels={"owner": "helm"})
    assert write(labels={"owner": "platform-team"}) == ""


def test_vk_can_change_only_the_ca_bundle_of_its_webhook(release, consumer):
    vk = acting_as(consumer, token=consumer.token(f"vk-{release.name}", release.home))
    path = consumer.path(WEBHOOKS, f"vk-{release.name}")

    def change(patch):
        return dry_run(vk, "PATCH", path, patch, "strategic-merge-patch+json")

    def change_hook(**fields):
        return change({"webhooks": [{"name": f"always.{release.name}.vk", **fields}]})

    (hook,) = consumer.request("GET", path)["webhooks"]
    wait_for(lambda: "only the caBundle" in change_hook(failurePolicy="Ignore"))
    assert change_hook(clientConfig={"caBundle": "Q0E="}) == ""
    for fields in (
        {"clientConfig": {"service": {"namespace": "default"}}},
        {"clientConfig": {"service": None, "url": "https://127.0.0.1"}},
        {"namespaceSelector": {"matchExpressions": None}},
        {"matchConditions": None},
        {"rules": [hook["rules"][0] | {"resources": ["secrets"]}]},
        hook | {"name": f"second.{release.name}.vk"},
    ):
        assert "only the caBundle" in change_hook(**fields)
    assert "gave 422" in change({"webhooks": None})
    assert "metadata" in change({"metadata": {"finalizers": ["example.com/stay"]}})
    stored = consumer.request("DELETE", path)
    again = resource("admissionregistration.k8s.io/v1", "MutatingWebhookConfiguration", "")
    again |= {"metadata": {"name": stored["details"]["name"]}, "webhooks": [hook]}
    assert "gave 403" in dry_run(vk, "PATCH", path, again, "apply-patch+yaml")


def test_always_refuses_no_pod_once_the_releases_namespace_is_deleted(release, consumer):
    def refusal():
        path = consumer.path("pod", None, release.namespace)
        return dry_run(consumer, "POST", path, pod("new"))

    wait_for(lambda: f"always.{release.name}.vk" in refusal())
    consumer.delete("namespace", release.home)
    wait_for(lambda: refusal() == "")
    assert consumer.find(WEBHOOKS, f"vk-{release.name}")
