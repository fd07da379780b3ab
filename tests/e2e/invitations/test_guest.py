"""A guest with --network and --volumes, from its invitation to its revocation."""

import stat
from contextlib import contextmanager

import pytest

from tests.e2e.doctor import support as doctor
from tests.e2e.invitations.support import Invited, refusal_of, request_token
from tests.e2e.peering.support import Reused, paste, refusal
from tests.e2e.volumes.support import Disks
from tests.e2e.workloads.support import Side
from tests.e2e.workloads.webhooks import webhook
from tests.lab import apps, manifests, unique, wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import resource
from vk.kube import tokens

pytestmark = pytest.mark.timeout(900)
BOTH = ["--network", "--volumes"]
QUOTA = ["--quota=cpu=600m", "--quota=pods=9"]
NGINX = """
echo 'daemon off; user root; events {} http { server { return 200; } }' >/tmp/nginx.conf
exec nginx -e stderr -c /tmp/nginx.conf
"""


@pytest.fixture(scope="module")
def reused(lab):
    @contextmanager
    def accepted():
        with Invited(lab, *BOTH) as edge:
            edge.invite(*BOTH, *QUOTA)
            assert stat.S_IMODE(edge.file.stat().st_mode) == 0o600
            assert edge.listed()[edge.guest]["state"] == "Open"
            edge.peer(f"--place={edge.namespace}=always")
            edge.run_pod(
                "hello", "echo hello", container={"resources": {"requests": {"cpu": "100m"}}}
            )
            yield edge

    with Reused(accepted) as reused:
        yield reused


@pytest.fixture
def edge(reused):
    return reused.get()


def forbidden(call, *arguments):
    __tracebackhide__ = True
    with pytest.raises(ApiError, match=r"(?i)forbidden"):
        call(*arguments)


def test_a_guests_pods_run_within_its_quota_and_both_sides_see_them(lab, edge, provider, peering):
    edge.check_streams("hello")
    room = doctor.status(lab, edge.name)["capacity"]
    assert room["cpu"] == {"offered": "600m", "used": "100m", "free": "500m"}
    assert room["pods"]["offered"] == "9"
    assert doctor.healthy(lab, edge.name, "--remote-context=provider")["rights"]["result"] == "ok"
    level = provider.get("namespace", edge.remote_namespace)["metadata"]["labels"]
    assert level["pod-security.kubernetes.io/enforce"] == "baseline"

    peering.run_pod("uninvited")
    listed = edge.listed()
    guest, other = listed[edge.guest], listed[peering.name]
    assert (guest["state"], guest["node"], guest["consumer"]) == (
        "Accepted",
        edge.name,
        edge.consumer_id,
    )
    assert (guest["pods"], guest["requests"]["cpu"]) == ([f"{edge.remote_namespace}/hello"], "100m")
    assert (other["state"], other["pods"]) == (
        "NoInvitation",
        [f"{peering.remote_namespace}/uninvited"],
    )
    assert "cpu=600m,pods=9" in edge.as_admin("invitations").stdout


def test_the_chart_of_helm_create_passes_its_own_test_unedited(lab, edge, provider, tmp_path):
    def mirror(pod):
        """The lab has no registry, so the provider stands in for the two images of the chart."""
        nginx = {"image": apps.IMAGE, "command": ["sh", "-c", NGINX]}
        is_nginx = pod["spec"]["containers"][0]["image"].startswith("nginx:")
        fields = (nginx if is_nginx else {"image": manifests.IMAGE}) | {"imagePullPolicy": "Never"}
        return [
            {"op": "add", "path": f"/spec/containers/0/{k}", "value": v} for k, v in fields.items()
        ]

    apps.load(lab)
    place, chart = f"--namespace={edge.namespace}", tmp_path / "shop"
    lab.run("helm", "create", chart)
    with webhook(lab, Side(provider, edge.remote_namespace), mirror):
        lab.run("helm", "install", "shop", chart, place, "--wait")
        assert "Succeeded" in lab.run("helm", "test", "shop", place).stdout
    pods = edge.consumer.list("pod", edge.namespace, labels="app.kubernetes.io/instance=shop")
    assert [pod["spec"]["nodeName"] for pod in pods] == [edge.name] * 2
    lab.run("helm", "uninstall", "shop", place, "--wait")
    edge.kubectl("delete", "pod", "--selector=app.kubernetes.io/instance=shop")


def test_a_guests_own_credentials_reach_no_further_than_its_namespaces(lab, edge, provider):
    guest, own = edge.with_its_token(), edge.remote_namespace
    assert guest.get("pod", "hello", own)
    forbidden(guest.list, "pod")
    forbidden(guest.list, "pod", "kube-system")
    forbidden(guest.list, "namespace")
    quota = f"vk-{edge.guest}"
    forbidden(guest.patch, "resourcequota", quota, {"spec": {"hard": {"cpu": "99"}}}, own)
    for kind in ("resourcequota", "limitrange", "networkpolicy"):
        forbidden(guest.delete, kind, quota, own)
    forbidden(guest.patch, "namespace", own, {"metadata": {"labels": None}})
    forbidden(guest.create, manifests.pod("host", hostPID=True), own)
    forbidden(
        guest.create, manifests.pod("big", container={"resources": {"requests": {"cpu": "1"}}}), own
    )

    with Invited(lab) as other:
        forged = {"labels": other.labels}
        guest.create(manifests.pod("forged", metadata=forged, schedulingGates=[{"name": "x"}]), own)
        other.invite()
        assert edge.listed()[other.guest]["namespaces"] == [other.remote_namespace]
        guest.delete("pod", "forged", own)
        for namespace in (other.remote_namespace, other.release):
            for kind in ("pod", "secret", "configmap"):
                forbidden(guest.list, kind, namespace)
            forbidden(guest.create, manifests.pod("intruder"), namespace)
        taken = other.invite(f"--offload=more={own}", check=False)
        assert f"belongs to the peering {edge.guest}" in refusal(taken)


def test_a_guests_credential_expires_and_gives_no_other_kind(edge, provider):
    guest, home, account = edge.with_its_token(), edge.release, f"vk-{edge.guest}"
    name = f"{account}-accepted"
    accepted = {"name": name, "uid": provider.get("secret", name, home)["metadata"]["uid"]}
    claims = tokens.claims(edge.its_token())
    assert (claims.secret_uid, claims.expires - claims.issued) == (accepted["uid"], 30 * 86400)
    assert request_token(guest, account, home, accepted)
    forbidden(request_token, guest, account, home)
    forbidden(request_token, guest, account, home, {"name": name})
    forbidden(request_token, guest, account, home, accepted, 31 * 86400)
    for other in ("agent", "join", "gateway"):
        forbidden(request_token, guest, f"{account}-{other}", home, accepted)
    for call in (guest.get, guest.delete):
        forbidden(call, "secret", name, home)
    forbidden(guest.create, resource("v1", "Secret", name), home)


def test_a_guests_budget_follows_its_pods_and_cannot_forbid_every_eviction(edge, provider):
    app = {"app": "pinned"}
    spec = {"selector": {"matchLabels": app}, "minAvailable": 1}
    edge.consumer.create(
        resource("policy/v1", "PodDisruptionBudget", "a", spec=spec), edge.namespace
    )
    edge.run_pod("pinned", metadata={"labels": app})
    wait_for(
        lambda: provider.get("pdb", "a", edge.remote_namespace)["status"]["disruptionsAllowed"]
    )
    for kind, name in (("pod", "pinned"), ("pdb", "a")):
        edge.consumer.delete(kind, name, edge.namespace)
    provider.wait_gone("pod", "pinned", edge.remote_namespace)


def test_a_pod_stops_when_it_is_deleted_with_more_grace_than_the_terms_allow(edge, provider):
    edge.run_pod("patient")
    edge.kubectl("delete", "pod", "patient", "--grace-period=7200", "--wait=false")
    provider.wait_gone("pod", "patient", edge.remote_namespace)
    edge.consumer.wait_gone("pod", "patient", edge.namespace)


def test_a_used_invitation_opens_nothing_and_its_guest_can_give_it_again(edge, provider):
    assert "has been used already" in refusal(edge.peer(name=unique("second"), check=False))
    assert not provider.find("secret", f"vk-{edge.guest}-join", edge.release)
    terms = f"/api/v1/namespaces/{edge.release}/configmaps/vk-{edge.guest}-invitation"
    wait_for(lambda: "Unauthorized" in refusal_of(edge.with_the_file().request, "GET", terms))
    assert "changes no option" in edge.peer("--reuse-values", "--dry-run").stderr
    as_admin_of_both = edge.lab.run(
        "vk", "peer", edge.name, "--remote-context=provider", check=False
    )
    pasted = refusal(as_admin_of_both).replace("--reuse-values", "--reuse-values --dry-run")
    assert "changes no option" in paste(edge.lab, pasted).stderr


def test_revoking_stops_at_running_pods_keeps_volumes_and_shows_in_the_consumer(
    lab, edge, provider, reused, request
):
    request.addfinalizer(reused.close)
    disks, guest = Disks(edge), edge.with_its_token()
    (claim,) = disks.fill("data")
    assert f"{edge.remote_namespace}/hello" in refusal(
        edge.as_admin("revoke", edge.guest, check=False)
    )
    edge.check_streams("hello")
    guest.create(manifests.pod("unlabelled"), edge.remote_namespace)

    assert (
        f"{edge.remote_namespace}/{claim}" in edge.as_admin("revoke", edge.guest, "--force").stdout
    )
    wait_for(lambda: not provider.list("pod", edge.remote_namespace))
    assert disks.theirs() == {claim}
    assert edge.listed()[edge.guest]["state"] == "Ended"
    wait_for(
        lambda: (
            f"revoked the invitation of {edge.guest}" in edge.as_guest("status", edge.name).stdout
        )
    )
    with pytest.raises(ApiError, match="Unauthorized"):
        guest.list("pod", edge.remote_namespace)
    assert "has revoked" in refusal(edge.peer(check=False))

    hops = wait_for(lambda: (found := doctor.doctor(lab, edge.name))[1] == "provider" and found[0])
    # With no credentials left, it cannot confirm that the copies have stopped.
    unpeered = paste(lab, hops["provider"]["remedy"], check=False)
    assert unpeered.returncode == 3 and f"vk revoke {edge.guest}" in unpeered.stdout
    assert not edge.consumer.find("node", edge.name) and disks.theirs() == {claim}
