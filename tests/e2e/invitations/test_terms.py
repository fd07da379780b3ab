"""Invitations that cannot be accepted, new terms, and a guest that leaves and returns."""

import json
import shutil

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.doctor import support as doctor
from tests.e2e.invitations.support import Invited, refusal_of, request_token
from tests.e2e.peering.support import Installed, refusal
from tests.e2e.volumes.support import Disks, claim, claim_spec, using
from tests.e2e.workloads.support import mounted
from tests.lab import unique, wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import pod, resource
from tests.lab.storage import storage_class

pytestmark = pytest.mark.timeout(900)
TOKEN_TYPE = "kubernetes.io/service-account-token"


@pytest.fixture
def edge(lab):
    with Invited(lab) as edge:
        yield edge


def test_an_invitation_that_is_no_good_says_why_and_changes_nothing(edge, provider, tmp_path):
    def refused(*flags):
        return refusal(edge.peer(*flags, check=False))

    edge.invite()
    assert "does not allow --network" in refused("--network")
    assert "and no other" in refused("--offload=default")
    earlier = shutil.copy(edge.file, tmp_path)
    edge.file.write_text(edge.file.read_text().replace("eyJ", "eyj", 1))
    assert "is damaged" in refused()

    edge.invite("--expires=1s")
    wait_for(lambda: edge.listed()[edge.guest]["state"] == "Expired")
    assert "expired at" in refused()
    assert "replaced it with a newer one" in wait_for(
        lambda: refused("--dry-run", f"--invitation={earlier}")
    )

    edge.invite()
    edge.as_admin("revoke", edge.guest)
    assert "has revoked this invitation" in refused()
    assert edge.guest not in edge.listed() and edge.traces() == []
    assert not [each for each in provider.list("namespace") if edge.guest in str(each)]


def test_the_file_gives_no_other_account_and_no_volume_unless_that_is_allowed(edge, provider):
    edge.invite()
    home, file = edge.release, edge.with_the_file()
    accepted = resource("v1", "Secret", f"vk-{edge.guest}-accepted", home)

    def token_of(account):
        annotations = {"kubernetes.io/service-account.name": account}
        metadata = accepted["metadata"] | {"annotations": annotations}
        return refusal_of(file.create, accepted | {"type": TOKEN_TYPE, "metadata": metadata})

    scratch = mounted(data={"ephemeral": {"volumeClaimTemplate": {"spec": claim_spec(None)}}})
    as_guest = [
        "create",
        "-f-",
        "--dry-run=server",
        f"--as=system:serviceaccount:{home}:vk-{edge.guest}",
    ]
    greedy = json.dumps(pod("greedy", namespace=edge.remote_namespace, **scratch))
    wait_for(
        lambda: "allows no volume claims" in provider.try_kubectl(*as_guest, input=greedy).stderr
    )
    for account in ("default", f"vk-{edge.guest}", f"vk-{edge.guest}-agent"):
        assert "denied request" in token_of(account)
        assert refusal_of(request_token, file, account, home)
    who = {"vk/accepted-by": "another", "vk/accepted-as": "other"}
    file.create(accepted | {"metadata": accepted["metadata"] | {"annotations": who}})
    file.delete("secret", f"vk-{edge.guest}-join", home)  # The last step of accepting.
    assert "has been used already" in refusal(edge.peer(check=False))


def test_a_namespace_that_would_let_a_guest_take_a_node_is_refused(edge, provider):
    provider.create_namespace(edge.remote_namespace)
    assert "take over a node" in refusal(edge.invite(check=False))
    assert not edge.file.exists()


@pytest.mark.soak
def test_new_terms_reach_a_guest_and_one_that_returns_finds_its_data(lab, edge, namespace):
    def cpu():
        return doctor.status(lab, edge.name)["capacity"]["cpu"]["offered"]

    edge.flags = ["--volumes"]
    edge.invite("--volumes", "--quota=cpu=300m")
    edge.peer()
    disks, first = Disks(edge), edge.with_its_token()
    disks.fill("data")
    edge.run_pod("steady")
    copy = edge.copy_uid("steady")
    assert "and no other" in refusal(edge.as_guest("offload", edge.name, namespace, check=False))

    assert (
        "needs no new file"
        in edge.invite("--volumes", "--quota=cpu=400m", f"--offload={namespace}").stdout
    )
    edge.as_guest("offload", edge.name, namespace)
    edge.run_pod("more", namespace=namespace)
    assert f"{namespace}-{edge.guest}/more" in refusal(edge.invite("--volumes", check=False))
    edge.consumer.delete("pod", "more", namespace)
    edge.consumer.wait_gone("pod", "more", namespace)
    edge.as_guest("offload", edge.name, namespace, "--remove")
    wait_for(lambda: cpu() == "390m")  # The provider gives the pod a default request.

    edge.consumer.delete("secret", f"vk-{edge.name}-provider", edge.homes["consumer"])
    assert "--reissue" in refusal(edge.as_guest("peer", edge.name, "--reuse-values", check=False))
    edge.invite("--volumes", "--reissue")
    edge.peer("--reuse-values")
    assert edge.copy_uid("steady") == copy
    with pytest.raises(ApiError, match="Unauthorized"):
        first.list("pod", edge.remote_namespace)
    first = edge.with_its_token()

    edge.unpeer("--drain")
    wait_for(lambda: edge.listed()[edge.guest]["state"] == "Ended")
    assert edge.listed()[edge.guest]["pods"] == []
    edge.invite("--volumes")
    edge.peer()
    assert disks.read("data") == ["data"]
    with pytest.raises(ApiError, match="Unauthorized"):
        first.list("pod", edge.remote_namespace)


@pytest.mark.soak
def test_a_peering_without_an_invitation_can_be_revoked_too(lab):
    with Installed(lab, **LIGHT) as edge:
        edge.peer()
        edge.run_pod("running")
        revoke = ["vk", "revoke", edge.name, "--remote-context=provider"]
        assert f"{edge.remote_namespace}/running" in refusal(lab.run(*revoke, check=False))
        lab.run(*revoke, "--force")
        assert not [each for each in edge.traces() if each.startswith("provider")]
        wait_for(
            lambda: "has revoked vk's credentials" in lab.run("vk", "status", edge.name).stdout
        )


@pytest.mark.soak
def test_the_provider_holds_a_guest_to_the_classes_of_its_terms(edge, consumer, provider, request):
    fast, gold = (unique(each) for each in ("fast", "gold"))
    for name in (fast, gold):
        provider.apply(storage_class(name))
        request.addfinalizer(lambda name=name: provider.delete("storageclass", name))
    edge.invite("--volumes", f"--allow=storage-class={fast}")
    flags = ("--volumes", "--remote-storage-class=", f"--remote-storage-class={fast}")
    refused = refusal(edge.peer(*flags, f"--remote-storage-class={gold}", check=False))
    assert f"--allow storage-class={gold}" in refused
    edge.peer(*flags)

    # The guest's admin can make any class without `vk peer`.
    own = {"provisioner": f"{edge.name}.vk", "parameters": {"vk/remote-storage-class": gold}}
    consumer.apply(storage_class(f"own-{gold}", **own))
    request.addfinalizer(lambda: consumer.delete("storageclass", f"own-{gold}"))
    disks = Disks(edge)
    for name, used in (("allowed", f"{edge.name}-{fast}"), ("refused", f"own-{gold}")):
        consumer.create(claim(name, used), edge.namespace)
        disks.start(name, **using(name))
    disks.ready("allowed")
    disks.event("refused", "The provider refused", "--allow storage-class")
    (made,) = provider.list("pvc", edge.remote_namespace)
    assert made["spec"]["storageClassName"] == fast
