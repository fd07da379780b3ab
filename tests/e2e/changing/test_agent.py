"""The agent: what it keeps, what it refuses, and what its own token cannot do."""

import asyncio
import itertools
import re

import pytest

from tests.e2e.changing.provided import MAX_RESIDENT, Provided
from tests.e2e.changing.support import LIGHT
from tests.e2e.doctor import support as doctor
from tests.e2e.invitations.support import refusal_of, request_token
from tests.e2e.peering.support import Installed
from tests.lab import holds, unique, wait_for
from tests.lab.manifests import pod, resource
from vk.agent.grants import Grants
from vk.agent.guest_limits import KINDS
from vk.agent.pod_security import probe_namespaces
from vk.agent.rules import ENFORCE
from vk.kube import kubeconfig
from vk.kube.api import Api
from vk.kube.errors import ApiError
from vk.kube.quantity import to_milli
from vk.peering.names import FINALIZER, Peering
from vk.peering.terms import Terms

pytestmark = pytest.mark.timeout(900)
RBAC = "rbac.authorization.k8s.io"
LIMITS = ("resourcequota", "limitrange", "networkpolicy")
GATED = {"schedulingGates": [{"name": "test"}]}


@pytest.fixture(scope="module")
def guest(lab):
    """A guest's release, with a namespace that the agent makes and one that was there before."""
    with Provided(lab) as release:
        release.shared = release.existing("shared", "baseline")
        terms = {"enabled": True, "quota": {"cpu": "1000m"}, "existingNamespaces": [release.shared]}
        release.values |= {"offload": ["ci", f"old={release.shared}"], "invitation": terms}
        assert release.install()["ok"]
        release.admin.wait_ready("pod", release.agent()["metadata"]["name"], release.home)
        yield release


def binding(name, role, account, namespace, labels):
    subject = {"kind": "ServiceAccount", "name": account, "namespace": namespace}
    reference = {"apiGroup": RBAC, "kind": "ClusterRole", "name": role}
    made = resource(f"{RBAC}/v1", "RoleBinding", name, roleRef=reference, subjects=[subject])
    made["metadata"]["labels"] = labels
    return made


def test_a_ready_agent_has_made_each_namespace_and_bound_it_last(guest, provider):
    assert provider.find("secret", f"vk-{guest.name}-join", guest.home)
    labels = provider.get("namespace", guest.own)["metadata"]["labels"]
    assert (guest.labels | {"vk/created": "true", ENFORCE: "baseline"}).items() <= labels.items()
    shared = provider.get("namespace", guest.shared)["metadata"]
    assert "vk/peering" not in shared["labels"] and "annotations" not in shared

    provider.delete("namespace", guest.own)
    before = provider.get("namespace", guest.own)["metadata"]["uid"]
    wait_for(lambda: provider.get("namespace", guest.own)["metadata"]["uid"] != before)
    bound = wait_for(lambda: provider.get("rolebinding", guest.binding, guest.own))
    limits = [provider.get(kind, guest.limit, guest.own) for kind in LIMITS]
    assert limits[0]["status"]["hard"]["cpu"] == "1" and guest.level() == "baseline"
    versions = [int(each["metadata"]["resourceVersion"]) for each in (*limits, bound)]
    assert versions[-1] == max(versions)


def test_a_namespace_of_the_providers_own_is_left_for_its_admin_to_make_again(guest, provider):
    provider.delete("namespace", guest.shared)
    wait_for(lambda: guest.condition()["reason"] == "Missing")
    assert not provider.find("namespace", guest.shared) and guest.is_bound(guest.own)
    made = resource("v1", "Namespace", guest.shared)
    made["metadata"]["labels"] = {ENFORCE: "baseline"}
    provider.create(made)
    wait_for(lambda: guest.is_bound(guest.shared) and guest.condition()["ok"])
    assert "vk/peering" not in provider.get("namespace", guest.shared)["metadata"]["labels"]


async def test_it_binds_nothing_while_only_its_cache_has_the_limits(guest, provider):
    name, terms = guest.existing("lagging", "baseline"), Terms(enabled=True)
    peering = Peering(unique("other"), guest.id, {"ci": name}, remote_namespace=guest.home)
    limit, role = f"vk-{peering.name}", f"vk:{peering.name}:mapped:for:{guest.id}"
    async with Api(kubeconfig.load("provider", None, "provider")) as api:
        grants = Grants(api, peering, network=False)
        following = asyncio.create_task(grants.run())
        await grants.synced()
        # Nobody has made its ClusterRole, so this error shows that it goes on to bind.
        with pytest.raises(ApiError, match=role):
            while await grants.grant(name, terms):
                await asyncio.sleep(0.1)
        while not await grants._limits.in_force(name, KINDS, cached=True):
            await asyncio.sleep(0.1)
        following.cancel()
        await asyncio.wait([following])
        provider.delete("networkpolicy", limit, name)
        assert await grants.grant(name, terms)


def test_what_is_deleted_or_edited_comes_back(guest, provider):
    places = [(kind, guest.limit, guest.own) for kind in LIMITS]
    places += [("rolebinding", guest.binding, guest.own)]
    places += [("configmap", f"vk-{guest.name}-{each}", guest.home) for each in ("status", "usage")]

    def state():
        found = [provider.get(*place) for place in places]
        labels = provider.get("namespace", guest.own)["metadata"]["labels"]
        return labels, [(e["metadata"]["labels"], e.get("spec"), e.get("subjects")) for e in found]

    before = state()
    for place in places:
        provider.delete(*place)
    wait_for(lambda: state() == before)

    edits = [
        {"spec": {"hard": {"cpu": "100", "count/secrets": None, "memory": "1"}}},
        {"metadata": {"labels": {"vk/consumer": None}}},
        {"spec": {"podSelector": {"matchLabels": {"a": "b"}}, "egress": [{}]}},
        {"subjects": [{"apiGroup": RBAC, "kind": "User", "name": "somebody"}]},
    ]
    for (kind, name, namespace), edit in zip(places, edits, strict=False):
        provider.patch(kind, name, edit, namespace)
    loosened = {"labels": {ENFORCE: "privileged", "vk/peering": None}}
    provider.patch("namespace", guest.own, {"metadata": loosened})
    wait_for(lambda: state() == before)


def test_its_own_token_reaches_no_further_than_the_peerings_namespaces(guest, provider):
    agent, account = guest.acting_as(f"vk-{guest.name}-agent"), f"vk-{guest.name}"
    other, safe = guest.existing("other", "baseline"), guest.labels | {ENFORCE: "baseline"}

    def tried(method, kind, name, namespace, body, *content_type):
        path = agent.path(kind, name, namespace) + "?dryRun=All&fieldManager=vk"
        return refusal_of(agent.request, method, path, body, *content_type)

    def created(name, labels):
        made = resource("v1", "Namespace", name)
        return tried("POST", "namespace", None, None, made | {"metadata": {"name": name} | labels})

    def patched(name, **metadata):
        return tried("PATCH", "namespace", name, None, {"metadata": metadata}, "merge-patch+json")

    def applied(made, namespace):
        path = agent.path(made["kind"], made["metadata"]["name"], namespace)
        query = "?dryRun=All&fieldManager=vk&force=true"
        return refusal_of(agent.request, "PATCH", path + query, made, "apply-patch+yaml")

    def bound(namespace, name=guest.binding, role=guest.binding, to=account):
        return applied(binding(name, role, to, guest.home, guest.labels), namespace)

    def deleted(kind, name, namespace=None):
        path = agent.path(kind, name, namespace)
        return refusal_of(agent.request, "DELETE", path, {"dryRun": ["All"]})

    quota = resource("v1", "ResourceQuota", guest.limit, spec={"hard": {"pods": "0"}})
    quota["metadata"]["labels"] = guest.labels
    gateways = f"vk:{guest.name}:mapped:gateway:for:{guest.id}"
    owner = {"apiVersion": "v1", "kind": "Node", "name": "absent", "uid": "absent"}
    assert (bound(guest.own), bound(guest.shared), applied(quota, guest.own)) == ("", "", "")
    assert patched(guest.own, labels={ENFORCE: "restricted"}) == ""
    refusals = [
        (created("unmapped", {"labels": safe}), "only the namespaces that its release maps"),
        (created(guest.own, {"labels": guest.labels}), "this Pod Security level"),
        (created(guest.shared, {"labels": safe}), "as the provider's own"),
        (patched(other, labels=safe), "cannot patch"),
        (patched(guest.shared, labels=safe), "did not make for this peering"),
        (patched(guest.own, labels={ENFORCE: "privileged"}), "this Pod Security level"),
        (patched(guest.own, labels={ENFORCE: None}), "this Pod Security level"),
        (patched(guest.own, labels={f"{ENFORCE}-version": "v1.0"}), "may change only"),
        (patched(guest.own, labels={"vk/consumer": "another"}), "this peering's labels"),
        (patched(guest.own, annotations={"a": "b"}), "may change only"),
        (patched(guest.own, ownerReferences=[owner]), "may change only"),
        *((deleted("namespace", each), "cannot delete") for each in (guest.own, other)),
        *((bound(each), "its release maps") for each in (other, "kube-system")),
        # Two policies refuse this, and the API server names either.
        (bound(guest.home), "its release's namespace|keeps keys in this namespace"),
        (bound(guest.own, name="another"), "cannot patch"),
        (bound(guest.own, name=gateways, role="cluster-admin"), "not currently held"),
        (bound(guest.own, name=gateways), "the binding's own name"),
        (bound(guest.own, to=f"{account}-agent"), "the account that it is for"),
        (applied(quota, other), "its release maps"),
        (deleted("resourcequota", guest.limit, guest.own), "may not delete the quota"),
        (applied(pod("vk-probe"), guest.own), "only try a pod as a dry run"),
    ]
    assert [(wanted, said) for said, wanted in refusals if not re.search(wanted, said)] == []


def test_its_own_token_changes_nothing_of_anothers_that_has_one_of_its_names(guest, provider):
    agent, other = guest.acting_as(f"vk-{guest.name}-agent"), guest.existing("other", "baseline")
    namesakes = [
        resource("v1", "ResourceQuota", guest.limit),
        resource("v1", "LimitRange", guest.limit, spec={"limits": []}),
        resource("networking.k8s.io/v1", "NetworkPolicy", guest.limit, spec={"podSelector": {}}),
        binding(guest.binding, guest.binding, "somebody", other, {}),
        pod("vk-probe", **GATED),
    ]
    for made in namesakes:
        wait_for(lambda made=made: provider.create(made, other))
        place = made["kind"], made["metadata"]["name"], other
        adoption = {"metadata": {"labels": guest.labels}}
        assert "denied request" in refusal_of(agent.patch, *place[:2], adoption, other)
        assert re.search("denied request|cannot delete", refusal_of(agent.delete, *place))


def test_its_own_token_gets_no_other_account_and_forges_no_helm_release(guest, provider):
    agent, account = guest.acting_as(f"vk-{guest.name}-agent"), f"vk-{guest.name}"

    def patched(name, patch):
        path = agent.path("secret", name, guest.home) + "?dryRun=All"
        return refusal_of(agent.request, "PATCH", path, patch, "merge-patch+json")

    def naming(name):
        return {"metadata": {"annotations": {"kubernetes.io/service-account.name": name}}}

    assert patched(f"{account}-join", {"metadata": {"labels": {"a": "b"}}}) == ""
    assert "Helm release" in patched(f"{account}-join", {"metadata": {"labels": {"owner": "helm"}}})
    # Of the Secrets that it may change, only an earlier release's token has this type.
    token = resource("v1", "Secret", "", type="kubernetes.io/service-account-token")
    token["metadata"] = naming(account)["metadata"] | {"name": f"{account}-token"}
    home = provider.get("namespace", guest.home)["metadata"]
    owner = {"apiVersion": "v1", "kind": "Namespace", "name": guest.home, "uid": home["uid"]}
    token["metadata"]["ownerReferences"] = [owner]  # So that the agent leaves it alone.
    provider.create(token, guest.home)
    assert patched(f"{account}-token", {"metadata": {"labels": {"a": "b"}}}) == ""
    assert "ServiceAccount's token" in patched(f"{account}-token", naming("default"))
    provider.delete("secret", f"{account}-token", guest.home)
    for actor, wanted in ((agent, "default"), (guest.acting_as(account), f"{account}-agent")):
        assert "cannot create" in refusal_of(request_token, actor, wanted, guest.home)


def test_in_any_other_namespace_the_agent_and_vk_have_exactly_these_rights(guest):
    def granted(account):
        body = resource("authorization.k8s.io/v1", "SelfSubjectRulesReview", "")
        review = guest.acting_as(account).create(body | {"spec": {"namespace": "default"}})
        return {
            (kind, name, verb)
            for rule in review["status"]["resourceRules"]
            for kind in rule["resources"]
            for name in rule.get("resourceNames", ["*"])
            for verb in rule["verbs"]
        }

    def rights(*rules):
        return {
            (kind, name, verb)
            for kinds, names, verbs in rules
            for kind, name, verb in itertools.product(kinds.split(), names, verbs.split())
        }

    roles = [guest.binding, f"vk:{guest.name}:mapped:gateway:for:{guest.id}"]
    earlier = [each.replace(":mapped", "") for each in roles]
    for_policies = f"vk:{guest.name}:mapped:policies:for:{guest.id}"
    limits = "resourcequotas limitranges networkpolicies"
    anybodys, cluster_id = granted("default"), ("namespaces", ["kube-system"], "get")
    assert granted(f"vk-{guest.name}") - anybodys == rights(
        ("nodes", "*", "list watch"), cluster_id
    )
    assert granted(f"vk-{guest.name}-agent") - anybodys == rights(
        ("pods resourcequotas namespaces", "*", "list watch"),
        ("namespaces", "*", "get"),
        cluster_id,
        # The admission policies hold each write to the peering's namespaces.
        ("namespaces", "*", "create"),
        ("namespaces", [guest.own, guest.shared], "patch"),
        ("namespaces", probe_namespaces(guest.name, guest.id), "delete"),
        ("pods", ["vk-probe"], "create patch"),
        (limits, [guest.limit], "get list watch create patch update delete"),
        ("configmaps", [f"vk.policies.{guest.name}.id{guest.id}"], "list watch"),
        ("clusterroles", [*roles, for_policies], "get bind"),
        ("rolebindings", [*roles, for_policies], "list watch create patch delete"),
        ("rolebindings", earlier, "list delete"),
    )


def test_a_refused_namespace_stops_no_other_and_one_that_leaves_keeps_limits_for_its_pods(
    guest, provider
):
    agent, added = guest.agent()["metadata"]["uid"], f"more-{guest.name}"
    unsafe, unnamed = guest.existing("a-unsafe"), guest.existing("b-unnamed", "baseline")
    taken = guest.existing("c-taken", "baseline", **{"vk/peering": "other", "vk/consumer": "x"})
    used, keys = guest.existing("d-used", "baseline"), guest.existing("e-keys", "baseline")
    others = {"vk/peering": "other", "vk/consumer": "x"}
    provider.create(binding("vk:other", "view", "vk-other", "elsewhere", others), used)
    provider.create(binding("vk:other", "view", "vk-other", keys, {"vk/peering": "other"}), keys)
    refused = [unsafe, unnamed, taken, used, keys]
    terms = guest.values["invitation"] | {"existingNamespaces": [guest.shared, unsafe, used, keys]}
    offload = [*guest.values["offload"], "more", *(f"{each}={each}" for each in refused)]

    found = guest.install(offload=offload, invitation=terms)
    assert (found["ok"], found["reason"]) == (False, "UnsafeLevel")
    wait_for(lambda: guest.is_bound(added))
    wait_for(lambda: added not in guest.condition()["message"])
    assert all(each in guest.condition()["message"] for each in refused)
    for each in refused:
        assert not guest.is_bound(each) and not provider.list("resourcequota", each)

    wait_for(lambda: provider.create(pod("stays", **GATED), added))
    assert guest.install()["ok"] and not guest.is_bound(added)
    holds(lambda: all(provider.find(kind, guest.limit, added) for kind in LIMITS), 1)
    provider.delete("pod", "stays", added)
    wait_for(lambda: not any(provider.find(kind, guest.limit, added) for kind in LIMITS))
    assert provider.get("namespace", added)["status"]["phase"] == "Active"
    assert guest.agent()["metadata"]["uid"] == agent


def test_a_binding_that_the_agent_has_yet_to_remove_lets_a_guest_change_nothing(guest, provider):
    left, account = guest.existing("left", "baseline"), f"vk-{guest.name}"
    provider.create(binding("not-removed", guest.binding, account, guest.home, {}), left)
    wait_for(lambda: provider.create(pod("admins", **GATED), left))
    vk = guest.acting_as(account)
    path = vk.path("pod", "admins", left) + "/exec?command=true&stdout=true"
    wait_for(lambda: vk.get("pod", "admins", left))
    for call in (
        (vk.create, pod("guests"), left),
        (vk.delete, "pod", "admins", left),
        (vk.request, "POST", path),
    ):
        assert "terms do not include this namespace" in refusal_of(*call)


def test_it_stays_small(guest):
    assert guest.memory() < MAX_RESIDENT


@pytest.mark.soak
def test_vk_keeps_its_rights_in_a_deleted_namespace_until_it_has_each_jobs_result(guest, provider):
    """Kubernetes sees to that itself from 1.33, so this matters in the soak's older versions."""
    vk, marks = guest.acting_as(f"vk-{guest.name}"), {"finalizers": [FINALIZER]}
    job = pod("job", "true", idle=False, metadata=marks | {"labels": guest.labels})
    wait_for(lambda: vk.create(job, guest.own))
    provider.wait_phase("job", "Succeeded", guest.own)
    provider.delete("namespace", guest.own)
    wait_for(lambda: "deletionTimestamp" in provider.get("pod", "job", guest.own)["metadata"])
    holds(lambda: vk.get("pod", "job", guest.own)["status"]["phase"] == "Succeeded", 5)
    assert guest.condition()["reason"] == "Terminating"
    vk.patch("pod", "job", {"metadata": {"finalizers": None}}, guest.own)
    wait_for(lambda: guest.condition()["ok"] and guest.is_bound(guest.own))


@pytest.mark.soak
def test_with_the_agent_stopped_the_last_figures_hold_and_pods_run(lab, consumer, provider):
    def offered():
        return to_milli(consumer.get("node", edge.name)["status"]["allocatable"]["cpu"])

    def scale(replicas):
        home = edge.homes["provider"]
        provider.patch(
            "deployment", f"vk-{edge.name}-agent", {"spec": {"replicas": replicas}}, home
        )

    def problems():
        return str(doctor.status(lab, edge.name)["problems"])

    asking = {"container": {"resources": {"requests": {"cpu": "300m"}}}}
    with Installed(lab, **LIGHT) as edge:
        edge.peer()
        free = offered()
        wait_for(lambda: provider.create(pod(edge.name, **asking)))
        wait_for(lambda: offered() == free - 300)
        provider.delete("pod", edge.name)
        wait_for(lambda: offered() == free)

        quota = resource("v1", "ResourceQuota", "cap", spec={"hard": {"requests.cpu": "300m"}})
        provider.create(quota, edge.remote_namespace)
        wait_for(lambda: offered() == 300)
        edge.run_pod("first", **asking)
        scale(0)
        wait_for(lambda: "has no ready pod" in problems())
        consumer.delete("pod", "first", edge.namespace)
        edge.run_pod("second", "echo hello", **asking)
        edge.check_streams("second")
        scale(1)
        wait_for(lambda: problems() == "[]")
